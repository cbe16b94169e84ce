"""The fitted estimator that a scorer receives for one candidate, C and fold."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.metaestimators import available_if

from .._inputs.duplicates import hash_rows
from .._inputs.sources import open_row_source
from .._inputs.table import Features
from .._kernels.expansion import OutputReducer
from .._machine.base import is_classification_task
from .._machine.estimator import KernelMachine
from .._machine.fitting import FitResult
from .._machine.model import FittedModel
from .._solvers.coding import OutputCoding
from .paths import FoldPath


class FoldPrediction(NamedTuple):
    """The fit and test outputs for ``path.Cs[C_index]``, with the hashes of the test rows."""

    path: FoldPath
    C_index: int
    fit: FitResult | None
    outputs: np.ndarray
    hashes: np.ndarray


class FoldMachine(KernelMachine):
    """A `KernelMachine` with precomputed outputs for the fold's test rows.

    It copies its support rows only to predict other rows. Unlike `KernelMachine`, it has
    `predict_proba`, so that a search can use probabilistic metrics.
    """

    _prediction: FoldPrediction

    def set_fitted_state(
        self, prediction: FoldPrediction, feature_attributes: dict[str, object]
    ) -> None:
        """Set the fitted state. `feature_attributes` are the search's attributes about X."""
        self.__dict__.update(feature_attributes, _prediction=prediction)
        self._set_classes(prediction.path.fold.train.classes)
        if prediction.fit:
            self._set_fitted_attributes(prediction.fit)

    @available_if(is_classification_task)
    def predict_proba(self, X: Any) -> np.ndarray:  # type: ignore[override]
        """Return class probabilities from a link that was fitted without the test rows."""
        link = self._prediction.path.links[self._prediction.C_index]
        source = open_row_source(X)
        return self._compute_class_scores(
            lambda coding: lambda outputs: link.compute_probabilities(outputs, coding), source
        )

    @cached_property
    def _model(self) -> FittedModel:  # type: ignore[override]
        if self._prediction.fit is None:
            raise ValueError(
                "Leave-one-out has no single fitted model, so a scorer can predict only the "
                "test rows that it receives. Pass cv=5."
            )
        return self._prediction.fit.build_model()

    @property
    def _coding(self) -> OutputCoding | None:
        return self._prediction.path.coding

    def _predict_values(self, X: Features) -> np.ndarray:
        return self._evaluate_model(X).reshape(-1, *self._prediction.path.fold.train.shape)

    def _evaluate_model(self, X: Features, reduce: OutputReducer = np.asarray) -> np.ndarray:
        *_, outputs, test_hashes = self._prediction
        hashes = hash_rows(X)
        if np.array_equal(hashes, test_hashes):
            return reduce(outputs.copy())
        order = test_hashes.argsort()
        rows = order[test_hashes.searchsorted(hashes, sorter=order) % len(test_hashes)]
        if np.array_equal(test_hashes[rows], hashes):
            return reduce(outputs[rows])
        return super()._evaluate_model(X, reduce)
