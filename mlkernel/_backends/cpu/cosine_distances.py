"""Cosine distances between input rows: a matrix product, corrected where it is inaccurate."""

from collections.abc import Callable

import numpy as np
from numba import types
from numba.extending import overload

from ..._utils.compile import compile_loop, compile_reduction
from ..._utils.vectors import SparseCentering, Vectors
from ..base import CHORD_THRESHOLDS, PARALLEL_THRESHOLD
from .sparse import CsrArrays, compute_sparse_products, unpack_csr

RowData = np.ndarray | CsrArrays


def write_cosine_distances(x: Vectors, y: Vectors, tile: np.ndarray) -> None:
    """Write the cosine distances into `tile`, of shape (len(x), len(y))."""
    if isinstance(x.values, np.ndarray):
        np.matmul(x.values, y.values.T, out=tile)
        rows: tuple[RowData, RowData, SparseCentering | None] = x.values, y.values, None
    else:
        compute_sparse_products(x.values, y.values, tile)
        rows = unpack_csr(x.values), unpack_csr(y.values), x.centering
        if x.shift is not None and y.shift is not None:
            tile -= x.shift[:, None] + y.shift
    chord_threshold = CHORD_THRESHOLDS[tile.itemsize]
    _convert_inner_products(tile, x.inverse_norm, y.inverse_norm, chord_threshold, *rows)


@compile_loop
def _convert_inner_products(
    tile: np.ndarray,
    x_inverse_norms: np.ndarray,
    y_inverse_norms: np.ndarray,
    chord_threshold: float,
    x: RowData,
    y: RowData,
    centering: SparseCentering | None,
) -> None:
    for i in range(tile.shape[0]):
        row = tile[i]
        a = x_inverse_norms[i]
        needs_chord = False
        for j in range(row.size):
            row[j] = 1.0 - row[j] * (a * y_inverse_norms[j])
            needs_chord |= (row[j] < chord_threshold) | (row[j] > 2 - chord_threshold)
        for j in range(row.size if needs_chord else 0):
            if row[j] < chord_threshold:
                b = y_inverse_norms[j]
                distance = _compute_squared_chord(x, i, a, y, j, b, centering) / 2
                row[j] = distance if distance > PARALLEL_THRESHOLD else 0
            elif row[j] > 2 - chord_threshold:
                b = y_inverse_norms[j]
                distance = _compute_squared_chord(x, i, a, y, j, -b, centering) / 2
                row[j] = -distance if distance > PARALLEL_THRESHOLD else 2


def _compute_squared_chord(
    x: RowData,
    i: int,
    a: float,
    y: RowData,
    j: int,
    b: float,
    centering: SparseCentering | None,
) -> float:
    """Return the squared norm of ``a * x[i] - b * y[j]``. Callable only in compiled code."""
    raise NotImplementedError


@overload(_compute_squared_chord, strict=False)
def _overload_squared_chord(x: types.Type, *arguments: types.Type) -> Callable[..., float]:
    implementation: Callable[..., float] = (
        _compute_dense_chord if isinstance(x, types.Array) else _compute_sparse_chord
    )
    return lambda x, *arguments: implementation(x, *arguments)


@compile_reduction
def _compute_dense_chord(
    x: np.ndarray, i: int, a: float, y: np.ndarray, j: int, b: float, centering: None
) -> float:
    total = 0.0
    for k in range(x.shape[1]):
        difference = a * x[i, k] - b * y[j, k]
        total += difference * difference
    return total


@compile_loop
def _compute_sparse_chord(
    x: CsrArrays,
    i: int,
    a: float,
    y: CsrArrays,
    j: int,
    b: float,
    centering: SparseCentering | None,
) -> float:
    x_indptr, x_columns, x_data = x
    y_indptr, y_columns, y_data = y
    p = x_indptr[i]
    q = y_indptr[j]
    total = 0.0
    visited_squared_norm = 0.0
    while p < x_indptr[i + 1] or q < y_indptr[j + 1]:
        x_column = x_columns[p] if p < x_indptr[i + 1] else 2**62
        y_column = y_columns[q] if q < y_indptr[j + 1] else 2**62
        column = min(x_column, y_column)
        difference = 0.0
        if x_column == column:
            difference += a * x_data[p]
            p += 1
        if y_column == column:
            difference -= b * y_data[q]
            q += 1
        if centering is not None:
            difference -= (a - b) * centering.center[column]
            visited_squared_norm += centering.center[column] ** 2
        total += difference * difference
    if centering is not None:
        total += (a - b) ** 2 * max(centering.squared_norm - visited_squared_norm, 0.0)
    return total
