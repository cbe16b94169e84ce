"""Base kernels: how two inputs are compared, before the layers that act on their angle."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from .._backends.base import Backend
from .._layers.primitives import NormCoefficients
from .._layers.program import Operation
from .._utils.arrays import DeviceArray, Index, get_row_width
from .._utils.vectors import Vectors

WORK_PER_LAYER = 16  # a layer's cost for one entry, in multiply-adds

# Casts an operation's coefficients to the tile dtype. The int is the layer index, for errors.
CoefficientCaster = Callable[[Operation, NormCoefficients, int], NormCoefficients]


class Indexable(Protocol):
    """Data with one entry for each input."""

    def __getitem__(self, index: Index) -> Self: ...


Rows = TypeVar("Rows", bound=Indexable)


class BaseInputs(NamedTuple, Generic[Rows]):
    """Inputs prepared for a base kernel.

    Attributes
    ----------
    rows : Rows
        What the base kernel compares.
    log_norm : ndarray of shape (n_points,)
        The log norms at the output of the base kernel.
    tangent : ndarray of shape (n_points,) or float
        The tangent kernel of each input with itself, divided by its squared norm.
    """

    rows: Rows
    log_norm: np.ndarray
    tangent: np.ndarray | float = 1.0


class BaseKernel(ABC, Generic[Rows]):
    """The first stage of a kernel, which turns pairs of inputs into the state of a tile.

    Attributes
    ----------
    is_expensive : bool
        Whether one pair costs so much that tiles are small and worth sending to a cluster.
    """

    is_expensive = False

    @abstractmethod
    def prepare_inputs(
        self, vectors: Vectors, cast_coefficients: CoefficientCaster
    ) -> BaseInputs[Rows]:
        """Compute, on the host, what depends on one input alone."""

    @abstractmethod
    def copy_to_device(self, rows: Rows, backend: Backend) -> Rows:
        """Return prepared `rows` on `backend`, or raise ValueError if it cannot use them."""

    @abstractmethod
    def compute_state(self, x: Rows, y: Rows, backend: Backend) -> DeviceArray:
        """Return the state of the tile between `x` and `y`; see `_backends.base`."""

    @abstractmethod
    def estimate_work(self, rows: Rows) -> int:
        """Return the estimated number of multiply-adds for one pair of inputs."""


@dataclass(frozen=True, eq=False)
class InnerProduct(BaseKernel[Vectors]):
    """The inner product of dense or sparse vectors."""

    ntk: bool

    def prepare_inputs(
        self, vectors: Vectors, cast_coefficients: CoefficientCaster
    ) -> BaseInputs[Vectors]:
        return BaseInputs(vectors, vectors.log_norm)

    def copy_to_device(self, rows: Vectors, backend: Backend) -> Vectors:
        if not (backend.supports_sparse or isinstance(rows.values, np.ndarray)):
            raise ValueError(f'device={backend.name!r} takes dense X only; use device="cpu".')
        return replace(
            rows,
            values=backend.copy_to_device(rows.values),
            inverse_norm=backend.copy_to_device(rows.inverse_norm),
        )

    def compute_state(self, x: Vectors, y: Vectors, backend: Backend) -> DeviceArray:
        return backend.compute_inner_product_state(x, y, self.ntk)

    def estimate_work(self, rows: Vectors) -> int:
        return get_row_width(rows.values)


@dataclass(frozen=True, eq=False)
class LearnedDistance(BaseKernel[np.ndarray]):
    """The cosine 1 / (1 + D) between points of norm 1, for a distance D with `coefficients`."""

    coefficients: np.ndarray
    ntk: bool

    def prepare_inputs(
        self, vectors: Vectors, cast_coefficients: CoefficientCaster
    ) -> BaseInputs[np.ndarray]:
        return BaseInputs(vectors.values, vectors.log_norm)

    def copy_to_device(self, rows: np.ndarray, backend: Backend) -> DeviceArray:
        return backend.copy_to_device(rows)

    def compute_state(self, x: DeviceArray, y: DeviceArray, backend: Backend) -> DeviceArray:
        return backend.compute_metric_state(x, y, self.coefficients, self.ntk)

    def estimate_work(self, rows: DeviceArray) -> int:
        return rows.shape[1]
