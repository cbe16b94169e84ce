"""Unsupervised fitting of a stage to a sample of patches."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ..._inputs.pixels import clip_outlier_pixels
from ..._runtime.runtime import Runtime
from ..._utils.arrays import split_range
from .directions import compute_patch_kernel, normalize_rows, whiten_patches
from .embedding import Embedding
from .stage import Stage

# The first three values were selected on the validation rows of the benchmark data sets.
RETAINED_MEAN_FRACTION = 0.1  # factor applied to the mean of a pixel patch
WHITENING_RIDGE = 2e-3  # as a fraction of the patches' total variance
BIAS_VARIANCE = 0.1  # as a fraction of the whitened patches' mean squared norm
LANDMARK_RIDGE = 1e-4  # limits the amplification of float32 rounding error in the features
K_MEANS_ITERATIONS = 6
PATCHES_PER_BLOCK = 512  # bounds the size of the float64 temporaries


def fit_embedding(
    stage: Stage,
    patches: np.ndarray,
    n_channels: int | None,
    rng: np.random.RandomState,
    runtime: Runtime,
) -> Embedding:
    """Fit a stage to flattened patches of pixels, or of features if `n_channels` is None."""
    if n_channels:
        patches = clip_outlier_pixels(patches.reshape(-1, n_channels)).reshape(patches.shape)
    first_indices, counts = _count_distinct_patches(patches)
    frequencies = counts / len(patches)
    # A constant column must be centered exactly, or whitening would amplify its rounding error.
    is_varying = patches.min(axis=0) < patches.max(axis=0)
    center = np.where(is_varying, patches.mean(axis=0, dtype=np.float64), patches[0])
    whitening = _compute_whitening_matrix(patches, center, n_channels)
    rows = np.empty((len(first_indices), len(center) + 1), patches.dtype)
    for block in split_range(len(rows), PATCHES_PER_BLOCK):
        rows[block] = whiten_patches(patches[first_indices[block]] - center, whitening, 0)
    squared_norms = np.einsum("ij,ij->i", rows, rows)
    rows[:, -1] = bias = float(np.sqrt(BIAS_VARIANCE * frequencies @ squared_norms)) or 1.0
    norms = normalize_rows(rows)
    # Weighting by norm concentrates the landmarks on high-contrast patches.
    weights = frequencies * norms
    landmarks = _fit_spherical_k_means(rows, weights, stage.n_landmarks, rng, runtime)
    landmarks = landmarks.astype(np.float64)
    normalize_rows(landmarks)  # again in float64, to remove float32 rounding error
    gram = compute_patch_kernel(landmarks, landmarks, stage.degree)
    projection = _compute_inverse_square_root(gram, LANDMARK_RIDGE)
    stage = replace(stage, n_landmarks=len(landmarks))
    return Embedding(stage, center, whitening, bias, landmarks, projection)


def estimate_fit_bytes(n_patches: int, n_values: int, n_landmarks: int, dtype: str) -> int:
    """Return an upper bound on the bytes that `fit_embedding` uses, including its patches."""
    matrix_order = max(n_values, min(n_landmarks, n_patches))
    row_bytes = 2 * n_patches * n_values * np.dtype(dtype).itemsize
    entry_count = 10 * n_patches + 5 * matrix_order**2 + 3 * PATCHES_PER_BLOCK * matrix_order
    return row_bytes + 8 * entry_count


def _count_distinct_patches(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each distinct patch's first occurrence, and its count.

    Duplicate patches, such as blank ones, would give duplicate landmarks.
    """
    hashes = [hash(patch.tobytes()) for patch in patches]
    first_indices, counts = np.unique(hashes, return_index=True, return_counts=True)[1:]
    order = first_indices.argsort()  # the order of the hashes differs between processes
    return first_indices[order], counts[order]


def _compute_whitening_matrix(
    patches: np.ndarray, center: np.ndarray, n_channels: int | None
) -> np.ndarray:
    """Return the matrix that whitens centered patches.

    For pixels (`n_channels` is not None), it first scales each channel to unit variance and
    multiplies the mean of the patch by RETAINED_MEAN_FRACTION.
    """
    max_deviations = np.maximum(patches.max(axis=0) - center, center - patches.min(axis=0))
    if not max_deviations.any():
        return np.eye(len(center))
    mean_fraction = RETAINED_MEAN_FRACTION if n_channels else 1
    scales = (
        _compute_channel_scales(patches, center, max_deviations, n_channels)
        if n_channels
        else max_deviations.max()
    )
    covariance = np.zeros((len(center), len(center)))
    for block in split_range(len(patches), PATCHES_PER_BLOCK):
        scaled = (patches[block] - center) / scales  # so that no square overflows
        scaled -= (1 - mean_fraction) * scaled.mean(axis=1, keepdims=True)
        covariance += scaled.T @ scaled
    covariance /= len(patches)
    whitening = _compute_inverse_square_root(covariance, WHITENING_RIDGE * covariance.trace())
    whitening -= (1 - mean_fraction) * whitening.mean(axis=0)
    return whitening / np.reshape(scales, (-1, 1))


def _compute_channel_scales(
    patches: np.ndarray, center: np.ndarray, max_deviations: np.ndarray, n_channels: int
) -> np.ndarray:
    """Return, for each value in a patch, the standard deviation of its channel."""
    channel_max_deviation = max_deviations.reshape(-1, n_channels).max(axis=0)
    channel_max_deviation[channel_max_deviation == 0] = 1
    squared_sums = np.zeros(n_channels)
    for block in split_range(len(patches), PATCHES_PER_BLOCK):
        pixels = (patches[block] - center).reshape(-1, n_channels) / channel_max_deviation
        squared_sums += np.square(pixels).sum(axis=0)
    relative_std = np.sqrt(squared_sums * n_channels / patches.size)
    channel_std = channel_max_deviation * np.where(relative_std > 0, relative_std, 1)
    return np.tile(channel_std, len(center) // n_channels)


def _compute_inverse_square_root(matrix: np.ndarray, ridge: float) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors / np.sqrt(eigenvalues + ridge)) @ eigenvectors.T


def _fit_spherical_k_means(
    directions: np.ndarray,
    weights: np.ndarray,
    n_landmarks: int,
    rng: np.random.RandomState,
    runtime: Runtime,
) -> np.ndarray:
    """Return the centers of weighted spherical k-means, as unit rows."""
    n_directions = len(directions)
    if n_directions <= n_landmarks:
        return directions
    probabilities = weights / weights.sum()
    initial_indices = rng.choice(n_directions, n_landmarks, replace=False, p=probabilities)
    landmarks = directions[initial_indices]
    weights = weights.astype(directions.dtype)

    def assign_clusters(block: slice) -> np.ndarray:
        return (directions[block] @ landmarks.T).argmax(axis=1)

    blocks = split_range(n_directions, PATCHES_PER_BLOCK)
    for _ in range(K_MEANS_ITERATIONS):
        assignments = runtime.map(assign_clusters, blocks, n_directions * landmarks.size)
        entries = weights, (np.concatenate(assignments), np.arange(n_directions))
        sums = sparse.csr_array(entries, shape=(n_landmarks, n_directions)) @ directions
        norms = np.linalg.norm(sums, axis=1, keepdims=True)
        np.divide(sums, norms, out=landmarks, where=norms > 0)
    return landmarks
