"""Ordered categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .. import cells
from ..levels import LevelIndex
from ..table import ColumnKind
from .base import ColumnParser, ParsedCell


@dataclass(frozen=True)
class RankParser(ColumnParser):
    """Reads a cell as its index in the ascending `levels`, and also as a category."""

    levels: Sequence[str]

    @property
    def kinds(self) -> tuple[ColumnKind, ...]:
        return (ColumnKind.NUMBERS,)

    def parse_cell(self, cell: object) -> ParsedCell:
        rank = self._index.find_code(cell)
        return ParsedCell((float(rank),) if rank >= 0 else (), cells.convert_to_level(cell))

    @cached_property
    def _index(self) -> LevelIndex:
        return LevelIndex(self.levels)
