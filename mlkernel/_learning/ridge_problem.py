"""Ridge problems on learned kernels, and their solutions on subsets of the rows."""

from dataclasses import replace

import numpy as np

from .._kernels import tiles
from .._kernels.gram import Gram
from .._runtime.runtime import Runtime
from .._solvers.base import Solution
from .._solvers.ridge.dispatch import solve_ridge
from .._solvers.ridge.problem import RidgeProblem


def build_problem(gram: Gram, targets: np.ndarray, ridge: np.ndarray) -> RidgeProblem:
    """Return the problem with `ridge` on the diagonal, for `solve_problem`."""
    return RidgeProblem(gram, targets, 1 / ridge)


def solve_problem(problem: RidgeProblem, held_out_count: int, runtime: Runtime) -> Solution:
    """Solve a problem from `build_problem`, holding out each of the last rows in turn."""
    return solve_ridge(replace(problem, held_out_count=held_out_count), [1.0], runtime)[0]


def predict_split(
    problem: RidgeProblem, train: np.ndarray, test: np.ndarray, runtime: Runtime
) -> np.ndarray:
    """Return the outputs for the rows `test` of a solution on the rows `train`."""
    training_problem = problem.select_rows(train).cache_inputs()
    outputs = tiles.multiply_kernel(
        problem.gram.prepare_inputs(test),
        training_problem.gram.prepare_inputs(),
        solve_problem(training_problem, 0, runtime).coefficients,
    )
    return runtime.backend.copy_to_host(outputs)
