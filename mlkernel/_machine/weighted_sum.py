"""The `FittedFunction` protocol, and weighted sums of such functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .._inputs.table import Features
from .._kernels.expansion import OutputReducer
from .._runtime.runtime import Runtime
from .._utils.arrays import split_range

MAX_OUTPUT_COUNT = 2**20  # rows times outputs, per block


class FittedFunction(Protocol):
    """A fitted function of input rows, such as a kernel expansion."""

    def evaluate_rows(self, X: Features, reduce: OutputReducer, runtime: Runtime) -> np.ndarray:
        """Return ``reduce(outputs)``, for outputs of shape (n_samples, n_outputs)."""


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """The function ``sum(weights[i] * components[i]) + intercept``."""

    components: Sequence[FittedFunction]
    weights: np.ndarray
    intercept: np.ndarray

    def evaluate_rows(self, X: Features, reduce: OutputReducer, runtime: Runtime) -> np.ndarray:
        """Return ``reduce(outputs)`` for the rows of X."""
        blocks = split_range(X.shape[0], MAX_OUTPUT_COUNT // len(self.intercept))
        if len(blocks) > 1:
            block_results = [self.evaluate_rows(X[rows], reduce, runtime) for rows in blocks]
            return np.concatenate(block_results)
        outputs = np.tile(self.intercept, (X.shape[0], 1))
        for weight, component in zip(self.weights, self.components, strict=True):
            outputs += weight * component.evaluate_rows(X, np.asarray, runtime)
        return reduce(outputs)
