"""Scalar numba overloads of the layers' primitives, which make their formulas compilable.

numba calls the scalar C library for `frexp` and `expm1`, which prevents vectorization, so both
are implemented here by arithmetic on the float's bits.
"""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic, overload, register_jitable

from ..._layers import primitives
from ..._layers.primitives import evaluate_polynomial
from ..._utils.compile import OPTIONS

INLINE_OPTIONS = OPTIONS | {"forceinline": True}
FMA_FLAGS = ("contract",)
LN2 = math.log(2)

# A selector receives the numba types of the arguments, and returns the function to compile.
Implementation = Callable[..., object]

for _function in primitives.JITABLE_FUNCTIONS:
    register_jitable(**INLINE_OPTIONS)(_function)


def register_overload(function: Implementation) -> Callable[[Implementation], Implementation]:
    """Return a decorator that registers a selector, which returns None for unhandled types."""
    return overload(function, jit_options=INLINE_OPTIONS, strict=False)


def _register_float_overload(
    function: Implementation,
) -> Callable[[Implementation], Implementation]:
    """Like `register_overload`, but skip named tuples, which `scalar_duals` handles."""

    def register_selector(select_implementation: Implementation) -> Implementation:
        def select_for_floats(*numba_types: types.Type) -> object:
            is_dual = any(isinstance(item, types.BaseNamedTuple) for item in numba_types)
            return None if is_dual else select_implementation(*numba_types)

        return register_overload(function)(select_for_floats)

    return register_selector


def _get_float_layout(x: types.Type) -> tuple[type, type, int]:
    """Return the float type of `x`, the integer type of equal size, and the mantissa bits."""
    if x == types.float32:
        return np.float32, np.int32, 23
    return np.float64, np.int64, 52


def _index_coefficients(
    norm_coefficients: types.BaseTuple, result_type: types.Type, should_load: bool
) -> tuple[object, Implementation]:
    """Generate code that indexes each coefficient: a value if `should_load`, else a pointer."""

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: object,
        arguments: tuple[ir.Value, ir.Value],
    ) -> ir.Value:
        packed, index = arguments
        entries = []
        values = cgutils.unpack_tuple(builder, packed, len(norm_coefficients))
        for numba_type, value in zip(norm_coefficients, values, strict=True):
            if isinstance(numba_type, types.Array):
                array = context.make_array(numba_type)(context, builder, value)
                value = cgutils.get_item_pointer(context, builder, numba_type, array, [index])
            elif isinstance(numba_type, types.CPointer):
                value = builder.gep(value, [index])
            is_address = not isinstance(numba_type, types.Float)
            entries.append(builder.load(value) if should_load and is_address else value)
        return context.make_tuple(builder, result_type, entries)

    return result_type(norm_coefficients, types.intp), generate_code


@intrinsic
def get_norm_coefficients(
    typing_context: object, norm_coefficients: types.BaseTuple, index: types.Type
) -> tuple[object, Implementation]:
    """Return entry `index` of each array or pointer in a tuple. Scalars pass unchanged."""
    result_type = types.Tuple([getattr(item, "dtype", item) for item in norm_coefficients])
    return _index_coefficients(norm_coefficients, result_type, should_load=True)


@intrinsic
def _get_coefficient_pointers(
    typing_context: object, norm_coefficients: types.BaseTuple, index: types.Type
) -> tuple[object, Implementation]:
    """Return a pointer to entry `index` of each contiguous array in a tuple."""
    result_type = types.Tuple([types.CPointer(item.dtype) for item in norm_coefficients])
    return _index_coefficients(norm_coefficients, result_type, should_load=False)


def get_row_coefficients(
    x: primitives.NormCoefficients,
    y: primitives.NormCoefficients,
    starts: np.ndarray | None,
    i: int,
) -> tuple[primitives.NormCoefficients, primitives.NormCoefficients]:
    """Return the arguments of `get_norm_coefficients` for tile row `i`. Compiled only."""
    raise NotImplementedError


@register_overload(get_row_coefficients)
def _overload_row_coefficients(
    x: types.Type, y: types.Type, starts: types.Type, i: types.Type
) -> Implementation:
    if starts == types.none:
        return lambda x, y, starts, i: (get_norm_coefficients(x, i), y)
    return lambda x, y, starts, i: (
        _get_coefficient_pointers(x, starts[i, 0]),
        _get_coefficient_pointers(y, starts[i, 1]),
    )


