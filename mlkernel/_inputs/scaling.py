"""Input scaling, which lets one kernel and one C work on both raw pixels and raw tables."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from .._utils.arrays import (
    ALL,
    Index,
    Matrix,
    check_sizes,
    compute_safe_reciprocal,
    convert_to_float,
    get_row_width,
    get_working_dtype,
    split_rows,
)
from .._utils.compile import compile_loop
from .._utils.vectors import SparseCentering, Vectors, build_vectors, compute_squared_norms
from .derived import DerivedColumns, fit_derived_columns
from .input_maps import InputMap
from .moments import Moments, compute_moments
from .piecewise_linear import PiecewiseLinearTransform, fit_piecewise_transform
from .table import (
    ColumnKind,
    Features,
    Table,
    find_columns_of_kind,
    get_dense_rows,
    iterate_column_blocks,
)
from .targets import Targets
from .trends import exclude_linear_columns

# New values are clipped at this fraction of the training range outside it.
CLIPPING_MARGIN = 0.5
MAX_EXCESS = 1e15  # its square does not overflow float32
# With more indicators than this, plus 5 per column, the output is CSR.
MAX_DENSE_INDICATOR_COUNT = 400
# With a bias of 1, a small row norm keeps the kernel nearly linear, which suits bags of words.
TEXT_ROW_NORM = 0.3
# Fewer columns than this can have unit norm by design, as one-hot columns do.
MIN_NORMALIZED_COLUMN_COUNT = 32


@dataclass(frozen=True, eq=False)
class Scaling(InputMap):
    """The map from a row of X to the input vector of the kernel.

    A value is passed through its column's piecewise linear transform, if any, clipped, and then
    mapped to ``(x - mean) * factor``. A missing value becomes 0. Derived columns are appended.

    Attributes
    ----------
    is_sparse : bool
        Whether the output is CSR.
    mean, factor : ndarray of shape (n_features,) or None
        None leaves the values unchanged.
    dense_columns : ndarray or None
        The indices of the mostly nonzero columns of sparse X, which are centered explicitly.
        The mean of any other column is below its standard deviation, so it is subtracted from
        the inner products without cancellation error.
    limits : ndarray of shape (2, n_features) or None
        The lower and upper clipping limits.
    piecewise : PiecewiseLinearTransform or None
        The transform of the columns that have outliers or heavy tails.
    derived : DerivedColumns or None
        The cyclic features of dates, and the indicators of categories and missing values.
    raw_limits : ndarray of shape (2, n_features) or None
        The limits, in the units of X, outside which the map is constant.
    """

    is_sparse: bool
    mean: np.ndarray | None = None
    factor: np.ndarray | None = None
    dense_columns: np.ndarray | None = None
    limits: np.ndarray | None = None
    piecewise: PiecewiseLinearTransform | None = None
    derived: DerivedColumns | None = None
    raw_limits: np.ndarray | None = None

    def __post_init__(self) -> None:
        arrays = [self.mean, self.factor, *(() if self.limits is None else self.limits)]
        check_sizes(len({None if array is None else array.shape for array in arrays}) == 1)

    def count_output_columns(self, n_features: int) -> int:
        """Return the number of output columns for input with `n_features` columns."""
        return n_features + (len(self.derived.mean) if self.derived else 0)

    def get_source_columns(self, n_features: int) -> np.ndarray:
        """Return, for each output column, the index of its source column in X."""
        original_columns = np.arange(n_features)
        if not self.derived:
            return original_columns
        return np.r_[original_columns, self.derived.source_columns]

    def get_output_width(self, X: Features) -> int:
        if not self.is_sparse:
            return self.count_output_columns(X.shape[1])
        return get_row_width(X) + (
            self.derived.n_cyclic_columns + X.shape[1] if self.derived else 0
        )

    def transform(self, X: Features, index: Index, dtype: str) -> Matrix:
        if self.mean is not None and X.shape[1] != len(self.mean):
            raise ValueError(
                f"X has {X.shape[1]} features, but the model has {len(self.mean)}."
            )
        if self.is_sparse:
            return self._transform_sparse(X[index], dtype)
        if isinstance(index, slice) and self.mean is None and isinstance(X, np.ndarray):
            return convert_to_float(X[index], dtype)
        rows = range(X.shape[0])[index] if isinstance(index, slice) else index
        out = np.empty((len(rows), self.count_output_columns(X.shape[1])), dtype)
        for block in split_rows(*out.shape):
            values = get_dense_rows(X, _convert_to_index(rows[block]))
            self._write_original_columns(values, out[block])
            if self.derived:
                self.derived.write_columns(values, out[block, X.shape[1] :])
        return out

    def inverse_transform(self, scaled: Matrix) -> Matrix:
        """Return the training rows that were mapped to `scaled`. `derived` must be None."""
        if self.mean is None or self.factor is None:
            return scaled.copy()
        inverse_factor = compute_safe_reciprocal(self.factor)
        if isinstance(scaled, np.ndarray):
            rows = scaled * inverse_factor + self.mean
        else:
            uncentered = self._add_to_dense_columns(scaled, -self._scaled_zeros)
            rows = uncentered.multiply(inverse_factor).tocsr()
            # `piecewise` may map a dense column's minimum to zero, which must remain stored.
            rows = self._add_to_dense_columns(
                rows, np.clip(0, *self._limits) + np.finfo(float).tiny
            )
        if piecewise := self.piecewise:
            rows = PiecewiseLinearTransform(
                piecewise.columns, piecewise.knot_values, piecewise.knots
            ).transform_rows(rows)
        return rows.astype(scaled.dtype)

    def attach_norms(self, values: Matrix) -> Vectors:
        return build_vectors(values, self.centering)

    def can_output_columns(self, n_columns: int) -> bool:
        return self.mean is None or self.count_output_columns(len(self.mean)) == n_columns

    def compute_excess(self, X: Features) -> sparse.csr_array:
        if self.raw_limits is None or self.factor is None:
            return super().compute_excess(X)
        low, high = self.raw_limits
        slopes = self.factor.copy()
        if self.piecewise:
            slopes[self.piecewise.columns] *= self.piecewise.compute_central_slopes()

        def scale_excess(values: np.ndarray, columns: Index) -> np.ndarray:
            with np.errstate(over="ignore", invalid="ignore"):
                clipped = np.clip(values, low[columns], high[columns])
                excess = (values - clipped) * slopes[columns]
            return np.nan_to_num(excess).clip(-MAX_EXCESS, MAX_EXCESS)

        if isinstance(X, np.ndarray | Table):
            blocks = split_rows(*X.shape)
            excess_blocks = [sparse.csr_array(scale_excess(X[block], ALL)) for block in blocks]
            return sparse.csr_array(sparse.vstack(excess_blocks))
        rows: sparse.csr_array = convert_to_float(X, "float64")
        data = scale_excess(rows.data, rows.indices)
        return sparse.csr_array((data, rows.indices, rows.indptr), X.shape)

    def transform_numeric_columns(self, X: np.ndarray) -> np.ndarray:
        """Return the scaled columns of dense X and their cyclic features, but no indicators."""
        original_columns = np.empty(X.shape)
        self._write_original_columns(X, original_columns)
        if not self.derived:
            return original_columns
        return np.hstack([original_columns, self.derived.compute_cyclic_columns(X)])

    @cached_property
    def centering(self) -> SparseCentering | None:
        """The center that `transform` does not subtract from sparse rows, or None."""
        if self.mean is None or not self.is_sparse:
            return None
        if self.derived:
            center = np.r_[np.zeros(len(self.mean)), self.derived.sparse_center]
        else:
            center = -self._scaled_zeros
            center[self.dense_columns] = 0
        return SparseCentering(center, float(center @ center))

    @cached_property
    def _limits(self) -> np.ndarray:
        if self.limits is not None:
            return self.limits
        return np.array([[-np.inf], [np.inf]]).repeat(np.size(np.asarray(self.mean)), axis=1)

    @cached_property
    def _scaled_zeros(self) -> np.ndarray:
        return (np.clip(0, *self._limits) - self.mean) * self.factor

    def _write_original_columns(self, X: np.ndarray, out: np.ndarray) -> None:
        if self.mean is None or self.factor is None:
            out[:] = X
            return
        _clip_and_standardize(
            convert_to_float(X, get_working_dtype(X)), self._limits, self.mean, self.factor, out
        )
        if self.piecewise:
            columns = self.piecewise.columns
            transformed = self.piecewise.transform_columns(X.take(columns, axis=1))
            _clip_and_standardize(
                transformed,
                self._limits.take(columns, axis=1),
                self.mean[columns],
                self.factor[columns],
                transformed,
            )
            out[:, columns] = transformed

    def _transform_sparse(self, rows: Matrix, dtype: str) -> sparse.csr_array:
        if self.mean is None or self.factor is None:
            return convert_to_float(sparse.csr_array(rows, dtype=dtype), dtype)
        if self.derived:
            values = get_dense_rows(rows)
            original_columns = np.empty(rows.shape)
            self._write_original_columns(values, original_columns)
            column_groups = [
                sparse.csr_array(original_columns),
                self.derived.compute_sparse_columns(values),
            ]
            return convert_to_float(sparse.hstack(column_groups, format="csr"), dtype)
        rows = convert_to_float(sparse.csr_array(rows, dtype="float64"), "float64")
        X: sparse.csr_array = self.piecewise.transform_rows(rows) if self.piecewise else rows
        data = np.empty((1, X.nnz))
        columns = X.indices
        limits = self._limits.take(columns, axis=1)
        _clip_and_standardize(
            X.data[None], limits, self.mean[columns], self.factor[columns], data
        )
        X = sparse.csr_array(
            (data[0] - self._scaled_zeros[columns], columns, X.indptr), X.shape
        )
        return self._add_to_dense_columns(X, self._scaled_zeros).astype(dtype, copy=False)

    def _add_to_dense_columns(
        self, X: sparse.csr_array, values: np.ndarray
    ) -> sparse.csr_array:
        """Return X with ``values[j]`` added to column j, for each j in `dense_columns`."""
        if self.dense_columns is None or not (column_count := len(self.dense_columns)):
            return X
        indices = np.tile(self.dense_columns, X.shape[0])
        indptr = np.arange(X.shape[0] + 1) * column_count
        return X + sparse.csr_array((values[indices], indices, indptr), X.shape)


def _convert_to_index(rows: range | np.ndarray) -> Index:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def fit_scaling(
    X: Features,
    weights: np.ndarray,
    require_dense: bool = False,
    trend_targets: Targets | None = None,
) -> Scaling:
    """Fit the map under which the weighted rows have mean 0 and mean squared norm 1.

    With `require_dense`, only the most frequent categories are kept. A column on which
    `trend_targets` depend linearly gets no piecewise linear transform.
    """
    weight_fractions = weights / weights.sum()
    is_sparse = sparse.issparse(X)
    moments = compute_moments(X, weight_fractions)
    dense_columns = np.flatnonzero(moments.absent_fraction < 0.5) if is_sparse else None
    if _has_unit_norm_rows(X, weights, moments):
        is_text = moments.low.min() >= 0 and _is_mostly_zero(moments)
        target_norm = TEXT_ROW_NORM if is_text else 1
        is_used = (moments.low != 0) | (moments.high != 0)  # drops out-of-vocabulary columns
        factor = is_used * (target_norm / (np.linalg.norm(moments.std) or 1))
        return Scaling(is_sparse, moments.mean, factor, dense_columns)
    derived = None
    variance = 0.0
    if not is_sparse:
        max_level_count = MAX_DENSE_INDICATOR_COUNT if require_dense else None
        derived, variance = fit_derived_columns(X, weights, moments, max_level_count)
    moments.relative_std[find_columns_of_kind(X, ColumnKind.CATEGORIES)] = 0
    if (piecewise := fit_piecewise_transform(X, weights, moments)) and trend_targets:
        piecewise = exclude_linear_columns(piecewise, X, trend_targets)
    if piecewise:
        _update_transformed_moments(moments, X, weight_fractions, piecewise)
    variance += moments.relative_std @ (1 - moments.absent_fraction * (not is_sparse))
    if derived:
        derived = replace(derived, factor=derived.factor / np.sqrt(variance or 1))
        max_indicator_count = MAX_DENSE_INDICATOR_COUNT + 5 * X.shape[1]
        is_sparse = not require_dense and len(derived.mean) > max_indicator_count
    limits = compute_clipping_limits(moments.low, moments.high)
    factor = compute_column_factors(moments, variance)
    raw_limits = limits.copy()
    if piecewise:
        raw_limits[:, piecewise.columns] = piecewise.knots[:, [0, -1]].T
    return Scaling(
        is_sparse, moments.mean, factor, dense_columns, limits, piecewise, derived, raw_limits
    )


def compute_clipping_limits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return clipping limits, of shape (2, n_columns), for training ranges [low, high]."""
    with np.errstate(over="ignore"):
        return np.array([low, high]) + np.outer([-2, 2], CLIPPING_MARGIN * (high / 2 - low / 2))


