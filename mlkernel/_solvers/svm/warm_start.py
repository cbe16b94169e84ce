"""Initial values for a batch of SVM problems, from an earlier solution."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._kernels.gram import Gram
from ..._runtime.runtime import Runtime
from ..base import Solution
from .batches import ProblemBatch


class InitialValues(NamedTuple):
    """For each variable of a batch, a feasible coefficient b and the output ``K b``."""

    coefficients: np.ndarray
    outputs: np.ndarray


def expand_coefficients(solution: Solution, n_rows: int) -> sparse.csr_array:
    """Return the coefficients of `solution`, with a row for each of `n_rows` training rows."""
    entries = sparse.coo_array(solution.coefficients)
    indices = solution.support[entries.row], entries.col
    return sparse.csr_array((entries.data, indices), (n_rows, entries.shape[1]))


def fit_initial_values(
    batch: ProblemBatch, coefficients: sparse.csr_array, gram: Gram, C: float, runtime: Runtime
) -> InitialValues | None:
    """Scale each problem's `coefficients` into its bounds, which keeps their sum at zero.

    Return None if no coefficient remains.
    """
    rows, dual, offsets, outputs, _ = batch
    problems = np.arange(len(outputs)).repeat(np.diff(offsets))
    values = np.asarray(coefficients[rows, outputs[problems]]).ravel()
    bounds = C * np.where(values > 0, dual.upper, dual.lower)
    ratios = np.divide(bounds, values, out=np.ones(len(rows)), where=abs(values) > abs(bounds))
    values *= np.minimum.reduceat(ratios, offsets[:-1])[problems]
    values = values.clip(C * dual.lower, C * dual.upper)
    if not values.any():
        return None
    distinct_rows, indices = np.unique(rows, return_inverse=True)
    support = np.unique(indices[values != 0])
    matrix = sparse.csr_array((values, (indices, problems)))[support]
    combination = distinct_rows[support], matrix
    [products] = gram.compute_cross_products(distinct_rows, [combination], runtime)
    return InitialValues(values, products[indices, problems])
