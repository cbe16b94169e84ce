"""Sources of kernel rows for an SVM problem: a stored matrix or a row cache."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from ..._backends.cpu import loops
from ..._kernels import tiles
from ..._kernels.gram import Gram, StoredGram
from ..._runtime.runtime import Runtime
from ..._utils import memory
from ..._utils.arrays import ALL
from ..base import reserve_model_memory
from .batches import ProblemBatch
from .smo import CachedRows

# The limits on the number of rows computed per batch
MIN_NEW_ROWS = 64
MAX_NEW_ROWS = 256
MIN_CACHE_ROWS = 64
BYTES_PER_VARIABLE = 150
MAX_SMALL_PROBLEM_ROWS = 1200  # up to this row count, a full matrix is cheaper than a row cache


class RowStore:
    """A principal submatrix of a float32 matrix that is entirely in memory."""

    def __init__(self, matrix: np.ndarray, matrix_indices: np.ndarray) -> None:
        self.cached_rows = CachedRows(matrix, matrix_indices, matrix_indices)

    def free_slots(self) -> int:
        """Evict rows if necessary; return how many rows the next `load_rows` can compute."""
        return 0

    def load_rows(self, row_indices: np.ndarray) -> None:
        """Compute and cache those of `row_indices` that are not cached."""


class RowCache(RowStore):
    """A ring buffer of kernel rows, computed on demand in batches. The oldest are evicted."""

    def __init__(self, gram: Gram, buffer: np.ndarray, runtime: Runtime) -> None:
        n_rows = len(gram)
        self.gram = gram
        self.buffer = buffer
        self.runtime = runtime
        values = buffer[: min(len(buffer) // n_rows, n_rows) * n_rows].reshape(-1, n_rows)
        self.cached_rows = CachedRows(values, np.full(n_rows, -1), np.arange(n_rows))
        self.capacity = len(values)
        self.row_by_slot = np.full(len(values), -1)
        self.next_slot = self.n_computed = 0

    def create_subset_cache(self, rows: np.ndarray) -> "RowCache":
        """Clear this cache, and return a cache for the submatrix `rows` in the same buffer."""
        self.cached_rows.slots[:] = -1
        self.row_by_slot[:] = -1
        self.next_slot = 0
        return RowCache(self.gram.select_rows(rows), self.buffer, self.runtime)

    def free_slots(self) -> int:
        slot_count = min(max(MIN_NEW_ROWS, self.n_computed // 2), MAX_NEW_ROWS)
        if self.capacity == len(self.gram):
            return slot_count
        slot_count = min(slot_count, self.capacity // 2)
        if self.next_slot + slot_count > self.capacity:
            self.next_slot = 0
        evicted_rows = self.row_by_slot[self.next_slot : self.next_slot + slot_count]
        self.cached_rows.slots[evicted_rows[evicted_rows >= 0]] = -1
        evicted_rows[:] = -1
        return slot_count

    def load_rows(self, row_indices: np.ndarray) -> None:
        missing_rows = row_indices[self.cached_rows.slots[row_indices] < 0]
        if missing_rows.size:
            start = self.next_slot
            self.next_slot += missing_rows.size
            self.gram.compute_block(
                missing_rows, ALL, self.runtime, self.cached_rows.values[start : self.next_slot]
            )
            self.row_by_slot[start : self.next_slot] = missing_rows
            self.cached_rows.slots[missing_rows] = np.arange(start, self.next_slot)
            self.n_computed += missing_rows.size


class GroupMatrices:
    """Builds the kernel matrix of one or two row groups, optionally caching diagonal blocks."""

    def __init__(self, gram: Gram, should_cache: bool, runtime: Runtime) -> None:
        self.gram = gram
        self.should_cache = should_cache
        self.runtime = runtime
        self.cached_blocks: dict[tuple[int, int], np.ndarray] = {}

    def build_store(self, groups: list[np.ndarray], rows: np.ndarray) -> RowStore:
        """Return a store for `rows`, which must belong to `groups`."""
        row_indices = np.concatenate(groups)
        first_group_size = len(groups[0])
        matrix_indices = np.empty(len(self.gram), np.intp)
        matrix_indices[row_indices] = np.arange(len(row_indices))
        matrix = np.empty((len(row_indices), len(row_indices)), np.float32)
        matrix[:first_group_size, :first_group_size] = self._get_diagonal_block(groups[0])
        if len(groups) > 1:
            matrix[first_group_size:, first_group_size:] = self._get_diagonal_block(groups[1])
            cross_block = self.gram.compute_block(groups[1], groups[0], self.runtime)
            loops.write_symmetric_tile(
                self.gram.backend.copy_to_host(cross_block), matrix, first_group_size, 0
            )
        return RowStore(matrix, matrix_indices[rows])

    def _get_diagonal_block(self, group: np.ndarray) -> np.ndarray:
        key = group[0], len(group)
        if (block := self.cached_blocks.get(key)) is None:
            inputs = self.gram.prepare_inputs(group)
            out = np.empty((len(group),) * 2, np.float32)
            block = tiles.compute_matrix(inputs, inputs, self.runtime, out)
            if self.should_cache:
                self.cached_blocks[key] = block
        return block


def open_stores(
    gram: Gram, dtype: str, batch_sizes: list[int], runtime: Runtime
) -> tuple[Callable[[ProblemBatch], AbstractContextManager[RowStore]], Runtime]:
    """Return a function that opens a store for a batch's rows, and the remaining runtime.

    `batch_sizes` are the row counts of all batches, which share the memory budget. Rows that
    are computed on demand use the precision `dtype`.
    """
    if isinstance(gram, StoredGram):
        matrix = gram.matrix
        matrix_indices = gram.indices
        return lambda batch: nullcontext(RowStore(matrix, matrix_indices[batch.rows])), runtime
    runtime = reserve_model_memory(gram, len(gram), 0, runtime)
    cache_dtype_gram = gram.astype(dtype)
    diagonal_block_bytes = 4 * len(gram) * min(MAX_SMALL_PROBLEM_ROWS, max(batch_sizes))
    should_cache = (
        len(batch_sizes) > 1
        and min(batch_sizes) <= MAX_SMALL_PROBLEM_ROWS
        and runtime.can_allocate(3 * diagonal_block_bytes)
    )
    if should_cache:
        runtime = runtime.reserve_memory(
            diagonal_block_bytes, "Caching the per-class kernel matrices"
        )
    entry_count, runtime = _plan_cache_capacity(cache_dtype_gram, batch_sizes, runtime)
    # Successive problems reuse these buffers, which avoids zeroing and fragmenting memory.
    buffers = [
        memory.allocate_scratch(entry_count)
        for _ in range(min(runtime.n_threads, len(batch_sizes)))
    ]
    cached_gram = cache_dtype_gram.cache_inputs()
    matrices = GroupMatrices(cached_gram, should_cache, runtime)

    @contextmanager
    def open_store(batch: ProblemBatch) -> Iterator[RowStore]:
        if len(batch.outputs) > 1 or len(batch.rows) <= MAX_SMALL_PROBLEM_ROWS:
            yield matrices.build_store(batch.groups, batch.rows)
            return
        buffer = buffers.pop()
        try:
            yield RowCache(
                cached_gram.select_rows(batch.rows) if len(batch_sizes) > 1 else cached_gram,
                buffer,
                runtime,
            )
        finally:
            buffers.append(buffer)

    return open_store, runtime


def _plan_cache_capacity(
    gram: Gram, batch_sizes: list[int], runtime: Runtime
) -> tuple[int, Runtime]:
    """Return the cache entry count of each concurrent problem, and the remaining runtime."""
    max_batch_size = max(batch_sizes)
    is_single_batch = len(batch_sizes) == 1
    min_entry_count = min(MIN_CACHE_ROWS, max_batch_size) * max_batch_size
    required_bytes = 4 * min_entry_count + max_batch_size * (
        BYTES_PER_VARIABLE + 2 * gram.bytes_per_point
    )
    operation_name = f"An SVM on {len(gram):,} rows"
    error_hint = ', or use solver="ridge" with n_landmarks'
    runtime = runtime.reserve_memory(
        required_bytes if is_single_batch else 0,
        operation_name,
        error_hint,
        bytes_per_thread=0 if is_single_batch else required_bytes,
    )
    extra_entry_count = (
        max(0, runtime.available_bytes) / min(runtime.n_threads, len(batch_sizes)) / 4
    )
    return min(min_entry_count + int(extra_entry_count), max_batch_size**2), runtime
