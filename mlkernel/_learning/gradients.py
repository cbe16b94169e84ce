"""The leave-one-out loss of a batch, and its gradient with respect to a metric's parameters.

With G the inverse of the kernel matrix plus its ridge, the leave-one-out errors are
``e = G y / diag(G)``; for groups, G's diagonal blocks replace its diagonal. The gradient with
respect to the matrix takes one more matrix product, and each column's then takes one pass.
"""

from typing import NamedTuple

import numpy as np

from .._backends.cpu.column_distances import compute_column_distances
from .._kernels.stack import Stack
from .._utils import lapack
from .._utils.arrays import split_range
from .._utils.compile import compile_loop, compile_reduction
from .columns import EncodedRows
from .metric import Metric, evaluate_at_cosine_distances

MIN_RIDGE = 3e-4  # keeps a float32 matrix positive definite
HUBER_THRESHOLD = 2.5  # in root mean square errors; the loss is linear beyond it
MIN_LOSS_PER_ROW = 1e-3  # bounds the gradient of the log of the loss when a batch has no errors

# The kernel table is indexed by the leading bits of a float32 distance: 256 entries per octave.
DROPPED_BIT_COUNT = 15
MIN_TABLE_KEY = int(np.float32(2.0**-24).view(np.int32)) >> DROPPED_BIT_COUNT
MAX_TABLE_KEY = int(np.float32(2.0**16).view(np.int32)) >> DROPPED_BIT_COUNT


class TrainingBatch(NamedTuple):
    """Encoded rows with their centered targets and their weights.

    For classification, `signs` is 1 for a row's class and otherwise -1; an output beyond its
    target in that direction has no loss. Rows with equal `groups` are held out together.
    """

    encoded_rows: EncodedRows
    targets: np.ndarray
    weights: np.ndarray
    signs: np.ndarray | None
    groups: np.ndarray | None = None

    def select_rows(self, rows: np.ndarray) -> "TrainingBatch":
        """Return the rows with the indices `rows`."""
        signs = None if self.signs is None else self.signs[rows]
        groups = None if self.groups is None else self.groups[rows]
        encoded_rows = self.encoded_rows.select_rows(rows)
        return TrainingBatch(
            encoded_rows, self.targets[rows], self.weights[rows], signs, groups
        )


class MetricGradient(NamedTuple):
    """The gradient of ``log(loss) / 2`` in `projection` and the logs of the other parameters.

    The arrays match those of `Metric`. `dispersion` is the variance of the per-row losses,
    relative to the variance that normal errors would give.
    """

    warp_increments: np.ndarray
    absolute_weights: np.ndarray
    squared_weights: np.ndarray
    category_weights: np.ndarray
    projection: np.ndarray
    ridge: float
    dispersion: float


def compute_row_ridges(ridge: float, weights: np.ndarray) -> np.ndarray:
    """Return ``ridge / weights`` for weights of mean 1, finite even for a weight near zero."""
    return ridge / np.maximum(weights, 1e-6)


def build_kernel_table(stack: Stack) -> np.ndarray:
    """Return a float32 interpolation table with the columns kernel value, slope, distance."""
    keys = np.arange(MIN_TABLE_KEY, MAX_TABLE_KEY + 2, dtype=np.int32)
    distances = (keys << DROPPED_BIT_COUNT).view(np.float32).astype(np.float64)
    distances[0] = 0
    values = evaluate_at_cosine_distances(stack, distances / (1 + distances))
    slopes = np.diff(values) / np.diff(distances)
    slopes[-1] = 0
    return np.column_stack([values[:-1], slopes, distances[:-1]]).astype(np.float32)


