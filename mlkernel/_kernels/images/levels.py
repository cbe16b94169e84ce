"""Propagation of a batch of image pairs through one resolution level."""

from functools import partial

import numpy as np

from ..._backends.cpu.loops import write_cosines
from ..._backends.cpu.steps import apply_step
from ..._layers.primitives import NormCoefficients
from ..._layers.program import Operation, build_steps, traverse_program
from ..._utils.arrays import split_range
from ..._utils.threads import raise_if_cancelled
from . import loops
from .operations import ReductionOperation, SlidingWindowStep
from .plan import ResolutionLevel

BLOCK_ENTRIES = 250_000  # large enough to amortize a call, small enough for the CPU cache


class LevelRunner:
    """The steps of `level` in one precision, and index tables for pooling to `next_level`."""

    def __init__(
        self, level: ResolutionLevel, next_level: ResolutionLevel | None, ntk: bool, dtype: str
    ) -> None:
        self.level = level
        self.next_level = next_level
        self.ntk = ntk
        self.dtype = dtype
        self.steps = build_steps(level.program, np.dtype(dtype).type, ntk)
        self.repeat_count = 2 if len(level.offsets) > 1 else 1
        operations = [item for item in level.program if isinstance(item, Operation)]
        itemsize = np.dtype(dtype).itemsize
        bytes_per_operation = [
            operation._max_coefficient_count
            * (8 if operation._has_float64_coefficients else itemsize)
            for operation in operations
        ]
        self.bytes_per_image = self.repeat_count * level.n_positions * sum(bytes_per_operation)
        if next_level and isinstance(reduction := level.program[-1], ReductionOperation):
            self.reduction = reduction
            cell_indices = np.zeros(level.n_positions, np.int32)
            offset_rows = np.full(next_level.n_positions, -1, np.int32)
            cell_indices[reduction.cell_positions] = np.arange(next_level.n_positions)[:, None]
            offset_rows[next_level.offsets] = np.arange(len(next_level.offsets))
            self.pooling_tables = (
                reduction.cell_positions,
                np.tile(cell_indices, 2),
                np.tile(offset_rows, 2),
            )

    def repeat_coefficients(self, norm_coefficients: NormCoefficients) -> NormCoefficients:
        """Return the coefficients with each image stored twice, if any offset is nonzero."""
        if self.repeat_count == 1:
            return norm_coefficients
        return tuple(
            coefficient.reshape(-1, self.level.n_positions)
            .repeat(2, axis=0)
            .reshape(*coefficient.shape[:-1], -1)
            for coefficient in norm_coefficients
        )

    def propagate_state(
        self,
        state: np.ndarray | None,
        x: list[NormCoefficients],
        y: list[NormCoefficients],
        x_indices: np.ndarray,
        y_indices: np.ndarray,
    ) -> np.ndarray:
        """Return the input state of the next level, given the input `state` of this level.

        A state has shape (1 + ntk, n_pairs * n_offsets, n_positions); it is None for the first
        level. `x_indices` and `y_indices` index each pair's images in `x` and `y`.
        """
        n_positions = self.level.n_positions
        offsets = self.level.offsets
        next_level = self.next_level or self.level
        n_offsets = len(offsets)
        n_next_offsets = len(next_level.offsets)
        out = np.zeros((1 + self.ntk, len(x_indices) * n_next_offsets, next_level.n_positions))
        for rows in split_range(len(x_indices) * n_offsets, BLOCK_ENTRIES // n_positions):
            raise_if_cancelled()
            pair_indices, offset_indices = divmod(np.arange(rows.start, rows.stop), n_offsets)
            image_indices = np.column_stack([x_indices[pair_indices], y_indices[pair_indices]])
            starts = image_indices * (self.repeat_count * n_positions)
            starts[:, 1] += offsets[offset_indices]
            if state is None:
                block = np.empty((1 + self.ntk, len(pair_indices), n_positions), self.dtype)
                loops.write_pixel_distances(block[0], x[0][0], y[0][0], starts)
                if self.ntk:
                    write_cosines(*block)
            else:
                block = np.ascontiguousarray(state[:, rows])
            apply_block_step = partial(self._apply_step, x, y, starts)
            traverse_program(self.steps, block, apply_block_step, np.copy)
            if self.next_level is None:
                out[:, rows] = block
            else:
                row_locations = starts, offsets[offset_indices], pair_indices * n_next_offsets
                self._reduce_block(block, x[-1][0], y[-1][0], *row_locations, out)
        return out.astype(self.dtype, copy=False)

    def _apply_step(
        self,
        x: list[NormCoefficients],
        y: list[NormCoefficients],
        starts: np.ndarray,
        index: int,
        state: np.ndarray,
    ) -> np.ndarray:
        step = self.steps[index]
        if not isinstance(step, SlidingWindowStep):
            return apply_step(step, state, x[index], y[index], starts)  # type: ignore[arg-type]
        tangents = state[1] if self.ntk else None
        loops.apply_sliding_window(
            state[0], tangents, step.shifts, x[index][0], y[index][0], starts
        )
        return state

    def _reduce_block(
        self,
        block: np.ndarray,
        x: np.ndarray,
        y: np.ndarray,
        starts: np.ndarray,
        offsets: np.ndarray,
        target_rows: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """Add the weighted entries of `block` to the entries of `out` for their cell pairs."""
        for component, (tile, sums) in enumerate(zip(block, out, strict=True)):
            if out.shape[-1] == 1:
                include_chords = component == 0 and not self.reduction.is_average
                loops.add_row_sums(tile, x, y, starts, include_chords, target_rows, sums)
            else:
                loops.add_pooled_entries(
                    tile, x, y, starts, offsets, *self.pooling_tables, target_rows, sums
                )
