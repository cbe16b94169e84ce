import numpy as np
import pooch
import pytest
from sklearn.datasets import load_digits

from mlkernel import datasets
from mlkernel.reproduce import _data, _measuring


@pytest.fixture(autouse=True)
def offline_environment(tmp_path, monkeypatch):
    """Fail any test that attempts a download, and use a temporary cache directory."""
    monkeypatch.setenv("MLKERNEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pooch, "retrieve", lambda url, *_, **__: pytest.fail(url))


@pytest.fixture(autouse=True)
def small_datasets(monkeypatch):
    """Reduce the row counts of the regenerated data sets and of the prediction batches."""
    monkeypatch.setattr(_data, "TRAIN_ROWS_BY_DATASET", {})
    for name in "DEFAULT_TRAIN_ROWS", "DEFAULT_TEST_ROWS":
        monkeypatch.setattr(_data, name, 120)
    for name in "QUICK_TRAIN_ROWS", "QUICK_TEST_ROWS":
        monkeypatch.setattr(_data, name, 60)
    monkeypatch.setattr(_measuring, "PREDICTION_BATCH_SIZE", 50)


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def digits(monkeypatch):
    """Replace MNIST with scikit-learn's digits, upsampled and padded to 28 x 28."""
    X, y = load_digits(return_X_y=True)
    upsampled = np.kron(X.reshape(-1, 8, 8) / 16, np.ones((3, 3)))
    X = np.pad(upsampled, [(0, 0), (2, 2), (2, 2)]).reshape(-1, 784).astype(np.float32)
    dataset = datasets.Dataset(X[:400], y[:400], X[400:600], y[400:600])
    monkeypatch.setattr(datasets, "load_mnist", lambda folder: dataset)
    return dataset


@pytest.fixture
def measured_cells(monkeypatch):
    """Record the cells that are computed rather than read from the result cache."""
    cells = []
    original_measure = _measuring._measure_cells

    def record_and_measure(group, dataset):
        cells.extend(group)
        return original_measure(group, dataset)

    monkeypatch.setattr(_measuring, "_measure_cells", record_and_measure)
    return cells
