"""The shapes and types that all loaders and generators share."""

from numbers import Integral
from os import PathLike
from typing import NamedTuple

import numpy as np
from sklearn.utils import check_scalar

SIDE_LENGTH = 28
N_PIXELS = SIDE_LENGTH * SIDE_LENGTH

DirectoryPath = str | PathLike[str]
Seed = int | np.random.RandomState | None


class Dataset(NamedTuple):
    """Images and labels, in their published split and order.

    Attributes
    ----------
    X_train : ndarray of shape (n_train, 784)
        Training images, as float32 pixels between 0 and 1.
    y_train : ndarray of shape (n_train,)
        Their classes, as int64 from 0.
    X_test : ndarray of shape (n_test, 784)
        Test images.
    y_test : ndarray of shape (n_test,)
        Their classes.

    Examples
    --------
    >>> from mlkernel.datasets import Dataset, make_rectangles
    >>> train = make_rectangles(10, random_state=0)
    >>> test = make_rectangles(5, random_state=1)
    >>> Dataset(*train, *test).X_test.shape
    (5, 784)
    """

    X_train: np.ndarray
    y_train: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def make_balanced_labels(n_samples: int, rng: np.random.RandomState) -> np.ndarray:
    """Return `n_samples` labels, half 0 and half 1, in random order."""
    check_scalar(n_samples, "n_samples", Integral, min_val=1)
    return rng.permutation(n_samples).astype(np.int64) % 2
