"""The data of a table: loaded from the original files, or regenerated if they are missing."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from .. import datasets
from ..datasets import Dataset

TRAIN_ROWS_BY_DATASET = {"convex": 8_000, "rectangles": 1_200}  # Overrides the default.
DEFAULT_TRAIN_ROWS = 12_000
DEFAULT_TEST_ROWS = 50_000
QUICK_TRAIN_ROWS = 4_000
QUICK_TEST_ROWS = 5_000


class MissingDataError(FileNotFoundError):
    """The files of a data set are unavailable, as opposed to corrupted."""


@dataclass(frozen=True)
class LoadedDataset:
    """A data set, its `origin` ("original" or "regenerated"), and a `note` for the report."""

    dataset: Dataset
    origin: str
    note: str

    @cached_property
    def digest(self) -> str:
        """A hash of every pixel and label."""
        digest = hashlib.sha256(repr([array.shape for array in self.dataset]).encode())
        for array in self.dataset:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class DatasetSource:
    """Loads data sets from `directory` or, if it is None and not `quick`, downloads them."""

    directory: Path | None
    quick: bool

    def describe_location(self) -> str:
        """Return a message that states where the files are read from."""
        if self.directory:
            return f"Reading data from {self.directory}; nothing is downloaded."
        if self.quick:
            return "A quick run with no data directory: nothing is downloaded."
        return (
            "No data directory: the original files are downloaded once, to the cache. "
            "Pass a directory with --data to stay offline."
        )

    def load_dataset(self, name: str) -> LoadedDataset:
        """Load or regenerate data set `name`; raise MissingDataError if neither is possible."""
        try:
            dataset = self._load_original(name)
            origin = "original"
            note = "original data"
        except MissingDataError as error:
            dataset = self._regenerate_dataset(name, error)
            origin = "regenerated"
            note = "regenerated data"
            if name.endswith("image"):
                photograph_source = self._photograph_directory or "scikit-learn's samples"
                note += f" (photographs: {photograph_source})"
            note += f", so only roughly comparable with published figures. {error}"
        if self.quick:
            dataset = _subsample_dataset(dataset)
        row_counts = f"{len(dataset.y_train):,} training and {len(dataset.y_test):,} test rows"
        return LoadedDataset(dataset, origin, f"{name}: {row_counts} of {note.rstrip('.')}.")

    @property
    def _photograph_directory(self) -> Path | None:
        directory = self.directory and self.directory / "backgrounds"
        return directory if directory and directory.is_dir() else None

    def _load_original(self, name: str) -> Dataset:
        if self.quick and not self.directory:
            raise MissingDataError(f"The original {name} needs --data in a quick run.")
        loaders: dict[str, Callable[[Path | None], Dataset]] = {
            "mnist": datasets.load_mnist,
            "fashion-mnist": datasets.load_fashion_mnist,
        }
        loader = loaders.get(name, partial(datasets.load_larochelle, name))
        try:
            return loader(self.directory)
        except (FileNotFoundError, ValueError) as error:
            # The user must replace a corrupted local file; a corrupted download is "missing".
            if self.directory and isinstance(error, ValueError):
                raise
            raise MissingDataError(str(error)) from error

    def _regenerate_dataset(self, name: str, missing_error: MissingDataError) -> Dataset:
        directory = self._photograph_directory
        shape_generators: dict[str, Callable[..., tuple[np.ndarray, np.ndarray]]] = {
            "convex": datasets.make_convex,
            "rectangles": datasets.make_rectangles,
            "rectangles-image": partial(datasets.make_rectangles_image, photographs=directory),
        }
        background_functions: dict[str, Callable[..., np.ndarray]] = {
            "mnist-back-rand": datasets.add_noise,
            "mnist-back-image": partial(datasets.add_photographs, photographs=directory),
        }
        if generator := shape_generators.get(name):
            n_train = TRAIN_ROWS_BY_DATASET.get(name, DEFAULT_TRAIN_ROWS)
            train = generator(n_train, random_state=0)
            return Dataset(*train, *generator(DEFAULT_TEST_ROWS, random_state=1))
        if name not in background_functions:
            raise missing_error
        try:
            X, y, X_test, y_test = self._load_original("mnist")
        except MissingDataError as error:
            raise MissingDataError(
                f"{missing_error} Regenerating it needs MNIST. {error}"
            ) from error
        return Dataset(
            background_functions[name](X[:DEFAULT_TRAIN_ROWS], random_state=0),
            y[:DEFAULT_TRAIN_ROWS],
            background_functions[name](X_test, random_state=1),
            y_test,
        )


def sample_balanced_subset(y: np.ndarray, subset_size: int, seed: int) -> np.ndarray:
    """Return the indices of `subset_size // n_classes` rows per class, in random order."""
    rng = np.random.default_rng(seed)
    classes = np.unique(y)
    indices_by_class = [
        rng.permutation(np.flatnonzero(y == label))[: subset_size // len(classes)]
        for label in classes
    ]
    return rng.permutation(np.concatenate(indices_by_class))


def _subsample_dataset(dataset: Dataset) -> Dataset:
    """Sample the rows of a quick run, at random because some files are sorted by class."""
    X, y, X_test, y_test = dataset
    rng = np.random.default_rng(0)
    train_rows = rng.permutation(len(y))[:QUICK_TRAIN_ROWS]
    test_rows = rng.permutation(len(y_test))[:QUICK_TEST_ROWS]
    return Dataset(X[train_rows], y[train_rows], X_test[test_rows], y_test[test_rows])
