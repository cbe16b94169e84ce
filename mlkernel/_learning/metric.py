"""The learned first layer: a distance that weights, warps and projects the columns.

With u a numeric column after its monotone warp, and z the standardized columns, it is

    D = sum a |u - u'| + sum b (u - u')^2 + sum c [the categories differ] + |(z - z') U|^2.

The first sum is an infinite layer of single-column threshold units, whose thresholds have the
warp's slope as their density. The next layer receives the cosine 1 / (1 + D).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._inputs.input_maps import InputMap
from .._inputs.table import Features
from .._kernels.stack import Stack
from .._kernels.tiles import finish_tile
from .._layers import Layer
from .._machine.tuning import should_use_float64
from .._utils.arrays import Index, Matrix, check_sizes, get_row_width, split_rows
from .._utils.compile import compile_loop
from .._utils.vectors import Vectors
from .columns import ColumnEncoder, EncodedRows

NO_CAP = 1e18
KERNEL_CONSTANT = 1.0  # added to the kernel, so that each local model fits an intercept


@dataclass(frozen=True, eq=False)
class Metric(InputMap):
    """Embeds a row as its warped numeric columns, category codes and projection, in order.

    Attributes
    ----------
    encoder : ColumnEncoder
        Encodes the input rows.
    warp_increments : ndarray of shape (n_numeric, n_segments)
        The increase of each warp between consecutive knots.
    absolute_weights, squared_weights : ndarray of shape (n_numeric,)
        The weights a and b.
    category_weights : ndarray of shape (n_categorical,)
        The weights c.
    projection : ndarray of shape (n_numeric, rank)
        The matrix U.
    """

    encoder: ColumnEncoder
    warp_increments: np.ndarray
    absolute_weights: np.ndarray
    squared_weights: np.ndarray
    category_weights: np.ndarray
    projection: np.ndarray
    is_sparse = False

    def __post_init__(self) -> None:
        n_numeric, n_knots = self.encoder.knots.shape
        sizes = {
            len(self.absolute_weights),
            len(self.squared_weights),
            len(self.projection),
            n_numeric,
        }
        check_sizes(len(sizes) == 1 and self.warp_increments.shape == (n_numeric, n_knots - 1))

    @cached_property
    def distance_coefficients(self) -> np.ndarray:
        """The linear weight, squared weight and cap of each embedded column; shape (3, n)."""
        n_numeric, rank = self.projection.shape
        projection_start = n_numeric + len(self.category_weights)
        coefficients = np.zeros((3, max(1, projection_start + rank)), np.float32)
        coefficients[0, :n_numeric] = self.absolute_weights
        coefficients[0, n_numeric:projection_start] = self.category_weights
        coefficients[1, :n_numeric] = self.squared_weights
        coefficients[1, projection_start:] = 1
        coefficients[2] = NO_CAP
        coefficients[2, n_numeric:projection_start] = 1
        return coefficients

    def embed_rows(self, encoded_rows: EncodedRows) -> np.ndarray:
        """Return the embedded rows, in float32."""
        knot_values = np.column_stack(
            [np.zeros(len(self.warp_increments)), self.warp_increments.cumsum(axis=1)]
        )
        knot_values -= knot_values[:, knot_values.shape[1] // 2, None]
        column_groups = (
            _apply_warp(encoded_rows.knot_positions, knot_values),
            encoded_rows.codes,
            encoded_rows.values @ self.projection,
        )
        rows = np.hstack(column_groups, dtype=np.float32)
        return rows if rows.shape[1] else np.zeros((len(rows), 1), np.float32)

    def transform(self, X: Features, index: Index, dtype: str) -> Matrix:
        rows = np.arange(*index.indices(X.shape[0])) if isinstance(index, slice) else index
        out = np.empty((len(rows), self.distance_coefficients.shape[1]), dtype)
        for block in split_rows(len(rows), 4 * max(out.shape[1], get_row_width(X))):
            out[block] = self.embed_rows(self.encoder.encode_rows(X, rows[block]))
        return out

    def attach_norms(self, values: Matrix) -> Vectors:
        return Vectors(
            values,
            np.ones(len(values)),
            np.zeros(len(values)),
            distance_coefficients=self.distance_coefficients,
        )

    def get_output_width(self, X: Features) -> int:
        return self.distance_coefficients.shape[1]

    def can_output_columns(self, n_columns: int) -> bool:
        return n_columns == self.distance_coefficients.shape[1]


def build_metric_stack(layers: tuple[Layer, ...], dtype: str) -> Stack:
    """Return the stack of `layers`, scaled to decrease by 1 from distance 0 to infinity."""
    value_at_infinity = float(
        evaluate_at_cosine_distances(
            Stack(layers, False, "float64", is_normalized=True), np.ones(1)
        )[0]
    )
    gain = 1 / max(1 - value_at_infinity, 1e-12)
    stack = Stack(
        layers,
        False,
        dtype,
        is_normalized=True,
        gain=gain,
        offset=gain * value_at_infinity - KERNEL_CONSTANT,
    )
    return replace(stack, dtype="float64") if should_use_float64(stack) else stack


def evaluate_at_cosine_distances(stack: Stack, cosine_distances: np.ndarray) -> np.ndarray:
    """Return the kernel between unit vectors at `cosine_distances`, in float64."""
    count = len(cosine_distances)
    unit_vectors = Vectors(np.zeros((count, 0)), np.ones(count), np.zeros(count))
    inputs = replace(stack, dtype="float64").prepare_inputs(unit_vectors)
    return finish_tile(cosine_distances.reshape(1, 1, count).copy(), inputs[:1], inputs)[0]


@compile_loop
def _apply_warp(knot_positions: np.ndarray, knot_values: np.ndarray) -> np.ndarray:
    out = np.empty(knot_positions.shape, np.float32)
    last_segment = knot_values.shape[1] - 2
    for i in range(knot_positions.shape[0]):
        for j in range(knot_positions.shape[1]):
            segment = min(int(knot_positions[i, j]), last_segment)
            left = knot_values[j, segment]
            right = knot_values[j, segment + 1]
            out[i, j] = left + (knot_positions[i, j] - segment) * (right - left)
    return out
