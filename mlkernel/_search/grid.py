"""Parallel evaluation of configurations on folds, using threads or a cluster."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import r2_score

from .._inputs.checks import CheckedTrainingData
from .._inputs.duplicates import hash_rows
from .._inputs.input_maps import ScaledRows
from .._inputs.scaling import Scaling
from .._inputs.targets import Targets
from .._kernels.stack import Stack
from .._machine.fitting import build_grams
from .._machine.settings import ModelSettings
from .._machine.tuning import has_unresolved_gamma
from .._runtime.runtime import Runtime
from .._utils.arrays import get_row_width
from .fold_machine import FoldMachine, FoldPrediction
from .folds import Fold
from .paths import FoldPath, fill_missing_classes
from .plan import Configuration
from .results import FoldResult, ResultKey
from .scoring import SINGLE_METRIC_NAME, ScoringContext

# Limits on the held-out outputs that are retained for one configuration, over all folds.
MAX_RETAINED_ROWS = 10_000
MAX_RETAINED_ENTRIES = 2**17


class SearchGrid(NamedTuple):
    """The inputs required to score any configuration on any fold.

    Attributes
    ----------
    settings_by_solver : dict
        The `ModelSettings` shared by the configurations of each solver name.
    parameters, feature_attributes : dict
        The constructor parameters of a `FoldMachine`, and its attributes that describe X.
    scoring : ScoringContext or None
        None means accuracy or R^2.
    ranks : ndarray of shape (n_samples,)
        The result of `rank_rows`.
    """

    settings_by_solver: dict[str, ModelSettings]
    configurations: list[Configuration]
    folds: list[Fold]
    data: CheckedTrainingData
    targets: Targets
    parameters: dict[str, Any]
    feature_attributes: dict[str, object]
    scoring: ScoringContext | None
    ranks: np.ndarray

    def select_retained_rows(self, fold: Fold) -> np.ndarray:
        """Return the indices into `fold.test` of the rows whose outputs are retained."""
        rows = np.flatnonzero(np.isin(fold.test, self.targets.rows))
        n_columns = max(1, self.targets.n_classes)
        total_row_count = min(MAX_RETAINED_ROWS, MAX_RETAINED_ENTRIES // n_columns)
        max_row_count = total_row_count // len(self.folds)
        return rows[self.ranks[fold.test[rows]].argsort(kind="stable")[: max(1, max_row_count)]]


class SearchJob(NamedTuple):
    """Folds that share a scaling, and candidates of one solver.

    A candidate is a list of the indices of configurations that differ only in C.
    """

    fold_indices: list[int]
    candidates: list[list[int]]


def evaluate_grid(
    grid: SearchGrid, config_indices: Sequence[int], runtime: Runtime
) -> dict[ResultKey, FoldResult]:
    """Score the configurations `config_indices` on all folds of `grid`."""
    results: dict[ResultKey, FoldResult] = {}
    runtime = _reserve_held_out_memory(grid, runtime)
    jobs = _plan_jobs(grid, config_indices, runtime.parallelism)
    if runtime.cluster:
        runtime.run_jobs(
            _run_job,
            grid,
            jobs,
            lambda _, job_results: results.update(job_results),
            label="Searching",
        )
        return results
    work = 100.0 * len(config_indices) * len(grid.folds) * len(grid.targets) ** 2
    # Parallel jobs are more efficient than threads within one job, if they fit in memory.
    job_runtime = runtime.make_thread_runtime()
    if 2 * len(jobs) <= runtime.n_threads or not all(
        _can_store_matrices(grid, job, job_runtime) for job in jobs
    ):
        jobs = _plan_jobs(grid, config_indices, 1)
        job_runtime = runtime
        work = 0
    elif 2 * (len(jobs) % runtime.n_threads) <= runtime.n_threads:
        while len(jobs) % runtime.n_threads:  # in parallel, these would leave most threads idle
            results.update(_run_job(grid, jobs.pop(), runtime.disable_progress()))
    for job_results in runtime.map(
        partial(_run_job, grid, runtime=job_runtime.disable_progress()), jobs, work, "Searching"
    ):
        results.update(job_results)
    return results


def _plan_jobs(
    grid: SearchGrid, config_indices: Sequence[int], n_workers: int
) -> list[SearchJob]:
    """Split the work into jobs that occupy `n_workers`, with maximum sharing within a job."""

    def get_sort_key(config_index: int) -> tuple[str, list[str]]:
        # Sorting by this key makes stacks with a common prefix of layers adjacent.
        configuration = grid.configurations[config_index]
        return configuration.solver, list(map(repr, configuration.layers))

    candidates = [
        list(group)
        for _, group in groupby(sorted(config_indices, key=get_sort_key), get_sort_key)
    ]
    is_scaled = next(iter(grid.settings_by_solver.values())).scale
    is_scaled |= any(
        has_unresolved_gamma(grid.configurations[config_index].layers)
        for config_index in config_indices
    )
    fold_indices = range(len(grid.folds))
    fold_groups = [[fold] for fold in fold_indices] if is_scaled else [list(fold_indices)]
    solver_groups = [
        list(group)
        for _, group in groupby(candidates, lambda candidate: get_sort_key(candidate[0])[0])
    ]
    jobs = [
        SearchJob(fold_group, group) for group in solver_groups for fold_group in fold_groups
    ]
    unsplit_job_count = len(jobs) - len(jobs) % n_workers
    split_count = -(-n_workers // max(1, len(jobs) - unsplit_job_count))
    return jobs[:unsplit_job_count] + [
        SearchJob(job.fold_indices, job.candidates[split_index::split_count])
        for job in jobs[unsplit_job_count:]
        for split_index in range(min(split_count, len(job.candidates)))
    ]


def _collect_job_rows(grid: SearchGrid, job: SearchJob) -> np.ndarray:
    folds = [grid.folds[fold_index] for fold_index in job.fold_indices]
    return np.unique(
        np.concatenate([rows for fold in folds for rows in (fold.train.rows, fold.test)])
    )


def _can_store_matrices(grid: SearchGrid, job: SearchJob, runtime: Runtime) -> bool:
    """Return True if the matrices of `job` can be stored within the memory budget."""
    configuration = grid.configurations[job.candidates[0][0]]
    settings = grid.settings_by_solver[configuration.solver]
    X = grid.data.X
    rows = ScaledRows(X, Scaling(hasattr(X, "nnz")), _collect_job_rows(grid, job))
    stacks = [Stack(configuration.layers, settings.ntk, "float64")] * len(job.candidates)
    storage_policy = settings.solver.get_storage_policy(len(rows), is_shared=True)
    return storage_policy.should_store(stacks, rows, runtime)


def _run_job(grid: SearchGrid, job: SearchJob, runtime: Runtime) -> dict[ResultKey, FoldResult]:
    first_configurations = [grid.configurations[candidate[0]] for candidate in job.candidates]
    settings = grid.settings_by_solver[first_configurations[0].solver]
    fold = grid.folds[job.fold_indices[0]]
    layers = [configuration.layers for configuration in first_configurations]
    start_time = time.perf_counter()
    X = grid.data.X
    rows = _collect_job_rows(grid, job)
    grams = build_grams(
        settings, layers, X, fold.weights, fold.train, rows, runtime, is_shared=True
    )
    fold_scorers = {
        fold_index: _FoldScorer(grid, grid.folds[fold_index]) for fold_index in job.fold_indices
    }
    results: dict[ResultKey, FoldResult] = {}
    for candidate, gram in zip(job.candidates, grams, strict=True):
        Cs = sorted({grid.configurations[config_index].C for config_index in candidate})
        for fold_index, fold_scorer in fold_scorers.items():
            path = FoldPath(settings.solver, gram, fold_scorer.fold, Cs, runtime)
            for C_index, (fit, outputs) in enumerate(path.fit_and_predict()):
                prediction = FoldPrediction(path, C_index, fit, outputs, fold_scorer.hashes)
                for config_index in candidate:
                    if Cs[C_index] == grid.configurations[config_index].C:
                        result = fold_scorer(config_index, prediction)
                        results[config_index, fold_index] = result
    # The results of a job share their computation, so the fit time is divided equally.
    total_score_time = sum(result.score_time for result in results.values())
    total_fit_time = time.perf_counter() - start_time - total_score_time
    return {
        key: result._replace(fit_time=total_fit_time / len(results))
        for key, result in results.items()
    }


class _FoldScorer:
    """Computes a `FoldResult` from each prediction on one fold."""

    def __init__(self, grid: SearchGrid, fold: Fold) -> None:
        self.grid = grid
        self.fold = fold
        self.retained_indices = grid.select_retained_rows(fold)
        self.y = grid.data.y[fold.test]
        self.weights = grid.data.weights[fold.test]
        rows = grid.targets.rows
        weights = grid.targets.weights
        self.class_weighted_weights = np.bincount(rows, weights, len(grid.data.y))[fold.test]
        self.score_machine = (
            grid.scoring.make_score_function(fold.test) if grid.scoring else None
        )
        self.hashes = hash_rows(grid.data.X[fold.test]) if grid.scoring else np.zeros(0)

    def __call__(self, config_index: int, prediction: FoldPrediction) -> FoldResult:
        start_time = time.perf_counter()
        grid = self.grid
        path, _, fit, outputs, _ = prediction
        retained_outputs = outputs[self.retained_indices]
        weighted_score = np.nan
        if path.coding:
            retained_outputs = fill_missing_classes(
                path.compute_log_odds(retained_outputs), self.fold, grid.targets
            )
            retained_outputs = retained_outputs.clip(-1e30, 1e30).astype(np.float32)
        if self.score_machine:
            parameters = grid.parameters | grid.configurations[config_index].parameters
            machine = FoldMachine(**parameters)
            machine.set_fitted_state(prediction, grid.feature_attributes)
            scores = self.score_machine(machine)
        elif path.coding:
            classes = np.asarray(self.fold.train.classes)
            is_correct = classes[path.coding.predict_labels(outputs)] == self.y
            scores = {SINGLE_METRIC_NAME: float(np.average(is_correct, weights=self.weights))}
            total_weight = self.class_weighted_weights.sum() or 1
            weighted_score = float(is_correct @ self.class_weighted_weights / total_weight)
        else:
            weighted_score = r2_score(
                self.y.reshape(outputs.shape), outputs, sample_weight=self.weights
            )
            scores = {SINGLE_METRIC_NAME: float(weighted_score)}
        converged = fit is None or fit.solution.converged
        score_time = time.perf_counter() - start_time
        return FoldResult(scores, weighted_score, retained_outputs, converged, score_time)


def _reserve_held_out_memory(grid: SearchGrid, runtime: Runtime) -> Runtime:
    """Reserve memory for the folds, the retained outputs and one fold's test rows."""
    targets = grid.targets
    n_rows = len(grid.data.y)
    n_outputs = n_retained_columns = targets.n_classes or targets.values.shape[1]
    if targets.n_classes:
        n_outputs = max(
            settings.solver.coding(n_retained_columns).n_outputs
            for settings in grid.settings_by_solver.values()
        )
    retained_rows = min(n_rows, MAX_RETAINED_ROWS)
    retained_entries = min(n_retained_columns * retained_rows, MAX_RETAINED_ENTRIES)
    max_test_rows = max(len(fold.test) for fold in grid.folds)
    size_bytes = 40 * n_rows * len(grid.folds)
    size_bytes += 8 * len(grid.configurations) * retained_entries
    size_bytes += 16 * (get_row_width(grid.data.X) + n_outputs) * max_test_rows
    return runtime.reserve_memory(
        size_bytes, "Storing the test folds", ", or use smaller test folds"
    )
