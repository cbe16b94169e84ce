"""The predictive uncertainty of ridge regression, interpreted as a Gaussian process."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from scipy import sparse

from .._inputs.table import Features
from .._kernels import tiles
from .._kernels.expansion import KernelExpansion
from .._kernels.stack import PreparedInputs
from .._runtime.runtime import Runtime
from .._solvers.cholesky import CholeskyFactor, estimate_factor_bytes
from .._solvers.ridge.cholesky import MIN_RELATIVE_PIVOT
from .._utils.arrays import DeviceArray, split_rows

TRACE_PROBE_COUNT = 64  # random vectors, from which the trace of a large matrix is estimated


@dataclass(eq=False)
class Posterior:
    """The state that the predictive covariance needs in addition to the expansion.

    The Cholesky factor is as large as the Gram matrix, so it is rebuilt on first use
    and never saved.

    Attributes
    ----------
    ridge : ndarray of shape (n_support,)
        The values that the fit added to the diagonal.
    target_std : ndarray of shape (n_targets,)
        The scale of the process, for each target.
    partial_log_likelihood : float
        The log marginal likelihood without its log-determinant term.
    squared_function_norm : ndarray of shape (n_targets,) or None
        With `scale`, the fitted function's squared norm, in units of `target_std`.
    """

    ridge: np.ndarray
    target_std: np.ndarray
    partial_log_likelihood: float = np.nan
    squared_function_norm: np.ndarray | None = None

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def compute_log_marginal_likelihood(self, log_determinant: float) -> float:
        """Return the log marginal likelihood."""
        return self.partial_log_likelihood - len(self.target_std) * log_determinant / 2

    def get_cholesky_factor(
        self, expansion: KernelExpansion, runtime: Runtime
    ) -> CholeskyFactor:
        """Return the cached Cholesky factor on the runtime's device, or compute a new one."""
        if cached_factor := self._factors.get(runtime.backend.name):
            return cached_factor
        support = expansion.prepared_support.copy_to_device(runtime.backend)

        def compute_panel(rows: slice) -> DeviceArray:
            return tiles.compute_matrix(support[rows], support[: rows.stop], runtime)

        min_pivot = MIN_RELATIVE_PIVOT[expansion.stack.dtype]
        return CholeskyFactor(compute_panel, support.diagonal, self.ridge, min_pivot, runtime)

    @cached_property
    def _factors(self) -> dict[str, CholeskyFactor]:
        return {}

    def compute_stds(
        self, expansion: KernelExpansion, X: Features, runtime: Runtime
    ) -> np.ndarray:
        """Return the standard deviations, of shape (n_samples, n_targets)."""
        backend = runtime.backend
        n_support = len(self.ridge)
        blocks = split_rows(
            X.shape[0], expansion.scaling.get_output_width(X), backend.tile_size // 2
        )
        whiten, runtime = self._make_whitener(
            expansion, runtime, bytes_per_thread=16 * blocks[0].stop * n_support
        )

        def compute_variances(rows: slice) -> np.ndarray:
            inputs = expansion.prepare_inputs(X[rows]).copy_to_device(backend)
            whitened = whiten(inputs)
            return inputs.diagonal - backend.copy_to_host((whitened * whitened).sum(1))

        block_variances = runtime.map(
            compute_variances, blocks, X.shape[0] * n_support**2 / 2, "Deviations"
        )
        excess_variances = expansion.scaling.compute_excess(X).power(2).sum(axis=1)
        total = np.maximum(np.concatenate(block_variances), 0) + excess_variances
        return np.sqrt(total)[:, None] * self._amplitude

    def compute_covariances(
        self, expansion: KernelExpansion, X: Features, runtime: Runtime
    ) -> np.ndarray:
        """Return the covariances, of shape (n_samples, n_samples, n_targets)."""
        n_rows = X.shape[0]
        backend = runtime.backend
        scratch_bytes = 8 * n_rows * (len(self.ridge) + n_rows * (1 + len(self.target_std)))
        whiten, runtime = self._make_whitener(expansion, runtime, scratch_bytes)
        inputs = expansion.prepare_inputs(X).copy_to_device(backend)
        whitened = whiten(inputs)

        def compute_covariance_tile(rows: slice, columns: slice) -> np.ndarray:
            prior = tiles.compute_tile(inputs[rows], inputs[columns])
            return backend.copy_to_host(prior - whitened[rows] @ whitened[columns].T)

        matrix = tiles.fill_symmetric_matrix(
            compute_covariance_tile, np.empty((n_rows, n_rows)), runtime, len(self.ridge)
        )
        _add_excess_covariance(matrix, expansion.scaling.compute_excess(X))
        return matrix[:, :, None] * self._amplitude**2

    @cached_property
    def _amplitude(self) -> np.ndarray:
        """The prior standard deviation of the process. Requires a cached Cholesky factor.

        C fixes the noise as a fraction of the amplitude. On low-noise data that fraction is too
        large, and the maximum-likelihood amplitude understates the bias. So it is raised to
        MacKay's estimate, the function's squared norm over its degrees of freedom.
        """
        if self.squared_function_norm is None:
            return self.target_std
        factor = next(iter(self._factors.values()))
        n_support = len(self.ridge)
        if n_support <= 8 * TRACE_PROBE_COUNT:
            probes = np.eye(n_support)
        else:
            signs = np.random.default_rng(0).choice([-1, 1], (n_support, TRACE_PROBE_COUNT))
            probes = signs / TRACE_PROBE_COUNT**0.5
        weighted = probes * np.sqrt(self.ridge)[:, None]
        backend = factor.backend
        solutions = backend.copy_to_host(factor.solve(backend.copy_to_device(weighted)))
        degrees_of_freedom = max(n_support - np.vdot(weighted, solutions), 1)
        variance = np.maximum(self.squared_function_norm / degrees_of_freedom, 1)
        return self.target_std * np.sqrt(variance)

    def _make_whitener(
        self,
        expansion: KernelExpansion,
        runtime: Runtime,
        scratch_bytes: float = 0,
        bytes_per_thread: float = 0,
    ) -> tuple[Callable[[PreparedInputs], DeviceArray], Runtime]:
        """Return the function ``x -> L^-1 k(support, x)``, and the remaining runtime."""
        dtype = expansion.stack.dtype
        n_support = len(self.ridge)
        backend_name = runtime.backend.name
        if backend_name not in self._factors:
            scratch_bytes += estimate_factor_bytes(n_support, dtype, runtime)
        runtime = runtime.reserve_memory(
            scratch_bytes,
            f"The uncertainty of a model of {n_support:,} rows",
            ", or use KernelMachineCV.predict_interval",
            bytes_per_thread,
        )
        support = expansion.prepared_support.copy_to_device(runtime.backend)
        factor = self._factors[backend_name] = self.get_cholesky_factor(expansion, runtime)
        return lambda x: factor.whiten_rows(tiles.compute_matrix(x, support, runtime)), runtime


def _add_excess_covariance(matrix: np.ndarray, excess: sparse.csr_array) -> None:
    """Add to `matrix` the covariance beyond the limits at which the scaling clips a column.

    The kernel treats all clipped values as equal. There the function is a zero-mean Brownian
    motion whose standard deviation equals `excess`, so distinct values stay distinct.
    """
    entries = excess.tocoo()
    entries.eliminate_zeros()
    sides = 2 * entries.col + (entries.data > 0)
    for side in np.unique(sides):
        rows = entries.row[sides == side]
        variances = entries.data[sides == side] ** 2
        matrix[np.ix_(rows, rows)] += np.minimum.outer(variances, variances)
