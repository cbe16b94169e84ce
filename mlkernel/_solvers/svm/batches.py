"""Batches of SVM problems, so that thousands of small problems need one call from Python."""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from ..._inputs.targets import Targets
from ..._utils.compile import compile_loop
from . import smo
from .smo import CachedRows, DualProblem

# The limits on a group of small classes
MAX_GROUP_ROWS = 640
MAX_GROUP_CLASSES = 64
MAX_BATCH_ENTRIES = 5 * MAX_GROUP_ROWS**2  # total over the matrices of a batch's problems
INTERRUPT_CHECK_ENTRIES = 2e8  # entries processed between checks for Ctrl-C, about 0.1 s


class ProblemBatch(NamedTuple):
    """Independent problems whose variables are concatenated.

    Attributes
    ----------
    rows : ndarray of shape (n_variables,)
        Each variable's row index in the Gram matrix.
    dual : DualProblem
        The variables of all problems.
    offsets : ndarray of shape (n_problems + 1,)
        Problem i has the variables ``offsets[i]:offsets[i + 1]``.
    outputs : ndarray of shape (n_problems,)
        The index of the model output that each problem computes.
    groups : list of ndarray
        The distinct row indices, in one or two groups that other batches share.
    """

    rows: np.ndarray
    dual: DualProblem
    offsets: np.ndarray
    outputs: np.ndarray
    groups: list[np.ndarray]


def make_single_problem_batch(dual: DualProblem) -> ProblemBatch:
    """Return a batch with the single problem `dual` on all rows."""
    rows = np.arange(len(dual.residuals))
    return ProblemBatch(rows, dual, np.array([0, len(rows)]), np.zeros(1, np.intp), [rows])


