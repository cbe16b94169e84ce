"""A blocked Cholesky factorization that stores only the lower triangle.

BLAS and LAPACK receive blocks of bounded size, because OpenBLAS's threaded routines can crash
on matrices of more than about 15,000 rows.
"""

from collections.abc import Callable

import numpy as np

from .._runtime.runtime import Runtime
from .._utils.arrays import DeviceArray, split_range


def estimate_factor_bytes(n_rows: int, dtype: str, runtime: Runtime) -> float:
    """Return the memory of the factor of a matrix with `n_rows` rows, in bytes."""
    return (
        np.dtype(dtype).itemsize
        * n_rows
        * (n_rows + min(n_rows, runtime.backend.tile_size))
        / 2
    )


def split_panel_rows(n_rows: int, runtime: Runtime) -> list[slice]:
    """Return the row slice of each panel. A panel includes the columns up to ``rows.stop``."""
    panel_row_count = runtime.backend.tile_size // (
        1 if n_rows > 8 * runtime.backend.tile_size else 2
    )
    return split_range(n_rows, panel_row_count)


class CholeskyFactor:
    """The factor L of ``A + diag(ridge)``, in panels of rows on the runtime's back end.

    Parameters
    ----------
    compute_panel : callable
        Returns a new array with the given rows of A, up to and including their diagonal block.
    diagonal : ndarray of shape (n_rows,)
        The diagonal of A.
    ridge : ndarray of shape (n_rows,)
        The values added to the diagonal.
    min_relative_pivot : float
        The minimum ratio of a squared pivot to its diagonal entry. Below it, rounding errors
        would dominate the solution, so jitter is added.
    runtime : Runtime
        The back end and the threads.
    leading_factor : CholeskyFactor or None
        A factor of the leading rows of A. If it has the same ridge, its panels are shared.

    Attributes
    ----------
    jitter : float
        The fraction of A's diagonal that was added for stability; normally 0.
    """

    def __init__(
        self,
        compute_panel: Callable[[slice], DeviceArray],
        diagonal: np.ndarray,
        ridge: np.ndarray,
        min_relative_pivot: float,
        runtime: Runtime,
        leading_factor: "CholeskyFactor | None" = None,
    ) -> None:
        self.backend = runtime.backend
        self.jitter: float = leading_factor.jitter if leading_factor else 0.0
        self.pivots = np.empty(len(diagonal))
        self.diagonal = diagonal
        self.min_relative_pivot = min_relative_pivot
        while True:
            self.ridge = ridge + self.jitter * diagonal
            first_panel = self._compute_panels(compute_panel, leading_factor, runtime)
            try:
                self._factorize_panels(first_panel, runtime)
                return
            except np.linalg.LinAlgError:
                self.jitter = 10 * max(min_relative_pivot, self.jitter)
                if self.jitter > 1e-3:
                    raise ValueError(
                        "The kernel matrix is not positive semidefinite. If layers contains "
                        "a custom layer, run mlkernel.testing.check_layer on it."
                    ) from None

    def _compute_panels(
        self,
        compute_panel: Callable[[slice], DeviceArray],
        leading_factor: "CholeskyFactor | None",
        runtime: Runtime,
    ) -> int:
        """Set `panels`, and return how many of them `leading_factor` has already factorized."""
        self.panels: list[DeviceArray] = []  # which frees the panels of a failed attempt
        self.row_slices: list[slice] = []
        start = 0
        if leading_factor and np.array_equal(
            leading_factor.ridge, self.ridge[: len(leading_factor.ridge)]
        ):
            start = len(leading_factor.ridge)
            self.panels += leading_factor.panels
            self.row_slices += leading_factor.row_slices
            self.pivots[:start] = leading_factor.pivots
        n_rows = len(self.pivots)
        new_slices = [
            slice(start + rows.start, start + rows.stop)
            for rows in split_panel_rows(n_rows - start, runtime)
            if rows.stop
        ]
        self.row_slices += new_slices
        self.panels += runtime.map(compute_panel, new_slices[::-1], 100 * n_rows**2)[::-1]
        return len(self.panels) - len(new_slices)

    def _factorize_panels(self, first_panel: int, runtime: Runtime) -> None:
        n_rows = len(self.pivots)
        n_panels = len(self.panels)
        if first_panel == 0:
            self._factorize_diagonal_block(0)
        with runtime.track_progress("Factorising", n_panels - 1) as advance_progress:
            for column, rows in enumerate(self.row_slices[:-1]):
                blocks = [
                    (row, column) for row in range(max(column + 1, first_panel), n_panels)
                ]
                work = (n_rows - rows.stop) * rows.stop * (rows.stop - rows.start)
                runtime.map(self._eliminate_block, blocks, work)
                advance_progress(1)

    def _eliminate_block(self, block_index: tuple[int, int]) -> None:
        row, column = block_index
        self._forward_substitute_panel(self.panels[row], column)
        if row == column + 1:
            self._factorize_diagonal_block(row)

    def _factorize_diagonal_block(self, panel_index: int) -> None:
        """Factorize a panel's diagonal block. The blocks to its left must be final."""
        backend = self.backend
        panel = self.panels[panel_index]
        rows = self.row_slices[panel_index]
        left_blocks = panel[:, : rows.start]
        block = panel[:, rows]
        if rows.start:
            block -= left_blocks @ left_blocks.T
        diagonal_indices = np.arange(len(block))
        block[diagonal_indices, diagonal_indices] += backend.cast_like(self.ridge[rows], block)
        block[:] = backend.compute_cholesky(block)
        self.pivots[rows] = backend.copy_to_host(block[diagonal_indices, diagonal_indices])
        if not (self.pivots[rows] ** 2 >= self.min_relative_pivot * self.diagonal[rows]).all():
            raise np.linalg.LinAlgError

    def _forward_substitute_panel(
        self, vectors: DeviceArray, panel_index: int, leading_zero_count: int = 0
    ) -> None:
        """Solve in place for one panel's entries. `vectors` omits its leading zero columns."""
        panel = self.panels[panel_index]
        rows = self.row_slices[panel_index]
        block = vectors[:, rows.start - leading_zero_count : rows.stop - leading_zero_count]
        if rows.start > leading_zero_count:
            block -= (
                vectors[:, : rows.start - leading_zero_count]
                @ panel[:, leading_zero_count : rows.start].T
            )
        self.backend.solve_triangular(block, panel[:, rows], transposed=True)

    def whiten_rows(self, vectors: DeviceArray) -> DeviceArray:
        """Replace each row v of `vectors` by ``L^-1 v``. Rows may end at any panel boundary."""
        for panel_index, rows in enumerate(self.row_slices):
            if rows.start < vectors.shape[1]:
                self._forward_substitute_panel(vectors, panel_index)
        return vectors

    def solve(self, right_hand_sides: DeviceArray) -> DeviceArray:
        """Return the solution for each column of `right_hand_sides`, in float64."""
        backend = self.backend
        # Scale each column to a maximum of 1, to avoid overflow and underflow in float32.
        scales = backend.xp.amax(abs(right_hand_sides), 0).clip(1e-300, None)
        vectors = backend.clone_array((right_hand_sides / scales).T)
        vectors = self.whiten_rows(backend.cast_like(vectors, self.panels[0]))
        for panel, rows in zip(self.panels[::-1], self.row_slices[::-1], strict=True):
            backend.solve_triangular(vectors[:, rows], panel[:, rows], transposed=False)
            if rows.start:
                vectors[:, : rows.start] -= vectors[:, rows] @ panel[:, : rows.start]
        return backend.clone_array(vectors.T * scales)

    def compute_inverse_diagonal(self, runtime: Runtime, start: int = 0) -> np.ndarray:
        """Return the diagonal of the inverse of ``L L.T``, from row `start` on.

        Entry i is the squared norm of ``L^-1 e_i``. The cost is cubic in ``n_rows - start``.
        """
        n_rows = len(self.pivots)
        panel_indices = [
            panel_index for panel_index, rows in enumerate(self.row_slices) if rows.stop > start
        ]

        def compute_squared_norms(first_panel: int) -> np.ndarray:
            rows = self.row_slices[first_panel]
            unit_vectors = self.backend.cast_like(
                np.eye(rows.stop - rows.start, n_rows - rows.start), self.panels[0]
            )
            for panel_index in range(first_panel, len(self.row_slices)):
                self._forward_substitute_panel(unit_vectors, panel_index, rows.start)
            return self.backend.copy_to_host((unit_vectors * unit_vectors).sum(1))

        diagonal_blocks = runtime.map(
            compute_squared_norms, panel_indices, (n_rows - start) ** 3 / 6
        )
        return np.concatenate([np.zeros(0), *diagonal_blocks])[start - n_rows or n_rows :]

    def compute_min_relative_pivot(self) -> float:
        """Return the minimum of squared pivot / diagonal entry: 1 at best, 0 if singular."""
        return float((self.pivots**2 / (self.diagonal + self.ridge)).min())

    def compute_log_determinant(self) -> float:
        """Return the log determinant of ``L L.T``."""
        return 2 * float(np.log(self.pivots).sum())
