"""The selection of a ridge problem's method, precision and storage."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ..._runtime.runtime import Runtime
from ..base import estimate_model_bytes, reserve_model_memory
from ..cholesky import estimate_factor_bytes
from . import lanczos, mixed_precision, nystrom
from .problem import RidgeProblem
from .schur_complement import count_unit_vectors

# float32 is used if its rounding error, summed over a row, is below this fraction of the ridge.
MAX_FLOAT32_ERROR_FRACTION = 0.01
# With this margin, a float32 factor of a float64 matrix is accurate to about 1e-3.
FLOAT32_FACTOR_MARGIN = 5
MIN_FLOAT32_FACTOR_ROWS = 2000  # for leave-one-out, where such a factor halves the time
MIN_HEAD_ROWS = 256
# The float64 vectors of n_rows entries that each output needs.
DIRECT_VECTOR_COUNT = 4
ITERATIVE_VECTOR_COUNT = 8
LANDMARK_VECTOR_COUNT = 3


class RidgeMethod(Enum):
    """An algorithm for a `RidgeProblem`. Each has a module of the same name."""

    CHOLESKY = auto()
    SCHUR_COMPLEMENT = auto()
    LANCZOS = auto()
    MIXED_PRECISION = auto()
    NYSTROM = auto()

    @property
    def solves_path(self) -> bool:
        """Whether the method solves for several values of C together."""
        return self not in (RidgeMethod.CHOLESKY, RidgeMethod.SCHUR_COMPLEMENT)


class SolvePlan(NamedTuple):
    """Every decision on a solve, made before it starts.

    Attributes
    ----------
    method : RidgeMethod
        The algorithm.
    dtype : {"float32", "float64"}
        The precision in which the kernel is computed.
    storage_dtype : {"int16", "float32", "float64"}
        The type of the stored factor or matrix.
    runtime : Runtime
        The resources that remain for the solve.
    head_row_count : int
        For `SCHUR_COMPLEMENT`, the number of rows that are factorized.
    """

    method: RidgeMethod
    dtype: str
    storage_dtype: str
    runtime: Runtime
    head_row_count: int = 0


def select_ridge_plan(
    problem: RidgeProblem, Cs: Sequence[float], runtime: Runtime, allow_krylov: bool = True
) -> SolvePlan:
    """Return the fastest plan for the ascending `Cs` that fits in memory, or raise MemoryError.

    `allow_krylov` is False for a value of C at which Lanczos or mixed precision has failed.
    """
    if problem.landmarks:
        return _plan_nystrom(problem, problem.landmarks.n_landmarks, runtime)
    dtype = problem.gram.stack.dtype
    if problem.tolerance is None:
        n_rows = len(problem.gram)
        runtime = runtime.reserve_memory(
            estimate_cholesky_bytes(problem, n_rows, runtime), f"Solving for {n_rows:,} rows"
        )
        return SolvePlan(RidgeMethod.CHOLESKY, dtype, dtype, runtime)
    if problem.held_out_count or (
        dtype == "float32" and not _is_float32_sufficient(problem, Cs[-1])
    ):
        dtype = "float64"
    has_factor = problem.initial is not None and problem.initial.factor is not None
    needs_factor = problem.held_out_count or has_factor
    if allow_krylov and not (needs_factor or runtime.backend.prefers_direct_solves):
        plan = _plan_krylov(problem, Cs, dtype, runtime)
        if plan:
            return plan
    return _plan_factorization(problem, Cs[-1], dtype, runtime)


def estimate_cholesky_bytes(problem: RidgeProblem, n_rows: int, runtime: Runtime) -> float:
    """Return the memory of a direct solve with leave-one-out, on `n_rows` rows of `problem`."""
    gram = problem.gram
    n_vectors = DIRECT_VECTOR_COUNT * problem.targets.shape[1]
    return (
        estimate_model_bytes(gram, n_rows, n_rows, n_vectors)
        + estimate_factor_bytes(n_rows, gram.stack.dtype, runtime)
        + _estimate_inverse_bytes(n_rows, runtime)
    )


def _estimate_inverse_bytes(n_rows: int, runtime: Runtime) -> float:
    """Return the memory of the panels from which the diagonal of the inverse is computed."""
    return 4 * n_rows * runtime.n_threads * runtime.backend.tile_size


def _is_float32_sufficient(problem: RidgeProblem, C: float) -> bool:
    """Return True if the rounding errors of float32 are small relative to the ridge."""
    rounding_error = float(np.finfo(np.float32).eps) * math.sqrt(len(problem.gram))
    return rounding_error * C * problem.max_weighted_diagonal < MAX_FLOAT32_ERROR_FRACTION


def _select_factor_dtype(problem: RidgeProblem, C: float, dtype: str) -> str:
    return "float32" if _is_float32_sufficient(problem, FLOAT32_FACTOR_MARGIN * C) else dtype


def _plan_nystrom(problem: RidgeProblem, n_landmarks: int, runtime: Runtime) -> SolvePlan:
    gram = problem.gram.astype("float64")
    n_vectors = LANDMARK_VECTOR_COUNT * problem.targets.shape[1]
    runtime = reserve_model_memory(gram, n_landmarks, n_vectors, runtime).reserve_memory(
        nystrom.estimate_working_bytes(gram, n_landmarks, runtime),
        f"Ridge with {n_landmarks:,} landmarks",
        ", or lower n_landmarks",
    )
    return SolvePlan(RidgeMethod.NYSTROM, "float64", "float64", runtime)


def _plan_krylov(
    problem: RidgeProblem, Cs: Sequence[float], dtype: str, runtime: Runtime
) -> SolvePlan | None:
    """Return a plan that is faster than one factorization for each C, if there is one."""
    n_rows, n_outputs = problem.targets.shape
    shape = n_rows, n_outputs, len(Cs)
    input_bytes = 2 * n_rows * problem.gram.bytes_per_point
    if lanczos.should_use_lanczos(*shape) and runtime.can_allocate(
        input_bytes + lanczos.estimate_working_bytes(n_rows, n_outputs, runtime)
    ):
        factor_dtype = _select_factor_dtype(problem, Cs[-1], dtype)
        return SolvePlan(RidgeMethod.LANCZOS, dtype, factor_dtype, runtime)
    if mixed_precision.should_use_mixed_precision(*shape):
        for storage_dtype in mixed_precision.RESIDUAL_REDUCTION_BY_DTYPE:
            working_bytes = mixed_precision.estimate_working_bytes(
                *shape, storage_dtype, runtime
            )
            if runtime.can_allocate(input_bytes + working_bytes):
                return SolvePlan(RidgeMethod.MIXED_PRECISION, dtype, storage_dtype, runtime)
    return None


def _plan_factorization(
    problem: RidgeProblem, C: float, dtype: str, runtime: Runtime
) -> SolvePlan:
    """Factorize all rows if the factor fits in memory, and otherwise as many as do."""
    n_rows, n_outputs = problem.targets.shape
    n_vectors = ITERATIVE_VECTOR_COUNT * n_outputs
    runtime = reserve_model_memory(problem.gram.astype(dtype), n_rows, n_vectors, runtime)
    inverse_bytes = _estimate_inverse_bytes(n_rows, runtime) if problem.held_out_count else 0
    if runtime.can_allocate(estimate_factor_bytes(n_rows, dtype, runtime) + inverse_bytes):
        is_large = problem.held_out_count > MIN_FLOAT32_FACTOR_ROWS
        may_round = is_large and not runtime.backend.prefers_direct_solves
        factor_dtype = _select_factor_dtype(problem, C, dtype) if may_round else dtype
        return SolvePlan(RidgeMethod.CHOLESKY, dtype, factor_dtype, runtime)
    if problem.held_out_count:
        runtime = runtime.reserve_memory(
            8 * ITERATIVE_VECTOR_COUNT * n_rows * count_unit_vectors(n_rows),
            f"Leave-one-out on {n_rows:,} rows",
        )
    head_row_count = n_rows // 2
    min_row_count = min(head_row_count, MIN_HEAD_ROWS)
    while head_row_count > min_row_count and not runtime.can_allocate(
        estimate_factor_bytes(head_row_count, dtype, runtime)
    ):
        head_row_count = max(min_row_count, int(head_row_count * 0.98))
    runtime = runtime.reserve_memory(
        estimate_factor_bytes(head_row_count, dtype, runtime),
        f"Exact ridge on {n_rows:,} rows",
        ", or set n_landmarks",
    )
    return SolvePlan(RidgeMethod.SCHUR_COMPLEMENT, dtype, dtype, runtime, head_row_count)
