"""The settings of a stage, and the shapes that they produce for an input shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._layers import ArcCosine
from ..._utils.parameters import check_count

Pair = tuple[int, int]
Shape = tuple[int, int, int]  # height, width, channels

# Fitting eigendecomposes two matrices, of order n_landmarks and of the values per patch.
MAX_MATRIX_ORDER = 8192
MAX_DEFAULT_CELL_COUNT = 36  # output cells per image after the default stages
SHORT_SIDE_THRESHOLD = 16  # a shorter side has too few pixels for wide patches and two poolings


@dataclass(frozen=True)
class Stage:
    """One stage of `ConvolutionalArcCosine`: compare patches with landmarks, then pool.

    A `patch_size` or `pooling` larger than the stage's input is clipped to it, so the
    same stage applies to images and signals.

    Parameters
    ----------
    patch_size : int or (int, int), default=3
        The height and width of a patch. One is extracted at every position where it fits.
    degree : float, default=2
        The degree of the arc-cosine kernel between patches; zero or more. A higher degree
        is more selective.
    n_landmarks : int, default=128
        The number of output channels, up to 8,192. There are fewer if the training
        images have fewer distinct patches.
    pooling : int or (int, int), default=2
        The factor by which Gaussian pooling downsamples the height and width; 1 disables it.

    Examples
    --------
    >>> from mlkernel import Stage
    >>> Stage(5, n_landmarks=32)
    Stage(patch_size=5, degree=2, n_landmarks=32, pooling=2)
    """

    patch_size: int | Pair = 3
    degree: float = 2
    n_landmarks: int = 128
    pooling: int | Pair = 2

    def __post_init__(self) -> None:
        validated_fields = {
            "patch_size": _check_size(self.patch_size, "patch_size"),
            "degree": ArcCosine(self.degree).degree,
            "n_landmarks": check_count(self.n_landmarks, "n_landmarks"),
            "pooling": _check_size(self.pooling, "pooling"),
        }
        for name, value in validated_fields.items():
            object.__setattr__(self, name, value)
        # With degree < 0, the kernel is so steep at equal patches that rounding dominates.
        if self.degree < 0:
            raise ValueError(f"A Stage's degree must be zero or more, got {self.degree}.")
        if self.n_landmarks > MAX_MATRIX_ORDER:
            raise ValueError(
                f"n_landmarks must be at most {MAX_MATRIX_ORDER}, got {self.n_landmarks}."
            )


class StageGeometry(NamedTuple):
    """The shapes within a stage, for one input shape."""

    patch_shape: Shape
    position_shape: Pair  # the number of patch positions along the height and the width
    pooling: Pair
    output_shape: Shape


def compute_stage_geometry(stage: Stage, shape: Shape) -> StageGeometry:
    """Return the geometry of `stage` for an input of this `shape`."""
    height, width, channels = shape
    patch_size = _clip_size(stage.patch_size, (height, width))
    position_shape = height - patch_size[0] + 1, width - patch_size[1] + 1
    pooling = _clip_size(stage.pooling, position_shape)
    pooled_shape = (
        math.ceil(position_shape[0] / pooling[0]),
        math.ceil(position_shape[1] / pooling[1]),
    )
    output_shape = (*pooled_shape, stage.n_landmarks)
    return StageGeometry((*patch_size, channels), position_shape, pooling, output_shape)


def check_stages(stages: object, shape: Shape) -> tuple[Stage, ...]:
    """Validate `stages` for images of this `shape`; None selects the default stages."""
    if stages is None:
        stages = _make_default_stages(shape)
    if not (isinstance(stages, Sequence) and all(isinstance(s, Stage) for s in stages)):
        raise TypeError(
            "stages must be a list of Stage objects, such as [Stage(5), Stage(3)], "
            f"got {stages!r}."
        )
    if not stages:
        raise ValueError("stages is empty: pass at least one Stage, such as [Stage(5)].")
    for stage in stages:
        geometry = compute_stage_geometry(stage, shape)
        if math.prod(geometry.patch_shape) > MAX_MATRIX_ORDER:
            raise ValueError(
                f"{stage!r} has patches of shape {geometry.patch_shape}, which is more than "
                f"{MAX_MATRIX_ORDER} values. Decrease its patch_size or the previous stage's "
                "n_landmarks."
            )
        shape = geometry.output_shape
    return tuple(stages)


def _make_default_stages(shape: Shape) -> tuple[Stage, Stage]:
    """Return two stages that pool any image to at most MAX_DEFAULT_CELL_COUNT cells."""
    sides = shape[:2]
    max_cells_per_side = (
        MAX_DEFAULT_CELL_COUNT if 1 in sides else math.isqrt(MAX_DEFAULT_CELL_COUNT)
    )
    patch_size = [3 if side < SHORT_SIDE_THRESHOLD else 5 for side in sides]
    # Both stages downsample, so that the second one's patches cover more than local texture.
    pooling = [
        1 if side < SHORT_SIDE_THRESHOLD else max(2, math.isqrt(side // max_cells_per_side))
        for side in sides
    ]
    first_stage = Stage(
        _collapse_pair(patch_size), n_landmarks=32, pooling=_collapse_pair(pooling)
    )
    second_stage = Stage(3, n_landmarks=128)
    first_output_shape = compute_stage_geometry(first_stage, shape).output_shape
    position_shape = compute_stage_geometry(second_stage, first_output_shape).position_shape
    second_pooling = [math.ceil(n / max_cells_per_side) for n in position_shape]
    return first_stage, replace(second_stage, pooling=_collapse_pair(second_pooling))


def _collapse_pair(pair: list[int]) -> int | Pair:
    return pair[0] if pair[0] == pair[1] else (pair[0], pair[1])


def _clip_size(size: int | Pair, limit: Pair) -> Pair:
    height, width = size if isinstance(size, tuple) else (size, size)
    return min(height, limit[0]), min(width, limit[1])


def _check_size(size: object, name: str) -> int | Pair:
    if not isinstance(size, tuple | list):
        return check_count(size, name)
    if len(size) != 2:
        raise ValueError(f"{name} must be a number or (height, width), got {size!r}.")
    return check_count(size[0], name), check_count(size[1], name)
