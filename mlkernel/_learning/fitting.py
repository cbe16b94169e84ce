"""Fitting a weighted sum of models on learned kernels, and computing its held-out outputs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._inputs.distributed_dataset import DistributedDataset
from .._inputs.table import Features
from .._inputs.targets import Targets
from .._kernels.expansion import KernelExpansion
from .._layers import Layer
from .._machine.distance_curve import DistanceContext, HeldOutRows
from .._machine.link import DEFAULT_INVERSE_TEMPERATURE
from .._machine.near_duplicates import find_duplicates
from .._machine.neighbors import NeighborIndex, NeighborSearch, make_distance_stack
from .._machine.weighted_sum import FittedFunction, WeightedSum
from .._runtime.runtime import Runtime
from .._solvers.coding import OneVsRest
from .._solvers.ridge.dispatch import solve_ridge
from .._solvers.ridge.plan import estimate_cholesky_bytes
from .._solvers.ridge.problem import Landmarks, RidgeProblem
from .._utils.arrays import ALL
from .blending import fit_blend_weights, fit_regression_blend
from .cross_fitting import fit_ensemble
from .gradients import MIN_RIDGE
from .importances import estimate_distance_fractions, measure_importances
from .linear_model import LinearModel, fit_linear_model
from .local_models import LocalModels, fit_local_models, is_single_region
from .metric import Metric
from .optimizer import MAX_PROJECTED_COLUMN_COUNT, PROJECTION_RANK, MetricOptimizer
from .ridge_problem import predict_split, solve_problem
from .training_set import ModelComponents, TrainingSet, shuffle_distinct_rows

METRIC_ITERATION_COUNT = 40
MAX_EXACT_ROW_COUNT = 6000
EXACT_ROWS_PER_COLUMN = 8  # added to that, since more columns make a factorization cheap
EXACT_HELD_OUT_COUNT = 2500
MAX_GLOBAL_ROW_COUNT = 3000  # training rows of the global model
# At this ratio, one row has so little leverage on the global model that it counts as held out.
ROWS_PER_LANDMARK = 30
MAX_LANDMARK_COUNT = 2000
DISTRIBUTED_TOLERANCE = 3e-3
# Below either limit a metric can overfit, so its training rows cannot be used to calibrate it.
SMALL_SAMPLE_ROW_COUNT = 1000
SMALL_SAMPLE_ROWS_PER_COLUMN = 40
LINEAR_FOLD_COUNT = 5
IMPORTANCE_ROW_COUNT = 8000
MAX_INDEX_ROW_COUNT = 20_000
BYTES_PER_ROW = 60
BYTES_PER_OUTPUT = 40  # per row: the targets, the residuals and their copies
IMPORTANCE_DRAW_COUNT = 1200  # divided by the number of components, up to four


class LearnedFit(NamedTuple):
    """The training set, the fitted components, and the runtime with the remaining memory."""

    data: TrainingSet
    components: ModelComponents
    runtime: Runtime

    def build_function(self) -> WeightedSum:
        """Return the fitted function, in the units of y."""
        _, mean, target_std = self.data.standardized_targets
        trends = [self.data.trend] if self.data.trend else []
        weights = np.r_[self.components.weights, np.ones(len(trends))]
        return WeightedSum([*self.components.functions, *trends], weights * target_std, mean)

    def get_held_out_rows(self) -> HeldOutRows:
        """Return the held-out rows, with their outputs from fits that excluded them."""
        indices = self.components.held_out
        outputs = self._convert_errors(indices, self.components.errors)
        return HeldOutRows(self.data.targets[indices], outputs)

    def build_distance_context(self) -> DistanceContext:
        """Return the neighbor search and the subset solver of the first metric."""
        optimizer = self.components.optimizers[0]
        functions = self.components.functions
        problem = self.data.make_problem(
            optimizer.build_metric(), optimizer.ridge, self.runtime
        )
        stack = make_distance_stack((), self.data.stack.dtype)
        search: NeighborSearch
        if local_models := [
            function for function in functions if isinstance(function, LocalModels)
        ]:
            search = local_models[0]
        else:
            # Share the first expansion's vectors if they equal this metric's, in order.
            rows = problem.gram.rows[:MAX_INDEX_ROW_COUNT]
            first_function = next(iter(functions), None)
            vectors = rows.compute_values(ALL, stack.dtype)
            if isinstance(first_function, KernelExpansion) and np.array_equal(
                first_function.vectors, vectors
            ):
                vectors = first_function.vectors
            search = NeighborIndex(rows.scaling, stack, vectors)

        def predict_subset(train: np.ndarray, test: np.ndarray, runtime: Runtime) -> np.ndarray:
            errors = problem.targets[test] - predict_split(problem, train, test, runtime)
            return self._convert_errors(test, errors)

        return DistanceContext(
            problem.gram.rows, self.data.targets, stack, search, predict_subset
        )

    def measure_importances(self, rng: np.random.Generator) -> np.ndarray:
        """Return `feature_importances_`."""
        data = self.data
        function = self.build_function()
        column_count = data.X.shape[1]
        fractions = [
            estimate_distance_fractions(
                optimizer.build_metric(), optimizer.sample.encoded_rows, column_count
            )
            for optimizer in self.components.optimizers
        ]
        prior = np.mean(fractions, axis=0)
        for component, weight in zip(
            self.components.functions, self.components.weights, strict=True
        ):
            if isinstance(component, LinearModel):
                rows = data.targets.rows[: data.n_sampled]
                prior += weight * (component.compute_variance_fractions(data.X, rows) - prior)
        if data.trend:
            # A uniform column has variance 1 / 12, in units of its range.
            prior[data.trend.columns] += np.square(data.trend.slopes).mean(axis=0) / 12
        draw_count = IMPORTANCE_DRAW_COUNT // np.clip(len(function.components), 1, 4)
        rows = data.targets.rows[:IMPORTANCE_ROW_COUNT]
        runtime = replace(self.runtime.disable_progress(), cluster=None)
        return measure_importances(function, data.X, rows, prior, draw_count, rng, runtime)

    def _convert_errors(self, indices: np.ndarray, errors: np.ndarray) -> np.ndarray:
        values, mean, target_std = self.data.standardized_targets
        return convert_outputs(
            (values[indices] - errors) * target_std + mean, self.data.targets
        )


def convert_outputs(outputs: np.ndarray, targets: Targets) -> np.ndarray:
    """Return the input to calibration: log odds for classification, otherwise `outputs`."""
    return (
        OneVsRest(targets.n_classes).compute_log_odds(outputs, DEFAULT_INVERSE_TEMPERATURE)
        if targets.n_classes
        else outputs
    )


def fit_learned_kernel(
    X: Features,
    targets: Targets,
    groups: np.ndarray | None,
    layers: tuple[Layer, ...],
    rng: np.random.Generator,
    runtime: Runtime,
    full_row_count: int | None = None,
) -> LearnedFit:
    """Learn the kernel, and solve ridge regression with it.

    `groups` has an integer label for each row of X. When fitting a fold, `full_row_count` is
    the row count of the full fit, so that either both fits use an ensemble or neither does.
    """
    output_count = targets.n_classes if targets.n_classes > 2 else 1
    runtime = runtime.reserve_memory(
        (BYTES_PER_ROW + BYTES_PER_OUTPUT * output_count) * X.shape[0],
        f"Fitting {X.shape[0]:,} rows" + f" of {output_count:,} classes" * (output_count > 1),
    )
    X, representatives = find_duplicates(X, targets, runtime)
    targets = shuffle_distinct_rows(X, targets.merge_duplicates(representatives)[0], rng)
    if groups is not None:
        groups = groups[targets.rows] if np.ptp(groups[targets.rows]) else None
    data = TrainingSet(X, targets, groups, layers)
    n_rows = len(data)
    n_columns = len(data.encoder.source_columns)
    is_exact = (
        n_rows <= MAX_EXACT_ROW_COUNT + EXACT_ROWS_PER_COLUMN * n_columns
        and not targets.distributed_dataset
    )
    is_small_sample = (full_row_count or n_rows) < max(
        SMALL_SAMPLE_ROW_COUNT, SMALL_SAMPLE_ROWS_PER_COLUMN * n_columns
    )
    runtime = runtime.reserve_memory(
        8 * data.sample.encoded_rows.values.nbytes, "Learning the kernel", bytes_per_thread=8e6
    )
    if is_small_sample and n_rows <= MAX_EXACT_ROW_COUNT:
        components = fit_ensemble(data, rng, runtime)
    else:
        components = _fit_single_metric(data, is_exact, rng, runtime)
    if n_columns > MAX_PROJECTED_COLUMN_COUNT and n_rows > 2 * LINEAR_FOLD_COUNT:
        components = _blend_with_linear_model(data, components, runtime)
    return LearnedFit(data, components, runtime)


def _fit_single_metric(
    data: TrainingSet, is_exact: bool, rng: np.random.Generator, runtime: Runtime
) -> ModelComponents:
    """Learn one metric, then solve exactly if `is_exact` and memory allows, or else locally."""
    n_rows = len(data)
    optimizer = MetricOptimizer(data.encoder, data.sample, PROJECTION_RANK, rng)
    optimizer.run_iterations(METRIC_ITERATION_COUNT, data.kernel_table, runtime)
    metric = optimizer.build_metric()
    problem = data.make_problem(metric, optimizer.ridge, runtime)
    if is_single_region(n_rows) or (
        is_exact and runtime.can_allocate(estimate_cholesky_bytes(problem, n_rows, runtime))
    ):
        solution = solve_problem(problem, min(n_rows, EXACT_HELD_OUT_COUNT), runtime)
        errors = solution.compute_held_out_errors()
        held_out = np.arange(n_rows - len(errors), n_rows)
        return ModelComponents(
            [solution.build_expansion(problem.gram)], np.ones(1), [optimizer], held_out, errors
        )
    return _fit_global_and_local_models(data, problem, metric, optimizer, runtime)


def _fit_global_and_local_models(
    data: TrainingSet,
    problem: RidgeProblem,
    metric: Metric,
    optimizer: MetricOptimizer,
    runtime: Runtime,
) -> ModelComponents:
    """Fit a global model to the first rows, and local models to its residuals."""
    rows = problem.gram.rows
    distributed_dataset = data.targets.distributed_dataset
    global_row_count = min(MAX_GLOBAL_ROW_COUNT, len(rows) // 2)
    if distributed_dataset:
        global_row_count = min(
            global_row_count,
            MAX_LANDMARK_COUNT,
            distributed_dataset.n_rows // ROWS_PER_LANDMARK + 1,
        )
        global_model = _fit_distributed_model(
            data, problem, global_row_count, optimizer.ridge, distributed_dataset, runtime
        )
    else:
        sample_problem = problem.select_rows(np.arange(global_row_count))
        global_model = solve_problem(sample_problem, 0, runtime).build_expansion(problem.gram)
    residuals = (
        problem.targets - global_model.evaluate_rows(rows.X, np.asarray, runtime)[rows.indices]
    )
    local_models, held_out, errors = fit_local_models(
        replace(problem, targets=residuals), metric, global_row_count, optimizer.rng, runtime
    )
    local_weight = np.ones(1)
    if distributed_dataset:
        # The local models use only a sample, and may add more noise than signal.
        residuals = residuals[held_out]
        weights = data.targets.weights[held_out]
        local_weight = fit_regression_blend((residuals - errors)[..., None], residuals, weights)
        errors = residuals - local_weight * (residuals - errors)
    functions: list[FittedFunction] = (
        [global_model, local_models] if local_weight else [global_model]
    )
    return ModelComponents(
        functions, np.r_[1, local_weight][: len(functions)], [optimizer], held_out, errors
    )


def _fit_distributed_model(
    data: TrainingSet,
    problem: RidgeProblem,
    landmark_count: int,
    ridge: float,
    distributed_dataset: DistributedDataset,
    runtime: Runtime,
) -> KernelExpansion:
    """Fit all rows of a Dask collection. The first `landmark_count` sampled are landmarks."""
    _, mean, target_std = data.standardized_targets
    offset = data.trend.compute_values if data.trend else None
    dataset = distributed_dataset.standardize_targets(
        mean, target_std, data.targets.limits, offset
    )
    problem = replace(
        problem,
        weights=data.targets.weights,
        tolerance=DISTRIBUTED_TOLERANCE,
        landmarks=Landmarks(landmark_count, np.arange(len(data)), dataset),
    )
    mean_weight = dataset.total_weight / dataset.n_rows
    (solution,) = solve_ridge(problem, [1 / ((ridge + MIN_RIDGE) * mean_weight)], runtime)
    return solution.build_expansion(problem.gram)


def _blend_with_linear_model(
    data: TrainingSet, components: ModelComponents, runtime: Runtime
) -> ModelComponents:
    """Blend in a linear model of all columns, with the weight that minimizes held-out loss."""
    row_count = len(data) if hasattr(data.X, "nnz") else data.n_sampled
    folds = data.assign_folds(LINEAR_FOLD_COUNT)[:row_count]
    model, outputs = fit_linear_model(
        data.X, data.targets[:row_count], data.values[:row_count], folds, runtime
    )
    held_out_rows = data.targets.rows[components.held_out]
    linear_outputs = model.evaluate_rows(data.X[held_out_rows], np.asarray, runtime)
    is_training_row = components.held_out < row_count
    linear_outputs[is_training_row] = outputs[components.held_out[is_training_row]]
    values = data.values[components.held_out]
    stacked_outputs = np.stack([values - components.errors, linear_outputs], axis=-1)
    blend_weights = fit_blend_weights(
        stacked_outputs, values, data.standardized_targets[1], data.targets[components.held_out]
    )
    if not blend_weights[1]:
        return components
    return components._replace(
        functions=[*components.functions, model],
        weights=np.r_[blend_weights[0] * components.weights, blend_weights[1]],
        errors=values - stacked_outputs @ blend_weights,
    )
