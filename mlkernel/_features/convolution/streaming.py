"""Batched processing of images by a `StageNetwork`, within the memory budget."""

import math

import numpy as np
from sklearn.utils.random import sample_without_replacement

from ..._runtime.runtime import Runtime
from ..._utils import memory
from ..._utils.arrays import split_range
from .embedding import StageNetwork
from .learning import estimate_fit_bytes
from .patches import extract_patches
from .stage import Stage, compute_stage_geometry

BATCH_BYTES = 4e6  # larger batches exceed the CPU cache; smaller ones add Python overhead
SAMPLE_IMAGE_COUNT = 1000
SAMPLE_PATCH_COUNT = 20_000
PATCHES_PER_LANDMARK = 20


def embed_images(network: StageNetwork, images: np.ndarray, runtime: Runtime) -> np.ndarray:
    """Return the flattened features of each image, with shape (n_images, n_features_out)."""
    out = memory.allocate_result(
        (len(images), math.prod(network.output_shape)),
        network.dtype,
        "Transform fewer images at a time, pass X as float32, or increase pooling.",
    )

    def transform_batch(batch: slice) -> None:
        out[batch] = network(images[batch]).reshape(-1, out.shape[1])

    batches, runtime = _plan_batches(network, len(images), runtime)
    work = network.operations_per_image * len(images)
    runtime.map(transform_batch, batches, work, "Transforming")
    return out


def sample_patches(
    stage: Stage,
    network: StageNetwork,
    images: np.ndarray,
    rng: np.random.RandomState,
    runtime: Runtime,
) -> np.ndarray:
    """Return random patches of the output of `network`, for fitting the next `stage`.

    The sample does not depend on the thread count or the memory budget.
    """
    geometry = compute_stage_geometry(stage, network.output_shape)
    n_positions = math.prod(geometry.position_shape)
    n_values = math.prod(geometry.patch_shape)
    requested_count = max(SAMPLE_PATCH_COUNT, PATCHES_PER_LANDMARK * stage.n_landmarks)
    max_image_count = max(SAMPLE_IMAGE_COUNT, requested_count // n_positions)
    image_indices = _sample_sorted_indices(len(images), max_image_count, rng)
    n_images = len(image_indices)
    patch_indices = _sample_sorted_indices(n_images * n_positions, requested_count, rng)
    required_bytes = estimate_fit_bytes(
        len(patch_indices), n_values, stage.n_landmarks, network.dtype
    )
    runtime.reserve_memory(required_bytes, f"Fitting {stage!r}", ", or decrease n_landmarks")
    out = np.empty((len(patch_indices), n_values), network.dtype)
    zero_center = np.zeros(n_values, network.dtype)

    def extract_batch_patches(batch: slice) -> None:
        offset = batch.start * n_positions
        rows = slice(*patch_indices.searchsorted([offset, batch.stop * n_positions]))
        feature_maps = network(images[image_indices[batch]])
        batch_indices = patch_indices[rows] - offset
        out[rows] = extract_patches(feature_maps, geometry, batch_indices, zero_center)

    batches, runtime = _plan_batches(network, n_images, runtime, out.nbytes)
    runtime.map(extract_batch_patches, batches, network.operations_per_image * n_images)
    return out


def _sample_sorted_indices(
    population_size: int, max_count: int, rng: np.random.RandomState
) -> np.ndarray:
    sample_size = min(population_size, max_count)
    return np.sort(sample_without_replacement(population_size, sample_size, random_state=rng))


def _plan_batches(
    network: StageNetwork, n_images: int, runtime: Runtime, reserved_bytes: int = 0
) -> tuple[list[slice], Runtime]:
    """Return the batch slices, and a runtime limited to the threads whose batches fit."""
    reserved_bytes += network.constant_bytes
    batch_size = max(1, int(BATCH_BYTES / network.image_bytes))
    bytes_per_thread = batch_size * network.image_bytes + network.block_bytes
    if not runtime.can_allocate(reserved_bytes + bytes_per_thread):
        batch_size = 1
        bytes_per_thread = network.image_bytes + network.block_bytes
    remaining_runtime = runtime.reserve_memory(
        reserved_bytes,
        f"One image of shape {network.input_shape}",
        bytes_per_thread=bytes_per_thread,
    )
    return split_range(n_images, batch_size), remaining_runtime
