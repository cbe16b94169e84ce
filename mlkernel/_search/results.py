"""The per-fold results of a search, and their conversion to `cv_results_`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from .scoring import SINGLE_METRIC_NAME

ResultKey = tuple[int, int]  # (configuration index, fold index)


class FoldResult(NamedTuple):
    """The result of one configuration on one fold.

    Attributes
    ----------
    scores : dict
        The score for each metric name.
    weighted_score : float
        The score including class weights; NaN if `scoring` is given.
    outputs : ndarray
        The log odds or predicted values of the retained test rows.
    """

    scores: dict[str, float]
    weighted_score: float
    outputs: np.ndarray
    converged: bool
    score_time: float
    fit_time: float = 0.0


def gather_values(
    results: dict[ResultKey, FoldResult],
    shape: tuple[int, int],
    get_value: Callable[[FoldResult], float],
) -> np.ndarray:
    """Return `get_value` of each result as a (configuration, fold) array; NaN if absent."""
    values = np.full(shape, np.nan)
    for key, result in results.items():
        values[key] = get_value(result)
    return values


def get_metric_names(results: dict[ResultKey, FoldResult]) -> list[str]:
    """Return the metric names. A multi-metric scorer has only one score where it failed."""
    return list(
        max(
            (result.scores for result in results.values()),
            key=lambda scores: (len(scores), SINGLE_METRIC_NAME not in scores),
        )
    )


def build_cv_results(
    results: dict[ResultKey, FoldResult], parameters: list[dict[str, Any]], n_folds: int
) -> dict[str, Any]:
    """Return `cv_results_`, with the same columns as in GridSearchCV."""
    shape = (len(parameters), n_folds)
    cv_results = dict[str, Any]()
    for name in ["fit_time", "score_time"]:
        times = np.nan_to_num(gather_values(results, shape, attrgetter(name)))
        cv_results |= {f"mean_{name}": times.mean(axis=1), f"std_{name}": times.std(axis=1)}
    for name in parameters[0]:
        column = np.fromiter((row[name] for row in parameters), object)
        is_numeric = name in ("C", "depth")
        cv_results[f"param_{name}"] = np.array(column.tolist()) if is_numeric else column
    cv_results["params"] = parameters
    for metric in get_metric_names(results):
        scores = gather_values(
            results,
            shape,
            lambda result, key=metric: result.scores.get(key, np.nan),  # type: ignore[misc]
        )
        cv_results |= {
            f"split{fold_index}_test_{metric}": column
            for fold_index, column in enumerate(scores.T)
        }
        cv_results[f"mean_test_{metric}"] = scores.mean(axis=1)
        cv_results[f"std_test_{metric}"] = scores.std(axis=1)
        cv_results[f"rank_test_{metric}"] = rank_losses(-scores.mean(axis=1))
    return cv_results


def find_best_index(
    cv_results: dict[str, Any], metric: str, n_folds: int, errors: list[Exception]
) -> int:
    """Return the index of the best mean score, ignoring folds whose scores are all NaN."""
    scores = np.array(
        [cv_results[f"split{fold_index}_test_{metric}"] for fold_index in range(n_folds)]
    )
    scores = scores[~np.isnan(scores).all(axis=1)]
    if not len(scores) or np.isnan(means := scores.mean(axis=0)).all():
        hint = (
            f"The scorer raised {errors[0]!r}"
            if errors
            else "Use larger folds, or a different value of scoring."
        )
        raise ValueError(f"No candidate has a finite score. {hint}")
    return int(rank_losses(-means).argmin())


def rank_losses(losses: np.ndarray) -> np.ndarray:
    """Return ranks that start at 1 for the smallest loss. NaN is ranked last."""
    return rankdata(np.where(np.isnan(losses), np.inf, losses), method="min").astype(np.int32)
