"""Ridge regression restricted to the span of the landmark rows (the Nystrom method).

With B the kernel matrix between all rows and the landmarks, K that of the landmarks and W the
weights, the coefficients solve ``(B.T W B + ridge K) a = B.T W y``. Conjugate gradients stream
over B. The preconditioner is the same matrix on a sample of the rows, so a few passes suffice.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._inputs.distributed_dataset import DistributedDataset, PartitionRows
from ..._inputs.input_maps import ScaledRows
from ..._kernels import tiles
from ..._kernels.gram import Gram
from ..._runtime.runtime import Runtime
from ..._runtime.shards import LazyShards
from ..._utils.arrays import ALL, DeviceArray, split_range, split_rows
from ..._utils.threads import raise_if_cancelled
from ..base import Solution
from ..cholesky import CholeskyFactor, estimate_factor_bytes, split_panel_rows
from .conjugate_gradients import compute_column_inner_products, run_conjugate_gradients
from .problem import RidgeProblem

SAMPLE_ROWS_PER_LANDMARK = 10
DISTRIBUTED_ROWS_PER_LANDMARK = 50  # larger, because a pass over a Dask collection is expensive
MIN_RELATIVE_PIVOT = 1e-14  # jitter here changes only the preconditioner
# Above this relative pivot, a factor of all rows needs no iterations.
DIRECT_SOLVE_MIN_PIVOT = 1e-9
BLOCK_ROWS = 1024
CHUNK_BYTES = 64e6  # size of the chunk of rows that is sent to a worker


class _LandmarkSystem(NamedTuple):
    """The Gram operators of all rows (streamed from X) and the landmarks (cached), y and W."""

    gram: Gram
    landmarks: Gram
    targets: np.ndarray
    weights: np.ndarray


def estimate_working_bytes(gram: Gram, n_landmarks: int, runtime: Runtime) -> float:
    """Return the memory that `solve_nystrom` uses, in bytes."""
    block_bytes = min(BLOCK_ROWS, len(gram)) * (16 * n_landmarks + gram.stack.bytes_per_point)
    return 2 * estimate_factor_bytes(n_landmarks, "float64", runtime) + block_bytes


def solve_nystrom(
    problem: RidgeProblem, Cs: Sequence[float], runtime: Runtime
) -> list[Solution]:
    """Solve the normal equations for each of `Cs`."""
    assert problem.landmarks is not None
    assert problem.tolerance is not None
    n_landmarks, row_order, dataset = problem.landmarks
    backend = runtime.backend
    support = row_order[:n_landmarks]
    landmarks = problem.gram.select_rows(support).cache_inputs()
    system = _LandmarkSystem(problem.gram, landmarks, problem.targets, problem.weights)
    sample, sample_weights = _select_sample(system, row_order, dataset, runtime)
    is_full_sample = len(sample) == len(row_order) and dataset is None
    project_vectors = _make_projector(system, dataset, runtime)
    squared_tolerance = problem.tolerance**2
    initial = problem.build_initial_coefficients()

    def solve_for_ridge(ridge: float) -> Solution:
        factor, right_hand_side = _factorize_normal_equations(
            system, sample, sample_weights, ridge, runtime
        )
        intercept = np.zeros(problem.targets.shape[1])
        if is_full_sample and factor.compute_min_relative_pivot() > DIRECT_SOLVE_MIN_PIVOT:
            coefficients = backend.copy_to_host(factor.solve(right_hand_side))
            return Solution(support, coefficients, intercept, "float64")
        if not is_full_sample:
            right_hand_side = project_vectors(None)
        squared_norms = compute_column_inner_products(
            right_hand_side, factor.solve(right_hand_side), backend.xp
        )
        thresholds = squared_tolerance * backend.copy_to_host(squared_norms)
        coefficients, iterations, unsolved_columns = run_conjugate_gradients(
            lambda vectors, _: (
                project_vectors(vectors) + ridge * landmarks.compute_product(vectors, runtime)
            ),
            lambda residual, _: factor.solve(residual),
            right_hand_side,
            lambda _, norms, columns: backend.copy_to_host(norms) <= thresholds[columns],
            problem.max_iter,
            runtime,
            None if initial is None else backend.copy_to_device(initial[support]),
        )
        coefficients = backend.copy_to_host(coefficients)
        converged = not len(unsolved_columns)
        return Solution(support, coefficients, intercept, "float64", iterations, converged)

    return [solve_for_ridge(1 / C) for C in Cs]


def _select_sample(
    system: _LandmarkSystem,
    row_order: np.ndarray,
    dataset: DistributedDataset | None,
    runtime: Runtime,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the preconditioner, and weights with which they represent all rows."""
    n_landmarks = len(system.landmarks)
    # If kernel entries are expensive, preconditioning with all rows costs less than the passes
    # that it saves, unless a cluster runs the passes in parallel.
    entry_work = tiles.estimate_work_per_entry(system.landmarks.prepare_inputs())
    sample = row_order
    if runtime.cluster or 12 * entry_work <= n_landmarks:
        ratio = DISTRIBUTED_ROWS_PER_LANDMARK if dataset else SAMPLE_ROWS_PER_LANDMARK
        sample = row_order[: ratio * n_landmarks]
    weights = system.weights[sample]
    if dataset or len(sample) < len(row_order):
        total_weight = dataset.total_weight if dataset else system.weights.sum()
        if dataset:
            weights *= total_weight / dataset.n_rows / weights.mean()
        other_weight = total_weight - weights[:n_landmarks].sum()
        weights[n_landmarks:] *= other_weight / weights[n_landmarks:].sum()
    return sample, weights


