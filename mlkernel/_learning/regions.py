"""Splitting the rows into overlapping regions, each small enough to solve exactly.

A tree bisects the rows along their principal direction under the learned distance. A new row
near a split is routed to both children, with weights that vary smoothly, so that the blend of
the regions' models is continuous.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backends.cpu.column_distances import compute_column_distances
from .._utils.arrays import split_range
from .._utils.threads import raise_if_cancelled

SPLIT_LANDMARK_COUNT = 48  # rows used to estimate a split's direction
OVERLAP_FRACTION = 0.12  # the fraction of a node's rows that is routed to both children


@dataclass(frozen=True, eq=False)
class RegionTree:
    """A complete binary tree, in which node i has the children 2 i + 1 and 2 i + 2.

    Attributes
    ----------
    landmarks : ndarray of shape (n_splits, n_landmarks)
        Indices of training rows.
    directions : ndarray of shape (n_splits, n_landmarks)
        A row's projection is the inner product of these and its distances to the landmarks.
    thresholds, margins : ndarray of shape (n_splits,)
        The median projection, and the half-width of the overlap around it.
    """

    landmarks: np.ndarray
    directions: np.ndarray
    thresholds: np.ndarray
    margins: np.ndarray

    def route_rows(
        self, rows: np.ndarray, training_rows: np.ndarray, distance_coefficients: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each region's index, and the indices and weights of the `rows` routed to it."""
        pending_nodes = [(0, np.arange(len(rows)), np.ones(len(rows)))]
        while pending_nodes:
            node, row_indices, weights = pending_nodes.pop()
            if node >= len(self.thresholds):
                yield node - len(self.thresholds), row_indices, weights
                continue
            landmarks = training_rows[self.landmarks[node]]
            projections = _project_rows(
                rows, row_indices, landmarks, self.directions[node], distance_coefficients
            )
            offsets = projections - self.thresholds[node]
            ramp = np.clip(offsets / (2 * self.margins[node]) + 0.5, 0, 1)
            right_weights = ramp * ramp * (3 - 2 * ramp)
            weights_by_child = {2 * node + 1: 1 - right_weights, 2 * node + 2: right_weights}
            for child, child_weights in weights_by_child.items():
                if (is_routed := child_weights > 0).any():
                    routed_weights = (weights * child_weights)[is_routed]
                    pending_nodes.append((child, row_indices[is_routed], routed_weights))


class Region(NamedTuple):
    """A node's rows, and the nearest outside rows with their squared distances to the node."""

    core_rows: np.ndarray
    overlap_rows: np.ndarray
    distances: np.ndarray


def build_region_tree(
    rows: np.ndarray,
    distance_coefficients: np.ndarray,
    depth: int,
    region_size: int,
    rng: np.random.Generator,
) -> tuple[RegionTree, list[Region]]:
    """Return a tree over the embedded `rows`, and its leaves of `region_size` rows each."""
    split_count = 2**depth - 1
    tree = RegionTree(
        np.zeros((split_count, SPLIT_LANDMARK_COUNT), np.intp),
        np.zeros((split_count, SPLIT_LANDMARK_COUNT)),
        *np.zeros((2, split_count)),
    )
    regions = [Region(np.arange(len(rows)), np.zeros(0, np.intp), np.zeros(0))]
    for node in range(split_count):
        raise_if_cancelled()
        core_rows, overlap_rows, distances = regions.pop(0)
        tree.landmarks[node] = rng.choice(core_rows, SPLIT_LANDMARK_COUNT, replace=False)
        landmarks = rows[tree.landmarks[node]]
        node_rows = np.r_[core_rows, overlap_rows]
        tree.directions[node] = _compute_principal_direction(landmarks, distance_coefficients)
        projections = _project_rows(
            rows, node_rows, landmarks, tree.directions[node], distance_coefficients
        )
        order = projections[: len(core_rows)].argsort(kind="stable")
        levels = 0.5 + np.array([-0.5, 0, 0.5]) * OVERLAP_FRACTION
        low, median, high = projections[order[(len(core_rows) * levels).astype(int)]]
        tree.thresholds[node] = median
        tree.margins[node] = max((high - low) / 2, 1e-3 * projections.std(), 1e-12)
        halves = np.split(order, [len(core_rows) // 2])
        for side, child_indices in zip([1, -1], halves, strict=True):
            child_distances = np.maximum(side * (projections - median), 0) ** 2
            child_distances[len(core_rows) :] += distances
            child_distances[child_indices] = np.inf
            # An internal node keeps more overlap rows than a leaf, as both children use them.
            if 2 * node + 1 >= split_count:
                overlap_count = region_size - len(child_indices)
            else:
                overlap_count = max(region_size, len(child_indices))
            overlap_count = min(overlap_count, len(node_rows) - len(child_indices))
            nearest = child_distances.argsort(kind="stable")[:overlap_count]
            child_rows = np.sort(core_rows[child_indices])
            regions.append(Region(child_rows, node_rows[nearest], child_distances[nearest]))
    return tree, regions


def _compute_principal_direction(
    landmarks: np.ndarray, distance_coefficients: np.ndarray
) -> np.ndarray:
    """Return the first principal axis, treating the distances as squared Euclidean ones."""
    distances = np.empty((SPLIT_LANDMARK_COUNT, SPLIT_LANDMARK_COUNT))
    compute_column_distances(landmarks, landmarks, distance_coefficients, distances)
    centered = distances - distances.mean(axis=0)
    inner_products = (centered.mean(axis=1, keepdims=True) - centered) / 2
    eigenvalues, eigenvectors = np.linalg.eigh(inner_products)
    return eigenvectors[:, -1] / np.sqrt(max(eigenvalues[-1], 1e-12))


def _project_rows(
    rows: np.ndarray,
    index: np.ndarray,
    landmarks: np.ndarray,
    direction: np.ndarray,
    distance_coefficients: np.ndarray,
) -> np.ndarray:
    projections = np.empty(len(index))
    for block in split_range(len(index), 512):
        block_rows = rows[index[block]]
        distances = np.empty((len(landmarks), len(block_rows)), np.float32)
        compute_column_distances(landmarks, block_rows, distance_coefficients, distances)
        projections[block] = direction @ distances
    return projections
