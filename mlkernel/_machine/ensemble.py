"""Infinitely wide networks trained by gradient descent (Lee et al., 2019).

Such a network is linear in its weights. From its random initialization f0, it learns

    f(x) = f0(x) + M(x) (y - f0(X)),   M(x) = T(x, X) R A^-1 (I - exp(-A s)) R,

where T is the tangent kernel, R^2 is C times the rows' weights, A = R T(X, X) R + I, and s
is the time divided by the sum of R^2. f0 has the NNGP kernel K, which gives f's covariance.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import eigh

from .._inputs.table import Features
from .._kernels import tiles
from .._kernels.expansion import KernelExpansion
from .._kernels.stack import PreparedInputs
from .._runtime.runtime import Runtime
from .._utils.arrays import ALL, BLOCK_ENTRIES, split_rows


class InfiniteNetworkEnsemble:
    """The networks of an exact ridge model with a tangent kernel, in the eigenbasis of A."""

    def __init__(self, expansion: KernelExpansion, ridge: np.ndarray, runtime: Runtime) -> None:
        n_train = len(ridge)
        self.scaling = expansion.scaling
        self.runtime = runtime.reserve_memory(
            32 * n_train**2,
            f"An ensemble on {n_train:,} rows",
            bytes_per_thread=48 * min(BLOCK_ENTRIES, 1024 * n_train),
        )
        vectors = self.scaling.attach_norms(expansion.vectors.astype(np.float64))
        self.ntk_inputs, self.nngp_inputs = (
            replace(expansion.stack, ntk=ntk, dtype="float64").prepare_inputs(vectors)
            for ntk in (True, False)
        )
        matrix = self._compute_kernel_matrix(self.ntk_inputs, self.ntk_inputs)
        inverse_sqrt_ridge = ridge[:, None] ** -0.5
        # The model does not store y, but its coefficients solve (T + ridge) a = y - intercept.
        coefficients = expansion.coefficients
        y = matrix @ coefficients + ridge[:, None] * coefficients + expansion.intercept
        matrix *= inverse_sqrt_ridge
        matrix *= inverse_sqrt_ridge.T
        eigenvalues, self.basis = eigh(matrix.T, overwrite_a=True, driver="evd")
        self.basis *= inverse_sqrt_ridge
        self.eigenvalues = np.maximum(eigenvalues, 0) + 1
        self.projected_targets = self.basis.T @ y
        self.time_scale = np.sum(1 / ridge) * y.shape[1]

    def predict(
        self, X: Features, times: np.ndarray, uncertainty_kind: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and uncertainties at `times`.

        `uncertainty_kind` is "variance", "covariance", or None to leave them uninitialized.
        """
        n_rows = X.shape[0]
        n_train = len(self.eigenvalues)
        exponents = -np.outer(times, self.eigenvalues) / self.time_scale
        gains = -np.expm1(exponents) / self.eigenvalues
        blocks = split_rows(n_rows, n_train)
        shape = (n_rows,) * (uncertainty_kind is not None)
        if uncertainty_kind == "covariance":
            blocks = [slice(0, n_rows)]
            shape = (n_rows, n_rows)
            self.runtime.reserve_memory(
                8 * n_rows * (4 * n_train + n_rows * (len(times) + 3)), "The covariance"
            )
        means = np.empty((len(times), n_rows, self.projected_targets.shape[1]))
        uncertainties = np.empty((len(times), *shape))
        if uncertainty_kind:
            train_prior = self._compute_kernel_matrix(self.nngp_inputs, self.nngp_inputs)
            train_prior = self._multiply_by_basis(train_prior)
            train_prior = self._multiply_by_basis(train_prior.T)

        def predict_block(rows: slice) -> None:
            vectors = self.scaling.compute_vectors(X[rows], ALL, "float64")
            inputs = self.ntk_inputs.stack.prepare_inputs(vectors)
            projected_ntk = self._compute_kernel_matrix(inputs, self.ntk_inputs) @ self.basis
            means[:, rows] = projected_ntk @ (gains[:, :, None] * self.projected_targets)
            if not uncertainty_kind:
                return
            inputs = self.nngp_inputs.stack.prepare_inputs(vectors)
            projected_nngp = self._compute_kernel_matrix(inputs, self.nngp_inputs) @ self.basis
            if uncertainty_kind == "variance":
                test_prior = inputs.diagonal
            else:
                test_prior = self._compute_kernel_matrix(inputs, inputs)
            for index, gain in enumerate(gains):
                M = projected_ntk * gain
                half_product = M @ train_prior / 2 - projected_nngp
                if uncertainty_kind == "variance":
                    correction = np.einsum("ij,ij->i", half_product, M)
                else:
                    correction = half_product @ M.T
                uncertainties[index, rows] = test_prior + (correction + correction.T)

        self.runtime.map(predict_block, blocks, n_rows * n_train**2)
        return means, uncertainties

    def _multiply_by_basis(self, matrix: np.ndarray) -> np.ndarray:
        """Overwrite a square `matrix` with ``matrix @ basis``, in parallel row blocks."""

        def multiply_block(rows: slice) -> None:
            matrix[rows] = matrix[rows] @ self.basis

        self.runtime.map(multiply_block, split_rows(*matrix.shape), len(matrix) ** 3)
        return matrix

    def _compute_kernel_matrix(self, x: PreparedInputs, y: PreparedInputs) -> np.ndarray:
        return tiles.compute_matrix(x, y, self.runtime, np.empty((len(x), len(y))))
