"""Exact ridge for several values of C from one factorization, by shift-and-invert Lanczos.

After scaling by the square roots of the weights, the systems are ``(K + ridge I) x = b``. Let M
be the inverse at a reference ridge, and d the difference of a ridge from it. Then ``x = M z``,
where ``(I + d M) z = b``. These systems are well conditioned and share one Krylov space of M.
"""

from collections.abc import Sequence

import numpy as np

from ..._runtime.runtime import Runtime
from ..._utils.threads import raise_if_cancelled
from ..base import Solution
from ..cholesky import estimate_factor_bytes
from .cholesky import factorize_gram
from .problem import RidgeProblem, compute_ridge

MIN_C_COUNT = 3
MIN_ROW_COUNT = 600
MAX_ROW_COUNT = 4000
TOLERANCE_FACTOR = 0.1  # the relative residual is reduced to this factor times the tolerance
MAX_ITERATIONS = 60


def should_use_lanczos(n_rows: int, n_outputs: int, n_Cs: int) -> bool:
    """Return True if Lanczos iteration is expected to be the fastest method."""
    return n_Cs >= MIN_C_COUNT and max(MIN_ROW_COUNT, 60 * n_outputs) < n_rows <= MAX_ROW_COUNT


def estimate_working_bytes(n_rows: int, n_outputs: int, runtime: Runtime) -> float:
    """Return the memory that `solve_lanczos` uses, in bytes."""
    return estimate_factor_bytes(
        n_rows, "float64", runtime
    ) + 16 * n_rows * _get_max_basis_size(n_rows, n_outputs)


def _get_max_basis_size(n_rows: int, n_outputs: int) -> int:
    return min(MAX_ITERATIONS * n_outputs, n_rows // 2)


def solve_lanczos(
    problem: RidgeProblem, Cs: Sequence[float], factor_dtype: str, runtime: Runtime
) -> list[Solution | None]:
    """Return a solution for each of the ascending `Cs`, or None if it needs its own factor."""
    assert problem.tolerance is not None
    backend = runtime.backend
    weights = problem.weights
    n_rows, n_outputs = problem.targets.shape
    reference_C = (Cs[0] * Cs[-1]) ** 0.5
    ridge = compute_ridge(reference_C * weights, "float32")
    factor = factorize_gram(problem.gram, ridge, factor_dtype, runtime)
    if factor.jitter or (ridge * reference_C * weights < 0.99).any():  # the ridge was modified
        return [None] * len(Cs)
    sqrt_weights = np.sqrt(weights)
    shifts = 1 / np.array(Cs) - 1 / reference_C
    right_hand_sides = problem.targets.T * sqrt_weights
    thresholds = TOLERANCE_FACTOR * problem.tolerance * np.linalg.norm(right_hand_sides, axis=1)
    # The rows of `basis` are orthonormal; `products` contains M times each of them.
    basis, products = np.empty((2, _get_max_basis_size(n_rows, n_outputs), n_rows))
    projected_operator = np.zeros((len(basis), len(basis)))
    block = _orthonormalize_rows(right_hand_sides, 1e-10 * np.linalg.norm(right_hand_sides))
    size = 0
    iterations = 0
    projected_targets = np.zeros((len(basis), n_outputs))
    projected_targets[: len(block)] = block @ right_hand_sides.T
    coefficients: dict[int, np.ndarray] = {}
    while len(coefficients) < len(Cs) and 0 < len(block) <= len(basis) - size:
        raise_if_cancelled()
        new = slice(size, size + len(block))
        size += len(block)
        iterations += 1
        basis[new] = block
        solutions = factor.solve(backend.copy_to_device((block / sqrt_weights).T))
        products[new] = backend.copy_to_host(solutions).T / sqrt_weights
        projected_operator[:size, new] = basis[:size] @ products[new].T
        projected_operator[new, : new.start] = basis[new] @ products[: new.start].T
        residuals = products[new] - projected_operator[:size, new].T @ basis[:size]
        residuals -= (residuals @ basis[:size].T) @ basis[:size]
        block = _orthonormalize_rows(residuals, 1e-10 * np.linalg.norm(products[new]))
        if iterations % 2 and len(block):  # a convergence check costs as much as an iteration
            continue
        for index in set(range(len(Cs))) - coefficients.keys():
            matrix = np.eye(size) + shifts[index] * projected_operator[:size, :size]
            z = np.linalg.solve(matrix, projected_targets[:size])
            residual_norms = np.linalg.norm(shifts[index] * z[new].T @ residuals, axis=1)
            if (residual_norms <= thresholds).all():
                coefficients[index] = (z.T @ products[:size] * sqrt_weights).T.copy()
    return [
        Solution.from_all_rows(coefficients[index], problem.gram)._replace(
            iterations=iterations
        )
        if index in coefficients
        else None
        for index in range(len(Cs))
    ]


def _orthonormalize_rows(rows: np.ndarray, min_singular_value: float) -> np.ndarray:
    """Return an orthonormal basis of `rows`, truncated at `min_singular_value`."""
    singular_vectors, singular_values, _ = np.linalg.svd(rows.T, full_matrices=False)
    return singular_vectors.T[singular_values > min_singular_value]
