"""Small factorizations by SciPy's LAPACK, called through ctypes to release the GIL.

SciPy's own wrappers hold the GIL. Each function here overwrites a square, C-ordered array
of float32 or float64, and reads its lower triangle only.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from numba.extending import get_cython_function_address


def compute_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Write the Cholesky factor L into the lower triangle, or raise LinAlgError."""
    return _call_routine("potrf", matrix)


def compute_inverse_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse of the Cholesky factor L, with zeros above the diagonal."""
    return np.tril(_call_routine("trtri", compute_cholesky(matrix), b"N"))


def invert_positive_definite(matrix: np.ndarray) -> np.ndarray:
    """Write the inverse of a positive definite matrix into the lower triangle."""
    return _call_routine("potri", compute_cholesky(matrix))


def _call_routine(name: str, matrix: np.ndarray, *flags: bytes) -> np.ndarray:
    if not (matrix.flags.c_contiguous and matrix.shape == (len(matrix),) * 2):
        raise ValueError(f"matrix must be square and C-ordered, got shape {matrix.shape}.")
    routine = _load_routine({"f": "s", "d": "d"}[matrix.dtype.char] + name, 5 + len(flags))
    size = ctypes.byref(ctypes.c_int(len(matrix)))
    status = ctypes.c_int()
    # Fortran reads the transpose, so the lower triangle is its upper triangle, "U".
    routine(b"U", *flags, size, matrix.ctypes.data, size, ctypes.byref(status))
    if status.value:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    return matrix


@cache
def _load_routine(name: str, n_arguments: int) -> Callable[..., None]:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
