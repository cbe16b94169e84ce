"""Threshold units with a fixed bias.

Let h and k be the bias divided by the norms of the two points, t their angle, and Q the
survival function of the standard normal distribution. Both units are active with probability

    (Q(h) + Q(k)) / 2 - T(h, q / h) - (the same with h and k swapped),

where q = (k - h cos t) / sin t, and T is Owen's function. For each point, T is approximated
once by q times a polynomial in q^2 / (16 + q^2). For h below `LOW_THRESHOLD`, T is steep near
q = 0, so an arctangent term is subtracted before the fit.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import log_ndtr, owens_t

from .arccosine import ArcCosine
from .base import FloatType, check_field
from .builtin import BuiltInLayer
from .degree_steps import fit_polynomial
from .primitives import (
    NormCoefficients,
    Operand,
    evaluate_polynomial,
    mark_jitable,
    reflect_distance,
    sqrt,
    unwrap_distance,
    where,
)
from .program import Operation

MAX_THRESHOLD = 37.0  # in standard deviations; Q underflows to a subnormal float64 beyond it
LOW_THRESHOLD = 2.0
MAX_Q = 7.0  # for larger q, T is constant to within 1e-11
VARIABLE_SCALE = 2 * (16 + MAX_Q**2) / MAX_Q**2  # maps q^2 / (16 + q^2) to [0, 2]
FIT_TERM_COUNT = 22
MIN_SINE = 1e-37


@dataclass(frozen=True)
class BiasedThreshold(BuiltInLayer, Operation):
    """Threshold units with a bias: k' = 2 P(w.x > bias and w.y > bias).

    A positive bias makes the features sparse. With a bias of zero this is
    ``ArcCosine(0)``. It has no tangent kernel.

    Parameters
    ----------
    bias : float, default=1.0
        The threshold, in the units of the norms after the previous layer.

    Examples
    --------
    >>> from mlkernel import BiasedThreshold, MultilayerKernel
    >>> MultilayerKernel([BiasedThreshold(1.0)])([[1.0, 0.0], [0.0, 1.0]]).round(4)
    array([[0.3173, 0.0503],
           [0.0503, 0.3173]])
    """

    bias: float = 1.0
    _continuous_parameters = ("bias",)
    _has_float64_coefficients = True
    _max_coefficient_count = 4 + FIT_TERM_COUNT

    def __post_init__(self) -> None:
        check_field(self, "bias", "finite", lambda value: True)

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        if not self.bias:
            return ArcCosine(0)._propagate_norms(log_norm)
        signed_threshold = self.bias * np.exp(-np.maximum(log_norm, -300))
        log_variance = np.where(
            log_norm == -np.inf, -np.inf if self.bias > 0 else 0.0, log_ndtr(-signed_threshold)
        )
        h = np.clip(abs(signed_threshold), 1e-100, MAX_THRESHOLD)
        sqrt_Q = np.exp(log_ndtr(-h if self.bias > 0 else h) / 2)
        arctangent_weight = (h < LOW_THRESHOLD) / (2 * np.pi * sqrt_Q * sqrt_Q)
        q, (to_chebyshev, to_powers) = _build_interpolation()
        t_ratio = owens_t(h, q / h) / (sqrt_Q * sqrt_Q)
        residual = (t_ratio - arctangent_weight * np.arctan(q / h)) / q
        # Two products, because the combined matrix has large entries that cause cancellation.
        series = to_powers @ (to_chebyshev @ residual)
        new_log_norm = (log_variance + math.log(2)) / 2
        return new_log_norm, (h, sqrt_Q, 1 / sqrt_Q, arctangent_weight, *series)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Any:
        if ntk:
            raise ValueError(
                f"The tangent kernel is undefined for {self!r}: the gradient of its units "
                "has infinite variance. Use ntk=False or another layer."
            )
        if not self.bias:
            return ArcCosine(0)._build_step(float, ntk)
        return BiasedThresholdStep(_fit_arctangent_series())


@cache
def _build_interpolation() -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Return the nodes q, of shape (FIT_TERM_COUNT, 1), and two conversion matrices.

    The first maps values at the nodes to Chebyshev coefficients. The second maps those to
    power series coefficients, highest power first.
    """
    nodes = chebyshev.chebpts1(FIT_TERM_COUNT)
    to_chebyshev = np.linalg.inv(chebyshev.chebvander(nodes, FIT_TERM_COUNT - 1))
    powers = [
        np.pad(chebyshev.cheb2poly(row), (0, FIT_TERM_COUNT))[:FIT_TERM_COUNT]
        for row in np.eye(FIT_TERM_COUNT)
    ]
    v = (nodes[:, None] + 1) / VARIABLE_SCALE
    return 4 * np.sqrt(v / (1 - v)), (to_chebyshev, np.array(powers).T[::-1].copy())


@cache
def _fit_arctangent_series() -> tuple[float, ...]:
    return fit_polynomial(lambda t: np.arctan(np.sqrt(t)) / np.sqrt(t), 17, float)


@mark_jitable
def _compute_owens_t_ratio(
    series: tuple[float, ...],
    cosine_distance: Operand,
    sine: Operand,
    x: NormCoefficients,
    y: NormCoefficients,
) -> Operand:
    """Return Owen's T for the point x, divided by the probability that its unit is active."""
    numerator = y[0] - x[0] + x[0] * cosine_distance
    q = abs(numerator) / where(sine > 0, sine, MIN_SINE)
    h = x[0]
    q = where(q < MAX_Q, q, MAX_Q)
    ratio = where(q > h, h, q) / where(q > h, q, h)
    angle = ratio * evaluate_polynomial(series, ratio * ratio)
    polynomial_part = q * evaluate_polynomial(x[4:], VARIABLE_SCALE * q * q / (16 + q * q) - 1)
    t_ratio = x[3] * where(q > h, math.pi / 2 - angle, angle) + polynomial_part
    return where(numerator < 0, -t_ratio, t_ratio)


class BiasedThresholdStep(NamedTuple):
    """The step of `BiasedThreshold`.

    Norm coefficients: h, the square root of the activation probability Q, its reciprocal, the
    weight of the arctangent term, and the polynomial coefficients of the fit of T / Q.
    """

    arctangent_series: tuple[float, ...]

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        acute_distance = reflect_distance(cosine_distance)[0]
        sine = sqrt(acute_distance * (2 - acute_distance))
        cosine_distance = unwrap_distance(cosine_distance)
        x_weight = x[1] * y[2]
        y_weight = y[1] * x[2]
        imbalance = (x[1] - y[1]) * x[2] * ((x[1] - y[1]) * y[2]) / 2
        series = self.arctangent_series
        x_term = x_weight * _compute_owens_t_ratio(series, cosine_distance, sine, x, y)
        y_term = y_weight * _compute_owens_t_ratio(series, cosine_distance, sine, y, x)
        new_distance = x_term + y_term - imbalance
        # The joint activation probability cannot exceed the smaller marginal probability.
        min_distance = abs(x[1] - y[1]) * where(x_weight < y_weight, y[2], x[2])
        return where(
            new_distance < min_distance,
            min_distance,
            where(new_distance < 1, new_distance, 1.0),
        )
