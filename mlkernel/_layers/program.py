"""Programs: a tree of layers as a flat list of operations, and functions that traverse it.

Two branches are encoded as ``FORK, first..., SWAP, second..., JOIN, merge``. FORK pushes the
state, SWAP exchanges the current and pushed states, and JOIN passes both to `merge`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .base import FloatType
from .primitives import NormCoefficients, Operand, Step, unwrap_distance

StateT = TypeVar("StateT")


class BranchInstruction(Enum):
    """A program item that saves, exchanges or pairs the states of two branches."""

    FORK, SWAP, JOIN = range(3)


class Operation(ABC):
    """A layer's computation: once on each point's norm, and then on each pair's angle."""

    _has_float64_coefficients = False  # True: float64 regardless of the tile dtype
    _max_coefficient_count = 3

    @abstractmethod
    def _propagate_norms(self, log_norm: Any) -> tuple[np.ndarray, NormCoefficients]:
        """Return the log norms after the operation, and the norm coefficients for its step."""

    @abstractmethod
    def _build_step(self, float_type: FloatType, ntk: bool) -> Step | None:
        """Return the step, its constants cast by `float_type`; None if angles are unchanged."""


class ArrayStep(ABC):
    """A step that runs on entire NumPy arrays in float64, and therefore only on the CPU."""

    @abstractmethod
    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""

    @abstractmethod
    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel after the layer."""

    @property
    def compilable_step(self) -> Step | None:
        """An equivalent step that numba can compile, or None."""
        return None


Program = Sequence[Operation | BranchInstruction]
Steps = Sequence[Step | BranchInstruction | None]


class AngleState(NamedTuple):
    """The cosine distances of pairs, and their tangent kernel divided by both norms or None."""

    cosine_distance: Operand
    tangent: "Operand | None"

    @staticmethod
    def from_input(cosine_distance: Operand, ntk: bool) -> "AngleState":
        """Return the state before any layer, where the tangent kernel equals the kernel."""
        tangent = 1 - unwrap_distance(cosine_distance) if ntk else None
        return AngleState(cosine_distance, tangent)

    def compute_normalized_kernel(self) -> Operand:
        """Return the tangent kernel if present, else the kernel, divided by both norms."""
        if self.tangent is None:
            return 1 - unwrap_distance(self.cosine_distance)
        return self.tangent


def traverse_program(
    items: Sequence[object],
    state: StateT,
    apply_item: Callable[[int, Any], StateT],
    copy_state: Callable[[StateT], StateT] = lambda state: state,
) -> StateT:
    """Pass `state` through operations or steps, calling ``apply_item(index, state)`` for each.

    After a JOIN, the state is a list of two: the first branch's, which began as a copy made by
    `copy_state`, and the second branch's, which began as the original object.
    """
    saved_states: list[StateT] = []
    current_state: Any = state
    for index, item in enumerate(items):
        if item is BranchInstruction.FORK:
            saved_states.append(current_state)
            current_state = copy_state(current_state)
        elif item is BranchInstruction.SWAP:
            current_state, saved_states[-1] = saved_states[-1], current_state
        elif item is BranchInstruction.JOIN:
            current_state = [saved_states.pop(), current_state]
        elif item is not None:
            current_state = apply_item(index, current_state)
    return current_state  # type: ignore[no-any-return]


def build_steps(program: Program, float_type: FloatType, ntk: bool) -> Steps:
    """Return the step of each operation of `program`; branch instructions are unchanged."""
    return [
        item if isinstance(item, BranchInstruction) else item._build_step(float_type, ntk)
        for item in program
    ]


def propagate_norms(
    program: Program, log_norm: np.ndarray
) -> tuple[list[np.ndarray], list[NormCoefficients]]:
    """Return the log norms at the input and after each item, and each item's coefficients."""
    log_norms: list[np.ndarray] = [log_norm] * (len(program) + 1)
    norm_coefficients: list[NormCoefficients] = [()] * len(program)

    def apply_operation(index: int, state: Any) -> np.ndarray:
        operation = program[index]
        assert isinstance(operation, Operation)
        log_norms[index + 1], norm_coefficients[index] = operation._propagate_norms(state)
        return log_norms[index + 1]

    with np.errstate(all="ignore"):  # callers report non-finite results and name the layer
        traverse_program(program, log_norm, apply_operation)
    return log_norms, norm_coefficients


def advance_angles(
    step: Step, state: AngleState | list[AngleState], x: NormCoefficients, y: NormCoefficients
) -> AngleState:
    """Apply `step` to a state of arrays, or merge a list of two states."""
    cosine_distance, tangent = zip(*state, strict=True) if isinstance(state, list) else state
    new_cosine_distance = step.map_cosine_distance(cosine_distance, x, y)
    if (state[0] if isinstance(state, list) else state).tangent is None:
        return AngleState(new_cosine_distance, None)
    new_tangent = step.map_tangent(cosine_distance, new_cosine_distance, tangent, x, y)
    return AngleState(new_cosine_distance, new_tangent)


def apply_steps(
    steps: Steps,
    angles: AngleState,
    x: Sequence[NormCoefficients],
    y: Sequence[NormCoefficients],
) -> AngleState:
    """Apply all `steps` to arrays; the norm coefficients `x` and `y` broadcast against them."""

    def apply_indexed_step(index: int, state: AngleState | list[AngleState]) -> AngleState:
        return advance_angles(steps[index], state, x[index], y[index])  # type: ignore[arg-type]

    return traverse_program(steps, angles, apply_indexed_step)
