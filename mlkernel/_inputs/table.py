"""A data frame's columns as numbers, read a block of rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Protocol, TypeAlias

import numpy as np
from scipy import sparse

from .._utils.arrays import ALL, BLOCK_ENTRIES, Index, Matrix, split_range, split_rows

MISSING = -1  # the category code of a missing cell
UNSEEN = -2  # the category code of a cell that matches no level
MAX_PASS_COUNT = 32


class ColumnKind(StrEnum):
    """The data type of a column. The values are part of the saved-file format."""

    NUMBERS = "numbers"
    CATEGORIES = "text or categories"
    DATES = "dates"
    ZONED_DATES = "dates with a time zone"
    DURATIONS = "durations"
    EMPTY = "only missing values"

    @property
    def description(self) -> str:
        """The wording for error messages, which may change independently of the value."""
        return {
            ColumnKind.NUMBERS: "numbers",
            ColumnKind.CATEGORIES: "text or categories",
            ColumnKind.DATES: "dates",
            ColumnKind.ZONED_DATES: "dates with a time zone",
            ColumnKind.DURATIONS: "durations",
            ColumnKind.EMPTY: "only missing values",
        }[self]


class Column(Protocol):
    """One value per row: an array, or an object that converts the indexed rows on demand."""

    def __getitem__(self, rows: Index, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Table:
    """A data frame that returns a dense float array when it is indexed by rows.

    Dates and durations are in seconds, and NaN is a missing value. A category is encoded as
    its index in the column's levels, or else as `MISSING` or `UNSEEN`.

    The frame's original columns come first. Parsed text may add columns, such as the units of
    its numbers, and `extra_sources` has the index of the original column for each of those.
    """

    columns: Sequence[Column]
    kinds: Sequence[ColumnKind]
    n_rows: int
    dtype: np.dtype
    extra_sources: Sequence[int] = ()

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.n_rows, len(self.columns)

    def __getitem__(self, rows: Index) -> np.ndarray:
        row_count = len(range(self.n_rows)[rows] if isinstance(rows, slice) else rows)
        out = np.empty((row_count, len(self.columns)), self.dtype)
        for index, column in enumerate(self.columns):
            out[:, index] = column[rows]
        return out


Features: TypeAlias = Matrix | Table  # X after validation


def find_columns_of_kind(X: Features, *kinds: ColumnKind) -> np.ndarray:
    """Return the indices of the columns whose kind is in `kinds`."""
    if isinstance(X, Table):
        return np.flatnonzero([kind in kinds for kind in X.kinds])
    return np.arange(X.shape[1] if ColumnKind.NUMBERS in kinds else 0)


def get_sources(X: Features) -> np.ndarray:
    """Return, for each column of X, the index of its source column in the original frame."""
    extra_sources = X.extra_sources if isinstance(X, Table) else ()
    original_sources = np.arange(X.shape[1] - len(extra_sources))
    return np.r_[original_sources, np.array(extra_sources, np.intp)]


def take_features(X: Features, features: np.ndarray) -> Features:
    """Return the original columns `features`, followed by the columns parsed from them."""
    sources = get_sources(X)
    is_extra = sources != np.arange(len(sources))
    return take_columns(
        X, np.r_[features, np.flatnonzero(is_extra & np.isin(sources, features))]
    )


def take_columns(X: Features, columns: np.ndarray) -> Features:
    """Return ``X[:, columns]``, in the same container type as X."""
    if not isinstance(X, Table):
        return X[:, columns] if sparse.issparse(X) else X.take(columns, axis=1)
    selected_columns = [X.columns[j] for j in columns]
    kinds = [X.kinds[j] for j in columns]
    return Table(selected_columns, kinds, X.n_rows, X.dtype)


def clear_columns(X: Features, columns: np.ndarray) -> Features:
    """Return dense X with zeros in `columns`, so that a model fitted to it ignores them."""
    if not len(columns):
        return X
    if isinstance(X, Table):
        zeros = np.broadcast_to(np.uint8(0), X.n_rows)
        return replace(
            X, columns=[zeros if j in columns else column for j, column in enumerate(X.columns)]
        )
    cleared = X.copy()
    cleared[:, columns] = 0
    return cleared


def split_columns(X: Features, column_count: int) -> list[slice]:
    """Split ``range(column_count)`` into slices of few enough columns to copy and sort."""
    if not hasattr(X, "nnz"):
        return split_rows(column_count, X.shape[0])
    # Each slice costs one pass over all stored entries.
    n_passes = min(MAX_PASS_COUNT, 1 + 4 * X.nnz // BLOCK_ENTRIES)
    return split_range(column_count, min(2**14, -(-X.shape[1] // n_passes)))


def iterate_column_blocks(X: Features, columns: np.ndarray) -> Iterator[tuple[slice, Matrix]]:
    """Yield slices of `columns` with their values, so that few are copied at a time."""
    for block in split_columns(X, len(columns)):
        values = take_columns(X, columns[block])
        yield block, values[ALL] if isinstance(values, Table) else values


def get_dense_rows(X: Features, rows: Index = ALL) -> np.ndarray:
    """Return ``X[rows]`` as a dense array."""
    values = X[rows]
    return values if isinstance(values, np.ndarray) else values.toarray()
