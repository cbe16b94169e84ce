"""Activations other than the arc-cosine family whose kernels have closed forms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .arccosine import build_differentiable_step
from .base import FloatType, check_field
from .builtin import BuiltInLayer
from .degree_steps import fit_arcsine_series
from .primitives import (
    NormCoefficients,
    Operand,
    Step,
    apply_distance_map,
    apply_tangent_map,
    cast_like,
    compute_arcsine,
    convert_cosine_to_distance,
    mark_jitable,
    reflect_distance,
    sqrt,
    unwrap_distance,
    where,
)
from .program import Operation

# Magnitudes at which log norms are clipped, because the angles no longer change beyond them.
# The clipping error decays as exp(-limit) for the linear one, exp(-2 limit) for the quadratic.
LINEAR_LOG_NORM_LIMIT = 36.0
QUADRATIC_LOG_NORM_LIMIT = 18.0


@dataclass(frozen=True)
class LeakyRelu(BuiltInLayer, Operation):
    """Units that are u above zero, and ``slope * u`` below it.

    As for every activation f, k' = 2 E[f(u) f(v)], for normal u and v of covariance k. So a
    slope of 0 is ``ArcCosine(1)``, and -1 is the absolute value.

    Parameters
    ----------
    slope : float, default=0.01
        Any finite number.

    Examples
    --------
    >>> from mlkernel import LeakyRelu, MultilayerKernel
    >>> MultilayerKernel([LeakyRelu(0.5)])([[1.0, 0.0], [0.0, 1.0]]).round(6)
    array([[1.25    , 0.079577],
           [0.079577, 1.25    ]])
    """

    slope: float = 0.01
    _continuous_parameters = ("slope",)

    def __post_init__(self) -> None:
        check_field(self, "slope", "finite", lambda value: abs(value) < 1e150)

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        return log_norm + np.log1p(self.slope * self.slope) / 2, ()

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        linear_weight = 2 * self.slope / (1 + self.slope * self.slope)
        relu_step = build_differentiable_step(1, float_type)
        relu_weight = float_type(1 - linear_weight)
        return LeakyReluStep(relu_step, relu_weight, float_type(linear_weight))


class LeakyReluStep(NamedTuple):
    """The step of `LeakyRelu`: a weighted sum of the kernel of degree 1 and the identity."""

    relu_step: Step
    relu_weight: float
    linear_weight: float

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        return abs(
            self.relu_weight * apply_distance_map(self.relu_step, cosine_distance, x, y)
            + self.linear_weight * unwrap_distance(cosine_distance)
        )

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel after the layer."""
        one = cast_like(cosine_distance, 1)
        relu_tangent = apply_tangent_map(self.relu_step, cosine_distance, one, tangent, x, y)
        new_cosine = one - new_cosine_distance
        return new_cosine + self.relu_weight * relu_tangent + self.linear_weight * tangent


@dataclass(frozen=True)
class Erf(BuiltInLayer, Operation):
    """Units erf(u), a sigmoid.

    k' = (4 / pi) arcsin(2 k(x, y) / sqrt((1 + 2 k(x, x)) (1 + 2 k(y, y)))).

    Examples
    --------
    >>> from mlkernel import Erf, MultilayerKernel
    >>> MultilayerKernel([Erf()])([[1.0, 0.0], [0.6, 0.8]]).round(6)
    array([[0.929118, 0.52396 ],
           [0.52396 , 0.929118]])
    """

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        log_norm = log_norm + math.log(2) / 2
        clipped_log_norm = np.clip(log_norm, -QUADRATIC_LOG_NORM_LIMIT, LINEAR_LOG_NORM_LIMIT)
        norm_fraction, unit_fraction = _compute_norm_fractions(clipped_log_norm)
        square = norm_fraction * norm_fraction
        normalizer = np.sqrt(np.arctan2(square, unit_fraction * np.sqrt(1 + square)))
        linear_part = np.minimum(log_norm + QUADRATIC_LOG_NORM_LIMIT, 0)
        new_log_norm = np.log(normalizer) + math.log(4 / math.pi) / 2 + linear_part
        return new_log_norm, (norm_fraction, unit_fraction, 1 / normalizer)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        return ErfStep(fit_arcsine_series(float_type))


