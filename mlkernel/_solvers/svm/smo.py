"""The compiled loops of sequential minimal optimization (SMO).

Classification and regression are one dual problem in signed coefficients b:

    maximize  t.b - epsilon |b|_1 - b.K.b / 2,  where sum(b) = 0, C lower <= b <= C upper.

With the residual r = t - K b, the objective's derivative in b[i] is r[i] - epsilon sign(b[i]).
The *up gradient* is this derivative for increasing b[i], or -inf at the upper bound. The *down
gradient* is the one for decreasing b[i], or +inf at the lower bound. At the optimum no up
gradient exceeds a down gradient. The largest excess is the (KKT) *violation*.
"""

from typing import NamedTuple

import numpy as np

from ..._utils.compile import compile_loop

INDEX_BITS = 12  # for argmax, a working-set index replaces this many low bits of a float
INDEX_MASK = 2**INDEX_BITS - 1
MIN_INT64 = -(2**63)
MIN_CURVATURE = 1e-12


class DualProblem(NamedTuple):
    """The bounds (in units of C), current coefficients and residuals of an SVM dual problem."""

    lower: np.ndarray
    upper: np.ndarray
    epsilon: float
    coefficients: np.ndarray
    residuals: np.ndarray

    def select_variables(self, indices: np.ndarray) -> "DualProblem":
        """Return a copy of the problem, restricted to the variables `indices`."""
        lower, upper, epsilon, coefficients, residuals = self
        return DualProblem(
            lower[indices], upper[indices], epsilon, coefficients[indices], residuals[indices]
        )


class CachedRows(NamedTuple):
    """Rows of K: entry (i, j) is ``values[slots[i], columns[j]]``, unless the slot is -1."""

    values: np.ndarray
    slots: np.ndarray
    columns: np.ndarray


@compile_loop
def _compute_gradient_offsets(
    value: float, lower: float, upper: float, epsilon: float
) -> tuple[float, float]:
    """Return the offsets from a coefficient's residual to its up and down gradients."""
    up_offset = (epsilon if value < 0 else -epsilon) if value < upper else -np.inf
    down_offset = (-epsilon if value > 0 else epsilon) if value > lower else np.inf
    return up_offset, down_offset


@compile_loop
def _pack_value_and_index(value: float, index: int) -> int:
    """Return an integer that sorts as `value`, with `index` in its low bits, for SIMD max."""
    bits = np.float64(value).view(np.int64)
    return ((bits ^ ((bits >> 63) & ~MIN_INT64)) & ~INDEX_MASK) | index


@compile_loop
def _gather_row(
    cached_rows: CachedRows, slot: int, columns: np.ndarray, out: np.ndarray
) -> None:
    row = cached_rows.values[slot]
    for k in range(columns.size):
        out[k] = row[columns[k]]


