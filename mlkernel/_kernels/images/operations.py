"""The operations of the image layers: their norms and norm coefficients at each position."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._layers.base import FloatType
from ..._layers.primitives import NormCoefficients, Operand, Step, cast_like, where
from ..._layers.program import Operation
from ..._utils.arrays import compute_safe_reciprocal
from ..._utils.vectors import Vectors, build_vectors
from .loops import SHIFTS_PER_PASS

IntPair = tuple[int, int]  # vertical, horizontal
ROUNDING_ERROR_FACTOR = 4  # a difference of sums below this many epsilons is set to zero


class SlidingWindowStep(NamedTuple):
    """A step that combines each position with those `shifts` away, in one pass per axis.

    Its one norm coefficient is, per pass and shift, the shifted norm divided by the new norm.
    """

    shifts: np.ndarray


def _compute_relative_norms(log_norm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row of norms divided by its maximum, to avoid overflow, and log(maximum)."""
    max_log_norm = log_norm.max(axis=-1, keepdims=True)
    max_log_norm[max_log_norm == -np.inf] = 0
    return np.exp(log_norm - max_log_norm), max_log_norm


@dataclass(frozen=True)
class PixelOperation(Operation):
    """The first operation. Its coefficient is each channel divided by the pixel's norm."""

    n_channels: int

    @property
    def _max_coefficient_count(self) -> int:  # type: ignore[override]
        return self.n_channels

    def _propagate_norms(self, rows: Vectors) -> tuple[np.ndarray, NormCoefficients]:
        pixels = build_vectors(rows.values.astype(np.float64).reshape(-1, self.n_channels))
        norm_fractions = pixels.values.T * pixels.inverse_norm
        # `build_vectors` may have multiplied a row by a power of two.
        log_scale = np.nan_to_num(rows.log_norm + np.log(rows.inverse_norm), neginf=0)
        log_norms = pixels.log_norm.reshape(len(rows), -1) + log_scale[:, None]
        return log_norms.ravel() - np.log(self.n_channels) / 2, (norm_fractions,)

    def _build_step(self, float_type: FloatType, ntk: bool) -> None:
        return None


