"""Piecewise linear transforms of the columns that have outliers or heavy tails.

A column's *knots* are its minimum, its maximum and the quantiles of the values strictly between
them. Excluding the extrema keeps a frequent one, such as a black pixel or the sentinel -9999,
from dominating the quantiles. A *spacing* is the difference between adjacent knots. If the mean
spacing is many times the median, the column is transformed: large spacings are reduced, and
small ones are increased. Other columns are unchanged.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._utils.arrays import Matrix, check_sizes, compute_safe_reciprocal, convert_to_float
from .._utils.compile import compile_loop
from .moments import Moments, compute_moments
from .quantiles import find_quantiles, find_rows_at_levels, make_uniform_levels
from .table import ColumnKind, Features, find_columns_of_kind, split_columns

KNOT_QUANTILE_LEVELS = np.r_[0, (np.arange(1, 16) + 2**0.5 / 1000) / 16, 1]
# The ratio of mean to median spacing is 1 for uniform values, and 2 for normal ones.
MAX_RANGE_RATIO = 3.0
REFERENCE_COLUMN_COUNT = 100
# In units of the median spacing. A heavy tail or the interval between two clusters is often
# informative, so its spacing stays large. Unlike a spacing in a tail, the spacing before an
# outlier has small neighbors, and is clipped to a multiple of their size.
MIN_SPACING_LIMIT = 4.0
OUTLIER_SPACING = 200.0
MAX_SPACING = 400.0
MIN_NEIGHBOR_RATIO = 3.0
# The limit on the spacing next to an extremum, relative to the adjacent spacing.
END_SPACING_FRACTION = 0.1
# Relative to the mean spacing, so that a heavy tail does not compress the inliers.
MIN_SPACING_FRACTION = 0.3
# Measured from the median, in units of median spacing * number of nonzero spacings.
OUTLIER_DISTANCE = 8.0
SCREENING_ROW_COUNT = 256
SCREENING_MARGIN = 1.5


@dataclass(frozen=True, eq=False)
class PiecewiseLinearTransform:
    """Piecewise linear maps of selected columns, constant outside the range of their knots.

    Attributes
    ----------
    columns : ndarray of shape (n_columns,)
        The ascending indices of the transformed columns in X.
    knots, knot_values : ndarray of shape (n_columns, n_knots)
        Map j takes ``knots[j]`` to ``knot_values[j]``. It takes zero to zero, so that sparse
        rows stay sparse.
    """

    columns: np.ndarray
    knots: np.ndarray
    knot_values: np.ndarray

    def __post_init__(self) -> None:
        check_sizes(
            self.knots.shape == self.knot_values.shape and len(self.knots) == len(self.columns)
        )

    def transform_rows(self, X: Matrix) -> Matrix:
        """Return a float64 copy of X in which `columns` are transformed."""
        if isinstance(X, np.ndarray):
            X = X.astype(np.float64, order="C")
            X[:, self.columns] = self.transform_columns(X.take(self.columns, axis=1))
            return X
        rows: sparse.csr_array = convert_to_float(X, "float64").copy()
        map_indices = np.minimum(self.columns.searchsorted(rows.indices), len(self.columns) - 1)
        is_transformed = self.columns[map_indices] == rows.indices
        data = rows.data
        data[is_transformed] = _interpolate_columns(
            data[is_transformed][None],
            map_indices[is_transformed],
            self.knots,
            self.knot_values,
        )[0]
        return rows

    def select_columns(self, block: slice) -> "PiecewiseLinearTransform":
        """Return the maps of ``columns[block]``, for an array with only those columns."""
        knots = self.knots[block]
        return PiecewiseLinearTransform(np.arange(len(knots)), knots, self.knot_values[block])

    def compute_central_slopes(self) -> np.ndarray:
        """Return each map's mean slope between its quartiles, which outliers do not change."""
        quartiles = np.array([1, 3]) * self.knots.shape[1] // 4
        value_spacings, knot_spacings = (
            _compute_half_spacings(array[:, quartiles])
            for array in (self.knot_values, self.knots)
        )
        return (value_spacings * compute_safe_reciprocal(knot_spacings))[:, 0]

    def transform_columns(self, values: np.ndarray) -> np.ndarray:
        """Transform dense `values`, whose columns correspond one to one to `columns`."""
        map_indices = np.arange(len(self.columns))
        return _interpolate_columns(
            convert_to_float(values, "float64"), map_indices, self.knots, self.knot_values
        )


def fit_piecewise_transform(
    X: Features, weights: np.ndarray, moments: Moments
) -> PiecewiseLinearTransform | None:
    """Return the transform of the columns with outliers or heavy tails, or None if none has."""
    columns = find_columns_of_kind(
        X, ColumnKind.NUMBERS, ColumnKind.DURATIONS, ColumnKind.DATES, ColumnKind.ZONED_DATES
    )
    columns = columns[moments.interior_fraction[columns] > 0]
    # With hundreds of columns, such as pixels, a heavy tail costs less than its transform.
    max_ratio = MAX_RANGE_RATIO * np.clip(X.shape[1] / REFERENCE_COLUMN_COUNT, 1, 5) ** 2
    if X.shape[0] > 2 * SCREENING_ROW_COUNT and not sparse.issparse(X):
        # Sorting whole columns is slow; a sample shows that most are far below `max_ratio`.
        sample = X[find_rows_at_levels(make_uniform_levels(SCREENING_ROW_COUNT), weights)]
        knots = find_knots(sample, np.ones(SCREENING_ROW_COUNT), columns, moments)
        is_below_threshold = (knots[:, 1] < knots[:, -2]) & (
            _compute_range_ratio(knots) < max_ratio / SCREENING_MARGIN
        )
        columns = columns[~is_below_threshold]
    if not len(columns):
        return None
    selected_blocks = []
    for block in split_columns(X, len(columns)):
        knots = find_knots(X, weights, columns[block], moments)
        needs_transform = _compute_range_ratio(knots) > max_ratio
        selected_blocks.append((columns[block][needs_transform], knots[needs_transform]))
    columns, knots = map(np.concatenate, zip(*selected_blocks, strict=True))
    return _build_piecewise_transform(columns, knots) if len(columns) else None


