"""Scaling of very wide sparse X, such as hashed features, restricted to its used columns."""

from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np
from scipy import sparse

from .._utils.arrays import ALL, Index, Matrix, get_row_width, split_rows
from .._utils.vectors import Vectors
from .input_maps import InputMap
from .scaling import Scaling, fit_scaling
from .table import Features
from .targets import Targets

# Up to this column count, arrays with an entry per column are cheap.
WIDE_COLUMN_THRESHOLD = 2**16
BYTES_PER_COLUMN = 120  # memory use per used column while a scaling is fitted
BYTES_PER_ENTRY = 8  # memory use per stored entry while a scaling is fitted


@dataclass(frozen=True, eq=False)
class ColumnSubsetScaling(InputMap):
    """A scaling of the sorted `columns` out of `n_features`. The others were zero in `fit`."""

    n_features: int
    columns: np.ndarray
    scaling: Scaling
    is_sparse = True

    def transform(self, X: Features, index: Index, dtype: str) -> Matrix:
        if X.shape[1] != self.n_features:
            raise ValueError(
                f"X has {X.shape[1]} features, but the model has {self.n_features}."
            )
        rows = sparse.csr_array(X[index])
        subset_indices = np.minimum(
            self.columns.searchsorted(rows.indices), len(self.columns) - 1
        )
        is_in_subset = self.columns[subset_indices] == rows.indices
        indptr = np.r_[0, is_in_subset.cumsum()][rows.indptr]
        shape = rows.shape[0], len(self.columns)
        subset = sparse.csr_array(
            (rows.data[is_in_subset], subset_indices[is_in_subset], indptr), shape
        )
        return self.scaling.transform(subset, ALL, dtype)

    def inverse_transform(self, scaled: sparse.csr_array) -> sparse.csr_array:
        """Return the training rows that `transform` mapped to `scaled`."""
        rows: sparse.csr_array = self.scaling.inverse_transform(scaled)
        csr_arrays = rows.data, self.columns[rows.indices], rows.indptr
        return sparse.csr_array(csr_arrays, (rows.shape[0], self.n_features))

    def attach_norms(self, values: Matrix) -> Vectors:
        return self.scaling.attach_norms(values)

    def get_output_width(self, X: Features) -> int:
        return get_row_width(X)

    def can_output_columns(self, n_columns: int) -> bool:
        return n_columns == len(self.columns) and self.scaling.can_output_columns(n_columns)

    def count_output_columns(self, n_features: int) -> int:
        """Return the number of columns in the output of `transform`."""
        return len(self.columns)

    def get_source_columns(self, n_features: int) -> np.ndarray:
        """Return, for each output column, the index of its source column in X."""
        return self.columns


def build_scaling(
    X: Features,
    weights: np.ndarray,
    scale: bool,
    allow_sparse: bool = True,
    trend_targets: Targets | None = None,
) -> Scaling | ColumnSubsetScaling:
    """Return the fitted scaling, or the identity map if `scale` is False.

    Dense X with many categories is mapped to sparse rows if `allow_sparse`. `trend_targets` is
    passed to `fit_scaling`.
    """
    if not scale:
        return Scaling(sparse.issparse(X))
    if not _is_wide(X):
        scaling = fit_scaling(X, weights, trend_targets=trend_targets)
        return scaling if allow_sparse else replace(scaling, is_sparse=sparse.issparse(X))
    is_used = _compute_used_column_mask(X)
    cumulative_counts = is_used.cumsum(dtype=X.indices.dtype)
    indices = np.empty_like(X.indices)
    for block in split_rows(len(indices), 1, 2**18):
        indices[block] = cumulative_counts[X.indices[block]] - 1
    subset = sparse.csr_array((X.data, indices, X.indptr), (X.shape[0], cumulative_counts[-1]))
    scaling = fit_scaling(subset, weights, trend_targets=trend_targets)
    return ColumnSubsetScaling(X.shape[1], np.flatnonzero(is_used), scaling)


def estimate_scaling_bytes(X: Features) -> int:
    """Return the bytes needed to fit a scaling of very wide sparse X; 0 for any other X."""
    if not _is_wide(X):
        return 0
    used_column_count = np.count_nonzero(_compute_used_column_mask(X))
    return BYTES_PER_COLUMN * used_column_count + BYTES_PER_ENTRY * X.nnz


def _is_wide(X: Features) -> TypeGuard[sparse.csr_array]:
    return bool(getattr(X, "nnz", 0)) and X.shape[1] > WIDE_COLUMN_THRESHOLD


def _compute_used_column_mask(X: sparse.csr_array) -> np.ndarray:
    is_used = np.zeros(X.shape[1], bool)
    is_used[X.indices] = True
    return is_used
