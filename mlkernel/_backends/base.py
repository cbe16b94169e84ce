"""The interface of a back end.

A tile of kernel values is computed in two stages. The first returns its *state*, an array of
shape (1 + ntk, n_rows, n_columns): the cosine distances of the pairs of inputs and, if `ntk`,
their tangent kernel divided by both norms. The second passes the state through the layers.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .._layers.base import FloatType
from .._layers.primitives import NormCoefficients
from .._layers.program import Steps
from .._utils.arrays import DeviceArray, Matrix
from .._utils.vectors import Vectors

# Keyed by itemsize. For a smaller cosine distance, the relative error of the matrix product
# exceeds 1e-10 (float32: 1e-4), so the distance comes from the chord between the unit vectors.
CHORD_THRESHOLDS = {4: 1e-3, 8: 1e-5}
# A smaller cosine distance is the rounding error of the chord itself: the rows are parallel.
PARALLEL_THRESHOLD = 1e-29

CoefficientsByStep = Sequence[NormCoefficients]


class DeviceUnavailableError(ValueError):
    """The requested device is not available on this machine."""


class NormData(NamedTuple):
    """For the rows or columns of a tile, each step's norm coefficients and the output norms."""

    coefficients: CoefficientsByStep
    norm: DeviceArray


class Backend(ABC):
    """An array type on one device, and the operations on it.

    Attributes
    ----------
    name : str
        The estimator's `device` parameter.
    tile_size : int
        The number of rows of a square tile.
    stored_tile_size : int
        The same for a stored tile, which `multiply_both_sides` reads twice.
    min_tile_width : int
        A taller tile with fewer columns is faster to compute as its transpose.
    thread_memory : float
        The bytes that one thread needs for its tiles and buffers.
    uses_thread_pool : bool
        Whether tiles run on mlkernel's threads. If False, the library parallelizes each call.
    supports_sparse, supports_images : bool
        Whether inputs may be sparse, and whether a stack may have image layers.
    prefers_direct_solves : bool
        Whether a factorization in the kernel's precision is the fastest exact ridge method.
    """

    name: str
    tile_size: int
    stored_tile_size: int
    min_tile_width: int
    thread_memory: float
    uses_thread_pool: bool
    supports_sparse: bool
    supports_images: bool
    prefers_direct_solves: bool

    @property
    @abstractmethod
    def xp(self) -> ModuleType:
        """The array namespace. Use only functions that NumPy and torch define alike."""

    def __enter__(self) -> None:  # noqa: B027
        """Apply the device settings that a call needs, until `__exit__`."""

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        """Restore the device settings."""

    @abstractmethod
    def get_free_bytes(self) -> float:
        """Return the free bytes of device memory; infinity if the device uses host memory."""

    @abstractmethod
    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Allocate an uninitialized array on the device."""

    @abstractmethod
    def allocate_zeros(self, shape: tuple[int, ...]) -> DeviceArray:
        """Allocate an array of float64 zeros on the device."""

    @abstractmethod
    def copy_to_device(self, array: np.ndarray) -> DeviceArray:
        """Return `array` on the device. The CPU back end makes no copy."""

    @abstractmethod
    def copy_to_host(self, array: DeviceArray) -> np.ndarray:
        """Return a device `array` as a NumPy array. The CPU back end makes no copy."""

    @abstractmethod
    def cast_like(self, array: DeviceArray, like: DeviceArray) -> DeviceArray:
        """Return a NumPy or device `array` on the device, in the dtype of `like`."""

    @abstractmethod
    def cast_array(self, array: DeviceArray, dtype: str) -> DeviceArray:
        """Return a device `array` in `dtype`, without a copy if it already has that type."""

    @abstractmethod
    def clone_array(self, array: DeviceArray) -> DeviceArray:
        """Return a C-ordered copy of a device `array`."""

    @abstractmethod
    def add_product(
        self, total: DeviceArray, coefficients: Matrix, rows: slice, tile: DeviceArray
    ) -> None:
        """Add ``coefficients[rows].T @ tile`` to `total`, of shape (n_outputs, n_columns).

        `coefficients` is a device array, a NumPy array or a CSR array.
        """

    @abstractmethod
    def round_tile(
        self, tile: DeviceArray, offset: float, factor: float, out: DeviceArray
    ) -> None:
        """Write ``(tile - offset) * factor`` into `out`, of float32 or int16."""

    @abstractmethod
    def multiply_both_sides(
        self, tile: DeviceArray, left: DeviceArray, right: DeviceArray
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return ``right @ tile.T`` and ``left @ tile`` in float32, for a rounded `tile`."""

    @abstractmethod
    def compute_inverse_cholesky(self, matrix: DeviceArray) -> DeviceArray:
        """Return the inverse of `compute_cholesky`'s result. It may overwrite `matrix`."""

    @abstractmethod
    def compute_cholesky(self, block: DeviceArray) -> DeviceArray:
        """Return the Cholesky factor L of `block`'s lower triangle, or raise LinAlgError."""

    @abstractmethod
    def solve_triangular(
        self, block: DeviceArray, factor: DeviceArray, transposed: bool
    ) -> None:
        """Overwrite `block` with ``block @ inv(L.T if transposed else L)``, for L = `factor`.

        `factor` is lower triangular.
        """

    @abstractmethod
    def get_float_type(self, dtype: str) -> FloatType:
        """Return the type of a step's constants for tiles of `dtype`."""

    @abstractmethod
    def compute_inner_product_state(self, x: Vectors, y: Vectors, ntk: bool) -> DeviceArray:
        """Return the state of a tile from the angles between the rows of `x` and `y`."""

    @abstractmethod
    def compute_metric_state(
        self, x: DeviceArray, y: DeviceArray, coefficients: np.ndarray, ntk: bool
    ) -> DeviceArray:
        """Return the state of a tile whose cosines are 1 / (1 + D), for a distance D.

        `coefficients` has shape (3, n_columns). With a column's entries a, b and cap, and the
        difference ``t = min(|x - y|, cap)``, the column adds ``a t + b t^2`` to D.
        """

    @abstractmethod
    def apply_steps(
        self, steps: Steps, state: DeviceArray, x: CoefficientsByStep, y: CoefficientsByStep
    ) -> None:
        """Apply `steps` to a tile's `state`, in place."""

    @abstractmethod
    def compute_kernel_values(
        self, steps: Steps, state: DeviceArray, x: NormData, y: NormData, offset: float
    ) -> DeviceArray:
        """Return the kernel values after `steps`, minus `offset`. It may overwrite `state`."""
