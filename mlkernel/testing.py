"""Checks of the properties that every layer must satisfy, for testing custom layers."""

from typing import Any

import numpy as np

from ._kernels.multilayer import MultilayerKernel
from ._layers import Layer, parse_layers
from ._layers.builtin import build_program, has_tangent_kernel

__all__ = ["check_layer"]


def check_layer(layer: Layer | float) -> None:
    """Raise AssertionError, naming the violated property, unless `layer` gives a valid kernel.

    The properties are symmetry, positive semidefiniteness, a diagonal that equals the kernel
    of duplicate rows, independence of the tile that contains a pair, and agreement of float32
    with float64. If the layer has a tangent kernel, that must satisfy them too, and its
    `derivative` must match the derivative of its `covariance`.

    Parameters
    ----------
    layer : Layer or float
        The layer; a number means `ArcCosine`.

    Examples
    --------
    >>> from mlkernel import Gaussian
    >>> from mlkernel.testing import check_layer
    >>> check_layer(Gaussian(0.5))
    """
    (layer,) = parse_layers([layer])
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 5)) * rng.uniform(0.2, 0.6, size=(60, 1))
    X[1:4] = np.outer([1, -1, 2], X[0])
    X = X.astype(np.float32).astype(np.float64)
    _check_kernel(MultilayerKernel([layer]), X)
    if has_tangent_kernel(build_program([layer])):
        _check_kernel(MultilayerKernel([layer], ntk=True), X)
        _check_derivative(layer, X[3:])


def _check_kernel(kernel: MultilayerKernel, X: np.ndarray) -> None:
    diagonal = kernel.diag(X)
    norm_products = np.outer(np.sqrt(diagonal), np.sqrt(diagonal)) + 1e-300
    # Pass a copy as Y, so that both triangles are computed rather than mirrored.
    K = kernel(X, X.copy())
    blocks = [[kernel(x, y) for y in np.split(X, [7, 40])] for x in np.split(X, [1, 20])]
    K_float32 = kernel(X.astype(np.float32))
    # Rows 0 and 1 are duplicates, so K[0, 1] must equal the diagonal too.
    diagonal_errors = abs(np.r_[K.diagonal(), K[0, 1]] - diagonal[[*range(60), 0]])
    errors = {
        "symmetry": (abs(K - K.T) / norm_products, 1e-7),
        "positive semidefiniteness": (-np.linalg.eigvalsh(K / norm_products), 1e-7),
        "the diagonal": (diagonal_errors, 1e-12 * K.max()),
        "tile independence": (abs(np.block(blocks) - K) / norm_products, 1e-7),
        "float32": (abs(K_float32 - K) / norm_products, 1e-3),
    }
    for property_name, (error, tolerance) in errors.items():
        _assert_within_tolerance(kernel, property_name, error, tolerance)


def _check_derivative(layer: Layer, X: np.ndarray) -> None:
    squared_norms = (X * X).sum(axis=1)
    xy = 0.9 * X @ X.T
    xx = squared_norms[:, None]
    yy = squared_norms
    step_size = 1e-6
    upper_value = layer.covariance(xy + step_size, xx, yy)
    lower_value = layer.covariance(xy - step_size, xx, yy)
    finite_difference = (upper_value - lower_value) / (2 * step_size)
    error = abs(layer.derivative(xy, xx, yy) - finite_difference)
    tolerance = 1e-5 * (1 + abs(finite_difference).max())
    _assert_within_tolerance(layer, "the derivative", error, tolerance)


def _assert_within_tolerance(
    subject: Any, property_name: str, error: np.ndarray, tolerance: float
) -> None:
    if not error.max() <= tolerance:
        raise AssertionError(
            f"{subject!r} fails the check of {property_name}: error {error.max():.1e} exceeds "
            f"the tolerance {tolerance:.1e}."
        )
