"""Columns derived from those of X: cyclic features of dates, and indicators of categories."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .moments import Moments, compute_moments
from .schema import SECONDS_PER_DAY
from .table import MISSING, UNSEEN, ColumnKind, Features, find_columns_of_kind, take_columns
from .weights import convert_to_counts

PERIODS = np.array([SECONDS_PER_DAY, 7 * SECONDS_PER_DAY, 365.2425 * SECONDS_PER_DAY])

# Target variances, on a scale where a balanced binary column has 1, and a uniform one 0.58.
CYCLE_VARIANCE = 0.58
CATEGORY_VARIANCE = 0.25
MISSING_VARIANCE = 0.1


def compute_cyclic_features(seconds: np.ndarray) -> np.ndarray:
    """Return cos and sin of the daily, weekly and yearly phase: 6 columns per date column."""
    angles = np.mod(seconds[:, :, None], PERIODS) * (2 * np.pi / PERIODS)
    coordinates = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    return coordinates.reshape(len(seconds), 2 * len(PERIODS) * seconds.shape[1])


@dataclass(frozen=True, eq=False)
class CategoryEncoding:
    """Assigns an indicator index to each repeated category, consecutively over all columns.

    A numeric column with missing values is included, with two levels: missing and present.

    Attributes
    ----------
    columns : ndarray of shape (n_columns,)
        The indices of the encoded columns in X.
    is_number : ndarray of shape (n_columns,)
        Whether the column is numeric, so that only its missingness is encoded.
    column_offsets : ndarray of shape (n_columns + 1,)
        The start of each column's segment of `indicator_indices`.
    indicator_indices : ndarray
        For each column and each code from `UNSEEN` upward, its indicator's index, or -1.
    """

    columns: np.ndarray
    is_number: np.ndarray
    column_offsets: np.ndarray
    indicator_indices: np.ndarray

    def find_indicator_indices(self, X: np.ndarray) -> np.ndarray:
        """Return each cell's indicator index or -1, of shape (n_samples, n_columns)."""
        codes = _compute_shifted_codes(X.take(self.columns, axis=1), self.is_number)
        is_known = codes < np.diff(self.column_offsets)
        return self.indicator_indices[self.column_offsets[:-1] + codes * is_known]

    @property
    def source_indices(self) -> np.ndarray:
        """For each indicator, the index of its source column in `columns`."""
        used_indices = np.flatnonzero(self.indicator_indices >= 0)
        return self.column_offsets.searchsorted(used_indices, side="right") - 1


def _compute_shifted_codes(values: np.ndarray, is_number: np.ndarray) -> np.ndarray:
    """Return the category codes of `values`, shifted so that `UNSEEN` is 0."""
    return np.where(is_number, MISSING * np.isnan(values), values).astype(np.intp) - UNSEEN


def fit_categories(
    X: Features, weights: np.ndarray, moments: Moments, max_level_count: int | None = None
) -> tuple[CategoryEncoding, np.ndarray]:
    """Return the category encoding of dense X, and each indicator's fraction of the weight.

    With `max_level_count`, only levels with a frequency above ``1 / max_level_count`` are kept.
    """
    category_columns = find_columns_of_kind(X, ColumnKind.CATEGORIES)
    counts = convert_to_counts(weights)
    count_threshold = max(1, counts.sum() / (max_level_count or np.inf))
    columns = np.union1d(category_columns, np.flatnonzero(moments.absent_fraction))
    is_number = ~np.isin(columns, category_columns)
    level_masks = []
    weight_fractions = [np.zeros(0)]
    for index in range(len(columns)):
        codes = _compute_shifted_codes(
            take_columns(X, columns[[index]])[:][:, 0], is_number[index]
        )
        level_counts = np.bincount(codes, counts)
        level_masks.append((level_counts > count_threshold) & (level_counts < counts.sum()))
        level_masks[-1][0] = False  # UNSEEN
        weight_fractions.append(np.bincount(codes, weights)[level_masks[-1]] / weights.sum())
    has_indicator = np.concatenate([np.zeros(0, bool), *level_masks])
    indicator_indices = np.where(has_indicator, has_indicator.cumsum() - 1, -1)
    column_offsets = np.cumsum([0, *map(len, level_masks)])
    return CategoryEncoding(
        columns, is_number, column_offsets, indicator_indices
    ), np.concatenate(weight_fractions)


