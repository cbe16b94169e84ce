"""SMO optimizers that run on all variables at once, or on successive working sets."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from ..._runtime.runtime import Runtime
from ..._utils.arrays import split_range
from . import smo
from .batches import optimize_batch
from .row_stores import MAX_NEW_ROWS, RowStore

WORKING_SET_SIZE = 1024
INNER_TOLERANCE_RATIO = 0.1  # a working set is solved to this fraction of the overall violation
WORK_PER_READ = 8  # cost of reading an entry from main memory, in multiply-adds

# Receives the number of new iterations, and raises to stop the fit.
IterationCallback = Callable[[int], None]


class DualOptimizer(Protocol):
    """Optimizes the coefficients of a batch's problems in place."""

    def optimize_dual(
        self, C: float, tolerance: float, max_iterations: np.ndarray
    ) -> np.ndarray:
        """Return each problem's iteration count, which is at most its `max_iterations`."""


class FullSetOptimizer:
    """Optimizes all variables of each problem at once. Gathered rows are reused for every C."""

    def __init__(
        self,
        dual: smo.DualProblem,
        offsets: np.ndarray,
        store: RowStore,
        report_progress: IterationCallback,
    ) -> None:
        self.dual = dual
        self.offsets = offsets
        self.report_progress = report_progress
        problem_sizes = offsets[1:] - offsets[:-1]
        self.row_buffers = (
            store.cached_rows,
            np.empty(problem_sizes @ problem_sizes, np.float32),
            np.zeros(offsets[-1], bool),
        )

    def optimize_dual(
        self, C: float, tolerance: float, max_iterations: np.ndarray
    ) -> np.ndarray:
        iteration_counts = np.zeros_like(max_iterations)
        problem_index = 0
        reported_count = 0
        while problem_index < len(iteration_counts):
            problem_index = optimize_batch(
                self.dual,
                self.offsets,
                C,
                *self.row_buffers,
                tolerance,
                max_iterations,
                iteration_counts,
                problem_index,
            )
            total_count = int(iteration_counts.sum())
            self.report_progress(total_count - reported_count)
            reported_count = total_count
        return iteration_counts


class WorkingSetOptimizer:
    """Optimizes one problem on working sets of the top violators and recent free variables."""

    def __init__(
        self,
        dual: smo.DualProblem,
        store: RowStore,
        runtime: Runtime,
        report_progress: IterationCallback,
    ) -> None:
        self.dual = dual
        self.store = store
        self.runtime = runtime
        self.report_progress = report_progress
        self.block_buffer = np.empty((WORKING_SET_SIZE + MAX_NEW_ROWS) ** 2, np.float32)
        self.retained_variables = np.empty(0, np.intp)

    def optimize_dual(
        self, C: float, tolerance: float, max_iterations: np.ndarray
    ) -> np.ndarray:
        dual = self.dual
        cached_rows = self.store.cached_rows
        iteration_counts = np.zeros_like(max_iterations)
        while iteration_counts[0] < max_iterations[0]:
            up_gradients, negated_down_gradients, violation, _ = smo.compute_optimality(dual, C)
            if not violation >= tolerance:
                break
            working_set = self._select_working_set(up_gradients, negated_down_gradients)
            n_variables = len(working_set)
            previous_dual = dual.select_variables(working_set)
            row_buffers = (
                self.block_buffer[: n_variables * n_variables].reshape(
                    n_variables, n_variables
                ),
                np.zeros(n_variables, bool),
            )
            inner_tolerance = max(INNER_TOLERANCE_RATIO * violation, tolerance / 2)
            inner_max_iterations = min(
                max_iterations[0] - iteration_counts[0], 100 * n_variables
            )
            iterations = max(
                1,
                smo.optimize_working_set(
                    dual,
                    C,
                    cached_rows,
                    working_set,
                    *row_buffers,
                    inner_tolerance,
                    inner_max_iterations,
                )[0],
            )
            iteration_counts += iterations
            new_coefficients = dual.coefficients[working_set]
            change = new_coefficients - previous_dual.coefficients
            dual.residuals[working_set] = previous_dual.residuals
            dual.residuals[:] -= self._combine_rows(
                working_set[change != 0], change[change != 0]
            )
            self.report_progress(iterations)
            is_free = (
                (new_coefficients != 0)
                & (new_coefficients > C * previous_dual.lower)
                & (new_coefficients < C * previous_dual.upper)
            )
            sort_keys = np.where(is_free, -abs(change), 1)
            retained_count = min(is_free.sum(), WORKING_SET_SIZE // 2)
            self.retained_variables = working_set[np.argsort(sort_keys)[:retained_count]]
        return iteration_counts

    def _select_working_set(
        self, up_gradients: np.ndarray, negated_down_gradients: np.ndarray
    ) -> np.ndarray:
        max_new_rows = self.store.free_slots()
        slots = self.store.cached_rows.slots
        is_selected = np.zeros(len(slots), bool)
        is_selected[self.retained_variables] = slots[self.retained_variables] >= 0
        smo.select_violators(
            up_gradients,
            negated_down_gradients,
            slots,
            is_selected,
            max_new_rows,
            WORKING_SET_SIZE - len(self.retained_variables),
        )
        working_set = np.flatnonzero(is_selected)
        self.store.load_rows(working_set)
        return working_set

    def _combine_rows(self, row_indices: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Return ``factors @ K[row_indices]``."""
        values, slots, columns = self.store.cached_rows
        row_sum = np.zeros(values.shape[1])
        slots = slots[row_indices]
        self.runtime.map(
            lambda column_slice: smo.add_weighted_rows(
                values, slots, factors, column_slice.start, row_sum[column_slice]
            ),
            split_range(len(row_sum), -(-len(row_sum) // self.runtime.n_threads)),
            WORK_PER_READ * len(row_indices) * len(row_sum),
        )
        return row_sum[columns]
