"""Selecting a column's parser from its distinct cells."""

from collections.abc import Sequence
from contextlib import suppress

from .. import cells
from ..table import ColumnKind
from .base import MAX_UNORDERED_LEVELS, ColumnParser, is_missing_marker
from .dates import DateParser, DurationParser, infer_date_parser, infer_duration_parser
from .numbers import NumberParser, infer_number_parser
from .ranks import RankParser

SCREENING_CELL_COUNT = 1000


def infer_parser(
    distinct_cells: Sequence[object], is_declared: bool, declared_order: Sequence[object]
) -> ColumnParser | None:
    """Return the parser of a column, or None if it holds plain categories.

    Parameters
    ----------
    distinct_cells : sequence
        The column's distinct cells that are not blank.
    is_declared : bool
        Whether the column has a categorical dtype.
    declared_order : sequence
        The ascending levels of an ordered dtype; empty for any other dtype.
    """
    texts = sorted({cells.convert_to_level(cell).strip() for cell in distinct_cells})
    texts = [text for text in texts if not is_missing_marker(text)]
    if declared_order and len(texts) > MAX_UNORDERED_LEVELS:
        return RankParser(list(map(cells.convert_to_level, declared_order)))
    if not (texts and any(isinstance(cell, str) for cell in distinct_cells)):
        return None
    # A sample rules out a long column of identifiers or sentences at little cost.
    if len(texts) > 2 * SCREENING_CELL_COUNT:
        with suppress(ValueError):  # the other cells may resolve an ambiguity in the sample
            if not _infer_format(texts[:: len(texts) // SCREENING_CELL_COUNT], is_declared):
                return None
    return _infer_format(texts, is_declared)


def _infer_format(texts: Sequence[str], is_declared: bool) -> ColumnParser | None:
    return (
        infer_date_parser(texts)
        or infer_duration_parser(texts)
        or infer_number_parser(texts, is_declared)
    )


def get_default_parser(kind: ColumnKind) -> ColumnParser:
    """Return the parser for text in a column that held values of `kind` during `fit`."""
    if kind in (ColumnKind.DATES, ColumnKind.ZONED_DATES):
        return DateParser(is_zoned=kind == ColumnKind.ZONED_DATES)
    return DurationParser() if kind == ColumnKind.DURATIONS else NumberParser()