@register_overload(primitives.apply_distance_map)
def _overload_distance_map(
    step: types.Type, cosine_distance: types.Type, x: types.Type, y: types.Type
) -> Implementation:
    return step.instance_class.map_cosine_distance


@register_overload(primitives.apply_tangent_map)
def _overload_tangent_map(
    step: types.Type,
    cosine_distance: types.Type,
    new_cosine_distance: types.Type,
    tangent: types.Type,
    x: types.Type,
    y: types.Type,
) -> Implementation:
    return step.instance_class.map_tangent


@register_overload(primitives.evaluate_expression)
def _overload_evaluate_expression(
    expression: types.Type, xy: types.Type, xx: types.Type, yy: types.Type
) -> Implementation:
    return expression.instance_class.evaluate_node


@intrinsic
def _evaluate_estrin(
    typing_context: object, coefficients: types.UniTuple, x: types.Type
) -> tuple[object, Implementation]:
    """Unroll a polynomial by Estrin's scheme; LLVM does not unroll or vectorize a long loop."""

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: object,
        arguments: tuple[ir.Value, ir.Value],
    ) -> ir.Value:
        packed, power = arguments
        sums = [builder.extract_value(packed, k) for k in reversed(range(len(coefficients)))]
        while len(sums) > 1:
            unpaired = sums[len(sums) // 2 * 2 :]
            sums = [
                builder.fadd(low, builder.fmul(high, power, flags=FMA_FLAGS), flags=FMA_FLAGS)
                for low, high in zip(sums[::2], sums[1::2], strict=False)
            ] + unpaired
            power = builder.fmul(power, power)
        return sums[0]

    return coefficients.dtype(coefficients, coefficients.dtype), generate_code


@_register_float_overload(evaluate_polynomial)
def _overload_polynomial(coefficients: types.Type, x: types.Type) -> Implementation:
    return lambda coefficients, x: _evaluate_estrin(coefficients, x)


@register_overload(primitives.cast_like)
def _overload_cast_like(x: types.Type, constant: types.Type) -> Implementation:
    float_type = _get_float_layout(x)[0]
    return lambda x, constant: float_type(constant)


@_register_float_overload(primitives.where)
def _overload_where(
    condition: types.Type, if_true: types.Type, if_false: types.Type
) -> Implementation:
    return lambda condition, if_true, if_false: if_true if condition else if_false


@_register_float_overload(primitives.sqrt)
def _overload_sqrt(x: types.Type) -> Implementation:
    return lambda x: math.sqrt(x)


@_register_float_overload(primitives.frexp)
def _overload_frexp(x: types.Type) -> Implementation:
    float_type, integer_type, mantissa_bits = _get_float_layout(x)
    half_bits = float_type(0.5).view(integer_type)

    def frexp(x: float) -> tuple[float, float]:
        bits = float_type(x).view(integer_type)
        exponent = integer_type(integer_type(bits - half_bits) >> mantissa_bits)
        mantissa = integer_type(bits - (exponent << mantissa_bits)).view(float_type)
        return mantissa, float_type(exponent)

    return frexp


@_register_float_overload(primitives.expm1)
def _overload_expm1(x: types.Type) -> Implementation:
    float_type, integer_type, mantissa_bits = _get_float_layout(x)
    one_bits = float_type(1).view(integer_type)
    # exp(x) is negligible below `min_argument`.
    min_argument = float_type(-20 if float_type is np.float32 else -40)
    # Adding `rounding_constant` to a float rounds it to an integer, stored in the low bits.
    rounding_constant = float_type(1.5 * 2**mantissa_bits)
    term_count = 6 if float_type is np.float32 else 11
    taylor = tuple(float_type(1 / math.factorial(k + 1)) for k in reversed(range(term_count)))

    def expm1(x: float) -> float:
        # x = k log 2 + r with r small, and exp x = 2^k exp r.
        x = x if x > min_argument else min_argument
        shifted = float_type(x * float_type(1 / LN2) + rounding_constant)
        r = x - (shifted - rounding_constant) * float_type(LN2)
        power_bits = integer_type((shifted.view(integer_type) << mantissa_bits) + one_bits)
        power = power_bits.view(float_type)
        return power * (r * evaluate_polynomial(taylor, r)) + (power - float_type(1))

    return expm1
