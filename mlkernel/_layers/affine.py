"""Layers without a nonlinearity."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .base import FloatType, check_field
from .builtin import BuiltInLayer
from .primitives import NormCoefficients, Operand, Step, cast_like, unwrap_distance
from .program import Operation


@dataclass(frozen=True)
class Affine(BuiltInLayer, Operation):
    """Scale the weights and add a bias: k' = weight_variance * k + bias_variance.

    Between layers of degree 1 it gives the NNGP kernel, and before degree 0 the
    smoothed threshold.

    Parameters
    ----------
    weight_variance : float, default=1.0
        Positive. It is not divided by the number of features.
    bias_variance : float, default=1.0
        Non-negative.

    Examples
    --------
    >>> from mlkernel import Affine, MultilayerKernel
    >>> MultilayerKernel([Affine(2.0, 0.5)])([[1.0, 0.0]], [[3.0, 4.0]]).round(6)
    array([[6.5]])
    """

    weight_variance: float = 1.0
    bias_variance: float = 1.0
    _continuous_parameters = "weight_variance", "bias_variance"
    _max_coefficient_count = 2

    def __post_init__(self) -> None:
        check_field(self, "weight_variance", "positive", lambda value: value > 0)
        check_field(self, "bias_variance", "at least 0", lambda value: value >= 0)

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        return add_bias(log_norm, self.weight_variance, self.bias_variance)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step | None:
        return BiasStep() if self.bias_variance else None


def add_bias(
    log_norm: np.ndarray, weight: float, bias: float
) -> tuple[np.ndarray, NormCoefficients]:
    """Return the log norms of ``weight * k + bias``, and the coefficients of `BiasStep`."""
    log_norm = log_norm + np.log(weight) / 2
    if not bias:
        return log_norm, ()
    log_bias = np.log(bias) / 2
    new_log_norm = np.logaddexp(2 * log_norm, 2 * log_bias) / 2
    return new_log_norm, (np.exp(log_norm - new_log_norm), np.exp(log_bias - new_log_norm))


class BiasStep(NamedTuple):
    """The step that adds a bias.

    Norm coefficients: the scaled input norm and sqrt(bias), each divided by the new norm.
    """

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return 1 - (x[0] y[0] cosine + x[1] y[1]), in a form without cancellation."""
        input_difference = x[0] - y[0]
        bias_difference = x[1] - y[1]
        angle_term = x[0] * y[0] * unwrap_distance(cosine_distance)
        squared_chord = input_difference * input_difference + bias_difference * bias_difference
        return angle_term + cast_like(cosine_distance, 0.5) * squared_chord

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel, which is scaled and shifted as the kernel is."""
        return x[0] * y[0] * tangent + x[1] * y[1]


@dataclass(frozen=True)
class Normalize(BuiltInLayer, Operation):
    """Scale every point to unit norm: k' = k(x, y) / sqrt(k(x, x) k(y, y)).

    A point of norm zero is unchanged.

    Examples
    --------
    >>> from mlkernel import MultilayerKernel, Normalize
    >>> MultilayerKernel([2, 2, Normalize()]).diag([[30.0, 40.0]])
    array([1.])
    """

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        return np.where(log_norm == -np.inf, -np.inf, 0.0), ()

    def _build_step(self, float_type: FloatType, ntk: bool) -> None:
        return None
