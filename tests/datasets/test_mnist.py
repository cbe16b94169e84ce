import gzip

import numpy as np
import pytest

from mlkernel.datasets import load_fashion_mnist, load_mnist

LOADERS = {"mnist": load_mnist, "fashion-mnist": load_fashion_mnist}


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("name", LOADERS)
def test_loaders_find_files_in_given_directory(name, suffix, write_idx, input_directory):
    write_idx(name, suffix=suffix).assert_equals(LOADERS[name](input_directory))


def test_loaders_find_files_in_named_subdirectories(write_idx, input_directory):
    written = {name: write_idx(name, subdirectory=name) for name in LOADERS}
    for name, load in LOADERS.items():
        written[name].assert_equals(load(input_directory))
        written[name].assert_equals(load(input_directory / name))


def test_loaders_distinguish_nested_dataset_directories(write_idx, input_directory):
    digits = write_idx()
    fashion = write_idx("fashion-mnist", "fashion-mnist")
    digits.assert_equals(load_mnist(input_directory))
    fashion.assert_equals(load_fashion_mnist(input_directory))


def test_load_mnist_accepts_dot_idx_file_names(write_idx, input_directory):
    written = write_idx(suffix="")
    for path in written.files:
        path.rename(path.with_name(path.name.replace("-idx", ".idx")))
    written.assert_equals(load_mnist(input_directory))


@pytest.mark.parametrize("subdirectory", ["", "mnist"])
def test_load_mnist_rejects_fashion_mnist_files(subdirectory, write_idx, input_directory):
    write_idx("fashion-mnist", subdirectory)
    for _ in "parsed", "cached":
        with pytest.raises(FileNotFoundError, match="belongs to fashion-mnist, not to"):
            load_mnist(input_directory)


def test_load_fashion_mnist_rejects_single_mnist_file(write_idx, input_directory):
    write_idx().files[3].replace(write_idx("fashion-mnist", "fashion-mnist").files[3])
    with pytest.raises(FileNotFoundError, match=r"t10k-labels.* belongs to mnist"):
        load_fashion_mnist(input_directory)


def test_load_mnist_warns_on_modified_values(write_idx, input_directory):
    path = write_idx(suffix="").files[2]
    path.write_bytes(path.read_bytes()[:-784] + bytes(784))
    with pytest.warns(UserWarning, match="published mnist.* t10k-images") as warning_records:
        assert not load_mnist(input_directory).X_test[-1].any()
    assert warning_records[0].filename == __file__


def test_loader_errors_name_missing_files(write_idx, input_directory):
    write_idx(subdirectory="mnist").files[1].unlink()
    with pytest.raises(FileNotFoundError, match="with train-labels-idx1-ubyte, gzip"):
        load_mnist(input_directory)
    with pytest.raises(FileNotFoundError, match="subdirectory 'fashion-mnist'"):
        load_fashion_mnist(input_directory)


@pytest.mark.parametrize(
    ("file_index", "suffix", "corrupt_bytes", "message"),
    [
        (0, "", lambda data: b"", "only 0 bytes"),
        (0, "", lambda data: data[:-784], "2352 values, not 3136"),
        (0, "", lambda data: data + b"\n", "3137 values"),
        (0, "", lambda data: data[:15] + b"\x20" + data[16:], "n x 28 x 28"),
        (0, "", lambda data: data[:2] + b"\x0d" + data[3:], "header"),
        (0, "", lambda data: data[:4] + b"\xff" * 4 + data[8:], "3136 values, not"),
        (0, "", gzip.compress, "header"),
        (1, "", lambda data: data[:-1] + b"\x0a", "label 10"),
        (1, "", lambda data: data[:7] + b"\x03" + data[8:-1], "3 labels for the 4"),
        (2, ".gz", lambda data: data[:-20], "ended"),
        (2, ".gz", lambda data: data[:500] + bytes(20) + data[520:], "CRC"),
        (3, ".gz", lambda data: b"<html>Not found</html>", "Not a gzipped file"),
    ],
)
def test_load_mnist_rejects_malformed_files_without_caching(
    file_index, suffix, corrupt_bytes, message, write_idx, input_directory, cache_directory
):
    path = write_idx(suffix=suffix).files[file_index]
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name} is truncated.*{message}.*new copy"):
        load_mnist(input_directory)
    assert not cache_directory.exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "expected_mean", "expected_labels"),
    [("mnist", 0.1307, [5, 0, 4, 1, 9]), ("fashion-mnist", 0.2860, [9, 0, 0, 3, 0])],
)
def test_original_datasets_match_known_statistics(
    name, expected_mean, expected_labels, require_data_file
):
    X, y, X_test, _ = LOADERS[name](require_data_file(name))
    assert (X.shape, X_test.shape) == ((60_000, 784), (10_000, 784))
    assert X.mean(dtype=float) == pytest.approx(expected_mean, abs=1e-4)
    np.testing.assert_array_equal(y[:5], expected_labels)
