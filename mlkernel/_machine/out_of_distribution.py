"""Estimating the prediction error caused by values that were absent from the training data.

A missing value in a column that was complete, or an unseen category, is imputed with a typical
value, so its row appears close to the training rows. To measure the effect, the value is
replaced by quantiles of its column, and the row is predicted again.

For a value outside the training range, the step from the boundary is repeated inside the range.
The change in the output there, minus the change predicted outside, is a sample of the error.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .._inputs.quantiles import make_uniform_levels
from .._inputs.schema import SECONDS_PER_DAY
from .._inputs.table import (
    MISSING,
    UNSEEN,
    ColumnKind,
    Features,
    find_columns_of_kind,
    get_sources,
    iterate_column_blocks,
)
from .._inputs.targets import Targets
from .._utils.arrays import check_sizes, split_rows

SAMPLE_COUNT = 16
# A model can learn the effect of missing values from this many in a column. Intervals need a
# larger fraction of them to calibrate their effect on the errors.
MIN_LEARNED_COUNT = 10
MIN_CALIBRATED_FRACTION = 0.1
MAX_UNSEEN_FRACTION = 0.5  # beyond it a column holds identifiers, and held-out rows have them
MIN_IMPORTANCE = 0.005
# The most extreme held-out rows were also outside the range of the others, so calibration
# covers about twice the distance from the extreme value to the value at this rank from it.
MARGIN_RANK = 3
MAX_STEP_FRACTION = 0.5
MAX_STEP_COUNT = 4.0  # a longer step counts as several, whose errors add as in a random walk
SMOOTHING_CORRECTION = 1.3  # the roughness of the true function over that of the smoother model
TREND_UNCERTAINTY = 0.1  # of the change that the model predicts beyond the range
# Shifting a date by whole years of 52 weeks, or else by weeks, keeps its cycles.
DATE_PERIODS = (364 * SECONDS_PER_DAY, 7 * SECONDS_PER_DAY)

Predictor = Callable[[Features], np.ndarray]  # gives outputs of shape (n_samples, n_outputs)


@dataclass(frozen=True, eq=False)
class ColumnSummary:
    """Statistics of the columns of a dense training X.

    Attributes
    ----------
    samples : ndarray of shape (SAMPLE_COUNT, n_columns)
        Evenly spaced quantiles of each column, in random order.
    ranges : ndarray of shape (2, n_columns)
        Infinite for categories, and for columns that the model does not use.
    margins : ndarray of shape (2, n_columns)
        A value within this distance of the range counts as in range.
    periods : ndarray of shape (n_columns,)
        For dates, the period that shifts are multiples of; otherwise 0.
    unknown_codes : ndarray of shape (2, n_columns)
        The codes of missing (possibly NaN) and unseen values; infinity if they need no check.
    """

    samples: np.ndarray
    ranges: np.ndarray
    margins: np.ndarray
    periods: np.ndarray
    unknown_codes: np.ndarray

    def __post_init__(self) -> None:
        arrays = self.samples, self.ranges, self.margins, self.periods, self.unknown_codes
        check_sizes(len({array.shape[-1] for array in arrays}) == 1)

    def sample_changes(
        self, X: Features, predict: Predictor, output_count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield indices of out-of-distribution rows, and samples of their output errors.

        The samples have shape (SAMPLE_COUNT, n_rows, output_count).
        """
        samplers = self._sample_imputation_changes, self._sample_extrapolation_errors
        blocks = [] if hasattr(X, "nnz") else split_rows(*X.shape)
        for block in blocks:
            values = X[block]
            masks = self._find_out_of_distribution(values)
            rows = np.flatnonzero(masks.any(axis=(0, 2)))
            for batch in split_rows(len(rows), SAMPLE_COUNT * max(X.shape[1], output_count)):
                changes = np.zeros((SAMPLE_COUNT, len(rows[batch]), output_count))
                for mask, sample_errors in zip(masks, samplers, strict=True):
                    is_affected = mask[rows[batch]].any(axis=1)
                    if len(affected := rows[batch][is_affected]):
                        errors = sample_errors(values[affected], mask[affected], predict)
                        changes[:, is_affected] += errors
                if changes.size:
                    yield block.start + rows[batch], changes

    def _find_out_of_distribution(self, X: np.ndarray) -> np.ndarray:
        """Return the stacked masks of unknown values and of out-of-range values."""
        is_unknown = (X[:, None] == self.unknown_codes).any(axis=1)
        is_unknown |= np.isnan(X) & np.isnan(self.unknown_codes[0])
        with np.errstate(over="ignore"):
            low, high = self.ranges + [[-1], [1]] * self.margins
        return np.array([is_unknown, (low > X) | (high < X)])

    def _sample_imputation_changes(
        self, X: np.ndarray, is_unknown: np.ndarray, predict: Predictor
    ) -> np.ndarray:
        """Return the output changes when the unknown values are replaced by each sample."""
        replacements = np.vstack([X[is_unknown], self.samples[:, np.nonzero(is_unknown)[1]]])
        outputs = _predict_variants(X, is_unknown, replacements, predict)
        return outputs[1:] - outputs[0]

    def _sample_extrapolation_errors(
        self, X: np.ndarray, is_out_of_range: np.ndarray, predict: Predictor
    ) -> np.ndarray:
        """Return the extrapolated step's errors, against the same step shifted into range."""
        rows, columns = np.nonzero(is_out_of_range)
        low, high = self.ranges[:, columns]
        edges = np.clip(X[is_out_of_range], low, high)
        with np.errstate(over="ignore"):
            widths = high - low
            full_steps = X[is_out_of_range] - edges
            steps = np.clip(full_steps, -MAX_STEP_FRACTION * widths, MAX_STEP_FRACTION * widths)
            step_counts = np.ones(len(X))
            np.maximum.at(step_counts, rows, np.minimum(full_steps / steps, MAX_STEP_COUNT))
        shifts = abs(steps) + np.outer(make_uniform_levels(SAMPLE_COUNT), widths - abs(steps))
        shifts = _round_shifts(shifts, abs(steps), widths, self.periods[columns])
        starts = np.vstack([edges, edges - np.sign(steps) * shifts])
        replacements = np.vstack([starts, starts + steps])
        before, after = np.split(
            _predict_variants(X, is_out_of_range, replacements, predict), 2
        )
        predicted, observed = np.split(after - before, [1])
        signs = (-1) ** np.arange(SAMPLE_COUNT)[:, None, None]
        errors = observed - predicted * (1 + TREND_UNCERTAINTY * signs)
        return SMOOTHING_CORRECTION * errors * np.sqrt(step_counts[:, None])


