"""Encoding input columns as standardized values, knot positions and category codes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._inputs.scaling import Scaling, fit_scaling
from .._inputs.table import Features, get_dense_rows, take_columns
from .._utils.arrays import ALL, Index, check_sizes
from .._utils.compile import compile_loop

MAX_SPARSE_COLUMN_COUNT = 512  # a sparse column costs as much as a dense one
QUANTILE_KNOT_COUNT = 11
UNIFORM_KNOT_COUNT = 5


class EncodedRows(NamedTuple):
    """Rows in the form that a `Metric` takes as input. All arrays are float32.

    Attributes
    ----------
    values : ndarray of shape (n_samples, n_numeric)
        The standardized numeric columns.
    knot_positions : ndarray of shape (n_samples, n_numeric)
        Each value's fractional index among its column's knots, from 0 to n_segments.
    codes : ndarray of shape (n_samples, n_categorical)
        The category codes. Rare and unseen categories share one code.
    """

    values: np.ndarray
    knot_positions: np.ndarray
    codes: np.ndarray

    def select_rows(self, rows: np.ndarray) -> "EncodedRows":
        """Return the rows with the indices `rows`."""
        return EncodedRows(self.values[rows], self.knot_positions[rows], self.codes[rows])

    def select_columns(self, columns: np.ndarray) -> "EncodedRows":
        """Return the given `columns`. Indices count numeric columns, then categorical ones."""
        numeric_indices, category_indices = _split_indices(columns, self.values.shape[1])
        return EncodedRows(
            self.values.take(numeric_indices, axis=1),
            self.knot_positions.take(numeric_indices, axis=1),
            self.codes.take(category_indices, axis=1),
        )


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """Converts input rows to `EncodedRows`, using the same scaling as a fixed kernel.

    Attributes
    ----------
    used_columns : ndarray or None
        The selected columns of a sparse X wider than `MAX_SPARSE_COLUMN_COUNT`; None is all.
    scaling : Scaling
        The scaling of those columns.
    varying_columns : ndarray of shape (n_numeric,)
        The indices of the non-constant columns of `Scaling.transform_numeric_columns`.
    stds : ndarray of shape (n_numeric,)
        Their standard deviations.
    knots : ndarray of shape (n_numeric, n_knots)
        Sorted quantiles, which resolve dense ranges, and uniform knots, which resolve tails.
    categories : ndarray or None
        The indices of the selected categorical columns; None is all.
    """

    used_columns: np.ndarray | None
    scaling: Scaling
    varying_columns: np.ndarray
    stds: np.ndarray
    knots: np.ndarray
    categories: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_sizes(len(self.varying_columns) == len(self.stds) == len(self.knots))

    def encode_rows(self, X: Features, index: Index) -> EncodedRows:
        """Return the encoded rows ``X[index]``."""
        if self.used_columns is None:
            rows = get_dense_rows(X, index)
        else:
            rows = get_dense_rows(X[index][:, self.used_columns])
        values = self.scaling.transform_numeric_columns(rows)
        values = values.take(self.varying_columns, axis=1) / self.stds
        if derived := self.scaling.derived:
            codes = derived.categories.find_indicator_indices(rows)
        else:
            codes = np.empty((len(rows), 0))
        codes = codes[:, self._category_index]
        arrays = values, _compute_knot_positions(values, self.knots), codes
        return EncodedRows(*(array.astype(np.float32, order="C") for array in arrays))

    @property
    def source_columns(self) -> np.ndarray:
        """The column of X for each numeric column, and then for each categorical column."""
        derived = self.scaling.derived
        n_input_columns = len(np.asarray(self.scaling.mean))
        sources = self.scaling.get_source_columns(n_input_columns)[self.varying_columns]
        if derived:
            sources = np.r_[sources, derived.categories.columns[self._category_index]]
        return sources if self.used_columns is None else self.used_columns[sources]

    def select_columns(self, columns: np.ndarray) -> "ColumnEncoder":
        """Return an encoder for only the given `columns`, which index `source_columns`."""
        numeric_indices, category_indices = _split_indices(columns, len(self.varying_columns))
        numeric_fields = (
            self.varying_columns[numeric_indices],
            self.stds[numeric_indices],
            self.knots[numeric_indices],
        )
        return ColumnEncoder(self.used_columns, self.scaling, *numeric_fields, category_indices)

    @property
    def _category_index(self) -> Index:
        return ALL if self.categories is None else self.categories


def _split_indices(columns: np.ndarray, numeric_count: int) -> tuple[np.ndarray, np.ndarray]:
    return columns[columns < numeric_count], columns[columns >= numeric_count] - numeric_count


def fit_column_encoder(
    X: Features, weights: np.ndarray, sample_rows: np.ndarray
) -> ColumnEncoder:
    """Fit the scaling to the weighted rows of X, and the knots to ``X[sample_rows]``."""
    used_columns = None
    if (
        isinstance(X, sparse.csr_array | sparse.csr_matrix)
        and X.shape[1] > MAX_SPARSE_COLUMN_COUNT
    ):
        column_weights = np.bincount(
            X.indices, np.repeat(weights, np.diff(X.indptr)), X.shape[1]
        )
        column_order = np.argsort(-column_weights, kind="stable")
        used_columns = np.sort(column_order[:MAX_SPARSE_COLUMN_COUNT])
        X = take_columns(X, used_columns)
    scaling = replace(fit_scaling(X, weights), is_sparse=False, dense_columns=None)
    values = scaling.transform_numeric_columns(get_dense_rows(X, sample_rows))
    varying_columns = np.flatnonzero(np.ptp(values, axis=0))
    stds = values[:, varying_columns].std(axis=0)
    sorted_values = np.sort(values[:, varying_columns] / stds, axis=0)
    column_quantiles = [_compute_quantile_knots(column) for column in sorted_values.T]
    quantiles = np.array(column_quantiles).reshape(-1, QUANTILE_KNOT_COUNT).T
    spans = sorted_values[-1] - sorted_values[0]
    uniform_knots = sorted_values[0] + np.linspace(0, 1, UNIFORM_KNOT_COUNT)[:, None] * spans
    uniform_knots[-1] = sorted_values[-1]
    knots = np.sort(np.vstack([quantiles, uniform_knots]), axis=0).T.copy()
    return ColumnEncoder(used_columns, scaling, varying_columns, stds, knots)


def _compute_quantile_knots(sorted_values: np.ndarray) -> np.ndarray:
    """Return quantiles of `sorted_values`, limiting the repeats of any value, such as zero."""
    max_repeats = 1 + len(sorted_values) // 200
    head, tail = np.split(sorted_values, [max_repeats])
    thinned_values = np.r_[head, tail[tail != sorted_values[:-max_repeats]]]
    knot_numbers = np.arange(1, QUANTILE_KNOT_COUNT + 1)
    return thinned_values[knot_numbers * len(thinned_values) // (QUANTILE_KNOT_COUNT + 1)]


@compile_loop
def _compute_knot_positions(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    positions = np.empty(values.shape)
    last_knot = knots.shape[1] - 1
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            value = values[i, j]
            segment = 0
            for k in range(1, last_knot):
                segment += knots[j, k] <= value
            left = knots[j, segment]
            right = knots[j, segment + 1]
            fraction = (value - left) / (right - left) if right > left else 0.0
            positions[i, j] = segment + min(max(fraction, 0.0), 1.0)
    return positions
