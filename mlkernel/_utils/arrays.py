"""Array type aliases, dtype conversion, and splitting of index ranges into blocks."""

from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from .compile import compile_loop

if TYPE_CHECKING:
    from torch import Tensor

Matrix: TypeAlias = np.ndarray | sparse.csr_array
DeviceArray: TypeAlias = "np.ndarray | Tensor"
Index: TypeAlias = slice | np.ndarray

ALL = slice(None)
BLOCK_ENTRIES = 2**19  # the maximum per block, so that wide rows give blocks of fewer rows


class Shaped(Protocol):
    """An array, a sparse matrix or a table."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and columns."""

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""


def get_working_dtype(*inputs: Shaped) -> str:
    """Return "float32" if all `inputs` are float32, and otherwise "float64"."""
    return "float32" if all(X.dtype == np.float32 for X in inputs) else "float64"


def convert_to_float(X: Matrix, dtype: DTypeLike) -> Matrix:
    """Return X in `dtype` as a C-ordered array or canonical CSR, copying only if necessary."""
    if isinstance(X, np.ndarray):
        return np.ascontiguousarray(X, dtype=dtype)
    X = sparse.csr_array(X, dtype=dtype)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def get_row_width(X: Shaped) -> int:
    """Return the mean number of stored entries in a row."""
    return max(1, X.nnz // X.shape[0]) if hasattr(X, "nnz") else X.shape[1]


def compute_safe_reciprocal(values: np.ndarray) -> np.ndarray:
    """Return ``1 / values`` where `values` is positive, and zero elsewhere."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def check_sizes(is_consistent: bool) -> None:
    """Reject a model from a corrupted file, since compiled loops do not check array bounds."""
    if not is_consistent:
        raise ValueError("The sizes of the model's arrays do not agree.")


def split_range(size: int, max_block_size: int) -> list[slice]:
    """Split ``range(size)`` into nearly equal slices of at most ``max(1, max_block_size)``."""
    if size <= max_block_size:
        return [slice(0, size)]
    max_block_size = max(1, max_block_size)
    block_size = -(-size // -(-size // max_block_size))
    # Round up to whole SIMD registers.
    block_size = min(max_block_size, block_size + -block_size % 16)
    return [slice(start, min(start + block_size, size)) for start in range(0, size, block_size)]


def split_rows(n_rows: int, row_width: int, max_block_size: int = 2**14) -> list[slice]:
    """Split rows into blocks that are small enough to copy or convert."""
    return split_range(n_rows, min(max_block_size, BLOCK_ENTRIES // row_width))


@compile_loop
def is_all_between(values: np.ndarray, low: float, high: float) -> bool:
    """Return True if all `values` are in (low, high). Faster than NumPy on small arrays."""
    is_in_range = True
    for value in values.flat:
        is_in_range &= (low < value) & (value < high)
    return is_in_range
