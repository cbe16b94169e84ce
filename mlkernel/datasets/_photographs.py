"""Random patches of photographs."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from scipy.ndimage import uniform_filter

from ._dataset import N_PIXELS, SIDE_LENGTH, DirectoryPath

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# At a modern camera's full resolution, a patch would contain only noise.
_MAX_SIDE_LENGTH = 640
# A background patch of lower variance would not make an image harder to classify.
_MIN_VARIANCE = 0.01


def sample_photograph_patches(
    n_patches: int, directory: DirectoryPath | None, rng: np.random.RandomState
) -> np.ndarray:
    """Sample flattened uint8 patches uniformly from those with variance > _MIN_VARIANCE."""
    photographs = (
        _load_sample_photographs() if directory is None else _read_photographs(directory)
    )
    contrast_masks = [_has_contrast(photograph) for photograph in photographs]
    counts = np.array([np.count_nonzero(corners) for corners in contrast_masks])
    if not counts.any():
        raise ValueError(
            f"No {SIDE_LENGTH} x {SIDE_LENGTH} patch of the photographs in {directory} has a "
            f"variance above {_MIN_VARIANCE}. Use larger photographs, or ones with more "
            "contrast."
        )
    photograph_indices = rng.choice(len(photographs), n_patches, p=counts / counts.sum())
    patches = np.empty((n_patches, SIDE_LENGTH, SIDE_LENGTH), np.uint8)
    for photograph_index in np.unique(photograph_indices):
        patch_indices = np.flatnonzero(photograph_indices == photograph_index)
        corners = np.argwhere(contrast_masks[photograph_index])
        top, left = corners[rng.randint(len(corners), size=len(patch_indices))].T
        windows = sliding_window_view(photographs[photograph_index], (SIDE_LENGTH, SIDE_LENGTH))
        patches[patch_indices] = windows[top, left]
    return patches.reshape(n_patches, N_PIXELS)


def _has_contrast(photograph: np.ndarray) -> np.ndarray:
    """Return a mask of the patches with variance > _MIN_VARIANCE, by top left corner."""
    pixels = photograph / 255
    variance = uniform_filter(pixels**2, SIDE_LENGTH) - uniform_filter(pixels, SIDE_LENGTH) ** 2
    interior = slice(SIDE_LENGTH // 2, 1 - SIDE_LENGTH // 2)
    return variance[interior, interior] > _MIN_VARIANCE


def _load_sample_photographs() -> list[np.ndarray]:
    from sklearn.datasets import load_sample_images

    images = load_sample_images().images
    return [_convert_to_grayscale(Image.fromarray(pixels)) for pixels in images]


def _read_photographs(directory: DirectoryPath) -> list[np.ndarray]:
    visible_paths = Path(directory).expanduser().glob("[!.]*")
    paths = sorted(path for path in visible_paths if path.suffix.lower() in _SUFFIXES)
    if not paths:
        raise FileNotFoundError(
            f"{directory} is not a directory with photographs ({', '.join(_SUFFIXES)}). "
            "Pass one that has some, or photographs=None to use scikit-learn's samples."
        )
    return [_read_photograph(path) for path in paths]


def _read_photograph(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            return _convert_to_grayscale(ImageOps.exif_transpose(image))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{path} is not a readable image ({error}). Replace or remove it."
        ) from error


def _convert_to_grayscale(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit pixels, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("L")
    image.thumbnail((_MAX_SIDE_LENGTH, _MAX_SIDE_LENGTH))
    return np.asarray(image)
