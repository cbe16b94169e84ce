"""One large SVM problem: initialization from subproblems, float32 rows, float64 verification.

On noisy data half of the coefficients end at a bound. SMO alone would compute each of their
kernel rows several times. Instead, the rows are split into regions that are solved separately
(Hsieh, Si and Dhillon, 2014), which puts nearly all of them at the correct bound. One streamed
product then gives the residuals of the full problem.

If the free rows exceed the cache capacity, the problem is shrunk to the free rows and the
violators. Kernel rows are then shorter, so more of them fit in the cache.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..._kernels.gram import Gram
from . import smo
from .optimizers import FullSetOptimizer, IterationCallback, WorkingSetOptimizer
from .row_stores import GroupMatrices, RowCache

MAX_REGION_ROWS = 1400  # a region's matrix and its copy fit in the memory reserved for a thread
PROBE_ROWS = 800
SPLIT_LANDMARK_COUNT = 64  # rows used to estimate the direction of a split
NOISY_BOUNDED_FRACTION = 0.04  # of the probe rows; with more at a bound, a problem is noisy
LOCAL_TOLERANCE = 0.1
MAX_FREE_ROWS_PER_CACHED_ROW = 2  # above this ratio, shrinking is faster
STAGE_REDUCTION_FACTOR = 10  # each stage divides the violation by this factor
MAX_STAGE_ITERATIONS_PER_ROW = 30  # applies to shrunk problems
SHRINKING_SLACK = 0.02  # rows with slack up to this fraction of the violation stay active
MAX_VERIFICATION_ROUNDS = 4
ERROR_SAFETY_FACTOR = 4  # the assumed bound on an error, relative to the largest observed


class LargeProblemOptimizer(WorkingSetOptimizer):
    """Optimizes on cached rows, which may be less precise than `full_precision_gram`."""

    def __init__(
        self,
        dual: smo.DualProblem,
        cache: RowCache,
        full_precision_gram: Gram,
        report_progress: IterationCallback,
    ) -> None:
        super().__init__(dual, cache, replace(cache.runtime, cluster=None), report_progress)
        self.cache = cache
        self.gram = cache.gram
        self.full_precision_gram = full_precision_gram
        self.targets = dual.residuals.copy()

    def optimize_dual(
        self, C: float, tolerance: float, max_iterations: np.ndarray
    ) -> np.ndarray:
        iteration_counts = np.zeros_like(max_iterations)
        if not self.dual.coefficients.any() and self._is_noisy(C, max_iterations[0]):
            iteration_counts += self._initialize_from_regions(C)
        iteration_counts += self._run_stages(C, tolerance, max_iterations - iteration_counts)
        if self.gram.stack.dtype == self.full_precision_gram.stack.dtype:
            return iteration_counts
        # Rounding errors matter only for rows that are close to violating the KKT conditions.
        is_verified = np.zeros(len(self.gram), bool)
        error_bound = tolerance
        for _ in range(MAX_VERIFICATION_ROUNDS):
            slack, _ = self._compute_slack(C)
            if (
                iteration_counts[0] >= max_iterations[0]
                or is_verified[slack < error_bound].all()
            ):
                break
            should_verify = ~is_verified & (slack < 2 * max(error_bound, 2 * tolerance))
            error = self._recompute_residuals(self.full_precision_gram, should_verify)
            error_bound = max(error_bound, ERROR_SAFETY_FACTOR * error)
            is_verified |= should_verify
            iteration_counts += self._run_stages(
                C, tolerance, max_iterations - iteration_counts
            )
        return iteration_counts

    def _compute_slack(self, C: float) -> tuple[np.ndarray, float]:
        """Return each row's distance from being a violator, and the overall violation."""
        up_gradients, negated_down_gradients, violation, intercept = smo.compute_optimality(
            self.dual, C
        )
        slack = -np.maximum(up_gradients - intercept, negated_down_gradients + intercept)
        return slack, violation

    def _run_stages(self, C: float, tolerance: float, max_iterations: np.ndarray) -> np.ndarray:
        iteration_counts = np.zeros_like(max_iterations)
        while iteration_counts[0] < max_iterations[0]:
            slack, violation = self._compute_slack(C)
            if not tolerance <= violation < np.inf:
                break
            stage_tolerance = max(tolerance, violation / STAGE_REDUCTION_FACTOR)
            _, free_count = smo.count_support_vectors(self.dual, C)
            if free_count > MAX_FREE_ROWS_PER_CACHED_ROW * self.cache.capacity:
                is_active = slack <= SHRINKING_SLACK * violation
                iteration_counts += self._optimize_active_set(
                    is_active, C, stage_tolerance, max_iterations - iteration_counts
                )
            else:
                iteration_counts += super().optimize_dual(
                    C, stage_tolerance, max_iterations - iteration_counts
                )
        return iteration_counts

    def _optimize_active_set(
        self, is_active: np.ndarray, C: float, tolerance: float, max_iterations: np.ndarray
    ) -> np.ndarray:
        """Optimize only the rows in `is_active`, then update the other rows' residuals."""
        active_rows = np.flatnonzero(is_active)
        inactive_rows = np.flatnonzero(~is_active)
        dual = self.dual.select_variables(active_rows)
        max_iterations = np.minimum(
            max_iterations, MAX_STAGE_ITERATIONS_PER_ROW * len(active_rows)
        )
        optimizer = WorkingSetOptimizer(
            dual,
            self.cache.create_subset_cache(active_rows),
            self.runtime,
            self.report_progress,
        )
        iteration_counts = optimizer.optimize_dual(C, tolerance, max_iterations)
        change = dual.coefficients - self.dual.coefficients[active_rows]
        self.dual.coefficients[active_rows] = dual.coefficients
        self.dual.residuals[active_rows] = dual.residuals
        if inactive_rows.size and (is_changed := change != 0).any():
            combination = active_rows[is_changed], change[is_changed, None]
            [outputs] = self.gram.compute_cross_products(
                inactive_rows, [combination], self.runtime
            )
            self.dual.residuals[inactive_rows] -= outputs[:, 0]
        return iteration_counts

    def _is_noisy(self, C: float, max_iterations: int) -> bool:
        n_rows = len(self.gram)
        if n_rows < 3 * MAX_REGION_ROWS or max_iterations < 10 * n_rows:
            return False
        sample = np.random.default_rng(0).choice(n_rows, PROBE_ROWS, replace=False)
        solved_dual, _ = self._solve_subproblem(sample, C)
        return (
            smo.count_support_vectors(solved_dual, C)[0] >= NOISY_BOUNDED_FRACTION * PROBE_ROWS
        )

    def _initialize_from_regions(self, C: float) -> int:
        regions = list(self._split_regions(np.arange(len(self.gram))))
        results = self.runtime.map(lambda rows: self._solve_subproblem(rows, C), regions)
        for rows, (solved_dual, _) in zip(regions, results, strict=True):
            self.dual.coefficients[rows] = solved_dual.coefficients
        self._recompute_residuals(self.gram, np.ones(len(self.gram), bool))
        return sum(iterations for _, iterations in results)

    def _solve_subproblem(self, rows: np.ndarray, C: float) -> tuple[smo.DualProblem, int]:
        """Solve approximately on `rows` alone; return the dual and the iteration count."""
        dual = self.dual.select_variables(rows)
        n_rows = len(rows)
        store = GroupMatrices(self.gram, False, self.runtime).build_store([rows], rows)
        optimizer = FullSetOptimizer(dual, np.array([0, n_rows]), store, self.report_progress)
        return dual, int(
            optimizer.optimize_dual(C, LOCAL_TOLERANCE, np.array([10 * n_rows]))[0]
        )

    def _split_regions(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield regions of equal size, by recursive splits along the first principal axis."""
        region_count = -(-len(rows) // MAX_REGION_ROWS)
        if region_count == 1:
            yield rows
            return
        landmarks = np.linspace(0, len(rows) - 1, SPLIT_LANDMARK_COUNT).astype(np.intp)
        values = np.empty((len(rows), SPLIT_LANDMARK_COUNT), np.float32)
        self.gram.compute_block(rows, rows[landmarks], self.runtime, values)
        landmark_matrix = np.nan_to_num(values[landmarks] - values[landmarks].mean(axis=0))
        principal_axis = np.linalg.eigh(
            landmark_matrix - landmark_matrix.mean(axis=1, keepdims=True)
        )[1][:, -1]
        order = (values @ principal_axis).argsort(kind="stable")
        del values
        for half in np.split(rows[order], [len(rows) * (region_count // 2) // region_count]):
            yield from self._split_regions(np.sort(half))

    def _recompute_residuals(self, gram: Gram, is_requested: np.ndarray) -> float:
        """Recompute the residuals of the rows in `is_requested`; return the largest change."""
        is_support = self.dual.coefficients != 0
        # In this order, the requested rows and the support rows are two overlapping slices.
        masks = (
            is_requested & ~is_support,
            is_requested & is_support,
            ~is_requested & is_support,
        )
        order = np.concatenate([mask.nonzero()[0] for mask in masks])
        support_start, requested_stop = np.cumsum([mask.sum() for mask in masks[:2]])
        gram = gram.select_rows(order).cache_inputs()
        coefficients = self.dual.coefficients[order, None]
        outputs = np.zeros((requested_stop, 1))
        overlap = slice(support_start, requested_stop)
        for rows, columns in [
            (slice(0, support_start), slice(support_start, len(order))),
            (overlap, overlap),  # symmetric, so only one triangle is computed
            (overlap, slice(requested_stop, len(order))),
        ]:
            if rows.start < rows.stop and columns.start < columns.stop:
                product = gram.compute_product(
                    coefficients[columns], self.runtime, rows, columns
                )
                outputs[rows] += gram.backend.copy_to_host(product)
        order = order[:requested_stop]
        old_residuals = self.dual.residuals[order]
        new_residuals = self.targets[order] - outputs[:, 0]
        self.dual.residuals[order] = new_residuals
        return float(abs(old_residuals - new_residuals).max())
