"""Splitting the rows into cross-validation folds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._inputs.checks import CheckedTrainingData
from .._inputs.duplicates import shuffle_rows
from .._inputs.outliers import limit_outliers
from .._inputs.table import Features
from .._inputs.targets import Targets, encode_targets
from .._inputs.weights import normalize_weights
from .._machine.settings import ModelSettings

DEFAULT_FOLD_COUNT = 5

TrainTestSplit = tuple[np.ndarray, np.ndarray]  # the training and test row indices of X


class Fold(NamedTuple):
    """One train/test split, with targets that are encoded from its training rows only.

    Attributes
    ----------
    train : Targets
        The training rows with positive weight.
    test : ndarray
        The indices of the held-out rows of X.
    weights : ndarray of shape (n_samples,)
        The sample weights of the training rows, and 0 for the other rows.
    duplicate_ids : ndarray or None
        For leave-one-out: `test` equals the training rows, and each row is held out in turn
        together with its duplicates.
    """

    train: Targets
    test: np.ndarray
    weights: np.ndarray
    duplicate_ids: np.ndarray | None = None


def rank_rows(X: Features, targets: Targets) -> np.ndarray:
    """Return a random rank for each row with positive weight, independent of the row order.

    Every random selection of rows in a search uses these ranks.
    """
    ranks = np.full(X.shape[0], X.shape[0])
    order = shuffle_rows(X, targets, np.random.default_rng(0))
    ranks[targets.rows[order]] = np.arange(len(order))
    return ranks


def generate_default_splits(
    targets: Targets,
    duplicate_ids: np.ndarray,
    ranks: np.ndarray,
    max_fold_count: int = DEFAULT_FOLD_COUNT,
) -> Iterator[TrainTestSplit]:
    """Yield stratified splits, assigned round-robin by `ranks`. Duplicates share a fold.

    The only row of a class is never held out, because the training set would lack that class.
    """
    merged_targets, merged_indices = targets.merge_duplicates(duplicate_ids)
    row_count = len(merged_targets)
    classes = merged_targets.values if targets.n_classes else np.zeros(row_count, np.intp)
    order = ranks[merged_targets.rows].argsort()
    order = order[np.argsort(classes[order], kind="stable")]
    class_counts = np.bincount(classes)
    order = order[class_counts[classes[order]] > 1]
    if not len(order):
        raise ValueError(
            "Cannot create a fold: cross-validation requires at least 2 distinct rows (of one "
            "class, for classification), but got 1 sample."
        )
    fold_count = min(max_fold_count, class_counts.max())
    fold_indices = np.full(len(merged_targets), -1)
    fold_indices[order] = np.arange(len(order)) % fold_count
    for fold_index in range(fold_count):
        is_test = fold_indices[merged_indices] == fold_index
        yield targets.rows[~is_test], targets.rows[is_test]


def make_folds(
    splits: Iterable[TrainTestSplit],
    settings: ModelSettings,
    data: CheckedTrainingData,
    targets: Targets,
) -> list[Fold]:
    """Return a fold for each split, with class weights computed from its training labels."""
    task = "regression" if targets.classes is None else "classification"
    known_classes = () if targets.classes is None else targets.classes
    folds = []
    for fold_index, (train, test) in enumerate(splits):
        if not (data.weights[train].any() and data.weights[test].any()):
            raise ValueError(
                f"Fold {fold_index} has no training or no test rows of positive weight."
            )
        weights = data.weights[train]
        if settings.scale:
            weights = normalize_weights(weights)
        try:
            train_targets = encode_targets(
                data.y[train], weights, task, settings.class_weight, known_classes
            )
        except ValueError as error:
            raise ValueError(f"In fold {fold_index}, {error}") from None
        weights = np.bincount(train, weights, len(data.y))
        train_targets = replace(train_targets, rows=train[train_targets.rows])
        folds.append(
            Fold(
                limit_outliers(data.X, train_targets) if settings.scale else train_targets,
                test,
                weights,
            )
        )
    if not folds:
        raise ValueError("cv yielded no splits. A generator is exhausted after one fit.")
    return folds
