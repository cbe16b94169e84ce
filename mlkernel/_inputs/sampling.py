"""Drawing the in-memory sample of a large Dask collection, for a `DistributedDataset`."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from .checks import CheckedTrainingData, check_training_data
from .distributed_dataset import DistributedDataset, PartitionReader, compute_sample_size
from .partitions import (
    Partition,
    align_partitions,
    concatenate_partitions,
    make_misalignment_error,
    take_rows,
)
from .sources import DaskSource, RowSource, open_in_memory_source
from .targets import ClassWeight, encode_targets, find_classes
from .weights import compute_count_degree, count_integer_weights


class _PartitionSummary(NamedTuple):
    """A partition's counts of all, weighted and integer-weighted rows, and weight per class."""

    n_rows: int
    n_weighted: int
    n_integer_weights: int
    class_totals: dict[object, float]


def sample_training_data(
    estimator: BaseEstimator,
    source: RowSource,
    y: Any,
    sample_weight: Any,
    allow_raw: bool,
    min_row_count: int | None,
) -> tuple[CheckedTrainingData, DistributedDataset | None]:
    """Apply `check_training_data`, but to only a sample of a large Dask collection.

    The sample has at least `min_row_count` rows. None means that the fit needs all rows.
    """
    is_dask_matrix = isinstance(source, DaskSource) and source.X.ndim == 2
    if min_row_count is None or y is None or not is_dask_matrix:
        return check_training_data(estimator, source, y, sample_weight, allow_raw), None
    import dask

    tags = estimator.__sklearn_tags__()
    partitions = align_partitions(source.X, y, sample_weight)
    reader = PartitionReader(tags.estimator_type == "regressor", tags.target_tags.multi_output)
    summarize = dask.delayed(_summarize_partition)
    summaries = dask.compute(*(summarize(reader, *partition[1:]) for partition in partitions))
    n_rows = sum(summary.n_weighted for summary in summaries)
    sample_size = compute_sample_size(source.X.shape[1], min_row_count)
    if n_rows <= sample_size:
        return check_training_data(estimator, source, y, sample_weight, allow_raw), None

    seed = check_random_state(estimator.random_state).randint(2**31 - 1)
    X, y, weights, sample_indices = _draw_sample(
        partitions, summaries, reader, sample_size / n_rows, seed
    )
    data = check_training_data(estimator, open_in_memory_source(X), y, weights, allow_raw)
    reader, total_weight = _fit_reader_weights(
        reader, summaries, estimator.class_weight, normalize=allow_raw
    )
    reader = replace(reader, schema=getattr(estimator, "_schema", None))
    weighted_partitions = [
        partition
        for partition, summary in zip(partitions, summaries, strict=True)
        if summary.n_weighted
    ]
    return data, DistributedDataset(
        weighted_partitions, reader, sample_indices, n_rows, total_weight
    )


def _summarize_partition(reader: PartitionReader, y: Any, weights: Any) -> _PartitionSummary:
    y, weights = reader.check_targets(y, weights)
    rows = np.flatnonzero(weights)
    class_totals: dict[object, float] = {None: weights.sum()} if reader.is_numeric else {}
    if len(rows) and not reader.is_numeric:
        classes, labels = find_classes(y[rows], reject_regression=False)
        class_totals = dict(zip(classes, np.bincount(labels, weights[rows]), strict=True))
    return _PartitionSummary(len(y), len(rows), count_integer_weights(weights), class_totals)


def _draw_sample(
    partitions: list[Partition],
    summaries: list[_PartitionSummary],
    reader: PartitionReader,
    sample_fraction: float,
    seed: int,
) -> list[Any]:
    """Return X, y, the weights and the row indices of a sample that contains every class."""
    import dask

    seen_labels: set[object] = {None}  # the key of all rows in a regression
    tasks = []
    row_offset = 0
    for partition, summary in zip(partitions, summaries, strict=True):
        # Select by label, not index: a shuffled partition's row order differs between runs.
        required_labels = [label for label in summary.class_totals if label not in seen_labels]
        seen_labels.update(required_labels)
        tasks.append(
            dask.delayed(_sample_partition)(
                reader, *partition, sample_fraction, required_labels, seed, row_offset
            )
        )
        row_offset += summary.n_rows
    samples = [sample for sample in dask.compute(*tasks) if len(sample[-1])]
    return [concatenate_partitions(list(arrays)) for arrays in zip(*samples, strict=True)]


def _sample_partition(
    reader: PartitionReader,
    X: Any,
    y: Any,
    weights: Any,
    sample_fraction: float,
    required_labels: list[object],
    seed: int,
    row_offset: int,
) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    if X.shape[0] != len(y):
        raise make_misalignment_error("y")
    y, weights = reader.check_targets(y, weights)
    rows = np.flatnonzero(weights)
    sample_size = int(np.ceil(sample_fraction * len(rows)))
    sampled_rows = np.random.default_rng([seed, row_offset]).permutation(rows)[:sample_size]
    first_rows = np.array([rows[y[rows] == label][0] for label in required_labels], np.intp)
    rows = np.union1d(sampled_rows, first_rows)
    return take_rows(X, rows), y[rows], weights[rows], row_offset + rows


def _fit_reader_weights(
    reader: PartitionReader,
    summaries: list[_PartitionSummary],
    class_weight: ClassWeight,
    normalize: bool,
) -> tuple[PartitionReader, float]:
    """Return a reader that weights rows as an in-memory fit would, and the total weight."""
    class_totals: dict[object, float] = {}
    for summary in summaries:
        for label, total in summary.class_totals.items():
            class_totals[label] = class_totals.get(label, 0) + total
    weights = np.array(list(class_totals.values()))
    if normalize:
        row_count = sum(summary.n_weighted for summary in summaries)
        integer_count = sum(summary.n_integer_weights for summary in summaries)
        mean_weight = weights.sum() / row_count
        count_degree = compute_count_degree(row_count, integer_count, mean_weight)
        reader = replace(reader, weight_scale=mean_weight ** (count_degree - 1))
    if reader.is_numeric:
        return reader, reader.weight_scale * weights.sum()
    # Represent each class by one row that has the total weight of the class.
    class_targets = encode_targets(
        np.array(list(class_totals)), weights, "classification", class_weight
    )
    factors = np.bincount(
        class_targets.values, class_targets.weights / weights[class_targets.rows]
    )
    reader = replace(reader, classes=class_targets.classes, class_factors=factors)
    return reader, reader.weight_scale * class_targets.weights.sum()
