import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from mlkernel.datasets import _larochelle, load_fashion_mnist, load_larochelle, load_mnist


@pytest.fixture
def read_spy(monkeypatch):
    monkeypatch.setattr(_larochelle, "_read_dataset", Mock(wraps=_larochelle._read_dataset))
    return _larochelle._read_dataset


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def test_second_load_reads_cache_without_parsing(write_larochelle, input_directory, read_spy):
    written = write_larochelle()
    load_larochelle("convex", input_directory).X_train[:] = 0
    written.assert_equals(load_larochelle("convex", input_directory))
    assert read_spy.call_count == 1
    assert list_files(input_directory) == sorted(written.files)


def test_cache_detects_edit_with_same_size_and_mtime(
    write_larochelle, input_directory, cache_directory
):
    path = write_larochelle().files[1]
    load_larochelle("convex", input_directory)
    original_stat = path.stat()
    path.write_bytes(b"0.125".rjust(16) + path.read_bytes()[16:])
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert load_larochelle("convex", input_directory).X_test[0, 0] == 0.125
    assert len(list_files(cache_directory)) == 1


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: b"not an archive",
        lambda data: data[: len(data) // 2],
        lambda data: data[:5000] + bytes(4) + data[5004:],
        lambda data: data.replace(b"(4, 784)", b"(1, 784)"),
    ],
)
def test_corrupted_cache_entry_is_rebuilt(
    corrupt_bytes, write_larochelle, input_directory, cache_directory, read_spy
):
    written = write_larochelle()
    load_larochelle("convex", input_directory)
    (entry,) = list_files(cache_directory)
    entry.write_bytes(corrupt_bytes(entry.read_bytes()))
    for _ in "healing", "healed":
        written.assert_equals(load_larochelle("convex", input_directory))
        assert read_spy.call_count == 2


def test_interrupted_cache_write_leaves_no_files(
    write_larochelle, input_directory, cache_directory, monkeypatch
):
    def write_partial_file(path, **arrays):
        path.write_bytes(b"PK")
        raise KeyboardInterrupt

    write_larochelle()
    monkeypatch.setattr(np, "savez", write_partial_file)
    with pytest.raises(KeyboardInterrupt):
        load_larochelle("convex", input_directory)
    assert list_files(cache_directory) == []


def test_loader_warns_and_succeeds_with_unwritable_cache(
    write_larochelle, input_directory, cache_directory
):
    written = write_larochelle()
    cache_directory.write_text("A file is in the way, which stops even root.")
    with pytest.warns(UserWarning, match="MLKERNEL_CACHE"):
        written.assert_equals(load_larochelle("convex", input_directory))


def test_concurrent_loads_create_one_cache_entry(
    write_larochelle, input_directory, cache_directory
):
    written = write_larochelle(zipped=True)
    with ThreadPoolExecutor(4) as pool:
        for dataset in pool.map(load_larochelle, ["convex"] * 8, [input_directory] * 8):
            written.assert_equals(dataset)
    assert len(list_files(cache_directory)) == 1


def test_loader_downloads_dataset_once(write_larochelle, download_server):
    written = write_larochelle(zipped=True)
    for _ in range(2):
        written.assert_equals(load_larochelle("convex"))
    assert download_server.n_downloads == 1


def test_downloads_with_equal_file_names_are_cached_separately(write_idx, download_server):
    digits = write_idx("mnist", "mnist")
    fashion = write_idx("fashion-mnist", "fashion-mnist")
    for _ in range(2):
        digits.assert_equals(load_mnist())
        fashion.assert_equals(load_fashion_mnist())
    assert download_server.n_downloads == 8


def test_truncated_download_is_discarded(write_larochelle, download_server, cache_directory):
    written = write_larochelle(zipped=True)
    download_server.max_response_bytes = 3000
    with pytest.raises(ValueError, match=r"download of .*convex\.zip.*Try again"):
        load_larochelle("convex")
    assert list_files(cache_directory) == []
    download_server.max_response_bytes = None
    written.assert_equals(load_larochelle("convex"))


def test_download_with_checksum_mismatch_is_discarded(write_larochelle, cache_directory):
    (path,) = write_larochelle(zipped=True).files
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(ValueError, match=r"convex\.zip does not have the checksum"):
        load_larochelle("convex")
    assert list_files(cache_directory) == []


def test_download_raises_file_not_found_on_http_404(cache_directory):
    with pytest.raises(FileNotFoundError, match=r"convex\.zip could not be downloaded"):
        load_larochelle("convex")
    assert list_files(cache_directory) == []


def test_corrupted_cached_archive_is_downloaded_again(
    write_larochelle, download_server, cache_directory
):
    written = write_larochelle(zipped=True)
    load_larochelle("convex")
    next(cache_directory.rglob("convex.zip")).write_bytes(b"PK")
    written.assert_equals(load_larochelle("convex"))
    assert download_server.n_downloads == 2
