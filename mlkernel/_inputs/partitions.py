"""Dask arrays and data frames as lists of delayed partitions."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from .._utils import memory

if TYPE_CHECKING:
    from dask.delayed import Delayed

# Dask's shuffles whose order of rows depends on timing. The "tasks" method is deterministic.
SHUFFLE_TASK = re.compile(r"diskshuffle|p2pshuffle|hashjoinp2p")


class Partition(NamedTuple):
    """Aligned delayed partitions of X, y and the optional sample weights."""

    X: "Delayed"
    y: "Delayed"
    weights: "Delayed | None"


def is_dask_collection(X: Any) -> bool:
    """Return True if X is a Dask array, data frame or series."""
    return hasattr(X, "to_delayed") and hasattr(X, "ndim")


def compute_collection(X: Any) -> Any:
    """Compute the Dask collection X, or raise MemoryError."""
    _check_fits_in_memory(X)
    return X.compute()


def load_into_memory(values: Any) -> Any:
    """Compute an argument such as y if it is a Dask collection, or else return it."""
    return compute_collection(values) if is_dask_collection(values) else values


def compute_aligned(X: Any, columns: dict[str, Any]) -> list[Any]:
    """Return the Dask collection X and the `columns` in memory, with their rows still aligned.

    A shuffle's row order differs between runs, so shuffled inputs are computed in one run.
    """
    import dask

    shuffles = _find_shuffles(X)
    check_shuffles(columns, shuffles)
    if not shuffles:
        return [compute_collection(X), *map(load_into_memory, columns.values())]
    values = {"X": X} | columns
    dask_inputs = {name: value for name, value in values.items() if is_dask_collection(value)}
    _check_fits_in_memory(X)
    (partitions,) = dask.compute(
        {name: get_partitions(value) for name, value in dask_inputs.items()}
    )
    return [
        concatenate_partitions(partitions[name]) if name in dask_inputs else value
        for name, value in values.items()
    ]


def _check_fits_in_memory(X: Any) -> None:
    n_rows = sum(count_partition_rows(X)) if hasattr(X, "rechunk") else len(X)
    memory.check_usable_memory(
        8.0 * n_rows * np.prod(X.shape[1:]),
        f"Collecting {n_rows:,} rows from Dask",
        "Ridge with n_landmarks, and LearnedKernelMachine, do not load all rows into memory.",
    )


def _find_shuffles(values: Any) -> set[str]:
    """Return the names of the shuffles in the task graph of a collection."""
    if not is_dask_collection(values):
        return set()
    keys = get_partitions(values)[0].dask.keys()
    names = {key[0] if isinstance(key, tuple) else key for key in keys}
    return {name for name in names if SHUFFLE_TASK.match(name)}


def check_shuffles(columns: dict[str, Any], expected_shuffles: set[str]) -> None:
    """Raise ValueError unless each of `columns` has `expected_shuffles`, the shuffles of X."""
    for name, values in columns.items():
        if values is None or np.isscalar(values):
            continue
        if _find_shuffles(values) != expected_shuffles:
            raise ValueError(
                f"X and {name} do not come from the same Dask shuffle (a merge, set_index or "
                "sort_values), so their rows may be in different orders. Pass columns of one "
                "Dask data frame, or call persist() on it before you convert them."
            )


def get_partitions(X: Any) -> list["Delayed"]:
    """Return the partitions of a collection, each with all the columns."""
    if not hasattr(X, "rechunk"):
        # The optimizer merges files by the columns that are read, so X and y would differ.
        return list(X.to_delayed(optimize_graph=False))
    if X.ndim > 1 and X.numblocks[1] > 1:
        X = X.rechunk({1: -1})
    return list(X.to_delayed().ravel())


def count_partition_rows(X: Any) -> tuple[int, ...]:
    """Return the number of rows in each partition."""
    import dask

    if _has_known_sizes(X):
        return tuple(X.chunks[0])
    return tuple(dask.compute(*(partition.shape[0] for partition in get_partitions(X))))


def _has_known_sizes(X: Any) -> bool:
    return hasattr(X, "rechunk") and not np.isnan(X.shape[0])


def align_partitions(X: Any, y: Any, weights: Any) -> list[Partition]:
    """Return the partitions of X, with y and `weights` split at the same row boundaries."""
    check_shuffles({"y": y, "sample_weight": weights}, _find_shuffles(X))
    # Counting a frame's rows reads the whole frame, so the result is cached.
    X_partitions = get_partitions(X)
    count_rows = cache(partial(count_partition_rows, X))
    columns = [
        [None] * len(X_partitions)
        if values is None
        else _partition_like_X(len(X_partitions), count_rows, values, name)
        for values, name in [(y, "y"), (weights, "sample_weight")]
    ]
    return list(map(Partition, X_partitions, *columns))


def _partition_like_X(
    n_partitions: int, count_rows: Callable[[], tuple[int, ...]], values: Any, name: str
) -> list["Delayed"]:
    import dask.array

    if is_dask_collection(values) and not _has_known_sizes(values):
        if len(partitions := get_partitions(values)) != n_partitions:
            raise make_misalignment_error(name)
        return partitions
    row_counts = count_rows()
    if not is_dask_collection(values):
        if not np.ndim(values):
            values = np.broadcast_to(values, sum(row_counts))
        values = dask.array.from_array(np.asarray(values), chunks=-1, name=False)
    if len(values) != sum(row_counts):
        raise ValueError(f"X has {sum(row_counts):,} rows, but {name} has {len(values):,}.")
    return get_partitions(values.rechunk({0: row_counts}))


def make_misalignment_error(name: str) -> ValueError:
    """Return the error for an argument `name` that is partitioned differently from X."""
    return ValueError(
        f"X and {name} do not have the same partitions. Take both from one Dask data frame."
    )


def take_rows(X: Any, rows: np.ndarray) -> Any:
    """Return the `rows` of a computed partition X."""
    return X.iloc[rows] if hasattr(X, "iloc") else X[rows]


def concatenate_partitions(partitions: list[Any]) -> Any:
    """Return computed partitions as one array or frame."""
    if hasattr(partitions[0], "iloc"):
        from dask.dataframe.dispatch import concat

        # Unlike pandas.concat, this preserves categories that differ between partitions.
        return concat(partitions)
    if sparse.issparse(partitions[0]):
        return sparse.vstack(partitions, "csr")
    return np.concatenate(partitions)
