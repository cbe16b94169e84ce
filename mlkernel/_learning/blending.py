"""Fitting the weights of a blend of models to their outputs on held-out rows."""

import numpy as np
from scipy.optimize import nnls

from .._inputs.targets import Targets
from .._machine.link import DEFAULT_INVERSE_TEMPERATURE, fit_link
from .._solvers.coding import OneVsRest


def fit_blend_weights(
    outputs: np.ndarray, values: np.ndarray, mean: np.ndarray, targets: Targets
) -> np.ndarray:
    """Return the blend weights for `outputs` of shape (n_samples, n_outputs, n_models).

    `values` are the centered targets that the outputs approximate, and `mean` is their offset.
    """
    if targets.n_classes:
        return _fit_classification_blend(outputs, mean, targets)
    return fit_regression_blend(outputs, values, targets.weights)


def _fit_classification_blend(
    outputs: np.ndarray, mean: np.ndarray, targets: Targets
) -> np.ndarray:
    """Return the weights that minimize the log loss, mixing model 0 with at most one other."""
    first, *others = np.eye(outputs.shape[-1])
    candidates = [first] + [
        first + fraction * (other - first) for other in others for fraction in (0.35, 0.7)
    ]
    coding = OneVsRest(targets.n_classes)
    losses = []
    for candidate in candidates:
        blended_outputs = outputs @ candidate + mean
        log_odds = coding.compute_log_odds(blended_outputs, DEFAULT_INVERSE_TEMPERATURE)
        losses.append(targets.weights @ fit_link(log_odds, targets)[1])
    return candidates[np.argmin(losses)]


def fit_regression_blend(
    outputs: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return non-negative least-squares blend weights, rescaled if their sum exceeds 1."""
    sqrt_weights = np.sqrt(weights)[:, None]
    design_matrix = (outputs * sqrt_weights[..., None]).reshape(values.size, -1)
    blend_weights = nnls(design_matrix, (values * sqrt_weights).ravel())[0]
    return blend_weights / max(1, blend_weights.sum())
