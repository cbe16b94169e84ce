"""Reading pandas, polars and pyarrow frames, through narwhals, into a `Table`."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .._utils.arrays import ALL
from . import cells
from .identifiers import is_identifier
from .levels import LevelIndex
from .parsed_columns import parse_column
from .schema import Schema, SnappedDates, find_daily_grid
from .series import (
    INT128_DTYPES,
    ColumnData,
    get_declared_order,
    is_categorical,
    read_cells,
    read_series,
)
from .table import UNSEEN, Column, ColumnKind, Table
from .text import ColumnParser, NumberParser, get_default_parser, infer_parser

DATE_KINDS = {ColumnKind.DATES, ColumnKind.ZONED_DATES}
NUMBERS_ONLY_MESSAGE = (
    "only numeric columns are supported here. KernelMachine accepts any column type with "
    "scale=True; otherwise encode the column first."
)
IGNORED_FRACTION = 0.9  # above this fraction of unique phrases, a column is uninformative


def is_frame(X: Any) -> bool:
    """Return True if X is a data frame, other than one that wraps a sparse matrix."""
    if isinstance(X, np.ndarray):  # the narwhals check takes 20% of a one-row prediction
        return False
    if nw.dependencies.is_polars_lazyframe(X):
        raise ValueError("X is a LazyFrame. Call its collect() first.")
    return nw.dependencies.is_into_dataframe(X) and not hasattr(X, "sparse")


def fit_table(
    frame: Any, counts: np.ndarray, max_copy_bytes: float, y: np.ndarray | None = None
) -> tuple[np.ndarray | Table, Schema]:
    """Read a training `frame` whose rows occur `counts` times, and infer its schema.

    Numeric values are copied if they take at most `max_copy_bytes`, and else read on demand.
    `y` determines only whether digit strings that may be identifiers are parsed as numbers.
    """
    frame = _wrap_frame(frame)
    if (array := _convert_homogeneous_frame(frame, max_copy_bytes)) is not None:
        return array, Schema()
    data_columns: list[ColumnData] = []
    extra_columns: list[ColumnData] = []
    extra_sources: list[int] = []
    parsers: dict[int, ColumnParser] = {}
    for index, series in enumerate(frame.iter_columns()):
        with _add_column_name_to_errors(series):
            parser, (column_data, *added_columns) = _fit_column(
                series, _is_too_large_to_copy(frame, max_copy_bytes), y
            )
        data_columns.append(column_data)
        extra_columns += added_columns
        extra_sources += [index] * len(added_columns)
        if parser:
            parsers[index] = parser
    data_columns += extra_columns
    level_counts = [_count_levels(column_data, counts) for column_data in data_columns]
    unseen_fractions = {
        index: sum(count for count in counter.values() if count <= 1) / counts.sum()
        for index, counter in enumerate(level_counts)
        if counter
    }
    grids = {
        index: find_daily_grid(column_data.values[ALL], column_data.kind)
        for index, column_data in enumerate(data_columns)
        if column_data.kind in DATE_KINDS
    }
    schema = Schema(
        [column_data.kind for column_data in data_columns],
        [sorted(level for level in counter if counter[level] > 1) for counter in level_counts],
        parsers,
        extra_sources,
        {index: grid for index, grid in grids.items() if grid},
        unseen_fractions,
    )
    for name, counter in zip(frame.columns, level_counts, strict=False):
        _warn_if_ignored(name, counter)
    return _build_table(frame, data_columns, schema), schema


def read_table(frame: Any, schema: Schema, max_copy_bytes: float) -> np.ndarray | Table:
    """Read `frame` with the column kinds, parsers and levels of the fitted `schema`."""
    frame = _wrap_frame(frame)
    array = _convert_homogeneous_frame(frame, max_copy_bytes) if schema.is_numeric else None
    if array is not None:
        return array
    if not schema.kinds:
        schema = _make_numeric_schema(frame)
    data_columns: list[ColumnData] = []
    extra_columns: list[ColumnData] = []
    for index, series in enumerate(frame.iter_columns()):
        with _add_column_name_to_errors(series):
            if parser := schema.parsers.get(index):
                column_count = 1 + schema.extra_sources.count(index)
                column_data, *added_columns = _apply_fitted_parser(series, parser, column_count)
                extra_columns += added_columns
            else:
                column_data = read_series(series, _is_too_large_to_copy(frame, max_copy_bytes))
                column_data = _convert_to_fitted_kind(column_data, series, schema, index)
        data_columns.append(column_data)
    return _build_table(frame, data_columns + extra_columns, schema)


def read_numbers(frame: Any) -> np.ndarray:
    """Return `frame` as an array. Raise ValueError if a column is not numeric."""
    frame = _wrap_frame(frame)
    if (array := _convert_homogeneous_frame(frame, np.inf)) is not None:
        return array
    data_columns = []
    for series in frame.iter_columns():
        with _add_column_name_to_errors(series):
            data_columns.append(column_data := read_series(series, on_demand=False))
            if column_data.kind not in (ColumnKind.NUMBERS, ColumnKind.EMPTY):
                raise ValueError(
                    f"holds {column_data.kind.description}, but {NUMBERS_ONLY_MESSAGE}"
                )
    return _build_table(frame, data_columns, _make_numeric_schema(frame))[ALL]


def _make_numeric_schema(frame: nw.DataFrame) -> Schema:
    return Schema([ColumnKind.NUMBERS] * frame.shape[1], [[]] * frame.shape[1])


def _wrap_frame(native: Any) -> nw.DataFrame:
    frame = nw.from_native(native, eager_only=True)
    if 0 in frame.shape:
        raise ValueError("X is empty: it has {} samples and {} features.".format(*frame.shape))
    return frame


def _is_too_large_to_copy(frame: nw.DataFrame, max_copy_bytes: float) -> bool:
    return 8 * frame.shape[0] * frame.shape[1] > max_copy_bytes


def _convert_homogeneous_frame(frame: nw.DataFrame, max_copy_bytes: float) -> np.ndarray | None:
    """Convert a frame of one numeric dtype in one call (fast if it is wide), or return None."""
    dtype, *other_dtypes = set(frame.schema.values())
    if (
        _is_too_large_to_copy(frame, max_copy_bytes)
        or other_dtypes
        or not dtype.is_numeric()
        or dtype in INT128_DTYPES
    ):
        return None
    array = frame.to_numpy()
    return array if array.dtype.kind in "fiu" and not np.isinf(array).any() else None


@contextmanager
def _add_column_name_to_errors(series: nw.Series) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Column {series.name!r} of X {error}") from None


def _fit_column(
    series: nw.Series, on_demand: bool, y: np.ndarray | None
) -> tuple[ColumnParser | None, list[ColumnData]]:
    """Return a training column's parser, or None, and the table columns that it produces."""
    column_data = read_series(series, on_demand)
    if column_data.kind != ColumnKind.CATEGORIES:
        return None, [column_data]
    distinct_cells = [cell for cell in column_data.cells or () if cell is not None]
    parser = infer_parser(distinct_cells, is_categorical(series), get_declared_order(series))
    if parser is None:
        return None, [column_data]
    parsed = parse_column(parser, column_data)
    may_be_identifier = isinstance(parser, NumberParser) and parser.keeps_cell
    if may_be_identifier and y is not None and is_identifier(parsed.values[0].values[ALL], y):
        return None, [column_data]
    _warn_of_unparsed_cells(series, parsed.unparsed_cells, parser)
    return parser, parsed.values + [parsed.labels] * parsed.has_informative_labels


