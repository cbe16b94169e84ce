"""Exemption from the piecewise linear transform for columns on which y depends linearly."""

import numpy as np

from .._utils.arrays import Matrix, compute_safe_reciprocal
from .moments import compute_moments
from .piecewise_linear import PiecewiseLinearTransform
from .table import Features, iterate_column_blocks
from .targets import Targets

# An untransformed column must gain MIN_R2_GAIN + SIGNIFICANCE_ROW_COUNT / total weight in R^2.
# The second term exceeds the gain that a few rows could produce by chance.
MIN_R2_GAIN = 0.02
SIGNIFICANCE_ROW_COUNT = 20


def exclude_linear_columns(
    piecewise: PiecewiseLinearTransform, X: Features, targets: Targets
) -> PiecewiseLinearTransform | None:
    """Return `piecewise` without the columns that explain y clearly better untransformed.

    An outlier destroys the correlation of an untransformed column, so such a column is kept.
    """
    n_rows = X.shape[0]
    target_matrix = targets.build_target_matrix()
    target_weights = targets.weights / targets.weights.sum()
    moments = compute_moments(target_matrix, target_weights)
    standardized = (target_matrix - moments.mean)[:, 0] * compute_safe_reciprocal(moments.std)
    row_weights = np.bincount(targets.rows, target_weights, n_rows)
    weighted_targets = np.bincount(targets.rows, target_weights * standardized, n_rows)

    def compute_r2(values: Matrix) -> np.ndarray:
        column_moments = compute_moments(values, row_weights)
        if isinstance(values, np.ndarray):
            values = np.where(np.isnan(values), column_moments.mean, values)
        return (weighted_targets @ values * compute_safe_reciprocal(column_moments.std)) ** 2

    gains = np.empty(len(piecewise.columns))
    for block, values in iterate_column_blocks(X, piecewise.columns):
        gains[block] = compute_r2(values) - compute_r2(
            piecewise.select_columns(block).transform_rows(values)
        )
    needs_transform = gains < MIN_R2_GAIN + SIGNIFICANCE_ROW_COUNT / targets.weights.sum()
    if not needs_transform.any():
        return None
    return PiecewiseLinearTransform(
        piecewise.columns[needs_transform],
        piecewise.knots[needs_transform],
        piecewise.knot_values[needs_transform],
    )
