"""Dual numbers: forward-mode automatic differentiation of NumPy code."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

SQRT_TWO_PI = np.sqrt(2 * np.pi)
MIN_DIVISOR = 1e-150  # bounds divisors, so a zero derivative stays zero at a singularity


def _compute_safe_reciprocal(x: np.ndarray) -> np.ndarray:
    """Return 1 / x, with `MIN_DIVISOR` in place of any x of smaller magnitude."""
    return 1 / np.where(abs(x) < MIN_DIVISOR, MIN_DIVISOR, x)


# The partial derivative in each argument, from the result r and the arguments.
PARTIAL_DERIVATIVES: dict[np.ufunc, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda r, a, b: 1, lambda r, a, b: 1),
    np.subtract: (lambda r, a, b: 1, lambda r, a, b: -1),
    np.multiply: (lambda r, a, b: b, lambda r, a, b: a),
    np.divide: (lambda r, a, b: 1 / b, lambda r, a, b: -r / b),
    np.power: (lambda r, a, b: b * a ** (b - 1.0), lambda r, a, b: special.xlogy(r, a)),
    np.maximum: (lambda r, a, b: a >= b, lambda r, a, b: a < b),
    np.minimum: (lambda r, a, b: a <= b, lambda r, a, b: a > b),
    np.logaddexp: (
        lambda r, a, b: special.expit(np.nan_to_num(a - b)),
        lambda r, a, b: special.expit(np.nan_to_num(b - a)),
    ),
    np.arctan2: (
        lambda r, a, b: b * _compute_safe_reciprocal(a * a + b * b),
        lambda r, a, b: -a * _compute_safe_reciprocal(a * a + b * b),
    ),
    np.negative: (lambda r, a: -1,),
    np.absolute: (lambda r, a: np.where(a < 0, -1, 1),),
    np.square: (lambda r, a: 2 * a,),
    np.sqrt: (lambda r, a: _compute_safe_reciprocal(2 * r),),
    np.exp: (lambda r, a: r,),
    np.expm1: (lambda r, a: r + 1,),
    np.log: (lambda r, a: _compute_safe_reciprocal(a),),
    np.log1p: (lambda r, a: _compute_safe_reciprocal(1 + a),),
    np.log2: (lambda r, a: _compute_safe_reciprocal(a) / np.log(2),),
    np.sin: (lambda r, a: np.cos(a),),
    np.cos: (lambda r, a: -np.sin(a),),
    np.sinh: (lambda r, a: np.cosh(a),),
    np.cosh: (lambda r, a: np.sinh(a),),
    np.tanh: (lambda r, a: 1 - r * r,),
    np.arcsin: (lambda r, a: _compute_safe_reciprocal(np.sqrt(1 - a * a)),),
    np.arccos: (lambda r, a: -_compute_safe_reciprocal(np.sqrt(1 - a * a)),),
    np.arctan: (lambda r, a: 1 / (1 + a * a),),
    special.erf: (lambda r, a: 2 / np.sqrt(np.pi) * np.exp(-a * a),),
    special.ndtr: (lambda r, a: np.exp(-a * a / 2) / SQRT_TWO_PI,),
    special.log_ndtr: (lambda r, a: np.exp(-a * a / 2 - r) / SQRT_TWO_PI,),
    special.owens_t: (
        lambda r, h, a: np.exp(-h * h / 2) * (0.5 - special.ndtr(a * h)) / SQRT_TWO_PI,
        lambda r, h, a: np.exp(-h * h * (1 + a * a) / 2) / (2 * np.pi * (1 + a * a)),
    ),
}


def get_primal_value(number: Any) -> Any:
    """Return the `value` of a dual number, or any other `number` unchanged."""
    return number.value if isinstance(number, DualNumber) else number


@dataclass(frozen=True, eq=False)
class DualNumber(NDArrayOperatorsMixin):
    """A float64 `value` with `derivatives` of shape (n_parameters, *value.shape)."""

    value: np.ndarray
    derivatives: np.ndarray
    itemsize = 8

    @staticmethod
    def apply_chain_rule(
        value: np.ndarray, partials: Iterable[tuple[Any, Any]]
    ) -> "DualNumber":
        """Return a function's `value` as a dual, from (partial derivative, argument) pairs."""
        value = np.asarray(value)
        first_term, *other_terms = (
            partial * number._align_derivatives(value.ndim)
            for partial, number in partials
            if isinstance(number, DualNumber)
        )
        derivatives = sum(other_terms, first_term)
        return DualNumber(value, np.broadcast_to(derivatives, (len(first_term), *value.shape)))

    def _align_derivatives(self, ndim: int) -> np.ndarray:
        return self.derivatives[(slice(None),) + (None,) * (ndim - self.value.ndim)]

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        values = [get_primal_value(number) for number in inputs]
        result = ufunc(*values)
        if result.dtype == bool or ufunc in (np.floor, np.sign):
            return result
        if ufunc is np.matmul and not isinstance(inputs[0], DualNumber):
            return DualNumber(result, inputs[0] @ self.derivatives)
        if ufunc not in PARTIAL_DERIVATIVES:
            return NotImplemented
        pairs = zip(PARTIAL_DERIVATIVES[ufunc], inputs, strict=True)
        return DualNumber.apply_chain_rule(
            result,
            [(rule(result, *values), x) for rule, x in pairs if isinstance(x, DualNumber)],
        )

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function is np.where:
            condition, *choices = inputs
            value = np.where(condition, *map(get_primal_value, choices))
            derivatives = [
                x._align_derivatives(value.ndim) if isinstance(x, DualNumber) else 0
                for x in choices
            ]
            condition = np.broadcast_to(condition, value.shape)
            return DualNumber(value, np.where(condition, *derivatives))
        if function is np.clip and len(inputs) == 3 and not options:
            return np.minimum(np.maximum(*inputs[:2]), inputs[2])
        if function in (np.zeros_like, np.ones_like):
            return function(self.value)
        return NotImplemented

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, index: Any) -> "DualNumber":
        derivative_index = (slice(None), *np.index_exp[index])
        return DualNumber(self.value[index], self.derivatives[derivative_index])

    def __iter__(self) -> Iterator["DualNumber"]:
        return (self[index] for index in range(len(self.value)))

    def reshape(self, shape: tuple[int, ...]) -> "DualNumber":
        """Return a dual number whose `value` has this `shape`."""
        derivative_shape = (len(self.derivatives), *shape)
        return DualNumber(self.value.reshape(shape), self.derivatives.reshape(derivative_shape))
