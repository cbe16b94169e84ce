"""Fitting a stack's gain and offset to the data, from a small sample of its rows."""

from dataclasses import replace

import numpy as np

from .._backends.base import Backend
from .._inputs.column_subset import ColumnSubsetScaling, build_scaling
from .._inputs.input_maps import ScaledRows
from .._inputs.moments import compute_moments
from .._inputs.quantiles import find_rows_at_levels, make_uniform_levels
from .._inputs.scaling import Scaling
from .._inputs.table import Features
from .._kernels import tiles
from .._kernels.gram import Gram
from .._kernels.stack import Stack
from .._layers import Affine, Erf, Gaussian, Gelu, Layer
from .._layers.images import get_image_layer
from .._utils.arrays import split_rows
from .._utils.vectors import Vectors

SAMPLE_LEVELS = make_uniform_levels(64)
BIAS = Affine(1.0, 1.0)  # without a bias, the kernel cannot distinguish x from 2x
IMAGE_SAMPLE = slice(2, None, 5)  # a subsample, since image kernels are expensive
MIN_MEAN_DISTANCE = 1e-12
MAX_FLOAT32_GAIN = 100
MAX_MEAN_TO_MEDIAN_RATIO = 4  # of the cosine distances


def sample_vectors(
    X: Features, weights: np.ndarray, scaling: Scaling | ColumnSubsetScaling, dtype: str
) -> Vectors:
    """Return rows at even quantiles of a fixed projection of X.

    Unlike a random draw, these do not depend on the rows' order, and a weight of 2
    gives what a repeated row does.
    """
    direction = np.cos(np.arange(1, scaling.count_output_columns(X.shape[1]) + 1))
    blocks = split_rows(X.shape[0], 4 * scaling.get_output_width(X))  # to fit the CPU cache
    projection = [scaling.transform(X, block, "float64") @ direction for block in blocks]
    order = np.concatenate(projection).argsort()
    selected_rows = order[find_rows_at_levels(SAMPLE_LEVELS, weights[order])]
    return scaling.compute_vectors(X, selected_rows, dtype)


def has_unresolved_gamma(layers: tuple[Layer, ...]) -> bool:
    """Return True if `layers` starts with a `Gaussian` whose gamma depends on the data."""
    return layers[:1] == (Gaussian("scale"),)


def resolve_gamma(
    layers: tuple[Layer, ...], X: Features, weights: np.ndarray, scale: bool
) -> tuple[Layer, ...]:
    """Return `layers` with a numeric gamma substituted in a leading ``Gaussian("scale")``."""
    if not has_unresolved_gamma(layers):
        return layers
    variance = 1.0
    if not scale:
        moments = compute_moments(X, weights / weights.sum())
        variance = moments.std @ moments.std + X.shape[1] * moments.mean.var()
    return Gaussian(1 / (variance or 1)), *layers[1:]


def tune_stack(
    layers: tuple[Layer, ...], ntk: bool, scale: bool, can_shift: bool, sample: Vectors
) -> Stack:
    """Return the stack of `layers`, with its gain and offset fitted to `sample`.

    With `scale` it gets a bias and a unit diagonal, and is divided by one minus its mean, so
    that C has the same effect at every depth. If `can_shift`, the solver is invariant to a
    constant offset, and the kernel is shifted toward zero and scaled to a magnitude near 1,
    which preserves the most precision in float32.
    """
    bias_index = 1 if get_image_layer(layers) else 0  # an image gets its bias at each pixel
    biased_layers = (*layers[:bias_index], BIAS, *layers[bias_index:]) if scale else layers
    stack = Stack(biased_layers, ntk, sample.values.dtype.name, scale)
    if not (scale or can_shift):
        return stack
    stack = replace(stack, offset=float(scale))
    inputs = stack.prepare_inputs(sample[IMAGE_SAMPLE] if stack.network else sample)
    values = tiles.compute_tile(inputs, inputs)
    if scale:
        gain = 1 / _compute_robust_mean_distance(-values)
        return replace(stack, gain=gain, offset=gain - 1 if can_shift else 0.0)
    median_diagonal = float(np.sort(values.diagonal())[len(values) // 2])
    gain = 1 / median_diagonal if median_diagonal > 1e-300 else 1.0
    return replace(stack, gain=gain, offset=gain * max(float(values.min()), 0))


def should_use_float64(stack: Stack) -> bool:
    """Return True if the stack's gain would amplify the rounding error of a float32 cosine."""
    if not (stack.dtype == "float32" and stack.is_normalized and stack.gain > MAX_FLOAT32_GAIN):
        return False
    return any(isinstance(operation, Erf | Gelu) for operation in stack.program)


def _compute_robust_mean_distance(cosine_distances: np.ndarray) -> float:
    """Return the mean cosine distance, capped relative to the median to resist outliers."""
    # A tangent kernel's diagonal is 1 only to rounding.
    nonzero = cosine_distances[cosine_distances > 1e-15]
    if not nonzero.size:
        return 1.0
    median = float(np.partition(nonzero, nonzero.size // 2)[nonzero.size // 2])
    mean = float(cosine_distances.mean(dtype=float))
    return max(min(mean, MAX_MEAN_TO_MEDIAN_RATIO * median), MIN_MEAN_DISTANCE)


def build_fixed_gram(
    X: Features, rows: np.ndarray, layers: tuple[Layer, ...], dtype: str, backend: Backend
) -> Gram:
    """Return the Gram operator of ``X[rows]`` for ridge with `scale`, with equal weights."""
    weights = np.bincount(rows, minlength=X.shape[0]).astype(np.float64)
    scaling = build_scaling(X, weights, scale=True, allow_sparse=backend.supports_sparse)
    stack = tune_stack(layers, False, True, False, sample_vectors(X, weights, scaling, dtype))
    return Gram(stack, ScaledRows(X, scaling, rows), backend)
