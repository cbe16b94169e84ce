"""The polynomial and Gaussian kernels, as layers."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from .affine import BiasStep, add_bias
from .base import FloatType, check_field
from .builtin import BuiltInLayer
from .primitives import (
    NormCoefficients,
    Operand,
    Step,
    apply_distance_map,
    apply_tangent_map,
    cast_like,
    evaluate_polynomial,
    expm1,
    unwrap_distance,
)
from .program import Operation

MAX_POLYNOMIAL_DEGREE = 100  # bounded because the polynomial's evaluation is unrolled


@dataclass(frozen=True)
class Polynomial(BuiltInLayer, Operation):
    """The polynomial kernel of the previous features: k' = (gamma k + coef0)^degree.

    Parameters
    ----------
    degree : int, default=3
        From 1 to 100.
    gamma : float, default=1.0
        Positive.
    coef0 : float, default=1.0
        Non-negative; a negative value does not give a valid kernel.

    Examples
    --------
    >>> from mlkernel import MultilayerKernel, Polynomial
    >>> MultilayerKernel([Polynomial(2)])([[1.0, 0.0]], [[3.0, 4.0]]).round(6)
    array([[16.]])
    """

    degree: int = 3
    gamma: float = 1.0
    coef0: float = 1.0
    _continuous_parameters = "gamma", "coef0"

    def __post_init__(self) -> None:
        valid_degrees = range(1, MAX_POLYNOMIAL_DEGREE + 1)
        requirement = f"an integer from 1 to {MAX_POLYNOMIAL_DEGREE}"
        check_field(self, "degree", requirement, lambda value: value in valid_degrees)
        check_field(self, "gamma", "positive", lambda value: value > 0)
        check_field(self, "coef0", "at least 0", lambda value: value >= 0)

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        log_norm, norm_fractions = add_bias(log_norm, self.gamma, self.coef0)
        unbiased_fractions = np.ones_like(log_norm), np.zeros_like(log_norm)
        return self.degree * log_norm, norm_fractions or unbiased_fractions

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        lower_degree = int(self.degree) - 1
        derivative_series = (float_type(self.degree),) + (float_type(0),) * lower_degree
        geometric_series = (float_type(1),) * (lower_degree + 1)
        return PolynomialStep(BiasStep(), geometric_series, derivative_series)


class PolynomialStep(NamedTuple):
    """The step of `Polynomial`: add a bias, then raise the cosine c to the power n."""

    bias_step: BiasStep
    geometric_series: tuple[float, ...]  # (1 - c^n) / (1 - c)
    derivative_series: tuple[float, ...]  # n c^(n - 1)

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        cosine_distance = apply_distance_map(self.bias_step, cosine_distance, x, y)
        cosine = cast_like(cosine_distance, 1) - cosine_distance
        return cosine_distance * abs(evaluate_polynomial(self.geometric_series, cosine))

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel after the layer."""
        biased_distance = apply_distance_map(self.bias_step, cosine_distance, x, y)
        tangent = apply_tangent_map(
            self.bias_step, cosine_distance, biased_distance, tangent, x, y
        )
        one = cast_like(cosine_distance, 1)
        derivative = evaluate_polynomial(self.derivative_series, one - biased_distance)
        return one - new_cosine_distance + derivative * tangent


@dataclass(frozen=True)
class Gaussian(BuiltInLayer, Operation):
    """The RBF kernel of the previous features: k' = exp(-gamma |x - y|^2).

    Parameters
    ----------
    gamma : float or "scale", default=1.0
        Positive. As the first layer of a machine it may be "scale", which as in SVC is
        ``1 / (n_features * X.var())``. For rows that the machine has scaled, that is 1.

    Examples
    --------
    >>> from mlkernel import Gaussian, MultilayerKernel
    >>> MultilayerKernel([Gaussian(0.5)])([[1.0, 0.0]], [[0.0, 1.0]]).round(6)
    array([[0.367879]])
    """

    gamma: float | Literal["scale"] = 1.0
    _continuous_parameters = ("gamma",)

    def __post_init__(self) -> None:
        if not (isinstance(self.gamma, str) and self.gamma == "scale"):
            check_field(self, "gamma", "positive", lambda value: value > 0)

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        if isinstance(self.gamma, str):
            raise ValueError(
                f"{self!r} computes gamma from the training rows, so it must be the first "
                "layer of a KernelMachine or a KernelMachineCV. Elsewhere, pass a number."
            )
        norm = np.exp(log_norm + np.log(self.gamma) / 2)
        return np.zeros_like(log_norm), (norm, 2 * norm)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        return GaussianStep()


class GaussianStep(NamedTuple):
    """The step of `Gaussian`. Norm coefficients: sqrt(gamma) * norm, and twice that value."""

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        difference = x[0] - y[0]
        exponent = -(difference * difference + x[1] * y[0] * unwrap_distance(cosine_distance))
        return abs(expm1(exponent))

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
        return (one - new_cosine_distance) * (one + x[1] * y[0] * tangent)
