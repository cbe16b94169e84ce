"""Measurement of each cell's test error, cached on disk."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

from .._runtime.runtime import open_runtime
from .._utils.arrays import split_range
from .._utils.blas import limit_blas_threads
from .._utils.files import write_atomically
from ..datasets import Dataset
from ._data import LoadedDataset, sample_balanced_subset
from ._methods import ExperimentMethod
from ._result import Result
from ._svms import ArcCosineSVM, fit_svms, predict_svms
from ._tables import ExperimentCell

PREDICTION_BATCH_SIZE = 10_000  # Test rows per call; a pipeline stores all their features.


class Measurement(NamedTuple):
    """The fields of a `Result` that are expensive to compute, and are cached as JSON."""

    error: float
    validation_error: float | None
    train_rows: int
    settings: str
    seconds: float


def evaluate_cells(
    table: str,
    cells: Sequence[ExperimentCell],
    loaded_dataset: LoadedDataset,
    cache_directory: Path,
) -> Iterator[Result]:
    """Yield each cell's result, measuring only the cells not yet in `cache_directory`."""
    paths = {
        cell: cache_directory / _make_cache_file_name(cell, loaded_dataset) for cell in cells
    }
    measurements = {cell: _read_measurement(path) for cell, path in paths.items()}
    pending_svm_cells = [
        c for c in cells if isinstance(c.method, ArcCosineSVM) and not measurements[c]
    ]
    for cell in cells:
        if not measurements[cell]:
            group = pending_svm_cells if cell in pending_svm_cells else [cell]
            group_measurements = _measure_cells(group, loaded_dataset.dataset)
            for member, new_measurement in zip(group, group_measurements, strict=True):
                measurements[member] = new_measurement
                with write_atomically(paths[member]) as temporary_path:
                    temporary_path.write_text(json.dumps(new_measurement._asdict()))
        measurement = measurements[cell]
        assert measurement is not None
        yield _build_result(table, cell, loaded_dataset, measurement)


def _make_cache_file_name(cell: ExperimentCell, loaded_dataset: LoadedDataset) -> str:
    """Return a hash of all inputs of the measurement, so that different runs never collide."""
    cell_settings = cell.method, cell.subset_size, cell.n_subsets
    cache_key = version("mlkernel"), loaded_dataset.digest, *cell_settings
    return f"{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:32]}.json"


def _read_measurement(path: Path) -> Measurement | None:
    try:
        return Measurement(**json.loads(path.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):  # Missing or corrupted.
        return None


def _build_result(
    table: str, cell: ExperimentCell, loaded_dataset: LoadedDataset, measurement: Measurement
) -> Result:
    n_test = len(loaded_dataset.dataset.y_test)
    error_count = round(measurement.error / 100 * n_test)
    low, high = binomtest(error_count, n_test).proportion_ci(method="wilson")
    return Result(
        table=table,
        set=cell.dataset_name,
        data=loaded_dataset.origin,
        model=cell.model,
        degree=cell.degree,
        depth=cell.depth,
        low=_convert_to_percent(low),
        high=_convert_to_percent(high),
        published=cell.published_error,
        test_rows=n_test,
        **measurement._asdict(),
    )


def _measure_cells(cells: Sequence[ExperimentCell], dataset: Dataset) -> list[Measurement]:
    """Measure one cell, or several arc-cosine SVMs, dividing their elapsed time equally."""
    if not isinstance(first_method := cells[0].method, ArcCosineSVM):
        return [_measure_single_cell(cells[0], first_method, dataset)]
    start_time = time.perf_counter()
    X, y, X_test, y_test = dataset
    methods = [cell.method for cell in cells if isinstance(cell.method, ArcCosineSVM)]
    with open_runtime() as runtime, limit_blas_threads():
        tuned_svms = fit_svms(methods, X, y, runtime)
        predictions = predict_svms([tuned_svm.fit for tuned_svm in tuned_svms], X_test, runtime)
    seconds = round((time.perf_counter() - start_time) / len(cells), 2)
    return [
        Measurement(
            _convert_to_percent(np.mean(labels != y_test)),
            _convert_to_percent(1 - score),
            len(y),
            f"C={C:g}",
            seconds,
        )
        for (_, score, C), labels in zip(tuned_svms, predictions, strict=True)
    ]


def _measure_single_cell(
    cell: ExperimentCell, method: ExperimentMethod, dataset: Dataset
) -> Measurement:
    start_time = time.perf_counter()
    errors = []
    validation_errors = []
    settings = []
    for seed in range(cell.n_subsets):
        X, y, X_test, y_test = dataset
        if cell.subset_size:
            subset = sample_balanced_subset(y, cell.subset_size, seed)
            X = X[subset]
            y = y[subset]
        model, score, selected_settings = method.fit(X, y)
        batches = split_range(len(y_test), PREDICTION_BATCH_SIZE)
        predicted = np.concatenate([model.predict(X_test[batch]) for batch in batches])
        errors.append(np.mean(predicted != y_test))
        if score is not None:
            validation_errors.append(1 - score)
            settings.append(selected_settings)
    return Measurement(
        _convert_to_percent(np.mean(errors)),
        _convert_to_percent(np.mean(validation_errors)) if validation_errors else None,
        len(y),
        "; ".join(settings),
        round(time.perf_counter() - start_time, 2),
    )


def _convert_to_percent(fraction: float | np.floating) -> float:
    return round(100 * float(fraction), 3)
