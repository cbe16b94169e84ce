"""Generators of tall and wide rectangles."""

import numpy as np
from sklearn.utils import check_random_state

from ._dataset import N_PIXELS, SIDE_LENGTH, DirectoryPath, Seed, make_balanced_labels
from ._photographs import sample_photograph_patches

_LONG_SIDE, _SHORT_SIDE = np.indices((SIDE_LENGTH + 1, SIDE_LENGTH + 1))


def make_rectangles(
    n_samples: int = 1200, *, random_state: Seed = None
) -> tuple[np.ndarray, np.ndarray]:
    """Generate white outlines of tall and wide rectangles on black.

    The sides are uniform in 4 to 28 pixels and differ by at least 3. The outline is
    one pixel thick, at a random position within the image.

    Parameters
    ----------
    n_samples : int, default=1200
        The number of images, half of each class.
    random_state : int or RandomState, optional
        The seed, for reproducible images.

    Returns
    -------
    X : ndarray of shape (n_samples, 784)
        float32 pixels, 0 or 1.
    y : ndarray of shape (n_samples,)
        1 for tall, 0 for wide.

    Examples
    --------
    >>> from mlkernel.datasets import make_rectangles
    >>> X, y = make_rectangles(100, random_state=0)
    >>> X.shape, int(y.sum())
    ((100, 784), 50)
    """
    rng = check_random_state(random_state)
    y = make_balanced_labels(n_samples, rng)
    start, stop = _sample_corners((_SHORT_SIDE >= 4) & (_LONG_SIDE - _SHORT_SIDE >= 3), y, rng)
    outline = _make_rectangle_masks(start, stop) & ~_make_rectangle_masks(start + 1, stop - 1)
    return outline.astype(np.float32), y


def make_rectangles_image(
    n_samples: int = 12000,
    *,
    photographs: DirectoryPath | None = None,
    random_state: Seed = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Generate tall and wide rectangles, with one photograph inside and one outside.

    The sides are at least 10 pixels and differ by at least 5, and the rectangle covers
    25% to 75% of the image. The difficulty of the task depends on the photographs.

    Parameters
    ----------
    n_samples : int, default=12000
        The number of images, half of each class.
    photographs : path-like, optional
        A directory of image files. By default, scikit-learn's two sample photographs.
    random_state : int or RandomState, optional
        The seed, for reproducible images.

    Returns
    -------
    X : ndarray of shape (n_samples, 784)
        float32 pixels between 0 and 1.
    y : ndarray of shape (n_samples,)
        1 for tall, 0 for wide.

    Examples
    --------
    >>> from mlkernel.datasets import make_rectangles_image
    >>> X, y = make_rectangles_image(100, random_state=0)
    >>> X.shape, int(y.sum())
    ((100, 784), 50)
    """
    rng = check_random_state(random_state)
    y = make_balanced_labels(n_samples, rng)
    area_fraction = _LONG_SIDE * _SHORT_SIDE / N_PIXELS
    is_size_allowed = (
        (_SHORT_SIDE >= 10)
        & (_LONG_SIDE - _SHORT_SIDE >= 5)
        & (area_fraction >= 0.25)
        & (area_fraction <= 0.75)
    )
    rectangles = _make_rectangle_masks(*_sample_corners(is_size_allowed, y, rng))
    inside, outside = np.split(sample_photograph_patches(2 * n_samples, photographs, rng), 2)
    return np.divide(np.where(rectangles, inside, outside), 255, dtype=np.float32), y


def _sample_corners(
    is_size_allowed: np.ndarray, is_tall: np.ndarray, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Sample start and exclusive stop corners, with sides in `is_size_allowed[long, short]`."""
    allowed_sizes = np.argwhere(is_size_allowed)
    sizes = allowed_sizes[rng.randint(len(allowed_sizes), size=len(is_tall))]
    sizes = np.where(is_tall[:, None], sizes, sizes[:, ::-1])
    start = rng.randint(SIDE_LENGTH - sizes + 1)
    return start, start + sizes


def _make_rectangle_masks(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    pixel_indices = np.arange(SIDE_LENGTH)
    axis_masks = (start[..., None] <= pixel_indices) & (pixel_indices < stop[..., None])
    return (axis_masks[:, 0, :, None] & axis_masks[:, 1, None, :]).reshape(-1, N_PIXELS)