def _make_projector(
    system: _LandmarkSystem, dataset: DistributedDataset | None, runtime: Runtime
) -> Callable[["DeviceArray | None"], DeviceArray]:
    """Return a function that sums `_project_blocks` over all rows, local or distributed."""
    gram, landmarks, targets, weights = system
    work = (
        tiles.estimate_work_per_entry(landmarks.prepare_inputs()) * len(landmarks) * len(gram)
    )
    if not (dataset or runtime.cluster):
        return partial(runtime.sum_over_parts, _project_blocks, system, work=work)
    landmarks = landmarks.detach_rows()
    if dataset:
        return lambda vectors: runtime.backend.copy_to_device(
            dataset.sum_over_partitions(_project_partition, (landmarks, vectors), runtime)
        )
    # Each chunk includes the landmarks, so it must be several times their size.
    max_chunk_rows = max(
        4 * len(landmarks), int(CHUNK_BYTES / gram.rows.estimate_row_bytes("float64"))
    )
    chunk_slices = split_range(
        len(gram), min(max_chunk_rows, -(-len(gram) // runtime.parallelism))
    )

    def make_chunk(index: int) -> _LandmarkSystem:
        rows = np.arange(chunk_slices[index].start, chunk_slices[index].stop)
        return _LandmarkSystem(
            gram.select_rows(rows).detach_rows(), landmarks, targets[rows], weights[rows]
        )

    return partial(
        runtime.sum_over_parts,
        _project_blocks,
        LazyShards(make_chunk, len(chunk_slices)),
        work=work,
    )


def _project_partition(
    shared_arguments: tuple[Gram, "DeviceArray | None"], rows: PartitionRows, runtime: Runtime
) -> np.ndarray:
    landmarks, vectors = shared_arguments
    scaled_rows = ScaledRows(rows.X, landmarks.rows.scaling, rows.indices)
    system = _LandmarkSystem(
        replace(landmarks, rows=scaled_rows, cached_inputs=None), landmarks, *rows[2:]
    )
    return runtime.backend.copy_to_host(_project_blocks(system, (ALL, vectors), runtime))


def _project_blocks(
    system: _LandmarkSystem, task: tuple[slice, "DeviceArray | None"], runtime: Runtime
) -> DeviceArray:
    """Return the contribution of some blocks to ``B.T W B vectors`` (``B.T W y`` for None)."""
    gram, landmarks, targets, weights = system
    block_slice, vectors = task
    backend = runtime.backend
    landmark_inputs = landmarks.prepare_inputs()
    n_outputs = (targets if vectors is None else vectors).shape[1]
    projection = backend.allocate_zeros((n_outputs, len(landmark_inputs)))
    tile_row_count = max(32, backend.tile_size**2 // len(landmark_inputs))
    values_per_row = gram.rows.row_width + gram.stack.bytes_per_point // 8
    for block in split_rows(len(gram), values_per_row, 4 * backend.tile_size)[block_slice]:
        block_inputs = gram.prepare_inputs(block)
        block_weights = backend.copy_to_device(weights[block, None])
        block_targets = backend.copy_to_device(targets[block])
        for rows in split_range(len(block_inputs), tile_row_count):
            raise_if_cancelled()
            tile = tiles.compute_tile(block_inputs[rows], landmark_inputs)
            values = block_targets[rows] if vectors is None else tile @ vectors
            projection += (block_weights[rows] * values).T @ tile
    return projection.T


def _factorize_normal_equations(
    system: _LandmarkSystem,
    sample_indices: np.ndarray,
    weights: np.ndarray,
    ridge: float,
    runtime: Runtime,
) -> tuple[CholeskyFactor, DeviceArray]:
    """Return the Cholesky factor and the right-hand side for the weighted `sample_indices`."""
    landmarks = system.landmarks
    n_landmarks = len(system.landmarks)
    backend = runtime.backend
    row_slices = split_panel_rows(n_landmarks, runtime)[::-1]
    panels = {
        rows.start: ridge * landmarks.compute_block(rows, slice(0, rows.stop), runtime)
        for rows in row_slices
    }
    right_hand_side = backend.allocate_zeros((n_landmarks, system.targets.shape[1]))

    def accumulate_panel(block: DeviceArray, targets: DeviceArray, rows: slice) -> None:
        panel = panels[rows.start]
        right_hand_side[rows] += block[rows] @ targets
        for columns in row_slices:
            if columns.start <= rows.start:
                panel[:, columns] += block[rows] @ block[columns].T

    with runtime.track_progress("Preconditioning", len(sample_indices)) as advance_progress:
        for sample_slice in split_range(len(sample_indices), BLOCK_ROWS):
            rows = sample_indices[sample_slice]
            sqrt_weights = np.sqrt(weights[sample_slice])
            block = tiles.compute_matrix(
                landmarks.prepare_inputs(), system.gram.prepare_inputs(rows), runtime
            )
            block *= backend.copy_to_device(sqrt_weights)
            targets = backend.copy_to_device(system.targets[rows] * sqrt_weights[:, None])
            runtime.map(
                partial(accumulate_panel, block, targets),
                row_slices,
                n_landmarks * n_landmarks * len(rows) / 2,
            )
            advance_progress(len(rows))
    diagonal = np.concatenate(
        [
            backend.copy_to_host(panels[rows.start][:, rows]).diagonal()
            for rows in row_slices[::-1]
        ]
    )
    # A landmark at the origin can produce a zero row, for which any positive pivot is valid.
    zero_row_ridge = (diagonal == 0).astype(np.float64)
    factor = CholeskyFactor(
        lambda rows: backend.clone_array(panels[rows.start]),
        diagonal,
        zero_row_ridge,
        MIN_RELATIVE_PIVOT,
        runtime,
    )
    return factor, right_hand_side
