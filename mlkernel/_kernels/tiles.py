"""Matrices of kernel values, and their products with coefficients, tile by tile."""

from collections.abc import Callable, Iterator
from itertools import islice, product

import numpy as np

from .._backends.base import Backend
from .._backends.cpu import loops
from .._runtime.runtime import Runtime
from .._utils.arrays import DeviceArray, Matrix, split_range
from .._utils.threads import raise_if_cancelled
from .base_kernels import WORK_PER_LAYER
from .stack import PreparedInputs

TileSlices = tuple[slice, slice]  # a tile's rows and columns
IMAGE_TILE_WORK = 2.5e9  # multiply-adds per tile of images: about 50 ms
TILES_PER_TASK = 3  # along each axis; amortizes the overhead of a cluster task
MAX_TILES_PER_SIDE = 256  # for a matrix of images; bounds the length of the list of tiles


def compute_tile(x: PreparedInputs, y: PreparedInputs) -> DeviceArray:
    """Return the tile of kernel values between `x` and `y`, on their back end."""
    if len(y) < min(len(x), x.backend.min_tile_width):
        return x.backend.clone_array(compute_tile(y, x).T)
    return finish_tile(compute_input_state(x, y), x, y)


def compute_input_state(x: PreparedInputs, y: PreparedInputs) -> DeviceArray:
    """Return the state of a tile after the base kernel."""
    return x.base_kernel.compute_state(x.rows, y.rows, x.backend)


def finish_tile(
    state: DeviceArray, x: PreparedInputs, y: PreparedInputs, depth: int = 0
) -> DeviceArray:
    """Return the kernel values, given the `state` after `depth` layers, which it overwrites."""
    start = x.stack.layer_starts[depth]
    return x.backend.compute_kernel_values(
        x.steps[start:], state, x.get_norm_data(start), y.get_norm_data(start), x.stack.offset
    )


def estimate_work_per_entry(inputs: PreparedInputs) -> int:
    """Return the estimated number of multiply-adds per kernel value."""
    layer_work = WORK_PER_LAYER * (len(inputs.steps) + 2)
    return inputs.base_kernel.estimate_work(inputs.rows) + layer_work


def choose_tile_size(inputs: PreparedInputs, backend: Backend) -> int:
    """Return the rows per square tile. Image tiles are smaller, for load balancing."""
    if not inputs.base_kernel.is_expensive:
        return backend.tile_size
    tile_size = max(
        int((IMAGE_TILE_WORK / estimate_work_per_entry(inputs)) ** 0.5),
        len(inputs) // MAX_TILES_PER_SIDE,
        2,
    )
    return min(tile_size, backend.tile_size)


