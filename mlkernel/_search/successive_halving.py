"""Successive halving for the default search: prune candidates on growing row samples."""

from dataclasses import replace

import numpy as np

from .._runtime.runtime import Runtime
from .._solvers.svm.solver import SvmSolver
from .folds import TrainTestSplit, make_folds
from .grid import SearchGrid, evaluate_grid
from .selection import HeldOutPredictions, compute_standard_errors, find_preferred_index

INITIAL_SAMPLE_SIZE = 800  # training rows in the first stage
SAMPLE_GROWTH_FACTOR = 3  # the ratio of the training rows in consecutive stages
MAX_CANDIDATES = 3  # (stack, solver) pairs that remain after the first stage
# A candidate is pruned if its loss exceeds the best loss by both of these margins.
PRUNING_STANDARD_ERRORS = 2.0
PRUNING_RELATIVE_THRESHOLD = 0.15


def select_candidates(
    grid: SearchGrid, duplicate_ids: np.ndarray, runtime: Runtime
) -> list[int]:
    """Return the indices of the configurations to score on all folds."""
    remaining_indices = list(range(len(grid.configurations)))
    sample_sizes = [INITIAL_SAMPLE_SIZE]
    if len(grid.folds) < 3 or len(grid.folds[0].train) < 1.5 * INITIAL_SAMPLE_SIZE:
        return remaining_indices
    while 2 * SAMPLE_GROWTH_FACTOR * sample_sizes[-1] < len(grid.folds[0].train):
        sample_sizes.append(SAMPLE_GROWTH_FACTOR * sample_sizes[-1])
    shared_settings = next(iter(grid.settings_by_solver.values()))
    # Ridge ranks a rare, noisy class as well as the SVM's balanced refit, so samples skip it.
    solvers = {
        name: replace(
            settings, solver=replace(settings.solver, should_balance_rare_class=False)
        )
        for name, settings in grid.settings_by_solver.items()
        if isinstance(settings.solver, SvmSolver) and len(grid.settings_by_solver) > 1
    }
    for stage, sample_size in enumerate(sample_sizes):
        folds = make_folds(
            [_sample_split(grid, duplicate_ids, sample_size)],
            shared_settings,
            grid.data,
            grid.targets,
        )
        stage_grid = grid._replace(
            folds=folds, settings_by_solver=grid.settings_by_solver | solvers
        )
        results = evaluate_grid(stage_grid, remaining_indices, runtime)
        losses = HeldOutPredictions(stage_grid, results).compute_losses(remaining_indices)
        is_last_stage = sample_size == sample_sizes[-1]
        max_candidates = MAX_CANDIDATES if stage == 0 else 1 if is_last_stage else 2
        remaining_indices = _prune_candidates(grid, remaining_indices, losses, max_candidates)
    return remaining_indices


def _sample_split(
    grid: SearchGrid, duplicate_ids: np.ndarray, sample_size: int
) -> TrainTestSplit:
    """Return a training sample from the first fold that includes every class, and test rows."""
    train, test, *_ = grid.folds[0]
    train = train[np.isin(train.rows, grid.targets.rows)]  # the fold may include an outlier
    train = train[grid.ranks[train.rows].argsort()]
    is_sampled = np.arange(len(train)) < sample_size
    if train.n_classes:
        is_sampled[np.unique(train.values, return_index=True)[1]] = True
    # Unsampled training rows can be test rows too, unless they duplicate a sampled row.
    train_duplicate_ids = duplicate_ids[grid.targets.rows.searchsorted(train.rows)]
    unused_rows = train.rows[~np.isin(train_duplicate_ids, train_duplicate_ids[is_sampled])]
    test = np.r_[test[grid.ranks[test].argsort()], unused_rows]
    test_size = sample_size + INITIAL_SAMPLE_SIZE
    return np.sort(train.rows[is_sampled]), np.sort(test[:test_size])


def _prune_candidates(
    grid: SearchGrid, remaining_indices: list[int], losses: np.ndarray, max_candidates: int
) -> list[int]:
    """Return the configurations of the best candidates with C within 4x of their best C."""
    mean_losses = losses.mean(axis=1)
    best_C_by_candidate = dict[tuple[object, ...], float]()
    best_index = mean_losses.argmin()
    loss_standard_errors = compute_standard_errors(losses)
    preferred_index = find_preferred_index(grid, remaining_indices, losses)
    pruning_margins = np.maximum(
        PRUNING_STANDARD_ERRORS * loss_standard_errors,
        PRUNING_RELATIVE_THRESHOLD * mean_losses[best_index],
    )
    for loss_index in [preferred_index, *mean_losses.argsort(kind="stable")]:
        configuration = grid.configurations[remaining_indices[loss_index]]
        # The nearly linear model is cheap, and a small sample cannot show that it suffices.
        can_add_candidate = len(best_C_by_candidate) < max_candidates or (
            max_candidates > 1 and configuration.is_nearly_linear
        )
        max_loss = mean_losses[best_index] + pruning_margins[loss_index]
        if can_add_candidate and mean_losses[loss_index] <= max_loss:
            candidate = configuration.solver, configuration.layers
            best_C_by_candidate.setdefault(candidate, configuration.C)
    kept_indices = []
    for config_index, configuration in enumerate(grid.configurations):
        best_C = best_C_by_candidate.get((configuration.solver, configuration.layers), np.inf)
        if 1 / 4 <= configuration.C / best_C <= 4:
            kept_indices.append(config_index)
    return kept_indices
