"""Validation of scalar parameters. `name` is the parameter's name in error messages."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np


def check_flag(value: object, name: str) -> bool:
    """Return `value` as a bool. It must be True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_choice(value: object, name: str, choices: Collection[str | None]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")


def check_positive(value: object, name: str, allow_zero: bool = False) -> float:
    """Return `value` as a float. It must be finite and positive, or zero if `allow_zero`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not (math.isfinite(value) and (float(value) > 0 or (allow_zero and value == 0))):
        rule = "zero or more" if allow_zero else "positive"
        raise ValueError(f"{name} must be finite and {rule}, got {value!r}.")
    return float(value)


def check_count(value: object, name: str) -> int:
    """Return `value` as an int. It must be a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return int(value)
