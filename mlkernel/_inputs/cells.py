"""Type inference and conversion of single data frame cells: strings or Python objects."""

import math
from collections.abc import Collection
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from .table import ColumnKind

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_KINDS_BY_TYPE: list[tuple[type | tuple[type, ...], ColumnKind]] = [
    (str, ColumnKind.CATEGORIES),
    ((date, np.datetime64), ColumnKind.DATES),
    ((timedelta, np.timedelta64, time), ColumnKind.DURATIONS),
    ((Real, Decimal, np.bool_), ColumnKind.NUMBERS),
]


def is_blank(cell: object) -> bool:
    """Return True if `cell` is None, NaN, or a string that is empty or only whitespace."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def convert_to_scalar(cell: object) -> object:
    """Return the start of a pandas Period, the midpoint of an Interval, or else the cell."""
    return getattr(cell, "start_time", getattr(cell, "mid", cell))


def has_time_zone(cell: object) -> bool:
    """Return True for a datetime that has an offset from UTC."""
    return isinstance(cell, datetime) and cell.utcoffset() is not None


def infer_column_kind(cells: Collection[Any]) -> ColumnKind:
    """Return the kind of a column from its distinct, non-blank `cells`.

    A mix of strings and any other type is categorical. Any other mix raises ValueError.
    """
    kinds = {_get_cell_kind(cell) for cell in {type(cell): cell for cell in cells}.values()}
    if kinds == {ColumnKind.DATES}:
        kinds = {
            ColumnKind.ZONED_DATES if has_time_zone(cell) else ColumnKind.DATES
            for cell in cells
        }
    if len(kinds) > 1 and ColumnKind.CATEGORIES not in kinds:
        raise ValueError(f"mixes {' and '.join(sorted(kinds))}. Convert it to a single type.")
    return ColumnKind.CATEGORIES if len(kinds) > 1 else next(iter(kinds), ColumnKind.EMPTY)


def _get_cell_kind(cell: object) -> ColumnKind:
    for types, kind in _KINDS_BY_TYPE:
        if isinstance(cell, types):
            return kind
    raise make_cell_type_error(cell)


def make_cell_type_error(cell: object) -> ValueError:
    """Return the error for a `cell` of an unsupported type."""
    return ValueError(
        f"has a cell of type {type(cell).__name__}: {str(cell)[:40]}. A cell must be a "
        "number, text, a date or a duration."
    )


def convert_to_level(cell: object) -> str:
    """Return the category name of `cell`, which is the same for 7, 7.0 and "7"."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def convert_to_number(cell: Any) -> float:
    """Return a numeric `cell` as a float, and a date, time or duration in seconds."""
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return float(convert_to_seconds(np.array(cell)))
    if isinstance(cell, time):
        cell = datetime.combine(EPOCH, cell, UTC)
    if isinstance(cell, date):
        timestamp = cell if isinstance(cell, datetime) else datetime.combine(cell, time())
        cell = timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - EPOCH
    return cell / timedelta(seconds=1) if isinstance(cell, timedelta) else float(cell)


def convert_to_seconds(times: np.ndarray) -> np.ndarray:
    """Convert datetime64 or timedelta64 `times` of any unit to seconds, and NaT to NaN."""
    microseconds = times.astype(f"{times.dtype.kind}8[us]")
    return np.where(np.isnat(times), np.nan, microseconds.view(np.int64) / 1e6)
