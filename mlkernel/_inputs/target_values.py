"""Operations on the values of y, shared by in-memory targets and Dask partitions."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.validation import column_or_1d

MULTILABEL_HINT = "For multilabel y, wrap the estimator in OneVsRestClassifier."
MULTI_OUTPUT_HINT = 'For multi-output y, use KernelMachine(solver="ridge", task="regression").'


class TargetLimits(NamedTuple):
    """How regression limits the values of y that the features do not explain.

    Attributes
    ----------
    valid : ndarray of shape (2, n_targets)
        The lower and upper limits. A value outside them is an outlier, and is ignored.
    clipping : ndarray of shape (2, n_targets)
        Heavy-tailed noise is clipped to these limits, so that it does not bias nearby rows.
    mean_excess : ndarray of shape (n_targets,)
        The mean amount that clipping removes from y. Least squares adds it to every row.
    median : ndarray of shape (n_targets,)
        Replaces an outlier in a row whose other targets are valid.
    """

    valid: np.ndarray
    clipping: np.ndarray
    mean_excess: np.ndarray
    median: np.ndarray

    def replace_outliers(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `values` with `median` for outliers, and the mask of rows with a valid one."""
        is_valid = np.clip(values, *self.valid) == values
        return np.where(is_valid, values, self.median), is_valid.any(axis=1)


def check_target(y: Any, is_numeric: bool, allow_multi_output: bool) -> np.ndarray:
    """Return y as an array, with several columns only if `allow_multi_output`."""
    if not is_numeric and type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iubU":
        return y
    if not is_numeric and sparse.issparse(y):
        raise ValueError(
            f"y is a sparse matrix, but must be one column of labels. {MULTILABEL_HINT}"
        )
    if (y_array := np.asarray(y)).dtype.kind in "mM" and np.isnat(y_array).any():
        raise ValueError("y has missing values (NaT). Drop those rows.")
    try:
        y = check_array(
            y, ensure_2d=False, dtype=np.float64 if is_numeric else None, input_name="y"
        )
    except TypeError as error:
        raise ValueError(f"y has missing values or an unsupported type: {error}") from None
    if y.ndim == 1 or allow_multi_output:
        return y
    if y.shape[1] > 1:
        error_hint = MULTI_OUTPUT_HINT
        if not is_numeric:
            error_hint = f"{MULTILABEL_HINT} {error_hint}"
        raise ValueError(f"y should be a 1d array, but has {y.shape[1]} columns. {error_hint}")
    return column_or_1d(y, warn=True)


def build_target_matrix(
    values: np.ndarray, classes: np.ndarray | None, limits: TargetLimits | None
) -> np.ndarray:
    """Return the least-squares targets. The arguments are as the attributes of `Targets`."""
    if limits is not None:
        return np.clip(values, *limits.clipping) + limits.mean_excess
    if classes is None:
        return values
    class_indices = np.arange(len(classes)) if len(classes) > 2 else np.array([1])
    return np.where(values[:, None] == class_indices, 1.0, -1.0)
