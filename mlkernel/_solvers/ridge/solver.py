"""The ridge `Solver`, which turns targets and parameters into a `RidgeProblem`."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.utils import check_random_state

from ..._inputs.targets import Targets
from ..._kernels.gram import Gram
from ..._kernels.gram_storage import StoragePolicy
from ..._runtime.runtime import Runtime
from ..base import GaussianProcessFit, Solution, Solver
from ..coding import OneVsRest
from .conjugate_gradients import compute_column_inner_products
from .dispatch import solve_ridge
from .nystrom import SAMPLE_ROWS_PER_LANDMARK
from .problem import Landmarks, RidgeProblem, compute_ridge

MAX_SHARED_ROWS = 10_000  # limit for stored matrices and for leave-one-out in a search


class RidgeSolver(Solver):
    """Kernel ridge regression on centered y. Classes are encoded as targets of 1 and -1."""

    coding = OneVsRest
    supports_multioutput = True
    is_offset_invariant = False
    has_bounded_coefficients = False

    def get_storage_policy(self, n_rows: int, is_shared: bool) -> StoragePolicy:
        should_store = is_shared and self._is_exact(n_rows)
        return StoragePolicy(MAX_SHARED_ROWS if should_store else 0, "float64", matrix_count=2)

    def solve(
        self,
        gram: Gram,
        targets: Targets,
        Cs: Sequence[float],
        runtime: Runtime,
        initial: Solution | None = None,
    ) -> list[Solution]:
        values, mean, std = targets.standardize_values()
        weights = targets.weights
        landmarks = None
        if self.n_landmarks and not self._is_exact(len(gram)):
            dataset = targets.distributed_dataset
            landmarks = Landmarks(
                self.n_landmarks,
                self._sample_rows(weights, initial),
                dataset and dataset.standardize_targets(mean, std, targets.limits),
            )
        problem = RidgeProblem(
            gram,
            values,
            weights,
            self.tol,
            self.max_iter,
            landmarks=landmarks,
            initial=initial and initial.restore_target_units(0 * mean, 1 / std),
        )
        solutions = []
        for solution, C in zip(solve_ridge(problem, Cs, runtime), Cs, strict=True):
            if solution.jitter:
                warnings.warn(
                    f"The kernel matrix is numerically singular at C={C:g}, so its diagonal "
                    f"was increased by a relative jitter of {solution.jitter:.0e}. "
                    "See jitter_.",
                    LinAlgWarning,
                    stacklevel=2,
                )
            process = None if landmarks else self._build_process(solution, problem, std, C)
            solution = solution._replace(gaussian_process=process)
            solutions.append(solution.restore_target_units(mean, std))
        return solutions

    def get_min_sample_size(self) -> int | None:
        return self.n_landmarks and SAMPLE_ROWS_PER_LANDMARK * self.n_landmarks

    def can_leave_one_out(self, n_rows: int) -> bool:
        return self._is_exact(n_rows) and n_rows <= MAX_SHARED_ROWS

    def predict_leave_one_out(
        self, gram: Gram, targets: Targets, Cs: Sequence[float], runtime: Runtime
    ) -> list[np.ndarray]:
        # With G the inverse of K + diag(ridge) and z the centered targets, the fit without
        # row i has the error (G z)[i] / G[i, i] on that row.
        values, mean, std = targets.standardize_values()
        n_rows = len(gram)
        weights = targets.weights[:, None]
        # The column of ones corrects for the intercept, which is the mean of the other rows.
        right_hand_sides = np.column_stack([values, np.ones(n_rows)])
        other_means = (targets.weights @ values - weights * values) / (weights.sum() - weights)
        problem = RidgeProblem(
            gram, right_hand_sides, targets.weights, self.tol, held_out_count=n_rows
        )
        outputs = []
        for solution in solve_ridge(problem, Cs, runtime):
            errors = solution.compute_held_out_errors()
            outputs.append(
                (values - errors[:, :-1] + other_means * errors[:, -1:]) * std + mean
            )
        return outputs

    def _is_exact(self, n_rows: int) -> bool:
        return self.n_landmarks is None or self.n_landmarks >= n_rows

    def _sample_rows(self, weights: np.ndarray, initial: Solution | None) -> np.ndarray:
        """Return the rows in a random order, weighted, after the landmarks of `initial`."""
        # Sorting by these keys samples rows without replacement, in proportion to weight.
        keys = check_random_state(self.random_state).exponential(size=len(weights)) / weights
        if initial:
            keys[initial.support] = np.arange(-len(initial.support), 0)
        return keys.argsort()

    def _build_process(
        self, solution: Solution, problem: RidgeProblem, target_std: np.ndarray, C: float
    ) -> GaussianProcessFit:
        """Return the Gaussian process of an exact solution for standardized targets."""
        n_rows = len(problem.targets)
        quadratic_form = compute_column_inner_products(problem.targets, solution.coefficients)
        variance = np.ones(len(quadratic_form))
        if self.scale:  # use the maximum-likelihood amplitude
            variance = np.maximum(quadratic_form / n_rows, 1e-300)
        prior_std = target_std * np.sqrt(variance)
        log_normalizer = n_rows * (math.log(2 * math.pi) + 2 * np.log(prior_std))
        ridge = compute_ridge(C * problem.weights, solution.dtype)
        squared_norm = (quadratic_form - ridge @ np.square(solution.coefficients)) / variance
        return GaussianProcessFit(
            ridge,
            prior_std,
            -float(np.sum(quadratic_form / variance + log_normalizer)) / 2,
            squared_norm if self.scale else None,
        )
