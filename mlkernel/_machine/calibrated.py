"""The mixin for calibrated probabilities and prediction intervals."""

from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from .._inputs.sources import DaskSource, open_row_source
from .._inputs.table import Features
from .._utils.arrays import get_row_width, get_working_dtype, split_rows
from .._utils.parameters import check_positive
from .base import MachineMixin, is_classification_task
from .calibration import Calibration
from .lazy import predict_lazily


class CalibrationMixin(MachineMixin):
    """Adds `predict_proba` and `predict_interval` to a machine that fits `_calibration`."""

    _calibration: Calibration

    @available_if(is_classification_task)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return class probabilities, calibrated on held-out rows.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The rows to predict.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The largest in each row is the class that `predict` gives.
        """
        source = open_row_source(X)
        if isinstance(source, DaskSource):
            return predict_lazily(self, "predict_proba", source)
        rows = self._check_fitted_rows(source)
        coding = self._require_coding()
        row_width = max(coding.n_outputs, get_row_width(rows) // 8)
        probabilities = np.empty((rows.shape[0], coding.n_classes), get_working_dtype(rows))
        with self._open_runtime("cpu") as runtime:
            for block in split_rows(rows.shape[0], row_width, 2**17):
                probabilities[block] = self._calibration.compute_probabilities(
                    rows[block], predict=self._evaluate_model, coding=coding, runtime=runtime
                )
        return probabilities

    @available_if(lambda machine: not is_classification_task(machine))
    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return prediction intervals, calibrated on held-out rows.

        They are wider where the held-out errors were larger, for rows far from the training
        rows, and for rows with values absent from the training data. They may be asymmetric.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The rows to predict.
        coverage : float, default=0.9
            The fraction of new targets that the intervals should contain.

        Returns
        -------
        lower, upper : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The endpoints of the intervals.
        """
        if not check_positive(coverage, "coverage") < 1:
            raise ValueError(f"coverage must be between 0 and 1, got {coverage!r}.")
        source = open_row_source(X)
        if isinstance(source, DaskSource):
            return predict_lazily(self, "predict_interval", source, coverage)
        rows = self._check_fitted_rows(source)
        if self._coding:
            raise ValueError("This model was fitted for classification and has no intervals.")
        with self._open_runtime("cpu") as runtime:
            endpoints = self._calibration.compute_intervals(
                rows, self._evaluate_model, coverage, runtime
            )
        lower, upper = self._model.format_predictions(endpoints, rows)
        return lower, upper

    def _predict_values(self, X: Features) -> np.ndarray:
        values = self._calibration.clip_predictions(self._evaluate_model(X))
        return self._model.format_predictions(values, X)
