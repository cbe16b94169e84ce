"""Tracing of user-defined arithmetic into an expression tree that numba can compile.

The user's method is called once on `SymbolicArray` objects. The nodes are named tuples, so the
tree's structure is a numba type, and numba caches one compiled loop on disk per structure.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .degree_steps import fit_arcsine_series
from .primitives import Expression, Operand, compute_arcsine, evaluate_expression, sqrt, where

MAX_NODE_COUNT = 80  # a larger tree would take too long to compile
MAX_EXPONENT = 8


class ConstantNode(NamedTuple):
    """A scalar constant."""

    number: float

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        return self.number


class CovarianceNode(NamedTuple):
    """k(x, y)."""

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        return xy


class XVarianceNode(NamedTuple):
    """k(x, x)."""

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        return xx


class YVarianceNode(NamedTuple):
    """k(y, y)."""

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        return yy


class AddNode(NamedTuple):
    """A sum."""

    left: Expression
    right: Expression

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        left = evaluate_expression(self.left, xy, xx, yy)
        return left + evaluate_expression(self.right, xy, xx, yy)


class MultiplyNode(NamedTuple):
    """A product."""

    left: Expression
    right: Expression

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        left = evaluate_expression(self.left, xy, xx, yy)
        return left * evaluate_expression(self.right, xy, xx, yy)


class DivideNode(NamedTuple):
    """A quotient."""

    left: Expression
    right: Expression

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        left = evaluate_expression(self.left, xy, xx, yy)
        return left / evaluate_expression(self.right, xy, xx, yy)


class MaximumNode(NamedTuple):
    """A maximum, which is NaN if either operand is NaN."""

    left: Expression
    right: Expression

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        left = evaluate_expression(self.left, xy, xx, yy)
        right = evaluate_expression(self.right, xy, xx, yy)
        return where((left < right) | (right != right), right, left)


class NegateNode(NamedTuple):
    """A negation."""

    operand: Expression

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        return -evaluate_expression(self.operand, xy, xx, yy)


class SquareNode(NamedTuple):
    """A square."""

    operand: Expression

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        operand = evaluate_expression(self.operand, xy, xx, yy)
        return operand * operand


class SqrtNode(NamedTuple):
    """A square root."""

    operand: Expression

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        return sqrt(evaluate_expression(self.operand, xy, xx, yy))


class ArcsineNode(NamedTuple):
    """An arcsine."""

    operand: Expression
    series: tuple[float, ...]

    def evaluate_node(self, xy: Operand, xx: Operand, yy: Operand) -> Operand:
        z = evaluate_expression(self.operand, xy, xx, yy)
        angle = compute_arcsine(self.series, abs(z), 1 - abs(z))
        return where(z < 0, -angle, angle)


def _build_power_node(base: Expression, exponent: Expression) -> Expression:
    """Return the tree of ``base ** exponent``.

    Raise TypeError unless `exponent` is a nonzero constant multiple of 1/2 with a magnitude of
    at most `MAX_EXPONENT`.
    """
    if not (isinstance(exponent, ConstantNode) and 0 < abs(exponent.number) <= MAX_EXPONENT):
        raise TypeError
    n = exponent.number
    if n < 0:
        return DivideNode(ConstantNode(1.0), _build_power_node(base, ConstantNode(-n)))
    if n in (0.5, 1):
        return base if n == 1 else SqrtNode(base)
    if n % 2 == 0:
        return SquareNode(_build_power_node(base, ConstantNode(n / 2)))
    if n < 1:
        raise TypeError
    return MultiplyNode(base, _build_power_node(base, ConstantNode(n - 1)))


NODE_BUILDERS: dict[np.ufunc, Callable[..., Expression]] = {
    np.add: AddNode,
    np.subtract: lambda a, b: AddNode(a, NegateNode(b)),
    np.multiply: MultiplyNode,
    np.divide: DivideNode,
    np.power: _build_power_node,
    np.negative: NegateNode,
    np.square: SquareNode,
    np.sqrt: SqrtNode,
    np.absolute: lambda a: MaximumNode(a, NegateNode(a)),
    np.maximum: MaximumNode,
    np.minimum: lambda a, b: NegateNode(MaximumNode(NegateNode(a), NegateNode(b))),
    np.arcsin: lambda a: ArcsineNode(a, fit_arcsine_series(float)),
    np.arccos: lambda a: AddNode(
        ConstantNode(math.pi / 2), NegateNode(ArcsineNode(a, fit_arcsine_series(float)))
    ),
}


@dataclass(frozen=True, eq=False)
class SymbolicArray(NDArrayOperatorsMixin):
    """A placeholder for an array that records operations. Unsupported ones raise an error."""

    expression: Expression

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        nodes = [
            x.expression if isinstance(x, SymbolicArray) else ConstantNode(float(x))
            for x in inputs
        ]
        expression = NODE_BUILDERS[ufunc](*nodes)
        if _count_nodes(expression) > MAX_NODE_COUNT:
            return NotImplemented
        return SymbolicArray(expression)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function is np.clip and len(inputs) == 3 and not options:
            return np.minimum(np.maximum(*inputs[:2]), inputs[2])
        return NotImplemented

    def __array__(self, *arguments: object, **options: object) -> np.ndarray:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


def _count_nodes(node: Any) -> int:
    return 1 + sum(map(_count_nodes, node)) if hasattr(node, "_fields") else 0


def trace_expression(method: Callable[..., Any]) -> Expression | None:
    """Return the tree of ``method(xy, xx, yy)``, or None if it cannot be traced."""
    try:
        result = method(
            SymbolicArray(CovarianceNode()),
            SymbolicArray(XVarianceNode()),
            SymbolicArray(YVarianceNode()),
        )
    except Exception:  # on any failure, the caller falls back to calling `method` on arrays
        return None
    return result.expression if isinstance(result, SymbolicArray) else None
