"""Reproduction of the published experiments: the implementation of `mlkernel reproduce`."""

from ._result import Result
from ._run import TABLES, reproduce

__all__ = ["TABLES", "Result", "reproduce"]