def compute_column_factors(moments: Moments, total_variance: float) -> np.ndarray:
    """Return factors that scale each column's variance to ``relative_std / total_variance``.

    This divides a column by the geometric mean of its standard deviation and its range. The
    former alone would amplify rarely set pixels; the latter would attenuate skewed columns.
    """
    return compute_safe_reciprocal(
        moments.half_range * np.sqrt(moments.relative_std * total_variance)
    )


def _has_unit_norm_rows(X: Features, weights: np.ndarray, moments: Moments) -> bool:
    """Return True if the nonzero rows have norm 1, as TF-IDF rows and embeddings do.

    Their columns have a deliberate common scale, which per-column scaling would destroy.
    """
    if X.shape[1] < MIN_NORMALIZED_COLUMN_COUNT:
        return False
    if max(moments.high.max(), -moments.low.min()) > 1.001:
        return False
    if isinstance(X, Table) and set(X.kinds) != {ColumnKind.NUMBERS}:
        return False
    for block in split_rows(X.shape[0], get_row_width(X)):
        rows = convert_to_float(X[block], get_working_dtype(X))
        squared_norms = compute_squared_norms(rows)[weights[block] > 0]
        if not ((abs(squared_norms - 1) < 1e-2) | (squared_norms == 0)).all():
            return False
    return True


