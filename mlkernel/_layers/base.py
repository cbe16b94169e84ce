"""The base class of all layers."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from .dual import DualNumber

FloatType = Callable[[float], Any]  # float, np.float32 or np.float64


class Layer:
    """An infinitely wide layer: a map from one kernel's values to the next one's.

    To define a layer, subclass this as a frozen dataclass and implement `covariance`, and
    also `derivative` for the tangent kernel. `mlkernel.testing.check_layer` tests it.
    The built-in layers have both methods, to call or to override.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from mlkernel import Layer, MultilayerKernel
    >>> @dataclass(frozen=True)
    ... class Square(Layer):
    ...     def covariance(self, xy, xx, yy):
    ...         return xy**2
    >>> MultilayerKernel([Square()])([[1.0, 2.0]], [[3.0, 0.0]]).round(6)
    array([[9.]])
    """

    def covariance(self, xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
        """Return the next kernel's k(x, y), entry by entry.

        Parameters
        ----------
        xy, xx, yy : ndarray
            The previous kernel's k(x, y), k(x, x) and k(y, y), in float64. They
            broadcast against each other.

        Returns
        -------
        ndarray
            The new values, in the shape of `xy`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no covariance(xy, xx, yy) method. Define one "
            "to write a layer."
        )

    def derivative(self, xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
        """Return the derivative of `covariance` in `xy`, for the tangent kernel.

        Parameters
        ----------
        xy, xx, yy : ndarray
            As for `covariance`.

        Returns
        -------
        ndarray
            The derivatives, in the shape of `xy`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no derivative method.")


def check_field(
    layer: Layer, name: str, requirement: str, is_valid: Callable[[float], bool]
) -> None:
    """Validate the numeric field `name` with `is_valid`, and store it as an int or a float."""
    value = getattr(layer, name)
    if isinstance(value, DualNumber):  # already validated; wrapped to compute a gradient
        return
    field_description = f"{type(layer).__name__}'s {name}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{field_description} must be a number, got {value!r}.")
    if not (math.isfinite(value) and is_valid(float(value))):
        raise ValueError(f"{field_description} must be {requirement}, got {value!r}.")
    object.__setattr__(layer, name, value if type(value) is int else _to_python_number(value))


def _to_python_number(value: Real) -> float:
    return int(value) if isinstance(value, np.integer) else float(value)
