"""The operations in which the formulas of the built-in layers are written.

They act on NumPy arrays, dual numbers and torch tensors. `_backends.cpu.scalar_overloads` has
a scalar numba overload for each, so that the same formula also compiles to a vectorized loop.

Between layers, a pair of points is represented by its *cosine distance*, 1 - cos(angle),
because degree 0 takes the square root of any rounding error in the cosine. For the same
reason, a distance very near 2 may be *wrapped*: stored as the negative ``distance - 2``.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

import numpy as np

from .dual import DualNumber

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import TypeIs

Operand: TypeAlias = "np.ndarray | Tensor"  # or a scalar float, inside a compiled loop
NormCoefficients: TypeAlias = tuple[Operand, ...]  # a step's functions of a point's norm
FunctionT = TypeVar("FunctionT", bound=Callable[..., object])

JITABLE_FUNCTIONS: list[Callable[..., object]] = []


def mark_jitable(function: FunctionT) -> FunctionT:
    """Mark a function that uses only these primitives as callable from compiled loops."""
    JITABLE_FUNCTIONS.append(function)
    return function


class Step(Protocol):
    """A layer's formulas, with their constants, in one precision.

    `x` and `y` are the *norm coefficients* of the two points: values that the layer
    precomputed from each point's norm. `tangent` is the tangent kernel divided by both norms.
    """

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance after the layer."""

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel after the layer."""


def apply_distance_map(
    step: Step, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
) -> Operand:
    """Call `step.map_cosine_distance`; numba can compile this function through an overload."""
    return step.map_cosine_distance(cosine_distance, x, y)


def apply_tangent_map(
    step: Step,
    cosine_distance: Operand,
    new_cosine_distance: Operand,
    tangent: Operand,
    x: NormCoefficients,
    y: NormCoefficients,
) -> Operand:
    """Call `step.map_tangent`; numba can compile this function through an overload."""
    return step.map_tangent(cosine_distance, new_cosine_distance, tangent, x, y)


class Expression(Protocol):
    """An expression tree that represents a function of k(x, y), k(x, x) and k(y, y)."""

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        """Return the value of the tree rooted at this node."""


def evaluate_expression(
    expression: Expression, xy: Operand, xx: Operand, yy: Operand
) -> Operand:
    """Call `expression.evaluate_node`; numba can compile this function through an overload."""
    return expression.evaluate_node(xy, xx, yy)


def cast_like(x: Operand, constant: float) -> float:
    """Return `constant` in a type that does not promote the precision of `x`."""
    return constant


def where(condition: Operand, if_true: Operand, if_false: "Operand | float") -> Operand:
    """Select elementwise by `condition`. `if_true` must not be a Python scalar."""
    if _is_numpy(if_true):
        return np.where(condition, if_true, if_false)
    return if_true.where(condition, if_false)


def sqrt(x: Operand) -> Operand:
    """Return the square root."""
    return np.sqrt(x) if _is_numpy(x) else x.sqrt()


def frexp(x: Operand) -> tuple[Operand, Operand]:
    """Return m in [1/2, 1) and a float e such that x = m 2^e. A tiny offset replaces zero."""
    nonzero_x: Operand = x + (1e-300 if x.itemsize == 8 else 1e-37)
    # torch.frexp returns integer exponents, which torch.compile fails to fuse.
    exponent = (
        np.floor(np.log2(nonzero_x)) if _is_numpy(nonzero_x) else nonzero_x.log2().floor()
    ) + 1
    return nonzero_x * 2.0**-exponent, exponent


def expm1(x: Operand) -> Operand:
    """Return exp(x) - 1."""
    return np.expm1(x) if _is_numpy(x) else x.expm1()


def evaluate_polynomial(coefficients: "tuple[Operand | float, ...]", x: Operand) -> Operand:
    """Evaluate at `x` the polynomial with these `coefficients`, highest power first."""
    if isinstance(x, DualNumber) and not isinstance(coefficients[0], DualNumber):
        # Applying the chain rule once takes far fewer passes over `x.derivatives`.
        powers = range(len(coefficients) - 1, 0, -1)
        pairs = zip(powers, coefficients, strict=False)
        derivative_coefficients = tuple(power * coefficient for power, coefficient in pairs)
        derivative = evaluate_polynomial(derivative_coefficients or (0.0,), x.value)
        primal_value = evaluate_polynomial(coefficients, x.value) + 0 * x.value
        return DualNumber.apply_chain_rule(primal_value, [(derivative, x)])
    value: Operand | float = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@mark_jitable
def unwrap_distance(cosine_distance: Operand) -> Operand:
    """Return a possibly wrapped cosine distance as a value in [0, 2]."""
    is_wrapped = cosine_distance < cast_like(cosine_distance, 0)
    return where(is_wrapped, cosine_distance + cast_like(cosine_distance, 2), cosine_distance)


@mark_jitable
def reflect_distance(cosine_distance: Operand) -> tuple[Operand, Operand]:
    """Return 1 - |cos(angle)|, and whether the angle is obtuse."""
    one = cast_like(cosine_distance, 1)
    two = cast_like(cosine_distance, 2)
    is_obtuse = (cosine_distance > one) | (cosine_distance < cast_like(cosine_distance, 0))
    return abs(where(cosine_distance > one, two - cosine_distance, cosine_distance)), is_obtuse


@mark_jitable
def compute_arcsine(series: tuple[float, ...], z: Operand, one_minus_z: Operand) -> Operand:
    """Return arcsin(z) for z in [0, 1]. `series` is a result of `fit_arcsine_series`."""
    is_small = z <= cast_like(z, 0.5)
    square = where(is_small, z * z, cast_like(z, 0.5) * one_minus_z)
    angle = where(is_small, z, sqrt(square)) * evaluate_polynomial(series, square)
    return where(is_small, angle, cast_like(z, math.pi / 2) - angle - angle)


@mark_jitable
def convert_cosine_to_distance(cosine: Operand, is_equal: Operand) -> Operand:
    """Return 1 - `cosine` clipped to [0, 2], or NaN if `cosine` is not finite.

    The result is exactly zero where `is_equal`, because degree 0 would amplify rounding error.
    """
    distance = cast_like(cosine, 1) - cosine
    zero = cast_like(cosine, 0) * cosine
    two = cast_like(distance, 2)
    distance = where(distance > two, zero + two, distance)
    return where(is_equal | (distance < cast_like(distance, 0)), zero, distance)


def _is_numpy(x: object) -> "TypeIs[np.ndarray]":
    return not hasattr(x, "is_cuda")
