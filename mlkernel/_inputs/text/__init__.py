"""Parsers for text columns whose cells represent dates, durations, numbers or ranks."""

from .base import ColumnParser
from .inference import get_default_parser, infer_parser
from .numbers import NumberParser

__all__ = ["ColumnParser", "NumberParser", "get_default_parser", "infer_parser"]