def _is_mostly_zero(moments: Moments) -> bool:
    """Return True if nonnegative rows of norm 1 have few nonzero entries."""
    return moments.mean.sum() ** 2 < len(moments.mean) / 20  # left side <= nonzeros per row


def _update_transformed_moments(
    moments: Moments,
    X: Features,
    weight_fractions: np.ndarray,
    piecewise: PiecewiseLinearTransform,
) -> None:
    """Overwrite the `moments` of ``piecewise.columns`` with those after the transform."""
    for block, raw_values in iterate_column_blocks(X, piecewise.columns):
        transformed_moments = compute_moments(
            piecewise.select_columns(block).transform_rows(raw_values), weight_fractions
        )
        for statistic, values in zip(moments, transformed_moments, strict=True):
            statistic[piecewise.columns[block]] = values


@compile_loop
def _clip_and_standardize(
    X: np.ndarray, limits: np.ndarray, mean: np.ndarray, factor: np.ndarray, out: np.ndarray
) -> None:
    """Write ``(clip(X, *limits) - mean) * factor``, or 0 for NaN, to out's first columns."""
    low = limits[0]
    high = limits[1]
    for i in range(X.shape[0]):
        for j in range(X.shape[1]):
            value = np.float64(X[i, j])
            clipped = low[j] if value < low[j] else high[j] if value > high[j] else value
            out[i, j] = 0.0 if np.isnan(value) else (clipped - mean[j]) * factor[j]