def compute_metric_gradient(
    metric: Metric, ridge: float, kernel_table: np.ndarray, batch: TrainingBatch
) -> MetricGradient | None:
    """Return the gradient on `batch`, or None if its kernel matrix is numerically singular."""
    embedded_rows = metric.embed_rows(batch.encoded_rows)
    coefficients = metric.distance_coefficients
    row_count = len(batch.weights)
    matrix, slopes = np.zeros((2, row_count, row_count), np.float32)
    for block in split_range(row_count, 96):  # the lower triangle, in row blocks
        distances = np.empty((block.stop - block.start, block.stop), np.float32)
        references = embedded_rows[: block.stop]
        compute_column_distances(embedded_rows[block], references, coefficients, distances)
        _interpolate_kernel_table(distances, kernel_table, matrix[block], slopes[block])
    ridges = compute_row_ridges(ridge, batch.weights)
    matrix[np.diag_indices(row_count)] += ridges + MIN_RIDGE
    try:
        matrix_gradient, dispersion = _compute_matrix_gradient(_invert_symmetric(matrix), batch)
    except np.linalg.LinAlgError:
        return None
    ridge_gradient = float(matrix_gradient.diagonal() @ ridges)
    _mirror_lower_triangle(slopes)
    matrix_gradient *= slopes
    gradients = _backpropagate_to_metric(
        matrix_gradient, embedded_rows, metric, batch.encoded_rows
    )
    return MetricGradient(*gradients, ridge_gradient, dispersion)


def _invert_symmetric(lower_triangle: np.ndarray) -> np.ndarray:
    inverse = lapack.invert_positive_definite(lower_triangle)
    _mirror_lower_triangle(inverse)
    return inverse


def _compute_matrix_gradient(
    inverse: np.ndarray, batch: TrainingBatch
) -> tuple[np.ndarray, float]:
    diagonal = inverse.diagonal()[:, None]
    weights = batch.weights[:, None]
    coefficients = inverse @ batch.targets
    if batch.groups is None:
        errors = coefficients / diagonal
    else:
        is_same_group = batch.groups[:, None] == batch.groups
        block_inverse = _invert_symmetric(inverse * is_same_group)
        errors = block_inverse @ coefficients
    if batch.signs is None:
        rms_error = np.sqrt(np.average(errors[:, 0] ** 2, weights=batch.weights))
        huber_limit = HUBER_THRESHOLD * rms_error
        error_gradients = weights * errors.clip(-huber_limit, huber_limit)
    else:
        error_gradients = weights * errors * (errors * batch.signs > 0)
    losses = (error_gradients * errors).sum(axis=1)
    total_loss = losses.sum() + MIN_LOSS_PER_ROW * weights.sum()
    if batch.groups is None:
        error_gradients = error_gradients / (diagonal * total_loss)
        scaled_inverse = inverse * np.sqrt(losses / (diagonal.T * total_loss))
        gradient = scaled_inverse @ scaled_inverse.T
    else:
        error_gradients = block_inverse @ error_gradients / total_loss
        block_gradient = (error_gradients @ errors.T) * is_same_group
        gradient = inverse @ ((block_gradient + block_gradient.T) / 2) @ inverse
    adjoint = inverse @ error_gradients
    gradient -= np.hstack([adjoint, coefficients]) @ np.hstack([coefficients, adjoint]).T / 2
    return gradient, float(losses.var() / (total_loss / len(losses)) ** 2 / 2)


