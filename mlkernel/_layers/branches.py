"""Layers that run several stacks on the previous kernel, and combine the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from .affine import BiasStep
from .base import FloatType, Layer
from .builtin import BuiltInLayer, build_program
from .parsing import LayersLike, is_sequence, parse_layers
from .primitives import (
    NormCoefficients,
    Operand,
    Step,
    apply_distance_map,
    cast_like,
    unwrap_distance,
)
from .program import BranchInstruction, Operation, Program

# After a JOIN, `cosine_distance` and `tangent` are pairs, with one entry for each branch.


class SumOperation(Operation):
    """The sum of two kernels."""

    def _propagate_norms(
        self, log_norm: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, NormCoefficients]:
        new_log_norm = np.logaddexp(2 * log_norm[0], 2 * log_norm[1]) / 2
        norm_fractions = [
            np.where(new_log_norm == -np.inf, 0.5**0.5, np.exp(branch_log_norm - new_log_norm))
            for branch_log_norm in log_norm
        ]
        return new_log_norm, tuple(norm_fractions)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        return SumStep(BiasStep())


class SumStep(NamedTuple):
    """The step of `Sum`. Norm coefficients: each branch's norm divided by the new norm."""

    bias_step: BiasStep  # computes the sum for a cosine distance of zero in the second branch

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return 1 minus the weighted sum of the cosines, in a form without cancellation."""
        first_term = apply_distance_map(self.bias_step, cosine_distance[0], x, y)
        return first_term + x[1] * y[1] * unwrap_distance(cosine_distance[1])

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the sum of the tangent kernels."""
        return x[0] * y[0] * tangent[0] + x[1] * y[1] * tangent[1]


class ProductOperation(Operation):
    """The product of two kernels."""

    def _propagate_norms(
        self, log_norm: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, NormCoefficients]:
        return log_norm[0] + log_norm[1], ()

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        return ProductStep()


class ProductStep(NamedTuple):
    """The step of `Product`: the new cosine is the product of the cosines of the branches."""

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return the cosine distance of the product kernel."""
        first_distance = unwrap_distance(cosine_distance[0])
        first_cosine = cast_like(first_distance, 1) - first_distance
        return abs(first_distance + first_cosine * unwrap_distance(cosine_distance[1]))

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel, by the product rule."""
        one = cast_like(new_cosine_distance, 1)
        return (
            tangent[0] * (one - unwrap_distance(cosine_distance[1]))
            + (one - unwrap_distance(cosine_distance[0])) * tangent[1]
        )


def _build_branch_program(
    stacks: Sequence[Sequence[Layer]], merge_operation: Operation
) -> Program:
    first_program = build_program(stacks[0])
    if len(stacks) == 1:
        return first_program
    return [
        BranchInstruction.FORK,
        *first_program,
        BranchInstruction.SWAP,
        *_build_branch_program(stacks[1:], merge_operation),
        BranchInstruction.JOIN,
        merge_operation,
    ]


@dataclass(frozen=True)
class BranchingLayer(BuiltInLayer):
    """A layer that applies each of `stacks` to the previous kernel and merges the results."""

    stacks: Sequence[LayersLike]
    _merge_operation: ClassVar[Operation]

    def __post_init__(self) -> None:
        stacks = self.stacks
        if not (is_sequence(stacks) and len(stacks) and all(map(is_sequence, stacks))):
            name = type(self).__name__
            raise TypeError(
                f"{name} takes a list of stacks, such as {name}([[1], [0, 1]]), got {stacks!r}."
            )
        object.__setattr__(self, "stacks", tuple(map(parse_layers, stacks)))

    def _build_program(self) -> Program:
        stacks = list(map(parse_layers, self.stacks))
        return _build_branch_program(stacks, self._merge_operation)


@dataclass(frozen=True)
class Sum(BranchingLayer):
    """Add the outputs of independent branches: their kernels and tangent kernels add.

    Parameters
    ----------
    stacks : sequence of sequences of float or Layer
        The branches, each applied to the previous kernel. ``[]`` is the identity.

    Examples
    --------
    >>> from mlkernel import MultilayerKernel, Sum
    >>> MultilayerKernel([Sum([[0], [2]])])([[1.0, 0.0], [0.0, 1.0]]).round(6)
    array([[4., 1.],
           [1., 4.]])
    """

    _merge_operation = SumOperation()


@dataclass(frozen=True)
class Product(BranchingLayer):
    """Multiply the outputs of independent branches, as a gate does: their kernels multiply.

    Parameters
    ----------
    stacks : sequence of sequences of float or Layer
        The branches, each applied to the previous kernel. ``[]`` is the identity.

    Examples
    --------
    >>> from mlkernel import MultilayerKernel, Product
    >>> MultilayerKernel([Product([[0], [2]])])([[1.0, 0.0], [0.0, 1.0]]).round(6)
    array([[3.  , 0.25],
           [0.25, 3.  ]])
    """

    _merge_operation = ProductOperation()


@dataclass(frozen=True)
class Residual(BuiltInLayer):
    """A residual block: its input plus a branch. It is ``Sum([[], layers])``.

    Parameters
    ----------
    layers : sequence of float or Layer
        The branch.

    Examples
    --------
    >>> from mlkernel import Affine, MultilayerKernel, Residual
    >>> MultilayerKernel([Residual([1, Affine(0.5, 0)])], depth=4).diag([[1.0, 0.0]]).round(6)
    array([5.0625])
    """

    layers: LayersLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", parse_layers(self.layers))

    def _build_program(self) -> Program:
        return _build_branch_program([(), parse_layers(self.layers)], SumOperation())
