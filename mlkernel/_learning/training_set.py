"""The training data of `LearnedKernelMachine`, and the representations derived from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._inputs.duplicates import shuffle_rows
from .._inputs.input_maps import ScaledRows
from .._inputs.table import Features
from .._inputs.targets import Targets
from .._kernels.gram import Gram
from .._kernels.stack import Stack
from .._layers import Layer
from .._machine.weighted_sum import FittedFunction
from .._runtime.runtime import Runtime
from .._solvers.ridge.problem import RidgeProblem
from .columns import MAX_SPARSE_COLUMN_COUNT, ColumnEncoder, EncodedRows, fit_column_encoder
from .gradients import MIN_RIDGE, TrainingBatch, build_kernel_table, compute_row_ridges
from .metric import Metric, build_metric_stack
from .optimizer import BATCH_SIZE, MetricOptimizer
from .ridge_problem import build_problem
from .trend import Trend, fit_trend

# The limits on the sample that batches are drawn from
MAX_SAMPLE_ROW_COUNT = 30_000
MAX_SAMPLE_ENTRY_COUNT = 4e6
MIN_SAMPLE_ROW_COUNT = 6000


class ModelComponents(NamedTuple):
    """A weighted sum of functions that fit `TrainingSet.values`.

    Attributes
    ----------
    functions, weights : list of FittedFunction, ndarray
        The terms of the sum.
    optimizers : list of MetricOptimizer
        One per learned metric. The first one's metric is used for neighbor distances.
    held_out, errors : ndarray
        The indices of the held-out rows, and their errors under fits that excluded them.
    """

    functions: list[FittedFunction]
    weights: np.ndarray
    optimizers: list[MetricOptimizer]
    held_out: np.ndarray
    errors: np.ndarray


def shuffle_distinct_rows(X: Features, targets: Targets, rng: np.random.Generator) -> Targets:
    """Shuffle `targets`, whose duplicates are already merged, and scale the mean weight to 1.

    The model is then invariant to row order, and to expressing a weight as repeated rows.
    """
    shuffled = targets[shuffle_rows(X, targets, rng)]
    return replace(shuffled, weights=shuffled.weights / shuffled.weights.mean())


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Rows from `shuffle_distinct_rows`. Derived representations are computed lazily.

    Attributes
    ----------
    X, targets : Features, Targets
        The inputs, and the targets, weights and indices of the training rows.
    groups : ndarray of shape (len(targets),) or None
        Integer labels. The rows of a group are held out together.
    layers : tuple of Layer
        The layers after the metric.
    """

    X: Features
    targets: Targets
    groups: np.ndarray | None
    layers: tuple[Layer, ...]

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def standardized_targets(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The standardized targets, their mean, and their scale (1 for classification)."""
        values, mean, target_std = self.targets.standardize_values()
        if self.targets.n_classes:
            return values * target_std, mean, 1.0
        return values, mean, float(target_std[0])

    @cached_property
    def trend(self) -> Trend | None:
        """The linear trend of the standardized regression targets, or None."""
        if self.targets.n_classes:
            return None
        sample_targets = self.targets[: self.n_sampled]
        values = self.standardized_targets[0][: self.n_sampled, 0]
        return fit_trend(
            self.X,
            sample_targets.rows,
            self.encoder,
            self._encoded_sample,
            values,
            sample_targets.weights,
        )

    @cached_property
    def values(self) -> np.ndarray:
        """The values that the kernel models fit: the standardized targets minus the trend."""
        if self.trend is None:
            return self.standardized_targets[0]
        return (
            self.standardized_targets[0] - self.trend.compute_values(self.X)[self.targets.rows]
        )

    @cached_property
    def n_sampled(self) -> int:
        """The number of leading rows from which the metric is learned."""
        row_limit = int(MAX_SAMPLE_ENTRY_COUNT / min(self.X.shape[1], MAX_SPARSE_COLUMN_COUNT))
        return min(len(self), MAX_SAMPLE_ROW_COUNT, max(MIN_SAMPLE_ROW_COUNT, row_limit))

    @cached_property
    def encoder(self) -> ColumnEncoder:
        """The column encoder fitted to the training rows."""
        weights = np.bincount(self.targets.rows, minlength=self.X.shape[0]).astype(np.float64)
        return fit_column_encoder(self.X, weights, self.targets.rows[: self.n_sampled])

    @cached_property
    def sample(self) -> TrainingBatch:
        """The rows from which batches are drawn."""
        sample_targets = self.targets[: self.n_sampled]
        return TrainingBatch(
            self._encoded_sample,
            self.values[: self.n_sampled].astype(np.float32),
            sample_targets.weights.astype(np.float32),
            sample_targets.build_target_matrix().astype(np.float32)
            if sample_targets.n_classes
            else None,
            None if self.groups is None else self.groups[: self.n_sampled],
        )

    @cached_property
    def stack(self) -> Stack:
        """The layers after the metric; float64 for a single batch, where it is cheap."""
        return build_metric_stack(
            self.layers, "float32" if len(self) > BATCH_SIZE else "float64"
        )

    @cached_property
    def kernel_table(self) -> np.ndarray:
        """The stack's kernel as a function of the distance."""
        return build_kernel_table(self.stack)

    def assign_folds(self, fold_count: int) -> np.ndarray:
        """Return each row's fold. Groups are not split, so there may be fewer folds."""
        if self.groups is None:
            return np.arange(len(self)) % fold_count
        _, first_indices, inverse = np.unique(
            self.groups, return_index=True, return_inverse=True
        )
        return first_indices.argsort().argsort()[inverse] % fold_count

    def make_problem(self, metric: Metric, ridge: float, runtime: Runtime) -> RidgeProblem:
        """Return the ridge problem of all the rows under a metric."""
        gram = Gram(self.stack, ScaledRows(self.X, metric, self.targets.rows), runtime.backend)
        return build_problem(
            gram, self.values, compute_row_ridges(ridge, self.targets.weights) + MIN_RIDGE
        )

    @cached_property
    def _encoded_sample(self) -> EncodedRows:
        return self.encoder.encode_rows(self.X, self.targets.rows[: self.n_sampled])
