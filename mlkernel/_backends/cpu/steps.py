"""Application of one step to a tile on the CPU, in place."""

import numpy as np

from ..._layers.primitives import NormCoefficients, Step
from ..._layers.program import AngleState, ArrayStep, advance_angles
from ..._utils.arrays import is_all_between
from . import loops

# For a tile with fewer entries, a user-defined layer runs in NumPy to avoid the compile time.
MIN_ENTRIES_TO_COMPILE = 100_000


def apply_step(
    step: Step,
    state: np.ndarray | list[np.ndarray],
    x: NormCoefficients,
    y: NormCoefficients,
    starts: np.ndarray | None = None,
) -> np.ndarray:
    """Apply `step` to a state, or merge a list of two. The `loops` module defines `starts`."""
    if isinstance(state, list):
        loops.merge_branches(step, state[0], state[1], x, y, starts)
        return state[1]
    if isinstance(step, ArrayStep):
        _apply_array_step(step, state, x, y, starts)
    elif not x:  # without norm coefficients, one long row avoids the overhead of short loops
        _apply_compiled_step(step, state.reshape(len(state), 1, -1), x, y, None)
    else:
        _apply_compiled_step(step, state, x, y, starts)
    return state


def _apply_compiled_step(
    step: Step,
    state: np.ndarray,
    x: NormCoefficients,
    y: NormCoefficients,
    starts: np.ndarray | None,
) -> None:
    if len(state) > 1:
        loops.map_distances_and_tangents(step, state[0], state[1], x, y, starts)
    else:
        loops.map_distances(step, state[0], x, y, starts)


def _apply_array_step(
    step: ArrayStep,
    state: np.ndarray,
    x: NormCoefficients,
    y: NormCoefficients,
    starts: np.ndarray | None,
) -> None:
    input_state = state
    if state[0].size >= MIN_ENTRIES_TO_COMPILE and step.compilable_step is not None:
        input_state = state.copy()
        apply_step(step.compilable_step, state, x, y, starts)
        # Fall back to NumPy on a non-finite result: fused arithmetic can give NaN where NumPy
        # does not, and the NumPy path raises an error that names the layer.
        if is_all_between(state, -np.inf, np.inf):
            return
    if starts is None:
        x = tuple(coefficient[:, None] for coefficient in x)
    else:
        x_indices, y_indices = starts.T[:, :, None] + np.arange(state.shape[-1])
        x = tuple(coefficient[x_indices] for coefficient in x)
        y = tuple(coefficient[y_indices] for coefficient in y)
    angles = AngleState(input_state[0], input_state[1] if len(state) > 1 else None)
    new_state = advance_angles(step, angles, x, y)
    for component, values in zip(state, new_state, strict=False):
        component[:] = values
