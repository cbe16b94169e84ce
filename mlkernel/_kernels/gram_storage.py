"""The choice between stored and recomputed Gram matrices, for one or several stacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._inputs.input_maps import ScaledRows
from .._runtime.runtime import Runtime
from .._utils.vectors import Vectors
from . import tiles
from .gram import Gram, StoredGram
from .shared_prefixes import fill_shared_matrices
from .stack import Stack


class StoragePolicy(NamedTuple):
    """A solver's conditions for storing the Gram matrix, and the dtype to store.

    Attributes
    ----------
    max_rows : int
        A matrix with more rows is recomputed.
    dtype : {"float32", "float64"}
        The dtype of the matrix. Its tiles are computed in at least this precision.
    matrix_count : int
        The total memory of the matrix and the solver, as a multiple of the matrix's.
    """

    max_rows: int
    dtype: str
    matrix_count: int

    def should_store(self, stacks: Sequence[Stack], rows: ScaledRows, runtime: Runtime) -> bool:
        """Return True if the matrices of `stacks` should be stored, one at a time."""
        n_rows = len(rows)
        dtype = max(self.dtype, stacks[0].dtype)
        size_bytes: float = self.matrix_count * np.dtype(self.dtype).itemsize * n_rows**2
        size_bytes += n_rows * (
            rows.estimate_row_bytes(dtype) + replace(stacks[0], dtype=dtype).bytes_per_point
        )
        if len(stacks) > 1:  # two triangles of tiles each, for distances and for tangents
            size_bytes += (
                (1 + stacks[0].ntk) * np.dtype(dtype).itemsize * n_rows * (n_rows + 512)
            )
        return n_rows <= self.max_rows and runtime.can_allocate(size_bytes)


def open_grams(
    stacks: Sequence[Stack], rows: ScaledRows, storage: StoragePolicy, runtime: Runtime
) -> Iterator[Gram]:
    """Yield each stack's Gram matrix of `rows`, stored if `storage` and the memory allow it.

    Stored matrices reuse one array, so each is invalid once the next is requested. The most
    computation is shared if stacks with the same leading layers are adjacent.
    """
    if not storage.should_store(stacks, rows, runtime):
        yield from (Gram(stack, rows, runtime.backend) for stack in stacks)
        return
    if storage.dtype == "float64":
        stacks = [replace(stack, dtype="float64") for stack in stacks]
    out = np.empty((len(rows), len(rows)), storage.dtype)
    indices = np.arange(len(rows))
    has_shared_prefixes = len(stacks) > 1 and not stacks[0].network
    fill_matrices = fill_shared_matrices if has_shared_prefixes else _fill_separate_matrices
    for stack in fill_matrices(
        stacks, rows.compute_vectors(indices, stacks[0].dtype), out, runtime
    ):
        yield StoredGram(stack, rows, runtime.backend, matrix=out, indices=indices)


def _fill_separate_matrices(
    stacks: Sequence[Stack], vectors: Vectors, out: np.ndarray, runtime: Runtime
) -> Iterator[Stack]:
    """Write each stack's Gram matrix of `vectors` into `out`, and then yield the stack."""
    for stack in stacks:
        inputs = stack.prepare_inputs(vectors).copy_to_device(runtime.backend)
        tiles.compute_matrix(inputs, inputs, runtime, out, "Comparing images")
        yield stack
