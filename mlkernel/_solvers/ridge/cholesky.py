"""Exact ridge by a Cholesky factorization of the whole matrix."""

import numpy as np

from ..._kernels.gram import Gram
from ..._runtime.runtime import Runtime
from ..._utils.arrays import DeviceArray
from ..base import Solution
from ..cholesky import CholeskyFactor
from .problem import RidgeProblem, compute_ridge

# The solution's error is some tens of eps / pivot times the target noise: 1e-3 in float64.
MIN_RELATIVE_PIVOT = {"float32": 1e-6, "float64": 1e-11}


def factorize_gram(
    gram: Gram,
    ridge: np.ndarray,
    dtype: str,
    runtime: Runtime,
    leading_factor: CholeskyFactor | None = None,
) -> CholeskyFactor:
    """Factorize the first ``len(ridge)`` rows and columns of ``K + diag(ridge)`` in `dtype`."""

    def compute_panel(rows: slice) -> DeviceArray:
        panel = runtime.backend.allocate_array((rows.stop - rows.start, rows.stop), dtype)
        return gram.compute_block(rows, slice(0, rows.stop), runtime, panel)

    diagonal = gram.compute_diagonal()[: len(ridge)]
    return CholeskyFactor(
        compute_panel, diagonal, ridge, MIN_RELATIVE_PIVOT[dtype], runtime, leading_factor
    )


def solve_cholesky(
    problem: RidgeProblem, C: float, factor_dtype: str, runtime: Runtime
) -> Solution:
    """Solve `problem`. If its initial solution has a factor, extend and return that factor."""
    gram = problem.gram
    backend = runtime.backend
    leading_factor = problem.initial.factor if problem.initial else None
    ridge = compute_ridge(C * problem.weights, gram.stack.dtype)
    factor = factorize_gram(gram, ridge, factor_dtype, runtime, leading_factor)
    coefficients = backend.copy_to_host(factor.solve(backend.copy_to_device(problem.targets)))
    first_held_out = len(gram) - problem.held_out_count
    return Solution.from_all_rows(coefficients, gram)._replace(
        jitter=factor.jitter,
        log_determinant=factor.compute_log_determinant(),
        inverse_diagonal=factor.compute_inverse_diagonal(runtime, first_held_out),
        factor=factor if leading_factor else None,
    )
