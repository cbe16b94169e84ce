"""Exact ridge on a matrix that is not stored, by conjugate gradients.

The *head*, a random subset of the rows whose factor fits in memory, is eliminated exactly.
Conjugate gradients then run on the Schur complement for the *tail*, the remaining rows. That is
the covariance conditional on the head, which lacks the kernel's large eigenvalues.
"""

import numpy as np

from ..._kernels.gram import Gram
from ..._runtime.runtime import Runtime
from ..._utils.arrays import DeviceArray, split_range
from ..base import Solution
from .cholesky import MIN_RELATIVE_PIVOT, factorize_gram
from .conjugate_gradients import ConjugateGradientResult, run_conjugate_gradients
from .problem import RidgeProblem, compute_ridge

VARIANCE_ESTIMATE_ROWS = 2048
MAX_UNIT_VECTOR_COUNT = 64
LEAVE_ONE_OUT_TOLERANCE_FACTOR = 0.01  # the errors are quotients of two solutions


def count_unit_vectors(n_rows: int) -> int:
    """Return how many columns of the inverse are computed together, for its diagonal."""
    return min(MAX_UNIT_VECTOR_COUNT, 1 + n_rows // 64)


def solve_schur_complement(
    problem: RidgeProblem, C: float, head_row_count: int, runtime: Runtime
) -> Solution:
    """Solve `problem`, factorizing only `head_row_count` rows."""
    assert problem.tolerance is not None
    n_rows = len(problem.gram)
    held_out_count = problem.held_out_count
    # The order affects convergence but not the solution, so random_state is not needed.
    row_order = np.random.default_rng(0).permutation(n_rows)
    gram = problem.gram.select_rows(row_order).cache_inputs()
    ridge = compute_ridge(C * problem.weights[row_order], gram.stack.dtype)
    tolerance = problem.tolerance * (LEAVE_ONE_OUT_TOLERANCE_FACTOR if held_out_count else 1)
    system = _SchurSystem(gram, ridge, head_row_count, runtime)
    initial = problem.build_initial_coefficients()
    coefficients, iterations, unsolved_columns = system.solve(
        problem.targets[row_order],
        None if initial is None else initial[row_order],
        tolerance,
        problem.max_iter,
    )
    inverse_order = row_order.argsort()

    def compute_inverse_diagonal(positions: np.ndarray) -> np.ndarray:
        entries = positions, np.arange(len(positions))
        unit_vectors = np.zeros((n_rows, len(positions)))
        unit_vectors[entries] = 1
        return system.solve(unit_vectors, None, tolerance, problem.max_iter).solution[entries]

    solution = Solution.from_all_rows(coefficients[inverse_order], gram)._replace(
        iterations=iterations, converged=not len(unsolved_columns), jitter=system.factor.jitter
    )
    if not held_out_count:
        return solution
    positions = inverse_order[n_rows - held_out_count :]
    batches = split_range(held_out_count, count_unit_vectors(n_rows))
    diagonals = [compute_inverse_diagonal(positions[batch]) for batch in batches]
    return solution._replace(inverse_diagonal=np.concatenate(diagonals))


class _SchurSystem:
    """The system ``K + diag(ridge)``, with its first `head_row_count` rows factorized."""

    def __init__(
        self, gram: Gram, ridge: np.ndarray, head_row_count: int, runtime: Runtime
    ) -> None:
        self.gram = gram
        self.runtime = runtime
        self.head = slice(0, head_row_count)
        self.tail = slice(head_row_count, len(gram))
        self.factor = factorize_gram(gram, ridge[self.head], gram.stack.dtype, runtime)
        jitter = max(self.factor.jitter, MIN_RELATIVE_PIVOT["float64"])
        tail_ridge = (ridge + jitter * gram.compute_diagonal())[self.tail, None]
        variances = self._estimate_diagonal()[:, None] + tail_ridge
        self.tail_ridge = runtime.backend.copy_to_device(tail_ridge)
        self.variances = runtime.backend.copy_to_device(variances / np.median(variances))

    def solve(
        self,
        targets: np.ndarray,
        initial: np.ndarray | None,
        tolerance: float,
        max_iter: int | None,
    ) -> ConjugateGradientResult:
        """Solve for each column of `targets`. The arguments and the result are on the host."""
        backend = self.runtime.backend
        thresholds = tolerance**2 * np.square(targets).sum(axis=0)
        head_targets = backend.copy_to_device(targets[self.head])
        result = run_conjugate_gradients(
            self._apply_complement,
            lambda residual, _: residual / self.variances,
            backend.copy_to_device(targets[self.tail]) - self._eliminate_head(head_targets),
            lambda _, norms, columns: backend.copy_to_host(norms) <= thresholds[columns],
            max_iter,
            self.runtime,
            None if initial is None else backend.copy_to_device(initial[self.tail]),
        )
        head_solution = self.factor.solve(head_targets - self._multiply_tail(result.solution))
        solution = backend.xp.vstack([head_solution, result.solution])
        return result._replace(solution=backend.copy_to_host(solution))

    def _multiply_tail(self, vectors: DeviceArray) -> DeviceArray:
        return self.gram.compute_product(vectors, self.runtime, self.head, self.tail)

    def _eliminate_head(self, vectors: DeviceArray) -> DeviceArray:
        solution = self.factor.solve(vectors)
        return self.gram.compute_product(solution, self.runtime, self.tail, self.head)

    def _apply_complement(self, vectors: DeviceArray, _: np.ndarray) -> DeviceArray:
        product = self.gram.compute_product(vectors, self.runtime, self.tail, self.tail)
        product = product + self.tail_ridge * vectors
        return product - self._eliminate_head(self._multiply_tail(vectors))

    def _estimate_diagonal(self) -> np.ndarray:
        """Estimate the Schur complement's diagonal, using only the first rows of the head."""
        backend = self.runtime.backend
        tail_indices = np.arange(self.tail.start, self.tail.stop)
        panel_stops = [rows.stop for rows in self.factor.row_slices]
        stop = next((s for s in panel_stops if s >= VARIANCE_ESTIMATE_ROWS), panel_stops[-1])

        def compute_explained_variance(rows: slice) -> np.ndarray:
            block = self.gram.compute_block(tail_indices[rows], slice(0, stop), self.runtime)
            whitened = self.factor.whiten_rows(block)
            return backend.copy_to_host((whitened * whitened).sum(1))

        blocks = split_range(len(tail_indices), backend.tile_size // 2)
        explained = np.concatenate(self.runtime.map(compute_explained_variance, blocks))
        return np.maximum(self.gram.compute_diagonal()[self.tail] - explained, 0)
