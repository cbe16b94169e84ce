"""Limiting the extreme values of a regression target that the features do not explain.

The distribution of y only selects candidates: the values far from its median. Their treatment
depends on their held-out residuals under `tail_model`, and on whether they continue a tail:

- Explained values are unchanged, however large.
- An unexplained tail that continues the other values is noise with a nonzero mean. It is
  clipped, and the resulting loss in the mean is added to every row.
- A few unexplained values beyond a break in the tail are outliers, and are ignored.
"""

import warnings
from typing import NamedTuple

import numpy as np

from .piecewise_linear import OUTLIER_DISTANCE, compute_inlier_range
from .table import Features
from .tail_model import is_explained
from .target_values import TargetLimits
from .targets import Targets

# In a tail of index g, k times the log ratio of the k-th largest value to the next is
# exponential with mean g. A break is a ratio that is improbable by that law, and also large.
BREAK_SIGNIFICANCE = 8.0
MIN_BREAK_RATIO = 3.0
TAIL_INDEX_VALUE_COUNT = 20
# More unexplained rows than this are a second mode of y, unless all equal one sentinel value.
MAX_OUTLIER_FRACTION = 1 / 16
MAX_SENTINEL_FRACTION = 1 / 4
CLIPPING_FRACTION = 1 / 4  # of `inlier_limit`, the deviation at which a value is a candidate


class _TailLimits(NamedTuple):
    """The deviations from the median beyond which values are ignored, and are clipped."""

    valid: float
    clipping: float


def limit_outliers(X: Features, targets: Targets) -> Targets:
    """Return the targets of a regression with their `limits`, and without their outliers."""
    if targets.classes is not None:
        return targets
    values = targets.values
    inlier_ranges = compute_inlier_range(values, targets.weights)
    order = values.argsort(axis=0)
    cumulative_weights = targets.weights[order].cumsum(axis=0)
    median_ranks = (cumulative_weights < cumulative_weights[-1] / 2).sum(axis=0)
    median = np.take_along_axis(values, np.take_along_axis(order, median_ranks[None], 0), 0)[0]
    valid, clipping = np.empty((2, 2, len(median)))
    for target, side in np.ndindex(len(median), 2):
        sign = 2 * side - 1
        deviations = sign * (values[:, target] - median[target])
        inlier_limit = abs(inlier_ranges[:, target] - median[target]).max()
        tail = _find_tail_limits(X, targets, deviations, values[:, target], inlier_limit)
        valid[side, target], clipping[side, target] = median[target] + sign * np.array(tail)
    limits = TargetLimits(valid, clipping, np.zeros(len(median)), median)
    targets = targets.apply_limits(limits)
    return targets.apply_limits(limits._replace(mean_excess=_compute_mean_excess(targets)))


def warn_of_outliers(y: np.ndarray, weights: np.ndarray, targets: Targets) -> None:
    """Warn if `limit_outliers` has ignored any values of y that have weight."""
    if targets.limits is None:
        return
    values = y.reshape(len(y), -1)[weights > 0]
    outliers = values[np.clip(values, *targets.limits.valid) != values]
    if outliers.size:
        warnings.warn(
            f"Ignoring {outliers.size:,} of the values of y as outliers, such as "
            f"{outliers[0]:g}: they are far from all the others, and X does not predict them.",
            stacklevel=3,
        )


def _find_tail_limits(
    X: Features,
    targets: Targets,
    deviations: np.ndarray,
    values: np.ndarray,
    inlier_limit: float,
) -> _TailLimits:
    """Return the limits on one side of the median, where `deviations` are positive."""
    if not inlier_limit:
        return _TailLimits(np.inf, np.inf)
    # The first entry lets a side with no values of its own be compared with the other side.
    floor = inlier_limit / OUTLIER_DISTANCE**2
    tail = np.r_[floor, np.unique(deviations[deviations > floor])]
    has_break = (tail[1:] > inlier_limit) & (tail[1:] / MIN_BREAK_RATIO > tail[:-1])
    starts = [
        start
        for start in (np.flatnonzero(has_break) + 1).tolist()
        if tail[start] > _extrapolate_tail(tail[:start], len(tail) - start)
    ]
    stop = len(tail)
    for start in reversed(starts):
        is_member = (deviations >= tail[start]) & (deviations <= tail[stop - 1])
        fraction = np.average(is_member, weights=targets.weights)
        is_sentinel = stop - start == 1 and values[is_member][0] != 0
        is_rare = fraction <= (MAX_SENTINEL_FRACTION if is_sentinel else MAX_OUTLIER_FRACTION)
        if not is_rare or is_explained(X, targets.rows, is_member.astype(float), is_member):
            break
        stop = start
    # This limit also applies to the rows of a Dask collection outside its sample.
    valid_limit = max(inlier_limit, _extrapolate_tail(tail[:stop], 1))
    if stop < len(tail):
        valid_limit = min(valid_limit, tail[stop - 1] / 2 + tail[stop] / 2)
    clipping_limit = CLIPPING_FRACTION * inlier_limit
    is_extreme = (deviations > clipping_limit) & (deviations <= valid_limit)
    has_heavy_tail = abs(deviations).max() > inlier_limit and is_extreme.any()
    if not has_heavy_tail or (starts and starts[0] < stop):
        return _TailLimits(valid_limit, np.inf)
    # On a log scale, a prediction of the right order of magnitude explains a value.
    signal = np.arcsinh(np.clip(deviations, -inlier_limit, tail[stop - 1]) / floor)
    is_signal = is_explained(X, targets.rows, signal, is_extreme)
    return _TailLimits(valid_limit, np.inf if is_signal else clipping_limit)


def _extrapolate_tail(tail: np.ndarray, rank: int) -> float:
    """Return the largest value that continues an ascending tail, as the `rank`-th largest."""
    # Values near the median have large ratios in any distribution, so only the top third count.
    log_values = np.log(tail[-min(TAIL_INDEX_VALUE_COUNT, 1 + len(tail) // 3) :])
    spacings = np.diff(log_values)[::-1] * (rank + np.arange(1, len(log_values)))
    tail_index = spacings.mean() if len(spacings) else 0.0  # Hill's estimator
    log_ratio = max(np.log(MIN_BREAK_RATIO), BREAK_SIGNIFICANCE * tail_index / rank)
    with np.errstate(over="ignore"):
        return float(tail[-1] * np.exp(log_ratio))


def _compute_mean_excess(targets: Targets) -> np.ndarray:
    """Return the mean amount removed by clipping, weighted by how one-sided the clipping is.

    Between two heavy tails, the sum is mostly the noise of the largest value.
    """
    excess = targets.values - targets.build_target_matrix()
    fractions = targets.weights / targets.weights.sum()
    signs = np.sign(excess)
    one_sidedness = abs(fractions @ signs) / np.maximum(fractions @ abs(signs), 1e-300)
    return one_sidedness**2 * (fractions @ excess)
