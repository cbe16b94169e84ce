"""The column types and formats that `fit` inferred, which are used to read later frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .._utils.arrays import Index
from .levels import LevelIndex
from .table import Column, ColumnKind
from .text import ColumnParser

SECONDS_PER_DAY = 86_400.0
SECONDS_PER_HOUR = 3600.0


@dataclass(frozen=True)
class DailyGrid:
    """The day boundary and the common time of day of a date column, in seconds."""

    day_start: float
    time_of_day: float


@dataclass(frozen=True, eq=False)
class Schema:
    """The kinds, levels and formats of the columns of the training `Table`.

    Attributes
    ----------
    kinds : list of ColumnKind
        One for each column. Empty if X was an array or a frame of one numeric dtype.
    levels : list of list of str
        For each column, the sorted categories that occurred more than once. A category that
        occurred once is as uninformative as an unseen one.
    parsers : dict of int to ColumnParser
        For the frame's text columns that are parsed into values, by column index.
    extra_sources : list of int
        As in `Table`. A column's additional values precede its labels.
    daily_grids : dict of int to DailyGrid
        For the columns of dates without a varying time of day.
    unseen_fractions : dict of int to float
        For the columns of categories, the fraction of the rows whose value is not a level.
    matches_variants : bool
        Whether "north " matches the level "North". Files of format version 2 have False.
    """

    kinds: Sequence[ColumnKind] = ()
    levels: Sequence[list[str]] = ()
    parsers: Mapping[int, ColumnParser] = field(default_factory=dict)
    extra_sources: Sequence[int] = ()
    daily_grids: Mapping[int, DailyGrid] = field(default_factory=dict)
    unseen_fractions: Mapping[int, float] = field(default_factory=dict)
    matches_variants: bool = True

    @cached_property
    def is_numeric(self) -> bool:
        """Whether all columns were numeric, so that an array can replace the frame."""
        return set(self.kinds) <= {ColumnKind.NUMBERS, ColumnKind.EMPTY} and not self.parsers

    @cached_property
    def level_indexes(self) -> list[LevelIndex]:
        """For each column, the lookup from a cell to the code of its level."""
        return [LevelIndex(levels, self.matches_variants) for levels in self.levels]


def find_daily_grid(seconds: np.ndarray, kind: ColumnKind) -> DailyGrid | None:
    """Return the grid of dates whose times of day differ by at most daylight saving's hour."""
    seconds = seconds[~np.isnan(seconds)]
    half_day = SECONDS_PER_DAY / 2
    offsets = (seconds - seconds[0] + half_day) % SECONDS_PER_DAY - half_day
    allowed_ranges = (0, SECONDS_PER_HOUR) if kind == ColumnKind.ZONED_DATES else (0,)
    if np.ptp(offsets) not in allowed_ranges:
        return None
    time_of_day = float((seconds[0] + offsets.min()) % SECONDS_PER_DAY)
    # Zoned dates are stored in UTC, where their local midnight is at that time of day.
    return DailyGrid(time_of_day if kind == ColumnKind.ZONED_DATES else 0.0, time_of_day)


@dataclass(frozen=True)
class SnappedDates:
    """A column of dates, each moved to the grid's time on its own day.

    Otherwise Friday evening would be nearer to the model's Saturdays than to its Fridays.
    """

    seconds: Column
    grid: DailyGrid

    def __getitem__(self, rows: Index) -> np.ndarray:
        days = (self.seconds[rows] - self.grid.day_start) // SECONDS_PER_DAY
        return days * SECONDS_PER_DAY + self.grid.time_of_day
