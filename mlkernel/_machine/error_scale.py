"""A small auxiliary model that predicts the scale of the main model's errors from X."""

import numpy as np

from .._backends.cpu.backend import CPU
from .._inputs.table import Features
from .._inputs.targets import Targets
from .._kernels.expansion import KernelExpansion
from .._layers import parse_layers
from .._runtime.runtime import open_runtime
from .._utils.arrays import split_rows
from .tuning import build_fixed_gram

LAYERS = parse_layers([1, 2, 1])
LANDMARK_COUNT = 128
RIDGES = np.geomspace(0.3, 1000, 8)
# In mean squared errors of one row. Chance rarely reduces the loss this much.
MIN_LOSS_REDUCTION = 4


def fit_error_scale_model(
    X: Features, targets: Targets, error_scales: np.ndarray
) -> tuple[KernelExpansion | None, np.ndarray]:
    """Fit `error_scales`, divided by their means, by Nystrom ridge regression.

    Return the model, or None if it is no better than a constant, and the leave-one-out
    outputs of the rows.
    """
    n_rows = len(targets)
    sqrt_weights = np.sqrt(targets.weights / targets.weights.mean())[:, None]
    gram = build_fixed_gram(X, targets.rows, LAYERS, "float64", CPU)
    landmarks = np.random.default_rng(0).permutation(n_rows)[:LANDMARK_COUNT]
    blocks = split_rows(n_rows, gram.rows.row_width)
    kernel_blocks = [gram.compute_block(rows, landmarks, open_runtime(1)) for rows in blocks]
    kernel = np.vstack(kernel_blocks)

    # Nystrom features, whose inner products approximate the kernel, rotated to be orthogonal.
    eigenvalues, eigenvectors = np.linalg.eigh(kernel[landmarks])
    basis = eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-8 * eigenvalues[-1]))
    features = sqrt_weights * kernel @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
    features = features @ eigenvectors
    basis = basis @ eigenvectors

    means = np.average(error_scales, axis=0, weights=targets.weights)
    centered_scales = error_scales / np.where(means > 0, means, 1) - (means > 0)
    right_hand_side = sqrt_weights * centered_scales
    coefficients = np.zeros((len(eigenvalues), len(means)))
    errors = right_hand_side.copy()
    min_loss = np.square(right_hand_side).sum(axis=0) * (1 - MIN_LOSS_REDUCTION / n_rows)
    for ridge in RIDGES:
        solution = features.T @ right_hand_side / (eigenvalues + ridge)[:, None]
        leverage = np.square(features) @ (1 / (eigenvalues + ridge))
        leave_one_out_errors = (right_hand_side - features @ solution) / (1 - leverage[:, None])
        is_improved = (loss := np.square(leave_one_out_errors).sum(axis=0)) < min_loss
        coefficients[:, is_improved] = solution[:, is_improved]
        errors[:, is_improved] = leave_one_out_errors[:, is_improved]
        min_loss = np.minimum(loss, min_loss)
    if not coefficients.any():
        return None, np.ones_like(error_scales)
    support = gram.rows.compute_values(landmarks, "float64")
    intercept = np.ones(len(means))
    coefficients = basis @ coefficients
    model = KernelExpansion(gram.rows.scaling, gram.stack, support, coefficients, intercept)
    return model, 1 + (right_hand_side - errors) / sqrt_weights
