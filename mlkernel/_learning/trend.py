"""Linear trends, which extrapolate beyond the training range, where a kernel saturates."""

from dataclasses import dataclass

import numpy as np

from .._inputs.table import (
    ColumnKind,
    Features,
    find_columns_of_kind,
    get_dense_rows,
    take_columns,
)
from .._kernels.expansion import OutputReducer
from .._runtime.runtime import Runtime
from .._utils.arrays import ALL, check_sizes
from .columns import ColumnEncoder, EncodedRows

MIN_ROWS_PER_COLUMN = 10
MIN_DISTINCT_VALUES = 10
# Equal-width segments of a column's range. A random walk is rarely monotone over this many.
SEGMENT_COUNT = 6
MIN_SEGMENT_FRACTION = 0.04  # of the rows; a sparser segment is a tail, so no trend is fitted
MIN_STANDARD_ERRORS = 8.0
MIN_CORRELATION = 0.999  # between raw and scaled values; outliers make the scaling nonlinear
# Distances outside the training range, in multiples of it. A trend is linear up to the first,
# and decays to its boundary value by the second, where a sentinel such as 999999 is likelier.
EXTRAPOLATION_LIMITS = (3.0, 10.0)


@dataclass(frozen=True, eq=False)
class Trend:
    """A sum of per-column functions, each linear on both sides of its range's midpoint.

    Attributes
    ----------
    columns : ndarray of shape (n_columns,)
        Their indices in X.
    ranges : ndarray of shape (2, n_columns)
        Their minimum and maximum training values.
    slopes : ndarray of shape (2, n_columns)
        The slopes below and above the midpoint, per width of the range.
    """

    columns: np.ndarray
    ranges: np.ndarray
    slopes: np.ndarray

    def __post_init__(self) -> None:
        check_sizes(self.ranges.shape == self.slopes.shape == (2, len(self.columns)))

    def compute_values(self, X: Features) -> np.ndarray:
        """Return the function's values, of shape (n_samples, 1)."""
        low, high = self.ranges
        values = get_dense_rows(take_columns(X, self.columns), ALL)
        with np.errstate(over="ignore"):
            positions = np.nan_to_num((values - (low + high) / 2) / (high - low))
        knots = 0.5 + np.r_[-0.5, EXTRAPOLATION_LIMITS]
        extrapolated = np.interp(abs(positions), knots, [0, knots[1], 0.5])
        signed_slopes = np.where(positions > 0, self.slopes[1], -self.slopes[0])
        return (signed_slopes * extrapolated).sum(axis=1, keepdims=True)

    def evaluate_rows(self, X: Features, reduce: OutputReducer, runtime: Runtime) -> np.ndarray:
        """Return ``reduce(outputs)`` for the rows of X."""
        return reduce(self.compute_values(X))


def fit_trend(
    X: Features,
    rows: np.ndarray,
    encoder: ColumnEncoder,
    encoded_rows: EncodedRows,
    y: np.ndarray,
    weights: np.ndarray,
) -> Trend | None:
    """Return the trend of y in the columns where it is monotone, or None if there are none.

    `encoded_rows` encodes ``X[rows]``. The slopes come from a linear regression on all its
    numeric columns, so seasonality or a correlated column is not mistaken for a trend.
    """
    row_count, numeric_count = encoded_rows.values.shape
    if not numeric_count or row_count < MIN_ROWS_PER_COLUMN * numeric_count:
        return None
    fractions = weights / weights.sum()
    centered_values = encoded_rows.values - fractions @ encoded_rows.values
    y = y - fractions @ y
    weighted = centered_values.T * fractions
    inverse = np.linalg.inv(weighted @ centered_values + np.eye(numeric_count) / row_count)
    slopes = inverse @ (weighted @ y)
    residuals = y - centered_values @ slopes
    standard_errors = np.sqrt(inverse.diagonal() * (fractions @ residuals**2) / row_count)
    # Derived columns follow the input columns.
    is_input_column = encoder.varying_columns < len(np.asarray(encoder.scaling.mean))
    category_columns = find_columns_of_kind(X, ColumnKind.CATEGORIES)
    is_input_column &= ~np.isin(encoder.source_columns[:numeric_count], category_columns)
    is_significant = abs(slopes) > MIN_STANDARD_ERRORS * standard_errors
    trends = []
    for index in np.flatnonzero(is_input_column & is_significant):
        source = encoder.source_columns[index]
        column = take_columns(X, source[None])
        raw_values = get_dense_rows(column, rows)[:, 0].astype(np.float64)
        is_present = ~np.isnan(raw_values)
        raw_values = raw_values[is_present]
        scaled_values = centered_values[is_present, index]
        slope = slopes[index]
        partial_residuals = residuals[is_present] + slope * scaled_values
        end_slopes = _measure_end_slopes(raw_values, scaled_values, partial_residuals, slope)
        if end_slopes.any():
            value_range = [raw_values.min(), raw_values.max()]
            trends.append((source, value_range, end_slopes * np.ptp(scaled_values)))
    if not trends:
        return None
    sources, ranges, range_slopes = map(np.array, zip(*trends, strict=True))
    return Trend(sources, ranges.T, range_slopes.T)


def _measure_end_slopes(
    raw_values: np.ndarray, scaled_values: np.ndarray, y: np.ndarray, slope: float
) -> np.ndarray:
    """Return the slopes of y at both ends of a column, or zeros if the trend is rejected."""
    half_minimum = raw_values.min() / 2  # halving prevents overflow in the differences
    positions = (raw_values / 2 - half_minimum) / (raw_values.max() / 2 - half_minimum)
    segments = np.minimum(positions * SEGMENT_COUNT, SEGMENT_COUNT - 1).astype(np.intp)
    counts = np.bincount(segments)
    if (
        len(np.unique(raw_values)) < MIN_DISTINCT_VALUES
        or counts.min() < MIN_SEGMENT_FRACTION * len(raw_values)
        or np.corrcoef(positions, scaled_values)[0, 1] < MIN_CORRELATION
    ):
        return np.zeros(2)
    y_increments, x_increments = (
        np.diff(np.bincount(segments, values) / counts) for values in (y, scaled_values)
    )
    if (y_increments * slope <= 0).any():
        return np.zeros(2)
    # Shrink each slope toward the overall slope, by the part that noise explains.
    slope_differences = y_increments / x_increments - slope
    noise_variance = np.var(y - slope * scaled_values)
    variances = noise_variance * (1 / counts[1:] + 1 / counts[:-1]) / x_increments**2
    shrinkage = np.maximum(1 - 4 * variances / (slope_differences**2 + 1e-300), 0)
    return (slope + shrinkage * slope_differences)[[0, -1]]
