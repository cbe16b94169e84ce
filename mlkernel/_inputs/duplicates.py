"""Detection of duplicate rows, which must not be on both sides of a train/test split."""

import numpy as np

from .._utils.arrays import convert_to_float, get_row_width, split_rows
from .._utils.compile import compile_loop
from .table import Features
from .targets import Targets

# A row more frequent than both limits is a common observation, which new data will repeat too.
MAX_DUPLICATE_COUNT = 20
MAX_DUPLICATE_FRACTION = 1 / 50


def hash_rows(X: Features, dtype: str = "float64") -> np.ndarray:
    """Return a 64-bit hash of each row, which is the same whether X is dense or sparse.

    With dtype="float32" it ignores the last digits, in which two file readers may differ.
    """
    block_hashes = []
    for block in split_rows(X.shape[0], get_row_width(X)):
        with np.errstate(over="ignore"):
            rows = convert_to_float(X[block], dtype)
        if isinstance(rows, np.ndarray):
            block_hashes.append(_hash_dense_rows(rows))
        else:
            block_hashes.append(_hash_sparse_rows(rows.indptr, rows.indices, rows.data))
    return np.concatenate(block_hashes)


def find_duplicate_rows(X: Features, targets: Targets) -> np.ndarray:
    """Return, for each row of `targets`, the index in `targets` of its first occurrence.

    Duplicates are equal in X and y. Rows with equal X but different classes count as
    independent: holding out all those of one class would leave only the other classes to fit.
    """
    row_indices = np.arange(len(targets))
    hashes = hash_rows(X)[targets.rows]
    first_equal_X = _find_first_occurrences(hashes)
    if (first_equal_X == row_indices).all():
        return row_indices
    first_equal_row = _find_first_occurrences(
        hash_rows(np.column_stack([first_equal_X, targets.values]))
    )
    is_independent = np.bincount(first_equal_row)[first_equal_row] > max(
        MAX_DUPLICATE_COUNT, MAX_DUPLICATE_FRACTION * len(row_indices)
    )
    if targets.classes is not None:
        is_independent |= np.isin(
            first_equal_X, first_equal_X[first_equal_row != first_equal_X]
        )
    return np.where(is_independent, row_indices, first_equal_row)


def shuffle_rows(X: Features, targets: Targets, rng: np.random.Generator) -> np.ndarray:
    """Return a random permutation of the rows of `targets`, independent of their order in X."""
    values = targets.values.reshape(len(targets), -1)
    order = np.lexsort((targets.weights, *values.T, hash_rows(X, "float32")[targets.rows]))
    return order[rng.permutation(len(order))]


def _find_first_occurrences(keys: np.ndarray) -> np.ndarray:
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


@compile_loop
def _hash_entry(value: float, column: int) -> np.uint64:
    """Hash `value` and `column` with SplitMix64's finalizer. A zero value hashes to 0."""
    bits = np.float64(np.inf if np.isnan(value) else value).view(np.uint64)
    bits += np.uint64(column + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.uint64(0) if value == 0 else bits ^ (bits >> np.uint64(31))


@compile_loop
def _hash_dense_rows(X: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(X), np.uint64)
    for i in range(len(X)):
        total = np.uint64(0)
        for j in range(X.shape[1]):
            total += _hash_entry(X[i, j], j)
        hashes[i] = total
    return hashes


@compile_loop
def _hash_sparse_rows(indptr: np.ndarray, columns: np.ndarray, data: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(indptr) - 1, np.uint64)
    for i in range(len(hashes)):
        for k in range(indptr[i], indptr[i + 1]):
            hashes[i] += _hash_entry(data[k], columns[k])
    return hashes
