"""Input rows with their norms, from which the kernel computes angles."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .arrays import DeviceArray, Index, Matrix, is_all_between
from .compile import compile_reduction

# By item size in bytes: squared norms in this range neither overflow nor underflow in products.
SAFE_SQUARED_NORM_RANGES = {4: (1e-24, 1e30), 8: (1e-250, 1e250)}


class SparseCentering(NamedTuple):
    """A center that is subtracted in the inner products of sparse rows, to keep them sparse."""

    center: np.ndarray
    squared_norm: float


@dataclass(frozen=True, eq=False)
class Vectors:
    """Rows of one dtype, dense or CSR, with their norms.

    Attributes
    ----------
    values : array of shape (n_rows, n_columns)
        The rows, each possibly multiplied by a power of two.
    inverse_norm : array of shape (n_rows,)
        The reciprocal norms of `values`; zero for a row at the origin.
    log_norm : ndarray of shape (n_rows,)
        The log norms of the rows before any multiplication by a power of two.
    centering : SparseCentering or None
        The center that has not yet been subtracted from sparse `values`.
    shift : ndarray of shape (n_rows,) or None
        With `centering`, the centered product of x and y is x.y - shift(x) - shift(y).
    distance_coefficients : ndarray of shape (3, n_columns) or None
        The coefficients of a learned distance. If set, the rows represent points of norm 1,
        whose angle is computed from that distance and not from their inner product.
    """

    values: Matrix
    inverse_norm: DeviceArray
    log_norm: np.ndarray
    centering: SparseCentering | None = None
    shift: np.ndarray | None = None
    distance_coefficients: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.log_norm)

    def __getitem__(self, index: Index) -> "Vectors":
        return Vectors(
            self.values[index],
            self.inverse_norm[index],
            self.log_norm[index],
            self.centering,
            None if self.shift is None else self.shift[index],
            self.distance_coefficients,
        )


def build_vectors(values: Matrix, centering: SparseCentering | None = None) -> Vectors:
    """Return `values`, an output of `convert_to_float`, with the norms of its rows."""
    squared_norms = compute_squared_norms(values)
    shift = None
    exponents: np.ndarray | int = 0
    low, high = SAFE_SQUARED_NORM_RANGES[values.dtype.itemsize]
    if centering is not None:
        shift = values @ centering.center - centering.squared_norm / 2
        squared_norms = np.maximum(squared_norms - 2 * shift, 0)
    elif is_all_between(squared_norms, low, high):
        return Vectors(values, squared_norms**-0.5, np.log(squared_norms) / 2)
    else:
        is_extreme = (squared_norms <= low) | (squared_norms >= high)
        values, exponents = _rescale_extreme_rows(values, is_extreme)
        squared_norms = compute_squared_norms(values)
    with np.errstate(divide="ignore"):
        log_norm = np.log(squared_norms) / 2 + exponents * np.log(2)
        inverse_norm = np.where(squared_norms, squared_norms**-0.5, 0)
    return Vectors(values, inverse_norm, log_norm, centering, shift)


def _rescale_extreme_rows(
    values: Matrix, is_extreme: np.ndarray
) -> tuple[Matrix, np.ndarray | int]:
    """Scale the `is_extreme` rows to a norm near 1 by powers of two, which is exact."""
    max_magnitudes = abs(values[is_extreme]).max(axis=1)
    if sparse.issparse(max_magnitudes):
        max_magnitudes = max_magnitudes.toarray()
    exponents = np.zeros(len(is_extreme), np.intc)
    _, exponents[is_extreme] = np.frexp(max_magnitudes.ravel())
    if not exponents.any():
        return values, 0
    if isinstance(values, np.ndarray):
        return np.ldexp(values, -exponents[:, None]), exponents
    values = values.copy()
    values.data = np.ldexp(values.data, -np.repeat(exponents, np.diff(values.indptr)))
    return values, exponents


def compute_squared_norms(values: Matrix) -> np.ndarray:
    """Return the float64 squared row norms of `values`, an output of `convert_to_float`."""
    if isinstance(values, np.ndarray):
        return _sum_squares(values.ravel(), np.arange(0, values.size + 1, values.shape[1]))
    return _sum_squares(values.data, values.indptr.astype(np.intp))


@compile_reduction
def _sum_squares(data: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    squared_norms = np.empty(indptr.size - 1)
    for i in range(squared_norms.size):
        row = data[indptr[i] : indptr[i + 1]]
        total = 0.0
        for k in range(row.size):
            total += np.float64(row[k]) * np.float64(row[k])
        squared_norms[i] = total
    return squared_norms
