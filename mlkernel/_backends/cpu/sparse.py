"""Inner products of sparse rows, written directly into a dense tile."""

import numpy as np
from scipy.sparse import csr_array

from ..._utils.compile import compile_loop

# A column is stored densely if about one row in this many, or more, has an entry in it. A
# vectorized pass over all rows is then faster than a scalar pass over its entries.
DENSE_COLUMN_RATIO = 24

CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # indptr, indices, data


def unpack_csr(values: csr_array) -> CsrArrays:
    """Return the three arrays of a CSR array, which compiled loops accept."""
    return values.indptr, values.indices, values.data


def compute_sparse_products(x: csr_array, y: csr_array, tile: np.ndarray) -> np.ndarray:
    """Fill a dense tile with ``x @ y.T``, for CSR arrays."""
    if 4 * x.nnz < y.nnz:  # transposing costs more than reading, so transpose the smaller
        tile[:] = compute_sparse_products(y, x, np.empty(tile.shape[::-1], tile.dtype)).T
    else:
        column_ids = np.zeros(max(x.shape[1], y.shape[1]), np.uint32)
        transposed_y = _transpose_columns(unpack_csr(y), column_ids)
        _write_products(unpack_csr(x), column_ids, *transposed_y, tile)
    return tile


@compile_loop
def _transpose_columns(
    rows: CsrArrays, column_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Transpose the nonempty columns, writing their ids, from 1, into `column_ids`.

    A sparse column becomes a range of `row_indices` and `values`. A dense one becomes the row
    of `dense_columns` that `dense_indices` gives; that index is 0 for a sparse column.
    """
    indptr, columns, data = rows
    n_rows = indptr.size - 1
    next_id = 1
    counts = np.zeros(data.size + 2, np.uint32)
    for k in range(indptr[n_rows]):
        column = np.uint64(columns[k])
        is_new = column_ids[column] == 0
        column_ids[column] += next_id * is_new
        next_id += is_new
        counts[column_ids[column]] += 1
    starts = np.zeros(next_id + 1, np.uint64)
    dense_indices = np.zeros(next_id, np.uint32)
    dense_count = 0
    for column_id in range(1, next_id):
        is_dense = counts[column_id] * DENSE_COLUMN_RATIO > n_rows + DENSE_COLUMN_RATIO
        dense_count += is_dense
        dense_indices[column_id] = dense_count * is_dense
        entry_count = np.uint64(0 if is_dense else counts[column_id])
        starts[column_id + 1] = starts[column_id] + entry_count
    dense_columns = np.zeros((dense_count + 1, n_rows), data.dtype)
    row_indices = np.empty(data.size, np.uint32)
    values = np.empty(data.size, data.dtype)
    for j in range(n_rows):
        for k in range(indptr[j], indptr[j + 1]):
            column_id = column_ids[np.uint64(columns[k])]
            if dense_indices[column_id]:
                dense_columns[dense_indices[column_id], j] = data[k]
            else:
                counts[column_id] -= 1
                position = starts[column_id] + np.uint64(counts[column_id])
                row_indices[position] = j
                values[position] = data[k]
    return dense_indices, dense_columns, starts, row_indices, values


@compile_loop
def _write_products(
    rows: CsrArrays,
    column_ids: np.ndarray,
    dense_indices: np.ndarray,
    dense_columns: np.ndarray,
    starts: np.ndarray,
    row_indices: np.ndarray,
    values: np.ndarray,
    tile: np.ndarray,
) -> None:
    indptr, columns, data = rows
    for i in range(tile.shape[0]):
        tile[i] = 0
        for k in range(indptr[i], indptr[i + 1]):
            column_id = column_ids[np.uint64(columns[k])]
            value = data[k]
            dense_index = dense_indices[column_id]
            if dense_index:
                for j in range(tile.shape[1]):
                    tile[i, j] += value * dense_columns[dense_index, j]
            else:
                for position in range(starts[column_id], starts[column_id + 1]):
                    tile[i, row_indices[position]] += value * values[position]