@dataclass(frozen=True)
class Gelu(BuiltInLayer, Operation):
    """Units u P(z < u), for standard normal z: the exact GELU, a smooth ReLU.

    Examples
    --------
    >>> from mlkernel import Gelu, MultilayerKernel
    >>> MultilayerKernel([Gelu()])([[1.0, 0.0], [0.0, 1.0]]).round(6)
    array([[0.850443, 0.159155],
           [0.159155, 0.850443]])
    """

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        clipped_log_norm = np.clip(log_norm, -LINEAR_LOG_NORM_LIMIT, QUADRATIC_LOG_NORM_LIMIT)
        fractions = _compute_norm_fractions(clipped_log_norm)
        series = fit_arcsine_series(float)
        diagonal = _compute_gelu_kernel(series, 0 * fractions[0], fractions, fractions)
        normalizer = np.sqrt(diagonal)
        new_log_norm = log_norm + np.log(normalizer) - math.log(math.pi) / 2
        return new_log_norm, (*fractions, 1 / normalizer)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        return GeluStep(fit_arcsine_series(float_type))


def _compute_norm_fractions(log_norm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the norm fractions: `norm` and 1, each divided by sqrt(norm^2 + 1)."""
    norm = np.exp(log_norm)
    unit_fraction = 1 / np.sqrt(1 + norm * norm)
    return norm * unit_fraction, unit_fraction


@mark_jitable
def _compute_scaled_cosine(
    series: tuple[float, ...],
    cosine_distance: Operand,
    x: NormCoefficients,
    y: NormCoefficients,
) -> tuple[Operand, Operand, Operand]:
    """Return z = x[0] y[0] cos t, arcsin(z), and sqrt(1 - z^2) without cancellation."""
    u, is_obtuse = reflect_distance(cosine_distance)
    scale = x[0] * y[0]
    difference = x[0] - y[0]
    z = scale * (cast_like(u, 1) - u)
    one_minus_z = (
        cast_like(u, 0.5) * (difference * difference + x[1] * x[1] + y[1] * y[1]) + scale * u
    )
    angle = compute_arcsine(series, z, one_minus_z)
    return (
        where(is_obtuse, -z, z),
        where(is_obtuse, -angle, angle),
        sqrt(one_minus_z * (cast_like(u, 1) + z)),
    )


@mark_jitable
def _is_equal_pair(
    cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
) -> Operand:
    return (cosine_distance == cast_like(cosine_distance, 0)) & (x[0] == y[0]) & (x[1] == y[1])


@mark_jitable
def _compute_gelu_kernel(
    series: tuple[float, ...],
    cosine_distance: Operand,
    x: NormCoefficients,
    y: NormCoefficients,
) -> Operand:
    """Return pi times the GELU kernel, divided by the two norms before the layer."""
    _, angle, root = _compute_scaled_cosine(series, cosine_distance, x, y)
    cosine = cast_like(cosine_distance, 1) - unwrap_distance(cosine_distance)
    damped_cosine = x[1] * y[1] * cosine
    inverse_root = cast_like(cosine_distance, 1) / root
    angle_term = cosine * (angle + cast_like(cosine_distance, math.pi / 2))
    return x[0] * y[0] * (damped_cosine * damped_cosine * inverse_root + root) + angle_term


class ErfStep(NamedTuple):
    """The step of `Erf`.

    Norm coefficients: the two results of `_compute_norm_fractions`, and the factor that
    normalizes a point's cosine with itself to 1.
    """

    series: tuple[float, ...]

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        cosine = _compute_scaled_cosine(self.series, cosine_distance, x, y)[1] * (x[2] * y[2])
        return convert_cosine_to_distance(cosine, _is_equal_pair(cosine_distance, x, y))

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel after the layer."""
        scale = (x[0] * x[2]) * (y[0] * y[2])
        derivative = scale / _compute_scaled_cosine(self.series, cosine_distance, x, y)[2]
        return cast_like(cosine_distance, 1) - new_cosine_distance + derivative * tangent


class GeluStep(NamedTuple):
    """The step of `Gelu`. The norm coefficients have the same layout as in `ErfStep`."""

    series: tuple[float, ...]

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        cosine = _compute_gelu_kernel(self.series, cosine_distance, x, y) * (x[2] * y[2])
        return convert_cosine_to_distance(cosine, _is_equal_pair(cosine_distance, x, y))

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel after the layer."""
        z, angle, root = _compute_scaled_cosine(self.series, cosine_distance, x, y)
        one = cast_like(cosine_distance, 1)
        ratio = z * (one / root)
        x_square = x[1] * x[1]
        y_square = y[1] * y[1]
        correction = ratio * (x_square + y_square + x_square * y_square * (one + ratio * ratio))
        half_pi = cast_like(cosine_distance, math.pi / 2)
        derivative = (angle + half_pi + correction) * (x[2] * y[2])
        return one - new_cosine_distance + derivative * tangent
