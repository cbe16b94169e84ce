"""Converting a model's outputs to probabilities or intervals, including for distant rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtri

from .._inputs.table import Features
from .._runtime.runtime import Runtime
from .._solvers.coding import OutputCoding
from .distance_curve import DistanceContext, DistanceCurve, HeldOutRows, fit_distance_curve
from .intervals import IntervalModel, fit_intervals
from .link import ProbabilityLink, fit_link, promote_predicted_class
from .out_of_distribution import ColumnSummary, Predictor, summarize_columns

CURVE_COVERAGE = 0.9  # the coverage at which the distance curve is fitted
# The penalty per unit of distance outside an interval. The standard interval score uses 20 at
# that coverage. This is higher, since the kernel was selected on the rows that fit the curve.
MISS_PENALTY = 30.0
EXTRA_STD_FACTORS = np.r_[0, np.geomspace(0.1, 3, 24)]  # times the root mean square error
MIXTURE_WEIGHTS = np.linspace(0, 0.95, 20)
# Subset models have larger errors than the full model, so a distance bin is adjusted only if
# that lowers its interval score by this fraction, or its log loss by this amount.
MIN_SCORE_GAIN = 0.2
MIN_LOG_LOSS_GAIN = 0.1


@dataclass(frozen=True, eq=False)
class Calibration:
    """A calibration on held-out rows, with adjustments for out-of-distribution rows.

    Attributes
    ----------
    base : ProbabilityLink or IntervalModel
        The calibration for classification or for regression, respectively.
    distance_curve : DistanceCurve or None
        The adjustment for rows far from every training row.
    column_summary : ColumnSummary or None
        The adjustment for rows with missing, unseen or out-of-range values.
    class_frequencies : ndarray of shape (n_classes,) or None
        The prior probabilities, toward which those of distant rows are shrunk.
    bounds : ndarray of shape (2, n_targets) or None
        Predictions are clipped to these. If set, each interval contains its prediction.
    """

    base: ProbabilityLink | IntervalModel
    distance_curve: DistanceCurve | None = None
    column_summary: ColumnSummary | None = None
    class_frequencies: np.ndarray | None = None
    bounds: np.ndarray | None = None

    def clip_predictions(self, predicted: np.ndarray) -> np.ndarray:
        """Return predictions of shape (n_samples, n_targets), within the bounds of y."""
        return predicted if self.bounds is None else np.clip(predicted, *self.bounds)

    def compute_probabilities(
        self, X: Features, predict: Predictor, coding: OutputCoding, runtime: Runtime
    ) -> np.ndarray:
        """Return the class probabilities of the rows of X."""
        assert isinstance(self.base, ProbabilityLink)
        outputs = predict(X)
        probabilities = self.base.compute_probabilities(outputs, coding)
        for rows, changes in self._sample_changes(X, predict, outputs):
            sampled_outputs = np.vstack(outputs[rows] + changes)
            samples = self.base.compute_probabilities(sampled_outputs, coding)
            probabilities[rows] = samples.reshape(len(changes), len(rows), -1).mean(axis=0)
        if self.distance_curve:
            mixture_weights = self.distance_curve.compute_values(X, runtime)
            probabilities += mixture_weights * (self.class_frequencies - probabilities)
        return promote_predicted_class(probabilities, coding.predict_labels(outputs))

    def compute_intervals(
        self, X: Features, predict: Predictor, coverage: float, runtime: Runtime
    ) -> np.ndarray:
        """Return the lower and upper endpoints, of shape (2, n_samples, n_targets)."""
        assert isinstance(self.base, IntervalModel)
        outputs = predict(X)
        endpoints = self.base.predict_endpoints(outputs, X, coverage, runtime)
        if self.bounds is None:
            return endpoints
        predicted = self.clip_predictions(outputs)
        if self.distance_curve:
            extra_stds = self.distance_curve.compute_values(X, runtime)
        else:
            extra_stds = np.zeros_like(predicted)
        for rows, changes in self._sample_changes(X, predict, outputs):
            # A new error is within the largest of n others with probability n / (n + 1).
            change_stds = abs(changes).max(axis=0) / ndtri(1 - 0.5 / (len(changes) + 1))
            extra_stds[rows] = np.hypot(extra_stds[rows], change_stds)
        return _widen_intervals(endpoints, predicted, extra_stds, coverage, self.bounds)

    def _sample_changes(
        self, X: Features, predict: Predictor, outputs: np.ndarray
    ) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        if not self.column_summary:
            return ()
        return self.column_summary.sample_changes(X, predict, outputs.shape[1])


def _widen_intervals(
    endpoints: np.ndarray,
    predicted: np.ndarray,
    extra_stds: np.ndarray,
    coverage: float,
    bounds: np.ndarray,
) -> np.ndarray:
    """Widen the intervals to contain `predicted` and independent errors of `extra_stds`."""
    signs = np.array([-1, 1])[:, None, None]
    half_widths = np.maximum(signs * (endpoints - predicted), 0)
    half_widths = np.hypot(half_widths, ndtri((1 + coverage) / 2) * extra_stds)
    return np.clip(predicted + signs * half_widths, *bounds)


def fit_calibration(
    X: Features,
    held_out: HeldOutRows,
    distance_context: DistanceContext | None,
    groups: np.ndarray | None,
    runtime: Runtime,
    importances: np.ndarray | None = None,
) -> Calibration:
    """Calibrate on held-out log odds or predicted values.

    `distance_context` is None for images, whose kernel is too slow for further fits. `groups`
    has a label for each row of X, if whole groups were held out. `importances` has one entry
    per input feature, if known.
    """
    targets, outputs = held_out
    all_targets = distance_context.targets if distance_context else targets
    frequencies = bounds = None
    base: ProbabilityLink | IntervalModel
    if targets.n_classes:
        base = fit_link(outputs, targets)[0]
        fractions = all_targets.weights / all_targets.weights.sum()
        frequencies = np.bincount(all_targets.values, fractions, targets.n_classes)
        fit_bin = partial(_fit_mixture_weight, base, frequencies)
    else:
        group_count = None if groups is None else len(np.unique(groups[targets.rows]))
        base = fit_intervals(X, targets, outputs, all_targets.values, group_count)
        bounds = base.bounds
        fit_bin = partial(_fit_extra_std, base, X, runtime)
    if distance_context is None:
        return Calibration(base, bounds=bounds)
    column_summary = summarize_columns(X, distance_context.targets, importances)
    curve = fit_distance_curve(held_out, distance_context, fit_bin, runtime)
    return Calibration(base, curve, column_summary, frequencies, bounds)


def _fit_mixture_weight(
    link: ProbabilityLink, frequencies: np.ndarray, rows: HeldOutRows
) -> np.ndarray:
    """Return the log-loss-optimal weight of `frequencies`; 0 below `MIN_LOG_LOSS_GAIN`."""
    labels = rows.targets.values
    likelihoods = link.convert_log_odds(rows.outputs)[np.arange(len(labels)), labels]
    mixtures = likelihoods + MIXTURE_WEIGHTS[:, None] * (frequencies[labels] - likelihoods)
    losses = -np.average(np.log(mixtures + 1e-300), axis=1, weights=rows.targets.weights)
    return MIXTURE_WEIGHTS[[losses.argmin() * (losses[0] - losses.min() > MIN_LOG_LOSS_GAIN)]]


def _fit_extra_std(
    intervals: IntervalModel, X: Features, runtime: Runtime, rows: HeldOutRows
) -> np.ndarray:
    """Return the extra std that minimizes the interval score; 0 below `MIN_SCORE_GAIN`."""
    assert intervals.bounds is not None
    targets, outputs = rows
    endpoints = intervals.predict_endpoints(outputs, X[targets.rows], CURVE_COVERAGE, runtime)
    predicted = np.clip(outputs, *intervals.bounds)
    rmse = np.hypot.reduce(targets.values - predicted, axis=0) / np.sqrt(len(targets))
    scores = np.empty((len(EXTRA_STD_FACTORS), len(rmse)))
    for index, factor in enumerate(EXTRA_STD_FACTORS):
        lower, upper = _widen_intervals(
            endpoints, predicted, factor * rmse, CURVE_COVERAGE, intervals.bounds
        )
        miss_distances = abs(targets.values - np.clip(targets.values, lower, upper))
        scores[index] = targets.weights @ (upper - lower + MISS_PENALTY * miss_distances)
    is_improved = scores.min(axis=0) < (1 - MIN_SCORE_GAIN) * scores[0]
    return is_improved * EXTRA_STD_FACTORS[scores.argmin(axis=0)] * rmse
