"""Image scaling: the same map at every position, which preserves the spatial structure."""

import numpy as np

from .._utils.arrays import compute_safe_reciprocal
from .duplicates import hash_rows
from .moments import Moments, compute_moments
from .quantiles import find_rows_at_levels, make_uniform_levels
from .scaling import Scaling, compute_clipping_limits
from .table import ColumnKind, Features, Table, get_dense_rows

# A channel is clipped to [low, high], its TAIL_FRACTION and 1 - TAIL_FRACTION quantiles, if a
# value is over OUTLIER_FACTOR * (high - low) outside. A large factor preserves bright objects.
OUTLIER_FACTOR = 1000
TAIL_FRACTION = 1e-3
SAMPLE_VALUE_COUNT = 2**17


def fit_pixel_scaling(X: Features, weights: np.ndarray, n_channels: int) -> Scaling:
    """Fit the map under which each channel has mean 0 and variance 1, over all positions."""
    if isinstance(X, Table) and (
        non_numeric_kinds := set(X.kinds) - {ColumnKind.NUMBERS, ColumnKind.EMPTY}
    ):
        raise ValueError(
            f"An image's pixels must be numbers, but X has {min(non_numeric_kinds)}."
        )
    moments = _compute_robust_moments(X, weights, n_channels)
    low = moments.low.reshape(-1, n_channels).min(axis=0)
    high = moments.high.reshape(-1, n_channels).max(axis=0)
    means = moments.mean.reshape(-1, n_channels)
    stds = moments.std.reshape(-1, n_channels)
    mean = means.mean(axis=0)
    half_range = high / 2 - low / 2
    divisor = np.where(half_range > 0, half_range, 1)  # so that the squares cannot overflow
    variance = ((stds / divisor) ** 2 + ((means - mean) / divisor) ** 2).mean(axis=0)
    factor = compute_safe_reciprocal(half_range * np.sqrt(variance))
    limits = compute_clipping_limits(low, high)
    mean, factor, limits = (np.tile(array, len(means)) for array in (mean, factor, limits))
    return Scaling(False, mean, factor, limits=limits)


def clip_outlier_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels`, of shape (n_pixels, n_channels), or a copy with outliers clipped."""
    clipped = pixels
    for channel, values in enumerate(pixels.T):
        if len(values := values[~np.isnan(values)]):
            low, high = np.quantile(
                values, [TAIL_FRACTION, 1 - TAIL_FRACTION], method="nearest"
            )
            scaled_excess = (values.clip(low, high) / 2 - values / 2) / OUTLIER_FACTOR
            if low < high and abs(scaled_excess).max() > high / 2 - low / 2:
                clipped = clipped.copy()
                clipped[:, channel] = clipped[:, channel].clip(low, high)
    return clipped


def _compute_robust_moments(X: Features, weights: np.ndarray, n_channels: int) -> Moments:
    """Return the moments of X or, if it has outlier pixels, those of a clipped sample."""
    moments = compute_moments(X, weights / weights.sum())
    order = hash_rows(X).argsort()
    sample_size = max(4, SAMPLE_VALUE_COUNT // X.shape[1])
    sample = get_dense_rows(
        X, order[find_rows_at_levels(make_uniform_levels(sample_size), weights[order])]
    )
    extrema = moments.low.reshape(-1, n_channels), moments.high.reshape(-1, n_channels)
    pixels = np.vstack([sample.reshape(-1, n_channels), extrema[0].min(0), extrema[1].max(0)])
    if (clipped := clip_outlier_pixels(pixels)) is pixels:
        return moments
    return compute_moments(
        clipped[:-2].reshape(sample.shape), np.full(sample_size, 1 / sample_size)
    )
