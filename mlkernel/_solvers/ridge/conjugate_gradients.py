"""Matrix-free preconditioned conjugate gradients, on the arrays of any back end."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..._runtime.runtime import Runtime
from ..._utils.arrays import DeviceArray

# The arguments are the unsolved columns and their indices among all columns.
ColumnOperator = Callable[[DeviceArray, np.ndarray], DeviceArray]
DEFAULT_MAX_ITER = 1000


class ConjugateGradientResult(NamedTuple):
    """The solution of each column, the iteration count, and the unsolved columns' indices."""

    solution: DeviceArray
    iterations: int
    unsolved_columns: np.ndarray


def run_conjugate_gradients(
    apply_matrix: ColumnOperator,
    apply_preconditioner: ColumnOperator,
    right_hand_sides: DeviceArray,
    is_solved: Callable[[DeviceArray, DeviceArray, np.ndarray], np.ndarray],
    max_iter: int | None,
    runtime: Runtime,
    initial: "DeviceArray | None" = None,
) -> ConjugateGradientResult:
    """Solve for each column of `right_hand_sides`, starting from `initial` or from zero.

    `is_solved` receives the active columns' residuals, the inner products of those with the
    preconditioned residuals, and the column indices. It returns a boolean mask on the host.
    """
    backend = runtime.backend
    xp = backend.xp
    active_columns = np.arange(right_hand_sides.shape[1])
    solution = xp.zeros_like(right_hand_sides)
    residual = backend.clone_array(right_hand_sides)
    if initial is not None:
        solution += initial
        residual -= apply_matrix(initial, active_columns)
    iterations = 0
    direction = apply_preconditioner(residual, active_columns)
    squared_norms = compute_column_inner_products(residual, direction, xp)
    with runtime.track_progress("Conjugate gradients") as advance_progress:
        while True:
            is_active = ~is_solved(residual, squared_norms, active_columns)
            if not is_active.all():
                active_columns = active_columns[is_active]
                squared_norms = squared_norms[is_active]
                residual = residual[:, is_active]
                direction = direction[:, is_active]
            if not len(active_columns) or iterations == (max_iter or DEFAULT_MAX_ITER):
                return ConjugateGradientResult(solution, max(iterations, 1), active_columns)
            product = apply_matrix(direction, active_columns)
            curvatures = compute_column_inner_products(direction, product, xp)
            step_sizes = _divide_or_zero(squared_norms, curvatures, xp)
            solution[:, active_columns] += step_sizes * direction
            residual -= step_sizes * product
            preconditioned = apply_preconditioner(residual, active_columns)
            previous_norms = squared_norms
            squared_norms = compute_column_inner_products(residual, preconditioned, xp)
            momentum = _divide_or_zero(squared_norms, previous_norms, xp)
            direction = preconditioned + momentum * direction
            iterations += 1
            advance_progress(1)


def compute_column_inner_products(
    first: DeviceArray, second: DeviceArray, xp: ModuleType = np
) -> DeviceArray:
    """Return the inner product of each pair of columns, for arrays of the namespace `xp`."""
    return xp.einsum("ij,ij->j", first, second)


def _divide_or_zero(
    numerator: DeviceArray, denominator: DeviceArray, xp: ModuleType
) -> DeviceArray:
    """Divide elementwise, with 0 where `denominator` <= 0 (an exactly solved column)."""
    return numerator / xp.where(denominator > 0, denominator, np.inf)