class OneVsOneProblems:
    """The one-vs-one problems, with one batch for each pair of class groups."""

    def __init__(self, targets: Targets) -> None:
        self.labels = targets.values
        self.weights = targets.weights
        self.row_order = self.labels.argsort(kind="stable")
        self.class_counts = np.bincount(self.labels)
        self.class_offsets = np.concatenate([[0], self.class_counts.cumsum()])
        self.cumulative_squared_counts = np.concatenate(
            [[0], np.square(self.class_counts).cumsum()]
        )
        self.group_pairs = [
            group_pair
            for groups in combinations_with_replacement(self._iterate_class_groups(), 2)
            for group_pair in self._split_group_pair(*groups)
        ]

    def _split_group_pair(
        self, first_group: range, second_group: range
    ) -> Iterator[tuple[range, range]]:
        """Yield group pairs that are within `MAX_BATCH_ENTRIES` or have a single problem.

        Otherwise the matrix of a large class would be copied for each of many small classes.
        """
        if first_group == second_group and len(first_group) == 1:
            return
        row_counts, squared_counts = (
            [
                cumulative_sum[group.stop] - cumulative_sum[group.start]
                for group in (first_group, second_group)
            ]
            for cumulative_sum in (self.class_offsets, self.cumulative_squared_counts)
        )
        entry_count = (
            len(second_group) * squared_counts[0]
            + len(first_group) * squared_counts[1]
            + 2 * row_counts[0] * row_counts[1]
        )
        if (
            entry_count <= MAX_BATCH_ENTRIES * (1 + (first_group == second_group))
            or len(first_group) == len(second_group) == 1
        ):
            yield first_group, second_group
            return
        is_first_larger = len(first_group) >= len(second_group)
        larger_group = first_group if is_first_larger else second_group
        lower_half = larger_group[: len(larger_group) // 2]
        upper_half = larger_group[len(larger_group) // 2 :]
        if first_group == second_group:
            group_pairs = [
                (lower_half, lower_half),
                (lower_half, upper_half),
                (upper_half, upper_half),
            ]
        else:
            group_pairs = [
                (half, second_group) if is_first_larger else (first_group, half)
                for half in (lower_half, upper_half)
            ]
        for group_pair in group_pairs:
            yield from self._split_group_pair(*group_pair)

    def _iterate_class_groups(self) -> Iterator[range]:
        first_label = 0
        group_row_count = 0
        for label, class_row_count in enumerate(self.class_counts.tolist()):
            if group_row_count and (
                group_row_count + class_row_count > MAX_GROUP_ROWS
                or label - first_label == MAX_GROUP_CLASSES
            ):
                yield range(first_label, label)
                first_label = label
                group_row_count = 0
            group_row_count += class_row_count
        yield range(first_label, len(self.class_counts))

    def count_batch_rows(self) -> list[int]:
        """Return the number of distinct rows in each batch."""
        return [
            sum(map(len, self._get_group_rows(group_pair))) for group_pair in self.group_pairs
        ]

    def _get_group_rows(self, group_pair: tuple[range, range]) -> list[np.ndarray]:
        groups = dict.fromkeys(group_pair)
        return [
            self.row_order[self.class_offsets[group.start] : self.class_offsets[group.stop]]
            for group in groups
        ]

    def make_batch(self, batch_index: int) -> ProblemBatch:
        """Return the batch `batch_index`. In each problem, the first class is positive."""
        first_labels, second_labels = (
            np.arange(group.start, group.stop) for group in self.group_pairs[batch_index]
        )
        i, j = np.nonzero(first_labels[:, None] < second_labels)
        i = first_labels[i]
        j = second_labels[j]
        n_classes = len(self.class_counts)
        pair_labels = np.array([i, j]).T.ravel()
        counts = self.class_counts[pair_labels]
        ends = counts.cumsum()
        shifts = (self.class_offsets[pair_labels] - ends + counts).repeat(counts)
        rows = self.row_order[np.arange(ends[-1]) + shifts]
        if n_classes == 2:  # in their original order, the rows need not be copied
            rows = np.arange(len(rows))
        offsets = np.concatenate([[0], ends[1::2]])
        is_positive = self.labels[rows] == i.repeat(np.diff(offsets))
        weights = self.weights[rows]
        upper = weights * is_positive
        dual = DualProblem(
            upper - weights, upper, 0.0, np.zeros(len(rows)), 2.0 * is_positive - 1
        )
        outputs = i * (2 * n_classes - i - 3) // 2 + j - 1
        return ProblemBatch(
            rows, dual, offsets, outputs, self._get_group_rows(self.group_pairs[batch_index])
        )


@compile_loop
def _slice_dual(dual: DualProblem, start: int, stop: int) -> DualProblem:
    lower, upper, epsilon, coefficients, residuals = dual
    variable_slice = slice(start, stop)
    return DualProblem(
        lower[variable_slice],
        upper[variable_slice],
        epsilon,
        coefficients[variable_slice],
        residuals[variable_slice],
    )


@compile_loop
def optimize_batch(
    dual: DualProblem,
    offsets: np.ndarray,
    C: float,
    cached_rows: CachedRows,
    blocks: np.ndarray,
    is_gathered: np.ndarray,
    tolerance: float,
    max_iterations: np.ndarray,
    iteration_counts: np.ndarray,
    start_problem: int,
) -> int:
    """Optimize from `start_problem` on for a bounded time; return the index to resume at.

    `blocks` contains the concatenated matrices. `iteration_counts` is updated in place, up to
    each problem's `max_iterations`.
    """
    block_offset = 0
    work = 0.0
    for problem_index in range(iteration_counts.size):
        start = offsets[problem_index]
        stop = offsets[problem_index + 1]
        n_variables = stop - start
        iteration_cost = max(stop - start, 100)
        block = blocks[block_offset : block_offset + n_variables * n_variables].reshape(
            n_variables, n_variables
        )
        block_offset += n_variables * n_variables
        if problem_index < start_problem:
            continue
        iteration_limit = min(
            max_iterations[problem_index] - iteration_counts[problem_index],
            int(INTERRUPT_CHECK_ENTRIES / iteration_cost),
        )
        iterations, violation = smo.optimize_working_set(
            dual,
            C,
            cached_rows,
            np.arange(start, stop),
            block,
            is_gathered[start:stop],
            tolerance,
            iteration_limit,
        )
        iteration_counts[problem_index] += iterations
        work += iterations * iteration_cost
        if (
            violation >= tolerance
            and iteration_counts[problem_index] < max_iterations[problem_index]
        ):
            return problem_index
        if work > INTERRUPT_CHECK_ENTRIES:
            return problem_index + 1
    return iteration_counts.size


@compile_loop
def summarize_batch(
    dual: DualProblem, offsets: np.ndarray, C: float
) -> tuple[np.ndarray, float]:
    """Return the problems' intercepts and their maximum violation."""
    intercepts = np.empty(offsets.size - 1)
    max_violation = -np.inf
    for problem_index in range(intercepts.size):
        problem_dual = _slice_dual(dual, offsets[problem_index], offsets[problem_index + 1])
        _, _, violation, intercepts[problem_index] = smo.compute_optimality(problem_dual, C)
        max_violation = max(max_violation, violation)
    return intercepts, max_violation


@compile_loop
def warm_start_batch(
    dual: DualProblem, offsets: np.ndarray, targets: np.ndarray, previous_C: float, C: float
) -> None:
    """Convert the solutions for `previous_C` into initial values for a larger `C`, in place.

    Coefficients at a bound mostly stay there, so if there are many, the solution scales with C.
    """
    for problem_index in range(offsets.size - 1):
        start = offsets[problem_index]
        stop = offsets[problem_index + 1]
        bounded_count, free_count = smo.count_support_vectors(
            _slice_dual(dual, start, stop), previous_C
        )
        # A large ratio of the two values of C would amplify rounding errors.
        if 2 * bounded_count <= free_count or 100 * previous_C < C:
            continue
        for k in range(start, stop):
            value = dual.coefficients[k]
            lower = dual.lower[k]
            upper = dual.upper[k]
            # Avoid rounding, so that a coefficient at a bound stays exactly at the bound.
            relative_value = upper if value == previous_C * upper else value / previous_C
            relative_value = lower if value == previous_C * lower else relative_value
            dual.coefficients[k] = C * min(max(relative_value, lower), upper)
            dual.residuals[k] = targets[k] - C / previous_C * (targets[k] - dual.residuals[k])
