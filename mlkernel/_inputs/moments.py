"""The range, mean and variance of each column, in two passes over X."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._utils.arrays import convert_to_float, get_row_width, get_working_dtype, split_rows
from .._utils.compile import compile_loop
from .table import Features

# A column whose half range is at most this many machine epsilons of its mean, such as a sum of
# fractions, is treated as constant. float32 has less precision, so its multiple is smaller.
CONSTANT_TOLERANCE_EPS = {"float32": 4, "float64": 256}


class Moments(NamedTuple):
    """Weighted statistics of the values that are not missing; each has shape (n_features,).

    Attributes
    ----------
    low, high, mean : ndarray
        Zero for a column with no values.
    relative_std : ndarray
        The standard deviation divided by half the range; zero for a constant column.
    interior_fraction : ndarray
        The weight fraction of the values strictly between `low` and `high`.
    absent_fraction : ndarray
        The weight fraction of the missing values or, in sparse X, of the implicit zeros.
    """

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    relative_std: np.ndarray
    interior_fraction: np.ndarray
    absent_fraction: np.ndarray

    @property
    def half_range(self) -> np.ndarray:
        """Half of ``high - low``, which cannot overflow as the full range can."""
        return self.high / 2 - self.low / 2

    @property
    def std(self) -> np.ndarray:
        """The standard deviation."""
        return self.relative_std * self.half_range


def compute_moments(X: Features, weights: np.ndarray) -> Moments:
    """Return the column statistics of X, for row `weights` that sum to 1."""
    moments = (_compute_sparse_moments if sparse.issparse(X) else _compute_dense_moments)(
        X, weights
    )
    dtype = get_working_dtype(X)
    tolerance = CONSTANT_TOLERANCE_EPS[dtype] * np.finfo(dtype).eps
    is_varying = moments.half_range > tolerance * abs(moments.mean)
    moments.relative_std[~is_varying] = moments.interior_fraction[~is_varying] = 0
    return moments


def _compute_dense_moments(X: Features, weights: np.ndarray) -> Moments:
    blocks = split_rows(*X.shape)
    dtype = get_working_dtype(X)
    total, absent, variance, interior = np.zeros((4, X.shape[1]))
    low = np.full(X.shape[1], np.inf)
    high = np.full(X.shape[1], -np.inf)
    for block in blocks:
        _add_first_moments(
            convert_to_float(X[block], dtype), weights[block], total, absent, low, high
        )
    low[low > high] = high[low > high] = 0
    present = np.maximum(1 - absent, 1e-300)
    mean = np.minimum(np.maximum(total / present, low), high)
    inverse_half_range = 1 / np.maximum(high / 2 - low / 2, 1e-300)
    for block in blocks:
        values = convert_to_float(X[block], dtype)
        _add_second_moments(
            values, weights[block], low, high, mean, inverse_half_range, variance, interior
        )
    return Moments(low, high, mean, np.sqrt(variance / present), interior, absent)


def _compute_sparse_moments(X: sparse.csr_array, weights: np.ndarray) -> Moments:
    def iterate_entries() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the columns, values and weights of entries with positive weight, by block."""
        for block in split_rows(X.shape[0], 4 * get_row_width(X)):
            rows: sparse.csr_array = convert_to_float(X[block], "float64")
            entry_weights = np.repeat(weights[block], np.diff(rows.indptr))
            has_weight = entry_weights > 0
            yield rows.indices[has_weight], rows.data[has_weight], entry_weights[has_weight]

    entry_count, present, mean, variance, interior = np.zeros((5, X.shape[1]))
    low = np.full(X.shape[1], np.inf)
    high = np.full(X.shape[1], -np.inf)
    for columns, data, entry_weights in iterate_entries():
        np.add.at(entry_count, columns, 1.0)
        np.add.at(present, columns, entry_weights)
        np.add.at(mean, columns, entry_weights * data)
        np.minimum.at(low, columns, data)
        np.maximum.at(high, columns, data)
    has_zero = entry_count < np.count_nonzero(weights)
    zero_fraction = np.maximum(1 - present, 0) * has_zero
    np.minimum(low, 0, out=low, where=has_zero)
    np.maximum(high, 0, out=high, where=has_zero)
    mean = np.clip(mean, low, high)
    half_range = np.maximum(high / 2 - low / 2, 1e-300)
    for columns, data, entry_weights in iterate_entries():
        np.add.at(
            variance,
            columns,
            entry_weights * ((data - mean[columns]) / half_range[columns]) ** 2,
        )
        np.add.at(
            interior, columns, entry_weights * ((low[columns] < data) & (data < high[columns]))
        )
    variance += zero_fraction * (mean * has_zero / half_range) ** 2
    interior_fraction = interior + zero_fraction * ((low < 0) & (high > 0))
    return Moments(low, high, mean, np.sqrt(variance), interior_fraction, zero_fraction)


@compile_loop
def _add_first_moments(
    X: np.ndarray,
    weights: np.ndarray,
    total: np.ndarray,
    absent: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> None:
    for i in range(X.shape[0]):
        weight = weights[i]
        for j in range(X.shape[1] if weight > 0 else 0):
            value = np.float64(X[i, j])
            total[j] += 0.0 if np.isnan(value) else weight * value
            absent[j] += weight if np.isnan(value) else 0.0
            low[j] = value if value < low[j] else low[j]
            high[j] = value if value > high[j] else high[j]


@compile_loop
def _add_second_moments(
    X: np.ndarray,
    weights: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    mean: np.ndarray,
    inverse_half_range: np.ndarray,
    variance: np.ndarray,
    interior: np.ndarray,
) -> None:
    for i in range(X.shape[0]):
        weight = weights[i]
        for j in range(X.shape[1] if weight > 0 else 0):
            value = np.float64(X[i, j])
            deviation = (value - mean[j]) * inverse_half_range[j]
            variance[j] += 0.0 if np.isnan(value) else weight * deviation * deviation
            interior[j] += weight if (low[j] < value) & (value < high[j]) else 0.0
