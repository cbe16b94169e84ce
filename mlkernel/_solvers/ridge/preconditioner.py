"""The Nystrom preconditioner of exact ridge."""

import numpy as np

from ..._kernels.gram import Gram
from ..._runtime.runtime import Runtime
from ..._utils.arrays import ALL, DeviceArray, split_range
from .conjugate_gradients import compute_column_inner_products

# Lower bound on the residual diagonal, which is 0 at the landmarks, relative to its median.
MIN_DIAGONAL_FRACTION = 0.3


def count_landmarks(n_rows: int) -> int:
    """Return the rank of the preconditioner for a matrix with `n_rows` rows."""
    return int(6 * n_rows**0.5)


class NystromPreconditioner:
    """The inverses of ``Z Z.T + D`` for each row of `ridges`, by Woodbury's identity.

    ``Z Z.T`` is the Nystrom approximation. D is the ridge plus the diagonal of ``K - Z Z.T``.
    """

    def __init__(
        self, gram: Gram, ridges: np.ndarray, n_outputs: int, runtime: Runtime
    ) -> None:
        backend = runtime.backend
        n_rows = len(gram)
        self.runtime = runtime
        self.n_outputs = n_outputs
        self.row_slices = split_range(n_rows, min(2048, -(-n_rows // runtime.n_threads)))
        self.Z = self._compute_features(gram)
        squared_norms = compute_column_inner_products(self.Z.T, self.Z.T, backend.xp)
        residuals = np.maximum(gram.compute_diagonal() - backend.copy_to_host(squared_norms), 0)
        residuals = np.maximum(residuals, MIN_DIAGONAL_FRACTION * np.median(residuals))
        self.inverse_D = backend.copy_to_device(1 / (ridges + residuals).T)
        self.inverse_factors = [
            self._factorize_capacitance(backend.xp.sqrt(column)) for column in self.inverse_D.T
        ]

    def _compute_features(self, gram: Gram) -> DeviceArray:
        """Return Z, of shape (n_rows, n_landmarks), in float64."""
        runtime = self.runtime
        backend = runtime.backend
        n_rows = len(gram)
        n_landmarks = count_landmarks(n_rows)
        # The landmarks affect convergence but not the solution, so random_state is not needed.
        landmarks = np.sort(np.random.default_rng(0).choice(n_rows, n_landmarks, replace=False))
        matrix = backend.cast_array(
            gram.compute_block(landmarks, landmarks, runtime), "float64"
        )
        jitter = max(10 * n_landmarks**0.5 * float(np.finfo(gram.stack.dtype).eps), 1e-9)
        matrix[np.diag_indices(n_landmarks)] += jitter * matrix.diagonal() + 1e-300
        whitening = backend.compute_inverse_cholesky(matrix).T
        Z = backend.allocate_array((n_rows, n_landmarks), "float64")
        gram.compute_block(ALL, landmarks, runtime, Z)

        def whiten_rows(rows: slice) -> None:
            Z[rows] = Z[rows] @ whitening

        runtime.map(whiten_rows, self.row_slices, n_rows * n_landmarks**2)
        return Z

    def _factorize_capacitance(self, sqrt_inverse_D: DeviceArray) -> DeviceArray:
        """Return the inverse of the Cholesky factor of ``I + Z.T D^-1 Z``."""
        backend = self.runtime.backend
        n_rows, n_landmarks = self.Z.shape
        n_threads = self.runtime.n_threads

        def compute_partial_sum(thread_index: int) -> DeviceArray:
            total = backend.allocate_zeros((n_landmarks, n_landmarks))
            for rows in self.row_slices[thread_index::n_threads]:
                weighted_rows = self.Z[rows] * sqrt_inverse_D[rows, None]
                total += weighted_rows.T @ weighted_rows
            return total

        work = n_rows * n_landmarks**2 / 2
        partial_sums = self.runtime.map(compute_partial_sum, range(n_threads), work)
        identity = backend.copy_to_device(np.eye(n_landmarks))
        return backend.compute_inverse_cholesky(sum(partial_sums, identity))

    def precondition_residual(self, residual: DeviceArray, columns: np.ndarray) -> DeviceArray:
        """Apply to each column of `residual` the preconditioner for its value of C."""
        runtime = self.runtime
        Z = self.Z
        C_indices = columns // self.n_outputs
        work = len(Z) * Z.shape[1] * (4 + len(columns))
        inverse_D = self.inverse_D[:, C_indices]
        scaled = residual * inverse_D
        first, *others = runtime.map(
            lambda rows: scaled[rows].T @ Z[rows], self.row_slices, work
        )
        projection = sum(others, first)
        for C_index in np.unique(C_indices):
            inverse_factor = self.inverse_factors[C_index]
            has_C = C_indices == C_index
            projection[has_C] = projection[has_C] @ inverse_factor.T @ inverse_factor
        blocks = runtime.map(lambda rows: Z[rows] @ projection.T, self.row_slices, work)
        return scaled - inverse_D * runtime.backend.xp.vstack(blocks)
