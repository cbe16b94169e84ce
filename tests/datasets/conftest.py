import dataclasses
import gzip
import hashlib
import os
import threading
import zipfile
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from mlkernel.datasets import Dataset, _larochelle, _mnist


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MLKERNEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def require_data_file():
    """Provide a function that returns MLKERNEL_DATA, or skips if file `name` is not in it."""

    def get_data_directory(name):
        directory = os.environ.get("MLKERNEL_DATA")
        if not directory or not Path(directory, name).exists():
            pytest.skip(f"requires {name} in the MLKERNEL_DATA directory")
        return directory

    return get_data_directory


def make_random_uint8_dataset(seed, n_classes):
    rng = np.random.default_rng(seed)
    return Dataset(
        rng.integers(256, size=(4, 784), dtype=np.uint8),
        rng.integers(n_classes, size=4, dtype=np.uint8),
        rng.integers(256, size=(3, 784), dtype=np.uint8),
        rng.integers(n_classes, size=3, dtype=np.uint8),
    )


@dataclasses.dataclass
class WrittenDataset:
    """A data set of seven images, and the files that store it in the original format."""

    raw: Dataset
    files: list[Path]

    def assert_equals(self, dataset):
        assert [array.dtype for array in dataset] == [np.float32, np.int64] * 2
        for array, raw in zip(dataset, self.raw, strict=True):
            assert array.flags.c_contiguous
            assert array.flags.writeable
            np.testing.assert_allclose(array, raw / 255 if raw.ndim == 2 else raw, 2e-7)


@pytest.fixture
def write_larochelle(input_directory, monkeypatch):
    def write_dataset(name="convex", *, zipped=False, by_columns=False):
        source = dataclasses.replace(_larochelle._SOURCES[name], n_train=4, n_test=3)
        raw = make_random_uint8_dataset(0, source.n_classes)
        files = [input_directory / source.train_member, input_directory / source.test_member]
        for path, X, y in zip(files, raw[::2], raw[1::2], strict=True):
            pixels = [x.reshape(28, 28).ravel("F" if by_columns else "C") for x in X]
            path.parent.mkdir(exist_ok=True)
            np.savetxt(path, np.c_[np.divide(pixels, 255), y], "%16.7e", delimiter="")
        if zipped:
            path = input_directory / source.archive_name
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                for member in files:
                    archive.write(member, member.relative_to(input_directory))
                    member.unlink()
            files = [path]
            sha1 = hashlib.sha1(path.read_bytes()).hexdigest()
            source = dataclasses.replace(source, sha1=sha1)
        monkeypatch.setitem(_larochelle._SOURCES, name, source)
        return WrittenDataset(raw, files)

    return write_dataset


@pytest.fixture
def write_idx(input_directory, monkeypatch):
    def write_dataset(name="mnist", subdirectory="", suffix=".gz"):
        raw = make_random_uint8_dataset(len(name), 10)
        (input_directory / subdirectory).mkdir(exist_ok=True)
        files = [
            input_directory / subdirectory / (file + suffix) for file in _mnist._FILE_NAMES
        ]
        for path, values in zip(files, raw, strict=True):
            header = [2051, len(values), 28, 28] if values.ndim == 2 else [2049, len(values)]
            data = np.array(header, ">u4").tobytes() + values.tobytes()
            path.write_bytes(gzip.compress(data) if suffix else data)
        source = dataclasses.replace(
            _mnist._SOURCES[name],
            download_md5s=[hashlib.md5(path.read_bytes()).hexdigest() for path in files],
            value_crcs=[zlib.crc32(values) for values in raw],
        )
        monkeypatch.setitem(_mnist._SOURCES, name, source)
        return WrittenDataset(raw, files)

    return write_dataset


class TruncatingRequestHandler(SimpleHTTPRequestHandler):
    def copyfile(self, source, destination):
        self.server.n_downloads += 1
        destination.write(source.read(self.server.max_response_bytes))

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def download_server(input_directory, monkeypatch):
    """Serve `input_directory` on localhost and redirect all download URLs to that server."""
    handler = partial(TruncatingRequestHandler, directory=input_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.n_downloads = 0
        server.max_response_bytes = None
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_larochelle, "_URL", url)
        for name, source in _mnist._SOURCES.items():
            local_source = dataclasses.replace(source, url=f"{url}{name}/")
            monkeypatch.setitem(_mnist._SOURCES, name, local_source)
        threading.Thread(target=server.serve_forever, args=[0.002]).start()
        yield server
        server.shutdown()
