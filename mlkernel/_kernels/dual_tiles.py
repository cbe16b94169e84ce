"""Tiles of the kernel's derivatives, computed by passing dual numbers through the layers."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._layers.dual import DualNumber, get_primal_value
from .._layers.primitives import (
    NormCoefficients,
    Operand,
    Step,
    apply_distance_map,
    apply_tangent_map,
    unwrap_distance,
)
from .._layers.program import AngleState, Steps, apply_steps, traverse_program
from .._utils.compile import compile_loop
from .scalar_duals import ScalarDual, get_dual_entry
from .tiles import TileSlices

DualState = tuple[ScalarDual, ScalarDual | None]  # cosine distances, tangent kernel


class PropagatedNorms(NamedTuple):
    """The norm coefficients of the inputs for each step, and their norms after the last step.

    Arrays that depend on a parameter are dual numbers.
    """

    norm_coefficients: list[NormCoefficients]
    norm: Operand


class DualInputs(NamedTuple):
    """`PropagatedNorms` for one parameter. All arrays are dual, so each step compiles once."""

    norm_coefficients: list[tuple[ScalarDual, ...]]
    norm: ScalarDual


class ArrayDerivatives:
    """Computes the derivatives in all parameters at once, in NumPy, for uncompilable steps."""

    tile_size = 96  # so that NumPy's temporaries fit in the CPU cache

    def __init__(self, steps: Steps, x: PropagatedNorms, y: PropagatedNorms) -> None:
        self.steps = steps
        self.x = x
        self.y = y

    def compute_tiles(
        self, angles: AngleState, tile_slices: TileSlices
    ) -> Iterable[np.ndarray]:
        """Return one tile per parameter, or an empty list if the kernel depends on none."""
        rows, columns = tile_slices
        x_coefficients = [
            tuple(coefficient[rows, None] for coefficient in step_coefficients)
            for step_coefficients in self.x.norm_coefficients
        ]
        y_coefficients = [
            tuple(coefficient[columns] for coefficient in step_coefficients)
            for step_coefficients in self.y.norm_coefficients
        ]
        with np.errstate(all="ignore"):
            angles = apply_steps(self.steps, angles, x_coefficients, y_coefficients)
            cosines = angles.compute_normalized_kernel()
            tile = self.x.norm[rows, None] * self.y.norm[columns] * cosines
        return np.array(tile.derivatives, order="C") if isinstance(tile, DualNumber) else []


class CompiledDerivatives:
    """Computes the derivatives in one parameter at a time, in compiled loops."""

    tile_size = 192

    def __init__(
        self, steps: Steps, x: PropagatedNorms, y: PropagatedNorms, n_parameters: int
    ) -> None:
        self.parameters: list[tuple[Steps, DualInputs, DualInputs]] = []
        for index in range(n_parameters):
            x_inputs = _select_input_derivatives(x, index)
            y_inputs = x_inputs if y is x else _select_input_derivatives(y, index)
            dual_steps = [_select_step_derivative(step, index) for step in steps]
            self.parameters.append((dual_steps, x_inputs, y_inputs))

    def compute_tiles(
        self, angles: AngleState, tile_slices: TileSlices
    ) -> Iterator[np.ndarray]:
        """Yield a tile for each parameter."""
        tile_origin = tile_slices[0].start, tile_slices[1].start
        return (
            _compute_derivative_tile(steps, angles, x, y, tile_origin)
            for steps, x, y in self.parameters
        )


def _select_step_derivative(step: Any, parameter_index: int) -> Any:
    """Return `step` with each dual constant reduced to its derivative at `parameter_index`."""
    if not isinstance(step, tuple):
        return step
    constants = (
        ScalarDual(float(constant.value), constant.derivatives[parameter_index])
        if isinstance(constant, DualNumber)
        else constant
        for constant in step
    )
    return type(step)(*constants)


def _select_input_derivatives(propagated: PropagatedNorms, parameter_index: int) -> DualInputs:
    """Return the arrays of `propagated` as duals in the parameter at `parameter_index`."""

    def select_derivative(array: Operand) -> ScalarDual:
        derivative = (
            array.derivatives[parameter_index]
            if isinstance(array, DualNumber)
            else np.zeros(len(array))
        )
        return ScalarDual(np.array(get_primal_value(array), float), np.array(derivative))

    coefficients = [
        tuple(map(select_derivative, arrays)) for arrays in propagated.norm_coefficients
    ]
    return DualInputs(coefficients, select_derivative(propagated.norm))


def _compute_derivative_tile(
    steps: Steps, angles: AngleState, x: DualInputs, y: DualInputs, tile_origin: tuple[int, int]
) -> np.ndarray:
    """Return a tile of derivatives in one parameter; `tile_origin` is its (row, column)."""
    shape = angles.cosine_distance.shape
    ntk = angles.tangent is not None

    def apply_indexed_step(index: int, state: DualState | list[DualState]) -> DualState:
        distances, tangents = zip(*state, strict=True) if isinstance(state, list) else state
        out = np.empty((4 if ntk else 2, *shape))
        norm_coefficients = x.norm_coefficients[index], y.norm_coefficients[index]
        _apply_dual_step(
            steps[index],  # type: ignore[arg-type]
            distances,
            tangents if ntk else None,
            *norm_coefficients,
            tile_origin,
            out,
        )
        flat = out.reshape(len(out), -1)
        return ScalarDual(*flat[:2]), ScalarDual(*flat[2:]) if ntk else None

    zeros = np.zeros(angles.cosine_distance.size)
    derivatives = np.empty(shape)
    tangents = None if angles.tangent is None else ScalarDual(angles.tangent.ravel(), zeros)
    input_state = ScalarDual(angles.cosine_distance.ravel(), zeros), tangents
    distances, tangents = traverse_program(steps, input_state, apply_indexed_step)
    tile = distances if tangents is None else tangents
    _write_kernel_derivatives(tile, ntk, x.norm, y.norm, tile_origin, derivatives)
    return derivatives


@compile_loop
def _apply_dual_step(
    step: Step,
    cosine_distances: ScalarDual | tuple[ScalarDual, ScalarDual],
    tangents: ScalarDual | tuple[ScalarDual, ScalarDual] | None,
    x: tuple[ScalarDual, ...],
    y: tuple[ScalarDual, ...],
    tile_origin: tuple[int, int],
    out: np.ndarray,
) -> None:
    """Apply `step`. `out` receives the distances, their derivatives, then both for tangents."""
    _, height, width = out.shape
    for i in range(height):
        x_entry = get_dual_entry(x, tile_origin[0] + i)
        for j in range(width):
            index = i * width + j
            y_entry = get_dual_entry(y, tile_origin[1] + j)
            distance = get_dual_entry(cosine_distances, index)
            new_distance = apply_distance_map(step, distance, x_entry, y_entry)
            out[0, i, j], out[1, i, j] = new_distance
            if tangents is not None:
                tangent = get_dual_entry(tangents, index)
                out[2, i, j], out[3, i, j] = apply_tangent_map(
                    step, distance, new_distance, tangent, x_entry, y_entry
                )


@compile_loop
def _write_kernel_derivatives(
    tile: ScalarDual,
    ntk: bool,
    x: ScalarDual,
    y: ScalarDual,
    tile_origin: tuple[int, int],
    out: np.ndarray,
) -> None:
    """Write the kernel's derivatives, from distances or tangents and the norms `x` and `y`."""
    height, width = out.shape
    for i in range(height):
        norm = get_dual_entry(x, tile_origin[0] + i)
        for j in range(width):
            entry = get_dual_entry(tile, i * width + j)
            cosine = entry if ntk else 1.0 - unwrap_distance(entry)
            out[i, j] = (norm * get_dual_entry(y, tile_origin[1] + j) * cosine).derivative
