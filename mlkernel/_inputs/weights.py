"""Sample weights: small integers are repeat counts, and any other weights are relative."""

from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_array

MIN_INTEGER_FRACTION = 0.9
# Integer weights are repeat counts up to the first mean, and are relative from the second.
# Survey weights of 2,000 do not make the data 2,000 times as reliable.
MEAN_COUNT_RANGE = (10, 100)


def check_weights(
    sample_weight: Any, n_samples: int, allow_all_zero: bool = False
) -> np.ndarray:
    """Return `sample_weight` as a new float64 array of shape (n_samples,); ones for None."""
    if sample_weight is None:
        return np.ones(n_samples)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_samples, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, copy=True, input_name="sample_weight"
    )
    if weights.shape != (n_samples,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but X has {n_samples} rows."
        )
    if (weights < 0).any():
        raise ValueError("sample_weight has negative values.")
    if not (allow_all_zero or weights.any()):
        raise ValueError("sample_weight is all zero: at least one weight must be positive.")
    return weights


def compute_count_degree(row_count: int, integer_count: int, mean_weight: float) -> float:
    """Return 1 for weights that count repeats, 0 for relative ones, or a value between.

    The arguments describe the positive weights. The result is continuous in them, so a small
    change in the weights makes a small change in the model.
    """
    integer_score = np.interp(integer_count / row_count, (MIN_INTEGER_FRACTION, 1), (0, 1))
    magnitude_score = np.interp(np.log(mean_weight), np.log(MEAN_COUNT_RANGE), (1, 0))
    return float(integer_score * magnitude_score)


def count_integer_weights(weights: np.ndarray) -> int:
    """Return the number of weights that are positive integers."""
    return int(np.count_nonzero((weights == weights.round()) & (weights > 0)))


def convert_to_counts(weights: np.ndarray) -> np.ndarray:
    """Return the number of observations that each row represents."""
    scaled_weights, count_degree = _scale_weights(weights)
    counts = scaled_weights.round() if count_degree > 0.5 else 0
    return np.maximum(counts, weights > 0, dtype=np.float64)


def normalize_weights(weights: np.ndarray) -> np.ndarray:
    """Return weights that sum to the number of observations, so that C keeps its meaning."""
    return _scale_weights(weights)[0]


def _scale_weights(weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weights at a mean of ``mean ** count_degree``, and that degree."""
    row_count = int(np.count_nonzero(weights))
    relative_weights = weights / weights.max()  # so that the sum cannot overflow
    relative_mean = relative_weights.sum() / row_count
    mean_weight = relative_mean * weights.max()
    count_degree = compute_count_degree(row_count, count_integer_weights(weights), mean_weight)
    if count_degree == 1:
        return weights, count_degree
    return relative_weights * (mean_weight**count_degree / relative_mean), count_degree
