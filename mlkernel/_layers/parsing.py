"""Parsing of the `layers` and `depth` parameters."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np

from .arccosine import ArcCosine
from .base import Layer

LayersLike: TypeAlias = "Sequence[Layer | float | LayersLike]"
MAX_DEPTH = 100_000


def is_sequence(value: object) -> bool:
    """Return True for a sequence other than str or bytes, or an array with `ndim` > 0."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def parse_layers(layers: object, depth: int | None = None) -> tuple[Layer, ...]:
    """Return `layers` as a flat tuple of layer objects; a number means `ArcCosine`.

    `depth` first truncates the list, or repeats its last entry, which may itself be a list.
    """
    if not is_sequence(layers):
        raise TypeError(
            "layers must be a list of degrees or Layer objects, such as [1, 2, 1], "
            f"got {layers!r}."
        )
    entries = [_parse_entry(entry) for entry in layers]  # type: ignore[attr-defined]
    if depth is not None:
        depth = check_depth(depth)
        if depth and not entries:
            raise ValueError(f"depth={depth} needs a layer to repeat, but layers is empty.")
        entries = entries[:depth] + entries[-1:] * (depth - len(entries))
    return tuple(layer for block in entries for layer in block)


def check_depth(depth: object) -> int:
    """Validate that `depth` is an integer from 0 to `MAX_DEPTH`, and return it as an int."""
    if (
        isinstance(depth, bool)
        or not isinstance(depth, Integral)
        or not 0 <= int(depth) <= MAX_DEPTH
    ):
        raise ValueError(
            f"depth must be None or an integer from 0 to {MAX_DEPTH:,}, got {depth!r}."
        )
    return int(depth)


def _parse_entry(entry: object) -> tuple[Layer, ...]:
    if isinstance(entry, Layer):
        return (entry,)
    if isinstance(entry, Real) and not isinstance(entry, bool):
        return (ArcCosine(entry),)  # type: ignore[arg-type]
    if is_sequence(entry):
        return parse_layers(entry)
    raise TypeError(
        f"Each entry of layers must be a degree, a Layer object or a list of them, "
        f"got {entry!r}."
    )
