"""Extraction of patches from images."""

import numpy as np

from ..._utils.compile import compile_loop
from .stage import StageGeometry


def extract_patches(
    images: np.ndarray, geometry: StageGeometry, indices: np.ndarray, center: np.ndarray
) -> np.ndarray:
    """Return the patches at `indices`, minus `center`, as flattened rows.

    `indices` are flat indices into the (image, row, column) positions, in C order.
    """
    image_rows = images.reshape(*images.shape[:2], -1)
    centers = center.reshape(geometry.patch_shape[0], -1)
    patches = np.empty((len(indices), *centers.shape), images.dtype)
    n_channels = images.shape[3]
    _copy_patches(image_rows, *geometry.position_shape, n_channels, indices, centers, patches)
    return patches.reshape(len(indices), len(center))


@compile_loop
def _copy_patches(
    image_rows: np.ndarray,
    n_position_rows: int,
    n_position_columns: int,
    n_channels: int,
    indices: np.ndarray,
    centers: np.ndarray,
    out: np.ndarray,
) -> None:
    n_positions = n_position_rows * n_position_columns
    for patch_index in range(len(indices)):
        image_index, position_index = divmod(indices[patch_index], n_positions)
        row, column = divmod(position_index, n_position_columns)
        # With an unsigned index numba omits its negative-index check, so the loop vectorizes.
        start = np.uintp(column * n_channels)
        for i in range(out.shape[1]):
            for j in range(out.shape[2]):
                value = image_rows[image_index, row + i, start + np.uintp(j)]
                out[patch_index, i, j] = value - centers[i, j]