@dataclass(frozen=True)
class WindowOperation(Operation):
    """The mean over a sliding window that starts `leading_padding` before each position."""

    grid_shape: IntPair
    window_shape: IntPair
    leading_padding: IntPair

    @cached_property
    def _shifts(self) -> dict[int, range]:
        """For each axis on which the window exceeds 1, the shifts that overlap the image."""
        axes = zip(self.grid_shape, self.window_shape, self.leading_padding, strict=True)
        return {
            axis: range(max(-padding, 1 - length), min(window_length - padding, length))
            for axis, (length, window_length, padding) in enumerate(axes)
            if window_length > 1
        }

    @property
    def _table_shape(self) -> IntPair:
        max_shift_count = max(map(len, self._shifts.values()))
        return len(self._shifts), max_shift_count + -max_shift_count % SHIFTS_PER_PASS

    @property
    def _max_coefficient_count(self) -> int:  # type: ignore[override]
        return self._table_shape[0] * self._table_shape[1]

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        n_positions = self.grid_shape[0] * self.grid_shape[1]
        norms, max_log_norm = _compute_relative_norms(log_norm.reshape(-1, n_positions))
        norms = norms.reshape(-1, *self.grid_shape)
        norm_fractions = np.zeros((*self._table_shape, *norms.shape))
        for fractions, (axis, shifts) in zip(norm_fractions, self._shifts.items(), strict=True):
            axis_length = self.grid_shape[axis]
            source = norms.swapaxes(0, axis + 1)
            for target, shift in zip(fractions.swapaxes(1, axis + 2), shifts, strict=False):
                start = max(0, -shift)
                stop = min(axis_length, axis_length - shift)
                target[start:stop] = source[start + shift : stop + shift]
            norms = np.sqrt(np.einsum("k...,k...->...", fractions, fractions))
            fractions *= compute_safe_reciprocal(norms)
        log_scale = max_log_norm - np.log(np.prod(self.window_shape)) / 2
        log_norms = np.log(norms.reshape(len(max_log_norm), -1)) + log_scale
        return log_norms.ravel(), (norm_fractions.reshape(*self._table_shape, -1),)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        table = np.zeros(self._table_shape, np.intp)
        for row, (axis, shifts) in zip(table, self._shifts.items(), strict=True):
            row[: len(shifts)] = np.array(shifts) * (1 if axis else self.grid_shape[1])
        return SlidingWindowStep(table)  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class ReductionOperation(Operation):
    """Group positions into cells. The coefficient is each position's weight; there is no step.

    Attributes
    ----------
    cell_positions : ndarray of shape (n_cells, n_positions_per_cell)
        The positions in each cell.
    n_positions : int
        The number of input positions, some of which may be in no cell.
    is_average : bool
        True if a cell is the mean of the units at its positions, False if their concatenation.
    """

    cell_positions: np.ndarray
    n_positions: int
    is_average: bool
    _max_coefficient_count = 1

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        log_norm = log_norm.reshape(-1, self.n_positions)
        norms, max_log_norm = _compute_relative_norms(log_norm[:, self.cell_positions])
        power = 1 if self.is_average else 2
        cell_norms = (norms**power).sum(axis=-1, keepdims=True) ** (1 / power)
        weights = np.zeros_like(log_norm)
        weights[:, self.cell_positions] = norms * compute_safe_reciprocal(cell_norms)
        cell_size = self.cell_positions.shape[1]
        log_norms = np.log(cell_norms) + max_log_norm - np.log(cell_size) / power
        return log_norms.ravel(), (weights.ravel(),)

    def _build_step(self, float_type: FloatType, ntk: bool) -> None:
        return None


@dataclass(frozen=True)
class RescaleOperation(Operation):
    """Convert the mean cosine distance of two cells' positions to that of the cells' means.

    The norm of a mean is the mean norm times sqrt(1 - the mean distance within the cell).
    """

    _max_coefficient_count = 2

    def _propagate_norms(
        self, cells: tuple[np.ndarray, np.ndarray]
    ) -> tuple[np.ndarray, NormCoefficients]:
        log_norm, self_distance = cells
        squared_ratio = 1 - self_distance.astype(np.float64)
        tolerance = ROUNDING_ERROR_FACTOR * np.finfo(self_distance.dtype).eps
        squared_ratio[squared_ratio < tolerance] = 0
        squared_scale = compute_safe_reciprocal(squared_ratio)
        new_log_norm = log_norm + np.log(squared_ratio) / 2
        return new_log_norm, (np.sqrt(squared_scale), squared_scale * self_distance)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        epsilon = np.finfo(float_type).eps  # type: ignore[call-overload]
        return RescaleStep(float_type(2 * ROUNDING_ERROR_FACTOR * epsilon))


class RescaleStep(NamedTuple):
    """The step of `RescaleOperation`.

    Norm coefficients: the cell's mean norm divided by the norm of its mean, and the square of
    that ratio times the mean cosine distance within the cell.
    """

    relative_tolerance: float

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        """Return 1 - x[0] y[0] (1 - cosine_distance), which is exactly 0 for equal cells."""
        half = cast_like(cosine_distance, 0.5)
        two = cast_like(cosine_distance, 2)
        difference = x[0] - y[0]
        self_distance = half * (x[1] + y[1])
        chord = half * difference * difference
        cosine_distance = chord + (x[0] * y[0] * cosine_distance - self_distance)
        return where(
            cosine_distance > self.relative_tolerance * self_distance,
            where(cosine_distance < two, cosine_distance, two),
            cast_like(cosine_distance, 0),
        )

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        """Return the tangent kernel divided by the new norms."""
        return x[0] * y[0] * tangent
