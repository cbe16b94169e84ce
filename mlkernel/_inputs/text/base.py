"""The parser interface, and the missing value markers that all parsers recognize."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ..table import ColumnKind

# With at most this many distinct values, a column loses little by being read as categories.
MAX_UNORDERED_LEVELS = 12
MISSING_VALUE_WORDS = frozenset(
    ["na", "nan", "nat", "null", "none", "missing", "unknown", "value", "div0"]
)


class ParsedCell(NamedTuple):
    """What a parser extracts from one cell.

    Attributes
    ----------
    values : tuple of float
        The cell's numbers, or dates and durations in seconds. Empty if it has none.
    label : str
        What the values omit, such as a unit or the word "never". It is read as a category.
        "#" denotes a value with no surrounding text.
    """

    values: tuple[float, ...]
    label: str = "#"


class ColumnParser(ABC):
    """The format of one column. It is inferred in `fit`, and then fixed."""

    @property
    @abstractmethod
    def kinds(self) -> tuple[ColumnKind, ...]:
        """The kind of each value in a `ParsedCell`."""

    @abstractmethod
    def parse_cell(self, cell: object) -> ParsedCell:
        """Parse a cell that is not blank. One that does not match the format has no values."""


def is_missing_marker(text: str) -> bool:
    """Return True for text such as "n/a", "?" or a spreadsheet's "#VALUE!"."""
    alphanumeric = "".join(filter(str.isalnum, text)).casefold()
    return not alphanumeric or alphanumeric in MISSING_VALUE_WORDS