def _apply_fitted_parser(
    series: nw.Series, parser: ColumnParser, column_count: int
) -> list[ColumnData]:
    """Return the `column_count` columns that `parser` produced in `fit`."""
    column_data = read_series(series, on_demand=False)
    if column_data.cells is None and (column_data.kind,) * column_count == parser.kinds:
        return [column_data]  # already parsed by the file reader
    parsed = parse_column(parser, column_data if column_data.cells else read_cells(series))
    has_labels = column_count > len(parser.kinds)
    if parsed.unparsed_cells and not has_labels:
        raise _make_mismatch_error(parsed.unparsed_cells[0], parser.kinds[0])
    _warn_of_unparsed_cells(series, parsed.unparsed_cells, parser)
    return parsed.values + [parsed.labels] * has_labels


def _convert_to_fitted_kind(
    column_data: ColumnData, series: nw.Series, schema: Schema, index: int
) -> ColumnData:
    """Convert a column to its kind in `fit`. An all-missing column matches every kind."""
    expected = ColumnKind(schema.kinds[index])
    kinds = {column_data.kind, expected}
    if len(kinds) == 1:
        return column_data
    if ColumnKind.EMPTY in kinds:
        missing_indices = np.broadcast_to(np.uint8(0), len(series))
        return ColumnData(expected, missing_indices, [None])
    # Dates without a time zone are read as UTC, so only dates in UTC are compatible with them.
    if kinds == DATE_KINDS and getattr(series.dtype, "time_zone", None) == "UTC":
        return column_data
    if column_data.kind == ColumnKind.CATEGORIES:
        return _apply_fitted_parser(series, get_default_parser(expected), 1)[0]
    if expected == ColumnKind.CATEGORIES:
        # A file reader infers numbers or booleans for a batch of only digits, or only "true".
        as_categories = read_cells(series)
        codes = map(schema.level_indexes[index].find_code, as_categories.cells or ())
        has_numeric_levels = any(level[:1].isdigit() for level in schema.levels[index])
        if has_numeric_levels or max(codes) >= 0 or not schema.levels[index]:
            return as_categories
    raise ValueError(f"holds {column_data.kind.description}, but {_describe_fit(expected)}")


