"""Finding rows that are duplicates except for a row ID, a load date or small jitter.

Holding out one such row tests a model on what it has memorized. Detection has three conditions:
ignoring a few columns, many rows have neighbors much nearer than their next ones; those
neighbors agree in y; and the next ones do not. The conditions are tested on a few probe rows,
and all rows are searched only if they are met.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from .._backends.cpu.column_distances import compute_column_distances
from .._inputs.duplicates import MAX_DUPLICATE_COUNT, find_duplicate_rows, shuffle_rows
from .._inputs.moments import Moments, compute_moments
from .._inputs.table import (
    ColumnKind,
    Features,
    clear_columns,
    find_columns_of_kind,
    take_columns,
)
from .._inputs.targets import Targets
from .._runtime.runtime import Runtime
from .._utils.arrays import (
    Index,
    compute_safe_reciprocal,
    get_row_width,
    split_range,
    split_rows,
)

PROBE_COUNT = 100
MIN_ROW_COUNT = 3 * MAX_DUPLICATE_COUNT
MAX_COLUMN_COUNT = 100  # wider rows are projected to `PROJECTION_SIZE`
PROJECTION_SIZE = 12
MIN_DUPLICATE_FRACTION = 0.3  # of the probes
# In standard deviations. A larger difference is not jitter, and is capped at this value.
MAX_JITTER = 0.15
MAX_IGNORED_FRACTION = 1 / 3  # of the columns
MIN_IDENTIFIER_SEMIVARIANCE = 0.7
MIN_DISTANCE_RATIO = 5.0  # the next neighbor's distance over the farthest duplicate's
MAX_TARGET_RATIO = 0.1  # of the differences in y, between duplicates and to the next neighbor


class Duplicates(NamedTuple):
    """The duplicates among some rows.

    Attributes
    ----------
    X : Features
        The input, with constants in columns that only distinguish duplicates, such as a row ID.
    representatives : ndarray
        For each row, the index of its representative, chosen independently of row order.
    """

    X: Features
    representatives: np.ndarray


def find_duplicates(X: Features, targets: Targets, runtime: Runtime) -> Duplicates:
    """Extend `find_duplicate_rows` by also grouping near duplicates."""
    exact_representatives = find_duplicate_rows(X, targets)
    distinct = targets.merge_duplicates(exact_representatives)[0]
    if len(distinct) < MIN_ROW_COUNT:
        return Duplicates(X, exact_representatives)
    order = shuffle_rows(X, distinct, np.random.default_rng(0))
    if (grouping := _group_near_duplicates(X, distinct[order], runtime)) is None:
        return Duplicates(X, exact_representatives)
    groups, identifier_columns = grouping
    distinct_indices = np.unique(exact_representatives)[order]
    representatives = np.arange(len(targets))
    representatives[distinct_indices] = distinct_indices[groups]
    cleared_X = clear_columns(X, identifier_columns)
    return Duplicates(cleared_X, representatives[exact_representatives])


@dataclass(frozen=True, eq=False)
class _StandardizedRows:
    """A lazy view of ``X[rows]``, with `columns` standardized and optionally projected."""

    X: Features
    rows: np.ndarray
    columns: np.ndarray
    moments: Moments
    projection: np.ndarray | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Index) -> np.ndarray:
        values = take_columns(self.X[self.rows[index]], self.columns)
        factors = compute_safe_reciprocal(self.moments.std[self.columns])
        if isinstance(values, np.ndarray):
            category_columns = find_columns_of_kind(self.X, ColumnKind.CATEGORIES)
            is_category = np.isin(self.columns, category_columns)
            codes = values[:, is_category]
            values = (values / 2 - self.moments.mean[self.columns] / 2) * (2 * factors)
            values[:, is_category] = np.sin(codes * 1e3) * 2**0.5  # separates any two levels
            values[np.isnan(values)] = 1
        else:
            values = sparse.csr_array(values).multiply(factors)
        projected = values if self.projection is None else values @ self.projection
        return np.asarray(projected, np.float32)

    def split_blocks(self) -> list[slice]:
        """Return the blocks in which to read the rows."""
        return split_rows(len(self), get_row_width(self.X), 2048)

    def select_coordinates(self, is_selected: np.ndarray) -> "_StandardizedRows":
        """Return the view restricted to the coordinates in the mask `is_selected`."""
        if self.projection is None:
            return replace(self, columns=self.columns[is_selected])
        return replace(self, projection=self.projection[:, is_selected])


def _standardize_rows(X: Features, rows: np.ndarray) -> _StandardizedRows:
    moments = compute_moments(X, np.bincount(rows, minlength=X.shape[0]) / len(rows))
    columns = np.flatnonzero(moments.std)
    projection = None
    if sparse.issparse(X) or not 0 < len(columns) <= MAX_COLUMN_COUNT:
        shape = len(columns), PROJECTION_SIZE
        projection = np.random.default_rng(0).standard_normal(shape, np.float32)
        projection /= max(len(columns), 1) ** 0.5
    return _StandardizedRows(X, rows, columns, moments, projection)


def _group_near_duplicates(
    X: Features, targets: Targets, runtime: Runtime
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each row's first near duplicate and the identifier columns, or None if none."""
    points = _standardize_rows(X, targets.rows)
    # The capped distance lets the rows agree in most columns and differ freely in the others.
    neighbors, distances = _find_probe_neighbors(points, 1, cap=MAX_JITTER)
    closest_count = int(MIN_DUPLICATE_FRACTION * len(distances))
    closest = distances[:, 0].argsort(kind="stable")[:closest_count]
    closest_neighbors = neighbors[closest, 0]
    median_differences = np.median(abs(points[closest] - points[closest_neighbors]), axis=0)
    is_compared = median_differences < MAX_JITTER / 2
    if (~is_compared).mean() > MAX_IGNORED_FRACTION:
        return None
    if np.median(_compare_targets(targets, closest, closest_neighbors)) > MAX_TARGET_RATIO:
        return None
    compared = points.select_coordinates(is_compared)
    if (tolerances := _find_tolerances(compared, targets)) is None:
        return None
    row_bytes = 16 * len(is_compared) + 200
    runtime.reserve_memory(len(points) * row_bytes, "Merging duplicate rows")
    coordinates = np.vstack([compared[block] for block in points.split_blocks()])
    groups = _join_neighbors(coordinates, targets, *tolerances)
    duplicates = np.flatnonzero(groups != np.arange(len(groups)))[: 10 * PROBE_COUNT]
    if points.projection is not None or not len(duplicates):
        return groups, np.zeros(0, np.intp)
    # The semivariance, half the mean squared difference, is 1 between independent rows.
    semivariances = np.square(points[duplicates] - points[groups[duplicates]]).mean(axis=0) / 2
    return groups, points.columns[~is_compared & (semivariances > MIN_IDENTIFIER_SEMIVARIANCE)]


