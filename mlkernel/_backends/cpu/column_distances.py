"""Distances that sum a weighted term per column, and their conversion to cosine distances."""

import numpy as np

from ..._utils.compile import compile_loop

COLUMN_BLOCK_SIZE = 128  # so that a block of `y` fits in the CPU cache


def compute_column_distances(
    x: np.ndarray, y: np.ndarray, coefficients: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Write the distance between each row of `x` and each row of `y` into `out`.

    `Backend.compute_metric_state` defines the distance and its `coefficients`.
    """
    out[:] = 0
    for start in range(0, x.shape[1], COLUMN_BLOCK_SIZE):
        column_slice = slice(start, start + COLUMN_BLOCK_SIZE)
        parts = x[:, column_slice], y[:, column_slice].T, coefficients[:, column_slice]
        rows, columns, block_coefficients = (
            np.ascontiguousarray(part, out.dtype) for part in parts
        )
        _add_column_terms(rows, columns, block_coefficients, out)
    return out


@compile_loop
def convert_to_cosine_distances(distances: np.ndarray) -> None:
    """Replace each distance D, in place, by the cosine distance 1 - 1 / (1 + D)."""
    one = distances.dtype.type(1)
    for i in range(distances.shape[0]):
        for j in range(distances.shape[1]):
            distances[i, j] /= one + distances[i, j]


@compile_loop
def _compute_column_term(difference: float, a: float, b: float, cap: float) -> float:
    t = abs(difference)
    t = t if t < cap else cap
    return t * (a + b * t)


@compile_loop
def _add_column_terms(
    x: np.ndarray, y: np.ndarray, coefficients: np.ndarray, out: np.ndarray
) -> None:
    """Add the term of each column to `out`, two per pass to halve stores. `y` is transposed."""
    a = coefficients[0]
    b = coefficients[1]
    cap = coefficients[2]
    n_columns = x.shape[1]
    for i in range(out.shape[0]):
        for k in range(0, n_columns - 1, 2):
            x0 = x[i, k]
            a0 = a[k]
            b0 = b[k]
            cap0 = cap[k]
            x1 = x[i, k + 1]
            a1 = a[k + 1]
            b1 = b[k + 1]
            cap1 = cap[k + 1]
            for j in range(out.shape[1]):
                first_term = _compute_column_term(x0 - y[k, j], a0, b0, cap0)
                out[i, j] += first_term + _compute_column_term(x1 - y[k + 1, j], a1, b1, cap1)
        for k in range(n_columns - n_columns % 2, n_columns):
            x0 = x[i, k]
            a0 = a[k]
            b0 = b[k]
            cap0 = cap[k]
            for j in range(out.shape[1]):
                out[i, j] += _compute_column_term(x0 - y[k, j], a0, b0, cap0)
