"""The kernel's exact gradient in its layers' log parameters, by forward differentiation."""

from typing import Any

import numpy as np

from .._backends.cpu import loops
from .._backends.cpu.backend import CPU
from .._layers import LayersLike, parse_layers
from .._layers.builtin import build_program
from .._layers.dual import DualNumber
from .._layers.learnable import read_parameters, replace_parameters
from .._layers.program import AngleState, ArrayStep, Program, build_steps, propagate_norms
from .._runtime.runtime import Runtime
from .._utils import memory
from .._utils.vectors import Vectors
from . import tiles
from .base_kernels import WORK_PER_LAYER
from .dual_tiles import ArrayDerivatives, CompiledDerivatives, PropagatedNorms

WORK_PER_STEP = 4 * WORK_PER_LAYER  # on dual numbers


def compute_kernel_gradient(
    layers: LayersLike, depth: int | None, ntk: bool, x: Vectors, y: Vectors, runtime: Runtime
) -> np.ndarray:
    """Return the derivatives in the log parameters, of shape (len(x), len(y), n_parameters)."""
    values = np.array(list(read_parameters(layers).values()), np.float64)
    shape = len(values), len(x), len(y)
    memory.check_usable_memory(8.0 * np.prod(shape), "The kernel's gradient", "Use fewer rows.")
    duals = [
        DualNumber(np.array(value), derivatives)
        for value, derivatives in zip(values, np.diag(values), strict=True)
    ]
    program = build_program(parse_layers(replace_parameters(layers, duals), depth))
    out = np.zeros(shape)

    def write_tile(tile_slices: tiles.TileSlices) -> None:
        rows, columns = tile_slices
        cosine_distances = CPU.compute_inner_product_state(x[rows], y[columns], False)[0]
        angles = AngleState.from_input(cosine_distances, ntk)
        derivative_tiles = derivatives.compute_tiles(angles, tile_slices)
        for matrix, tile in zip(out, derivative_tiles, strict=False):
            if x is y:
                loops.write_symmetric_tile(tile, matrix, rows.start, columns.start)
            else:
                matrix[tile_slices] = tile

    try:
        derivatives = _prepare_derivatives(program, ntk, x, y, len(values))
        tile_size = derivatives.tile_size
        all_tile_slices = (
            tiles.partition_triangle(len(x), tile_size)
            if x is y
            else tiles.partition_rectangle(len(x), len(y), tile_size)
        )
        work = WORK_PER_STEP * (len(program) + 2) * out.size
        runtime.map(write_tile, list(all_tile_slices), work)
    except (TypeError, AttributeError) as error:
        raise TypeError(
            "A user-defined layer uses an operation that cannot be differentiated. Use only "
            'arithmetic and common NumPy functions, or set bounds="fixed".'
        ) from error
    return np.moveaxis(out, 0, -1)


def _prepare_derivatives(
    program: Program, ntk: bool, x: Vectors, y: Vectors, n_parameters: int
) -> ArrayDerivatives | CompiledDerivatives:
    steps = build_steps(program, _skip_cast, ntk)
    x_norms = _propagate_dual_norms(program, x)
    y_norms = x_norms if y is x else _propagate_dual_norms(program, y)
    if any(isinstance(step, ArrayStep) for step in steps):
        return ArrayDerivatives(steps, x_norms, y_norms)
    return CompiledDerivatives(steps, x_norms, y_norms, n_parameters)


def _propagate_dual_norms(program: Program, vectors: Vectors) -> PropagatedNorms:
    log_norms, norm_coefficients = propagate_norms(program, vectors.log_norm)
    return PropagatedNorms(norm_coefficients, np.exp(log_norms[-1]))


def _skip_cast(number: Any) -> Any:
    return number
