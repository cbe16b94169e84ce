"""The entry point through which every estimator solves a ridge problem."""

from collections.abc import Sequence
from dataclasses import replace

from ..._runtime.runtime import Runtime
from ..base import Solution
from .cholesky import solve_cholesky
from .lanczos import solve_lanczos
from .mixed_precision import solve_mixed_precision
from .nystrom import solve_nystrom
from .plan import RidgeMethod, SolvePlan, select_ridge_plan
from .problem import RidgeProblem
from .schur_complement import solve_schur_complement


def solve_ridge(problem: RidgeProblem, Cs: Sequence[float], runtime: Runtime) -> list[Solution]:
    """Return the solution of `problem` for each of the ascending `Cs`."""
    plan = select_ridge_plan(problem, Cs, runtime)
    solutions: Sequence[Solution | None] = [None] * len(Cs)
    if plan.method.solves_path or len(Cs) == 1:
        solutions = run_plan(problem, Cs, plan)
    return [
        solution or _solve_by_factorization(problem, C, runtime)
        for solution, C in zip(solutions, Cs, strict=True)
    ]


def run_plan(
    problem: RidgeProblem, Cs: Sequence[float], plan: SolvePlan
) -> Sequence[Solution | None]:
    """Return the solution for each C, or None where a Krylov method does not converge."""
    runtime = plan.runtime
    problem = replace(problem, gram=problem.gram.astype(plan.dtype))
    if plan.method is RidgeMethod.NYSTROM:
        return solve_nystrom(problem, Cs, runtime)
    if plan.method is RidgeMethod.SCHUR_COMPLEMENT:
        return [solve_schur_complement(problem, C, plan.head_row_count, runtime) for C in Cs]
    problem = problem.cache_inputs()
    if plan.method is RidgeMethod.CHOLESKY:
        return [solve_cholesky(problem, C, plan.storage_dtype, runtime) for C in Cs]
    if plan.method is RidgeMethod.LANCZOS:
        return solve_lanczos(problem, Cs, plan.storage_dtype, runtime)
    return solve_mixed_precision(
        problem, Cs, plan.storage_dtype, replace(runtime, cluster=None)
    )


def _solve_by_factorization(problem: RidgeProblem, C: float, runtime: Runtime) -> Solution:
    plan = select_ridge_plan(problem, [C], runtime, allow_krylov=False)
    (solution,) = run_plan(problem, [C], plan)
    assert solution is not None
    return solution
