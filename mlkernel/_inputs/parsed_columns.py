"""Conversion of the distinct cells of a text column into value columns and a label column."""

from typing import NamedTuple

import numpy as np

from . import cells
from .series import ColumnData
from .table import ColumnKind
from .text import ColumnParser
from .text.base import ParsedCell, is_missing_marker


class ParsedColumn(NamedTuple):
    """A column for each of the parser's values, one of labels, and the cells without values."""

    values: list[ColumnData]
    labels: ColumnData
    unparsed_cells: list[object]

    @property
    def has_informative_labels(self) -> bool:
        """Whether there are several distinct labels, so that they add information."""
        return len(set(self.labels.cells or ()) - {None}) > 1


def parse_column(parser: ColumnParser, column_data: ColumnData) -> ParsedColumn:
    """Parse a column that was read as cells."""
    distinct_cells = column_data.cells or []
    values = np.full((len(parser.kinds), len(distinct_cells)), np.nan)
    labels: list[object] = []
    unparsed_cells = []
    for index, cell in enumerate(distinct_cells):
        parsed = ParsedCell(()) if cell is None else parser.parse_cell(cell)
        is_missing = not parsed.values and is_missing_marker(parsed.label)
        if parsed.values:
            values[:, index] = parsed.values
        elif not is_missing:
            unparsed_cells.append(cell)
        labels.append(None if is_missing else parsed.label)
    indices = column_data.values[:]
    return ParsedColumn(
        [
            ColumnData(kind, row[indices])
            for kind, row in zip(parser.kinds, values, strict=True)
        ],
        ColumnData(ColumnKind.CATEGORIES, indices, labels),
        sorted(unparsed_cells, key=cells.convert_to_level),
    )
