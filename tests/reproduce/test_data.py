import numpy as np
import pooch
import pytest
from PIL import Image
from requests import ConnectionError as Unreachable

from mlkernel import datasets
from mlkernel.reproduce._data import DatasetSource, MissingDataError, sample_balanced_subset

SHAPE_DATASETS = ["convex", "rectangles", "rectangles-image"]
DIGIT_DATASETS = ["mnist-back-rand", "mnist-back-image"]


@pytest.mark.parametrize("name", SHAPE_DATASETS + DIGIT_DATASETS)
def test_missing_dataset_is_regenerated_deterministically(name, input_directory, digits):
    loaded_data = DatasetSource(input_directory, quick=False).load_dataset(name)
    assert loaded_data.origin == "regenerated"
    assert "regenerated data" in loaded_data.note
    assert ".zip" in loaded_data.note
    assert (
        loaded_data.digest
        == DatasetSource(input_directory, quick=False).load_dataset(name).digest
    )
    X, _, X_test, _ = loaded_data.dataset
    assert np.mean([row in X.tolist() for row in X_test[:20].tolist()]) < 0.2


@pytest.mark.parametrize("name", DIGIT_DATASETS)
def test_regenerated_digits_preserve_mnist_split(name, input_directory, digits):
    X, y, X_test, y_test = (
        DatasetSource(input_directory, quick=False).load_dataset(name).dataset
    )
    np.testing.assert_array_equal(y, digits.y_train[: len(y)])
    np.testing.assert_array_equal(y_test, digits.y_test)
    assert (digits.X_train[: len(y)] <= X).all()
    assert (digits.X_test <= X_test).all()
    assert X_test.mean() > digits.X_test.mean() + 0.1


def test_regeneration_uses_backgrounds_from_data_directory(input_directory):
    default_data = DatasetSource(input_directory, quick=False).load_dataset("rectangles-image")
    (input_directory / "backgrounds").mkdir()
    stripes = np.tile(np.uint8([0, 255]), (40, 20))
    Image.fromarray(stripes).save(input_directory / "backgrounds" / "stripes.png")
    custom_data = DatasetSource(input_directory, quick=False).load_dataset("rectangles-image")
    assert set(np.unique(custom_data.dataset.X_train)) == {0, 1}
    assert "scikit-learn's samples" in default_data.note
    assert "backgrounds" in custom_data.note


def test_missing_data_error_names_required_files(input_directory):
    with pytest.raises(MissingDataError, match=r"background_random.zip.*train-images"):
        DatasetSource(input_directory, quick=False).load_dataset("mnist-back-rand")
    with pytest.raises(MissingDataError, match="fashion-mnist needs --data"):
        DatasetSource(None, quick=True).load_dataset("fashion-mnist")


def test_corrupted_archive_raises_instead_of_regenerating(input_directory):
    (input_directory / "convex.zip").write_text("cut")
    with pytest.raises(ValueError, match=r"convex\.zip"):
        DatasetSource(input_directory, quick=False).load_dataset("convex")


@pytest.mark.parametrize("error_class", [Unreachable, ValueError])
def test_failed_download_falls_back_to_regeneration(error_class, monkeypatch):
    def fail_download(*_, **__):
        raise error_class

    monkeypatch.setattr(pooch, "retrieve", fail_download)
    source = DatasetSource(None, quick=False)
    assert "are downloaded" in source.describe_location()
    loaded_data = source.load_dataset("rectangles")
    assert loaded_data.origin == "regenerated"
    assert "download" in loaded_data.note


def test_quick_run_shuffles_dataset_sorted_by_class(input_directory, monkeypatch):
    y = np.repeat([0, 1], 100)
    X = np.tile(y[:, None], 784).astype(np.float32)
    dataset = datasets.Dataset(X, y, X, y)
    monkeypatch.setattr(datasets, "load_larochelle", lambda *_: dataset)
    loaded_data = DatasetSource(input_directory, quick=True).load_dataset("convex")
    assert loaded_data.origin == "original"
    for X, y in loaded_data.dataset[:2], loaded_data.dataset[2:]:
        assert len(y) == 60
        assert 0.3 < y.mean() < 0.7
        np.testing.assert_array_equal(X[:, 0], y)


@pytest.mark.parametrize("seed", range(5))
def test_subsets_are_class_balanced_and_shuffled(seed):
    y = np.random.default_rng(seed).choice(4, 400, p=[0.1, 0.2, 0.3, 0.4])
    subset = sample_balanced_subset(y, 80, seed)
    assert np.bincount(y[np.unique(subset)]).tolist() == [20] * 4
    assert len(set(y[subset[-20:]])) > 1
    assert set(subset) != set(sample_balanced_subset(y, 80, seed + 1))


def test_published_rectangles_have_origin_original(data_directory):
    loaded_data = DatasetSource(data_directory, quick=False).load_dataset("rectangles")
    assert loaded_data.origin == "original"
    assert "1,200 training and 50,000 test rows" in loaded_data.note