@compile_loop
def optimize_working_set(
    dual: DualProblem,
    C: float,
    cached_rows: CachedRows,
    working_set: np.ndarray,
    block: np.ndarray,
    is_gathered: np.ndarray,
    tolerance: float,
    max_iterations: int,
) -> tuple[int, float]:
    """Optimize `working_set` in place, with libsvm's second-order pair selection.

    `block` is the working set's kernel matrix, whose rows are gathered on first use. Only the
    set's residuals are updated. Return the iteration count and the violation within the set.
    """
    n_variables = working_set.size
    epsilon = dual.epsilon
    workspace = np.empty((7, n_variables))
    values = workspace[0]
    residuals = workspace[1]
    lower = workspace[2]
    upper = workspace[3]
    up_offsets = workspace[4]
    down_offsets = workspace[5]
    diagonal = workspace[6]
    columns = np.empty(n_variables, np.uint64)  # unsigned, so that indexing needs no sign test
    best_key = MIN_INT64
    for k in range(n_variables):
        variable = working_set[k]
        values[k] = dual.coefficients[variable]
        residuals[k] = dual.residuals[variable]
        lower[k] = C * dual.lower[variable]
        upper[k] = C * dual.upper[variable]
        up_offsets[k], down_offsets[k] = _compute_gradient_offsets(
            values[k], lower[k], upper[k], epsilon
        )
        columns[k] = cached_rows.columns[variable]
        diagonal[k] = cached_rows.values[cached_rows.slots[variable], columns[k]]
        best_key = max(best_key, _pack_value_and_index(residuals[k] + up_offsets[k], k))

    iterations = 0
    while True:
        i = best_key & INDEX_MASK
        if not is_gathered[i]:
            _gather_row(cached_rows, cached_rows.slots[working_set[i]], columns, block[i])
            is_gathered[i] = True
        row_i = block[i]
        up_gradient = residuals[i] + up_offsets[i]
        diagonal_i = diagonal[i]
        best_key = max_violation_bits = 0
        for k in range(n_variables):
            pair_violation = max(up_gradient - (residuals[k] + down_offsets[k]), 0.0)
            gain = (
                pair_violation
                * pair_violation
                / max(diagonal_i + diagonal[k] - 2 * row_i[k], MIN_CURVATURE)
            )
            best_key = max(best_key, (int(np.float64(gain).view(np.int64)) & ~INDEX_MASK) | k)
            max_violation_bits = max(
                max_violation_bits, int(np.float64(pair_violation).view(np.int64))
            )
        violation = np.int64(max_violation_bits).view(np.float64)
        if violation < tolerance or iterations == max_iterations:
            break
        j = best_key & INDEX_MASK
        if not is_gathered[j]:
            _gather_row(cached_rows, cached_rows.slots[working_set[j]], columns, block[j])
            is_gathered[j] = True
        row_j = block[j]

        # A step also stops at zero, where the epsilon term is not differentiable.
        upper_limit = 0.0 if values[i] < 0 else upper[i]
        lower_limit = 0.0 if values[j] > 0 else lower[j]
        curvature = max(diagonal_i + diagonal[j] - 2 * row_i[j], MIN_CURVATURE)
        max_increase = upper_limit - values[i]
        max_decrease = values[j] - lower_limit
        step_size = min(
            (up_gradient - (residuals[j] + down_offsets[j])) / curvature,
            max_increase,
            max_decrease,
        )
        values[i] = upper_limit if step_size == max_increase else values[i] + step_size
        values[j] = lower_limit if step_size == max_decrease else values[j] - step_size
        up_offsets[i], down_offsets[i] = _compute_gradient_offsets(
            values[i], lower[i], upper[i], epsilon
        )
        up_offsets[j], down_offsets[j] = _compute_gradient_offsets(
            values[j], lower[j], upper[j], epsilon
        )
        best_key = MIN_INT64
        for k in range(n_variables):
            residuals[k] -= step_size * (np.float64(row_i[k]) - np.float64(row_j[k]))
            best_key = max(best_key, _pack_value_and_index(residuals[k] + up_offsets[k], k))
        iterations += 1

    for k in range(n_variables):
        dual.coefficients[working_set[k]] = values[k]
        dual.residuals[working_set[k]] = residuals[k]
    return iterations, violation


@compile_loop
def add_weighted_rows(
    values: np.ndarray, slots: np.ndarray, factors: np.ndarray, start: int, out: np.ndarray
) -> None:
    """Add ``factors @ values[slots, start : start + out.size]`` to `out`."""
    unrolled_count = slots.size - slots.size % 4
    # Four rows at a time, to read and write `out` less often.
    for k in range(0, unrolled_count, 4):
        a = values[slots[k], start:]
        b = values[slots[k + 1], start:]
        c = values[slots[k + 2], start:]
        d = values[slots[k + 3], start:]
        p = factors[k]
        q = factors[k + 1]
        r = factors[k + 2]
        s = factors[k + 3]
        for j in range(out.size):
            out[j] = out[j] + p * a[j] + q * b[j] + r * c[j] + s * d[j]
    for k in range(unrolled_count, slots.size):
        row = values[slots[k], start:]
        factor = factors[k]
        for j in range(out.size):
            out[j] += factor * row[j]


