"""The base class of the built-in layers, and the conversion of layers to a program."""

from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from .base import Layer
from .custom import CustomOperation
from .dual import DualNumber
from .primitives import Operand
from .program import (
    AngleState,
    BranchInstruction,
    Operation,
    Program,
    apply_steps,
    build_steps,
    propagate_norms,
)

MIN_NORM = 1e-50  # replaces a norm of zero in `derivative`
# A tangent kernel so large that a layer's additive term is below rounding error.
DOMINANT_TANGENT = 1e30


class BuiltInLayer(Layer):
    """A layer that computes `covariance` and `derivative` from the formulas of its steps."""

    _continuous_parameters: ClassVar[tuple[str, ...]] = ()  # names of the learnable fields

    def covariance(self, xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
        """Return the next kernel's k(x, y), entry by entry; see `Layer.covariance`."""
        return np.asarray(self._evaluate_kernel(_to_cosine_distance(xy, xx, yy), None, xx, yy))

    def derivative(self, xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
        """Return the derivative of `covariance` in `xy`; see `Layer.derivative`."""
        cosine_distance = _to_cosine_distance(xy, xx, yy)
        xx = np.maximum(xx, MIN_NORM**2)
        yy = np.maximum(yy, MIN_NORM**2)
        norm_product = np.broadcast_to(np.sqrt(xx) * np.sqrt(yy), cosine_distance.shape)
        if has_tangent_kernel(self._build_program()):
            # The new tangent is a constant plus `derivative * tangent`.
            tangent = DOMINANT_TANGENT * (1 + norm_product)
            new_tangent = self._evaluate_kernel(cosine_distance, tangent / norm_product, xx, yy)
            return np.asarray(new_tangent / tangent)
        dual_distance = DualNumber(cosine_distance, -1 / norm_product[None])
        dual = self._evaluate_kernel(dual_distance, None, xx, yy)
        return np.array(dual.derivatives[0])  # type: ignore[union-attr]

    def _build_program(self) -> Program:
        assert isinstance(self, Operation)
        return [self]

    def _evaluate_kernel(
        self,
        cosine_distance: Operand,
        tangent: "Operand | None",
        xx: np.ndarray,
        yy: np.ndarray,
    ) -> Operand:
        program = self._build_program()
        coefficient_pair = []
        norm_product = 1.0
        with np.errstate(divide="ignore"):
            for variance in (np.asarray(xx, float), np.asarray(yy, float)):
                shape = variance.shape
                log_norms, coefficients = propagate_norms(program, np.log(variance.ravel()) / 2)
                coefficient_pair.append(
                    [tuple(array.reshape(shape) for array in arrays) for arrays in coefficients]
                )
                norm_product = norm_product * np.exp(log_norms[-1]).reshape(shape)
        steps = build_steps(program, float, tangent is not None)
        angles = apply_steps(steps, AngleState(cosine_distance, tangent), *coefficient_pair)
        return norm_product * angles.compute_normalized_kernel()


def _to_cosine_distance(xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
    norm_product = np.where(np.equal(xx, yy), xx, np.sqrt(xx) * np.sqrt(yy))
    cosine = xy / np.where(norm_product > 0, norm_product, 1.0)
    return np.asarray(np.clip(1 - cosine, 0, 2), float)


def build_program(layers: Iterable[Layer]) -> list[Operation | BranchInstruction]:
    """Return the program of `layers`, with a `CustomOperation` for each user-defined layer.

    A subclass of a built-in layer is user-defined if it overrides `covariance` or `derivative`.
    """
    program: list[Operation | BranchInstruction] = []
    for layer in layers:
        cls = type(layer)
        uses_builtin_methods = (
            cls.covariance is BuiltInLayer.covariance
            and cls.derivative is BuiltInLayer.derivative
        )
        if isinstance(layer, BuiltInLayer) and uses_builtin_methods:
            program += layer._build_program()
        else:
            program.append(_wrap_custom_layer(layer))
    return program


def _wrap_custom_layer(layer: Layer) -> CustomOperation:
    # An inherited `derivative` is not valid for an overridden `covariance`.
    is_inherited = type(layer).derivative in (Layer.derivative, BuiltInLayer.derivative)
    return CustomOperation(layer, has_derivative=not is_inherited)


def has_tangent_kernel(program: Program) -> bool:
    """Return True if every operation of `program` defines a tangent kernel."""
    try:
        build_steps(program, float, ntk=True)
    except ValueError:
        return False
    return True
