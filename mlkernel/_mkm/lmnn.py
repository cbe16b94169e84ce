"""Large margin nearest neighbor (LMNN) metric learning."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import eigh
from scipy.optimize import OptimizeResult, minimize
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._inputs.checks import check_labeled_data, check_rows, restore_state_on_error
from .._inputs.moments import compute_moments
from .._inputs.scaling import Scaling, compute_column_factors
from .._inputs.table import Features
from .._runtime.runtime import open_runtime
from .._utils.arrays import get_working_dtype
from .._utils.blas import limit_blas_threads
from .._utils.parameters import check_count, check_positive
from .loss import MarginLoss
from .neighbors import compute_target_distances, find_target_neighbors

# At the optimum, target neighbors are a few margins away. Starting there gives few impostors.
_INITIAL_TARGET_DISTANCE = 3.0
# The first L-BFGS step has norm 1. A step comparable to the norm of the map could collapse
# the rows and make every pair an impostor pair.
_INITIAL_NORM = 10.0
# The decrease in one iteration is noisy, so it is averaged over this many iterations.
_CONVERGENCE_WINDOW = 4


class LMNN(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Large margin nearest neighbor: a linear map that brings same-class rows together.

    A row's target neighbors are its nearest rows of the same class in X as given. With d the
    squared distance after the map, it minimizes the loss of Weinberger and Saul: the mean,
    over rows i and their target neighbors j, of this sum over rows l of other classes::

        (1 - push) d(i, j) + push * sum(max(0, 1 + d(i, j) - d(i, l)) for l)

    Time is quadratic in the number of rows, and memory linear.

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of target neighbors per row. Rows of a smaller class have fewer.
    n_components : int, default=None
        The number of output features. None means the number of input features.
    push : float, default=0.5
        The weight of the margin violations by other classes, above 0 and below 1.
    max_iter : int, default=500
        The maximum number of L-BFGS iterations.
    tol : float, default=1e-3
        Stop when the mean relative decrease of the loss over the last four iterations is
        below `tol`. A loss below 1 counts as 1.
    n_jobs : int, default=None
        The number of threads. None means all cores not used by an outer parallel search.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map: `transform` returns ``X @ components_.T``.
    loss_ : float
        The loss under that map.
    n_iter_ : int
        The number of iterations run.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X had any.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> from mlkernel import LMNN
    >>> X, y = load_wine(return_X_y=True)
    >>> model = make_pipeline(LMNN(), KNeighborsClassifier(3)).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """

    def __init__(
        self,
        n_neighbors: int = 3,
        *,
        n_components: int | None = None,
        push: float = 0.5,
        max_iter: int = 500,
        tol: float = 1e-3,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.push = push
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn the map.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        LMNN
            This estimator.
        """
        with restore_state_on_error(self):
            rows, classes = check_labeled_data(self, X, y)
            self._check_parameters()
            self._fit_components(rows, classes.values)
        return self

    def _fit_components(self, X: Features, labels: np.ndarray) -> None:
        order = np.argsort(labels, kind="stable")
        # The optimization uses standardized columns, for which it is well conditioned. The
        # target neighbors and the initial map are computed from the unscaled columns.
        moments = compute_moments(X, np.full(len(labels), 1 / len(labels)))
        factor = compute_column_factors(moments, moments.relative_std.sum())
        rows = Scaling(False, moments.mean, factor).transform(X, order, get_working_dtype(X))
        labels = labels[order]
        column_scales = 1 / np.where(factor > 0, factor, np.inf)
        column_weights = (column_scales / (column_scales.max() or 1)).astype(rows.dtype)
        runtime = open_runtime(self.n_jobs, verbose=self.verbose)
        target_neighbors = find_target_neighbors(
            rows * column_weights, labels, self.n_neighbors, runtime
        )
        initial_components = (
            _compute_principal_axes(rows * column_weights, self.n_components) * column_weights
        )
        distances, _ = compute_target_distances(rows @ initial_components.T, target_neighbors)
        initial_components *= np.sqrt(_INITIAL_TARGET_DISTANCE / (distances.mean() or 1))
        # NumPy and SciPy each bundle a BLAS whose idle threads busy-wait. Alternating between
        # the two is 4 times as slow as single-threaded BLAS with parallel tiles.
        with runtime, limit_blas_threads():
            # float32 is sufficient for a coarse tolerance.
            working_rows = rows.astype(np.float32, copy=False) if self.tol >= 1e-3 else rows
            loss = MarginLoss(working_rows, labels, target_neighbors, self.push, runtime)
            components = self._minimize_loss(loss, initial_components)
            self.components_ = (components * factor).astype(rows.dtype)

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Map rows to the space in which Euclidean distance is the learned metric.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The mapped rows.
        """
        check_is_fitted(self)
        rows = check_rows(self, X, reset=False, require_dense=True)
        rows = rows.astype(get_working_dtype(rows), copy=False)
        return rows @ self.components_.T.astype(rows.dtype, copy=False)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _check_parameters(self) -> None:
        check_loss_parameters(self.n_neighbors, self.push)
        check_count(self.max_iter, "max_iter")
        check_positive(self.tol, "tol", allow_zero=True)
        if self.n_components is None:
            return
        if check_count(self.n_components, "n_components") > self.n_features_in_:
            raise ValueError(
                f"n_components is {self.n_components}, but X has only "
                f"{self.n_features_in_} feature(s)."
            )

    def _minimize_loss(self, loss: MarginLoss, initial_components: np.ndarray) -> np.ndarray:
        parameter_scale = (float(np.linalg.norm(initial_components)) or 1) / _INITIAL_NORM

        def evaluate_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            components = parameter_scale * parameters.reshape(initial_components.shape)
            value, gradient = loss(components)
            return value, parameter_scale * gradient.ravel()

        loss_history: list[float] = []

        def check_convergence(intermediate_result: OptimizeResult) -> None:
            advance_progress(1)
            loss_history.append(intermediate_result.fun)
            if len(loss_history) > _CONVERGENCE_WINDOW:
                decrease = loss_history[-1 - _CONVERGENCE_WINDOW] - loss_history[-1]
                if decrease / _CONVERGENCE_WINDOW < self.tol * max(loss_history[-1], 1):
                    raise StopIteration

        with loss.runtime.track_progress("LMNN") as advance_progress:
            result = minimize(
                evaluate_objective,
                initial_components.ravel().astype(np.float64) / parameter_scale,
                jac=True,
                method="L-BFGS-B",
                callback=check_convergence,
                options={"maxiter": self.max_iter},
            )
        self.loss_ = float(result.fun)
        self.n_iter_ = result.nit
        if result.status == 1:
            warnings.warn(
                f"LMNN did not converge to tol={self.tol} in {result.nit} iterations. "
                "Increase max_iter or tol.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return parameter_scale * result.x.reshape(initial_components.shape)


def check_loss_parameters(n_neighbors: int, push: float) -> None:
    """Raise an error unless `n_neighbors` is a positive integer and 0 < `push` < 1."""
    check_count(n_neighbors, "n_neighbors")
    if check_positive(push, "push") >= 1:
        raise ValueError(f"push must be below 1, got {push!r}.")


def _compute_principal_axes(X: np.ndarray, n_components: int | None) -> np.ndarray:
    """Return the leading principal axes of the centered X, or the identity for all axes."""
    if n_components is None or n_components == X.shape[1]:
        return np.eye(X.shape[1], dtype=X.dtype)
    last_index = X.shape[1] - 1
    return eigh(X.T @ X, subset_by_index=(last_index + 1 - n_components, last_index))[1].T[::-1]
