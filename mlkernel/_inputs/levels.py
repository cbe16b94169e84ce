"""Lookup of a cell among a column's levels (its categories), allowing spelling variants."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cached_property

from . import cells
from .table import MISSING, UNSEEN

DECIMAL_NUMBER = re.compile(r"-?\d{1,25}(\.\d{1,25})?")


def normalize_encoding(text: str) -> str:
    """Return `text` in Unicode's composed form, with single spaces and none at its ends."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def normalize_spelling(text: str) -> str:
    """Also fold the case, and drop the zeros that a file reader drops from "007" or "2.50"."""
    text = normalize_encoding(text).casefold()
    return str(Decimal(text).normalize()) if DECIMAL_NUMBER.fullmatch(text) else text


class LevelIndex:
    """Maps a cell to its level: the equal one, or else the only one that it is a variant of."""

    def __init__(self, levels: Sequence[str], matches_variants: bool = True) -> None:
        self.codes = {level: code for code, level in enumerate(levels)}
        self.matches_variants = matches_variants

    def find_code(self, cell: object) -> int:
        """Return the index of the cell's level, or `MISSING` or `UNSEEN`."""
        if cells.is_blank(cell):
            return MISSING
        level = cells.convert_to_level(cell)
        if level in self.codes or not (self.matches_variants and self.codes):
            return self.codes.get(level, UNSEEN)
        for normalize, codes in self._codes_by_variant:
            if (code := codes.get(normalize(level))) is not None:
                return code
        return UNSEEN

    @cached_property
    def _codes_by_variant(self) -> list[tuple[Callable[[str], str], dict[str, int]]]:
        indexes: list[tuple[Callable[[str], str], dict[str, int]]] = []
        for normalize in normalize_encoding, normalize_spelling:
            codes: dict[str, int] = {}
            for level, code in self.codes.items():
                key = normalize(level)
                codes[key] = UNSEEN if key in codes else code
            indexes.append((normalize, codes))
        return indexes
