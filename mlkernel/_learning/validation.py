"""Held-out outputs on the splits that `groups` and `cv` define."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.utils.validation import column_or_1d

from .._inputs.duplicates import find_duplicate_rows, shuffle_rows
from .._inputs.targets import Targets, concatenate_targets
from .._machine.distance_curve import HeldOutRows
from .fitting import LearnedFit, convert_outputs, fit_learned_kernel

DEFAULT_FOLD_COUNT = 5
MAX_HELD_OUT_COUNT = 10_000

Split = tuple[np.ndarray, np.ndarray]  # the training and test rows of X


def encode_groups(groups: Any, row_count: int) -> np.ndarray | None:
    """Return an integer label for each row's group."""
    if groups is None:
        return None
    labels = column_or_1d(groups)
    if len(labels) != row_count:
        raise ValueError(f"groups has {len(labels):,} labels, but X has {row_count:,} rows.")
    try:
        distinct, codes = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise ValueError(
            f"groups has missing labels, or labels of mixed types: {error}"
        ) from None
    if len(distinct) < 2:
        raise ValueError("groups has 1 distinct label, so no group can be held out.")
    return codes


def make_splits(
    cv: Any, X: Any, y: np.ndarray, groups: Any, is_classifier: bool
) -> list[Split]:
    """Return the splits that `cv` and `groups` define; an empty list if both are None."""
    if groups is not None and (cv is None or isinstance(cv, Integral)):
        cv = GroupKFold(cv or min(DEFAULT_FOLD_COUNT, len(np.unique(groups))))
    if cv is None:
        return []
    if is_classifier:
        y = np.unique(y, return_inverse=True)[1]
    all_rows = np.arange(len(y))
    splits = check_cv(cv, y, classifier=is_classifier).split(X, y, groups)
    if not (splits := [(all_rows[train], all_rows[test]) for train, test in splits]):
        raise ValueError("cv yielded no splits. A generator is exhausted after one fit.")
    return splits


def predict_splits(
    targets: Targets,
    groups: np.ndarray | None,
    splits: list[Split],
    full_fit: LearnedFit,
    rng: np.random.Generator,
) -> HeldOutRows:
    """Repeat the whole fit on each split's training rows, and predict its test rows."""
    X = full_fit.data.X
    layers = full_fit.data.layers
    runtime = full_fit.runtime
    fold_runtime = runtime.disable_progress()
    test_targets = []
    outputs = []
    with runtime.track_progress("Calibrating", len(splits)) as advance_progress:
        for fold_index, split in enumerate(splits):
            train, test = (targets[np.isin(targets.rows, rows)] for rows in split)
            if not (len(train) and len(test)):
                raise ValueError(
                    f"Fold {fold_index} of cv has no training or no test rows of positive "
                    "weight."
                )
            fold_fit = fit_learned_kernel(
                X, train, groups, layers, rng, fold_runtime, len(full_fit.data)
            )
            test = test.merge_duplicates(find_duplicate_rows(X, test))[0]
            test = test[shuffle_rows(X, test, rng)[: 1 + MAX_HELD_OUT_COUNT // len(splits)]]
            function = fold_fit.build_function()
            outputs.append(function.evaluate_rows(X[test.rows], np.asarray, fold_runtime))
            test_targets.append(test)
            advance_progress(1)
    return HeldOutRows(
        concatenate_targets(test_targets), convert_outputs(np.vstack(outputs), targets)
    )
