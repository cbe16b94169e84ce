"""A stack of layers in one precision, and the values that it precomputes for each input."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from .._backends.base import Backend, NormData
from .._backends.cpu.backend import CPU
from .._layers import Layer
from .._layers.builtin import build_program
from .._layers.images import get_image_layer
from .._layers.primitives import NormCoefficients
from .._layers.program import (
    AngleState,
    Operation,
    Program,
    Steps,
    apply_steps,
    build_steps,
    propagate_norms,
)
from .._runtime.runtime import Runtime
from .._utils.arrays import DeviceArray, Index, is_all_between
from .._utils.vectors import Vectors
from .base_kernels import BaseKernel, Indexable, InnerProduct, LearnedDistance
from .images import ImageNetwork


@dataclass(frozen=True, eq=False)
class PreparedInputs:
    """Input vectors with the values that a stack precomputes from their norms.

    Attributes
    ----------
    stack : Stack
        The kernel.
    base_kernel : BaseKernel
        Its first stage.
    rows : Indexable
        The inputs, prepared for `base_kernel`.
    norm_coefficients : list
        For each operation, a tuple of the functions of each point's norm that its step reads.
    norm : array of shape (n_points,)
        The norms after the last layer.
    diagonal : ndarray of shape (n_points,)
        k(x, x) for each point, in float64, on the host.
    backend : Backend
        The owner of the other arrays.
    steps : list
        The stack's steps, with constants of the type that `backend` needs.
    """

    stack: "Stack"
    base_kernel: BaseKernel
    rows: Indexable
    norm_coefficients: list[NormCoefficients]
    norm: DeviceArray
    diagonal: np.ndarray
    backend: Backend
    steps: Steps

    def __len__(self) -> int:
        return len(self.diagonal)

    def __getitem__(self, index: Index) -> "PreparedInputs":
        n_points = len(self.diagonal)
        if isinstance(index, slice) and index.indices(n_points) == (0, n_points, 1):
            return self
        norm_coefficients = [
            coefficients and tuple([coefficient[index] for coefficient in coefficients])
            for coefficients in self.norm_coefficients
        ]
        return PreparedInputs(
            self.stack,
            self.base_kernel,
            self.rows[index],
            norm_coefficients,
            self.norm[index],
            self.diagonal[index],
            self.backend,
            self.steps,
        )

    def get_norm_data(self, first_step: int) -> NormData:
        """Return the norm coefficients from the index `first_step` on, and the output norms."""
        return NormData(self.norm_coefficients[first_step:], self.norm)

    def copy_to_device(self, backend: Backend) -> "PreparedInputs":
        """Return these inputs, which must be on the CPU back end, on `backend`."""
        if backend.name == self.backend.name:
            return self
        stack = self.stack
        return replace(
            self,
            rows=self.base_kernel.copy_to_device(self.rows, backend),
            norm_coefficients=[
                tuple(map(backend.copy_to_device, coefficients))
                for coefficients in self.norm_coefficients
            ],
            norm=backend.copy_to_device(self.norm),
            backend=backend,
            steps=build_steps(stack.program, backend.get_float_type(stack.dtype), stack.ntk),
        )


@dataclass(frozen=True)
class Stack:
    """The kernel ``gain * k - offset``, where k is that of `layers`.

    Attributes
    ----------
    layers : tuple of Layer
        The first is nearest the input.
    ntk : bool
        Whether k is the tangent kernel.
    dtype : {"float32", "float64"}
        The precision of the tiles.
    is_normalized : bool
        Whether k is first normalized to a unit diagonal.
    gain, offset : float
        They are applied before a value is rounded to `dtype`.
    """

    layers: tuple[Layer, ...]
    ntk: bool
    dtype: str
    is_normalized: bool = False
    gain: float = 1.0
    offset: float = 0.0

    @cached_property
    def network(self) -> ImageNetwork | None:
        """The leading image layers, or None. `program` and `steps` cover only later layers."""
        image = get_image_layer(self.layers)
        return ImageNetwork(image, self.layers[1:], self.ntk, self.dtype) if image else None

    @cached_property
    def program(self) -> Program:
        """The concatenated programs of the layers."""
        return [item for program in self._layer_programs for item in program]

    @cached_property
    def layer_starts(self) -> list[int]:
        """The index in `program` at which each layer starts, followed by the total length."""
        return [0, *accumulate(map(len, self._layer_programs))]

    @cached_property
    def _layer_programs(self) -> list[Program]:
        return [build_program([layer]) for layer in self.layers[self._image_layer_count :]]

    @property
    def _image_layer_count(self) -> int:
        return self.network.depth if self.network else 0

    @cached_property
    def steps(self) -> Steps:
        """The step of each operation, with constants in `dtype`."""
        return build_steps(self.program, CPU.get_float_type(self.dtype), self.ntk)

    @cached_property
    def bytes_per_point(self) -> int:
        """An upper bound on the bytes of `PreparedInputs` per point, excluding its row."""
        coefficient_count = sum(
            item._max_coefficient_count for item in self.program if isinstance(item, Operation)
        )
        return 8 * (5 + coefficient_count) + (
            self.network.bytes_per_image if self.network else 0
        )

    def reserve_memory(self, runtime: Runtime) -> Runtime:
        """Reserve the per-thread memory of the image layers, if there are any."""
        return self.network.reserve_memory(runtime) if self.network else runtime

    def _select_base_kernel(self, vectors: Vectors) -> BaseKernel:
        """Return the first stage of this kernel on `vectors`."""
        if self.network:
            return self.network
        if vectors.distance_coefficients is not None:
            return LearnedDistance(vectors.distance_coefficients, self.ntk)
        return InnerProduct(self.ntk)

    def prepare_inputs(self, vectors: Vectors) -> PreparedInputs:
        """Propagate the log norms of `vectors` through the layers, on the CPU back end."""
        base_kernel = self._select_base_kernel(vectors)
        with np.errstate(all="ignore"):  # non-finite values raise errors that name the layer
            rows, log_norm, tangent = base_kernel.prepare_inputs(
                vectors, self._cast_coefficients
            )
            log_norms, norm_coefficients = propagate_norms(self.program, log_norm)
            for index, operation in enumerate(self.program):
                if norm_coefficients[index] and isinstance(operation, Operation):
                    norm_coefficients[index] = self._cast_coefficients(
                        operation, norm_coefficients[index], self._find_layer_index(index)
                    )
            if self.ntk:
                zeros = np.zeros(len(vectors))
                diagonal_state = AngleState(zeros, zeros + tangent)
                tangent = apply_steps(
                    self.steps, diagonal_state, norm_coefficients, norm_coefficients
                ).compute_normalized_kernel()
            norm = self._compute_output_norm(log_norms, tangent)
        diagonal = norm * norm * tangent - self.offset
        return PreparedInputs(
            self, base_kernel, rows, norm_coefficients, norm, diagonal, CPU, self.steps
        )

    def _cast_coefficients(
        self, operation: Operation, norm_coefficients: NormCoefficients, depth: int
    ) -> NormCoefficients:
        dtype = "float64" if operation._has_float64_coefficients else self.dtype
        # Steps multiply two coefficients, so each must be below sqrt(max float of `dtype`).
        leading_sum = (
            norm_coefficients[0] + norm_coefficients[1]
            if len(norm_coefficients) > 1
            else norm_coefficients[0]
        )
        if not is_all_between(leading_sum, -2.0, 1e18 if dtype == "float32" else 1e150):
            raise self._make_overflow_error(depth)
        return tuple(
            [np.ascontiguousarray(coefficient, dtype) for coefficient in norm_coefficients]
        )

    def _compute_output_norm(
        self, log_norms: list[np.ndarray], tangent: np.ndarray | float
    ) -> np.ndarray:
        n_points = len(log_norms[0])
        if self.is_normalized:
            return np.full(n_points, (self.gain / tangent) ** 0.5)
        norm = np.exp(log_norms[-1]) * math.sqrt(self.gain)
        max_value = float(np.finfo(self.dtype).max)
        if not (norm * norm * tangent).max() < max_value:
            overflows = [
                not 2 * log_norm.max() < math.log(max_value) for log_norm in log_norms[1:]
            ]
            index = overflows.index(True) if any(overflows) else len(overflows) - 1
            raise self._make_overflow_error(self._find_layer_index(index))
        return norm

    def _find_layer_index(self, index: int) -> int:
        """Return the index of the layer that contains operation `index`; -1 is the input."""
        return self._image_layer_count + bisect_right(self.layer_starts, index) - 1

    def _make_overflow_error(self, depth: int) -> ValueError:
        location = "the input"
        if depth >= 0:
            location = f"layer {self.layers[depth]!r}, number {depth + 1} of {len(self.layers)}"
        return ValueError(
            f"The kernel overflows {self.dtype}, or is undefined, at {location}. Scale the "
            "rows of X to a norm of about 1, insert Normalize() between the layers, or fit "
            "with scale=True."
        )
