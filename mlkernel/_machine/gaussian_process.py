"""The mixin for the Gaussian-process methods of exact ridge regression."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

from .._inputs.sources import open_row_source
from .._utils.blas import limit_blas_threads
from .._utils.parameters import check_count
from .base import MachineMixin, is_classification_task


def _check_gaussian_process_support(machine: "GaussianProcessMixin") -> bool:
    if is_classification_task(machine) or machine.solver == "svm":
        raise AttributeError('This method requires solver="ridge" and task="regression".')
    return True


class GaussianProcessMixin(MachineMixin):
    """Adds `sample_y` and `predict_ensemble` to a machine with a `solver` parameter."""

    solver: str | None

    @available_if(_check_gaussian_process_support)
    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: int | np.random.RandomState | None = 0
    ) -> np.ndarray:
        """Draw functions from the Gaussian process of exact ridge regression.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_rows, n_features)
            The rows at which to evaluate the functions.
        n_samples : int, default=1
            The number of functions.
        random_state : int, RandomState or None, default=0
            Seeds the draws.

        Returns
        -------
        ndarray of shape (n_rows, n_samples) or (n_rows, n_targets, n_samples)
            Draws with the mean and covariance of ``predict(X, return_cov=True)``.
        """
        sample_count = check_count(n_samples, "n_samples")
        rng = check_random_state(random_state)
        mean, covariance = self.predict(X, return_cov=True)
        draws = []
        for matrix in np.moveaxis(np.atleast_3d(covariance), -1, 0):
            eigenvalues, eigenvectors = np.linalg.eigh(matrix)
            matrix_sqrt = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
            draws.append(matrix_sqrt @ rng.standard_normal((len(mean), sample_count)))
        noise = np.stack(draws, axis=1).reshape(*mean.shape, sample_count)
        return mean[..., None] + noise.astype(mean.dtype)

    @available_if(_check_gaussian_process_support)
    def predict_ensemble(
        self,
        X: Any,
        time: ArrayLike = np.inf,
        return_std: bool = False,
        return_cov: bool = False,
    ) -> Any:
        """Predict as an ensemble of infinitely wide networks does after gradient descent.

        Requires ``ntk=True`` and ``scale=False``. The networks are randomly initialized, and
        minimize half the mean squared error of the uncentered y. 1 / C weights a penalty on the
        distance from the initial weights, so a very large C is unregularized gradient descent.
        The running time is cubic in the number of training rows.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The rows to predict.
        time : float or array-like of shape (n_times,), default=inf
            The learning rate times the number of steps. A list adds a first axis.
        return_std, return_cov : bool, default=False
            Also return the standard deviation or the covariance across the networks. It is the
            same for every target.

        Returns
        -------
        mean : ndarray of shape ([n_times, ]n_samples[, n_targets])
            The networks' mean prediction, in float64.
        uncertainty : ndarray of shape ([n_times, ]n_samples[, n_samples])
            The standard deviation or the covariance, if requested.
        """
        X = self._check_fitted_rows(open_row_source(X))
        times = np.asarray(time, np.float64)
        if return_std and return_cov:
            raise ValueError("Set return_std=True or return_cov=True, not both.")
        if times.ndim > 1 or not (times >= 0).all():
            raise ValueError(f"time must be a number >= 0 or a list of them, got {time!r}.")
        uncertainty_kind = "variance" if return_std else "covariance" if return_cov else None
        with self._open_runtime("cpu") as runtime, limit_blas_threads():
            ensemble = self._model.build_ensemble(runtime)
            means, uncertainties = ensemble.predict(X, times.ravel(), uncertainty_kind)
        means = means.reshape(*times.shape, X.shape[0], *self._model.target_shape)
        if uncertainty_kind is None:
            return means
        uncertainties = uncertainties.reshape(times.shape + uncertainties.shape[1:])
        return means, np.sqrt(np.maximum(uncertainties, 0)) if return_std else uncertainties