def _predict_variants(
    X: np.ndarray, is_replaced: np.ndarray, replacements: np.ndarray, predict: Predictor
) -> np.ndarray:
    """Return outputs of shape (len(replacements), n_samples, n_outputs)."""
    variants = np.tile(X.astype(np.float64), (len(replacements), 1, 1))
    variants[:, is_replaced] = replacements
    return predict(variants.reshape(-1, X.shape[1])).reshape(*variants.shape[:2], -1)


def _round_shifts(
    shifts: np.ndarray, low: np.ndarray, high: np.ndarray, periods: np.ndarray
) -> np.ndarray:
    """Round shifts to multiples of their positive `periods`, between `low` and `high`."""
    safe_periods = np.where(periods > 0, periods, 1)
    multiples = (shifts / safe_periods).round()
    multiples = np.clip(multiples, np.ceil(low / safe_periods), high // safe_periods)
    return np.where(periods > 0, multiples * safe_periods, shifts)


def summarize_columns(
    X: Features, targets: Targets, importances: np.ndarray | None
) -> ColumnSummary | None:
    """Return the summary of the targets' rows of X, or None if X is sparse."""
    if hasattr(X, "nnz"):
        return None
    rows = targets.rows
    columns = np.arange(X.shape[1])
    is_category = np.isin(columns, find_columns_of_kind(X, ColumnKind.CATEGORIES))
    samples = np.empty((SAMPLE_COUNT, len(columns)))
    ranges, margins = np.empty((2, 2, len(columns)))
    missing_counts, unseen_counts = np.empty((2, len(columns)))
    for block, values in iterate_column_blocks(X, columns):
        values = np.sort(values[rows].T, axis=1)  # NaN comes last
        present_counts = len(rows) - np.isnan(values).sum(axis=1)
        levels = np.r_[0, make_uniform_levels(SAMPLE_COUNT), 1]
        indices = np.outer(np.maximum(present_counts - 1, 0), levels).round().astype(np.intp)
        quantiles = np.take_along_axis(values, indices, axis=1).T
        samples[:, block] = quantiles[1:-1]
        ranges[:, block] = quantiles[[0, -1]]
        inner_indices = [[MARGIN_RANK, -MARGIN_RANK]] + indices[:, [0, -1]]
        inner_indices = np.clip(inner_indices, 0, indices[:, -1:])
        inner_values = np.take_along_axis(values, inner_indices, axis=1).T
        with np.errstate(over="ignore"):
            margins[:, block] = 2 * abs(inner_values - ranges[:, block])
        missing_counts[block] = np.where(
            is_category[block], (values == MISSING).sum(axis=1), len(rows) - present_counts
        )
        unseen_counts[block] = (values == UNSEEN).sum(axis=1)
    is_used = ranges[0] < ranges[1]
    if importances is not None:
        is_used &= importances[get_sources(X)] >= MIN_IMPORTANCE
    calibrated_count = 0 if targets.n_classes else MIN_CALIBRATED_FRACTION * len(rows)
    is_missing_rare = is_used & (missing_counts < max(MIN_LEARNED_COUNT, calibrated_count))
    is_unseen_rare = is_used & is_category & (unseen_counts < MAX_UNSEEN_FRACTION * len(rows))
    missing_codes = np.where(is_missing_rare, np.where(is_category, MISSING, np.nan), np.inf)
    unknown_codes = np.array([missing_codes, np.where(is_unseen_rare, UNSEEN, np.inf)])
    periods = np.zeros(len(columns))
    for column in find_columns_of_kind(X, ColumnKind.DATES, ColumnKind.ZONED_DATES):
        span = ranges[1, column] - ranges[0, column]
        periods[column] = next((period for period in DATE_PERIODS if 2 * period <= span), 0)
    ranges[:, is_category | ~is_used] = [[-np.inf], [np.inf]]
    samples = np.random.default_rng(0).permuted(samples, axis=0)
    return ColumnSummary(samples, ranges, np.nan_to_num(margins), periods, unknown_codes)
