"""Class probabilities, calibrated on held-out outputs."""

from dataclasses import dataclass

import numpy as np

from .._inputs.targets import Targets
from .._solvers.coding import OutputCoding
from .._utils.arrays import split_range

DEFAULT_INVERSE_TEMPERATURE = 4.0  # maps an SVM margin of 1 to an initial probability of 98%
MAX_SEGMENT_COUNT = 8
ROWS_PER_SEGMENT = 20
LOG_SLOPE_PRIOR_STD = 0.6  # of the difference between the log slopes of adjacent segments
MAX_ITERATIONS = 30
MAX_ENTRY_COUNT = 2**18  # of the log odds that a link is fitted to; each takes 200 bytes


@dataclass(frozen=True, eq=False)
class ProbabilityLink:
    """The softmax of one increasing, piecewise linear function of the classes' log odds.

    All classes share the function, so it preserves their order. Its knots let it adapt to a
    rare class, whose scores all lie in a narrow range, and to least squares, whose outputs
    already approximate probabilities.

    Attributes
    ----------
    inverse_temperature : float
        Passed to `OutputCoding.compute_log_odds`.
    knots : sequence of shape (n_segments - 1,)
        The breakpoints of the function.
    slopes : sequence of shape (n_segments,)
        The slope on each segment.
    """

    inverse_temperature: float
    knots: np.ndarray | tuple[()] = ()
    slopes: np.ndarray | tuple[float] = (1.0,)

    def convert_log_odds(self, log_odds: np.ndarray) -> np.ndarray:
        """Return the probabilities for log odds of shape (n_samples, n_classes)."""
        segments = _clip_to_segments(log_odds, np.asarray(self.knots))
        return _compute_softmax(np.tensordot(self.slopes, segments, 1)).T.copy()

    def compute_probabilities(self, outputs: np.ndarray, coding: OutputCoding) -> np.ndarray:
        """Return class probabilities whose largest is the predicted class."""
        log_odds = coding.compute_log_odds(outputs, self.inverse_temperature)
        result = self.convert_log_odds(log_odds)
        rows = np.arange(len(result))
        predicted_labels = coding.predict_labels(outputs)
        # In a near tie, the predicted class can differ from the most probable one. Their
        # probabilities are then swapped.
        predicted = rows, predicted_labels
        largest = rows, result.argmax(axis=1)
        result[predicted], result[largest] = result[largest], result[predicted]
        return promote_predicted_class(result, predicted_labels)


def promote_predicted_class(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return probabilities whose argmax is `labels`, by a margin that float32 preserves.

    A label's probability is averaged with its row's maximum, which is the smallest such change.
    """
    rows = np.arange(len(labels))
    mean = (probabilities[rows, labels] + probabilities.max(axis=1)) / 2
    result = np.minimum(probabilities, mean[:, None])
    result[rows, labels] = mean
    is_tied = (result > mean[:, None] * (1 - 1e-6)).sum(axis=1) > 1
    result[rows[is_tied], labels[is_tied]] *= 1 + 1e-6
    return result / result.sum(axis=1, keepdims=True)


def fit_link(log_odds: np.ndarray, targets: Targets) -> tuple[ProbabilityLink, np.ndarray]:
    """Return the link that minimizes log loss on held-out `log_odds`, and each row's loss.

    As in Platt scaling, the labels are smoothed by 1 / (n_rows + 2), so that a model with no
    errors does not give probabilities of 0 and 1.
    """
    n_rows, n_classes = log_odds.shape
    weights = targets.weights / targets.weights.mean()
    if (stride := -(-log_odds.size // MAX_ENTRY_COUNT)) > 1 and n_rows > 1:
        link = fit_link(log_odds[::stride], targets[::stride])[0]
        likelihoods = np.empty(n_rows)
        for block in split_range(n_rows, MAX_ENTRY_COUNT // n_classes):
            probabilities = link.convert_log_odds(log_odds[block])
            rows = np.arange(len(probabilities))
            likelihoods[block] = probabilities[rows, targets.values[block]]
        return link, -np.log(likelihoods + 1e-300)
    segment_count = min(MAX_SEGMENT_COUNT, 1 + n_rows // ROWS_PER_SEGMENT)
    top_log_odds = np.sort(np.sort(log_odds, axis=1)[:, -2:], axis=None)
    knot_indices = np.arange(1, segment_count) * len(top_log_odds) // segment_count
    knots = np.unique(top_log_odds[knot_indices])
    segments = _clip_to_segments(log_odds, knots)
    label_smoothing = 1 / (2 + n_rows)
    labels = np.full((n_classes, n_rows), label_smoothing / n_classes)
    labels[targets.values, np.arange(n_rows)] += 1 - label_smoothing
    slopes = _fit_slopes(segments, labels, weights, top_log_odds[-1] - top_log_odds[0] or 1.0)
    probabilities = _compute_softmax(np.tensordot(slopes, segments, 1))
    losses = -np.log(probabilities[targets.values, np.arange(n_rows)] + 1e-300)
    return ProbabilityLink(DEFAULT_INVERSE_TEMPERATURE, knots, slopes), losses


def _fit_slopes(
    segments: np.ndarray, labels: np.ndarray, weights: np.ndarray, span: float
) -> np.ndarray:
    """Minimize the log loss plus a smoothness penalty, by Gauss-Newton on the log slopes."""
    segment_count = len(segments)
    flat_segments = segments.reshape(segment_count, -1)
    observed = flat_segments @ (labels * weights).ravel()
    differences = np.diff(np.eye(segment_count), axis=0) / LOG_SLOPE_PRIOR_STD
    prior_precision = differences.T @ differences
    damping = 1e-3 * np.eye(segment_count)

    def compute_loss(log_slopes: np.ndarray) -> tuple[float, np.ndarray]:
        scores = (np.exp(log_slopes) @ flat_segments).reshape(labels.shape)
        probabilities = _compute_softmax(scores)
        loss = -weights @ (labels * np.log(probabilities + 1e-300)).sum(axis=0)
        return loss + log_slopes @ prior_precision @ log_slopes / 2, probabilities

    log_slopes = np.full(segment_count, np.log(8 / span))
    loss, probabilities = compute_loss(log_slopes)
    for _ in range(MAX_ITERATIONS):
        slopes = np.exp(log_slopes)
        weighted = segments * (probabilities * weights)
        means = weighted.sum(axis=1)
        gradient = slopes * (means.sum(axis=1) - observed) + prior_precision @ log_slopes
        second_moments = weighted.reshape(segment_count, -1) @ flat_segments.T
        covariance = second_moments - (means / weights) @ means.T
        hessian = covariance * np.outer(slopes, slopes) + prior_precision + damping
        step = np.linalg.solve(hessian, gradient)
        step /= max(1, abs(step).max() / 1.5)
        while (trial := compute_loss(log_slopes - step))[0] > loss and abs(step).max() > 1e-3:
            step /= 2
        loss_decrease = loss - trial[0]
        log_slopes = log_slopes - step
        loss, probabilities = trial
        if loss_decrease < 0.01:
            break
    return np.exp(log_slopes)


def _clip_to_segments(log_odds: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return each score clipped to each segment, in shape (n_segments, n_classes, n_rows)."""
    edges = np.r_[-np.inf, knots, np.inf][:, None, None]
    return np.clip(np.array(log_odds.T, np.float64, order="C"), edges[:-1], edges[1:])


def _compute_softmax(scores: np.ndarray) -> np.ndarray:
    """Return the softmax along axis 0, which for few classes is much faster than axis -1."""
    odds = np.exp(scores - scores.max(axis=0))
    return odds / odds.sum(axis=0)
