"""Recording the labels of a frame's columns in `fit`, and matching later frames by them."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

MAX_LISTED_LABELS = 5


def get_column_labels(X: Any) -> list[object] | None:
    """Return the labels of a frame's columns, or None for an array."""
    # A pyarrow table's `columns` are its data.
    labels = getattr(X, "column_names" if hasattr(X, "num_columns") else "columns", None)
    return None if labels is None else list(labels)


def record_columns(estimator: BaseEstimator, X: Any) -> None:
    """Set `n_features_in_`, and `feature_names_in_` or `_column_labels` if X has labels."""
    vars(estimator).pop("feature_names_in_", None)
    vars(estimator).pop("_column_labels", None)
    estimator.n_features_in_ = X.shape[1]
    if (labels := get_column_labels(X)) is None:
        return
    if all(isinstance(label, str) for label in labels):
        estimator.feature_names_in_ = np.array(labels, object)
    else:  # scikit-learn reserves its attribute for strings
        estimator._column_labels = list(map(str, labels))


def match_columns(estimator: BaseEstimator, X: Any) -> Any:
    """Return X with its columns in the order that `record_columns` recorded."""
    labels = get_column_labels(X)
    names = getattr(estimator, "feature_names_in_", None)
    expected = getattr(estimator, "_column_labels", None) if names is None else list(names)
    if labels is not None and expected is not None:
        actual = list(map(str, labels))
        if actual == expected:
            return X
        if sorted(actual) == sorted(expected):
            indices = np.argsort(actual)[np.argsort(expected).argsort()].tolist()
            return X.iloc[:, indices] if hasattr(X, "iloc") else X.select(expected)
        if not (_is_default_labeling(actual) or _is_default_labeling(expected)):
            raise ValueError(_describe_mismatch(actual, expected))
    estimator_name = type(estimator).__name__
    if names is not None:
        warnings.warn(
            f"X does not have valid feature names, but {estimator_name} was fitted with "
            "feature names",
            stacklevel=2,
        )
    elif labels and all(isinstance(label, str) for label in labels):
        warnings.warn(
            f"X has feature names, but {estimator_name} was fitted without feature names",
            stacklevel=2,
        )
    if X.shape[1] != estimator.n_features_in_:
        raise ValueError(
            f"X has {X.shape[1]} features, but {estimator_name} is expecting "
            f"{estimator.n_features_in_} features as input."
        )
    return X


def _is_default_labeling(labels: list[str]) -> bool:
    """Return True for the labels that pandas gives to the columns of an array."""
    return labels == list(map(str, range(len(labels))))


def _describe_mismatch(actual: list[str], expected: list[str]) -> str:
    """Return scikit-learn's message, which programs may match."""
    lines = ["The feature names should match those that were passed during fit."]
    for heading, labels in [
        ("Feature names unseen at fit time:", set(actual) - set(expected)),
        ("Feature names seen at fit time, yet now missing:", set(expected) - set(actual)),
    ]:
        if labels:
            lines += [heading, *(f"- {label}" for label in sorted(labels)[:MAX_LISTED_LABELS])]
    return "\n".join(lines) + "\n"
