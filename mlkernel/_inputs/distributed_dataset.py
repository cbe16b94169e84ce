"""Training data that stays in its Dask partitions, with only a sample loaded into memory.

The sample determines the column types, the scaling and the landmarks. All rows then contribute
to sums that the workers compute, and only the totals are transferred.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._runtime.runtime import Runtime
from .._runtime.shards import Shared
from .frames import read_table
from .partitions import Partition, make_misalignment_error
from .schema import Schema
from .sources import open_in_memory_source
from .table import Features
from .target_values import TargetLimits, build_target_matrix, check_target
from .weights import check_weights

SAMPLE_CELL_COUNT = 2e6
MIN_SAMPLE_ROW_COUNT = 10_000
MAX_SAMPLE_ROW_COUNT = 100_000
FAN_IN = 8  # the number of terms that one task of the tree reduction adds


class PartitionRows(NamedTuple):
    """A partition's X, and the indices, standardized targets and weights of weighted rows."""

    X: Features
    indices: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class PartitionReader:
    """Converts a partition with the schema and target encoding of the sample.

    Attributes
    ----------
    is_numeric, allows_multi_output : bool
        Whether y is a regression target, and whether it may have several columns.
    schema : Schema or None
        The schema of the sample; None if X must be numeric, without missing values.
    classes, class_factors : ndarray or None
        The labels with positive weight, and their class weights.
    weight_scale : float
        Multiplies the sample weights.
    mean, std : ndarray or float
        The targets are standardized as ``(targets - mean) / std``.
    limits : TargetLimits or None
        The target limits of the sample.
    offset : callable or None
        A function of X, whose result is subtracted from the standardized targets.
    """

    is_numeric: bool
    allows_multi_output: bool
    schema: Schema | None = None
    classes: np.ndarray | None = None
    class_factors: np.ndarray | None = None
    weight_scale: float = 1.0
    mean: np.ndarray | float = 0.0
    std: np.ndarray | float = 1.0
    limits: TargetLimits | None = None
    offset: Callable[[Features], np.ndarray] | None = None

    def check_targets(self, y: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return a partition's validated y and weights. It may be empty or have zero weight."""
        if weights is not None and len(weights) != len(y):
            raise make_misalignment_error("sample_weight")
        if not len(y):
            return np.asarray(y), np.zeros(0)
        weights = check_weights(weights, len(y), allow_all_zero=True)
        return check_target(y, self.is_numeric, self.allows_multi_output), weights

    def read_partition(self, X: Any, y: Any, weights: Any) -> PartitionRows:
        """Convert a computed partition whose total weight is positive."""
        y, weights = self.check_targets(y, weights)
        source = open_in_memory_source(X)
        if self.schema and source.is_frame:
            X = read_table(X, self.schema, np.inf)
        else:
            X = source.read_matrix(allow_missing=self.schema is not None)
        values = y.reshape(len(y), -1)
        if self.classes is not None and self.class_factors is not None:
            values = np.minimum(self.classes.searchsorted(y), len(self.classes) - 1)
            weights = weights * self.class_factors[values] * (self.classes[values] == y)
        rows = np.flatnonzero(weights)
        values = values[rows]
        if self.limits:
            values, has_valid_target = self.limits.replace_outliers(values)
            values = values[has_valid_target]
            rows = rows[has_valid_target]
        targets = (
            build_target_matrix(values, self.classes, self.limits) - self.mean
        ) / self.std
        if self.offset:
            targets -= self.offset(X)[rows]
        return PartitionRows(X, rows, targets, self.weight_scale * weights[rows])


@dataclass(frozen=True, eq=False)
class DistributedDataset:
    """All training rows of a Dask collection, of which the rows in memory are a sample.

    Attributes
    ----------
    partitions : list of Partition
        The partitions with positive weight.
    reader : PartitionReader
        Converts a computed partition to numeric arrays.
    sample_indices : ndarray
        The indices of the sample's rows among all rows.
    n_rows, total_weight : int, float
        The count and the total weight of the rows with positive weight.
    """

    partitions: list[Partition]
    reader: PartitionReader
    sample_indices: np.ndarray
    n_rows: int
    total_weight: float

    def standardize_targets(
        self,
        mean: np.ndarray,
        std: np.ndarray | float,
        limits: TargetLimits | None,
        offset: Callable[[Features], np.ndarray] | None = None,
    ) -> "DistributedDataset":
        """Return a copy whose `reader` has this `mean`, `std`, `limits` and `offset`."""
        reader = replace(self.reader, mean=mean, std=std, limits=limits, offset=offset)
        return replace(self, reader=reader)

    def sum_over_partitions(
        self,
        function: Callable[[Shared, PartitionRows, Runtime], np.ndarray],
        shared: Shared,
        runtime: Runtime,
    ) -> np.ndarray:
        """Return the sum of ``function(shared, rows, runtime)`` over the partitions."""
        from dask import delayed

        task = runtime.make_dask_task(function)
        context = delayed(_PartitionTaskContext(task, shared, self.reader), traverse=False)
        compute_term = delayed(_compute_partition_term)
        terms = [compute_term(context, *partition) for partition in self.partitions]
        while len(terms) > 1:
            terms = [delayed(sum)(terms[k : k + FAN_IN]) for k in range(0, len(terms), FAN_IN)]
        return np.asarray(terms[0].compute())


@dataclass(frozen=True, eq=False)
class _PartitionTaskContext:
    task: Callable[[Any, PartitionRows], np.ndarray]
    shared: object
    reader: PartitionReader


def _compute_partition_term(
    context: _PartitionTaskContext, X: Any, y: Any, weights: Any
) -> np.ndarray | float:
    rows = context.reader.read_partition(X, y, weights)
    return context.task(context.shared, rows) if len(rows.indices) else 0.0


def compute_sample_size(n_columns: int, min_row_count: int) -> float:
    """Return the number of rows to load into memory, which is at least `min_row_count`."""
    row_count = SAMPLE_CELL_COUNT / n_columns
    return max(min_row_count, np.clip(row_count, MIN_SAMPLE_ROW_COUNT, MAX_SAMPLE_ROW_COUNT))
