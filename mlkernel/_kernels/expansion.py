"""Kernel expansions: weighted sums of kernels on support rows, evaluated tile by tile."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from .._inputs.input_maps import InputMap
from .._inputs.table import Features
from .._runtime.runtime import MIN_PARALLEL_WORK, Runtime
from .._runtime.shards import LazyShards
from .._utils.arrays import ALL, Matrix, check_sizes, split_range
from . import tiles
from .stack import PreparedInputs, Stack

OutputReducer = Callable[[np.ndarray], np.ndarray]
MIN_ROWS_PER_THREAD = 64  # limits the splitting of blocks for load balancing
MIN_BLOCK_ROWS = 16
BLOCK_BYTES = 8e6  # limits the norm coefficients of a block of images
BLOCKS_PER_TASK = 8  # amortizes the overhead of a cluster task


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """The function ``k(x, vectors) @ coefficients + intercept``.

    Attributes
    ----------
    scaling : InputMap
        Maps a raw input row to x.
    stack : Stack
        The kernel k.
    vectors : {ndarray, CSR array} of shape (n_support, n_features)
        The scaled support rows.
    coefficients : {ndarray, CSR array} of shape (n_support, n_outputs)
        In float64.
    intercept : ndarray of shape (n_outputs,)
        In float64.
    """

    scaling: InputMap
    stack: Stack
    vectors: Matrix
    coefficients: Matrix
    intercept: np.ndarray

    def __post_init__(self) -> None:
        n_support, n_features = self.vectors.shape
        shape = n_support, len(self.intercept)
        check_sizes(
            self.coefficients.shape == shape and self.scaling.can_output_columns(n_features)
        )

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def prepared_support(self) -> PreparedInputs:
        """The support rows, prepared for `stack`."""
        return self.stack.prepare_inputs(self.scaling.attach_norms(self.vectors))

    def prepare_inputs(self, X: Features) -> PreparedInputs:
        """Return the raw rows `X`, scaled and prepared for `stack`."""
        return self.stack.prepare_inputs(self.scaling.compute_vectors(X, ALL, self.stack.dtype))

    def evaluate_rows(
        self, X: Features, reduce_outputs: OutputReducer, runtime: Runtime
    ) -> np.ndarray:
        """Return ``reduce_outputs(outputs)`` for the rows of `X`, computed block by block."""
        n_rows = X.shape[0]
        n_support = self.vectors.shape[0]
        if not n_support:
            return reduce_outputs(np.tile(self.intercept, (n_rows, 1)))
        if self.stack.network and "prepared_support" not in vars(self):
            size_bytes = n_support * self.stack.bytes_per_point
            runtime.reserve_memory(size_bytes, f"A model of {n_support:,} images")
        runtime = self.stack.reserve_memory(runtime)
        operation_count = (
            tiles.estimate_work_per_entry(self.prepared_support) * n_rows * n_support
        )
        shared_arguments = (
            self,
            self.prepared_support.copy_to_device(runtime.backend),
            reduce_outputs,
        )
        block_rows = self._choose_block_rows(X, runtime)
        if runtime.cluster:
            block_rows *= BLOCKS_PER_TASK
        elif operation_count >= MIN_PARALLEL_WORK:
            min_rows = 1 if self._is_expensive else MIN_ROWS_PER_THREAD
            block_rows = min(block_rows, max(min_rows, -(-n_rows // runtime.n_threads)))
        elif n_rows <= block_rows:
            return _evaluate_block(shared_arguments, X, runtime)
        blocks = split_range(n_rows, block_rows)
        sample_output = reduce_outputs(self.intercept[None])
        out = np.empty((n_rows, *sample_output.shape[1:]), sample_output.dtype)

        def write_block(index: int, values: np.ndarray) -> None:
            out[blocks[index]] = values

        runtime.run_jobs(
            _evaluate_block,
            shared_arguments,
            slice_blocks_lazily(X, blocks),
            write_block,
            operation_count,
            "Predicting",
        )
        return out

    @property
    def _is_expensive(self) -> bool:
        return self.prepared_support.base_kernel.is_expensive

    def _choose_block_rows(self, X: Features, runtime: Runtime) -> int:
        tile_size = runtime.backend.tile_size
        max_width = max(self.scaling.get_output_width(X), len(self.intercept))
        # With few support rows, a block has more rows, to amortize its fixed cost.
        rows_per_tile = max(tile_size, tile_size * tile_size // max(self.vectors.shape[0], 64))
        block_rows = min(rows_per_tile, 2 * tile_size * tile_size // max_width)
        if self._is_expensive:  # small blocks, since the progress bar advances once per block
            max_images = int(BLOCK_BYTES / self.stack.bytes_per_point)
            images_per_tile = tiles.choose_tile_size(self.prepared_support, runtime.backend)
            return max(1, min(block_rows, max_images, images_per_tile))
        if block_rows < MIN_BLOCK_ROWS:  # too few rows to amortize a pass over the coefficients
            affordable_rows = runtime.make_thread_runtime().available_bytes / (48 * max_width)
            block_rows = max(block_rows, int(min(MIN_BLOCK_ROWS, affordable_rows)))
        return max(1, block_rows)


def slice_blocks_lazily(X: Features, blocks: list[slice]) -> LazyShards[Matrix]:
    """Return the row `blocks` of `X`, sliced on access because a sparse slice is a copy."""
    return LazyShards(lambda index: X[blocks[index]], len(blocks))


def _evaluate_block(
    shared_arguments: tuple[KernelExpansion, PreparedInputs, OutputReducer],
    X: Features,
    runtime: Runtime,
) -> np.ndarray:
    expansion, support, reduce_outputs = shared_arguments
    inputs = expansion.prepare_inputs(X).copy_to_device(runtime.backend)
    outputs = runtime.backend.copy_to_host(
        tiles.multiply_kernel(inputs, support, expansion.coefficients)
    )
    return reduce_outputs(np.add(outputs, expansion.intercept, order="C"))
