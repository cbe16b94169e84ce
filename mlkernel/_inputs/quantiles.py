"""The weighted quantiles of columns, which do not depend on the order of the rows."""

import numpy as np
from scipy import sparse

from .._utils.arrays import convert_to_float
from .._utils.compile import compile_loop
from .table import Features, iterate_column_blocks


def make_uniform_levels(count: int) -> np.ndarray:
    """Return `count` evenly spaced levels between 0 and 1.

    Their offset is irrational, so that no level equals a cumulative weight fraction exactly.
    """
    return (np.arange(count) + 0.5**0.5) / count


def find_rows_at_levels(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the row indices at which the cumulative weight fraction reaches each level."""
    cumulative = weights.cumsum()
    return cumulative.searchsorted(levels * cumulative[-1])


def find_quantiles(
    X: Features,
    weights: np.ndarray,
    columns: np.ndarray,
    levels: np.ndarray,
    bounds: np.ndarray,
) -> np.ndarray:
    """Return the weighted quantiles of ``X[:, columns]``, of shape (n_columns, n_levels).

    Only the values strictly within `bounds`, of shape (2, n_columns), are counted. For a
    column without such values, every quantile is its lower bound.
    """
    out = np.empty((len(columns), len(levels)))
    sort_columns = _sort_sparse_columns if sparse.issparse(X) else _sort_dense_columns
    for block, values in iterate_column_blocks(X, columns):
        _read_quantiles(
            *sort_columns(values, weights),
            bounds[0, block],
            bounds[1, block],
            levels,
            out[block],
        )
    return out


# Concatenated columns: the offset of each, their sorted values, and the weights of the values.
SortedColumns = tuple[np.ndarray, np.ndarray, np.ndarray]


def _sort_dense_columns(X: np.ndarray, weights: np.ndarray) -> SortedColumns:
    has_weight = weights > 0
    values = np.array((X if has_weight.all() else X[has_weight]).T, float, order="C")
    weights = weights[has_weight]
    starts = np.arange(len(values) + 1) * len(weights)
    if (weights == weights[0]).all():  # sort is several times as fast as argsort
        values.sort(axis=1)
        return starts, values.ravel(), np.ones(values.size)
    order = values.argsort(axis=1)
    return starts, np.take_along_axis(values, order, axis=1).ravel(), weights[order.ravel()]


def _sort_sparse_columns(X: sparse.csr_array, weights: np.ndarray) -> SortedColumns:
    """Sort each column's stored entries, plus one entry that represents its implicit zeros."""
    entries = sparse.coo_array(convert_to_float(X, "float64"))
    n_columns = X.shape[1]
    entry_weights = weights[entries.row]
    has_zero = np.bincount(entries.col, entry_weights > 0, n_columns) < np.count_nonzero(
        weights
    )
    zero_weights = has_zero * np.maximum(
        weights.sum() - np.bincount(entries.col, entry_weights, n_columns), 0
    )
    columns = np.r_[entries.col, :n_columns]
    values = np.r_[entries.data, np.zeros(n_columns)]
    order = np.lexsort((values, columns))
    starts = np.r_[0, np.bincount(columns).cumsum()]
    return starts, values[order], np.r_[entry_weights, zero_weights][order]


@compile_loop
def _read_quantiles(
    starts: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    levels: np.ndarray,
    out: np.ndarray,
) -> None:
    for j in range(len(out)):
        first = starts[j]
        stop = starts[j + 1]
        total_weight = 0.0
        while first < stop and values[first] <= low[j]:
            first += 1
        while first < stop and not values[stop - 1] < high[j]:  # NaN is sorted last
            stop -= 1
        for k in range(first, stop):
            total_weight += weights[k]
        level_index = 0
        cumulative_weight = 0.0
        last_value = low[j]
        for k in range(first, stop):
            cumulative_weight += weights[k]
            last_value = values[k] if weights[k] > 0 else last_value
            while (
                level_index < len(levels)
                and cumulative_weight > levels[level_index] * total_weight
            ):
                out[j, level_index] = last_value
                level_index += 1
        for remaining_index in range(level_index, len(levels)):
            out[j, remaining_index] = last_value
