"""A fast model that tests whether the features predict the extreme values of a target.

It predicts each extreme row from its nearest neighbors in other folds, on small subsets of
the columns that are most informative in those folds. So it finds one relevant flag among
hundreds of columns, which a kernel that weights all columns equally would miss.
"""

from collections import defaultdict
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.special import logit
from scipy.stats import rankdata

from .duplicates import hash_rows
from .table import ColumnKind, Features, find_columns_of_kind, get_dense_rows

MAX_ROW_COUNT = 3000
MAX_EXTREME_ROW_COUNT = 300
MAX_CELL_COUNT = 1_000_000
MAX_SPARSE_COLUMN_COUNT = 500
FOLD_COUNT = 5
NEIGHBOR_COUNT = 5
COLUMN_COUNTS = (1, 2, 4, 8, 16)
PAIRED_COLUMN_COUNT = 8  # pairs find an interaction that no column shows alone
BINS_PER_LOGIT = 2
CATEGORY_DISTANCE = 1 / 3  # the mean distance between two ranks
# The mean held-out prediction of m extreme rows must exceed a threshold / sqrt(m): this
# fraction of their deviation, plus this many standard errors of an uninformed prediction.
MIN_EXPLAINED_FRACTION = 0.5
MIN_STANDARD_ERRORS = 3.0


def is_explained(
    X: Features, rows: np.ndarray, signal: np.ndarray, is_extreme: np.ndarray
) -> bool:
    """Return True if held-out predictions of `signal` are elevated at the extreme rows.

    `signal` and `is_extreme` have an entry for each of the `rows` of X.
    """
    sample = _sample_distinct_rows(X, rows, is_extreme)
    signal = signal[sample]
    is_extreme = is_extreme[sample]
    extreme_count = np.count_nonzero(is_extreme)
    if not extreme_count or len(sample) - extreme_count < FOLD_COUNT * NEIGHBOR_COUNT / 2:
        return False
    quantile_levels, bins, is_category = _rank_columns(X, rows[sample], is_extreme)
    signal = signal - signal.mean()
    folds = np.arange(len(sample)) % FOLD_COUNT
    predicted_totals: defaultdict[object, float] = defaultdict(float)
    for fold in np.unique(folds[is_extreme]):
        is_train = folds != fold
        best_columns = _sort_columns(bins[is_train], signal[is_train]).tolist()
        pairs = combinations(sorted(best_columns[:PAIRED_COLUMN_COUNT]), 2)
        subsets: dict[object, list[int]] = {pair: list(pair) for pair in pairs}
        subsets.update({count: best_columns[:count] for count in COLUMN_COUNTS})
        for key, columns in subsets.items():
            selected = quantile_levels[:, columns]
            predicted_totals[key] += _predict_from_neighbors(
                selected[is_train],
                signal[is_train],
                selected[is_extreme & ~is_train],
                is_category[columns],
            ).sum()
    threshold = MIN_EXPLAINED_FRACTION * signal[is_extreme].mean()
    threshold += MIN_STANDARD_ERRORS * signal.std() / np.sqrt(NEIGHBOR_COUNT)
    return bool(max(predicted_totals.values()) > threshold * np.sqrt(extreme_count))


def _sample_distinct_rows(X: Features, rows: np.ndarray, is_extreme: np.ndarray) -> np.ndarray:
    """Return indices of extreme rows and then of others, independently of the rows' order."""
    hashes = hash_rows(X, "float32")[rows]
    column_count = MAX_SPARSE_COLUMN_COUNT if sparse.issparse(X) else X.shape[1]
    row_count = int(
        np.clip(MAX_CELL_COUNT / column_count, MAX_EXTREME_ROW_COUNT, MAX_ROW_COUNT)
    )
    parts = []
    for is_selected, count in (is_extreme, MAX_EXTREME_ROW_COUNT), (~is_extreme, row_count):
        first_indices = np.unique(hashes[is_selected], return_index=True)[1]
        parts.append(np.flatnonzero(is_selected)[first_indices[:count]])
    return np.concatenate(parts)


def _rank_columns(
    X: Features, rows: np.ndarray, is_extreme: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cell's quantile level and its bin, and which columns are categories."""
    if sparse.issparse(X):
        counts = np.bincount(X[rows[is_extreme]].nonzero()[1])
        values = get_dense_rows(
            X[rows][:, np.argsort(-counts, kind="stable")[:MAX_SPARSE_COLUMN_COUNT]]
        )
    else:
        values = get_dense_rows(X, rows)
    if not values.size:  # sparse rows with no entries
        values = np.zeros((len(rows), 1))
    values = np.where(np.isnan(values), -np.inf, values)
    quantile_levels = (rankdata(values, axis=0) / (len(rows) + 1)).astype(np.float32)
    # The bins narrow toward the ends, where the cause of a rare value often lies.
    bins = np.floor(BINS_PER_LOGIT * (logit(quantile_levels) + np.log(len(rows) + 1))).astype(
        np.intp
    )
    is_category = np.isin(
        np.arange(values.shape[1]), find_columns_of_kind(X, ColumnKind.CATEGORIES)
    )
    bins[:, is_category] = rankdata(values[:, is_category], "dense", axis=0)
    return quantile_levels, bins, is_category


def _sort_columns(bins: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the columns, sorted by the variance of `signal` that their bins explain."""
    signal = signal - signal.mean()
    gains = []
    for column_bins in bins.T:
        counts = np.bincount(column_bins)
        between_bins = np.square(np.bincount(column_bins, signal)) @ (1 / (counts + 1))
        gains.append(between_bins - signal.var() * np.sum(counts / (counts + 1)))
    return np.argsort(np.negative(gains), kind="stable")


def _predict_from_neighbors(
    train: np.ndarray, signal: np.ndarray, test: np.ndarray, is_category: np.ndarray
) -> np.ndarray:
    """Return the mean `signal` of the nearest rows of `train`, for each row of `test`."""
    differences = abs(test.T[:, :, None] - train.T[:, None])
    differences[is_category] = CATEGORY_DISTANCE * (differences[is_category] > 0)
    distances = differences.sum(axis=0)
    radii = np.partition(distances, NEIGHBOR_COUNT - 1, axis=1)[:, NEIGHBOR_COUNT - 1, None]
    # Rows tied at the radius divide the remaining neighbor count equally.
    is_nearer = distances < radii
    is_tied = distances == radii
    tie_weights = (NEIGHBOR_COUNT - is_nearer.sum(axis=1)) / is_tied.sum(axis=1)
    return (is_nearer @ signal + tie_weights * (is_tied @ signal)) / NEIGHBOR_COUNT
