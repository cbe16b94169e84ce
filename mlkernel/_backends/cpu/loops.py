"""Compiled loops that apply steps to a tile of cosine distances and write the results.

Entry (i, j) reads the norm coefficients `x` at index i and `y` at index j. In a tile of images,
it reads them at ``starts[i, 0] + j`` and ``starts[i, 1] + j``; otherwise `starts` is None.
"""

import numpy as np

from ..._layers.primitives import (
    NormCoefficients,
    Step,
    apply_distance_map,
    apply_tangent_map,
    unwrap_distance,
)
from ..._utils.compile import compile_loop, compile_reduction
from .scalar_overloads import get_norm_coefficients, get_row_coefficients

TRANSPOSE_BLOCK_SIZE = 16  # a tile is transposed in square blocks of this size


@compile_loop
def map_distances(
    step: Step,
    cosine_distances: np.ndarray,
    x: NormCoefficients,
    y: NormCoefficients,
    starts: np.ndarray | None,
) -> None:
    """Apply `step` to a tile of cosine distances, in place."""
    for i in range(cosine_distances.shape[0]):
        row = cosine_distances[i]
        x_row, y_row = get_row_coefficients(x, y, starts, i)
        for j in range(row.size):
            row[j] = apply_distance_map(
                step, row[j], get_norm_coefficients(x_row, j), get_norm_coefficients(y_row, j)
            )


@compile_loop
def map_distances_and_tangents(
    step: Step,
    cosine_distances: np.ndarray,
    tangents: np.ndarray,
    x: NormCoefficients,
    y: NormCoefficients,
    starts: np.ndarray | None,
) -> None:
    """Apply `step` to a tile of cosine distances and to its tangent kernel, in place."""
    for i in range(cosine_distances.shape[0]):
        row = cosine_distances[i]
        tangent = tangents[i]
        x_row, y_row = get_row_coefficients(x, y, starts, i)
        for j in range(row.size):
            x_coefficients = get_norm_coefficients(x_row, j)
            y_coefficients = get_norm_coefficients(y_row, j)
            new_distance = apply_distance_map(step, row[j], x_coefficients, y_coefficients)
            tangent[j] = apply_tangent_map(
                step, row[j], new_distance, tangent[j], x_coefficients, y_coefficients
            )
            row[j] = new_distance


@compile_loop
def merge_branches(
    step: Step,
    other_state: np.ndarray,
    state: np.ndarray,
    x: NormCoefficients,
    y: NormCoefficients,
    starts: np.ndarray | None,
) -> None:
    """Merge `other_state`, that of the first branch, into `state`, in place."""
    for i in range(state.shape[1]):
        first_distances = other_state[0, i]
        second_distances = state[0, i]
        x_row, y_row = get_row_coefficients(x, y, starts, i)
        if len(state) > 1:
            first_tangents = other_state[1, i]
            second_tangents = state[1, i]
            for j in range(second_tangents.size):
                distances = first_distances[j], second_distances[j]
                tangents = first_tangents[j], second_tangents[j]
                x_entry = get_norm_coefficients(x_row, j)
                y_entry = get_norm_coefficients(y_row, j)
                # A merge step reads only the dtype of its new_cosine_distance argument.
                second_tangents[j] = apply_tangent_map(
                    step, distances, first_distances[j], tangents, x_entry, y_entry
                )
        for j in range(second_distances.size):
            distances = first_distances[j], second_distances[j]
            x_entry = get_norm_coefficients(x_row, j)
            y_entry = get_norm_coefficients(y_row, j)
            second_distances[j] = apply_distance_map(step, distances, x_entry, y_entry)


@compile_loop
def write_cosines(cosine_distances: np.ndarray, out: np.ndarray) -> None:
    """Write a tile's cosines, which are the tangent kernel of the input."""
    for i in range(cosine_distances.shape[0]):
        for j in range(cosine_distances.shape[1]):
            out[i, j] = 1.0 - unwrap_distance(cosine_distances[i, j])


