"""The interface of maps from rows of X to kernel input vectors, and lazily mapped rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._utils.arrays import Index, Matrix
from .._utils.vectors import Vectors
from .table import Features


class InputMap(ABC):
    """A fitted map: the scaling of a fixed kernel, or the metric of a learned one."""

    is_sparse: bool

    @abstractmethod
    def transform(self, X: Features, index: Index, dtype: str) -> Matrix:
        """Return the mapped rows ``X[index]``, which may share memory with X."""

    @abstractmethod
    def attach_norms(self, values: Matrix) -> Vectors:
        """Return the mapped rows `values` with the norms that a kernel needs for angles."""

    @abstractmethod
    def get_output_width(self, X: Features) -> int:
        """Return the mean number of stored entries in a mapped row of X."""

    @abstractmethod
    def can_output_columns(self, n_columns: int) -> bool:
        """Return True if mapped rows can have `n_columns` columns."""

    def compute_excess(self, X: Features) -> sparse.csr_array:
        """Return the signed amount that clipping removes from each value, in mapped units."""
        return sparse.csr_array(X.shape)

    def compute_vectors(self, X: Features, index: Index, dtype: str) -> Vectors:
        """Return the mapped rows ``X[index]`` with their norms."""
        return self.attach_norms(self.transform(X, index, dtype))


@dataclass(frozen=True, eq=False)
class ScaledRows:
    """A lazy view of ``X[indices]`` under the map `scaling`. Rows are copied on demand."""

    X: Features
    scaling: InputMap
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Index) -> "ScaledRows":
        return ScaledRows(self.X, self.scaling, self.indices[index])

    def copy_selected_rows(self) -> "ScaledRows":
        """Return the same view on a copy of ``X[indices]``, to send without the other rows."""
        return ScaledRows(self.X[self.indices], self.scaling, np.arange(len(self)))

    @property
    def row_width(self) -> int:
        """The mean number of stored entries in a scaled row."""
        return self.scaling.get_output_width(self.X)

    def estimate_row_bytes(self, dtype: str) -> float:
        """Return the mean size in bytes of a scaled row of `dtype`."""
        return self.row_width * (np.dtype(dtype).itemsize + 8 * self.scaling.is_sparse)

    def compute_values(self, index: Index, dtype: str) -> Matrix:
        """Return a scaled copy of the rows at `index`."""
        return self.scaling.transform(self.X, self.indices[index], dtype)

    def compute_vectors(self, index: Index, dtype: str) -> Vectors:
        """Return the scaled rows at `index` with their norms."""
        return self.scaling.compute_vectors(self.X, self.indices[index], dtype)
