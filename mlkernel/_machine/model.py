"""The fitted model: the state that prediction needs."""

from dataclasses import dataclass

import numpy as np

from .._inputs.table import Features
from .._kernels.expansion import KernelExpansion
from .._runtime.runtime import Runtime
from .._solvers.coding import OutputCoding
from .._utils.arrays import get_working_dtype
from .._utils.blas import limit_blas_threads
from .ensemble import InfiniteNetworkEnsemble
from .posterior import Posterior
from .weighted_sum import WeightedSum


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fitted function, and the mapping from its outputs to predictions.

    Attributes
    ----------
    expansion : KernelExpansion or WeightedSum
        The fitted function.
    coding : OutputCoding or None
        Maps the outputs to classes; None for regression.
    target_shape : tuple of int
        The shape of one row of y.
    posterior : Posterior or None
        The Gaussian-process posterior, for exact ridge only.
    fits_float32 : bool
        Whether predicted values may be rounded to float32, as they are for float32 X.
    """

    expansion: KernelExpansion | WeightedSum
    coding: OutputCoding | None
    target_shape: tuple[int, ...]
    posterior: Posterior | None
    fits_float32: bool = True

    def __post_init__(self) -> None:
        if self.coding and self.coding.n_outputs != len(self.expansion.intercept):
            raise ValueError("The model's outputs do not agree with its classes.")

    def compute_uncertainty(
        self, X: Features, return_cov: bool, runtime: Runtime
    ) -> np.ndarray:
        """Return the predictive covariance if `return_cov`, or else the standard deviations."""
        if self.posterior is None or self.coding or isinstance(self.expansion, WeightedSum):
            raise ValueError(
                'return_std and return_cov need task="regression", and either KernelMachineCV '
                'or KernelMachine(solver="ridge") without n_landmarks. LearnedKernelMachine '
                "has predict_interval instead."
            )
        compute_statistic = (
            self.posterior.compute_covariances if return_cov else self.posterior.compute_stds
        )
        with limit_blas_threads():
            return self.format_predictions(compute_statistic(self.expansion, X, runtime), X)

    def build_ensemble(self, runtime: Runtime) -> InfiniteNetworkEnsemble:
        """Return the ensemble of infinitely wide networks with this model's tangent kernel."""
        expansion = self.expansion
        posterior = self.posterior
        if not (
            posterior
            and isinstance(expansion, KernelExpansion)
            and expansion.stack.ntk
            and not expansion.stack.is_normalized
        ):
            raise ValueError(
                'predict_ensemble needs solver="ridge", ntk=True, scale=False and no '
                "n_landmarks."
            )
        return InfiniteNetworkEnsemble(expansion, posterior.ridge, runtime)

    def format_predictions(self, values: np.ndarray, X: Features) -> np.ndarray:
        """Reshape the last axis of `values` to `target_shape`, and cast to the output dtype."""
        shape = values.shape[:-1] + self.target_shape
        dtype = get_working_dtype(X) if self.fits_float32 else "float64"
        return values.reshape(shape).astype(dtype, copy=False)
