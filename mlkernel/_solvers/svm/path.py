"""The regularization path: a batch of SVM problems solved for ascending values of C."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .batches import ProblemBatch, summarize_batch, warm_start_batch
from .optimizers import DualOptimizer
from .warm_start import InitialValues

# The default max_iter is max(MAX_ITERATIONS, MAX_ITERATIONS_PER_ROW * n_rows).
MAX_ITERATIONS = 10_000_000
MAX_ITERATIONS_PER_ROW = 1000


class StoppingCriteria(NamedTuple):
    """The conditions under which the optimizer stops."""

    tolerance: float
    max_iter: int | None
    should_refine: bool = False  # continue toward a tolerance of 1e-10, for a limited time


class BatchSolution(NamedTuple):
    """The solutions of a batch's problems at one C.

    Attributes
    ----------
    rows, columns, coefficients : ndarray of shape (n_nonzero,)
        The nonzero coefficients, with their Gram matrix row indices and output indices.
    outputs, intercepts, iterations : ndarray of shape (n_problems,)
        The output index, intercept and iteration count of each problem.
    converged : bool
        Whether all problems were solved to the tolerance.
    """

    rows: np.ndarray
    columns: np.ndarray
    coefficients: np.ndarray
    outputs: np.ndarray
    intercepts: np.ndarray
    iterations: np.ndarray
    converged: bool


def optimize_path(
    batch: ProblemBatch,
    optimizer: DualOptimizer,
    Cs: Sequence[float],
    stopping_criteria: StoppingCriteria,
    start: InitialValues | None,
) -> Iterator[BatchSolution]:
    """Yield the solution for each of the ascending `Cs`, warm-started from the previous one."""
    rows, dual, offsets, outputs, _ = batch
    problem_sizes = offsets[1:] - offsets[:-1]
    targets = dual.residuals.copy()
    if start:
        dual.coefficients[:] = start.coefficients
        dual.residuals[:] -= start.outputs
    max_iterations = np.full(
        len(problem_sizes),
        stopping_criteria.max_iter
        or max(MAX_ITERATIONS, MAX_ITERATIONS_PER_ROW * problem_sizes.max()),
    )
    columns = outputs.astype(np.int32).repeat(problem_sizes)
    for C_index, C in enumerate(Cs):
        if C_index:
            warm_start_batch(dual, offsets, targets, Cs[C_index - 1], C)
        iterations = optimizer.optimize_dual(C, stopping_criteria.tolerance, max_iterations)
        if stopping_criteria.should_refine:
            iterations += optimizer.optimize_dual(
                C, 1e-10, np.minimum(max_iterations - iterations, 1000 + 3 * iterations)
            )
        if not math.isfinite(dual.residuals.sum()):
            raise ValueError(
                f"The SVM overflows at C={C:g}: the kernel values span too many orders of "
                "magnitude. Scale the rows of X to a norm of about 1, or set scale=True."
            )
        intercepts, violation = summarize_batch(dual, offsets, C)
        nonzero_indices = dual.coefficients.nonzero()[0]
        yield BatchSolution(
            rows[nonzero_indices].astype(np.int32),
            columns[nonzero_indices],
            dual.coefficients[nonzero_indices],
            outputs,
            intercepts,
            iterations,
            violation < stopping_criteria.tolerance * (1 + 1e-6),
        )
