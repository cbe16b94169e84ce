"""Predicting and scoring a Dask collection without moving its partitions."""

from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import accuracy_score

from .._inputs.partitions import (
    align_partitions,
    get_partitions,
    make_misalignment_error,
    take_rows,
)
from .._inputs.sources import DaskSource
from .._inputs.target_values import check_target
from .._inputs.weights import check_weights

if TYPE_CHECKING:
    from dask.delayed import Delayed


def _make_delayed_model(machine: BaseEstimator) -> "Delayed":
    """Return a copy of `machine` as one task graph node, unaffected by a later fit."""
    from dask import delayed

    # Dask runs one task per thread, so each task uses one core.
    return delayed(copy(machine).set_params(n_jobs=1, verbose=False), traverse=False)


def predict_lazily(
    machine: BaseEstimator, method: str, source: DaskSource, *arguments: object
) -> Any:
    """Return a method's outputs as Dask arrays, with a chunk for each partition of `source`."""
    import dask.array
    from dask import delayed

    model = _make_delayed_model(machine)
    X = source.X
    partitions = get_partitions(X)
    # Predicting one row gives the output shapes and dtypes, and validates X eagerly.
    for partition in partitions:
        meta_task = delayed(_infer_output_meta)(model, method, partition, arguments)
        if empty_outputs := meta_task.compute():
            break
    else:
        raise ValueError("X is empty: it has 0 samples.")
    results = [
        delayed(_predict_partition)(model, method, partition, arguments, empty_outputs)
        for partition in partitions
    ]
    row_counts = X.chunks[0] if hasattr(X, "chunks") else [np.nan] * len(partitions)
    arrays = [
        dask.array.concatenate(
            [
                dask.array.from_delayed(result[k], (row_count, *meta.shape[1:]), meta=meta)
                for result, row_count in zip(results, row_counts, strict=True)
            ]
        )
        for k, meta in enumerate(empty_outputs)
    ]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _infer_output_meta(
    machine: BaseEstimator, method: str, X: Any, arguments: tuple[object, ...]
) -> list[np.ndarray]:
    """Return each output with zero rows, or an empty list if the partition X is empty."""
    first_row = take_rows(X, np.arange(min(1, X.shape[0])))
    outputs = _predict_partition(machine, method, first_row, arguments, [])
    return [output[:0] for output in outputs]


def _predict_partition(
    machine: BaseEstimator,
    method: str,
    X: Any,
    arguments: tuple[object, ...],
    empty_outputs: list[np.ndarray],
) -> list[np.ndarray]:
    if not X.shape[0]:
        return empty_outputs
    outputs = getattr(machine, method)(X, *arguments)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def score_partitions(
    machine: BaseEstimator, source: DaskSource, y: Any, sample_weight: Any
) -> float:
    """Return the accuracy or R^2 over all partitions, from per-partition statistics."""
    import dask

    model = _make_delayed_model(machine)
    tasks = [
        dask.delayed(_compute_partition_statistics)(model, *partition)
        for partition in align_partitions(source.X, y, sample_weight)
    ]
    statistics = [result for result in dask.compute(*tasks) if result]
    if not statistics:
        raise ValueError("X is empty, or sample_weight is all zero.")
    weights, *means = map(np.array, zip(*statistics, strict=True))
    fractions = weights / weights.sum()
    if is_classifier(machine):
        return float(fractions @ means[0])
    squared_errors, target_means, variances = means
    errors = fractions @ squared_errors
    variance = fractions @ (variances + (target_means - fractions @ target_means) ** 2)
    # As in scikit-learn, a constant target scores 1 if predicted exactly, and otherwise 0.
    unexplained = np.divide(errors, variance, out=np.sign(errors), where=variance > 0)
    return float(1 - unexplained.mean())


def _compute_partition_statistics(
    machine: BaseEstimator, X: Any, y: Any, weights: Any
) -> list[np.ndarray | float]:
    """Return a partition's weight and accuracy, or weight, squared error, mean and variance."""
    if X.shape[0] != len(y):
        raise make_misalignment_error("y")
    if not (len(y) and (weights := check_weights(weights, len(y), allow_all_zero=True)).any()):
        return []
    predicted = machine.predict(X)
    fractions = weights / weights.sum()
    if is_classifier(machine):
        return [weights.sum(), accuracy_score(y, predicted, sample_weight=weights)]
    y = check_target(y, is_numeric=True, allow_multi_output=True).reshape(len(y), -1)
    target_mean = fractions @ y
    errors = y - predicted.reshape(y.shape)
    variance = fractions @ (y - target_mean) ** 2
    return [weights.sum(), fractions @ errors**2, target_mean, variance]
