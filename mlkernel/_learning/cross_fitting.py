"""An ensemble of metrics and fixed kernels, for small samples that one metric would overfit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._layers import parse_layers
from .._machine.tuning import build_fixed_gram
from .._machine.weighted_sum import FittedFunction
from .._runtime.runtime import Runtime
from .._solvers.ridge.problem import RidgeProblem
from .blending import fit_blend_weights
from .gradients import compute_row_ridges
from .optimizer import MAX_PROJECTED_COLUMN_COUNT, PROJECTION_RANK, MetricOptimizer
from .ridge_problem import build_problem, predict_split, solve_problem
from .screening import select_columns
from .training_set import ModelComponents, TrainingSet

MEMBER_ITERATION_COUNT = 30
MEMBER_RANKS = (0, PROJECTION_RANK, 0, PROJECTION_RANK)  # the projection rank of each member
FIXED_LAYERS = parse_layers([2, 2, 2, 0])
FIXED_RIDGES = (1.0, 0.03)
MIN_ROWS_PER_COLUMN = 4  # with fewer, a second ensemble is trained on selected columns only


class _BlendCandidate(NamedTuple):
    """Functions to average, and each row's held-out error under one of them."""

    functions: list[FittedFunction]
    errors: np.ndarray
    optimizers: list[MetricOptimizer]


def fit_ensemble(
    data: TrainingSet, rng: np.random.Generator, runtime: Runtime
) -> ModelComponents:
    """Learn one metric per fold, excluding that fold, and blend them with fixed kernels.

    Each ridge problem is solved on all rows. A row's held-out error comes from the member whose
    metric was learned without it.
    """
    folds = data.assign_folds(len(MEMBER_RANKS))
    candidates = [_fit_members(data, folds, False, rng, runtime)]
    column_count = len(data.encoder.source_columns)
    if column_count > min(
        MAX_PROJECTED_COLUMN_COUNT, max(len(data) / MIN_ROWS_PER_COLUMN, PROJECTION_RANK)
    ):
        candidates.append(_fit_members(data, folds, True, rng, runtime))
        candidates.sort(
            key=lambda entry: data.targets.weights @ np.square(entry.errors).sum(axis=1)
        )
    fixed_kernel_gram = build_fixed_gram(
        data.X, data.targets.rows, FIXED_LAYERS, data.stack.dtype, runtime.backend
    )
    for ridge in FIXED_RIDGES:
        problem = build_problem(
            fixed_kernel_gram, data.values, compute_row_ridges(ridge, data.targets.weights)
        )
        function, errors = _solve_with_errors(
            problem, data, folds, range(len(MEMBER_RANKS)), runtime.disable_progress()
        )
        candidates.append(_BlendCandidate([function], errors, []))
    outputs = data.values[..., None] - np.stack([entry.errors for entry in candidates], axis=-1)
    blend_weights = fit_blend_weights(
        outputs, data.values, data.standardized_targets[1], data.targets
    )
    functions = []
    weights = []
    for candidate, blend_weight in zip(candidates, blend_weights, strict=True):
        if blend_weight:
            functions += candidate.functions
            weights += [blend_weight / len(candidate.functions)] * len(candidate.functions)
    errors = data.values - outputs @ blend_weights
    return ModelComponents(
        functions, np.array(weights), candidates[0].optimizers, np.arange(len(data)), errors
    )


def _fit_members(
    data: TrainingSet,
    folds: np.ndarray,
    is_screened: bool,
    rng: np.random.Generator,
    runtime: Runtime,
) -> _BlendCandidate:
    """Learn one metric per held-out fold. If `is_screened`, each first selects its columns."""
    kernel_table = data.kernel_table
    sample = data.sample
    member_rngs = rng.spawn(len(MEMBER_RANKS))
    quiet_runtime = runtime.disable_progress()

    def learn_metric(member: int) -> MetricOptimizer:
        batch = sample.select_rows(
            np.flatnonzero((folds != member) | (len(data) < 2 * len(MEMBER_RANKS)))
        )
        encoder = data.encoder
        if is_screened:
            selected = select_columns(batch)
            encoder = encoder.select_columns(selected)
            batch = batch._replace(encoded_rows=batch.encoded_rows.select_columns(selected))
        optimizer = MetricOptimizer(encoder, batch, MEMBER_RANKS[member], member_rngs[member])
        optimizer.run_iterations(MEMBER_ITERATION_COUNT, kernel_table, quiet_runtime)
        return optimizer

    optimizers = runtime.map(
        learn_metric, range(len(MEMBER_RANKS)), 30.0 * len(data) ** 3, "Learning"
    )
    functions = []
    errors = np.empty_like(data.values)
    for member, optimizer in enumerate(optimizers):
        problem = data.make_problem(optimizer.build_metric(), optimizer.ridge, runtime)
        function, errors[folds == member] = _solve_with_errors(
            problem, data, folds, [member], quiet_runtime
        )
        functions.append(function)
    return _BlendCandidate(functions, errors, optimizers)


def _solve_with_errors(
    problem: RidgeProblem,
    data: TrainingSet,
    folds: np.ndarray,
    held_out_folds: Sequence[int],
    runtime: Runtime,
) -> tuple[FittedFunction, np.ndarray]:
    """Return the solution on all rows, and the held-out errors of rows in `held_out_folds`."""
    is_held_out = np.isin(folds, held_out_folds)
    reordered = problem.select_rows(np.argsort(is_held_out, kind="stable"))
    if data.groups is None:
        solution = solve_problem(reordered, int(is_held_out.sum()), runtime)
        return solution.build_expansion(reordered.gram), solution.compute_held_out_errors()
    errors = problem.targets.copy()
    for fold in np.intersect1d(held_out_folds, folds):
        train = np.flatnonzero(folds != fold)
        test = np.flatnonzero(folds == fold)
        errors[test] -= predict_split(problem, train, test, runtime)
    function = solve_problem(reordered, 0, runtime).build_expansion(reordered.gram)
    return function, errors[is_held_out]