def _find_probe_neighbors(
    points: _StandardizedRows, neighbor_count: int, cap: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and L1 distances of the first rows' neighbors, nearest first."""
    probes = points[:PROBE_COUNT]
    coefficients = np.array([[1], [0], [cap]], np.float32).repeat(probes.shape[1], axis=1)
    indices = np.zeros((len(probes), neighbor_count), np.intp)
    distances = np.full((len(probes), neighbor_count), np.inf, np.float32)
    for block in points.split_blocks():
        tile = np.empty((len(probes), block.stop - block.start), np.float32)
        compute_column_distances(probes, points[block], coefficients, tile)
        np.fill_diagonal(tile[block.start :], np.inf)
        candidates = np.hstack([distances, tile])
        nearest = candidates.argpartition(neighbor_count - 1, axis=1)[:, :neighbor_count]
        previous = np.take_along_axis(indices, np.minimum(nearest, neighbor_count - 1), axis=1)
        is_previous = nearest < neighbor_count
        indices = np.where(is_previous, previous, nearest - neighbor_count + block.start)
        distances = np.take_along_axis(candidates, nearest, axis=1)
    order = distances.argsort(axis=1)
    return np.take_along_axis(indices, order, 1), np.take_along_axis(distances, order, 1)


def _compare_targets(targets: Targets, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the differences in y, in standard deviations; 1 for different classes."""
    if targets.n_classes:
        return (targets.values[first] != targets.values[second]).astype(np.float64)
    values = targets.standardize_values()[0]
    return abs(values[first] - values[second]).max(axis=-1)


def _find_tolerances(points: _StandardizedRows, targets: Targets) -> tuple[float, float] | None:
    """Return the tolerances in X and y for duplicates, or None if the probes have none."""
    neighbors, distances = _find_probe_neighbors(points, MAX_DUPLICATE_COUNT)
    is_jump = distances[:, 1:] > MIN_DISTANCE_RATIO * distances[:, :-1]
    probes = np.flatnonzero(is_jump.any(axis=1))
    if len(probes) < MIN_DUPLICATE_FRACTION * len(distances):
        return None
    last_duplicate_rank = is_jump.shape[1] - 1 - is_jump[probes, ::-1].argmax(axis=1)
    duplicate_rms, neighbor_rms = (
        np.mean(_compare_targets(targets, probes, neighbors[probes, rank]) ** 2) ** 0.5
        for rank in (last_duplicate_rank, last_duplicate_rank + 1)
    )
    if not duplicate_rms < MAX_TARGET_RATIO * neighbor_rms:
        return None
    # Halfway between the duplicates and the next neighbors, on a log scale.
    radius = np.median(distances[probes, last_duplicate_rank]) * MIN_DISTANCE_RATIO**0.5
    return float(radius) + 1e-6, float(3 * MAX_TARGET_RATIO * neighbor_rms)


def _join_neighbors(
    points: np.ndarray, targets: Targets, radius: float, target_tolerance: float
) -> np.ndarray:
    """Return the first row of each row's connected component, unless that is too large."""
    row_count = len(points)
    # A tree is fast in any dimension here, since the radius is far below the rows' spacing.
    tree = KDTree(points)
    pairs = []
    for block in split_range(row_count, 2**14):
        _, neighbors = tree.query(
            points[block], MAX_DUPLICATE_COUNT + 1, p=1, distance_upper_bound=radius
        )
        rows, ranks = np.nonzero(neighbors < row_count)
        pairs.append([rows + block.start, neighbors[rows, ranks]])
    first, second = np.hstack(pairs)
    is_close = _compare_targets(targets, first, second) <= target_tolerance
    close_pairs = first[is_close], second[is_close]
    edges = sparse.coo_array((is_close[is_close], close_pairs), (row_count, row_count))
    labels = connected_components(edges, directed=False)[1]
    _, representatives, components, sizes = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    is_oversized = sizes[components] > MAX_DUPLICATE_COUNT
    return np.where(is_oversized, np.arange(row_count), representatives[components])
