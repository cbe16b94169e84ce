"""Partitioning of a convolutional network into levels, each at one resolution."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..._layers import Activation, Layer
from ..._layers.builtin import build_program
from ..._layers.images import (
    AveragePool,
    Convolution,
    Flatten,
    GlobalAveragePool,
    Image,
    ImageLayer,
)
from ..._layers.program import BranchInstruction, Operation
from .operations import (
    IntPair,
    PixelOperation,
    ReductionOperation,
    RescaleOperation,
    WindowOperation,
)


class CellLayout(NamedTuple):
    """The layout of the cells: the windows that become the positions of the next level."""

    grid_shape: IntPair
    window_shape: IntPair
    stride: IntPair


@dataclass(eq=False)
class ResolutionLevel:
    """Operations on one grid of positions. All levels but the last end in a reduction.

    Attributes
    ----------
    grid_shape : pair of int
        The height and the width.
    program : list
        The operations.
    layer_indices : list of int
        For each operation, the index of its layer in the stack.
    cells : CellLayout or None
        The cells of the final `ReductionOperation`.
    offsets : ndarray of shape (n_offsets,)
        The offsets between two positions that the kernel depends on; the first is zero.
    """

    grid_shape: IntPair
    program: list[Operation | BranchInstruction]
    layer_indices: list[int]
    cells: CellLayout | None = None
    offsets: np.ndarray = field(default_factory=lambda: np.zeros(1, np.intp))

    @property
    def n_positions(self) -> int:
        """The number of positions."""
        return self.grid_shape[0] * self.grid_shape[1]


def plan_levels(image: Image, layers: Sequence[Layer]) -> list[ResolutionLevel]:
    """Return the levels of `image` and `layers`, up to `Flatten` or `GlobalAveragePool`."""
    levels = [ResolutionLevel(image._grid_shape, [PixelOperation(image._n_channels)], [0])]
    for layer_index, layer in enumerate(layers, start=1):
        for item in build_program([layer]):
            level = levels[-1]
            operations, cells = _plan_operation(item, level.grid_shape, image)
            if cells:
                if item is not layer:
                    raise ValueError(
                        f"{item!r} changes the size of the image, which it cannot do inside "
                        f"{type(layer).__name__}. Move it before or after that layer."
                    )
                level.cells = cells
                is_average = not isinstance(item, Flatten)
                positions = _list_cell_positions(cells, level.grid_shape)
                operations.append(ReductionOperation(positions, level.n_positions, is_average))
                rescale = RescaleOperation()
                levels.append(ResolutionLevel(cells.grid_shape, [rescale], [layer_index]))
            level.program += operations
            level.layer_indices += [layer_index] * len(operations)
        if isinstance(layer, Flatten | GlobalAveragePool):
            _set_required_offsets(levels)
            return levels
    raise ValueError(
        f"The layers after {image!r} must include Flatten() or GlobalAveragePool(), to give "
        "one value for a pair of images."
    )


def _plan_operation(
    item: Operation | BranchInstruction, grid_shape: IntPair, image: Image
) -> tuple[list[Operation | BranchInstruction], CellLayout | None]:
    """Return the operations of `item`, and its cell layout if it reduces the grid."""
    if isinstance(item, Flatten | GlobalAveragePool):
        return [], CellLayout((1, 1), grid_shape, (1, 1))
    if isinstance(item, AveragePool):
        window_shape = _expand_to_pair(item.size, image)
        new_grid_shape = _count_windows(item, grid_shape, window_shape, window_shape)
        return [], CellLayout(new_grid_shape, window_shape, window_shape)
    if isinstance(item, Convolution):
        window_shape = _expand_to_pair(item.size, image)
        stride = _expand_to_pair(item.stride, image)
        if item.padding == "valid":
            new_grid_shape = _count_windows(item, grid_shape, window_shape, stride)
            leading_padding = (0, 0)
        else:
            new_grid_shape = _count_windows(item, grid_shape, (1, 1), stride)
            axes = zip(new_grid_shape, stride, window_shape, grid_shape, strict=True)
            vertical, horizontal = (
                max(0, (window_count - 1) * step + window_length - axis_length) // 2
                for window_count, step, window_length, axis_length in axes
            )
            leading_padding = vertical, horizontal
        is_same_grid = new_grid_shape == grid_shape
        cells = None if is_same_grid else CellLayout(new_grid_shape, (1, 1), stride)
        if window_shape == (1, 1):
            return [], cells
        return [WindowOperation(grid_shape, window_shape, leading_padding)], cells
    if isinstance(item, ImageLayer):
        item._propagate_norms(np.zeros(0))  # raises ValueError: `item` is a second `Image`
    if isinstance(item, Activation):
        raise ValueError(
            f"{item!r} cannot act on images. Use a closed form, such as Erf(), or move it "
            "after Flatten() or GlobalAveragePool()."
        )
    return [item], None


def _expand_to_pair(size: int | IntPair, image: Image) -> IntPair:
    """Return `size` as a pair. An int applies only to the image axes longer than 1."""
    if isinstance(size, tuple):
        return size
    return (size if image._grid_shape[0] > 1 else 1, size if image._grid_shape[1] > 1 else 1)


def _count_windows(
    layer: Layer, grid_shape: IntPair, window_shape: IntPair, stride: IntPair
) -> IntPair:
    vertical, horizontal = (
        (grid_shape[axis] - window_shape[axis]) // stride[axis] + 1 for axis in range(2)
    )
    if min(vertical, horizontal) < 1:
        raise ValueError(
            f"The window of {layer!r} does not fit in its input of {grid_shape[0]} x "
            f"{grid_shape[1]} positions. Use a smaller window, or less pooling before it."
        )
    return vertical, horizontal


def _list_cell_positions(cells: CellLayout, grid_shape: IntPair) -> np.ndarray:
    """Return the positions in each cell, unsigned so that indexing needs no sign test."""
    vertical, horizontal = (
        np.arange(cell_count)[:, None] * stride + np.arange(window_length)
        for cell_count, window_length, stride in zip(*cells, strict=True)
    )
    positions = vertical[:, None, :, None] * grid_shape[1] + horizontal[None, :, None, :]
    return positions.reshape(len(vertical) * len(horizontal), -1).astype(np.uint32)


def _set_required_offsets(levels: list[ResolutionLevel]) -> None:
    """Set each level's `offsets`, last level first. `Flatten` needs only an offset of zero."""
    axis_offsets = [np.zeros(1, np.intp)] * 2  # along each axis
    for level in levels[-2::-1]:
        reduction = level.program[-1]
        assert level.cells is not None
        assert isinstance(reduction, ReductionOperation)
        for axis, axis_length in enumerate(level.grid_shape):
            window_length = level.cells.window_shape[axis] if reduction.is_average else 1
            cell_offsets = axis_offsets[axis] * level.cells.stride[axis]
            candidates = np.add.outer(cell_offsets, range(1 - window_length, window_length))
            axis_offsets[axis] = np.unique(candidates[abs(candidates) < axis_length])
        flat_offsets = np.add.outer(axis_offsets[0] * level.grid_shape[1], axis_offsets[1])
        level.offsets = np.unique(flat_offsets % level.n_positions)
