"""Scalar dual numbers, on which the layers' formulas compile together with their derivatives.

They are the compiled form of `DualNumber`, as `scalar_overloads` is of NumPy's functions.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from .._backends.cpu.scalar_overloads import INLINE_OPTIONS, Implementation, register_overload
from .._layers.dual import MIN_DIVISOR
from .._layers.primitives import evaluate_polynomial, expm1, frexp, sqrt, where


class ScalarDual(NamedTuple):
    """A float and its derivative in one parameter, or a flat array of each."""

    value: Any
    derivative: Any


def _is_dual(numba_type: types.Type) -> bool:
    return getattr(numba_type, "instance_class", None) is ScalarDual


def get_dual_entry(arrays: Any, index: int) -> Any:
    """Return entry `index` of a dual of arrays, or of each dual in a tuple. Compiled only."""
    raise NotImplementedError


@register_overload(get_dual_entry)
def _overload_get_dual_entry(arrays: types.BaseTuple, index: types.Type) -> Implementation:
    if _is_dual(arrays):
        # Unsigned indices avoid the check for negative ones, which prevents vectorization.
        return lambda arrays, index: ScalarDual(
            arrays.value[np.uint64(index)], arrays.derivative[np.uint64(index)]
        )
    if len(arrays) == 0:
        return lambda arrays, index: ()
    if len(arrays) == 1:
        return lambda arrays, index: (get_dual_entry(arrays[0], index),)
    half = len(arrays) // 2
    return lambda arrays, index: (
        get_dual_entry(arrays[:half], index) + get_dual_entry(arrays[half:], index)
    )


def _convert_to_dual(number: ScalarDual | float) -> ScalarDual:
    """Return `number` as a dual; a constant gets a derivative of zero. Compiled only."""
    raise NotImplementedError


@register_overload(_convert_to_dual)
def _overload_convert_to_dual(number: types.Type) -> Implementation:
    if _is_dual(number):
        return lambda number: number
    # The derivative is -0.0 because LLVM eliminates additions of -0.0, but not of 0.0.
    return lambda number: ScalarDual(float(number), -0.0)


def _register_binary_rule(
    operation: Implementation, rule: Callable[[ScalarDual, ScalarDual], object]
) -> None:
    """Overload `operation` with `rule` for the case that either operand is dual."""
    register_jitable(**INLINE_OPTIONS)(rule)

    @register_overload(operation)
    def select_implementation(a: types.Type, b: types.Type) -> Implementation | None:
        if _is_dual(a) or _is_dual(b):
            return lambda a, b: rule(_convert_to_dual(a), _convert_to_dual(b))
        return None


def _register_unary_rule(
    operation: Implementation, rule: Callable[[ScalarDual], object]
) -> None:
    """Overload `operation` with `rule` for the case that its operand is dual."""
    register_overload(operation)(lambda x: rule if _is_dual(x) else None)


def _divide_duals(a: ScalarDual, b: ScalarDual) -> ScalarDual:
    quotient = a.value / b.value
    return ScalarDual(quotient, (a.derivative - quotient * b.derivative) / b.value)


def _compute_dual_sqrt(x: ScalarDual) -> ScalarDual:
    root = sqrt(x.value)
    return ScalarDual(root, x.derivative / max(2 * root, MIN_DIVISOR))


def _compute_dual_expm1(x: ScalarDual) -> ScalarDual:
    value = expm1(x.value)
    return ScalarDual(value, (value + 1) * x.derivative)


def _compute_dual_frexp(x: ScalarDual) -> tuple[ScalarDual, Any]:
    nonzero_value = x.value + 1e-300
    mantissa, exponent = frexp(nonzero_value)
    return ScalarDual(mantissa, x.derivative * (mantissa / nonzero_value)), exponent


_register_binary_rule(
    operator.add, lambda a, b: ScalarDual(a.value + b.value, a.derivative + b.derivative)
)
_register_binary_rule(
    operator.sub, lambda a, b: ScalarDual(a.value - b.value, a.derivative - b.derivative)
)
_register_binary_rule(
    operator.mul,
    lambda a, b: ScalarDual(a.value * b.value, a.derivative * b.value + a.value * b.derivative),
)
_register_binary_rule(operator.truediv, _divide_duals)
_register_binary_rule(operator.lt, lambda a, b: a.value < b.value)
_register_binary_rule(operator.le, lambda a, b: a.value <= b.value)
_register_binary_rule(operator.gt, lambda a, b: a.value > b.value)
_register_binary_rule(operator.eq, lambda a, b: a.value == b.value)
_register_unary_rule(operator.neg, lambda x: ScalarDual(-x.value, -x.derivative))
_register_unary_rule(
    abs, lambda x: ScalarDual(abs(x.value), -x.derivative if x.value < 0 else x.derivative)
)
_register_unary_rule(sqrt, _compute_dual_sqrt)
_register_unary_rule(expm1, _compute_dual_expm1)
_register_unary_rule(frexp, _compute_dual_frexp)


@register_overload(where)
def _overload_where(
    condition: types.Type, if_true: types.Type, if_false: types.Type
) -> Implementation | None:
    if not _is_dual(if_true):
        return None
    return lambda condition, if_true, if_false: (
        if_true if condition else _convert_to_dual(if_false)
    )


@register_overload(evaluate_polynomial)
def _overload_polynomial(coefficients: types.BaseTuple, x: types.Type) -> Implementation | None:
    """Split the powers into odd and even ones, each a polynomial in the square (Estrin)."""
    if not _is_dual(x):
        return None
    if len(coefficients) == 1:
        return lambda coefficients, x: coefficients[0]
    odd = len(coefficients) % 2
    even = (len(coefficients) + 1) % 2
    return lambda coefficients, x: (
        x * evaluate_polynomial(coefficients[odd::2], x * x)
        + evaluate_polynomial(coefficients[even::2], x * x)
    )
