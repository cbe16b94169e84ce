"""The linear system that every ridge method solves."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._inputs.distributed_dataset import DistributedDataset
from ..._kernels.gram import Gram
from ..base import Solution


class Landmarks(NamedTuple):
    """The rows to whose span a solution is restricted.

    Attributes
    ----------
    n_landmarks : int
        The number of landmarks.
    row_order : ndarray of shape (n_rows,)
        A random permutation of the rows, with the landmarks first.
    distributed_dataset : DistributedDataset or None
        If set, the system covers all its rows, and the problem's rows are a sample of them.
    """

    n_landmarks: int
    row_order: np.ndarray
    distributed_dataset: DistributedDataset | None = None


@dataclass(frozen=True, eq=False)
class RidgeProblem:
    """The system ``(K + diag(1 / (C * weights))) coefficients = targets``, for any C.

    Attributes
    ----------
    gram : Gram
        The matrix K.
    targets : ndarray of shape (n_rows, n_outputs)
        The right-hand sides, on the host.
    weights : ndarray of shape (n_rows,)
        Positive row weights.
    tolerance : float or None
        The relative residual that an iterative method must reach. None requires a factorization
        in the precision of `gram`, for a caller whose ridge keeps the system well conditioned.
    max_iter : int or None
        The limit on iterations.
    held_out_count : int
        The number of last rows for which `Solution.inverse_diagonal` is computed.
    landmarks : Landmarks or None
        If set, the problem is solved in their span.
    initial : Solution or None
        A solution to start from; see `Solver.solve`.
    """

    gram: Gram
    targets: np.ndarray
    weights: np.ndarray
    tolerance: float | None = None
    max_iter: int | None = None
    held_out_count: int = 0
    landmarks: Landmarks | None = None
    initial: Solution | None = None

    def select_rows(self, rows: np.ndarray) -> "RidgeProblem":
        """Return the exact problem on the indices `rows`, with no held-out rows."""
        return RidgeProblem(
            self.gram.select_rows(rows),
            self.targets[rows],
            self.weights[rows],
            self.tolerance,
            self.max_iter,
        )

    def cache_inputs(self) -> "RidgeProblem":
        """Return the same problem, with the inputs of `gram` cached."""
        return replace(self, gram=self.gram.cache_inputs())

    def build_initial_coefficients(self) -> np.ndarray | None:
        """Return the coefficients of `initial`, with zeros for the other rows, or None."""
        if self.initial is None:
            return None
        coefficients = np.zeros_like(self.targets)
        coefficients[self.initial.support] = self.initial.coefficients
        return coefficients

    @cached_property
    def max_weighted_diagonal(self) -> float:
        """The largest ratio of a diagonal entry of K to its ridge, for C = 1."""
        return float((self.gram.compute_diagonal() * self.weights).max())


def compute_ridge(Cs: np.ndarray, dtype: str) -> np.ndarray:
    """Return the values added to the diagonal, ``1 / Cs``. `Cs` is C times the weights."""
    # Boosting produces weights so small that their reciprocals would overflow.
    return 1 / np.maximum(Cs, 1e4 / float(np.finfo(dtype).max))
