"""Validation of the arguments of `fit` and `predict` against an estimator's state."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from .._utils import memory
from .._utils.arrays import ALL, Matrix, get_working_dtype
from .column_labels import get_column_labels, match_columns, record_columns
from .frames import fit_table, read_table
from .schema import Schema
from .sources import InMemorySource, RowSource, open_row_source
from .table import UNSEEN, Features, Table, get_sources
from .target_values import check_target
from .targets import Targets, encode_targets
from .weights import check_weights, convert_to_counts

MIN_REPORTED_IMPORTANCE = 0.01
# A frame larger than this fraction of the memory budget is read in blocks, not copied.
COPY_MEMORY_FRACTION = 1 / 16


class CheckedTrainingData(NamedTuple):
    """Validated training data: X, y and the sample weights."""

    X: Features
    y: np.ndarray
    weights: np.ndarray


@contextmanager
def restore_state_on_error(estimator: BaseEstimator) -> Iterator[None]:
    """Restore the attributes of `estimator` if the block raises or is interrupted."""
    state = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = state
        raise


def check_matrix(X: Any, name: str = "X", allow_missing: bool = False) -> Matrix:
    """Return the argument `name` as an array or CSR matrix, as `read_matrix` does."""
    return open_row_source(X).load_rows().read_matrix(name, allow_missing=allow_missing)


def check_rows(
    estimator: BaseEstimator,
    X: Any,
    reset: bool,
    require_dense: bool = False,
    allow_images: bool = False,
) -> Matrix:
    """Return X as a matrix, and record (if `reset`) or verify the estimator's features."""
    source = open_row_source(X).load_rows()
    return _read_rows(estimator, source, reset, require_dense, allow_images=allow_images)


def _read_rows(
    estimator: BaseEstimator,
    source: InMemorySource,
    reset: bool,
    require_dense: bool,
    allow_images: bool = False,
    allow_missing: bool = False,
) -> Matrix:
    if source.has_labels:  # labels first: a wrong column may cause any other error
        source = source._replace(X=_check_columns(estimator, source.X, reset))
    rows = source.read_matrix("X", require_dense, allow_images, allow_missing)
    if not source.has_labels:
        _check_columns(estimator, rows if rows.ndim == 2 else rows[:1].reshape(1, -1), reset)
    return rows


def _check_columns(estimator: BaseEstimator, X: Any, reset: bool) -> Any:
    if not reset:
        return match_columns(estimator, X)
    record_columns(estimator, X)
    return X


def check_features(
    estimator: BaseEstimator, source: RowSource, require_dense: bool = False
) -> Features:
    """Validate `source` for a fitted `estimator`, and convert it as the training data was."""
    schema: Schema | None = getattr(estimator, "_schema", None)
    source = source.load_rows()
    if schema and source.is_frame:
        frame = match_columns(estimator, source.X)
        table = read_table(frame, schema, _get_max_copy_bytes(estimator, frame))
        if isinstance(table, Table):
            _warn_of_unseen_categories(estimator, table, schema, frame)
        return table
    if schema and not schema.is_numeric:
        raise ValueError(
            "The model was fitted on a data frame with text or dates, so X must be a data "
            f"frame with the same columns, got {type(source.X).__name__}."
        )
    return _read_rows(estimator, source, False, require_dense, allow_missing=schema is not None)


def _warn_of_unseen_categories(
    estimator: BaseEstimator, table: Table, schema: Schema, frame: Any
) -> None:
    """Warn if an important column has mostly unseen values, but had few in `fit`."""
    for column, training_fraction in schema.unseen_fractions.items():
        fraction = np.count_nonzero(table.columns[column][ALL] == UNSEEN) / table.n_rows
        if fraction <= (1 + training_fraction) / 2 or training_fraction > 0.5:
            continue
        source = get_sources(table)[column]
        importances = getattr(estimator, "feature_importances_", None)
        if importances is None or importances[source] >= MIN_REPORTED_IMPORTANCE:
            warnings.warn(
                f"Most values in column {(get_column_labels(frame) or [])[source]!r} of X are "
                "unknown categories: fit saw them once or never. The predictions for those "
                "rows do not use the column.",
                stacklevel=2,
            )


def _get_max_copy_bytes(estimator: BaseEstimator, frame: Any) -> float:
    if (limit := getattr(estimator, "max_memory", None)) is not None:
        return COPY_MEMORY_FRACTION * memory.parse_size(limit)
    is_small = 8 * len(frame) * len(frame.columns) < memory.UNCHECKED_MEMORY_BYTES
    return np.inf if is_small else COPY_MEMORY_FRACTION * memory.compute_default_budget()


def check_training_data(
    estimator: BaseEstimator,
    source: RowSource,
    y: Any,
    sample_weight: Any = None,
    allow_raw: bool = False,
    require_dense: bool = False,
) -> CheckedTrainingData:
    """Validate the arguments of `fit` against the estimator's tags, and record its features.

    With `allow_raw`, X may contain text, dates and missing values, and `_schema` is set.
    """
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    source, (y, sample_weight) = source.load_aligned_rows(y=y, sample_weight=sample_weight)
    vars(estimator).pop("_schema", None)
    if is_raw_frame := allow_raw and source.is_frame:
        X = source.X
        record_columns(estimator, X)
    else:
        X = _read_rows(estimator, source, True, require_dense, allow_missing=allow_raw)
    weights = check_weights(sample_weight, X.shape[0])
    tags = estimator.__sklearn_tags__()
    is_numeric = tags.estimator_type == "regressor"
    y = check_target(y, is_numeric, tags.target_tags.multi_output)
    if len(y) != X.shape[0]:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {X.shape[0]} and {len(y)}."
        )
    if is_raw_frame:
        max_copy_bytes = _get_max_copy_bytes(estimator, X)
        X, estimator._schema = fit_table(X, convert_to_counts(weights), max_copy_bytes, y)
    elif allow_raw:
        estimator._schema = Schema()
    dtype = get_working_dtype(X)
    max_magnitude = float(np.finfo(dtype).max) / 1e8  # coefficients may be larger than y
    if is_numeric and abs(y).max() > max_magnitude:
        raise ValueError(
            f"max(abs(y)) = {abs(y).max():.0e} is too large for {dtype}. Rescale y."
        )
    return CheckedTrainingData(X, y, weights)


def check_labeled_data(
    estimator: BaseEstimator, X: Any, y: Any, allow_raw: bool = False
) -> tuple[Features, Targets]:
    """Return dense X and its class targets, for an estimator without sample weights."""
    source = open_row_source(X)
    data = check_training_data(estimator, source, y, allow_raw=allow_raw, require_dense=True)
    return data.X, encode_targets(data.y, data.weights, "classification", None)
