"""The `Solver` base class and its result types."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from .._inputs.targets import Targets
from .._kernels.expansion import KernelExpansion
from .._kernels.gram import Gram
from .._kernels.gram_storage import StoragePolicy
from .._runtime.runtime import Runtime
from .._utils.arrays import Matrix
from .cholesky import CholeskyFactor
from .coding import OutputCoding

VECTORS_PER_ROW = 8  # 8-byte values reserved per row for weights, indices and similar arrays


class GaussianProcessFit(NamedTuple):
    """The Gaussian process that is equivalent to an exact ridge solution.

    Attributes
    ----------
    ridge : ndarray of shape (n_support,)
        The values added to the diagonal: ``1 / (C * weight)`` for each row.
    prior_std : ndarray of shape (n_outputs,)
        The amplitude of the process, in the units of y.
    partial_log_likelihood : float
        The log marginal likelihood without its log-determinant term.
    signal_squared_norm : ndarray of shape (n_outputs,) or None
        The squared norm of the fitted function divided by `prior_std`. None unless `scale`.
    """

    ridge: np.ndarray
    prior_std: np.ndarray
    partial_log_likelihood: float
    signal_squared_norm: np.ndarray | None


class Solution(NamedTuple):
    """The function ``k(x, rows[support]) @ coefficients + intercept``.

    Attributes
    ----------
    support : ndarray of shape (n_support,)
        Row indices into the Gram matrix.
    coefficients : {ndarray, CSR array} of shape (n_support, n_outputs)
        In float64.
    intercept : ndarray of shape (n_outputs,)
        In float64.
    dtype : {"float32", "float64"}
        The precision required to evaluate k, which may exceed that of the Gram matrix.
    iterations : int or ndarray
        The iteration count, or one count for each independent problem.
    converged : bool
        Whether every problem was solved to the tolerance.
    jitter, log_determinant, gaussian_process : optional
        Additional results of exact ridge regression.
    inverse_diagonal : ndarray
        For the held-out rows of a `RidgeProblem`, the diagonal of the inverse of its matrix.
    factor : CholeskyFactor or None
        The factor of that matrix, kept only by a solve that started from one.
    """

    support: np.ndarray
    coefficients: Matrix
    intercept: np.ndarray
    dtype: str
    iterations: int | np.ndarray = 1
    converged: bool = True
    jitter: float = 0.0
    log_determinant: float | None = None
    gaussian_process: GaussianProcessFit | None = None
    inverse_diagonal: np.ndarray = np.zeros(0)
    factor: CholeskyFactor | None = None

    @staticmethod
    def from_all_rows(coefficients: np.ndarray, gram: Gram) -> "Solution":
        """Return the solution with a coefficient for each row of `gram`, and no intercept."""
        intercept = np.zeros(coefficients.shape[1])
        return Solution(np.arange(len(gram)), coefficients, intercept, gram.stack.dtype)

    def build_expansion(self, gram: Gram) -> KernelExpansion:
        """Return the function, with a copy of its support rows from `gram`."""
        stack = gram.astype(self.dtype).stack
        vectors = gram.rows.compute_values(self.support, self.dtype)
        return KernelExpansion(
            gram.rows.scaling, stack, vectors, self.coefficients, self.intercept
        )

    def compute_held_out_errors(self) -> np.ndarray:
        """Return the leave-one-out errors of the held-out rows of a `RidgeProblem`."""
        start = len(self.support) - len(self.inverse_diagonal)
        return self.coefficients[start:] / self.inverse_diagonal[:, None]

    def restore_target_units(
        self, target_mean: np.ndarray, target_std: np.ndarray
    ) -> "Solution":
        """Convert a solution for standardized targets to the original units of y."""
        # A sparse array must be multiplied by a scalar.
        scale_factor = target_std[0] if len(target_std) == 1 else target_std
        intercept = self.intercept * target_std + target_mean
        return self._replace(coefficients=self.coefficients * scale_factor, intercept=intercept)


@dataclass(frozen=True)
class Solver(ABC):
    """A loss and its minimization algorithm. The fields are `KernelMachine` parameters.

    Attributes
    ----------
    coding : type of OutputCoding
        How the outputs encode classes.
    supports_multioutput : bool
        Whether y may have several columns.
    is_offset_invariant : bool
        Whether the solution is unchanged if a constant is subtracted from the kernel.
    has_bounded_coefficients : bool
        Whether C bounds each row's coefficient, and thus its influence.
    """

    coding: ClassVar[type[OutputCoding]]
    supports_multioutput: ClassVar[bool]
    is_offset_invariant: ClassVar[bool]
    has_bounded_coefficients: ClassVar[bool]

    scale: bool = False
    epsilon: float = 0.1
    tol: float = 1e-3
    max_iter: int | None = None
    n_landmarks: int | None = None
    random_state: int | np.random.RandomState | None = None

    @abstractmethod
    def get_storage_policy(self, n_rows: int, is_shared: bool) -> StoragePolicy:
        """Return when to store the matrix. `is_shared` is True if several fits use it."""

    @abstractmethod
    def solve(
        self,
        gram: Gram,
        targets: Targets,
        Cs: Sequence[float],
        runtime: Runtime,
        initial: Solution | None = None,
    ) -> list[Solution]:
        """Return a solution, in the units of y, for each of the ascending `Cs`.

        `initial` is an earlier solution to start from, for the same kernel and classes. Its
        rows must be the leading rows of `gram`; targets, weights and C may differ. It changes
        the time of the solve, and not the result, except that landmarks are reused.
        """

    def get_min_sample_size(self) -> int | None:
        """Return how many rows of a Dask collection must be in memory, or None for all."""
        return None

    def can_leave_one_out(self, n_rows: int) -> bool:
        """Return True if `predict_leave_one_out` supports a problem with `n_rows` rows."""
        return False

    def predict_leave_one_out(
        self, gram: Gram, targets: Targets, Cs: Sequence[float], runtime: Runtime
    ) -> list[np.ndarray]:
        """Return, for each C, each row's outputs from a fit to all the other rows."""
        raise NotImplementedError


def estimate_model_bytes(gram: Gram, n_rows: int, n_points: int, n_vectors: int) -> float:
    """Return the memory of `n_points` prepared inputs and of `n_vectors` values per row."""
    return 8 * n_rows * (VECTORS_PER_ROW + n_vectors) + gram.bytes_per_point * n_points


def reserve_model_memory(
    gram: Gram, n_points: int, n_vectors: int, runtime: Runtime
) -> Runtime:
    """Reserve the memory of `estimate_model_bytes` for all rows of `gram`."""
    n_rows = len(gram)
    size_bytes = estimate_model_bytes(gram, n_rows, n_points, n_vectors)
    error_hint = ', or use solver="ridge" with n_landmarks' if n_points == n_rows else ""
    return gram.stack.reserve_memory(runtime).reserve_memory(
        size_bytes, f"A model of {n_points:,} of {n_rows:,} rows", error_hint
    )
