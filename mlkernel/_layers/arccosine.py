"""The arc-cosine layer."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .base import FloatType, check_field
from .builtin import BuiltInLayer
from .degree_steps import build_degree_step
from .primitives import NormCoefficients, Operand, Step, apply_distance_map, cast_like, where
from .program import Operation

MAX_DEGREE = 1000


@dataclass(frozen=True)
class ArcCosine(BuiltInLayer, Operation):
    """An infinitely wide layer of units step(w.x) (w.x)^degree.

    k'(x, y) = 2 E[step(w.x) step(w.y) (w.x)^n (w.y)^n] = |x|^n |y|^n J_n(t) / pi, for
    standard normal w, degree n and the angle t between x and y (Cho and Saul, 2009).

    Parameters
    ----------
    degree : float, default=1
        Any real number above -1/2, up to 1000. 0 is the threshold unit and 1 is ReLU.
        The tangent kernel needs a degree above 1/2.

    Examples
    --------
    >>> from mlkernel import ArcCosine, MultilayerKernel
    >>> MultilayerKernel([ArcCosine(2)])([[1.0, 0.0], [0.0, 1.0]]).round(6)
    array([[3. , 0.5],
           [0.5, 3. ]])
    """

    degree: float = 1

    @property
    def _max_coefficient_count(self) -> int:  # type: ignore[override]
        return 2 if self.degree == 0 else 0

    def __post_init__(self) -> None:
        requirement = f"above -1/2 and at most {MAX_DEGREE}"
        check_field(self, "degree", requirement, lambda value: -0.5 < value <= MAX_DEGREE)

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        n = self.degree
        if n == 1:
            return log_norm, ()
        if n == 0:
            # step(0) is 1/2, so the origin has variance 1/2.
            is_origin = (log_norm == -np.inf).astype(np.float64)
            return is_origin * (math.log(0.5) / 2), (is_origin, 1 - is_origin)
        if n < 0 and (log_norm == -np.inf).any():
            raise ValueError(
                f"{self!r} is infinite on an all-zero row. Insert Affine() before it."
            )
        log_moment = n * math.log(2) + math.lgamma(n + 0.5) - math.lgamma(0.5)
        return n * log_norm + log_moment / 2, ()

    def _build_step(self, float_type: FloatType, ntk: bool) -> Any:
        n = self.degree
        if not ntk:
            step = build_degree_step(n, float_type)
            return ThresholdStep(step, float_type(1 - math.sqrt(0.5))) if n == 0 else step
        if n <= 0.5:
            raise ValueError(
                f"The tangent kernel is undefined for {self!r}: the gradient of its "
                "units has infinite variance. Use degrees above 1/2, or ntk=False."
            )
        return build_differentiable_step(n, float_type)


def build_differentiable_step(n: float, float_type: FloatType) -> Step:
    """Return the step of degree `n` > 1/2, including the map of the tangent kernel."""
    return DifferentiableStep(
        build_degree_step(n, float_type),
        build_degree_step(n - 1, float_type),
        float_type(n * n / (2 * n - 1)),
    )


class ThresholdStep(NamedTuple):
    """The step of degree 0. Norm coefficients: (1, 0) at the origin, (0, 1) elsewhere."""

    degree_step: Step
    origin_distance: float  # the cosine distance between the origin and any other point

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        new_distance = x[1] * apply_distance_map(self.degree_step, cosine_distance, x, y)
        return where(x[0] == y[0], new_distance, self.origin_distance)


class DifferentiableStep(NamedTuple):
    """The step of degree n with its derivative, a multiple of the kernel of degree n - 1."""

    degree_step: Step
    lower_degree_step: Step
    derivative_at_zero: float

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""
        return apply_distance_map(self.degree_step, cosine_distance, x, y)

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
        derivative = self.derivative_at_zero * (
            one - apply_distance_map(self.lower_degree_step, cosine_distance, x, y)
        )
        return one - new_cosine_distance + derivative * tangent
