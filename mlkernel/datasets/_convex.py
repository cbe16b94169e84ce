"""A generator of convex and non-convex regions."""

import numpy as np
from scipy import fft
from sklearn.utils import check_random_state, gen_batches

from ._dataset import N_PIXELS, SIDE_LENGTH, Seed, make_balanced_labels

_PIXEL_INDICES = np.arange(SIDE_LENGTH)
# Images per batch; bounds the size of the temporary arrays.
_BATCH_SIZE = 2048


def make_convex(
    n_samples: int = 8000, *, random_state: Seed = None
) -> tuple[np.ndarray, np.ndarray]:
    """Generate white regions on black, convex or not.

    A convex region is an intersection of random half-planes. A non-convex one is a
    union of two to four smaller such regions, with a black pixel midway between two
    white ones. Both classes have about the same fraction of white pixels.

    Parameters
    ----------
    n_samples : int, default=8000
        The number of images, half of each class.
    random_state : int or RandomState, optional
        The seed, for reproducible images.

    Returns
    -------
    X : ndarray of shape (n_samples, 784)
        float32 pixels, 0 or 1.
    y : ndarray of shape (n_samples,)
        1 for convex, 0 for not.

    Examples
    --------
    >>> from mlkernel.datasets import make_convex
    >>> X, y = make_convex(100, random_state=0)
    >>> X.shape, int(y.sum())
    ((100, 784), 50)
    """
    rng = check_random_state(random_state)
    y = make_balanced_labels(n_samples, rng)
    X = np.empty((n_samples, SIDE_LENGTH, SIDE_LENGTH), np.float32)
    for batch in gen_batches(n_samples, _BATCH_SIZE):
        is_convex = y[batch] == 1
        n_cuts = rng.geometric(0.195, is_convex.sum())
        X[batch][is_convex] = _make_convex_regions(n_cuts, 20, rng)
        X[batch][~is_convex] = _make_non_convex_regions(np.sum(~is_convex), rng)
    return X.reshape(n_samples, N_PIXELS), y


def _make_non_convex_regions(n_regions: int, rng: np.random.RandomState) -> np.ndarray:
    unions = np.empty((n_regions, SIDE_LENGTH, SIDE_LENGTH), bool)
    pending = np.arange(n_regions)
    while len(pending):
        n_parts = rng.randint(2, 5, len(pending))
        parts = _make_convex_regions(rng.geometric(0.07, n_parts.sum()), 11, rng)
        unions[pending] = np.logical_or.reduceat(parts, n_parts.cumsum() - n_parts)
        pending = pending[~_has_black_midpoint(unions[pending])]
    return unions


def _has_black_midpoint(regions: np.ndarray) -> np.ndarray:
    """Return a mask of the regions that have a black pixel midway between two white ones."""
    # Convolving a region with itself counts, at 2p, the white pairs with midpoint p.
    spectra = fft.rfft2(regions.astype(np.float32), s=(2 * SIDE_LENGTH, 2 * SIDE_LENGTH))
    n_pairs = fft.irfft2(spectra * spectra)[:, ::2, ::2]
    return ((n_pairs > 0.5) & ~regions).any(axis=(1, 2))


def _make_convex_regions(
    n_cuts: np.ndarray, min_area: int, rng: np.random.RandomState
) -> np.ndarray:
    """Cut full squares `n_cuts` times each, stopping before an area falls below `min_area`.

    A convex region is stored as the start and exclusive stop column of each of its rows,
    which makes a cut 28 times cheaper than on pixels.
    """
    start = np.zeros((len(n_cuts), SIDE_LENGTH), int)
    stop = np.full_like(start, SIDE_LENGTH)
    active = np.arange(len(n_cuts))
    for cut_index in range(n_cuts.max(initial=0)):
        active = active[n_cuts[active] > cut_index]
        new_start, new_stop = _cut_regions(start[active], stop[active], rng)
        is_large_enough = (new_stop - new_start).sum(axis=1) >= min_area
        active = active[is_large_enough]
        start[active] = new_start[is_large_enough]
        stop[active] = new_stop[is_large_enough]
    return (start[..., None] <= _PIXEL_INDICES) & (stop[..., None] > _PIXEL_INDICES)


def _cut_regions(
    start: np.ndarray, stop: np.ndarray, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Cut each region along a line through a random point; keep the larger side."""
    region_indices = np.arange(len(start))
    cumulative_areas = (stop - start).cumsum(axis=1)
    area_offset = rng.uniform(0, cumulative_areas[:, -1])
    row = (cumulative_areas <= area_offset[:, None]).sum(axis=1)
    distance_to_stop = cumulative_areas[region_indices, row] - area_offset
    column = stop[region_indices, row] - distance_to_stop - 0.5
    row_coordinate = row + rng.uniform(-0.5, 0.5, len(start))
    slope = np.tan(rng.uniform(0, np.pi, len(start)))
    crossings = column[:, None] + slope[:, None] * (_PIXEL_INDICES - row_coordinate[:, None])
    split_columns = np.ceil(crossings).clip(start, stop).astype(int)
    keep_left = (2 * (split_columns - start).sum(axis=1) > cumulative_areas[:, -1])[:, None]
    return np.where(keep_left, start, split_columns), np.where(keep_left, split_columns, stop)