def partition_rectangle(n_rows: int, n_columns: int, tile_size: int) -> Iterator[TileSlices]:
    """Partition a matrix into tiles of about ``tile_size**2`` entries."""
    if n_rows * n_columns <= tile_size * tile_size:
        return iter([(slice(0, n_rows), slice(0, n_columns))] if n_rows else [])
    rows = split_range(n_rows, max(tile_size, tile_size * tile_size // n_columns))
    return product(
        rows, split_range(n_columns, max(tile_size, tile_size * tile_size // rows[0].stop))
    )


def partition_triangle(n_rows: int, tile_size: int) -> Iterator[TileSlices]:
    """Yield square tiles that cover the lower triangle, with the diagonal tiles last."""
    blocks = split_range(n_rows, tile_size if n_rows > 2 * tile_size else tile_size // 2)
    yield from ((row, column) for i, row in enumerate(blocks) for column in blocks[:i])
    yield from zip(blocks, blocks, strict=True)


def fill_symmetric_matrix(
    compute_values: Callable[[slice, slice], np.ndarray],
    out: np.ndarray,
    runtime: Runtime,
    work_per_entry: float,
) -> np.ndarray:
    """Fill `out` by calling `compute_values` for each tile of its lower triangle."""

    def write_tile(tile_slices: TileSlices) -> None:
        rows, columns = tile_slices
        loops.write_symmetric_tile(
            compute_values(rows, columns), out, rows.start, columns.start
        )

    runtime.map(
        write_tile,
        list(partition_triangle(len(out), runtime.backend.tile_size)),
        work_per_entry * out.size / 2,
    )
    return out


def compute_matrix(
    x: PreparedInputs,
    y: PreparedInputs,
    runtime: Runtime,
    out: "DeviceArray | None" = None,
    progress_label: str = "",
) -> DeviceArray:
    """Return the kernel matrix of `x` and `y`, in `out` if given, else on their device.

    Only images are slow enough to use a cluster, and a progress bar named `progress_label`.
    """
    backend = runtime.backend
    entry_work = estimate_work_per_entry(x)
    result = backend.allocate_array((len(x), len(y)), x.stack.dtype) if out is None else out
    is_on_host = isinstance(result, np.ndarray)
    if x.base_kernel.is_expensive:
        return _scatter_tiles(x, y, result, runtime, progress_label)

    def compute_values(rows: slice, columns: slice) -> DeviceArray:
        block = compute_tile(x[rows], y[columns])
        return backend.copy_to_host(block) if is_on_host else block

    def write_tile(tile_slices: TileSlices) -> None:
        result[tile_slices] = compute_values(*tile_slices)

    if x is y and is_on_host:
        return fill_symmetric_matrix(compute_values, result, runtime, entry_work)
    runtime.map(
        write_tile,
        list(partition_rectangle(len(x), len(y), backend.tile_size)),
        entry_work * len(x) * len(y),
    )
    return result


def _scatter_tiles(
    x: PreparedInputs, y: PreparedInputs, out: np.ndarray, runtime: Runtime, progress_label: str
) -> np.ndarray:
    tile_size = max(choose_tile_size(x, runtime.backend), choose_tile_size(y, runtime.backend))
    tile_size = min(
        tile_size * (TILES_PER_TASK if runtime.cluster else 1), runtime.backend.tile_size
    )
    all_tile_slices = list(
        partition_triangle(len(x), tile_size)
        if x is y
        else partition_rectangle(len(x), len(y), tile_size)
    )

    def write_tile(index: int, values: np.ndarray) -> None:
        rows, columns = all_tile_slices[index]
        if x is y:
            loops.write_symmetric_tile(values, out, rows.start, columns.start)
        else:
            out[rows, columns] = values

    inputs = x, y
    runtime.run_jobs(
        _compute_sliced_tile,
        inputs,
        all_tile_slices,
        write_tile,
        estimate_work_per_entry(x) * out.size,
        progress_label,
    )
    if runtime.cluster:
        runtime.cluster.release_data(inputs)
    return out


def _compute_sliced_tile(
    inputs: tuple[PreparedInputs, PreparedInputs], tile_slices: TileSlices, runtime: Runtime
) -> np.ndarray:
    return compute_tile(inputs[0][tile_slices[0]], inputs[1][tile_slices[1]])


def multiply_kernel(
    x: PreparedInputs,
    y: PreparedInputs,
    coefficients: Matrix,
    tile_selection: slice = slice(None),
) -> DeviceArray:
    """Return ``k(x, y) @ coefficients`` in float64 on their back end, tile by tile.

    `tile_selection` selects a subset of the tiles, so that threads or workers can split them.
    """
    backend = x.backend
    tile_size = choose_tile_size(y, backend)
    is_symmetric = x is y
    total = backend.allocate_zeros((coefficients.shape[1], len(x)))
    all_tile_slices = (
        partition_triangle(len(x), tile_size)
        if is_symmetric
        else partition_rectangle(len(y), len(x), tile_size)
    )
    for y_slice, x_slice in islice(
        all_tile_slices, tile_selection.start, None, tile_selection.step
    ):
        raise_if_cancelled()
        block = compute_tile(y[y_slice], x[x_slice])
        backend.add_product(total[:, x_slice], coefficients, y_slice, block)
        if is_symmetric and y_slice != x_slice:
            backend.add_product(total[:, y_slice], coefficients, x_slice, block.T)
    return total.T
