"""The operation and the steps that call a user-defined `covariance` and `derivative`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .base import FloatType, Layer
from .dual import DualNumber, get_primal_value
from .expressions import ConstantNode, trace_expression
from .primitives import (
    Expression,
    NormCoefficients,
    Operand,
    Step,
    cast_like,
    convert_cosine_to_distance,
    evaluate_expression,
    sqrt,
    unwrap_distance,
)
from .program import ArrayStep, Operation


@dataclass(frozen=True)
class CustomOperation(Operation):
    """The operation of a layer that is defined by its `covariance` and `derivative` methods."""

    layer: Layer
    has_derivative: bool
    _has_float64_coefficients = True

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        variance = np.exp(2 * log_norm)
        new_variance = self.layer.covariance(variance, variance, variance)
        inverse_norm = np.where(
            new_variance > 1e-299, 1 / np.sqrt(new_variance), 0 * new_variance
        )
        return np.log(new_variance) / 2, (variance, inverse_norm)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        if ntk and not self.has_derivative:
            raise ValueError(
                f"The tangent kernel is undefined for {self.layer!r}, which has no "
                "derivative(xy, xx, yy) for its covariance. Use ntk=False or another layer."
            )
        return CustomStep(self.layer, ntk)


class ExpressionStep(NamedTuple):
    """A step that evaluates two expressions.

    Norm coefficients: the variance before the layer, and the reciprocal of the norm after it.
    """

    covariance: Expression
    derivative: Expression

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        xy = (cast_like(x[0], 1) - unwrap_distance(cosine_distance)) * sqrt(x[0] * y[0])
        cosine = evaluate_expression(self.covariance, xy, x[0], y[0]) * x[1] * y[1]
        is_equal = (cosine_distance == cast_like(cosine_distance, 0)) & (x[0] == y[0])
        return convert_cosine_to_distance(cosine, is_equal)

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel after the layer."""
        one = cast_like(x[0], 1)
        norm_product = sqrt(x[0] * y[0])
        xy = (one - unwrap_distance(cosine_distance)) * norm_product
        derivative = evaluate_expression(self.derivative, xy, x[0], y[0])
        return one - new_cosine_distance + derivative * (norm_product * x[1] * y[1]) * tangent


class MethodCall(NamedTuple):
    """An `Expression` that calls a layer's `method` on arrays."""

    layer: Layer
    method: Callable[..., np.ndarray]

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        """Return the result of `method`. Raise ValueError if it is not finite."""
        values = self.method(xy, xx, yy)
        if not np.isfinite(get_primal_value(values)).all():
            raise ValueError(
                f"{self.layer!r} returned NaN or infinity in {self.method.__name__}."
            )
        return values


@dataclass(frozen=True)
class CustomStep(ArrayStep):
    """A step that calls the NumPy code of a user-defined layer."""

    layer: Layer
    ntk: bool

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        return self._method_step.map_cosine_distance(_cast_to_float64(cosine_distance), x, y)

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        distance = _cast_to_float64(cosine_distance)
        return self._method_step.map_tangent(distance, new_cosine_distance, tangent, x, y)

    @cached_property
    def compilable_step(self) -> Step | None:
        covariance = trace_expression(self.layer.covariance)
        derivative = trace_expression(self.layer.derivative) if self.ntk else ConstantNode(0.0)
        if covariance is None or derivative is None:
            return None
        return ExpressionStep(covariance, derivative)

    @property
    def _method_step(self) -> ExpressionStep:
        covariance = MethodCall(self.layer, self.layer.covariance)
        derivative = MethodCall(self.layer, self.layer.derivative)
        return ExpressionStep(covariance, derivative)


def _cast_to_float64(cosine_distance: Operand) -> Operand:
    if isinstance(cosine_distance, DualNumber):
        return cosine_distance
    return np.asarray(cosine_distance, np.float64)
