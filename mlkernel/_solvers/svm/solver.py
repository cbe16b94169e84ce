"""One-vs-one support vector classification, and epsilon-insensitive regression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ..._inputs.targets import Targets
from ..._kernels.gram import Gram, StoredGram
from ..._kernels.gram_storage import StoragePolicy
from ..._layers import Affine, ArcCosine
from ..._runtime.runtime import Runtime
from ..._utils.threads import raise_if_cancelled
from ..base import Solution, Solver
from ..coding import OneVsOne
from .batches import OneVsOneProblems, ProblemBatch, make_single_problem_batch
from .large_problem import LargeProblemOptimizer
from .optimizers import DualOptimizer, FullSetOptimizer, WorkingSetOptimizer
from .path import BatchSolution, StoppingCriteria, optimize_path
from .rare_class import solve_with_rare_class
from .row_stores import MAX_SMALL_PROBLEM_ROWS, RowCache, open_stores
from .smo import DualProblem
from .warm_start import expand_coefficients, fit_initial_values

# Above these row counts, an SVM reads so few entries that computing rows on demand is cheaper.
MAX_STORED_ROWS = 3000
MAX_SHARED_ROWS = 12_000
# Up to this row count, an SVM is solved almost to rounding error, which takes about 1 ms
# and makes the solution independent of the row order.
MAX_REFINED_ROWS = 500
# Every row outside the epsilon tube has a coefficient of magnitude C. With noisy targets most
# rows are outside, so a C that is appropriate for classification overfits.
REGRESSION_C_FACTOR = 0.25
WORK_PER_ENTRY = 100  # approximate solver cost, in multiply-adds per matrix entry
MAX_FULL_SET_ROWS = 2048  # a stored problem with up to this many rows is a single working set


@dataclass(frozen=True)
class SvmSolver(Solver):
    """The hinge loss for classification, and the epsilon-insensitive loss for regression.

    With `scale` and `should_balance_rare_class`, it solves again with balanced class weights
    if a rare class makes the solution nearly constant.
    """

    should_balance_rare_class: bool = True

    coding = OneVsOne
    supports_multioutput = False
    is_offset_invariant = True
    has_bounded_coefficients = True

    def __post_init__(self) -> None:
        if self.n_landmarks is not None:
            raise ValueError(f'n_landmarks={self.n_landmarks} requires solver="ridge".')

    def get_storage_policy(self, n_rows: int, is_shared: bool) -> StoragePolicy:
        return StoragePolicy(
            MAX_SHARED_ROWS if is_shared else MAX_STORED_ROWS, "float32", matrix_count=2
        )

    def solve(
        self,
        gram: Gram,
        targets: Targets,
        Cs: Sequence[float],
        runtime: Runtime,
        initial: Solution | None = None,
    ) -> list[Solution]:
        if not self.scale:  # then the gain only keeps the values within the float32 range
            Cs = [min(C / gram.stack.gain, 1e300) for C in Cs]
        if targets.classes is None:
            return self._solve_regression(gram, targets, Cs, runtime, initial)
        if not (self.scale and self.should_balance_rare_class):
            return self._solve_classification(gram, targets, Cs, runtime, initial)
        return solve_with_rare_class(
            self._solve_classification, gram, targets, Cs, runtime, initial
        )

    def _solve_classification(
        self,
        gram: Gram,
        targets: Targets,
        Cs: Sequence[float],
        runtime: Runtime,
        initial: Solution | None,
    ) -> list[Solution]:
        """Solve every pair of classes. The support rows are grouped by class."""
        problems = OneVsOneProblems(targets)
        paths = self._solve_batches(
            gram,
            problems.make_batch,
            problems.count_batch_rows(),
            targets,
            Cs,
            runtime,
            initial,
        )
        return [
            _assemble_solution(batch_solutions, problems.row_order, gram.stack.dtype)
            for batch_solutions in paths
        ]

    def _solve_regression(
        self,
        gram: Gram,
        targets: Targets,
        Cs: Sequence[float],
        runtime: Runtime,
        initial: Solution | None,
    ) -> list[Solution]:
        values, target_mean, target_std = targets.standardize_values()
        if self.scale:
            # Use the unclipped targets, since C bounds the influence of outliers.
            values = (targets.values - target_mean) / target_std
            Cs = [C * REGRESSION_C_FACTOR for C in Cs]
        else:
            values = targets.values - target_mean
            target_std = np.ones(1)
        rows = np.arange(len(targets))
        weights = targets.weights
        dual = DualProblem(
            -weights, weights.copy(), self.epsilon, np.zeros(len(rows)), values[:, 0]
        )
        batch = make_single_problem_batch(dual)
        initial = initial and initial.restore_target_units(0 * target_mean, 1 / target_std)
        paths = self._solve_batches(
            gram, lambda _: batch, [len(rows)], targets, Cs, runtime, initial
        )
        return [
            _assemble_solution(batch_solutions, rows, gram.stack.dtype)
            .restore_target_units(target_mean, target_std)
            ._replace(iterations=int(batch_solutions[0].iterations[0]))
            for batch_solutions in paths
        ]

    def _solve_batches(
        self,
        gram: Gram,
        make_batch: Callable[[int], ProblemBatch],
        batch_sizes: list[int],
        targets: Targets,
        Cs: Sequence[float],
        runtime: Runtime,
        initial: Solution | None,
    ) -> list[tuple[BatchSolution, ...]]:
        """Return every batch's solution for each C. `batch_sizes` are the row counts."""
        stopping_criteria = StoppingCriteria(
            self.tol, self.max_iter, len(gram) <= MAX_REFINED_ROWS
        )
        dtype = self._select_row_dtype(gram, Cs[-1] * targets.weights.max(), batch_sizes)
        open_store, runtime = open_stores(gram, dtype, batch_sizes, runtime)
        coefficients = expand_coefficients(initial, len(gram)) if initial else None

        def solve_batch(
            batch_index: int, advance_progress: Callable[[int], object] = lambda steps: None
        ) -> list[BatchSolution]:
            def report_progress(iterations: int) -> None:
                raise_if_cancelled()
                advance_progress(iterations)

            batch = rows, dual, offsets, outputs, _ = make_batch(batch_index)
            start = None
            if coefficients is not None:
                start = fit_initial_values(batch, coefficients, gram, Cs[0], runtime)
            with open_store(batch) as store:
                optimizer: DualOptimizer
                if isinstance(store, RowCache):
                    optimizer = LargeProblemOptimizer(
                        dual, store, gram.select_rows(rows), report_progress
                    )
                elif len(outputs) == 1 and len(rows) > MAX_FULL_SET_ROWS:
                    optimizer = WorkingSetOptimizer(dual, store, runtime, report_progress)
                else:
                    optimizer = FullSetOptimizer(dual, offsets, store, report_progress)
                return list(optimize_path(batch, optimizer, Cs, stopping_criteria, start))

        if len(batch_sizes) == 1:  # a single batch uses the threads to compute its kernel rows
            with runtime.track_progress("Solving") as advance_progress:
                paths = [solve_batch(0, advance_progress)]
        else:
            batch_order = sorted(range(len(batch_sizes)), key=lambda index: -batch_sizes[index])
            work = WORK_PER_ENTRY * len(Cs) * sum(size * size for size in batch_sizes)
            paths = runtime.map(solve_batch, batch_order, work, "Solving")
        return list(zip(*paths, strict=True))

    def _select_row_dtype(
        self, gram: Gram, max_coefficient: float, batch_sizes: list[int]
    ) -> str:
        """Return "float32" if its error times `max_coefficient` is small, else gram's dtype."""
        if isinstance(gram, StoredGram) or not self.scale:
            return gram.stack.dtype
        has_stable_layers = all(
            type(layer) in (ArcCosine, Affine) for layer in gram.stack.layers
        )
        error = max_coefficient * max(batch_sizes) ** 0.5 * np.finfo(np.float32).eps
        # Large problems are verified in full precision afterward; small ones are not.
        max_error = self.tol * (3 if min(batch_sizes) > MAX_SMALL_PROBLEM_ROWS else 0.1)
        return "float32" if has_stable_layers and error < max_error else gram.stack.dtype


def _assemble_solution(
    batch_solutions: Sequence[BatchSolution], row_order: np.ndarray, dtype: str
) -> Solution:
    """Merge the batches' coefficients into one sparse matrix, with rows in `row_order`."""
    *arrays, converged = zip(*batch_solutions, strict=True)
    rows, columns, coefficients, outputs, intercepts, iterations = map(np.concatenate, arrays)
    support = row_order[np.bincount(rows, minlength=len(row_order))[row_order] > 0]
    support_index = np.empty(len(row_order), np.int32)
    support_index[support] = np.arange(len(support))
    shape = (len(support), len(outputs))
    output_order = outputs.argsort()
    matrix = sparse.csr_array((coefficients, (support_index[rows], columns)), shape)
    return Solution(
        support,
        matrix,
        intercepts[output_order],
        dtype,
        iterations[output_order],
        all(converged),
    )
