"""Compiled loops that combine the positions in a tile of images.

Row r of a tile reads the norm coefficients `x` and `y` from the two indices in ``starts[r]``.
Tangent kernels combine linearly. As in the layer `Sum`, cosine distances also gain a *chord*
term: half the squared distance between the two vectors of norm fractions.
"""

import numpy as np

from ..._layers.primitives import cast_like
from ..._utils.compile import compile_loop, compile_reduction

SHIFTS_PER_PASS = 3  # the shifts that are added in one pass over a row


@compile_loop
def _get_min_distance(tile: np.ndarray) -> float:
    """Return the threshold below which a distance is rounding error that degree 0 amplifies."""
    return 1e-14 if tile.itemsize == 4 else 1e-28


@compile_loop
def write_pixel_distances(
    tile: np.ndarray, x: np.ndarray, y: np.ndarray, starts: np.ndarray
) -> None:
    """Write the cosine distances between pixels, from their unit vectors `x` and `y`."""
    half = cast_like(x[0, 0], 0.5)
    zero = cast_like(x[0, 0], 0)
    min_distance = cast_like(half, _get_min_distance(tile))
    for r in range(tile.shape[0]):
        row = tile[r]
        for channel in range(x.shape[0]):
            a = x[channel, starts[r, 0] :]
            b = y[channel, starts[r, 1] :]
            for p in range(row.size):
                chord = half * (a[p] - b[p]) * (a[p] - b[p])
                chord = chord if chord > min_distance else zero
                row[p] = row[p] + chord if channel else chord


@compile_loop
def apply_sliding_window(
    cosine_distances: np.ndarray,
    tangents: np.ndarray | None,
    shifts: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Combine each entry with those `shifts` away in its row, in place, axis by axis."""
    n_positions = cosine_distances.shape[1]
    margin = np.abs(shifts).max()
    padded = np.zeros((2, n_positions + 2 * margin), cosine_distances.dtype)
    half = cast_like(padded[0, 0], 0.5)
    zero = cast_like(padded[0, 0], 0)
    min_distance = cast_like(half, _get_min_distance(cosine_distances))
    width = np.uint64(n_positions)
    for r in range(cosine_distances.shape[0]):
        # Unsigned indices avoid the check for negative ones.
        i = np.uint64(starts[r, 0])
        j = np.uint64(starts[r, 1])
        for axis in range(shifts.shape[0]):
            for p in range(width):
                padded[0, np.uint64(margin) + p] = cosine_distances[r, p]
                if tangents is not None:
                    padded[1, np.uint64(margin) + p] = tangents[r, p]
            for k in range(0, shifts.shape[1], SHIFTS_PER_PASS):
                s0 = np.uint64(margin + shifts[axis, k])
                s1 = np.uint64(margin + shifts[axis, k + 1])
                s2 = np.uint64(margin + shifts[axis, k + 2])
                for p in range(width):
                    w0, c0 = _compute_pair_terms(x[axis, k, i + p], y[axis, k, j + p])
                    w1, c1 = _compute_pair_terms(x[axis, k + 1, i + p], y[axis, k + 1, j + p])
                    w2, c2 = _compute_pair_terms(x[axis, k + 2, i + p], y[axis, k + 2, j + p])
                    total = w0 * padded[0, s0 + p] + w1 * padded[0, s1 + p]
                    total += w2 * padded[0, s2 + p]
                    total += half * (c0 + c1 + c2)
                    total = total if total > min_distance else zero
                    cosine_distances[r, p] = cosine_distances[r, p] + total if k else total
                    if tangents is not None:
                        new_tangent = w0 * padded[1, s0 + p] + w1 * padded[1, s1 + p]
                        new_tangent += w2 * padded[1, s2 + p]
                        tangents[r, p] = tangents[r, p] + new_tangent if k else new_tangent


@compile_loop
def _compute_pair_terms(a: float, b: float) -> tuple[float, float]:
    """Return the weight and the squared chord of the norm fractions `a` and `b`."""
    return a * b, (a - b) * (a - b)


@compile_reduction
def add_row_sums(
    tile: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    starts: np.ndarray,
    include_chords: bool,
    target_rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each row's weighted sum, plus chords if `include_chords`, to its row of `out`."""
    half = cast_like(x[0], 0.5 * include_chords)
    for r in range(tile.shape[0]):
        row = tile[r]
        a = x[starts[r, 0] :]
        b = y[starts[r, 1] :]
        total = cast_like(half, 0)
        for p in range(row.size):
            total += a[p] * b[p] * row[p] + half * (a[p] - b[p]) * (a[p] - b[p])
        if not (include_chords and total < _get_min_distance(tile)):
            out[target_rows[r], 0] += total


@compile_loop
def add_pooled_entries(
    tile: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    cell_positions: np.ndarray,
    cell_indices: np.ndarray,
    offset_rows: np.ndarray,
    target_rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each weighted entry to its cell pair's entry, in `out` starting at `target_rows`.

    `cell_indices` maps a position to its cell. `offset_rows` maps an offset between cells to
    its row, or to -1 if it is not needed. Both are stored twice in succession.
    """
    n_cells = cell_positions.shape[0]
    for r in range(tile.shape[0]):
        row = tile[r]
        a = x[starts[r, 0] :]
        b = y[starts[r, 1] :]
        shifted_cells = cell_indices[offsets[r] :]
        pair_output = out[target_rows[r] :]
        for k in range(cell_positions.shape[1]):
            for cell in range(n_cells):
                p = cell_positions[cell, k]
                offset_row = offset_rows[np.uint64(shifted_cells[p] + n_cells - cell)]
                if offset_row >= 0:
                    pair_output[np.uint64(offset_row), cell] += a[p] * b[p] * row[p]
