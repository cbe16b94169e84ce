"""Gaussian pooling, one axis at a time."""

import math
from functools import lru_cache

import numpy as np

from ..._utils.compile import compile_loop
from .stage import Pair

WINDOW_STD = 0.5  # of the Gaussian window, in units of the output cell spacing
WINDOW_RADIUS = 1.5  # truncation radius, in the same units


def pool_feature_maps(feature_maps: np.ndarray, factors: Pair) -> np.ndarray:
    """Downsample the height and width of (images, height, width, channels) by `factors`."""
    for axis, factor in enumerate(factors, start=1):
        if factor > 1:
            leading_shape = feature_maps.shape[:axis]
            axis_length, *trailing_shape = feature_maps.shape[axis:]
            indices, weights = _compute_pooling_windows(axis_length, factor, feature_maps.dtype)
            sequences = feature_maps.reshape(math.prod(leading_shape), axis_length, -1)
            pooled_shape = len(sequences), len(indices), sequences.shape[2]
            pooled = np.zeros(pooled_shape, feature_maps.dtype)
            _accumulate_windows(sequences, indices, weights, pooled)
            feature_maps = pooled.reshape(*leading_shape, len(indices), *trailing_shape)
    return feature_maps


@lru_cache(maxsize=32)
def _compute_pooling_windows(
    axis_length: int, factor: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return each output cell's input indices and weights; cells are centered on the axis."""
    n_cells = math.ceil(axis_length / factor)
    centers = (np.arange(n_cells)[:, None] - (n_cells - 1) / 2) * factor + (axis_length - 1) / 2
    window_length = int(2 * WINDOW_RADIUS * factor) + 1
    indices = np.ceil(centers - WINDOW_RADIUS * factor) + np.arange(window_length)
    distances = abs(indices - centers) / factor
    is_inside = (distances <= WINDOW_RADIUS) & (indices >= 0) & (indices < axis_length)
    weights = np.where(is_inside, np.exp(-0.5 * (distances / WINDOW_STD) ** 2), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    return indices.astype(np.intp), weights.astype(dtype)


@compile_loop
def _accumulate_windows(
    sequences: np.ndarray, indices: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for i in range(out.shape[0]):
        for cell_index in range(out.shape[1]):
            for k in range(indices.shape[1]):
                index = indices[cell_index, k]
                weight = weights[cell_index, k]
                if weight:  # an out-of-bounds index has weight 0
                    for j in range(out.shape[2]):
                        out[i, cell_index, j] += weight * sequences[i, index, j]
