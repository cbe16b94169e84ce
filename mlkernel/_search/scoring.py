"""Parsing of `scoring`, and calls to its scorers as in GridSearchCV."""

import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing

from .._inputs.sources import InMemorySource

Scorer = Callable[..., Any]
SINGLE_METRIC_NAME = "score"  # as in "mean_test_score"


def parse_scoring(scoring: Any) -> dict[str, Scorer]:
    """Return the scorers by name. An empty dict selects the estimator's default score."""
    if scoring is None:
        return {}
    if isinstance(scoring, str) or callable(scoring):
        scoring = {SINGLE_METRIC_NAME: scoring}
    elif isinstance(scoring, list | tuple | set) and all(isinstance(s, str) for s in scoring):
        scoring = {name: name for name in scoring}
    if not (isinstance(scoring, Mapping) and scoring):
        raise ValueError(
            "scoring must be a metric's name, a scorer, a list of names or a dict of "
            f"either; got {scoring!r}."
        )
    return {
        name: _LogLossScorer() if scorer == "neg_log_loss" else metrics.get_scorer(scorer)
        for name, scorer in scoring.items()
    }


class _LogLossScorer:
    """The "neg_log_loss" scorer, for folds whose training or test rows may lack a class."""

    def __call__(self, machine: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        classes = np.union1d(machine.classes_, y)
        class_probabilities = machine.predict_proba(X)
        n_rows = len(class_probabilities)
        padded_probabilities = np.full((n_rows, len(classes)), 0.1 / (n_rows + len(classes)))
        padded_probabilities[:, classes.searchsorted(machine.classes_)] = class_probabilities
        padded_probabilities /= padded_probabilities.sum(axis=1, keepdims=True)
        return -metrics.log_loss(
            y, padded_probabilities, labels=classes, sample_weight=sample_weight
        )

    def get_metadata_routing(self) -> Any:
        return metrics.get_scorer("neg_log_loss").get_metadata_routing()


@dataclass(frozen=True, eq=False)
class ScoringContext:
    """The scorers and their inputs: X and y as the user passed them, and metadata.

    Attributes
    ----------
    metadata : dict
        The keyword arguments of each scorer, for all rows.
    unweighted_scorers : set or None
        The names of the scorers that have rejected `sample_weight`. None with metadata
        routing, where a scorer receives exactly the metadata that it requested.
    errors : list of Exception
        The exceptions that the scorers have raised in this process.
    """

    scorers: dict[str, Scorer]
    source: InMemorySource
    y: Any
    metadata: dict[str, dict[str, Any]]
    unweighted_scorers: set[str] | None = field(default_factory=set)
    errors: list[Exception] = field(default_factory=list)

    def make_score_function(
        self, rows: np.ndarray
    ) -> Callable[[BaseEstimator], dict[str, float]]:
        """Return a function that scores an estimator on `rows`."""
        X = self.source.select_rows(rows)
        y = _safe_indexing(self.y, rows)
        metadata = {
            name: {key: self._index_metadata(value, rows) for key, value in values.items()}
            for name, values in self.metadata.items()
        }

        def score_machine(machine: BaseEstimator) -> dict[str, float]:
            scores = {
                name: self._call_scorer_or_warn(name, (machine, X, y), metadata[name])
                for name in self.scorers
            }
            if isinstance(scores.get(SINGLE_METRIC_NAME), Mapping):  # a multi-metric scorer
                scores = scores[SINGLE_METRIC_NAME]
            return {name: float(value) for name, value in scores.items()}

        return score_machine

    def _index_metadata(self, value: Any, rows: np.ndarray) -> Any:
        is_per_row = np.ndim(value) and np.shape(value)[0] == len(self.y)
        return _safe_indexing(value, rows) if is_per_row else value

    def _call_scorer_or_warn(
        self, name: str, arguments: tuple[Any, ...], metadata: dict[str, Any]
    ) -> Any:
        try:
            return self._call_scorer(name, arguments, metadata)
        except (MemoryError, CancelledError):  # failures of the search, not of the scorer
            raise
        except Exception as error:
            self.errors.append(error)
            warnings.warn(
                f"Scoring failed, so the score on this fold is set to nan. Details: {error!r}",
                stacklevel=2,
            )
            return np.nan

    def _call_scorer(
        self, name: str, arguments: tuple[Any, ...], metadata: dict[str, Any]
    ) -> Any:
        scorer = self.scorers[name]
        if self.unweighted_scorers is None:
            return scorer(*arguments, **metadata)
        if metadata and name not in self.unweighted_scorers:
            try:
                return scorer(*arguments, **metadata)
            except TypeError as error:
                if "sample_weight" not in str(error):
                    raise
            self.unweighted_scorers.add(name)
            warnings.warn(
                f"The scorer {scorer} does not support sample_weight, so its scores are "
                "not weighted.",
                stacklevel=2,
            )
        return scorer(*arguments)
