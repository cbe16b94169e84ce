"""Numbers that are written as text, with units, bounds or the separators of any country.

A cell is split into its numbers and its *template*, the text around them. "R$ 12,00" has the
number 12 and the template "r$#", and "10 - 20" has two numbers and the template "#-#".
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import NamedTuple

import numpy as np

from .. import cells
from ..table import ColumnKind
from .base import MAX_UNORDERED_LEVELS, ColumnParser, ParsedCell
from .units import find_unit_factors

NUMBER = re.compile(
    r"(?:(?<![\w.,])[-+])?"  # after a letter or a digit, a hyphen is not a sign
    r"(?:\d{1,3}(?:[ '\u2019]\d{3})+(?!\d)(?:[.,]\d+)?|\d+(?:[.,]\d+)*|(?<!\w)[.,]\d+)"
    r"(?:e[-+]?\d+)?"
)
# "-$12" and an accountant's "($12)".
DETACHED_SIGN = re.compile(r"-([^\d.,-]+)([\d.,]+\D*)|\((\D*)([\d.,]+\D*)\)")
UPPER_BOUND = re.compile(r"<=?|≤|(less|fewer)(than)?|under|below|upto|^lt|or(less|fewer)")
LOWER_BOUND = re.compile(r">=?|≥|(or)?more(than)?|(and|or)?(over|above)|^gt|(?<=#)\+|plus$")
APPROXIMATION = re.compile(r"^(~|≈|about|approx\.?|ca?\.)")
CODE = re.compile(r"[^\W\d]+[-_]?\d")  # "V53", "sku-12"
BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
MAX_NUMBERS_PER_CELL = 2  # more, as in a telephone number, make an identifier
MAX_CODE_FRACTION = 0.02  # of the distinct cells; so few are typing errors
# A bound is moved past the number by this relative amount, so that "<1" sorts before "1".
BOUND_OFFSET = 0.01


class _SplitCell(NamedTuple):
    """A cell's numeric tokens, its template with and without bounds, and the bound's sign."""

    tokens: list[str]
    template: str
    unit: str
    direction: int


@dataclass(frozen=True)
class NumberParser(ColumnParser):
    """Parses cells such as "41.7 kg", "12 345", "<1", "10-20" and "true".

    Attributes
    ----------
    decimal_mark : {".", ","}
        The other one separates thousands.
    number_count : int
        The numbers that are taken from a cell. One with fewer repeats its last.
    units : dict of str to float
        The templates that match, without their bounds, and the factor of each. A bare number
        always matches.
    keeps_cell : bool
        Whether the label is the whole cell, since that may be a code. Otherwise it is the unit.
    """

    decimal_mark: str = "."
    number_count: int = 1
    units: Mapping[str, float] = field(default_factory=dict)
    keeps_cell: bool = False

    @property
    def kinds(self) -> tuple[ColumnKind, ...]:
        return (ColumnKind.NUMBERS,) * self.number_count

    def parse_cell(self, cell: object) -> ParsedCell:
        level = cells.convert_to_level(cell)
        if isinstance(cell, Real | Decimal | np.bool_):
            values = [float(cell)]
            label = "#"
        elif not self.units and level.strip().casefold() in BOOLEANS:
            values = [BOOLEANS[level.strip().casefold()]]
            label = "#"
        else:
            tokens, label, unit, direction = _split_cell(level)
            factor = self.units.get(unit, 1.0 if unit == "#" else np.nan)
            values = [factor * _parse_token(token, self.decimal_mark) for token in tokens]
            if not values or np.isnan(values).any():
                return ParsedCell((), level)
            values = [value + direction * BOUND_OFFSET * (abs(value) or 1) for value in values]
        values += values[-1:] * self.number_count
        return ParsedCell(
            tuple(values[: self.number_count]), level if self.keeps_cell else label
        )


def infer_number_parser(texts: Sequence[str], is_declared: bool) -> NumberParser | None:
    """Return the parser if most of a column's distinct `texts` are numbers in few templates.

    `is_declared` is True if the column has a categorical dtype.
    """
    splits = {text: _split_cell(text) for text in texts if any(map(str.isdigit, text))}
    splits = {
        text: split
        for text, split in splits.items()
        if 0 < len(split.tokens) <= MAX_NUMBERS_PER_CELL
    }
    units = {split.unit for split in splits.values()}
    if 2 * len(splits) <= len(texts) or 2 * len(units) > max(2, len(splits)):
        return None
    tokens = [token for split in splits.values() for token in split.tokens]
    has_separators = not all(token.lstrip("+-").isdigit() for token in tokens)
    codes = [text for text, split in splits.items() if CODE.match(text) and not split.direction]
    is_price_like = has_separators and len(units) == 1  # "USD12.50"
    if len(codes) > max(1, MAX_CODE_FRACTION * len(texts)) and not is_price_like:
        return None
    has_currency = "Sc" in map(unicodedata.category, "".join(units))
    has_one_unit = len(units) == 1 and not min(units).endswith("#")
    is_measurement = has_separators or has_currency or has_one_unit
    if len(texts) <= MAX_UNORDERED_LEVELS:
        has_bounds = any(split.direction for split in splits.values())
        is_uniform = len(units) == 1 and len(splits) == len(texts)
        if not (is_uniform and (is_measurement or has_bounds)):
            return None
    decimal_mark = _infer_decimal_mark(tokens)
    if 2 * _count_valid(tokens, decimal_mark) <= len(tokens):
        return None
    return NumberParser(
        decimal_mark,
        max(len(split.tokens) for split in splits.values()),
        find_unit_factors(sorted(units)),
        keeps_cell=is_declared or bool(codes and not is_price_like) or not is_measurement,
    )


def _split_cell(text: str) -> _SplitCell:
    text = text.replace("²", "^two").replace("³", "^three")  # NFKC would make them digits
    text = unicodedata.normalize("NFKC", text).strip().casefold().replace("\u2212", "-")
    if negative := DETACHED_SIGN.fullmatch(text):
        prefix, magnitude = (group for group in negative.groups() if group is not None)
        text = f"{prefix} -{magnitude}"
    template = "".join(NUMBER.sub("#", text).split())
    unit, upper_count = UPPER_BOUND.subn("", template)
    unit, lower_count = LOWER_BOUND.subn("", unit)
    unit = APPROXIMATION.sub("", unit)
    if len(unit) > 3:  # "1 year" and "2 years"; but "ms" is not "m"
        template = template.removesuffix("s")
        unit = unit.removesuffix("s")
    tokens = NUMBER.findall(text)
    return _SplitCell(tokens, template, unit, (lower_count - upper_count) * (len(tokens) == 1))


def _parse_token(token: str, decimal_mark: str) -> float:
    """Return the value of a match of `NUMBER`, or NaN if its separators are misplaced."""
    integer_part, _, fraction = token.partition(decimal_mark)
    first_group, *groups = re.split(r"[., '\u2019]", integer_part)
    # Indian grouping has pairs of digits before the last three.
    if groups and not (
        0 < len(first_group.lstrip("+-0")) <= 3
        and len(groups[-1]) == 3
        and all(len(group) in (2, 3) for group in groups)
    ):
        return np.nan
    try:
        value = float("".join([first_group, *groups, "." * bool(fraction), fraction]))
    except ValueError:
        return np.nan
    return value if np.isfinite(value) else np.nan


def _count_valid(tokens: list[str], decimal_mark: str) -> int:
    return sum(not np.isnan(_parse_token(token, decimal_mark)) for token in tokens)


def _infer_decimal_mark(tokens: list[str]) -> str:
    """Return the decimal mark under which most `tokens` are valid.

    In a tie every separator is followed by three digits. If every token has one, the two
    readings differ by a constant factor. Otherwise, among many values, decimals of other
    lengths would occur, so it separates thousands.
    """
    marked = [token for token in tokens if "." in token or "," in token]
    point_count, comma_count = (_count_valid(marked, mark) for mark in ".,")
    if point_count != comma_count:
        return "." if point_count > comma_count else ","
    has_points = any("." in token for token in marked)
    return "," if has_points and MAX_UNORDERED_LEVELS < len(marked) < len(tokens) else "."
