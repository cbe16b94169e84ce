"""Forward selection of columns, for data with too many columns to learn all their weights."""

import numpy as np
from scipy.stats import chi2

from .gradients import TrainingBatch

MAX_SELECTED_COUNT = 20
MIN_ROWS_PER_SELECTED = 8
# Selection stops when the expected number of false positives exceeds this. A false positive
# does little harm, since the metric then learns its weight.
EXPECTED_FALSE_COUNT = 1.0


def select_columns(batch: TrainingBatch) -> np.ndarray:
    """Return the sorted indices of selected columns, counting numeric then categorical ones.

    A numeric column contributes a linear and a quadratic regressor. A categorical column
    contributes the indicators of its two most frequent levels.
    """
    sqrt_weights = np.sqrt(batch.weights, dtype=np.float64)[:, None]
    first_regressors, second_regressors = (
        sqrt_weights * regressors for regressors in _make_regressors(batch)
    )
    residuals = sqrt_weights * batch.targets
    row_count, column_count = first_regressors.shape
    # The outputs for the classes sum to a constant, so one of them is redundant.
    output_count = max(1, residuals.shape[1] - 1)

    def remove_component(direction: np.ndarray) -> None:
        if (norm := np.linalg.norm(direction)) > 1e-6:
            unit_vector = direction / norm
            for array in first_regressors, second_regressors, residuals:
                array -= np.outer(unit_vector, unit_vector @ array)

    remove_component(sqrt_weights[:, 0])
    selected: list[int] = []
    while len(selected) < max(1, min(MAX_SELECTED_COUNT, row_count // MIN_ROWS_PER_SELECTED)):
        variance = np.square(residuals).sum() / row_count / output_count + 1e-300
        linear_gains, quadratic_gains = (
            np.square(regressors.T @ residuals).sum(axis=1)
            / (np.square(regressors).sum(axis=0) + 1e-6)
            for regressors in (first_regressors, second_regressors)
        )
        linear_p_values = chi2.sf(linear_gains / variance, output_count)
        quadratic_p_values = chi2.sf(quadratic_gains / variance, output_count)
        p_values = np.minimum(linear_p_values, 4 * quadratic_p_values)  # favors linear effects
        p_values[selected] = 1
        best_column = int(p_values.argmin())
        if selected and p_values[best_column] * column_count > EXPECTED_FALSE_COUNT:
            break
        selected.append(best_column)
        remove_component(first_regressors[:, best_column])
        remove_component(second_regressors[:, best_column])
    return np.sort(selected)


def _make_regressors(batch: TrainingBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays of shape (n_samples, n_numeric + n_categorical)."""
    values = batch.encoded_rows.values
    codes = batch.encoded_rows.codes
    indicators = np.zeros((2, *codes.shape))
    for index, column in enumerate(codes.T):
        levels, counts = np.unique(column, return_counts=True)
        for rank, level in enumerate(levels[np.argsort(-counts, kind="stable")[:2]]):
            indicators[rank, :, index] = column == level
    return np.hstack([values, indicators[0]]), np.hstack([values**2, indicators[1]])
