"""The leading principal components in a kernel's feature space."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.utils.extmath import randomized_range_finder

from .._kernels.multilayer import MultilayerKernel
from .._layers import Layer
from .._utils.arrays import split_range

_OVERSAMPLES = 20
_BLOCK_ENTRIES = 2**24


@dataclass(frozen=True, eq=False)
class KernelComponents:
    """A projection onto kernel principal components.

    Attributes
    ----------
    layers : tuple of Layer
        The layers that define the kernel.
    landmarks : ndarray of shape (n_landmarks, n_features)
        The rows from which the components were computed.
    means : ndarray of shape (n_landmarks,)
        The row means of the landmarks' kernel matrix.
    coefficients : ndarray of shape (n_landmarks, n_components)
        The components, as linear combinations of the landmarks' feature vectors.
    """

    layers: tuple[Layer, ...]
    landmarks: np.ndarray
    means: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def fit(
        cls,
        layers: tuple[Layer, ...],
        landmarks: np.ndarray,
        n_components: int,
        random_state: np.random.RandomState,
        n_jobs: int | None = None,
    ) -> Self:
        """Compute up to `n_components` leading components, omitting those at rounding level."""
        gram = MultilayerKernel(layers, n_jobs=n_jobs)(landmarks)
        noise_threshold = np.finfo(gram.dtype).eps * np.trace(gram, dtype=np.float64)
        means = gram.mean(axis=1)
        gram -= means
        gram -= gram.mean(axis=1, keepdims=True)
        subspace_size = n_components + _OVERSAMPLES
        if subspace_size < len(gram):  # float32 is enough to find the subspace
            trace = np.trace(gram) or 1
            float32_gram = np.divide(gram, trace, out=np.empty(gram.shape, np.float32))
            basis = randomized_range_finder(
                float32_gram,
                size=subspace_size,
                n_iter=1,
                power_iteration_normalizer="LU",
                random_state=random_state,
            )
        else:
            basis = np.eye(len(gram), dtype=gram.dtype)
        eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ (gram @ basis))
        # Identical rows have no components; they get a single component that is always zero.
        component_count = np.clip(np.sum(eigenvalues > noise_threshold), 1, n_components)
        norms = np.sqrt(np.where(eigenvalues > noise_threshold, eigenvalues, np.inf))
        coefficients = basis @ (eigenvectors / norms)[:, ::-1][:, :component_count]
        return cls(layers, landmarks, means, coefficients - coefficients.mean(axis=0))

    def select_components(self, columns: np.ndarray) -> Self:
        """Return the projection onto the components with the indices `columns`."""
        return replace(self, coefficients=self.coefficients[:, columns])

    def project_rows(self, X: np.ndarray, n_jobs: int | None = None) -> np.ndarray:
        """Return the coordinates of the rows of X, of shape (n_samples, n_components)."""
        kernel = MultilayerKernel(self.layers, n_jobs=n_jobs)
        coordinates = np.empty((len(X), self.coefficients.shape[1]), X.dtype)
        for batch in split_range(len(X), _BLOCK_ENTRIES // len(self.landmarks)):
            values = kernel(X[batch], self.landmarks)
            values -= self.means
            coordinates[batch] = values @ self.coefficients
        return coordinates
