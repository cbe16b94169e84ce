"""Encoding of y and the sample weights as numeric targets for the solvers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._utils.arrays import Index
from .distributed_dataset import DistributedDataset
from .target_values import TargetLimits, build_target_matrix

ClassWeight = dict[object, float] | str | None
MAX_UNCHECKED_CLASS_COUNT = 20
MAX_INFERRED_CLASS_COUNT = 200


@dataclass(frozen=True, eq=False)
class Targets:
    """The rows of positive weight, with their targets.

    Attributes
    ----------
    rows : ndarray
        The indices of the rows in X.
    weights : ndarray
        Sample weights times class weights.
    values : ndarray
        Indices into `classes`, or a float64 column for each regression target.
    classes : ndarray or None
        The labels with positive weight; None for regression.
    shape : tuple of int
        The shape of one row of y.
    distributed_dataset : DistributedDataset or None
        All rows of a Dask collection, if `rows` are only a sample of them.
    limits : TargetLimits or None
        The outlier and clipping limits, for regression with ``scale=True``.
    """

    rows: np.ndarray
    weights: np.ndarray
    values: np.ndarray
    classes: np.ndarray | None
    shape: tuple[int, ...] = ()
    distributed_dataset: DistributedDataset | None = None
    limits: TargetLimits | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def n_classes(self) -> int:
        """The number of classes; zero for regression."""
        return 0 if self.classes is None else len(self.classes)

    def __getitem__(self, index: Index) -> "Targets":
        return replace(
            self, rows=self.rows[index], weights=self.weights[index], values=self.values[index]
        )

    def merge_duplicates(self, first_occurrences: np.ndarray) -> tuple["Targets", np.ndarray]:
        """Return one row per duplicate group, with summed weights, and each row's group."""
        unique_indices, group_indices = np.unique(first_occurrences, return_inverse=True)
        weights = np.bincount(group_indices, self.weights)
        return replace(self[unique_indices], weights=weights), group_indices

    def apply_limits(self, limits: TargetLimits) -> "Targets":
        """Return the targets with these limits, and without the rows that are outliers."""
        values, has_valid_target = limits.replace_outliers(self.values)
        return replace(self, values=values, limits=limits)[has_valid_target]

    def build_target_matrix(self) -> np.ndarray:
        """Return the least-squares targets: the values, or 1 for a row's class and else -1."""
        return build_target_matrix(self.values, self.classes, self.limits)

    def standardize_values(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the target matrix at weighted mean 0 and std 1, and its mean and std."""
        columns = self.build_target_matrix()
        weight_fractions = self.weights / self.weights.sum()
        mean = np.clip(weight_fractions @ columns, columns.min(axis=0), columns.max(axis=0))
        # Dividing by the maximum deviation first keeps the squares from overflowing.
        max_deviation = abs(columns - mean).max(axis=0)
        is_constant = max_deviation == 0
        squares = np.square((columns - mean) / (max_deviation + is_constant))
        std = np.sqrt(weight_fractions @ squares) * max_deviation
        return (columns - mean) / (std + is_constant), mean, std + is_constant

    def is_float32_sufficient(self) -> bool:
        """Return True if float32 keeps four digits of the differences between the values."""
        if self.classes is not None:
            return True
        _, mean, std = self.standardize_values()
        return bool((abs(mean) < 1e3 * std).all())


def concatenate_targets(parts: Sequence[Targets]) -> Targets:
    """Return the rows of all the `parts`, which are subsets of one `Targets`."""
    return replace(
        parts[0],
        rows=np.concatenate([part.rows for part in parts]),
        weights=np.concatenate([part.weights for part in parts]),
        values=np.concatenate([part.values for part in parts]),
    )


def encode_targets(
    y: np.ndarray,
    weights: np.ndarray,
    task: str | None,
    class_weight: ClassWeight,
    known_labels: Iterable[object] = (),
) -> Targets:
    """Return the `Targets` for validated y and sample `weights`.

    `class_weight` may also have keys in `known_labels`, which a fold's y can lack.
    """
    rows = np.flatnonzero(weights)
    unfiltered_y = y
    if len(rows) < len(weights):
        y = y[rows]
        weights = weights[rows]
    if task == "regression":
        if class_weight is not None:
            raise ValueError('class_weight does not apply to task="regression".')
        return Targets(rows, weights, y.reshape(len(y), -1), None, y.shape[1:])
    classes, labels = find_classes(y, reject_regression=task is None)
    if class_weight is not None:
        known_labels = [*np.unique(unfiltered_y), *known_labels]
        factors = _compute_class_weights(class_weight, classes, labels, weights, known_labels)
        weights = weights * factors[labels]
        if not weights.all():
            weighted_indices = np.flatnonzero(weights)
            rows = rows[weighted_indices]
            weights = weights[weighted_indices]
            classes, labels = np.unique(y[weighted_indices], return_inverse=True)
    if len(classes) < 2:
        raise ValueError(
            f"y has {len(classes)} class with positive weight, but classification needs "
            "more than one class."
        )
    return Targets(rows, weights, labels, classes)


def find_classes(y: np.ndarray, reject_regression: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and each row's class index. Continuous y is rejected.

    `reject_regression` also rejects integer y with many classes or single-row classes.
    """
    try:
        classes = np.unique(y)
    except TypeError as error:
        raise ValueError(f"y has missing labels, or labels of mixed types: {error}") from None
    labels = classes.searchsorted(y)
    values = np.array(classes.tolist()) if classes.dtype == object else classes
    error_hint = 'For a numeric target, pass task="regression"'
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError(f"Unknown label type: y is continuous. {error_hint}.")
    is_numeric = values.dtype.kind in "fiu"
    if reject_regression and is_numeric and len(classes) > MAX_UNCHECKED_CLASS_COUNT:
        singleton_count = np.count_nonzero(np.bincount(labels) == 1)
        if singleton_count >= len(classes) / 10 or len(classes) > MAX_INFERRED_CLASS_COUNT:
            raise ValueError(
                f"y has {len(classes):,} distinct numbers in {len(y):,} rows. {error_hint}; "
                'if they are classes, pass task="classification".'
            )
    return classes, labels


def _compute_class_weights(
    class_weight: ClassWeight,
    classes: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    known_labels: Iterable[object],
) -> np.ndarray:
    if class_weight == "balanced":
        return weights.sum() / len(classes) / np.bincount(labels, weights)
    if not isinstance(class_weight, dict):
        raise ValueError(
            f'class_weight must be None, "balanced" or a dict, got {class_weight!r}.'
        )
    known_label_set = set(np.array(known_labels, classes.dtype).tolist())
    # As in scikit-learn, an unknown key is an error only if some class has no key.
    unknown_keys = class_weight.keys() - known_label_set
    if unknown_keys and known_label_set - class_weight.keys():
        raise ValueError(
            f"class_weight has unknown keys {sorted(unknown_keys, key=repr)}; the classes of y "
            f"are {classes.tolist()}."
        )
    factors = np.array([class_weight.get(label, 1) for label in classes.tolist()], np.float64)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must be finite and not negative, got {class_weight!r}.")
    return factors