@compile_loop
def write_kernel_values(
    tile: np.ndarray, ntk: bool, x: np.ndarray, y: np.ndarray, offset: float
) -> None:
    """Convert cosine distances, or tangents if `ntk`, to kernel values for norms `x` and `y`.

    The arithmetic is in float64, so that subtracting `offset` from a nearly constant kernel
    preserves the precision of its cosine distances.
    """
    for i in range(tile.shape[0]):
        row = tile[i]
        norm = x[i]
        for j in range(row.size):
            value = np.float64(row[j]) if ntk else 1.0 - unwrap_distance(row[j])
            row[j] = (norm * y[j]) * value - offset


@compile_loop
def write_symmetric_tile(tile: np.ndarray, out: np.ndarray, row: int, column: int) -> None:
    """Write a lower-triangle `tile` into `out` at (`row`, `column`), and also its transpose."""
    height, width = tile.shape
    for i in range(height):
        source = tile[i]
        target = out[row + i, column:]
        for j in range(width):
            target[j] = source[j]
    for column_start in range(0, width, TRANSPOSE_BLOCK_SIZE):
        for row_start in range(0, height, TRANSPOSE_BLOCK_SIZE):
            row_stop = min(row_start + TRANSPOSE_BLOCK_SIZE, height)
            for j in range(column_start, min(column_start + TRANSPOSE_BLOCK_SIZE, width)):
                first_row = max(row_start, j) if row == column else row_start
                # Unsigned indices avoid the check for negative ones.
                source_column = np.uint64(j)
                target_row = np.uint64(column + j)
                row_offset = np.uint64(row)
                # A loop with a constant trip count is unrolled.
                if row_stop - first_row == TRANSPOSE_BLOCK_SIZE:
                    for k in range(TRANSPOSE_BLOCK_SIZE):
                        source_row = np.uint64(first_row + k)
                        value = tile[source_row, source_column]
                        out[target_row, row_offset + source_row] = value
                else:
                    for k in range(first_row, row_stop):
                        out[column + j, row + k] = tile[k, j]


@compile_loop
def add_sparse_product(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, tile: np.ndarray, out: np.ndarray
) -> None:
    """Add ``coefficients.T @ tile`` to `out`, for coefficients in CSR form."""
    for i in range(tile.shape[0]):
        row = tile[i]
        for k in range(indptr[i], indptr[i + 1]):
            target = out[indices[k]]
            coefficient = data[k]
            for j in range(row.size):
                target[j] += coefficient * row[j]


@compile_loop
def gather_submatrix(
    matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    """Write ``matrix[np.ix_(rows, columns)]`` into `out`, in one pass."""
    for i in range(rows.size):
        source = matrix[rows[i]]
        target = out[i]
        for j in range(columns.size):
            target[j] = source[np.uint64(columns[j])]


@compile_loop
def round_tile(
    tile: np.ndarray, constant: float, factor: float, round_to_integer: bool, out: np.ndarray
) -> None:
    """Write ``(tile - constant) * factor`` into `out`, rounded if `round_to_integer`."""
    for i in range(tile.shape[0]):
        for j in range(tile.shape[1]):
            value = (tile[i, j] - constant) * factor
            out[i, j] = np.rint(value) if round_to_integer else value


@compile_reduction
def add_symmetric_products(
    tile: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    row_products: np.ndarray,
    column_products: np.ndarray,
) -> None:
    """Set `row_products` to ``right @ tile.T`` and add ``left @ tile`` to `column_products`.

    Both products are computed in one pass over `tile`.
    """
    for i in range(tile.shape[0]):
        row = tile[i]
        for k in range(len(left)):
            factor = left[k, i]
            vector = right[k]
            target = column_products[k]
            total = np.float32(0)
            for j in range(row.size):
                entry = np.float32(row[j])
                total += entry * vector[j]
                target[j] += entry * factor
            row_products[k, i] = total
