"""Local models, one per region, fitted to the residuals of a global model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .._backends.base import Backend
from .._inputs.table import Features
from .._kernels import tiles
from .._kernels.expansion import OutputReducer, slice_blocks_lazily
from .._kernels.stack import PreparedInputs, Stack
from .._machine.neighbors import find_nearest_distances, make_distance_stack
from .._runtime.runtime import Runtime
from .._runtime.shards import LazyShards
from .._solvers.ridge.plan import estimate_cholesky_bytes
from .._solvers.ridge.problem import RidgeProblem
from .._utils.arrays import ALL, Matrix, check_sizes, split_range
from .metric import Metric
from .regions import RegionTree, build_region_tree
from .ridge_problem import solve_problem

MAX_CORE_ROW_COUNT = 1400  # a region has at least half as many core rows
MAX_REGION_ROW_COUNT = 2400
LOCAL_HELD_OUT_COUNT = 6000
MAX_BLOCK_ROW_COUNT = 2**15


@dataclass(frozen=True, eq=False)
class LocalModels:
    """A blend of kernel expansions, each supported on one region's subset of `vectors`.

    Attributes
    ----------
    metric, stack : Metric, Stack
        The kernel.
    vectors : ndarray of shape (n_samples, n_columns)
        The embedded training rows.
    tree : RegionTree
        Routes a row to its regions.
    region_rows : ndarray of shape (n_regions, region_size)
        The indices in `vectors` of each region's rows.
    coefficients : ndarray of shape (n_regions, region_size, n_outputs)
        The expansion coefficients, in float32.
    """

    metric: Metric
    stack: Stack
    vectors: np.ndarray
    tree: RegionTree
    region_rows: np.ndarray
    coefficients: np.ndarray

    def __post_init__(self) -> None:
        check_sizes(self.metric.can_output_columns(self.vectors.shape[1]))

    def evaluate_rows(self, X: Features, reduce: OutputReducer, runtime: Runtime) -> np.ndarray:
        """Return ``reduce(outputs)`` for the rows of X."""
        return reduce(self._map_blocks(_evaluate_block, X, runtime))

    def compute_distances(self, X: Features, rank: int, runtime: Runtime) -> np.ndarray:
        """Implement `NeighborSearch`, searching only the regions that a row is routed to."""
        return self._map_blocks(
            partial(_find_block_distances, rank=rank), X, runtime.disable_progress()
        )

    def _map_blocks(
        self,
        function: Callable[["LocalModels", Matrix, Runtime], np.ndarray],
        X: Features,
        runtime: Runtime,
    ) -> np.ndarray:
        n_rows = X.shape[0]
        block_results = dict[int, np.ndarray]()
        block_size = min(
            MAX_BLOCK_ROW_COUNT,
            2**21 // self.vectors.shape[1],
            max(256, -(-n_rows // runtime.parallelism)),
        )
        operation_count = 100.0 * n_rows * self.region_rows.shape[1]
        blocks = slice_blocks_lazily(X, split_range(n_rows, block_size))
        runtime.run_jobs(
            function, self, blocks, block_results.__setitem__, operation_count, "Predicting"
        )
        return np.concatenate([block_results[index] for index in range(len(block_results))])


def _route_rows(
    models: LocalModels, X: Features, stack: Stack, backend: Backend
) -> Iterator[tuple[int, np.ndarray, np.ndarray, PreparedInputs, PreparedInputs]]:
    """Yield each region's index, routed row indices, weights, prepared rows and support."""

    def prepare_inputs(rows: np.ndarray) -> PreparedInputs:
        return stack.prepare_inputs(models.metric.attach_norms(rows)).copy_to_device(backend)

    rows = models.metric.transform(X, ALL, stack.dtype)
    for region, row_indices, weights in models.tree.route_rows(
        rows, models.vectors, models.metric.distance_coefficients
    ):
        support = prepare_inputs(models.vectors[models.region_rows[region]])
        yield region, row_indices, weights, prepare_inputs(rows[row_indices]), support


