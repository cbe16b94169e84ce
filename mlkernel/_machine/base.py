"""The base class of the kernel machines: prediction, scoring and scikit-learn tags."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if

from .._inputs.checks import check_features
from .._inputs.sources import DaskSource, RowSource, open_row_source
from .._inputs.table import Features
from .._inputs.targets import ClassWeight
from .._kernels.expansion import OutputReducer
from .._runtime.runtime import Runtime, open_runtime, select_available_device
from .._solvers.coding import OutputCoding
from .._utils.arrays import get_working_dtype
from .lazy import predict_lazily, score_partitions
from .model import FittedModel


def is_classification_task(machine: "BaseMachine") -> bool:
    """Return True unless ``machine.task`` is "regression"."""
    return machine.task != "regression"


class BaseMachine(BaseEstimator):
    """An estimator that validates X, and delegates prediction to the `FittedModel` in `_model`.

    A subclass defines `fit`, and lists any mixins before this class. The estimator type is
    set by `task`, never by the data: scikit-learn reads it before `fit`, to stratify folds.
    """

    task: str | None
    class_weight: ClassWeight
    max_memory: int | str | None
    device: str
    n_jobs: int | None
    verbose: bool
    random_state: int | np.random.RandomState | None
    _model: FittedModel

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """Predict labels or values.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The rows to predict. A Dask array or data frame gives a lazy Dask array.
        return_std, return_cov : bool, default=False
            For exact ridge or a search, also return the standard deviation or the
            covariance of the noise-free function, in the units of y. With `ntk` they are
            those of a process with the tangent kernel, and not of trained networks.

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions.
        uncertainty : ndarray
            If requested: the standard deviation, with the shape of `y`, or the covariance, of
            shape (n_samples, n_samples[, n_targets]).
        """
        source = open_row_source(X)
        if isinstance(source, DaskSource) and not return_cov:
            return predict_lazily(self, "predict", source, return_std)
        rows = self._check_fitted_rows(source)
        if return_std and return_cov:
            raise ValueError("Set return_std=True or return_cov=True, not both.")
        if return_std or return_cov:
            with self._open_runtime(select_available_device(self.device)) as runtime:
                process = self._get_gaussian_process()
                uncertainty = process.compute_uncertainty(rows, return_cov, runtime)
            return self._predict_values(rows), uncertainty
        if coding := self._coding:
            return self.classes_[self._evaluate_model(rows, coding.predict_labels)]
        return self._predict_values(rows)

    @available_if(is_classification_task)
    def decision_function(self, X: Any) -> np.ndarray:
        """Return a score for each class. With the SVM solver, they match those of SVC.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The rows to score.

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples,)
            `predict` gives the class of the highest score. Two classes share one
            score, which is positive for the second.
        """
        source = open_row_source(X)
        if isinstance(source, DaskSource):
            return predict_lazily(self, "decision_function", source)
        return self._compute_class_scores(lambda coding: coding.compute_scores, source)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of a classifier, or R^2 for regression.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The rows to predict.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights.

        Returns
        -------
        float
            The score; 1 is best.
        """
        source = open_row_source(X)
        if isinstance(source, DaskSource):
            return score_partitions(self, source, y, sample_weight)
        metric = accuracy_score if is_classification_task(self) else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.sparse = self.device == "cpu"
        if is_classification_task(self):
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags()
        else:
            tags.estimator_type = "regressor"
            tags.regressor_tags = RegressorTags()
        return tags

    @property
    def _coding(self) -> OutputCoding | None:
        return self._model.coding

    def _get_gaussian_process(self) -> FittedModel:
        """Return the model whose Gaussian process gives `return_std` and `return_cov`."""
        return self._model

    def _open_runtime(self, device: str) -> Runtime:
        return open_runtime(self.n_jobs, self.max_memory, device, self.verbose)

    def _check_fitted(self) -> None:
        if not hasattr(self, "n_features_in_"):
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit first."
            )

    def _check_fitted_rows(self, source: RowSource) -> Features:
        self._check_fitted()
        return check_features(self, source)

    def _require_coding(self) -> OutputCoding:
        if (coding := self._coding) is None:
            raise ValueError('This model was fitted with task="regression" and has no classes.')
        return coding

    def _compute_class_scores(
        self, get_reducer: Callable[[OutputCoding], OutputReducer], source: RowSource
    ) -> np.ndarray:
        rows = self._check_fitted_rows(source)
        scores = self._evaluate_model(rows, get_reducer(self._require_coding()))
        return scores.astype(get_working_dtype(rows), copy=False)

    def _predict_values(self, X: Features) -> np.ndarray:
        return self._model.format_predictions(self._evaluate_model(X), X)

    def _evaluate_model(self, X: Features, reduce: OutputReducer = np.asarray) -> np.ndarray:
        with self._open_runtime(select_available_device(self.device)) as runtime:
            return self._model.expansion.evaluate_rows(X, reduce, runtime)

    def _set_classes(self, classes: np.ndarray | None) -> None:
        self.__dict__.pop("classes_", None)
        if classes is not None:
            self.classes_ = classes


# The base of the mixins. It tells the type checker that `self` is a `BaseMachine`, and adds
# no class to the hierarchy at run time.
if TYPE_CHECKING:
    MachineMixin = BaseMachine
else:
    MachineMixin = object
