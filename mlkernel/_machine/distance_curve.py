"""The prediction error as a function of a row's distance to the nearest training row.

Held-out rows are only as far from the others as the training rows are from each other. A row
from a new subject can be much farther. Errors at such distances are measured by holding out
whole neighborhoods of several sizes, each from a small model of the surrounding rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._inputs.input_maps import ScaledRows
from .._inputs.table import Features
from .._inputs.targets import Targets, concatenate_targets
from .._kernels import tiles
from .._kernels.gram import Gram
from .._kernels.stack import Stack
from .._runtime.runtime import Runtime
from .._utils.arrays import BLOCK_ENTRIES, check_sizes, split_rows
from .neighbors import NeighborSearch, find_nearest_distances

MIN_ROW_COUNT = 60
NEIGHBORHOOD_COUNT_RANGE = (4, 16)
NEIGHBORHOOD_SIZES = (30, 60, 120, 500)
MAX_TEST_ROW_COUNT = 64
# A small model is trained on the nearest rows outside the neighborhood, then on random rows.
LOCAL_ROW_COUNT = 250
TRAINING_ROW_COUNT = 400
MAX_HELD_OUT_COUNT = 1500
HELD_OUT_LEVELS = (0.5, 0.8, 0.93, 0.995)  # quantiles of held-out distances, used as bin edges
BIN_SIZE = 150  # rows per bin beyond the last quantile
MIN_BIN_SIZE = 30
RAMP_FRACTION = 0.2

# Maps training and test indices into `DistanceContext.rows` to the test rows' predicted values
# or log odds. Returns None if the training rows have one class.
SplitPredictor = Callable[[np.ndarray, np.ndarray, Runtime], np.ndarray | None]


class HeldOutRows(NamedTuple):
    """Rows with their outputs from models that were not trained on them."""

    targets: Targets
    outputs: np.ndarray


class DistanceContext(NamedTuple):
    """The parts of a model that `fit_distance_curve` needs.

    Attributes
    ----------
    rows : ScaledRows
        The distinct training rows, in random order.
    targets : Targets
        The targets of those rows.
    stack : Stack
        Computes the negated cosine distances between them.
    search : NeighborSearch
        Computes the same distances for new rows.
    predict_split : SplitPredictor
        Fits the model's solver to a subset of the rows, and predicts another subset.
    """

    rows: ScaledRows
    targets: Targets
    stack: Stack
    search: NeighborSearch
    predict_split: SplitPredictor


@dataclass(frozen=True, eq=False)
class DistanceCurve:
    """An increasing function of a row's distance to the nearest training row.

    Attributes
    ----------
    search : NeighborSearch
        Finds the distance.
    knots : ndarray of shape (n_knots,)
        Ascending distances.
    values : ndarray of shape (n_knots, n_targets)
        For regression, a standard deviation added to the interval's. For classification, the
        weight of the class frequencies in a mixture with the probabilities.
    """

    search: NeighborSearch
    knots: np.ndarray
    values: np.ndarray

    def __post_init__(self) -> None:
        check_sizes(len(self.knots) == len(self.values))

    def compute_values(self, X: Features, runtime: Runtime) -> np.ndarray:
        """Return the values for the rows of X, of shape (n_samples, n_targets)."""
        distances = self.search.compute_distances(X, 0, runtime)
        return np.column_stack(
            [np.interp(distances, self.knots, target_values) for target_values in self.values.T]
        )


def fit_distance_curve(
    held_out: HeldOutRows,
    context: DistanceContext,
    fit_bin: Callable[[HeldOutRows], np.ndarray],
    runtime: Runtime,
) -> DistanceCurve | None:
    """Return the curve through `fit_bin` of each distance bin, or None if it would be zero."""
    if len(context.targets) < MIN_ROW_COUNT:
        return None
    if len(selected := _select_indexed_rows(held_out.targets.rows, context)) < MIN_BIN_SIZE:
        return None
    X = context.rows.X[held_out.targets.rows[selected]]
    near_distances = context.search.compute_distances(X, 1, runtime)
    edges = np.quantile(near_distances, HELD_OUT_LEVELS)
    far_indices, far_outputs, far_distances = _hold_out_neighborhoods(context, runtime)
    # Prefer the held-out rows at distances that they cover, since their model used every row.
    is_far = far_distances > edges[-1]
    targets = concatenate_targets(
        [held_out.targets[selected], context.targets[far_indices[is_far]]]
    )
    outputs = np.vstack([held_out.outputs[selected], *far_outputs[is_far, None]])
    distances = np.r_[near_distances, far_distances[is_far]]
    tail_distances = np.sort(distances[distances > edges[-1]])
    tail_edges = tail_distances[BIN_SIZE : -BIN_SIZE // 2 : BIN_SIZE]
    bins = np.r_[edges, tail_edges].searchsorted(distances)
    bin_knots = []
    values = []
    for index in np.unique(bins[bins > 0]):
        if len(bin_rows := np.flatnonzero(bins == index)) >= MIN_BIN_SIZE:
            bin_knots.append(np.quantile(distances[bin_rows], [0, RAMP_FRACTION]))
            values.append(fit_bin(HeldOutRows(targets[bin_rows], outputs[bin_rows])))
    if not np.any(values):
        return None
    # The curve reaches each bin's value over the first RAMP_FRACTION of that bin's rows.
    increasing_values = np.maximum.accumulate([np.zeros_like(values[0]), *values])
    knot_values = increasing_values.repeat(2, axis=0)[1:-1]
    return DistanceCurve(context.search, np.concatenate(bin_knots), knot_values)


def _select_indexed_rows(rows: np.ndarray, context: DistanceContext) -> np.ndarray:
    """Return indices of the `rows` that are in the search index, where rank 0 is the row."""
    indexed_count = context.search.vectors.shape[0]
    ranks = np.full(context.rows.X.shape[0], indexed_count)
    ranks[context.targets.rows[:indexed_count]] = np.arange(indexed_count)
    order = ranks[rows].argsort(kind="stable")[:MAX_HELD_OUT_COUNT]
    return order[ranks[rows[order]] < indexed_count]


def _hold_out_neighborhoods(
    context: DistanceContext, runtime: Runtime
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return indices of rows in the neighborhoods, their outputs, and their distances."""
    gram = Gram(context.stack, context.rows, runtime.backend)
    row_count = len(gram)
    if row_count * gram.rows.row_width <= BLOCK_ENTRIES:
        gram = gram.cache_inputs()
    # In a small data set, fewer centers suffice to test each row about once.
    center_count = int(np.clip(row_count // MAX_TEST_ROW_COUNT, *NEIGHBORHOOD_COUNT_RANGE))
    centers = gram.prepare_inputs(np.arange(center_count))
    blocks = split_rows(row_count, gram.rows.row_width, 4096)
    similarities = np.hstack(
        [
            gram.backend.copy_to_host(tiles.compute_tile(centers, gram.prepare_inputs(block)))
            for block in blocks
        ]
    )
    thread_runtime = replace(runtime.make_thread_runtime().disable_progress(), cluster=None)

    def hold_out_neighborhood(center: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        requested_size = NEIGHBORHOOD_SIZES[center % len(NEIGHBORHOOD_SIZES)]
        neighborhood_size = min(requested_size, row_count // 3)
        nearest_count = min(neighborhood_size + LOCAL_ROW_COUNT, row_count)
        partition = np.argpartition(-similarities[center], nearest_count - 1)
        nearest = np.sort(partition[:nearest_count])
        nearest = nearest[np.argsort(-similarities[center, nearest], kind="stable")]
        test = np.sort(nearest[:neighborhood_size])[:MAX_TEST_ROW_COUNT]
        candidate_rows = np.arange(min(row_count, nearest_count + TRAINING_ROW_COUNT))
        distant_rows = np.setdiff1d(candidate_rows, nearest)
        train = np.r_[nearest[neighborhood_size:], distant_rows][:TRAINING_ROW_COUNT]
        if (outputs := context.predict_split(train, test, thread_runtime)) is None:
            return None
        queries = gram.prepare_inputs(test)
        references = gram.prepare_inputs(train)
        return test, outputs, find_nearest_distances(queries, references, 0, gram.backend)

    operation_count = 1e3 * center_count * min(row_count, TRAINING_ROW_COUNT) ** 2
    all_results = runtime.map(hold_out_neighborhood, range(center_count), operation_count)
    results = [result for result in all_results if result]
    if not results:
        return np.zeros(0, np.intp), np.zeros((0, 1)), np.zeros(0)
    indices, outputs, distances = map(np.concatenate, zip(*results, strict=True))
    return indices, outputs, distances