def _evaluate_block(models: LocalModels, X: Features, runtime: Runtime) -> np.ndarray:
    outputs = np.zeros((X.shape[0], models.coefficients.shape[2]))
    for region, row_indices, weights, x, support in _route_rows(
        models, X, models.stack, runtime.backend
    ):
        region_outputs = tiles.multiply_kernel(x, support, models.coefficients[region])
        outputs[row_indices] += weights[:, None] * runtime.backend.copy_to_host(region_outputs)
    return outputs


def _find_block_distances(
    models: LocalModels, X: Features, runtime: Runtime, rank: int
) -> np.ndarray:
    distances = np.full(X.shape[0], np.inf)
    stack = make_distance_stack((), models.stack.dtype)
    for _, row_indices, _, x, support in _route_rows(models, X, stack, runtime.backend):
        distances[row_indices] = np.minimum(
            distances[row_indices], find_nearest_distances(x, support, rank, runtime.backend)
        )
    return distances


def is_single_region(n_rows: int) -> bool:
    """Return True if one local model would contain all `n_rows` rows."""
    return n_rows <= MAX_REGION_ROW_COUNT


def fit_local_models(
    problem: RidgeProblem,
    metric: Metric,
    global_row_count: int,
    rng: np.random.Generator,
    runtime: Runtime,
) -> tuple[LocalModels, np.ndarray, np.ndarray]:
    """Fit each region to the residuals of a global model of the first `global_row_count` rows.

    Return the models, the indices of the held-out rows, and their leave-one-out errors.
    """
    gram = problem.gram
    n_rows, n_outputs = problem.targets.shape
    region_size = min(MAX_REGION_ROW_COUNT, n_rows)
    depth = max(1, int(np.ceil(np.log2(n_rows / MAX_CORE_ROW_COUNT))))
    model_bytes = n_rows * (4 * metric.distance_coefficients.shape[1] + 16 * n_outputs + 100)
    runtime = runtime.reserve_memory(
        model_bytes + 2**depth * region_size * (24 + 4 * n_outputs),
        f"A model of {n_rows:,} rows",
    )
    vectors = gram.rows.compute_values(ALL, gram.stack.dtype)
    tree, regions = build_region_tree(
        vectors, metric.distance_coefficients, depth, region_size, rng
    )
    # Core rows outside the global model's training set come last; the last ones are held out.
    region_rows = np.array([np.r_[region.overlap_rows, region.core_rows] for region in regions])
    max_held_out_count = -(-LOCAL_HELD_OUT_COUNT // len(regions))
    held_out_counts = [
        min(max_held_out_count, int(np.sum(region.core_rows >= global_row_count)))
        for region in regions
    ]
    coefficients = np.empty((*region_rows.shape, n_outputs), np.float32)
    errors: dict[int, np.ndarray] = {}

    def store_result(index: int, result: tuple[np.ndarray, np.ndarray]) -> None:
        coefficients[index], errors[index] = result

    def make_region_task(index: int) -> tuple[RidgeProblem, int]:
        region_problem = problem.select_rows(region_rows[index])
        gram = region_problem.gram.detach_rows()
        return replace(region_problem, gram=gram), held_out_counts[index]

    bytes_per_thread = estimate_cholesky_bytes(
        problem, region_size, replace(runtime, n_threads=1)
    )
    n_threads = runtime.reserve_memory(
        0, f"Solving for {region_size:,} rows", bytes_per_thread=bytes_per_thread
    ).n_threads
    runtime = replace(runtime, n_threads=n_threads)
    # On a cluster, each task is sent with its region's rows, which are not cached.
    runtime.run_jobs(
        _solve_region,
        None,
        LazyShards(make_region_task, len(region_rows)),
        store_result,
        label="Solving",
    )
    held_out = np.concatenate(
        [
            rows[len(rows) - count :]
            for rows, count in zip(region_rows, held_out_counts, strict=True)
        ]
    )
    local_models = LocalModels(
        metric, gram.stack, vectors, tree, region_rows.astype(np.int32), coefficients
    )
    return local_models, held_out, np.vstack([errors[index] for index in sorted(errors)])


def _solve_region(
    shared: None, task: tuple[RidgeProblem, int], runtime: Runtime
) -> tuple[np.ndarray, np.ndarray]:
    solution = solve_problem(*task, runtime.disable_progress())
    return solution.coefficients, solution.compute_held_out_errors()