def find_knots(
    X: Features, weights: np.ndarray, columns: np.ndarray, moments: Moments
) -> np.ndarray:
    """Return the knots of ``X[:, columns]``, of shape (n_columns, n_knots)."""
    extrema = np.array([moments.low[columns], moments.high[columns]])
    return np.column_stack(
        [
            extrema[0],
            find_quantiles(X, weights, columns, KNOT_QUANTILE_LEVELS, extrema),
            extrema[1],
        ]
    )


def _build_piecewise_transform(
    columns: np.ndarray, knots: np.ndarray
) -> PiecewiseLinearTransform:
    """Return the transform that moves each spacing of `knots` toward the median spacing."""
    spacings = _compute_half_spacings(knots)
    with np.errstate(over="ignore"):
        spacings = spacings / _compute_median_spacing(spacings)[:, None]
    interior_spacings = spacings[:, 1:-1]
    neighbor_spacings = np.minimum(spacings[:, :-2], spacings[:, 2:]).clip(max=MAX_SPACING)
    spacing_limits = np.where(
        interior_spacings > OUTLIER_SPACING,
        neighbor_spacings * neighbor_spacings.clip(min=MIN_NEIGHBOR_RATIO),
        np.inf,
    )
    np.minimum(
        interior_spacings,
        spacing_limits.clip(MIN_SPACING_LIMIT, MAX_SPACING),
        out=interior_spacings,
    )
    end_indices = [0, -1]
    spacing_limits = np.maximum(
        END_SPACING_FRACTION * interior_spacings[:, end_indices], MIN_SPACING_LIMIT
    )
    spacings[:, end_indices] = np.minimum(spacings[:, end_indices], spacing_limits)
    mean_spacing = spacings.mean(axis=1, keepdims=True, where=spacings > 0)
    np.maximum(
        interior_spacings,
        MIN_SPACING_FRACTION * mean_spacing * (interior_spacings > 0),
        out=interior_spacings,
    )
    knot_values = np.column_stack([np.zeros(len(spacings)), spacings.cumsum(axis=1)])
    values_at_zero = PiecewiseLinearTransform(columns, knots, knot_values).transform_columns(
        np.zeros((1, len(columns)))
    )
    return PiecewiseLinearTransform(columns, knots, knot_values - values_at_zero.T)


def compute_inlier_range(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the lower and upper limits of non-outlier `values`, of shape (2, n_columns)."""
    moments = compute_moments(values, weights / weights.sum())
    columns = np.arange(values.shape[1])
    limits = np.array([moments.low, moments.high])
    columns = columns[moments.interior_fraction > 0]
    knots = find_knots(values, weights, columns, moments)
    spacings = _compute_half_spacings(knots)
    spacing_counts = np.count_nonzero(spacings, axis=1)
    max_distance = 2 * OUTLIER_DISTANCE * _compute_median_spacing(spacings) * spacing_counts
    median = knots[:, knots.shape[1] // 2]
    limits[:, columns] = np.clip(
        limits[:, columns], median - max_distance, median + max_distance
    )
    return limits


def _compute_half_spacings(knots: np.ndarray) -> np.ndarray:
    half_knots = knots / 2  # halved so that the differences cannot overflow
    return half_knots[:, 1:] - half_knots[:, :-1]


def _compute_median_spacing(spacings: np.ndarray) -> np.ndarray:
    """Return the lower median of the positive entries in each row of `spacings`."""
    median_indices = spacings.shape[1] - 1 - np.count_nonzero(spacings, axis=1) // 2
    return np.sort(spacings, axis=1)[np.arange(len(spacings)), median_indices]


def _compute_range_ratio(knots: np.ndarray) -> np.ndarray:
    spacings = _compute_half_spacings(knots)
    with np.errstate(over="ignore"):
        mean_spacing = spacings.sum(axis=1) / np.count_nonzero(spacings, axis=1)
        return mean_spacing / _compute_median_spacing(spacings)


@compile_loop
def _interpolate_columns(
    values: np.ndarray, map_indices: np.ndarray, knots: np.ndarray, knot_values: np.ndarray
) -> np.ndarray:
    """Apply map ``map_indices[j]`` to column j of `values`. NaN is preserved."""
    out = np.empty(values.shape)
    n_knots = knots.shape[1]
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            value = values[i, j]
            map_index = map_indices[j]
            upper_index = 0
            for k in range(n_knots):
                upper_index += knots[map_index, k] <= value
            if 0 < upper_index < n_knots:
                left = knots[map_index, upper_index - 1] / 2
                right = knots[map_index, upper_index] / 2
                left_value = knot_values[map_index, upper_index - 1]
                increment = knot_values[map_index, upper_index] - left_value
                fraction = (value / 2 - left) / (right - left)
                out[i, j] = left_value + increment * fraction
            elif np.isnan(value):
                out[i, j] = value
            else:
                out[i, j] = knot_values[map_index, max(upper_index - 1, 0)]
    return out