@compile_loop
def compute_optimality(
    dual: DualProblem, C: float
) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Return the up gradients, the negated down gradients, the violation and the intercept."""
    up_gradients = np.empty(dual.residuals.size)
    negated_down_gradients = np.empty(dual.residuals.size)
    max_up_gradient = -np.inf
    min_down_gradient = np.inf
    free_gradient_sum = 0.0
    free_count = 0
    for k in range(up_gradients.size):
        value = dual.coefficients[k]
        lower = C * dual.lower[k]
        upper = C * dual.upper[k]
        up_offset, down_offset = _compute_gradient_offsets(value, lower, upper, dual.epsilon)
        up_gradients[k] = dual.residuals[k] + up_offset
        negated_down_gradients[k] = -(dual.residuals[k] + down_offset)
        max_up_gradient = max(max_up_gradient, up_gradients[k])
        min_down_gradient = min(min_down_gradient, -negated_down_gradients[k])
        if value != 0 and lower < value < upper:
            free_gradient_sum += up_gradients[k]
            free_count += 1
    intercept = (
        free_gradient_sum / free_count
        if free_count
        else (max_up_gradient + min_down_gradient) / 2
    )
    return up_gradients, negated_down_gradients, max_up_gradient - min_down_gradient, intercept


@compile_loop
def count_support_vectors(dual: DualProblem, C: float) -> tuple[int, int]:
    """Return the numbers of nonzero coefficients that are at a bound and that are free."""
    bounded_count = free_count = 0
    for k in range(dual.coefficients.size):
        value = dual.coefficients[k]
        if value != 0:
            is_free = C * dual.lower[k] < value < C * dual.upper[k]
            bounded_count += not is_free
            free_count += is_free
    return bounded_count, free_count


@compile_loop
def select_violators(
    up_gradients: np.ndarray,
    negated_down_gradients: np.ndarray,
    slots: np.ndarray,
    is_selected: np.ndarray,
    max_new_rows: int,
    max_cached_rows: int,
) -> None:
    """Set `is_selected` for the largest violators, up to `max_cached_rows` and `max_new_rows`.

    The down gradients are negated, so that a larger score is a larger violation on both sides.
    """
    max_cached_up = -np.inf
    max_cached_down = -np.inf
    for k in range(slots.size):
        if slots[k] >= 0:
            max_cached_up = max(max_cached_up, up_gradients[k])
            max_cached_down = max(max_cached_down, negated_down_gradients[k])
    for scores, same_side_max, other_side_max in (
        (up_gradients, max_cached_up, max_cached_down),
        (negated_down_gradients, max_cached_down, max_cached_up),
    ):
        # Compute a row only if it outscores all cached rows or forms a violating pair with one.
        _mark_largest(
            scores,
            slots,
            False,
            min(same_side_max, -other_side_max),
            max_new_rows // 2,
            is_selected,
        )
        _mark_largest(scores, slots, True, -np.inf, max_cached_rows // 2, is_selected)


@compile_loop
def _mark_largest(
    scores: np.ndarray,
    slots: np.ndarray,
    is_cached: bool,
    threshold: float,
    count: int,
    is_selected: np.ndarray,
) -> None:
    """Set `is_selected` for the `count` largest scores above `threshold`, using a min-heap."""
    heap = np.full(count, threshold)
    heap_indices = np.full(count, -1)
    for k in range(scores.size if count else 0):
        if scores[k] > heap[0] and (slots[k] >= 0) == is_cached:
            parent = 0
            child = 1
            while child < count:
                child += child + 1 < count and heap[child + 1] < heap[child]
                if heap[child] >= scores[k]:
                    break
                heap[parent] = heap[child]
                heap_indices[parent] = heap_indices[child]
                parent = child
                child = 2 * child + 1
            heap[parent] = scores[k]
            heap_indices[parent] = k
    for index in heap_indices:
        if index >= 0:
            is_selected[index] = True