def _describe_fit(kind: ColumnKind) -> str:
    return f"it held {ColumnKind(kind).description} when the model was fitted."


def _make_mismatch_error(cell: object, expected: ColumnKind) -> ValueError:
    return ValueError(
        f"has the cell {cell!r}, but {_describe_fit(expected)} Convert the "
        "column to the format and the unit that it had in fit."
    )


def _warn_of_unparsed_cells(
    series: nw.Series, unparsed_cells: list[object], parser: ColumnParser
) -> None:
    """Warn of unparsed cells with digits. A word such as "never" is a valid category."""
    lost_cells = [cell for cell in unparsed_cells if any(map(str.isdigit, str(cell)))]
    if lost_cells:
        warnings.warn(
            f"Column {series.name!r} of X holds {parser.kinds[0]}, but {len(lost_cells)} of "
            f"its distinct cells, such as {lost_cells[0]!r}, do not match the column's format. "
            "Those are read as categories.",
            stacklevel=2,
        )


def _warn_if_ignored(name: object, level_counts: Counter[str]) -> None:
    """Warn of a column of mostly unique phrases. Identifiers, without spaces, are exempt."""
    phrases = [level for level, count in level_counts.items() if count == 1 and " " in level]
    if phrases and len(phrases) > IGNORED_FRACTION * level_counts.total():
        warnings.warn(
            f"Column {name!r} of X is almost ignored: its cells, such as {phrases[0][:40]!r}, "
            "are not numbers or dates, and seldom repeat. Drop it, or convert it to features, "
            "for example with scikit-learn's TfidfVectorizer.",
            stacklevel=2,
        )


def _count_levels(column_data: ColumnData, counts: np.ndarray) -> Counter[str]:
    """Return the number of rows in each of a column's categories."""
    level_counts: Counter[str] = Counter()
    if column_data.cells is not None:
        cell_counts = np.bincount(column_data.values[ALL], counts, len(column_data.cells))
        for cell, count in zip(column_data.cells, cell_counts, strict=True):
            if cell is not None and count:
                level_counts[cells.convert_to_level(cell)] += count
    return level_counts


def _build_table(frame: nw.DataFrame, data_columns: list[ColumnData], schema: Schema) -> Table:
    columns = list(map(_encode_column, data_columns, schema.kinds, schema.level_indexes))
    for index, grid in schema.daily_grids.items():
        columns[index] = SnappedDates(columns[index], grid)
    # Follow NumPy's type promotion, counting category codes as uint16.
    dtypes = [
        np.dtype("uint16" if data.cells else data.values[:1].dtype) for data in data_columns
    ]
    is_float32 = np.float32 in dtypes and np.result_type(*dtypes) == np.float32
    dtype = np.dtype("float32" if is_float32 else "float64")
    return Table(
        columns, list(map(ColumnKind, schema.kinds)), len(frame), dtype, schema.extra_sources
    )


def _encode_column(column_data: ColumnData, kind: ColumnKind, levels: LevelIndex) -> Column:
    """Convert indices into a column's distinct cells to codes of the training `levels`."""
    if column_data.cells is None:
        return column_data.values
    if kind != ColumnKind.CATEGORIES:
        return np.broadcast_to(np.nan, len(column_data.values[ALL]))
    codes = list(map(levels.find_code, column_data.cells))
    dtype = np.min_scalar_type(UNSEEN - len(levels.codes))
    return np.array(codes, dtype)[column_data.values[ALL]]
