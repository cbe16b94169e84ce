"""The `Backend` of NumPy arrays."""

from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import get_blas_funcs

from ..._layers.base import FloatType
from ..._layers.program import Steps, traverse_program
from ..._utils import lapack
from ..._utils.arrays import DeviceArray, Matrix
from ..._utils.blas import limit_blas_threads
from ..._utils.vectors import Vectors
from ..base import Backend, CoefficientsByStep, NormData
from . import loops
from .column_distances import compute_column_distances, convert_to_cosine_distances
from .cosine_distances import write_cosine_distances
from .steps import apply_step

MAX_TRSM_SIZE = 64
# Up to this count, BLAS takes longer to pack a tile than to multiply by it.
MAX_FUSED_VECTOR_COUNT = 6


class CpuBackend(Backend):
    """The CPU, with NumPy arrays, BLAS and compiled loops."""

    name = "cpu"
    tile_size = 480  # not a power of two, whose columns would collide in the cache
    stored_tile_size = 352  # so that a tile stays in the cache for its second product
    min_tile_width = 16  # a loop over fewer entries does not vectorize
    thread_memory = 20e6
    uses_thread_pool = True
    supports_sparse = True
    supports_images = True
    prefers_direct_solves = False

    @property
    def xp(self) -> ModuleType:
        return np

    def get_free_bytes(self) -> float:
        return np.inf

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        return np.empty(shape, dtype)

    def allocate_zeros(self, shape: tuple[int, ...]) -> DeviceArray:
        return np.zeros(shape)

    def copy_to_device(self, array: np.ndarray) -> DeviceArray:
        return array

    def copy_to_host(self, array: DeviceArray) -> np.ndarray:
        return array

    def cast_like(self, array: DeviceArray, like: DeviceArray) -> DeviceArray:
        return array.astype(like.dtype, copy=False)

    def cast_array(self, array: DeviceArray, dtype: str) -> DeviceArray:
        return array.astype(dtype, copy=False)

    def clone_array(self, array: DeviceArray) -> DeviceArray:
        return array.copy()

    def add_product(
        self, total: DeviceArray, coefficients: Matrix, rows: slice, tile: DeviceArray
    ) -> None:
        if isinstance(coefficients, np.ndarray):
            total += self.cast_like(coefficients[rows].T, tile) @ tile
        else:
            indptr = coefficients.indptr[rows.start : rows.stop + 1]
            loops.add_sparse_product(
                indptr, coefficients.indices, coefficients.data, tile, total
            )

    def round_tile(
        self, tile: DeviceArray, offset: float, factor: float, out: DeviceArray
    ) -> None:
        loops.round_tile(tile, offset, factor, out.dtype == np.int16, out)

    def multiply_both_sides(
        self, tile: DeviceArray, left: DeviceArray, right: DeviceArray
    ) -> tuple[DeviceArray, DeviceArray]:
        if len(left) > MAX_FUSED_VECTOR_COUNT:
            tile = tile.astype(np.float32, copy=False)
            return right @ tile.T, left @ tile
        row_product = np.empty_like(left)
        column_product = np.zeros_like(right)
        loops.add_symmetric_products(tile, left, right, row_product, column_product)
        return row_product, column_product

    def compute_inverse_cholesky(self, matrix: DeviceArray) -> DeviceArray:
        return lapack.compute_inverse_cholesky(matrix)

    def compute_cholesky(self, block: DeviceArray) -> DeviceArray:
        return np.linalg.cholesky(block)

    def solve_triangular(
        self, block: DeviceArray, factor: DeviceArray, transposed: bool
    ) -> None:
        size = len(factor)
        if size <= MAX_TRSM_SIZE:
            solve = get_blas_funcs("trsm", dtype=block.dtype)
            # Without the limit, SciPy's and NumPy's threads oversubscribe the cores.
            with limit_blas_threads():
                block[:] = solve(1.0, factor.T, block.T, trans_a=transposed).T
            return
        # SciPy's solver holds the GIL, so recursion moves most of the work to matrix products.
        first = slice(size // 2)
        second = slice(size // 2, size)
        off_diagonal = factor[second, first]
        if transposed:
            off_diagonal = off_diagonal.T
        else:
            first, second = second, first
        self.solve_triangular(block[:, first], factor[first, first], transposed)
        block[:, second] -= block[:, first] @ off_diagonal
        self.solve_triangular(block[:, second], factor[second, second], transposed)

    def get_float_type(self, dtype: str) -> FloatType:
        return np.dtype(dtype).type

    def compute_inner_product_state(self, x: Vectors, y: Vectors, ntk: bool) -> DeviceArray:
        # With separate allocations for distances and tangents, malloc would release both to the
        # system after each tile, causing page faults in the next.
        state = np.empty((1 + ntk, len(x), len(y)), x.values.dtype)
        write_cosine_distances(x, y, state[0])
        if ntk:
            loops.write_cosines(*state)
        return state

    def compute_metric_state(
        self, x: DeviceArray, y: DeviceArray, coefficients: np.ndarray, ntk: bool
    ) -> DeviceArray:
        state = np.empty((1 + ntk, len(x), len(y)), x.dtype)
        convert_to_cosine_distances(compute_column_distances(x, y, coefficients, state[0]))
        if ntk:
            loops.write_cosines(*state)
        return state

    def apply_steps(
        self, steps: Steps, state: DeviceArray, x: CoefficientsByStep, y: CoefficientsByStep
    ) -> None:
        def apply_indexed_step(index: int, state: np.ndarray) -> np.ndarray:
            return apply_step(steps[index], state, x[index], y[index])  # type: ignore[arg-type]

        traverse_program(steps, state, apply_indexed_step, np.copy)

    def compute_kernel_values(
        self, steps: Steps, state: DeviceArray, x: NormData, y: NormData, offset: float
    ) -> DeviceArray:
        self.apply_steps(steps, state, x.coefficients, y.coefficients)
        loops.write_kernel_values(state[-1], len(state) > 1, x.norm, y.norm, offset)
        return state[-1]


CPU = CpuBackend()
