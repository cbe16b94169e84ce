"""Identification of X as an array, a data frame or a Dask collection.

`fit` and `predict` call `open_row_source` once, and pass the result to the later steps.
"""

from typing import Any, NamedTuple, Self, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import _safe_indexing

from .._utils.arrays import Matrix
from .frames import is_frame, read_numbers
from .matrices import convert_to_matrix
from .partitions import (
    check_shuffles,
    compute_aligned,
    compute_collection,
    is_dask_collection,
    load_into_memory,
)


class InMemorySource(NamedTuple):
    """An array-like, a sparse matrix or a data frame, before validation.

    Attributes
    ----------
    X : object
        The rows, as the user passed them.
    is_frame : bool
        Whether X is read column by column. A pandas frame of sparse columns is not.
    has_labels : bool
        Whether X has column labels, as every frame does.
    """

    X: Any
    is_frame: bool = False
    has_labels: bool = False

    def load_rows(self) -> Self:
        """Return this source, which is already in memory."""
        return self

    def load_aligned_rows(self, **columns: Any) -> tuple[Self, list[Any]]:
        """Return this source, and the per-row arguments `columns` in memory."""
        check_shuffles(columns, expected_shuffles=set())
        return self, list(map(load_into_memory, columns.values()))

    def read_matrix(
        self,
        name: str = "X",
        require_dense: bool = False,
        allow_images: bool = False,
        allow_missing: bool = False,
    ) -> Matrix:
        """Return X as an array or CSR matrix of finite numbers, preserving a numeric dtype.

        `require_dense` rejects a sparse matrix, `allow_images` accepts more than two axes, and
        `allow_missing` accepts NaN in a dense array. Error messages refer to X as `name`.
        """
        X = read_numbers(self.X) if self.is_frame else self.X
        return convert_to_matrix(X, name, require_dense, allow_images, allow_missing)

    def select_rows(self, rows: np.ndarray) -> Any:
        """Return the `rows` of X, in the container type of X."""
        if self.is_frame:  # scikit-learn 1.6 cannot index a pyarrow table
            return nw.from_native(self.X)[rows].to_native()
        return _safe_indexing(self.X, rows)


class DaskSource(NamedTuple):
    """A Dask array or data frame, before validation."""

    X: Any

    def load_rows(self) -> InMemorySource:
        """Compute all partitions, or raise MemoryError."""
        return open_in_memory_source(compute_collection(self.X))

    def load_aligned_rows(self, **columns: Any) -> tuple[InMemorySource, list[Any]]:
        """Compute X and the per-row arguments `columns`, with their rows still aligned."""
        X, *values = compute_aligned(self.X, columns)
        return open_in_memory_source(X), values


RowSource: TypeAlias = InMemorySource | DaskSource


def open_row_source(X: Any) -> RowSource:
    """Identify the container type of X, without reading its rows."""
    return DaskSource(X) if is_dask_collection(X) else open_in_memory_source(X)


def open_in_memory_source(X: Any) -> InMemorySource:
    """Identify an X that is not a Dask collection, such as a computed partition."""
    return InMemorySource(X, is_frame(X), hasattr(X, "columns"))
