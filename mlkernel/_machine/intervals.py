"""Prediction intervals, calibrated on held-out errors.

Each error is divided by the mean absolute error of similar predictions, and by a factor that an
auxiliary model predicts from the row. The endpoints are the quantiles of these relative errors
among rows with similar predictions, as in conformal prediction.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit

from .._inputs.piecewise_linear import compute_inlier_range
from .._inputs.table import Features
from .._inputs.targets import Targets
from .._kernels.expansion import KernelExpansion
from .._runtime.runtime import Runtime
from .error_scale import fit_error_scale_model

COVERAGES = np.linspace(0, 1, 1001)  # the coverages at which offsets are stored
MAX_BIN_COUNT = 20  # rows are binned by their predictions
ROWS_PER_BIN = 120
MIN_WINDOW_ROW_COUNT = 500  # the minimum number of rows from which quantiles are computed
MAX_NARROWING_FRACTION = 0.35  # a fraction of the nominal miss rate, 1 - coverage
# The model was selected on the held-out errors, which biases a small sample of them downward.
SELECTION_PARAMETER_COUNT = 1.5
MIN_TAIL_LEVEL = 1e-4
# Limits on the error scale model's outputs, whose squares scale the width.
SQRT_SCALE_LIMITS = (0.4, 2.5)


@dataclass(frozen=True, eq=False)
class IntervalModel:
    """The offsets from a prediction to the endpoints of its interval.

    Attributes
    ----------
    lower_offsets, upper_offsets : ndarray of shape (n_coverages, n_targets * n_bins)
        In units of relative error, for each of `COVERAGES`.
    bin_centers, bin_errors : ndarray of shape (n_targets, n_bins) or None
        Each bin's mean prediction and mean absolute error. None is one bin with error 1.
    error_scale_model : KernelExpansion or None
        Predicts the square root of the ratio of a row's expected error to its bin's.
    bounds : ndarray of shape (2, n_targets) or None
        The lower and upper bounds of y, such as zero for a count.
    """

    lower_offsets: np.ndarray
    upper_offsets: np.ndarray
    bin_centers: np.ndarray | None = None
    bin_errors: np.ndarray | None = None
    error_scale_model: KernelExpansion | None = None
    bounds: np.ndarray | None = None

    def predict_endpoints(
        self, predicted: np.ndarray, X: Features, coverage: float, runtime: Runtime
    ) -> np.ndarray:
        """Return the lower and upper endpoints, of shape (2, n_samples, n_targets)."""
        factors = (
            self.error_scale_model.evaluate_rows(X, _compute_width_factors, runtime)
            if self.error_scale_model
            else 1.0
        )
        coverage_index = int(COVERAGES.searchsorted(coverage - 1e-9))
        return self._compute_endpoints(predicted, factors, coverage_index)

    def _compute_endpoints(
        self, predicted: np.ndarray, factors: np.ndarray | float, coverage_index: int
    ) -> np.ndarray:
        offsets = np.array(
            [-self.lower_offsets[coverage_index], self.upper_offsets[coverage_index]]
        )
        if self.bin_centers is None or self.bin_errors is None or self.bounds is None:
            return predicted + offsets[:, None]
        offsets = offsets.reshape(2, *self.bin_centers.shape)
        endpoints = np.empty((2, *predicted.shape))
        for target, values in enumerate(predicted.T):
            centers = self.bin_centers[target]
            errors = _interpolate_bin_errors(values, centers, self.bin_errors[target])
            for side, side_offsets in enumerate(offsets[:, target]):
                endpoints[side, :, target] = np.interp(values, centers, side_offsets) * errors
        return np.clip(predicted + endpoints * factors, *self.bounds)

    def reduce_excess_coverage(
        self, predicted: np.ndarray, factors: np.ndarray, targets: Targets
    ) -> Self:
        """Narrow the intervals to offset the overcoverage from a point mass at a bound."""
        coverage_indices = np.arange(0, len(COVERAGES), 50)
        observed_coverages = []
        for coverage_index in coverage_indices.tolist():
            lower, upper = self._compute_endpoints(predicted, factors, coverage_index)
            is_covered = (lower <= targets.values) & (targets.values <= upper)
            observed_coverages.append(np.average(is_covered, axis=0, weights=targets.weights))
        excess = [
            np.interp(COVERAGES, COVERAGES[coverage_indices], target_coverages) - COVERAGES
            for target_coverages in zip(*observed_coverages, strict=True)
        ]
        # Rows far from the bound have no excess coverage, so the narrowing is limited.
        nominal = COVERAGES - np.clip(excess, 0, MAX_NARROWING_FRACTION * (1 - COVERAGES))
        adjusted_indices = COVERAGES.searchsorted(np.maximum.accumulate(nominal, axis=1).T)
        bin_count = self.lower_offsets.shape[1] // len(excess)
        adjusted_indices = adjusted_indices.repeat(bin_count, axis=1)
        lower_offsets = np.take_along_axis(self.lower_offsets, adjusted_indices, 0)
        upper_offsets = np.take_along_axis(self.upper_offsets, adjusted_indices, 0)
        return replace(self, lower_offsets=lower_offsets, upper_offsets=upper_offsets)


def fit_intervals(
    X: Features,
    targets: Targets,
    predicted: np.ndarray,
    all_values: np.ndarray,
    group_count: int | None,
) -> IntervalModel:
    """Calibrate intervals on the held-out predictions for the targets' rows.

    `all_values` is y for all training rows, and determines the bounds. If the rows are grouped,
    `group_count` is the effective number of independent errors.
    """
    bounds, has_point_mass = _find_target_bounds(all_values)
    errors = targets.values - predicted
    weights = targets.weights
    absolute_errors = abs(np.clip(errors, *compute_inlier_range(errors, weights)))
    independent_fraction = (group_count or len(targets)) / len(targets)
    bin_count = min(MAX_BIN_COUNT, 1 + int(independent_fraction * len(targets)) // ROWS_PER_BIN)
    orders = predicted.argsort(axis=0, kind="stable").T
    bin_centers, bin_errors = np.empty((2, len(orders), bin_count))
    expected_errors = np.empty_like(errors)
    for target, order in enumerate(orders):
        centers = bin_centers[target]
        mean_errors = bin_errors[target]
        for bin_index, rows in enumerate(np.array_split(order, bin_count)):
            centers[bin_index] = np.average(predicted[rows, target], weights=weights[rows])
            mean_errors[bin_index] = np.average(
                absolute_errors[rows, target], weights=weights[rows]
            )
        mean_errors[:] = np.maximum(mean_errors, 1e-6 * mean_errors.max() or 1e-300)
        expected_errors[:, target] = _interpolate_bin_errors(
            predicted[:, target], centers, mean_errors
        )
    model = None
    sqrt_scales = np.ones_like(errors)
    if group_count is None:  # with groups, the model would memorize each group's error
        error_scales = np.sqrt(absolute_errors / expected_errors)
        model, sqrt_scales = fit_error_scale_model(X, targets, error_scales)
    factors = _compute_width_factors(sqrt_scales)
    relative_errors = errors / (expected_errors * factors)
    min_window_size = int(MIN_WINDOW_ROW_COUNT / independent_fraction)
    window_quantiles = [
        _compute_conformal_quantiles(
            relative_errors[order[window], target], weights[order[window]], independent_fraction
        )
        for target, order in enumerate(orders)
        for window in _make_windows(len(order), bin_count, min_window_size)
    ]
    quantiles = np.array(window_quantiles).T
    intervals = IntervalModel(
        -quantiles[:, 0], quantiles[:, 1], bin_centers, bin_errors, model, bounds
    )
    if has_point_mass:
        return intervals.reduce_excess_coverage(predicted, factors, targets)
    return intervals


def _compute_width_factors(sqrt_scales: np.ndarray) -> np.ndarray:
    return np.clip(sqrt_scales, *SQRT_SCALE_LIMITS) ** 2


def _interpolate_bin_errors(
    values: np.ndarray, bin_centers: np.ndarray, bin_errors: np.ndarray
) -> np.ndarray:
    """Interpolate `bin_errors` at `values`; extrapolate an increase above the last bin."""
    middle = len(bin_centers) // 2
    error_increase = bin_errors[-1] - bin_errors[middle]
    center_distance = bin_centers[-1] - bin_centers[middle]
    is_increasing = error_increase > 0 and center_distance > 0
    slope = error_increase / center_distance if is_increasing else 0.0
    excess = np.maximum(values - bin_centers[-1], 0)
    return np.interp(values, bin_centers, bin_errors) + slope * excess


def _make_windows(n_rows: int, bin_count: int, min_size: int) -> list[slice]:
    """Return, for each bin, the slice of sorted rows centered on it."""
    window_size = min(n_rows, max(min_size, 2 * n_rows // bin_count))
    centers = (np.arange(bin_count) + 0.5) * n_rows / bin_count
    starts = np.clip(centers - window_size / 2, 0, n_rows - window_size)
    return [slice(start, start + window_size) for start in starts.astype(int)]


def _compute_conformal_quantiles(
    errors: np.ndarray, weights: np.ndarray, independent_fraction: float
) -> np.ndarray:
    """Return equal-tailed quantiles for each coverage, with a finite-sample correction."""
    order = errors.argsort()
    cumulative = weights[order].cumsum()
    ranks = (cumulative - weights[order] / 2) / cumulative[-1]
    effective_count = independent_fraction * len(errors)
    ranks = (ranks * effective_count + 0.5) / (effective_count + 1)
    levels = (1 + np.outer([-1, 1], COVERAGES)) / 2
    # A small sample does not determine extreme quantiles, so Student's t extrapolates them.
    degrees_of_freedom = max(effective_count // 2, 1)
    t_quantiles = stdtrit(degrees_of_freedom, levels.clip(MIN_TAIL_LEVEL, 1 - MIN_TAIL_LEVEL))
    tail_excess = t_quantiles - t_quantiles.clip(*stdtrit(degrees_of_freedom, ranks[[0, -1]]))
    quantiles = np.interp(levels, ranks, errors[order])
    quantiles += tail_excess * np.hypot.reduce(errors) / len(errors) ** 0.5
    return quantiles * (1 + SELECTION_PARAMETER_COUNT / effective_count)


def _find_target_bounds(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the bounds of y, and whether it has a point mass at any of them.

    An extreme with a point mass is a bound. Otherwise a non-negative y is bounded below by 0.
    """
    extremes = np.array([values.min(axis=0), values.max(axis=0)])
    has_point_mass = (values == extremes[:, None]).sum(axis=1) > max(5, len(values) / 50)
    default_bounds = [np.where(extremes[0] >= 0, 0, -np.inf), np.full(values.shape[1], np.inf)]
    return np.where(has_point_mass, extremes, default_bounds), bool(has_point_mass.any())
