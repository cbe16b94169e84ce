"""Reading one column of a frame into numbers, or into indices among its distinct cells."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from .._utils.arrays import Index, split_range
from . import cells
from .table import Column, ColumnKind

# The maximum number of cells that are converted to Python objects at a time.
CHUNK_ROW_COUNT = 2**16
INT128_DTYPES = (nw.Int128, nw.UInt128)


class ColumnData(NamedTuple):
    """One column. If `cells`, its distinct cells, is set, `values` are indices into it."""

    kind: ColumnKind
    values: Column
    cells: list[object] | None = None


def read_series(series: nw.Series, on_demand: bool) -> ColumnData:
    """Read a column by its dtype. Text is not parsed.

    With `on_demand`, numbers that need a conversion are converted a few rows at a time.
    """
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        kind = ColumnKind.NUMBERS
        convert = _read_numbers
    elif dtype == nw.Duration:
        kind = ColumnKind.DURATIONS
        convert = _read_seconds
    elif isinstance(dtype, nw.Datetime):
        kind = ColumnKind.ZONED_DATES if dtype.time_zone else ColumnKind.DATES
        convert = _read_seconds
    else:
        return _read_objects(series)
    is_lazy = on_demand and not _is_stored_as_array(series)
    values = _LazyColumn(series.to_native(), convert) if is_lazy else convert(series)
    has_values = False
    for rows in split_range(len(series), 16 * CHUNK_ROW_COUNT):
        has_values |= _check_numbers(values[rows])
    return ColumnData(kind if has_values else ColumnKind.EMPTY, values)


def read_cells(series: nw.Series) -> ColumnData:
    """Read a column of any dtype as categories. Blank cells become None."""
    index_by_cell = _AutoIncrementDict({None: 0})
    cell_indices = np.zeros(len(series), np.int32)
    for rows in split_range(len(series), CHUNK_ROW_COUNT):
        chunk = series if len(series) <= CHUNK_ROW_COUNT else series[rows]
        is_present = ~chunk.is_null().to_numpy()
        values = np.fromiter(chunk.to_list(), object, len(chunk))[is_present]
        try:
            cell_indices[rows][is_present] = np.fromiter(
                map(index_by_cell.__getitem__, values), np.int32
            )
        except TypeError:  # a list, a dictionary or an array is unhashable
            raise cells.make_cell_type_error(
                next(value for value in values if not value.__hash__)
            ) from None
    distinct_cells = [None if cells.is_blank(cell) else cell for cell in index_by_cell]
    return ColumnData(
        ColumnKind.CATEGORIES,
        cell_indices.astype(np.min_scalar_type(len(distinct_cells))),
        distinct_cells,
    )


def is_categorical(series: nw.Series) -> bool:
    """Return True if the column's dtype declares it to hold categories."""
    return series.dtype in (nw.Categorical, nw.Enum)


def get_declared_order(series: nw.Series) -> list[object]:
    """Return the ascending levels of an ordered categorical column, or an empty list."""
    # Old versions of polars call a Categorical ordered, by first appearance.
    can_be_ordered = series.dtype == nw.Enum or not series.implementation.is_polars()
    if can_be_ordered and is_categorical(series) and nw.is_ordered_categorical(series):
        if isinstance(series.dtype, nw.Enum):
            return list(series.dtype.categories)
        return series.cat.get_categories().to_list()
    return []


def _read_objects(series: nw.Series) -> ColumnData:
    """Read a column of text, categories or objects, converting each distinct cell once."""
    column_data = read_cells(series)
    distinct_cells = column_data.cells or []
    if not any(cell is not None for cell in distinct_cells):
        return column_data._replace(kind=ColumnKind.EMPTY)
    if is_categorical(series) or series.dtype == nw.String:
        return column_data
    scalars = list(map(cells.convert_to_scalar, distinct_cells))
    kind = cells.infer_column_kind([cell for cell in scalars if cell is not None])
    if kind == ColumnKind.CATEGORIES:
        return column_data
    numbers = np.array(
        [np.nan if cell is None else cells.convert_to_number(cell) for cell in scalars]
    )
    _check_numbers(numbers)
    return ColumnData(kind, numbers[column_data.values[:]])


def _is_stored_as_array(series: nw.Series) -> bool:
    """Return True if a numeric column can be read as a NumPy array without a copy."""
    native = series.to_native()
    if series.implementation.is_polars():
        has_numpy_dtype = series.dtype.is_float() or series.dtype.is_integer()
        has_numpy_dtype &= series.dtype not in INT128_DTYPES
        return bool(has_numpy_dtype and native.n_chunks() == 1 and not native.null_count())
    dtype = getattr(native, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def _check_numbers(values: np.ndarray) -> bool:
    """Raise ValueError for infinity. Return True if any of `values` is not missing."""
    if values.dtype.kind != "f":
        return True
    if np.isinf(values).any():
        raise ValueError("contains infinity. If it represents a missing value, use NaN.")
    return not np.isnan(values).all()


def _read_numbers(series: nw.Series) -> np.ndarray:
    if series.dtype in INT128_DTYPES:  # NumPy has no 128-bit integers
        series = series.cast(nw.Float64)
    values = series.to_numpy()
    return values if values.dtype.kind in "fiub" else series.cast(nw.Float64).to_numpy()


def _read_seconds(series: nw.Series) -> np.ndarray:
    return cells.convert_to_seconds(series.to_numpy())  # narwhals returns zoned dates in UTC


@dataclass(frozen=True)
class _LazyColumn:
    """A column that is converted a few rows at a time, so that it is never copied whole."""

    native: Any
    convert: Callable[[nw.Series], np.ndarray]

    def __getitem__(self, rows: Index) -> np.ndarray:
        if isinstance(rows, slice):  # narwhals may reject a slice without explicit bounds
            rows = slice(*rows.indices(len(self.native)))
        return self.convert(nw.from_native(self.native, series_only=True)[rows])


class _AutoIncrementDict(dict[object, int]):
    """A dictionary that assigns the next integer to each missing key."""

    def __missing__(self, key: object) -> int:
        self[key] = len(self)
        return len(self) - 1
