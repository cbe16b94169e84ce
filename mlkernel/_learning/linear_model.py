"""Linear ridge regression on all columns, for a wide X with many weak predictors."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import Ridge

from .._inputs.column_subset import ColumnSubsetScaling, build_scaling
from .._inputs.moments import compute_moments
from .._inputs.scaling import Scaling
from .._inputs.table import Features
from .._inputs.targets import Targets
from .._kernels.expansion import OutputReducer
from .._runtime.runtime import Runtime
from .._utils.arrays import check_sizes, split_rows

PENALTIES = (0.001, 0.01, 0.1, 1.0, 10.0)  # for rows of mean squared norm 1


@dataclass(frozen=True, eq=False)
class LinearModel:
    """The function ``scaled(x) @ coefficients + intercept``."""

    scaling: Scaling | ColumnSubsetScaling
    coefficients: np.ndarray
    intercept: np.ndarray

    def __post_init__(self) -> None:
        check_sizes(self.scaling.can_output_columns(len(self.coefficients)))

    def evaluate_rows(self, X: Features, reduce: OutputReducer, runtime: Runtime) -> np.ndarray:
        """Return ``reduce(outputs)`` for the rows of X."""
        blocks = split_rows(X.shape[0], self.scaling.get_output_width(X))
        block_outputs = [
            self.scaling.transform(X, rows, "float64") @ self.coefficients for rows in blocks
        ]
        return reduce(np.vstack(block_outputs) + self.intercept)

    def compute_variance_fractions(self, X: Features, rows: np.ndarray) -> np.ndarray:
        """Return each column's fraction of the summed term variances over ``X[rows]``."""
        vectors = self.scaling.transform(X, rows, "float64")
        stds = compute_moments(vectors, np.full(len(rows), 1 / len(rows))).std
        variances = np.square(stds[:, None] * self.coefficients).sum(axis=1)
        sources = self.scaling.get_source_columns(X.shape[1])
        return np.bincount(sources, variances, X.shape[1]) / (variances.sum() or 1)


def fit_linear_model(
    X: Features, targets: Targets, values: np.ndarray, folds: np.ndarray, runtime: Runtime
) -> tuple[LinearModel, np.ndarray]:
    """Return the model fitted to `values`, and the out-of-fold outputs for `folds`."""
    row_counts = np.bincount(targets.rows, minlength=X.shape[0]).astype(np.float64)
    scaling = build_scaling(X, row_counts, scale=True)
    matrix_bytes = 12 * len(targets) * scaling.get_output_width(X)
    runtime = runtime.reserve_memory(
        matrix_bytes, "A linear model", bytes_per_thread=2 * matrix_bytes
    )
    vectors = scaling.transform(X, targets.rows, "float64")

    def fit_ridge(penalty_and_fold: tuple[float, int]) -> LinearModel:
        penalty, held_out_fold = penalty_and_fold
        train = np.flatnonzero(folds != held_out_fold)
        ridge = Ridge(penalty).fit(vectors[train], values[train], targets.weights[train])
        coefficients = ridge.coef_.reshape(values.shape[1], -1).T
        return LinearModel(scaling, coefficients, np.ravel(ridge.intercept_))

    def predict_fold(model: LinearModel, fold: int) -> np.ndarray:
        return vectors[np.flatnonzero(folds == fold)] @ model.coefficients + model.intercept

    operation_count = 10.0 * len(targets) * scaling.get_output_width(X) ** 2
    penalty_trials = [(penalty, 0) for penalty in PENALTIES]
    candidates = runtime.map(fit_ridge, penalty_trials, operation_count)
    losses = [
        np.square(predict_fold(model, 0) - values[folds == 0]).sum() for model in candidates
    ]
    best_index = int(np.argmin(losses))
    other_folds = range(1, folds.max() + 2)  # the last holds out nothing
    remaining_fits = [(PENALTIES[best_index], fold) for fold in other_folds]
    *other_models, final_model = runtime.map(fit_ridge, remaining_fits, operation_count)
    outputs = np.empty_like(values)
    for fold, model in enumerate([candidates[best_index], *other_models]):
        outputs[folds == fold] = predict_fold(model, fold)
    return final_model, outputs
