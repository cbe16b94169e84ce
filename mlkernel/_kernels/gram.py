"""The Gram matrix as an operator for the solvers, either recomputed or stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._backends.base import Backend
from .._backends.cpu import loops
from .._backends.cpu.backend import CPU
from .._inputs.input_maps import ScaledRows
from .._runtime.runtime import Runtime
from .._utils.arrays import ALL, DeviceArray, Index, Matrix, split_rows
from . import tiles
from .stack import PreparedInputs, Stack

# Column indices of the Gram matrix, and a coefficient matrix with one row per index.
ColumnCombination = tuple[np.ndarray, Matrix]


@dataclass(frozen=True, eq=False)
class Gram:
    """The kernel matrix of a stack on a subset of the rows of X, recomputed tile by tile.

    Attributes
    ----------
    stack : Stack
        The kernel.
    rows : ScaledRows
        The rows, which are read from X whenever they are needed.
    backend : Backend
        Where the tiles are computed.
    cached_inputs : PreparedInputs or None
        A copy of all the rows, prepared for `stack`. It is set by `cache_inputs`.
    """

    stack: Stack
    rows: ScaledRows
    backend: Backend
    cached_inputs: PreparedInputs | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def bytes_per_point(self) -> float:
        """The memory, in bytes, that `cache_inputs` needs per row."""
        return self.rows.estimate_row_bytes(self.stack.dtype) + self.stack.bytes_per_point

    def prepare_inputs(self, index: Index = ALL) -> PreparedInputs:
        """Return the rows at `index`, prepared for `stack` and on `backend`."""
        if self.cached_inputs is not None:
            return self.cached_inputs[index]
        return self._prepare_on_host(index).copy_to_device(self.backend)

    def _prepare_on_host(self, index: Index) -> PreparedInputs:
        return self.stack.prepare_inputs(self.rows.compute_vectors(index, self.stack.dtype))

    def cache_inputs(self) -> "Gram":
        """Return an equal operator with cached inputs, for a solver that rereads them."""
        return replace(self, cached_inputs=self.prepare_inputs())

    def astype(self, dtype: str) -> "Gram":
        """Return an operator for the same matrix, computed in `dtype`."""
        if dtype == self.stack.dtype:
            return self
        return Gram(replace(self.stack, dtype=dtype), self.rows, self.backend)

    def select_rows(self, index: np.ndarray) -> "Gram":
        """Return the operator of the submatrix with the rows and columns at `index`."""
        cached_inputs = None if self.cached_inputs is None else self.cached_inputs[index]
        return replace(self, rows=self.rows[index], cached_inputs=cached_inputs)

    def detach_rows(self) -> "Gram":
        """Return an equal operator that has no reference to the other rows of X."""
        return Gram(
            self.stack, self.rows.copy_selected_rows(), self.backend, self.cached_inputs
        )

    def compute_diagonal(self) -> np.ndarray:
        """Return the diagonal in float64."""
        if self.cached_inputs is not None:
            return self.cached_inputs.diagonal
        blocks = split_rows(len(self), int(self.bytes_per_point) // 8)
        return np.concatenate([self._prepare_on_host(block).diagonal for block in blocks])

    def compute_block(
        self, rows: Index, columns: Index, runtime: Runtime, out: "DeviceArray | None" = None
    ) -> DeviceArray:
        """Return ``K[rows, columns]``, in `out` if given, else in a new array on `backend`."""
        return tiles.compute_matrix(
            self.prepare_inputs(rows), self.prepare_inputs(columns), runtime, out
        )

    def compute_product(
        self, vectors: Matrix, runtime: Runtime, rows: slice = ALL, columns: slice = ALL
    ) -> DeviceArray:
        """Return ``K[rows, columns] @ vectors`` on `backend`, without forming the block."""
        inputs = self.prepare_inputs()
        operation_count = tiles.estimate_work_per_entry(inputs) * vectors.shape[0] * len(inputs)
        return runtime.sum_over_parts(
            _compute_partial_product, inputs, (rows, columns, vectors), operation_count
        )

    def compute_cross_products(
        self, rows: np.ndarray, combinations: Iterable[ColumnCombination], runtime: Runtime
    ) -> Iterator[np.ndarray]:
        """Yield ``K[rows, columns] @ coefficients`` on the host, for each of `combinations`."""
        row_slice = slice(len(rows))
        column_slice = slice(len(rows), None)
        local_runtime = replace(runtime, cluster=None)
        for columns, coefficients in combinations:
            gram = self.select_rows(np.r_[rows, columns])
            product = gram.compute_product(coefficients, local_runtime, row_slice, column_slice)
            yield self.backend.copy_to_host(product)


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredGram(Gram):
    """A Gram matrix in host memory: the rows and columns of `matrix` at `indices`."""

    matrix: np.ndarray
    indices: np.ndarray

    def cache_inputs(self) -> Gram:
        return self

    def select_rows(self, index: np.ndarray) -> Gram:
        return replace(self, rows=self.rows[index], indices=self.indices[index])

    def compute_diagonal(self) -> np.ndarray:
        return self.matrix.diagonal()[self.indices].astype(np.float64)

    def compute_block(
        self, rows: Index, columns: Index, runtime: Runtime, out: "DeviceArray | None" = None
    ) -> DeviceArray:
        rows = self.indices[rows]
        columns = self.indices[columns]
        if isinstance(out, np.ndarray):
            loops.gather_submatrix(self.matrix, rows, columns, out)
            return out
        values = np.empty((len(rows), len(columns)), self.matrix.dtype)
        loops.gather_submatrix(self.matrix, rows, columns, values)
        block = self.backend.copy_to_device(values)
        if out is None:
            return block
        out[:] = block
        return out

    def compute_product(
        self, vectors: Matrix, runtime: Runtime, rows: slice = ALL, columns: slice = ALL
    ) -> DeviceArray:
        row_indices = np.arange(len(self))[rows]
        blocks = (
            self.compute_block(row_indices[block], columns, runtime)
            for block in split_rows(len(row_indices), len(self))
        )
        products = [self.backend.cast_like(block, vectors) @ vectors for block in blocks]
        return self.backend.xp.vstack(products)

    def compute_cross_products(
        self, rows: np.ndarray, combinations: Iterable[ColumnCombination], runtime: Runtime
    ) -> Iterator[np.ndarray]:
        submatrix = self.matrix.take(self.indices[rows], axis=1)
        previous_columns = np.zeros(0)
        block = submatrix[:0]
        for columns, coefficients in combinations:
            total = np.zeros((coefficients.shape[1], len(rows)))
            if not np.array_equal(columns, previous_columns):
                previous_columns = columns
                block = submatrix[self.indices[columns]]
            CPU.add_product(total, coefficients, slice(0, len(block)), block)
            yield total.T


def _compute_partial_product(
    inputs: PreparedInputs, task: tuple[slice, tuple[slice, slice, Matrix]], runtime: Runtime
) -> DeviceArray:
    """Return the contribution to a product of the tiles that `task` selects."""
    tile_selection, (rows, columns, vectors) = task
    x = inputs[rows]
    y = x if rows == columns else inputs[columns]
    return tiles.multiply_kernel(x, y, vectors, tile_selection)
