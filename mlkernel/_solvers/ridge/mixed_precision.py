"""Exact ridge by mixed-precision conjugate gradients, for all values of C at once.

A few dozen products with a stored matrix cost far less than a factorization. The preconditioner
is a Nystrom approximation plus the diagonal of its residual. The matrix is stored in float32,
or in int16 if float32 does not fit in memory. If rounding errors could exceed the tolerance,
the residual is recomputed in full precision (iterative refinement).
"""

from collections.abc import Sequence

import numpy as np

from ..._runtime.runtime import Runtime
from ..._utils.arrays import DeviceArray
from ..base import Solution
from .conjugate_gradients import (
    ConjugateGradientResult,
    compute_column_inner_products,
    run_conjugate_gradients,
)
from .low_precision_matrix import LowPrecisionMatrix
from .preconditioner import NystromPreconditioner, count_landmarks
from .problem import RidgeProblem, compute_ridge

# For n_rows * n_Cs. Below it Cholesky is fast, and exact to rounding error.
MIN_ROW_COUNT = 4000
TOLERANCE_FACTOR = 0.1  # the relative residual is reduced to this factor times the tolerance
MAX_REFINEMENTS = 5
# The factor by which one refinement can reduce the residual before rounding errors dominate.
RESIDUAL_REDUCTION_BY_DTYPE = {"float32": 0.0, "int16": 0.003}


def should_use_mixed_precision(n_rows: int, n_outputs: int, n_Cs: int) -> bool:
    """Return True if this method is expected to be faster than one factorization per C."""
    return n_rows > 1000 and n_rows * n_Cs > max(MIN_ROW_COUNT, 80 * n_outputs * n_Cs + 1200)


def estimate_working_bytes(
    n_rows: int, n_outputs: int, n_Cs: int, storage_dtype: str, runtime: Runtime
) -> float:
    """Return the memory that `solve_mixed_precision` uses, in bytes."""
    n_landmarks = count_landmarks(n_rows)
    return (
        np.dtype(storage_dtype).itemsize
        / 2
        * n_rows
        * (n_rows + runtime.backend.stored_tile_size)
        + 8 * n_rows * (n_landmarks + 10 * n_outputs * n_Cs)
        + 8 * (n_Cs + 4) * n_landmarks**2
    )


def solve_mixed_precision(
    problem: RidgeProblem, Cs: Sequence[float], storage_dtype: str, runtime: Runtime
) -> list[Solution | None]:
    """Return a solution for each of `Cs`, or None if it requires Cholesky."""
    assert problem.tolerance is not None
    gram = problem.gram
    backend = runtime.backend
    n_rows, n_outputs = problem.targets.shape
    n_Cs = len(Cs)
    ridges = compute_ridge(np.outer(Cs, problem.weights), "float32")
    try:
        preconditioner = NystromPreconditioner(gram, ridges, n_outputs, runtime)
    except np.linalg.LinAlgError:
        return [None] * n_Cs
    matrix = LowPrecisionMatrix(gram, storage_dtype, preconditioner.Z, runtime)
    ridge = backend.copy_to_device(ridges.T.repeat(n_outputs, axis=1))
    targets = backend.copy_to_device(np.tile(problem.targets, n_Cs))
    coefficients = backend.allocate_zeros(targets.shape)
    residual = backend.clone_array(targets)

    def sum_squares(vectors: DeviceArray) -> np.ndarray:
        return backend.copy_to_host(compute_column_inner_products(vectors, vectors, backend.xp))

    def apply_matrix(vectors: DeviceArray, columns: np.ndarray) -> DeviceArray:
        return matrix.multiply_vectors(vectors) + ridge[:, columns] * vectors

    def recompute_residual(columns: np.ndarray) -> None:
        vectors = coefficients[:, columns]
        product = gram.compute_product(vectors, runtime) + ridge[:, columns] * vectors
        residual[:, columns] = targets[:, columns] - product

    def compute_correction(thresholds: np.ndarray) -> ConjugateGradientResult:
        return run_conjugate_gradients(
            apply_matrix,
            preconditioner.precondition_residual,
            residual,
            lambda vectors, _, columns: sum_squares(vectors) <= thresholds[columns],
            # Beyond this, a factorization is as cheap, or rounding errors prevent convergence.
            max(100, n_rows // 40) if storage_dtype == "float32" else 200,
            runtime,
        )

    if (initial := problem.build_initial_coefficients()) is not None:
        coefficients += backend.copy_to_device(np.tile(initial, n_Cs))
        recompute_residual(np.arange(n_outputs * n_Cs))
    final_thresholds = (TOLERANCE_FACTOR * problem.tolerance) ** 2 * sum_squares(targets)
    accepted_thresholds = final_thresholds / TOLERANCE_FACTOR
    reduction = RESIDUAL_REDUCTION_BY_DTYPE[storage_dtype]
    iterations = 0
    for _ in range(MAX_REFINEMENTS):
        thresholds = np.maximum(final_thresholds, reduction**2 * sum_squares(residual))
        correction, new_iterations, unsolved = compute_correction(thresholds)
        coefficients += correction
        iterations += new_iterations
        residual[:] = 0
        rounding_errors = n_rows * matrix.rounding_error**2 * sum_squares(correction)
        is_solved = rounding_errors + thresholds <= accepted_thresholds
        is_solved[unsolved] = False
        unverified = np.setdiff1d(np.flatnonzero(~is_solved), unsolved)
        if not len(unverified):
            break
        recompute_residual(unverified)
        is_solved[unverified] = (sum_squares(residual) <= accepted_thresholds)[unverified]
        residual[:, is_solved] = 0
        if len(unsolved) or is_solved.all():
            break
    blocks = np.hsplit(backend.copy_to_host(coefficients), n_Cs)
    return [
        Solution.from_all_rows(block.copy(), gram)._replace(iterations=iterations)
        if is_block_solved.all()
        else None
        for block, is_block_solved in zip(blocks, np.split(is_solved, n_Cs), strict=True)
    ]
