"""The `Backend` of torch tensors."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from scipy import sparse
from torch import Tensor

from ..._layers.base import FloatType
from ..._layers.program import Steps
from ..._utils.arrays import DeviceArray, Matrix
from ..._utils.vectors import Vectors
from ..base import Backend, CoefficientsByStep, DeviceUnavailableError, NormData
from . import tiles

MIN_TILE_SIZE = 256
MAX_TILE_SIZE = 8192
BYTES_PER_ENTRY = 128  # of a float64 tile with its temporaries, if the layers are not fused
TILE_MEMORY_FRACTION = 1 / 8  # of `max_memory` or the free GPU memory, whichever is less


@contextmanager
def _use_full_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 matrix products, whose error of 1e-3 makes Cholesky fail."""
    backends: tuple[Any, ...] = (
        torch.backends.cuda.matmul,
        getattr(torch.backends.mkldnn, "matmul", object()),
    )
    saved_precisions = [
        (candidate, candidate.fp32_precision)
        for candidate in backends
        if hasattr(candidate, "fp32_precision")
    ]
    global_precision = "highest"
    with suppress(RuntimeError):  # raised if the precision was set separately per backend
        global_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(global_precision)
        for backend, precision in saved_precisions:
            backend.fp32_precision = precision


class TorchBackend(Backend):
    """A torch device: "cuda", "cuda:N", or "torch" for the CPU."""

    min_tile_width = 0
    thread_memory = 20e6
    uses_thread_pool = False
    supports_sparse = False
    supports_images = False
    prefers_direct_solves = True
    # The precision setting is process-wide, so the last call to exit restores it.
    _lock = threading.Lock()
    _n_calls = 0
    _exit_stack = ExitStack()

    def __init__(self, name: str, max_memory: float = np.inf) -> None:
        self.name = name
        self.device = torch.device("cpu" if name == "torch" else name)
        self.on_gpu = self.device.type == "cuda"
        if not self.on_gpu:
            self.tile_size = self.stored_tile_size = 512
            return
        # `torch.cuda.device_count` also counts a GPU whose driver is too old for this torch.
        device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (self.device.index or 0) >= device_count:
            raise DeviceUnavailableError(
                f"device={name!r} is unavailable: torch can use {device_count} CUDA devices. "
                'Use device="cpu".'
            )
        entry_count = (
            TILE_MEMORY_FRACTION * min(max_memory, self.get_free_bytes()) / BYTES_PER_ENTRY
        )
        tile_size = int(entry_count**0.5) // MIN_TILE_SIZE * MIN_TILE_SIZE
        self.tile_size = min(max(tile_size, MIN_TILE_SIZE), MAX_TILE_SIZE)
        self.stored_tile_size = self.tile_size
        self.thread_memory += BYTES_PER_ENTRY * self.tile_size**2

    @property
    def xp(self) -> ModuleType:
        return torch

    def __enter__(self) -> None:
        with self._lock:
            if not TorchBackend._n_calls:
                self._exit_stack.enter_context(_use_full_precision())
            TorchBackend._n_calls += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            TorchBackend._n_calls -= 1
            if not TorchBackend._n_calls:
                self._exit_stack.close()

    def copy_to_device(self, array: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    def cast_like(self, array: DeviceArray, like: Tensor) -> Tensor:
        return (self.copy_to_device(array) if isinstance(array, np.ndarray) else array).to(
            like.dtype
        )

    def copy_to_host(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def cast_array(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    def clone_array(self, array: Tensor) -> Tensor:
        return array.clone(memory_format=torch.contiguous_format)

    def add_product(
        self, total: Tensor, coefficients: Matrix, rows: slice, tile: Tensor
    ) -> None:
        block = coefficients[rows]
        if isinstance(block, sparse.csr_array):
            block = block.toarray()
        total += self.cast_like(block.T, tile) @ tile

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return torch.empty(
            shape, dtype=getattr(torch, np.dtype(dtype).name), device=self.device
        )

    def allocate_zeros(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def get_free_bytes(self) -> float:
        if not self.on_gpu:
            return np.inf
        # The driver counts torch's allocator cache as used, although torch can reuse it.
        cuda = torch.cuda
        device = self.device
        cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return cuda.mem_get_info(device)[0] + cached

    def round_tile(self, tile: Tensor, offset: float, factor: float, out: Tensor) -> None:
        values = (tile.double() - offset) * factor
        out[:] = values if out.is_floating_point() else values.round()

    def multiply_both_sides(
        self, tile: Tensor, left: Tensor, right: Tensor
    ) -> tuple[Tensor, Tensor]:
        tile = tile.float()
        return right @ tile.T, left @ tile

    def compute_inverse_cholesky(self, matrix: Tensor) -> Tensor:
        inverse = torch.eye(len(matrix), dtype=matrix.dtype, device=self.device)
        self.solve_triangular(inverse, self.compute_cholesky(matrix), transposed=False)
        return inverse

    def compute_cholesky(self, block: Tensor) -> Tensor:
        factor, error_code = torch.linalg.cholesky_ex(block)
        if error_code:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        return factor

    def solve_triangular(self, block: Tensor, factor: Tensor, transposed: bool) -> None:
        triangle = factor.T if transposed else factor
        block[:] = torch.linalg.solve_triangular(triangle, block, upper=transposed, left=False)

    def get_float_type(self, dtype: str) -> FloatType:
        return float  # Python floats take a tensor's precision

    def compute_inner_product_state(self, x: Vectors, y: Vectors, ntk: bool) -> Tensor:
        return tiles.build_state(tiles.compute_cosine_distances(x, y), ntk)

    def compute_metric_state(
        self, x: Tensor, y: Tensor, coefficients: np.ndarray, ntk: bool
    ) -> Tensor:
        return tiles.build_state(tiles.compute_metric_distances(x, y, coefficients), ntk)

    def apply_steps(
        self, steps: Steps, state: Tensor, x: CoefficientsByStep, y: CoefficientsByStep
    ) -> None:
        tiles.apply_steps(steps, state, x, y)

    def compute_kernel_values(
        self, steps: Steps, state: Tensor, x: NormData, y: NormData, offset: float
    ) -> Tensor:
        return tiles.compute_kernel_values(steps, state, x, y, offset)
