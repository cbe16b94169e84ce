"""Tiles of several stacks, computed from one set of inner products.

Adjacent stacks that begin with the same layers also share the state after that prefix.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .._runtime.runtime import Runtime
from .._utils.arrays import DeviceArray, get_row_width, split_range
from .._utils.vectors import Vectors
from . import tiles
from .base_kernels import WORK_PER_LAYER
from .stack import PreparedInputs, Stack


class SharedPrefix(NamedTuple):
    """The lengths of the layer prefixes that a stack reuses, and shares with the next stack."""

    reused_depth: int
    saved_depth: int

    def compute_tile(
        self,
        input_state: DeviceArray,
        saved_state: DeviceArray,
        x: PreparedInputs,
        y: PreparedInputs,
    ) -> DeviceArray:
        """Return the kernel values, given the states at the input and at `reused_depth`.

        `saved_state` is updated in place for the next stack.
        """
        if not self.reused_depth:
            saved_state[:] = input_state
        starts = x.stack.layer_starts
        shared = slice(starts[self.reused_depth], starts[self.saved_depth])
        x.backend.apply_steps(
            x.steps[shared],
            saved_state,
            x.norm_coefficients[shared],
            y.norm_coefficients[shared],
        )
        return tiles.finish_tile(x.backend.clone_array(saved_state), x, y, max(self))


def _find_shared_prefixes(stacks: Sequence[Stack]) -> Iterator[SharedPrefix]:
    reused_depth = 0
    for stack, next_stack in zip(stacks, [*stacks[1:], stacks[-1]], strict=True):
        pairs = list(zip(stack.layers, next_stack.layers, strict=False))
        saved_depth = next((depth for depth, (a, b) in enumerate(pairs) if a != b), len(pairs))
        yield SharedPrefix(reused_depth, saved_depth)
        reused_depth = saved_depth if saved_depth >= reused_depth else 0


def fill_shared_matrices(
    stacks: Sequence[Stack], vectors: Vectors, out: np.ndarray, runtime: Runtime
) -> Iterator[Stack]:
    """Write each stack's Gram matrix of `vectors` into `out`, and then yield the stack."""
    backend = runtime.backend
    tile_slices = list(tiles.partition_triangle(len(vectors), backend.tile_size))
    inputs = stacks[0].prepare_inputs(vectors).copy_to_device(backend)
    input_states = runtime.map(
        lambda pair: tiles.compute_input_state(inputs[pair[0]], inputs[pair[1]]),
        tile_slices,
        get_row_width(vectors.values) * out.size,
    )
    states = {
        (rows.start, columns.start): (input_state, backend.xp.empty_like(input_state))
        for (rows, columns), input_state in zip(tile_slices, input_states, strict=True)
    }

    def compute_tile(
        inputs: PreparedInputs, prefix: SharedPrefix, rows: slice, columns: slice
    ) -> np.ndarray:
        input_state, saved_state = states[rows.start, columns.start]
        tile = prefix.compute_tile(input_state, saved_state, inputs[rows], inputs[columns])
        return backend.copy_to_host(tile)

    for stack, prefix in zip(stacks, _find_shared_prefixes(stacks), strict=True):
        if stack is not inputs.stack:
            inputs = stack.prepare_inputs(vectors).copy_to_device(backend)
        compute_values = partial(compute_tile, inputs, prefix)
        tiles.fill_symmetric_matrix(compute_values, out, runtime, 4 * WORK_PER_LAYER)
        yield stack


def multiply_shared_kernels(
    stacks: Sequence[Stack],
    x: Vectors,
    y: Vectors,
    coefficients: Sequence[np.ndarray],
    runtime: Runtime,
) -> list[np.ndarray]:
    """Return ``k(x, y) @ coefficients[i]`` for the kernel k of each ``stacks[i]``."""
    backend = runtime.backend

    def prepare_inputs(vectors: Vectors) -> list[PreparedInputs]:
        return [stack.prepare_inputs(vectors).copy_to_device(backend) for stack in stacks]

    prefixes = list(_find_shared_prefixes(stacks))
    blocks = [
        (rows, prepare_inputs(y[rows])) for rows in split_range(len(y), backend.tile_size)
    ]
    totals = [backend.allocate_zeros((matrix.shape[1], len(x))) for matrix in coefficients]

    def multiply_block(x_slice: slice) -> None:
        x_inputs = prepare_inputs(x[x_slice])
        for y_slice, y_inputs in blocks:
            input_state = tiles.compute_input_state(y_inputs[0], x_inputs[0])
            saved_state = backend.xp.empty_like(input_state)
            for k, prefix in enumerate(prefixes):
                tile = prefix.compute_tile(input_state, saved_state, y_inputs[k], x_inputs[k])
                backend.add_product(totals[k][:, x_slice], coefficients[k], y_slice, tile)

    runtime.map(multiply_block, split_range(len(x), backend.tile_size))
    return [backend.copy_to_host(total).T for total in totals]
