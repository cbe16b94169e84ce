"""Transformations that make images harder to classify: noise, photographs and rotation."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import map_coordinates
from sklearn.utils import check_array, check_random_state, gen_batches

from ._dataset import N_PIXELS, SIDE_LENGTH, DirectoryPath, Seed
from ._photographs import sample_photograph_patches

# Images per batch; keeps the float64 temporaries small enough for the CPU cache.
_BATCH_SIZE = 256


def add_noise(X: ArrayLike, *, random_state: Seed = None) -> np.ndarray:
    """Add a background of uniform noise to images, as in mnist-back-rand.

    Each pixel becomes the maximum of itself and a uniform random value between 0 and 1.

    Parameters
    ----------
    X : array-like of shape (n_samples, 784)
        Light figures on black, with pixels between 0 and 1.
    random_state : int or RandomState, optional
        The seed, for reproducible noise.

    Returns
    -------
    ndarray of shape (n_samples, 784)
        New images: float32 if X is, else float64.

    Examples
    --------
    >>> from mlkernel.datasets import add_noise, make_rectangles
    >>> X, _ = make_rectangles(10, random_state=0)
    >>> bool((add_noise(X, random_state=0) >= X).all())
    True
    """
    images = _check_and_copy_images(X)
    rng = check_random_state(random_state)
    for batch in gen_batches(len(images), _BATCH_SIZE):
        images[batch] = np.maximum(images[batch], rng.random(images[batch].shape))
    return images


def add_photographs(
    X: ArrayLike, *, photographs: DirectoryPath | None = None, random_state: Seed = None
) -> np.ndarray:
    """Add a background of photograph patches to images, as in mnist-back-image.

    Each image becomes the pixelwise maximum of itself and a random grayscale patch whose
    variance is above 0.01.

    Parameters
    ----------
    X : array-like of shape (n_samples, 784)
        Light figures on black, with pixels between 0 and 1.
    photographs : path-like, optional
        A directory of image files. By default, scikit-learn's two sample photographs.
    random_state : int or RandomState, optional
        The seed, for reproducible patches.

    Returns
    -------
    ndarray of shape (n_samples, 784)
        New images: float32 if X is, else float64.

    Examples
    --------
    >>> from mlkernel.datasets import add_photographs, make_rectangles
    >>> X, _ = make_rectangles(10, random_state=0)
    >>> add_photographs(X, random_state=0).shape
    (10, 784)
    """
    images = _check_and_copy_images(X)
    rng = check_random_state(random_state)
    patches = sample_photograph_patches(len(images), photographs, rng)
    for batch in gen_batches(len(images), _BATCH_SIZE):
        images[batch] = np.maximum(images[batch], patches[batch] / 255)
    return images


def rotate(X: ArrayLike, *, random_state: Seed = None) -> np.ndarray:
    """Rotate each image about its center by a uniform random angle, as in mnist-rot.

    Pixels are interpolated bilinearly, and positions outside the input image are 0.

    Parameters
    ----------
    X : array-like of shape (n_samples, 784)
        Light figures on black, with pixels between 0 and 1.
    random_state : int or RandomState, optional
        The seed, for reproducible angles.

    Returns
    -------
    ndarray of shape (n_samples, 784)
        New images: float32 if X is, else float64.

    Examples
    --------
    >>> from mlkernel.datasets import make_rectangles, rotate
    >>> X, _ = make_rectangles(10, random_state=0)
    >>> rotate(X, random_state=0).shape
    (10, 784)
    """
    images = _check_and_copy_images(X)
    angles = check_random_state(random_state).uniform(0, 2 * np.pi, len(images))
    for batch in gen_batches(len(images), _BATCH_SIZE):
        images[batch] = _rotate_images(images[batch], angles[batch])
    return images


def _rotate_images(images: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Rotate images counterclockwise, stacked vertically into one array with zero padding."""
    margin = SIDE_LENGTH // 4  # Rotated corners extend less than this past the image.
    shape = SIDE_LENGTH, SIDE_LENGTH
    padded_images = np.pad(images.reshape(-1, *shape), [(0, 0), (margin,) * 2, (margin,) * 2])
    padded_side = padded_images.shape[-1]
    rows, columns = np.indices(shape).reshape(2, -1) - (SIDE_LENGTH - 1) / 2
    centers = (padded_side - 1) / 2 * (1 + 1j) + padded_side * np.arange(len(images))
    sources = centers[:, None] + np.exp(-1j * angles)[:, None] * (rows + 1j * columns)
    stacked_images = padded_images.reshape(-1, padded_side)
    rotated_images = map_coordinates(stacked_images, [sources.real, sources.imag], order=1)
    # Rounding can make the interpolation weights sum to over 1.
    return rotated_images.clip(0, 1)


def _check_and_copy_images(X: ArrayLike) -> np.ndarray:
    images = check_array(
        X, dtype=[np.float64, np.float32], order="C", copy=True, input_name="X"
    )
    if images.shape[1] != N_PIXELS:
        raise ValueError(
            f"X must have {N_PIXELS} columns, the pixels of {SIDE_LENGTH} x {SIDE_LENGTH} "
            f"images; got {images.shape[1]}."
        )
    if images.min() < 0 or images.max() > 1:
        raise ValueError(
            f"X must have pixels between 0 and 1; got {images.min():g} to "
            f"{images.max():g}. Divide 8-bit pixels by 255."
        )
    return images
