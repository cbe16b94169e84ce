"""Squared distances, nearest neighbors, and the same-class target neighbors of LMNN."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .._runtime.runtime import Runtime
from .._utils.arrays import split_range
from .._utils.compile import compile_loop
from .._utils.threads import raise_if_cancelled

_TILE_ROWS = 128
_TILE_COLUMNS = 1024


def compute_row_squared_norms(X: np.ndarray) -> np.ndarray:
    """Return the squared norm of each row."""
    return np.einsum("ij,ij->i", X, X)


def compute_distance_factors(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `left` and `right`, where ``left[i] @ right[j]`` is a squared distance.

    A block of distances is then a single matrix product, with no additional pass.
    The rows should be centered, to avoid catastrophic cancellation.
    """
    squared_norms = compute_row_squared_norms(X)
    ones = np.ones(len(X), X.dtype)
    left = np.column_stack([X, squared_norms, ones])
    right = np.column_stack([-2 * X, ones, squared_norms])
    return left, right


def find_nearest_neighbors(
    X: np.ndarray,
    rows: np.ndarray,
    column_counts: Sequence[int],
    n_neighbors: int,
    runtime: Runtime,
) -> np.ndarray:
    """Return the nearest neighbors of ``X[rows]`` in ``X[:, :n]``, for n in `column_counts`.

    `column_counts` is ascending. A row is not its own neighbor. The result has the shape
    ``(len(column_counts), len(rows), min(n_neighbors, len(X) - 1))``, nearest first.
    """
    n_neighbors = min(n_neighbors, len(X) - 1)
    neighbor_indices = np.zeros((len(column_counts), len(rows), n_neighbors), np.intp)
    X = X - X.mean(axis=0)
    factors = [
        compute_distance_factors(X[:, start:stop])
        for start, stop in pairwise([0, *column_counts])
    ]

    def search_batch(batch: slice) -> None:
        queries = rows[batch]
        indices = neighbor_indices[:, batch]
        nearest_distances = np.full(indices.shape, np.inf, X.dtype)
        for candidates in split_range(len(X), _TILE_COLUMNS):
            raise_if_cancelled()
            distances = np.zeros((len(queries), candidates.stop - candidates.start), X.dtype)
            for k, (left, right) in enumerate(factors):
                distances += left[queries] @ right[candidates].T
                _update_nearest_neighbors(
                    distances, queries, candidates.start, nearest_distances[k], indices[k]
                )

    if neighbor_indices.size:
        work = len(rows) * len(X) * (X.shape[1] + 50)
        runtime.map(search_batch, split_range(len(rows), _TILE_ROWS), work)
    return neighbor_indices


@compile_loop
def _update_nearest_neighbors(
    distances: np.ndarray,
    queries: np.ndarray,
    row_offset: int,
    nearest_distances: np.ndarray,
    neighbor_indices: np.ndarray,
) -> None:
    """Merge the candidates, indexed from `row_offset`, into each query's sorted neighbors."""
    last_index = nearest_distances.shape[1] - 1
    for i in range(len(queries)):
        row = distances[i]
        max_distance = nearest_distances[i, last_index]
        for j in range(row.size):
            if row[j] < max_distance and row_offset + j != queries[i]:
                insert_index = last_index
                while insert_index and nearest_distances[i, insert_index - 1] > row[j]:
                    nearest_distances[i, insert_index] = nearest_distances[i, insert_index - 1]
                    neighbor_indices[i, insert_index] = neighbor_indices[i, insert_index - 1]
                    insert_index -= 1
                nearest_distances[i, insert_index] = row[j]
                neighbor_indices[i, insert_index] = row_offset + j
                max_distance = nearest_distances[i, last_index]


def find_target_neighbors(
    X: np.ndarray, labels: np.ndarray, n_neighbors: int, runtime: Runtime
) -> np.ndarray:
    """Return each row's nearest rows of the same class, of shape (n_neighbors, n_samples).

    If a class is too small, the missing neighbors are padded with the row's own index.
    """
    target_neighbors = np.tile(np.arange(len(X)), (n_neighbors, 1))
    for label in np.unique(labels):
        class_rows = np.flatnonzero(labels == label)
        rows = X[class_rows].astype(np.float64, copy=False)
        queries = np.arange(len(class_rows))
        (indices,) = find_nearest_neighbors(rows, queries, [X.shape[1]], n_neighbors, runtime)
        target_neighbors[: indices.shape[1], class_rows] = class_rows[indices].T
    return target_neighbors


def compute_target_distances(
    X: np.ndarray, target_neighbors: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the squared distance to each target neighbor, and the margin: that distance + 1.

    A padding entry has distance 0 and the margin -inf, which cannot be violated.
    """
    distances = np.array([compute_row_squared_norms(X - X[rows]) for rows in target_neighbors])
    return distances, np.where(target_neighbors == np.arange(len(X)), -np.inf, distances + 1)
