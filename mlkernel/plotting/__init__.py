"""Plots of depths, angles and importances. They require matplotlib, the `plot` extra."""

from ._angles import AngleDisplay
from ._depths import DepthDisplay
from ._importances import ImportanceDisplay

__all__ = ["AngleDisplay", "DepthDisplay", "ImportanceDisplay"]