@dataclass(frozen=True, eq=False)
class DerivedColumns:
    """The columns appended to those of X: first the cyclic features, then the indicators.

    Attributes
    ----------
    date_columns : ndarray
        The indices of the date columns in X.
    categories : CategoryEncoding
        Each category has an indicator, which is 1 in its rows and 0 in the others.
    mean, factor : ndarray of shape (n_derived_columns,)
        A derived column is standardized as ``(value - mean) * factor``.
    """

    date_columns: np.ndarray
    categories: CategoryEncoding
    mean: np.ndarray
    factor: np.ndarray

    @property
    def n_cyclic_columns(self) -> int:
        """The number of cyclic feature columns, which precede the indicators."""
        return 2 * len(PERIODS) * len(self.date_columns)

    @property
    def source_columns(self) -> np.ndarray:
        """For each derived column, the index of its source column in X."""
        indicator_sources = self.categories.columns[self.categories.source_indices]
        return np.r_[self.date_columns.repeat(2 * len(PERIODS)), indicator_sources]

    def write_columns(self, X: np.ndarray, out: np.ndarray) -> None:
        """Write the standardized derived columns of the rows X into `out`."""
        rows, columns = self._find_active_indicators(X)
        out[:] = -self.mean * self.factor
        out[rows, columns] = (1 - self.mean[columns]) * self.factor[columns]
        out[:, : self.n_cyclic_columns] = self.compute_cyclic_columns(X)

    def compute_sparse_columns(self, X: np.ndarray) -> sparse.csr_array:
        """Return the derived columns as CSR, without subtracting `sparse_center`."""
        rows, columns = self._find_active_indicators(X)
        shape = len(X), len(self.mean) - self.n_cyclic_columns
        indicators = sparse.csr_array(
            (self.factor[columns], (rows, columns - self.n_cyclic_columns)), shape
        )
        return sparse.hstack(
            [sparse.csr_array(self.compute_cyclic_columns(X)), indicators], format="csr"
        )

    @property
    def sparse_center(self) -> np.ndarray:
        """The mean of the rows that `compute_sparse_columns` returns."""
        return self.mean * self.factor * (np.arange(len(self.mean)) >= self.n_cyclic_columns)

    def compute_cyclic_columns(self, X: np.ndarray) -> np.ndarray:
        """Return the standardized cyclic features of the rows X; 0 for a missing date."""
        values = compute_cyclic_features(X[:, self.date_columns])
        cyclic_slice = slice(self.n_cyclic_columns)
        return np.where(
            np.isnan(values), 0, (values - self.mean[cyclic_slice]) * self.factor[cyclic_slice]
        )

    def _find_active_indicators(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = self.categories.find_indicator_indices(X)
        return np.nonzero(indices >= 0)[0], indices[indices >= 0] + self.n_cyclic_columns


def fit_derived_columns(
    X: Features, weights: np.ndarray, moments: Moments, max_level_count: int | None
) -> tuple[DerivedColumns | None, float]:
    """Return the derived columns of dense X, or None, and their total variance."""
    date_columns = find_columns_of_kind(X, ColumnKind.DATES, ColumnKind.ZONED_DATES)
    if not (
        len(date_columns)
        or moments.absent_fraction.any()
        or len(find_columns_of_kind(X, ColumnKind.CATEGORIES))
    ):
        return None, 0.0
    categories, weight_fractions = fit_categories(X, weights, moments, max_level_count)
    # As for a binary column, the target variance is proportional to the square root of the raw
    # variance, so that a column's weight is nearly independent of its number of levels.
    variance = np.bincount(
        categories.source_indices,
        weight_fractions * (1 - weight_fractions),
        len(categories.columns),
    )
    target_variance = np.sqrt(2 * variance)
    target_variance *= np.where(categories.is_number, MISSING_VARIANCE, CATEGORY_VARIANCE)
    column_factors = np.sqrt(target_variance / np.maximum(variance, 1e-300))
    indicator_factors = column_factors[categories.source_indices]
    cyclic_means = []
    cyclic_factors = []
    total_variance = target_variance.sum()
    for column in date_columns:
        seconds = take_columns(X, column[None])[:]
        cyclic_moments = compute_moments(
            compute_cyclic_features(seconds), weights / weights.sum()
        )
        std = cyclic_moments.std
        cyclic_means.append(cyclic_moments.mean)
        cyclic_factors.append(CYCLE_VARIANCE**0.5 * (std > 0))
        total_variance += CYCLE_VARIANCE * std @ std
    derived = DerivedColumns(
        date_columns,
        categories,
        np.hstack([*cyclic_means, weight_fractions]),
        np.hstack([*cyclic_factors, indicator_factors]),
    )
    return derived, float(total_variance)
