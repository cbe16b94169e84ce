"""The large-margin loss and its gradient, one tile of distances at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from .._runtime.runtime import Runtime
from .._utils.arrays import split_range
from .._utils.compile import compile_loop
from .._utils.threads import raise_if_cancelled
from .neighbors import compute_distance_factors, compute_target_distances

_TILE_ROWS = 256
_TILE_COLUMNS = 2048
# Tiles are distributed over this many accumulators, whatever the number of threads, so that
# the summation order, and hence the result, does not depend on the thread count.
_ACCUMULATOR_COUNT = 8


@dataclass(frozen=True, eq=False)
class MarginLoss:
    """The loss of `LMNN` as a function of the map.

    Given which margins are violated, the loss is a weighted sum of squared distances.
    The gradient of such a sum needs only each row's total weight and the weighted sum
    of the rows paired with it, so no pair is stored after its tile is processed.

    Attributes
    ----------
    X : ndarray of shape (n_samples, n_features)
        The centered rows, sorted by class.
    labels : ndarray of shape (n_samples,)
        The class indices, ascending.
    target_neighbors : ndarray of shape (n_neighbors, n_samples)
        The result of `find_target_neighbors`.
    push : float
        The weight of the impostor term; the target neighbor term has ``1 - push``.
    runtime : Runtime
        Provides the thread pool.
    """

    X: np.ndarray
    labels: np.ndarray
    target_neighbors: np.ndarray
    push: float
    runtime: Runtime

    def __call__(self, components: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss under the map `components`, and its gradient."""
        X = self.X
        n_rows = len(X)
        mapped_rows = X @ components.T.astype(X.dtype)
        distances, margins = compute_target_distances(mapped_rows, self.target_neighbors)
        # With M = mapped_rows and A the pair weights, the gradient is 2 M.T (A + A.T) X. For a
        # low-dimensional map it is cheapest to apply both A and A.T to M; otherwise, to apply
        # only A, to X.
        is_low_dimensional = _ACCUMULATOR_COUNT * len(components) <= X.shape[1]
        vectors = mapped_rows if is_low_dimensional else X
        slice_count = _ACCUMULATOR_COUNT if is_low_dimensional else 1
        impostor_sums = np.zeros((slice_count, *vectors.shape), X.dtype)
        hinge_loss, margin_violation_counts, row_violation_counts = self._count_violations(
            mapped_rows, margins, vectors, impostor_sums
        )

        pull_weights = np.asarray(1 - self.push + self.push * margin_violation_counts, X.dtype)
        row_offsets = np.arange(0, pull_weights.size + 1, pull_weights.shape[1])
        csr_arrays = pull_weights.ravel(), self.target_neighbors.T.ravel(), row_offsets
        pull_matrix = csr_array(csr_arrays, (n_rows, n_rows))
        weights = (
            np.bincount(pull_matrix.indices, pull_matrix.data, n_rows)
            + pull_weights.sum(axis=1)
            - self.push * row_violation_counts
        )
        half_weights = (weights[:, None] / 2).astype(X.dtype)
        weighted_vectors = (
            half_weights * vectors
            - pull_matrix @ vectors
            + self.push * impostor_sums.sum(axis=0)
        )
        if is_low_dimensional:
            combined = weighted_vectors + half_weights * vectors - pull_matrix.T @ vectors
            gradient = combined.T @ X
        else:
            scatter = X.T @ weighted_vectors
            gradient = components @ (scatter + scatter.T)
        loss = (1 - self.push) * distances.sum(dtype=np.float64) + self.push * hinge_loss
        return loss / pull_weights.size, 2 / pull_weights.size * gradient.astype(np.float64)

    def _count_violations(
        self,
        mapped_rows: np.ndarray,
        margins: np.ndarray,
        vectors: np.ndarray,
        impostor_sums: np.ndarray,
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the total hinge loss, and the violation counts per margin and per row.

        Each violation adds the other row's vector to `impostor_sums`. If that has a slice per
        accumulator, both rows of a pair are updated. Otherwise only the first row is, which
        no other accumulator writes.
        """
        left, right = compute_distance_factors(mapped_rows)
        n_rows = len(mapped_rows)
        batches = split_range(n_rows, _TILE_ROWS)
        update_both_rows = len(impostor_sums) > 1
        row_data = self.labels, margins.T.copy(), margins.max(axis=0), vectors

        def accumulate_violations(index: int) -> tuple[float, np.ndarray, np.ndarray]:
            hinge_loss = 0.0
            counts = (np.zeros(margins.T.shape), np.zeros(n_rows))
            sums = impostor_sums[index % len(impostor_sums)]
            for rows, columns in self._iterate_tiles(batches[index::_ACCUMULATOR_COUNT]):
                raise_if_cancelled()
                tile = left[rows] @ right[columns].T
                tile_origin = (rows.start, columns.start)
                hinge_loss += _accumulate_tile_violations(
                    tile, tile_origin, row_data, counts, sums, update_both_rows
                )
            return hinge_loss, *counts

        accumulator_indices = range(min(_ACCUMULATOR_COUNT, len(batches)))
        work = n_rows**2 * (mapped_rows.shape[1] + 20)
        results = self.runtime.map(accumulate_violations, accumulator_indices, work)
        hinge_losses, margin_counts, row_counts = zip(*results, strict=True)
        return sum(hinge_losses), np.sum(margin_counts, axis=0), np.sum(row_counts, axis=0)

    def _iterate_tiles(self, batches: list[slice]) -> Iterator[tuple[slice, slice]]:
        """Yield tiles that cover all pairs of a row with the rows of higher class indices."""
        for rows in batches:
            first_label = self.labels[rows.start]
            next_class_start = np.searchsorted(self.labels, first_label, side="right")
            for start in range(next_class_start, len(self.labels), _TILE_COLUMNS):
                yield rows, slice(start, start + _TILE_COLUMNS)


@compile_loop
def _accumulate_tile_violations(
    tile: np.ndarray,
    tile_origin: tuple[int, int],
    row_data: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    counts: tuple[np.ndarray, np.ndarray],
    impostor_sums: np.ndarray,
    update_both_rows: bool,
) -> float:
    """Return the total hinge loss of the margin violations in a tile of squared distances.

    `row_data` contains every row's label, margins, maximum margin and vector. `counts` and
    `impostor_sums` are updated in place; see `MarginLoss._count_violations`.
    """
    row_start, column_start = tile_origin
    labels, margins, max_margins, vectors = row_data
    margin_violation_counts, row_violation_counts = counts
    hinge_loss = 0.0
    for i in range(row_start, row_start + tile.shape[0]):
        row = tile[i - row_start]
        for j in range(column_start, column_start + row.size):
            distance = row[j - column_start]
            if distance >= max(max_margins[i], max_margins[j]) or labels[i] >= labels[j]:
                continue
            violation_count = 0
            for anchor in (i, j):  # either row can be the other's impostor
                for k in range(margins.shape[1]):
                    is_violated = margins[anchor, k] > distance
                    hinge_loss += max(margins[anchor, k] - distance, 0.0)
                    margin_violation_counts[anchor, k] += is_violated
                    violation_count += is_violated
            row_violation_counts[i] += violation_count
            row_violation_counts[j] += violation_count
            weight = vectors.dtype.type(violation_count)
            for row_index, other_index in ((i, j), (j, i)):
                if row_index == i or update_both_rows:
                    destination = impostor_sums[row_index]
                    source = vectors[other_index]
                    for k in range(destination.size):
                        destination[k] += weight * source[k]
    return hinge_loss
