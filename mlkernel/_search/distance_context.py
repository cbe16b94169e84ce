"""The selected model's `DistanceContext`, which calibration uses for rows far from the data."""

from dataclasses import replace

import numpy as np

from .._inputs.input_maps import ScaledRows
from .._inputs.table import Features
from .._inputs.targets import Targets
from .._kernels.expansion import KernelExpansion
from .._kernels.gram import Gram
from .._machine.distance_curve import DistanceContext
from .._machine.neighbors import NeighborIndex, make_distance_stack
from .._machine.tuning import BIAS
from .._runtime.runtime import Runtime
from .._solvers.base import Solver
from .._utils.arrays import ALL
from .folds import Fold
from .paths import FoldPath, fill_missing_classes

MAX_INDEX_ROW_COUNT = 10_000
MAX_INDEX_ENTRY_COUNT = 2_000_000


def build_distance_context(
    X: Features, targets: Targets, expansion: KernelExpansion, solver: Solver, C: float
) -> DistanceContext | None:
    """Return the context of distinct, shuffled `targets`, or None for image layers."""
    if expansion.stack.network:
        return None
    rows = ScaledRows(X, expansion.scaling, targets.rows)
    stack = make_distance_stack((BIAS,), expansion.stack.dtype)
    indexed_rows = rows[: min(MAX_INDEX_ROW_COUNT, 1 + MAX_INDEX_ENTRY_COUNT // rows.row_width)]
    neighbor_index = NeighborIndex(
        rows.scaling, stack, indexed_rows.compute_values(ALL, stack.dtype)
    )

    def predict_split(
        train: np.ndarray, test: np.ndarray, runtime: Runtime
    ) -> np.ndarray | None:
        train_targets = targets[train]
        if train_targets.classes is not None:
            present_labels, labels = np.unique(train_targets.values, return_inverse=True)
            if len(present_labels) < 2:
                return None
            train_targets = replace(
                train_targets, classes=train_targets.classes[present_labels], values=labels
            )
        fold = Fold(train_targets, targets.rows[test], train_targets.weights)
        split_rows = ScaledRows(X, rows.scaling, np.union1d(train_targets.rows, fold.test))
        path = FoldPath(
            solver, Gram(expansion.stack, split_rows, runtime.backend), fold, [C], runtime
        )
        ((_, outputs),) = path.fit_and_predict()
        if not path.coding:
            return outputs
        return fill_missing_classes(path.compute_log_odds(outputs), fold, targets)

    return DistanceContext(rows, targets, stack, neighbor_index, predict_split)
