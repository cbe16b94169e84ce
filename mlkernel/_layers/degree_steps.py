"""The steps of the arc-cosine layer for any degree n, computed without calling arccos.

With u the cosine distance, v = 2 - u and F(z) = 2F1(1/2, 1/2; n + 3/2; z), the new cosine is

    R(v) = (v / 2)^(n + 1/2) F(v / 2) / F(1) = Q(u) - R(u) / cos(pi n),

where Q(u) = 2F1(-n, -n; 1/2 - n; u / 2). Obtuse angles use the first form and acute
ones the second, so F is needed only on [0, 1/2], where a short polynomial approximates it.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from .base import FloatType
from .primitives import (
    NormCoefficients,
    Operand,
    cast_like,
    evaluate_polynomial,
    expm1,
    frexp,
    reflect_distance,
    sqrt,
    unwrap_distance,
    where,
)

# Above this degree the terms of Q cancel, but F is smooth enough to approximate on [0, 1].
HIGH_DEGREE = 8
LN2 = math.log(2)


class IntegerDegreeStep(NamedTuple):
    """The step of an integer degree n, for which Q is a polynomial."""

    regular: tuple[float, ...]  # 1 - Q(u), in n + 1 terms
    singular: tuple[float, ...]  # R(u) / u^(n + 1/2)
    sign: float  # 1 / cos(pi n)

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        u, is_obtuse = reflect_distance(cosine_distance)
        power = sqrt(u)
        for _ in range(len(self.regular) - 1):
            power = power * u
        r = power * evaluate_polynomial(self.singular, u)
        return where(
            is_obtuse, cast_like(u, 1) - r, evaluate_polynomial(self.regular, u) + self.sign * r
        )


class FractionalDegreeStep(NamedTuple):
    """The step of a degree n = m + e - 1/2, for an integer m.

    Q and 1 / cos(pi n) have poles at e = 0 that cancel. Writing u^e as 1 + (u^e - 1)
    moves the cancellation into `regular`, which is fitted once.
    """

    regular: tuple[float, ...]  # (1 - Q(u) + R(u) / u^e / cos(pi n)) / u
    singular: tuple[float, ...]  # R(u) / u^(n + 1/2) times u^(m - 1)
    mantissa_series: tuple[float, ...]  # (1 - t)^e - 1, for t up to 1/2
    exponent_scale: float  # e log 2
    secant: float  # 1 / cos(pi n)

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        u, is_obtuse = reflect_distance(cosine_distance)
        m, exponent = frexp(u)
        mantissa_part = evaluate_polynomial(self.mantissa_series, cast_like(u, 1) - m)
        exponent_part = expm1(self.exponent_scale * exponent)
        # u^e - 1, from m^e - 1 and 2^(e * exponent) - 1.
        power_minus_one = mantissa_part * exponent_part + (mantissa_part + exponent_part)
        singular_part = u * evaluate_polynomial(self.singular, u)
        regular_part = u * evaluate_polynomial(self.regular, u)
        acute_distance = regular_part + self.secant * (singular_part * power_minus_one)
        obtuse_distance = cast_like(u, 1) - singular_part - singular_part * power_minus_one
        return where(is_obtuse, obtuse_distance, acute_distance)


class HighDegreeStep(NamedTuple):
    """The step of a degree above `HIGH_DEGREE`, which uses the first form at all angles."""

    correction: tuple[float, ...]  # (1 - F(1 - w) / F(1)) / w, for w = u / 2
    log_series: tuple[float, ...]  # log(1 - t) / t, for t up to 1/2
    exponent: float  # n + 1/2

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        one = cast_like(cosine_distance, 1)
        w = cast_like(cosine_distance, 0.5) * unwrap_distance(cosine_distance)
        m, exponent = frexp(abs(one - w))
        is_acute = w < cast_like(w, 0.5)  # skips range reduction, where 1 - w would round w
        t = where(is_acute, w, one - m)
        log = t * evaluate_polynomial(self.log_series, t)
        log = where(is_acute, log, log + exponent * cast_like(w, LN2))
        power = expm1(self.exponent * log)  # (1 - w)^(n + 1/2) - 1
        return w * evaluate_polynomial(self.correction, w) * (one + power) - power


@lru_cache(maxsize=256)
def build_degree_step(degree: float, float_type: FloatType) -> Any:
    """Return the step of `degree`, with enough polynomial terms for `float_type`."""
    is_float32 = float_type is np.float32
    if degree > HIGH_DEGREE:
        return _build_high_degree_step(degree, float_type, term_count=8 if is_float32 else 17)
    if degree == int(degree):
        n = int(degree)
        term_counts = (7, 6, 5) if is_float32 else (17, 14, 13)
        return _build_integer_degree_step(n, float_type, term_counts[min(n, 2)])
    return _build_fractional_degree_step(degree, float_type, term_count=6 if is_float32 else 11)


def _build_integer_degree_step(
    n: int, float_type: FloatType, term_count: int
) -> IntegerDegreeStep:
    k = np.arange(n)
    q = np.cumprod((k - n) ** 2 / ((k + 0.5 - n) * (k + 1) * 2))
    regular = tuple(map(float_type, [*-q[::-1], 0.0]))
    singular = fit_polynomial(lambda u: _compute_smooth_factor(n, u), term_count, float_type)
    return IntegerDegreeStep(regular, singular, float_type((-1) ** n))


def _build_fractional_degree_step(
    n: float, float_type: FloatType, term_count: int
) -> FractionalDegreeStep:
    m = max(1, round(n + 0.5))
    # At e = 0 the limit is a logarithm, approximated by an e near the rounding error.
    excess = (n + 0.5 - m) or (1e-8 if float_type is np.float32 else 1e-15)
    secant = (-1) ** m / math.sin(math.pi * excess)

    def compute_regular_part(u: np.ndarray) -> np.ndarray:
        new_cosine_distance = 1 - (2 - u) ** (n + 0.5) * _compute_smooth_factor(n, 2 - u)
        singular_part = (
            secant * u**m * _compute_smooth_factor(n, u) * np.expm1(excess * np.log(u))
        )
        return (new_cosine_distance - singular_part) / u

    singular = fit_polynomial(lambda u: _compute_smooth_factor(n, u), term_count, float_type)
    singular += (float_type(0),) * (m - 1)
    regular = fit_polynomial(compute_regular_part, term_count + 2 * (m - 1), float_type)
    mantissa_series = fit_polynomial(
        lambda t: np.expm1(excess * np.log1p(-t)), term_count + 1, float_type, upper_bound=0.5
    )
    exponent_scale = float_type(excess * LN2)
    return FractionalDegreeStep(
        regular, singular, mantissa_series, exponent_scale, float_type(secant)
    )


def _build_high_degree_step(n: float, float_type: FloatType, term_count: int) -> HighDegreeStep:
    series = _compute_taylor_series(n, 500)
    tails = np.cumsum(series[:0:-1]) / series.sum()
    correction = fit_polynomial(lambda w: np.polyval(tails, 1 - w), term_count, float_type)
    log_series = fit_polynomial(
        lambda t: np.log1p(-t) / t, term_count, float_type, upper_bound=0.5
    )
    return HighDegreeStep(correction, log_series, float_type(n + 0.5))


def _compute_taylor_series(n: float, term_count: int) -> np.ndarray:
    """Return the Taylor coefficients of F."""
    k = np.arange(term_count - 1)
    return np.cumprod(np.r_[1, (k + 0.5) ** 2 / ((k + n + 1.5) * (k + 1))])


def _compute_smooth_factor(n: float, u: np.ndarray) -> np.ndarray:
    """Return R(u) / u^(n + 1/2), for u below 2, from a series of positive terms."""
    term_count = int(-40 / math.log(u.max() / 2)) + 2
    values = (u[:, None] / 2) ** np.arange(term_count) @ _compute_taylor_series(n, term_count)
    value_at_one = math.gamma(n + 1.5) * math.gamma(n + 0.5) / math.gamma(n + 1) ** 2
    return values / (value_at_one * 2 ** (n + 0.5))


def fit_polynomial(
    function: Callable[[np.ndarray], np.ndarray],
    term_count: int,
    float_type: FloatType,
    upper_bound: float = 1,
) -> tuple[float, ...]:
    """Return the Chebyshev interpolant on [0, upper_bound], highest power first."""
    fitted = Chebyshev.interpolate(function, term_count - 1, domain=[0, upper_bound])
    return tuple(map(float_type, fitted.convert(kind=Polynomial).coef[::-1]))


@lru_cache(maxsize=4)
def fit_arcsine_series(float_type: FloatType) -> tuple[float, ...]:
    """Return arcsin(z) / z as a polynomial in z squared, for z up to 1/2."""
    term_count = 6 if float_type is np.float32 else 13
    return fit_polynomial(
        lambda t: np.arcsin(np.sqrt(t)) / np.sqrt(t), term_count, float_type, upper_bound=0.25
    )
