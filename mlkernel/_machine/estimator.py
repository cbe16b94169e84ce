"""The `KernelMachine` estimator."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._inputs.checks import CheckedTrainingData, restore_state_on_error
from .._inputs.distributed_dataset import DistributedDataset
from .._inputs.outliers import limit_outliers, warn_of_outliers
from .._inputs.sampling import sample_training_data
from .._inputs.sources import open_row_source
from .._inputs.targets import ClassWeight, encode_targets
from .._inputs.weights import normalize_weights
from .._kernels.expansion import KernelExpansion
from .._layers import LayersLike, parse_layers
from .._runtime.runtime import Runtime, select_available_device
from .._solvers.cholesky import estimate_factor_bytes
from .._utils.blas import limit_blas_threads
from .._utils.parameters import check_positive
from .base import BaseMachine
from .fitted_attributes import SVCAttributesMixin
from .fitting import FitResult, build_grams, fit_path
from .fixed import FixedKernelMixin
from .gaussian_process import GaussianProcessMixin
from .posterior import Posterior


class KernelMachine(FixedKernelMixin, GaussianProcessMixin, SVCAttributesMixin, BaseMachine):
    """A support vector machine or ridge regression on a multilayer kernel.

    Parameters
    ----------
    layers : sequence of float or Layer, default=(1, 2, 1)
        The first is nearest the input. A number means `ArcCosine` of that degree.
    depth : int, default=None
        Truncate `layers` to this length, or repeat the last entry. A nested list is one entry.
    solver : {"svm", "ridge"}, default="svm"
        The SVM does one-vs-one classification or epsilon-regression. Ridge fits by least
        squares, supports multiple targets, and gives a Gaussian-process posterior.
    task : {None, "classification", "regression"}, default=None
        None is classification, but rejects a y that appears to be continuous.
    C : float, default=10.0
        The weight of the loss. The ridge penalty is 1 / C.
    scale : bool, default=True
        Encode and scale the features, add a bias and normalize the kernel, so that raw
        data and one C work at any depth. False uses the exact kernel on the unscaled values,
        with C and `epsilon` defined as in SVC and SVR.
    ntk : bool, default=False
        Use the stack's neural tangent kernel.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights of each class.
    epsilon : float, default=0.1
        The error that SVM regression ignores; with `scale`, in standard deviations of y.
    tol : float, default=1e-3
        The SVM's stopping tolerance, as in SVC; for iterative ridge, the relative error.
    max_iter : int, default=None
        The maximum number of iterations per problem. None is 10 million for the SVM, or 1,000
        per row if that is more, and 1,000 for iterative ridge. -1 is no limit.
    n_landmarks : int, default=None
        Restrict ridge to the span of this many random rows (Nystrom).
    max_memory : int or str, default=None
        The memory limit, excluding the input and the result, such as "4GB". None is half of
        the memory available to the process.
    device : {"cpu", "cuda", "cuda:N", "torch"}, default="cpu"
        Where tiles and ridge solves run; "torch" is torch on the CPU. A fitted model
        predicts on the CPU if its device is unavailable.
    n_jobs : int, default=None
        The number of threads. None is all cores not used by an outer parallel search.
    verbose : bool, default=False
        Show progress bars.
    random_state : int or RandomState, default=None
        Seeds the choice of landmarks. Nothing else is random.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels with positive weight. Classification only.
    support_ : ndarray of shape (n_support,)
        The indices of the support rows; for SVM classification, ordered by class.
    class_weight_ : ndarray of shape (n_classes,)
        The factor that `class_weight` applied to each class. Classification only.
    kernel_, support_vectors_, dual_coef_, intercept_, n_support_
        The model in scikit-learn's layout; see each attribute below.
    n_iter_ : ndarray of shape (n_classes * (n_classes - 1) // 2,) or int
        For SVM classification, the iterations for each pair; otherwise a single count.
    jitter_ : float
        The fraction of its diagonal that was added to a singular ridge matrix; normally 0.
    log_marginal_likelihood_ : float or None
        The log density of y, in its original units, under the Gaussian process equivalent to
        exact ridge. None for other solvers, or if the Cholesky factor exceeds `max_memory`.
        For large data it is computed on first access, in cubic time.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names, if X had any.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from mlkernel import KernelMachine
    >>> X, y = load_wine(return_X_y=True)
    >>> machine = KernelMachine(layers=[1, 2, 1]).fit(X[::2], y[::2])
    >>> machine.score(X[1::2], y[1::2]) > 0.95
    True
    """

    def __init__(
        self,
        layers: LayersLike = (1, 2, 1),
        *,
        depth: int | None = None,
        solver: str = "svm",
        task: str | None = None,
        C: float = 10.0,
        scale: bool = True,
        ntk: bool = False,
        class_weight: ClassWeight = None,
        epsilon: float = 0.1,
        tol: float = 1e-3,
        max_iter: int | None = None,
        n_landmarks: int | None = None,
        max_memory: int | str | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.layers = layers
        self.depth = depth
        self.solver = solver
        self.task = task
        self.C = C
        self.scale = scale
        self.ntk = ntk
        self.class_weight = class_weight
        self.epsilon = epsilon
        self.tol = tol
        self.max_iter = max_iter
        self.n_landmarks = n_landmarks
        self.max_memory = max_memory
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The training rows. With `scale`, a pandas or polars frame may have text,
            categories, dates and durations, and any dense X may have missing values. With
            `n_landmarks`, a Dask array or data frame stays in its partitions.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Labels of any type, or numbers for regression.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of 2 counts as a repeated row, and 0 as an omitted one. With `scale`,
            fractional or large weights are relative: they are rescaled to mean 1.

        Returns
        -------
        KernelMachine
            This estimator.
        """
        settings = self._build_settings(self.solver)
        with (
            restore_state_on_error(self),
            self._open_runtime(self.device) as runtime,
            limit_blas_threads(),
        ):
            min_sample_size = settings.solver.get_min_sample_size()
            data, distributed_dataset = sample_training_data(
                self, open_row_source(X), y, sample_weight, settings.scale, min_sample_size
            )
            return self._fit_checked(data, {}, runtime, distributed_dataset)

    def _fit_checked(
        self,
        data: CheckedTrainingData,
        feature_attributes: dict[str, object],
        runtime: Runtime,
        distributed_dataset: DistributedDataset | None = None,
    ) -> Self:
        """Fit validated `data`. `feature_attributes` describe X, and are set on self."""
        settings = self._build_settings(self.solver)
        layers = parse_layers(self.layers, self.depth)
        C = check_positive(self.C, "C")
        X, y, weights = data
        weights = normalize_weights(weights) if settings.scale else weights
        targets = encode_targets(y, weights, settings.task, settings.class_weight)
        targets = replace(targets, distributed_dataset=distributed_dataset)
        if settings.scale:
            targets = limit_outliers(X, targets)
            warn_of_outliers(y, weights, targets)
        (gram,) = build_grams(settings, [layers], X, weights, targets, targets.rows, runtime)
        (fit,) = fit_path(settings.solver, gram, targets, [C], runtime)
        self.__dict__.update(feature_attributes, _model=fit.build_model())
        self._set_fitted_attributes(fit)
        self.__dict__.pop("class_weight_", None)
        if targets.classes is not None:
            class_totals = np.bincount(targets.values, weights[targets.rows])
            factors = np.bincount(targets.values, targets.weights) / class_totals
            self.class_weight_ = (
                distributed_dataset.reader.class_factors if distributed_dataset else factors
            )
        if not fit.solution.converged:
            warnings.warn(
                f"solver={self.solver!r} did not converge to tol={self.tol} in "
                f"{np.max(self.n_iter_):,} iterations with C={C:g}. Decrease C, set "
                "scale=True, or increase max_iter.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _set_fitted_attributes(self, fit: FitResult) -> None:
        """Set the public fitted attributes."""
        solution = fit.solution
        self._set_classes(fit.targets.classes)
        self.support_ = fit.support
        self.n_iter_ = solution.iterations
        self.jitter_ = solution.jitter
        self.__dict__.pop("log_marginal_likelihood_", None)
        if solution.gaussian_process and solution.log_determinant is not None:
            posterior = Posterior(*solution.gaussian_process)
            self.log_marginal_likelihood_ = posterior.compute_log_marginal_likelihood(
                solution.log_determinant
            )

    @property
    def predict_proba(self) -> NoReturn:
        """Unavailable, since probabilities need held-out rows. Use `KernelMachineCV`."""
        raise AttributeError(
            "KernelMachine has no predict_proba, since probabilities need held-out rows. For "
            "the same model with them, use KernelMachineCV([layers], Cs=[C])."
        )

    def __dir__(self) -> list[str]:
        # scikit-learn's __dir__ reads every attribute, which would factorize the Gram matrix.
        uncomputed_names = {"log_marginal_likelihood_"} - vars(self).keys()
        return [
            name
            for name in object.__dir__(self)
            if name not in uncomputed_names and hasattr(self, name)
        ]

    @cached_property
    def log_marginal_likelihood_(self) -> float | None:
        """The log density of y; computed on first access if `fit` made no Cholesky factor."""
        self._check_fitted()
        expansion = self._model.expansion
        posterior = self._model.posterior
        with (
            self._open_runtime(select_available_device(self.device)) as runtime,
            limit_blas_threads(),
        ):
            if posterior is None or not isinstance(expansion, KernelExpansion):
                return None
            dtype = expansion.stack.dtype
            size_bytes = estimate_factor_bytes(len(self.support_), dtype, runtime)
            if not runtime.can_allocate(size_bytes):
                return None
            factor = posterior.get_cholesky_factor(expansion, runtime)
            return posterior.compute_log_marginal_likelihood(factor.compute_log_determinant())
