"""Dates, times of day and durations that are written as text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property

import numpy as np
from dateutil import parser as dateutil_parser

from .. import cells
from ..table import ColumnKind
from .base import MAX_UNORDERED_LEVELS, ColumnParser, ParsedCell

# dateutil finds a date in almost any text, so these patterns select the text that it is given.
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[\d:.]*(Z|[+-][\d:]+)?)?")
YEAR_FIRST = re.compile(r"[12]\d{3}(([-/.])\d\d?\2\d\d?([T, ].*)?|[-/]\d\d)")
YEAR_LAST = re.compile(
    r"(?P<first>\d\d?)([-/]|\.(?=\d\d?\.\d{4}|\d\d\.\d\d))(?P<second>\d\d?)\2"
    r"(?P<year>\d{4}|\d\d)([T, ].*)?"
)
MONTH_AND_YEAR = re.compile(r"\d\d?[-/][12]\d{3}")
MONTH_NAME = re.compile(
    r"(?=.*\d)(\w+\W+){0,2}\d*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d*"
    r"(\W.{0,40})?",
    re.IGNORECASE,
)
DATE_PATTERNS = (YEAR_FIRST, YEAR_LAST, MONTH_AND_YEAR, MONTH_NAME)
BARE_YEAR = re.compile(r"[12]\d{3}")
# "Mar-21" is a month and a year, as spreadsheets write it; dateutil would read a day.
SHORT_MONTH_AND_YEAR = re.compile(r"^([a-z]+)[-'/](\d\d)$", re.IGNORECASE)
DURATION = re.compile(
    r"((?P<days>-?\d+) days?,? \+?)?(?P<hours>\d+):(?P<minutes>[0-5]\d)"
    r"(:(?P<seconds>[0-5]\d(\.\d+)?))? ?((?P<half>[ap])\.?m\.?)?",
    re.IGNORECASE,
)
DEFAULT_FIELDS = datetime(2000, 1, 1)  # supplies the fields that a cell omits; a leap year
DEFAULT_FIRST_YEAR = 1969  # as in POSIX


class _FixedCentury(dateutil_parser.parserinfo):
    """Expands two-digit years independently of today's date, so that results are stable."""

    def __init__(self, first_year: int) -> None:
        super().__init__()
        self.first_year = first_year

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if century_specified or year >= 100:
            return year
        return self.first_year + (year - self.first_year) % 100


@dataclass(frozen=True)
class DateParser(ColumnParser):
    """Parses dates in any format that dateutil knows.

    Attributes
    ----------
    is_zoned : bool
        Whether the dates have a time zone. One that differs in this does not match.
    day_first : bool or None
        The order of the fields in 03/04/2021. With None, an ambiguous date does not match.
    first_year : int
        Two-digit years lie in the 100 years from this one.
    """

    is_zoned: bool = False
    day_first: bool | None = None
    first_year: int = DEFAULT_FIRST_YEAR

    @property
    def kinds(self) -> tuple[ColumnKind, ...]:
        return (ColumnKind.ZONED_DATES if self.is_zoned else ColumnKind.DATES,)

    def parse_cell(self, cell: object) -> ParsedCell:
        text = "" if isinstance(cell, date | np.datetime64) else cells.convert_to_level(cell)
        timestamp = self.parse_text(text.strip()) if text else cell
        if timestamp is None or cells.has_time_zone(timestamp) != self.is_zoned:
            return ParsedCell((), cells.convert_to_level(cell))
        return ParsedCell((cells.convert_to_number(timestamp),))

    def parse_text(self, text: str) -> datetime | None:
        """Return the date that `text` denotes, or None."""
        with suppress(ValueError, OverflowError):
            if ISO_DATE.fullmatch(text):  # 50 times as fast as dateutil
                return datetime.fromisoformat(text)
            if not (_is_date_like(text) or BARE_YEAR.fullmatch(text)):
                return None
            fields = YEAR_LAST.fullmatch(text)
            if fields and not self._has_known_order(fields):
                return None
            timestamp: datetime = self._parser.parse(
                SHORT_MONTH_AND_YEAR.sub(r"1 \1 \2", text),
                default=DEFAULT_FIELDS,
                dayfirst=bool(fields and self.day_first),
                # An abbreviation such as "CST" names several zones, so it is ignored.
                tzinfos=lambda name, offset: offset,
            )
            return timestamp
        return None

    def _has_known_order(self, fields: re.Match[str]) -> bool:
        if self.day_first is None:
            return not _is_ambiguous(fields)
        return int(fields["second" if self.day_first else "first"]) <= 12  # dateutil would swap

    @cached_property
    def _parser(self) -> dateutil_parser.parser:
        return dateutil_parser.parser(_FixedCentury(self.first_year))