def _backpropagate_to_metric(
    distance_gradient: np.ndarray,
    embedded_rows: np.ndarray,
    metric: Metric,
    encoded_rows: EncodedRows,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    n_numeric = len(metric.warp_increments)
    projection_start = n_numeric + len(metric.category_weights)
    projected_columns = slice(projection_start, projection_start + metric.projection.shape[1])
    np.fill_diagonal(distance_gradient, 0)
    warped = embedded_rows[:, :n_numeric]
    # Gradients of the absolute and the squared terms with respect to the embedded rows.
    signed_sums = _compute_signed_sums(np.ascontiguousarray(warped.T), distance_gradient)
    absolute_gradient = 2 * signed_sums * metric.absolute_weights
    row_sums = distance_gradient.sum(axis=1)[:, None]
    squared_gradient = 4 * (row_sums * embedded_rows - distance_gradient @ embedded_rows)
    squared_gradient[:, :n_numeric] *= metric.squared_weights
    increment_gradient = _compute_increment_gradient(
        absolute_gradient + squared_gradient[:, :n_numeric],
        encoded_rows.knot_positions,
        metric.warp_increments.shape[1],
    )
    code_columns = np.ascontiguousarray(encoded_rows.codes.T)
    return (
        increment_gradient * metric.warp_increments,
        (absolute_gradient * warped).sum(axis=0),
        (squared_gradient[:, :n_numeric] * warped).sum(axis=0) / 2,
        _sum_unequal_pairs(code_columns, distance_gradient) * metric.category_weights,
        encoded_rows.values.T @ squared_gradient[:, projected_columns],
    )


@compile_loop
def _interpolate_kernel_table(
    distances: np.ndarray, kernel_table: np.ndarray, values: np.ndarray, slopes: np.ndarray
) -> None:
    bits = distances.view(np.int32)
    for i in range(distances.shape[0]):
        for j in range(distances.shape[1]):
            key = min(max(bits[i, j] >> DROPPED_BIT_COUNT, MIN_TABLE_KEY), MAX_TABLE_KEY)
            table_index = np.uint32(key - MIN_TABLE_KEY)
            slopes[i, j] = kernel_table[table_index, 1]
            offset = distances[i, j] - kernel_table[table_index, 2]
            values[i, j] = kernel_table[table_index, 0] + kernel_table[table_index, 1] * offset


@compile_loop
def _mirror_lower_triangle(matrix: np.ndarray) -> None:
    for i in range(len(matrix)):
        for j in range(i):
            matrix[j, i] = matrix[i, j]


@compile_reduction
def _compute_signed_sums(columns: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return, for each row i and column, the sum over j of matrix[i, j] sign(x[i] - x[j])."""
    sums = np.empty((len(matrix), len(columns)), np.float32)
    zero = np.float32(0)
    for k in range(len(columns)):
        for i in range(len(matrix)):
            row_value = columns[k, i]
            total = zero
            for j in range(matrix.shape[1]):
                entry = matrix[i, j]
                other_value = columns[k, j]
                positive_term = entry if row_value > other_value else zero
                negative_term = entry if row_value < other_value else zero
                total += positive_term - negative_term
            sums[i, k] = total
    return sums


@compile_reduction
def _sum_unequal_pairs(columns: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the sum of a symmetric matrix over the pairs that differ, for each column."""
    sums = np.zeros(len(columns))
    zero = np.float32(0)
    for k in range(len(columns)):
        for i in range(len(matrix)):
            row_value = columns[k, i]
            total = zero
            for j in range(i):
                entry = matrix[i, j]
                total += entry if row_value != columns[k, j] else zero
            sums[k] += 2 * total
    return sums


@compile_loop
def _compute_increment_gradient(
    warped_gradient: np.ndarray, knot_positions: np.ndarray, n_segments: int
) -> np.ndarray:
    """Backpropagate `warped_gradient`. An increment shifts all values in later segments."""
    gradient = np.zeros((knot_positions.shape[1], n_segments))
    segment_sums = np.zeros_like(gradient)
    for i in range(knot_positions.shape[0]):
        for k in range(knot_positions.shape[1]):
            segment = min(int(knot_positions[i, k]), n_segments - 1)
            gradient[k, segment] += warped_gradient[i, k] * (knot_positions[i, k] - segment)
            segment_sums[k, segment] += warped_gradient[i, k]
    for k in range(knot_positions.shape[1]):
        suffix_sum = 0.0
        for segment in range(n_segments - 1, -1, -1):
            gradient[k, segment] += suffix_sum
            suffix_sum += segment_sums[k, segment]
    return gradient
