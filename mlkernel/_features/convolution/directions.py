"""Whitening and normalization of patches, and the arc-cosine kernel between unit rows.

The general tile code propagates norms and corrects small angles in separate passes. A patch has
so few values that those passes would cost more than the matrix product, so one pass is used.
"""

import math

import numpy as np

from ..._layers.degree_steps import build_degree_step
from ..._layers.primitives import Step, apply_distance_map, cast_like
from ..._utils.compile import compile_loop, compile_reduction


def whiten_patches(patches: np.ndarray, whitening: np.ndarray, bias: float) -> np.ndarray:
    """Return `patches @ whitening` for centered patches, with `bias` as an extra column."""
    rows = np.empty((len(patches), len(whitening) + 1), patches.dtype)
    np.matmul(patches, whitening, out=rows[:, :-1])
    rows[:, -1] = bias
    return rows


def compute_patch_kernel(
    directions: np.ndarray,
    landmarks: np.ndarray,
    degree: float,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the normalized arc-cosine kernel between two sets of unit rows."""
    values = np.matmul(directions, landmarks.T, out=out)
    scalar_type: type = values.dtype.type
    _apply_step_to_cosines(build_degree_step(degree, scalar_type), values.reshape(-1))
    return values


@compile_reduction
def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale `rows` to unit norm in place, and return their original norms."""
    norms = np.empty(len(rows))
    for i in range(len(rows)):
        squared_norm = 0.0
        for j in range(rows.shape[1]):
            squared_norm += np.float64(rows[i, j]) * np.float64(rows[i, j])
        norms[i] = math.sqrt(squared_norm)
        inverse_norm = rows.dtype.type(1 / norms[i])
        for j in range(rows.shape[1]):
            rows[i, j] *= inverse_norm
    return norms


@compile_loop
def _apply_step_to_cosines(step: Step, cosines: np.ndarray) -> None:
    for i in range(cosines.size):
        one = cast_like(cosines[i], 1)
        cosines[i] = one - apply_distance_map(step, abs(one - cosines[i]), (), ())