@dataclass(frozen=True)
class DurationParser(ColumnParser):
    """Parses "14:35", "2:35 pm" and "3 days 04:00:00" into seconds."""

    @property
    def kinds(self) -> tuple[ColumnKind, ...]:
        return (ColumnKind.DURATIONS,)

    def parse_cell(self, cell: object) -> ParsedCell:
        if isinstance(cell, timedelta | np.timedelta64):
            return ParsedCell((cells.convert_to_number(cell),))
        if not (fields := DURATION.fullmatch(str(cell).strip())):
            return ParsedCell((), str(cell))
        parts = {
            name: float(fields[name] or 0) for name in ("days", "hours", "minutes", "seconds")
        }
        if fields["half"]:
            parts["hours"] = parts["hours"] % 12 + 12 * (fields["half"] in "pP")
        return ParsedCell((timedelta(**parts).total_seconds(),))


def infer_duration_parser(texts: Sequence[str]) -> DurationParser | None:
    """Return the parser if most of a column's distinct `texts` are times or durations."""
    match_count = sum(1 for text in texts if DURATION.fullmatch(text))
    return DurationParser() if 2 * match_count > len(texts) else None


def infer_date_parser(texts: Sequence[str]) -> DateParser | None:
    """Return the parser if most of a column's distinct `texts` are dates.

    Raises
    ------
    ValueError
        If there are many dates, and they do not show the order of their fields.
    """
    if all(map(ISO_DATE.fullmatch, texts)):
        parser = DateParser()
        dates = list(texts)
    else:
        dates = [text for text in texts if _is_date_like(text)]
        year_count = sum(1 for text in texts if BARE_YEAR.fullmatch(text))
        if len(dates) <= min(len(texts) / 2, len(texts) - len(dates) - year_count):
            return None
        matches = [fields for fields in map(YEAR_LAST.fullmatch, dates) if fields]
        try:
            parser = DateParser(day_first=_infer_day_first(matches))
        except ValueError:
            if len(texts) <= MAX_UNORDERED_LEVELS:
                return None
            raise
    timestamps = [timestamp for timestamp in map(parser.parse_text, dates) if timestamp]
    if 2 * len(timestamps) <= len(dates):
        return None
    zone_flags = set(map(cells.has_time_zone, timestamps))
    if len(zone_flags) > 1:
        raise ValueError(
            f"mixes {ColumnKind.DATES} and {ColumnKind.ZONED_DATES}. Convert it with "
            'pandas.to_datetime(column, format="mixed", utc=True).'
        )
    return DateParser(zone_flags.pop(), parser.day_first, _infer_first_year(timestamps))


def _is_date_like(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in DATE_PATTERNS)


def _is_ambiguous(fields: re.Match[str]) -> bool:
    first = int(fields["first"])
    second = int(fields["second"])
    return first != second and max(first, second) <= 12


def _infer_day_first(matches: list[re.Match[str]]) -> bool | None:
    """Return the order of day and month that the dates show, or None if none depends on it."""
    first_fields, second_fields, years = (
        {int(fields[name]) for fields in matches} for name in ("first", "second", "year")
    )
    is_day_first = max(first_fields, default=0) > 12
    is_month_first = max(second_fields, default=0) > 12
    # In 21/03/15, a first field with few values, all above 12, is more likely the year.
    may_be_year_first = (
        min(first_fields, default=0) > 12
        and max(years) <= 31
        and len(years) > len(first_fields)
    )
    if is_day_first != is_month_first and not may_be_year_first:
        return is_day_first
    ambiguous = matches if may_be_year_first else list(filter(_is_ambiguous, matches))
    if not ambiguous:
        return None
    raise ValueError(
        f"holds dates such as {ambiguous[0].string!r}, whose order of day, month and year is "
        "ambiguous. Convert it with an explicit format, such as "
        'pandas.to_datetime(column, format="%d/%m/%Y").'
    )


def _infer_first_year(timestamps: list[datetime]) -> int:
    """Return the start of the century that keeps the years together and the last after 1968.

    Birth years from "45" to "05" are then 1945 to 2005.
    """
    years = np.unique([timestamp.year % 100 for timestamp in timestamps])
    distances = np.diff(years, append=years[0] + 100)
    last_year = _FixedCentury(DEFAULT_FIRST_YEAR).convertyear(int(years[distances.argmax()]))
    return last_year + int(distances.max() + 1) // 2 - 100
