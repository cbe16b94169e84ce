"""MNIST and Fashion-MNIST, which have the same format and the same file names."""

import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ._cache import download_file, load_cached_dataset
from ._dataset import N_PIXELS, SIDE_LENGTH, Dataset, DirectoryPath
from ._formats import read_idx, translate_read_errors

# In the order of Dataset's fields, as are the checksums below.
_FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_N_CLASSES = 10


@dataclass(frozen=True)
class _IdxSource:
    url: str
    download_md5s: tuple[str, ...]
    # CRCs of the array values, which identify the data set regardless of compression.
    value_crcs: tuple[int, ...]


_SOURCES = {
    "mnist": _IdxSource(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        (0xF3639B56, 0xBA07E8EF, 0xE4CA5F57, 0xEE8604D9),
    ),
    "fashion-mnist": _IdxSource(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        (0xAE65DCCD, 0x2ED6E46A, 0x12728439, 0x242BC73F),
    ),
}


def load_mnist(folder: DirectoryPath | None = None) -> Dataset:
    """Load MNIST, the handwritten digits of LeCun and Cortes.

    Parameters
    ----------
    folder : path-like, optional
        A directory with the four IDX files, gzipped or not, directly or in a subdirectory
        `mnist`. It is only read. If None, the files are downloaded once and cached.

    Returns
    -------
    Dataset
        60,000 training rows and 10,000 test rows.

    Raises
    ------
    FileNotFoundError
        If a file is missing, is Fashion-MNIST's, or cannot be downloaded.
    ValueError
        If a file or a download is truncated or malformed.

    Examples
    --------
    >>> from mlkernel.datasets import load_mnist
    >>> load_mnist("~/data").y_train[:5]  # doctest: +SKIP
    array([5, 0, 4, 1, 9])
    """
    return _load_idx_dataset("mnist", folder)


def load_fashion_mnist(folder: DirectoryPath | None = None) -> Dataset:
    """Load Fashion-MNIST, Zalando Research's ten classes of clothing.

    Parameters
    ----------
    folder : path-like, optional
        A directory with the four IDX files, gzipped or not, directly or in a subdirectory
        `fashion-mnist`. It is only read. If None, the files are downloaded once and cached.

    Returns
    -------
    Dataset
        60,000 training rows and 10,000 test rows.

    Raises
    ------
    FileNotFoundError
        If a file is missing, is MNIST's, or cannot be downloaded.
    ValueError
        If a file or a download is truncated or malformed.

    Examples
    --------
    >>> from mlkernel.datasets import load_fashion_mnist
    >>> load_fashion_mnist("~/data").y_train[:5]  # doctest: +SKIP
    array([9, 0, 0, 3, 0])
    """
    return _load_idx_dataset("fashion-mnist", folder)


def _load_idx_dataset(name: str, directory: DirectoryPath | None) -> Dataset:
    source = _SOURCES[name]
    if directory is None:
        paths = [
            download_file(name, f"{source.url}{file_name}.gz", f"md5:{md5}")
            for file_name, md5 in zip(_FILE_NAMES, source.download_md5s, strict=True)
        ]
    else:
        paths = _find_idx_files(name, Path(directory).expanduser())
    raw_dataset = load_cached_dataset(
        name, paths, lambda: Dataset(*_read_split(*paths[:2]), *_read_split(*paths[2:]))
    )
    _check_dataset_identity(name, paths, raw_dataset)
    return Dataset(
        np.divide(raw_dataset.X_train, 255, dtype=np.float32),
        raw_dataset.y_train.astype(np.int64),
        np.divide(raw_dataset.X_test, 255, dtype=np.float32),
        raw_dataset.y_test.astype(np.int64),
    )


def _find_idx_files(name: str, directory: Path) -> list[Path]:
    """Locate the four files in a single directory, so that two data sets are never mixed."""
    candidates = directory / name, directory
    source_directory = max(candidates, key=lambda path: len(_list_idx_files(path)))
    paths_by_name = _list_idx_files(source_directory)
    if missing := [file_name for file_name in _FILE_NAMES if file_name not in paths_by_name]:
        raise FileNotFoundError(
            f"{source_directory} is not a directory with {', '.join(missing)}, gzipped or not. "
            + _format_error_hint(name)
        )
    return [paths_by_name[file_name] for file_name in _FILE_NAMES]


def _list_idx_files(directory: Path) -> dict[str, Path]:
    # Extractors that restore the name stored in MNIST's gzip files write ".idx" for "-idx".
    return {
        file_name: directory / name_variant
        for file_name in _FILE_NAMES
        for name_variant in (f"{file_name}.gz", file_name.replace("-idx", ".idx"), file_name)
        if (directory / name_variant).is_file()
    }


def _format_error_hint(name: str) -> str:
    return (
        f"Put the four files from {_SOURCES[name].url} in a subdirectory {name!r} of the "
        "data directory, or pass no directory to download them."
    )


def _read_split(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    X = read_idx(images_path, (SIDE_LENGTH, SIDE_LENGTH)).reshape(-1, N_PIXELS)
    y = read_idx(labels_path, ())
    with translate_read_errors(labels_path):
        if len(y) != len(X):
            raise ValueError(
                f"it has {len(y)} labels for the {len(X)} images of {images_path.name}"
            )
        if (y >= _N_CLASSES).any():
            raise ValueError(f"the label {y.max()} is not one of 0 to {_N_CLASSES - 1}")
    return X, y


def _check_dataset_identity(name: str, paths: list[Path], raw_dataset: Dataset) -> None:
    """Reject files of the other data set, and warn about files that match neither."""
    dataset_names_by_crc = {
        crc: dataset_name
        for dataset_name, source in _SOURCES.items()
        for crc in source.value_crcs
    }
    crcs = [zlib.crc32(values.data) for values in raw_dataset]
    for path, crc in zip(paths, crcs, strict=True):
        if dataset_names_by_crc.get(crc, name) != name:
            raise FileNotFoundError(
                f"{path} belongs to {dataset_names_by_crc[crc]}, not to {name}. "
                + _format_error_hint(name)
            )
    expected_crcs = _SOURCES[name].value_crcs
    mismatched_files = [
        path.name
        for path, crc, expected in zip(paths, crcs, expected_crcs, strict=True)
        if crc != expected
    ]
    if mismatched_files:
        warnings.warn(
            f"{paths[0].parent} does not contain the published {name}: the values in "
            f"{', '.join(mismatched_files)} differ.",
            stacklevel=4,
        )
