"""Conversion of an array-like X to a matrix of finite numbers."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from .._utils.arrays import Matrix, is_all_between


def convert_to_matrix(
    X: Any, name: str, require_dense: bool, allow_images: bool, allow_missing: bool
) -> Matrix:
    """Return X as an array or CSR matrix. The options are those of `read_matrix`."""
    # scikit-learn's checks take longer than predicting a row, so small float arrays skip them.
    is_float_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype.char in "fd"
    if is_float_matrix and 0 < X.size < 2**16 and is_all_between(X.ravel(), -np.inf, np.inf):
        return X
    options = {"accept_sparse": False if require_dense else "csr", "allow_nd": allow_images}
    X = check_array(X, input_name=name, ensure_all_finite=False, **options)
    if X.dtype.kind in "mM":
        raise ValueError(
            f"{name} has dtype {X.dtype}, not real numbers. Pass dates and durations in a data "
            "frame, or convert them to numbers."
        )
    if X.dtype.kind not in "fiub" or X.dtype.itemsize > 8:
        X = check_array(X, dtype=np.float64, ensure_all_finite=False, **options)
    if X.dtype.kind == "f":
        _check_finite(X, name, allow_missing and not sparse.issparse(X))
    return X


def _check_finite(X: Matrix, name: str, allow_missing: bool) -> None:
    values = X if isinstance(X, np.ndarray) else X.data
    with np.errstate(all="ignore"):
        if np.isfinite(values.sum()):
            return
    extrema = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    if np.isinf(extrema).any():
        column = np.nonzero(abs(X) == np.inf)[1][0]
        raise ValueError(
            f"Column {column} of {name} contains infinity. If it represents a missing "
            "value, use NaN."
        )
    if not allow_missing and np.isnan(values.max()):
        raise ValueError(
            f"{name} contains NaN. Missing values require dense input and an estimator with "
            "scale=True; otherwise impute them first."
        )
