"""Detection of identifiers among text columns of digits."""

import numpy as np
from scipy.stats import chi2_contingency

BIN_COUNT = 6
SIGNIFICANCE_LEVEL = 1e-3


def is_identifier(values: np.ndarray, y: np.ndarray) -> bool:
    """Return True if all `values` occur equally often, and their rank is independent of y.

    Such a column would add only noise as a number.
    """
    is_present = ~np.isnan(values)
    counts = np.unique(values[is_present], return_counts=True)[1]
    if np.ptp(counts):
        return False
    table = np.zeros((BIN_COUNT, BIN_COUNT))
    first_target = y.reshape(len(y), -1)[is_present, 0]
    np.add.at(table, (_assign_bins(values[is_present]), _assign_bins(first_target)), 1)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    return bool(chi2_contingency(table).pvalue > SIGNIFICANCE_LEVEL)


def _assign_bins(values: np.ndarray) -> np.ndarray:
    """Return indices of bins that hold equally many of the distinct values."""
    comparable = values.astype(str) if values.dtype == object else values
    distinct, indices = np.unique(comparable, return_inverse=True)
    return indices * BIN_COUNT // len(distinct)
