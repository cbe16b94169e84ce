"""Energy-based classification: assign the class that adds the minimum large-margin loss."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from .._runtime.runtime import Runtime
from .._utils.arrays import split_range
from .neighbors import compute_distance_factors, compute_target_distances, find_target_neighbors

_BLOCK_ENTRIES = 2**21


@dataclass(frozen=True, eq=False)
class EnergyRule:
    """The labeled training rows in a learned metric, with their margins.

    Attributes
    ----------
    center : ndarray of shape (n_features,)
        The mean of the rows.
    rows : ndarray of shape (n_samples, n_features)
        The centered rows, sorted by class.
    class_offsets : ndarray of shape (n_classes + 1,)
        Class i has the rows ``class_offsets[i]:class_offsets[i + 1]``.
    margins : ndarray of shape (n_neighbors, n_samples)
        1 plus the squared distance from each row to each of its target neighbors.
    push : float
        The weight of the margin violations, as in `LMNN`.
    """

    center: np.ndarray
    rows: np.ndarray
    class_offsets: np.ndarray
    margins: np.ndarray
    push: float

    @classmethod
    def fit(
        cls, X: np.ndarray, labels: np.ndarray, n_neighbors: int, push: float, runtime: Runtime
    ) -> Self:
        """Return the rule for X. `labels` are 0, 1, ..., and every class must have a row."""
        order = np.argsort(labels, kind="stable")
        center = X.mean(axis=0)
        X = X[order] - center
        labels = labels[order]
        target_neighbors = find_target_neighbors(X, labels, n_neighbors, runtime)
        _, margins = compute_target_distances(X, target_neighbors)
        class_offsets = np.concatenate([[0], np.cumsum(np.bincount(labels))])
        return cls(center, X, class_offsets, np.maximum(margins, 0), float(push))

    def compute_energies(self, X: np.ndarray) -> np.ndarray:
        """Return the loss per neighbor of each class, of shape (n_samples, n_classes)."""
        _, right_factor = compute_distance_factors(self.rows)
        energies = np.empty((len(X), len(self.class_offsets) - 1), X.dtype)
        for batch in split_range(len(X), _BLOCK_ENTRIES // len(right_factor)):
            distances = compute_distance_factors(X[batch] - self.center)[0] @ right_factor.T
            push_loss = self._compute_margin_violations(distances)
            pull_loss = self._compute_pull_loss(distances)
            energies[batch] = (1 - self.push) * pull_loss + self.push * push_loss
        return energies

    def _compute_pull_loss(self, distances: np.ndarray) -> np.ndarray:
        """Return the mean squared distance to the nearest rows of each class."""
        means = []
        for start, stop in pairwise(self.class_offsets):
            neighbor_count = min(len(self.margins), stop - start)
            partitioned = np.partition(distances[:, start:stop], neighbor_count - 1)
            means.append(partitioned[:, :neighbor_count].mean(axis=1))
        return np.column_stack(means)

    def _compute_margin_violations(self, distances: np.ndarray) -> np.ndarray:
        """Return, for each row and class, the hinge loss in the other classes' margins."""
        violating_pairs = np.flatnonzero(distances < self.margins.max(axis=0))
        query_indices, row_indices = np.divmod(violating_pairs, len(self.rows))
        pair_distances = distances.ravel()[violating_pairs]
        hinge_losses = np.maximum(self.margins[:, row_indices] - pair_distances, 0)
        class_losses = np.zeros((len(distances), len(self.class_offsets) - 1))
        labels = np.searchsorted(self.class_offsets, row_indices, side="right") - 1
        np.add.at(class_losses, (query_indices, labels), hinge_losses.mean(axis=0))
        return class_losses.sum(axis=1, keepdims=True) - class_losses
