"""The eight data sets of Larochelle, Erhan, Courville, Bergstra and Bengio (2007)."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ._cache import download_file, load_cached_dataset
from ._dataset import SIDE_LENGTH, Dataset, DirectoryPath
from ._formats import read_amat, translate_read_errors

_URL = "http://www.iro.umontreal.ca/~lisa/icml2007data/"

_PathType = TypeVar("_PathType", Path, zipfile.Path)


@dataclass(frozen=True)
class _LarochelleSource:
    archive_name: str
    sha1: str
    train_member: str
    test_member: str
    n_classes: int = 10
    # The files store no row count, so only these detect truncation at a line boundary.
    n_train: int = 12_000
    n_test: int = 50_000
    is_transposed: bool = False


_SOURCES = {
    "convex": _LarochelleSource(
        "convex.zip",
        "61eab3c60e0e1caeaa0b82abf827f1809cfd2ef9",
        "convex_train.amat",
        "50k/convex_test.amat",
        n_classes=2,
        n_train=8_000,
    ),
    "rectangles": _LarochelleSource(
        "rectangles.zip",
        "b8d456b1f83bea5efebe76a47a9535adc4b72586",
        "rectangles_train.amat",
        "rectangles_test.amat",
        n_classes=2,
        n_train=1_200,
    ),
    "rectangles-image": _LarochelleSource(
        "rectangles_images.zip",
        "2700ba92129ae195e93070d8b27f830323573a57",
        "rectangles_im_train.amat",
        "rectangles_im_test.amat",
        n_classes=2,
    ),
    "mnist-basic": _LarochelleSource(
        "mnist.zip",
        "14ac2e9135705499b80bf7efac981377940150c8",
        "mnist_train.amat",
        "mnist_test.amat",
    ),
    "mnist-rot": _LarochelleSource(
        "mnist_rotation_new.zip",
        "e67f72fa42029f62fd8eb92b0638c1b9761c9a63",
        "mnist_all_rotation_normalized_float_train_valid.amat",
        "mnist_all_rotation_normalized_float_test.amat",
    ),
    "mnist-back-rand": _LarochelleSource(
        "mnist_background_random.zip",
        "75e11ec966459c1162979e78ab4e21f9ab7fb5cd",
        "mnist_background_random_train.amat",
        "mnist_background_random_test.amat",
        is_transposed=True,
    ),
    "mnist-back-image": _LarochelleSource(
        "mnist_background_images.zip",
        "fb6fce9ed6372e0068ff7cb3e7b9e78dbda7ceae",
        "mnist_background_images_train.amat",
        "mnist_background_images_test.amat",
        is_transposed=True,
    ),
    "mnist-rot-back-image": _LarochelleSource(
        "mnist_rotation_back_image_new.zip",
        "902bb7e96136dd76e9f2924d7fdb9eb832f7bc33",
        "mnist_all_background_images_rotation_normalized_train_valid.amat",
        "mnist_all_background_images_rotation_normalized_test.amat",
    ),
}


def load_larochelle(name: str, folder: DirectoryPath | None = None) -> Dataset:
    """Load one of the eight benchmark data sets of Larochelle et al. (2007).

    Parameters
    ----------
    name : str
        One of "convex", "rectangles", "rectangles-image", "mnist-basic", "mnist-rot",
        "mnist-back-rand", "mnist-back-image" and "mnist-rot-back-image".
    folder : path-like, optional
        A directory with the data set's zip file, or its extracted `.amat` files. It is only
        read. If None, the zip file is downloaded once and cached.

    Returns
    -------
    Dataset
        12,000 training rows (convex 8,000, rectangles 1,200) and 50,000 test rows.

    Raises
    ------
    FileNotFoundError
        If a file is not in `folder`, or cannot be downloaded.
    ValueError
        If a file or a download is truncated or malformed.

    Examples
    --------
    >>> from mlkernel.datasets import load_larochelle
    >>> load_larochelle("convex", "~/data").X_train.shape  # doctest: +SKIP
    (8000, 784)
    """
    if name not in _SOURCES:
        raise ValueError(f"name must be one of {', '.join(_SOURCES)}; got {name!r}.")
    source = _SOURCES[name]
    if folder is None:
        archive = download_file(name, _URL + source.archive_name, f"sha1:{source.sha1}")
    else:
        archive = Path(folder).expanduser() / source.archive_name
    if archive.is_file():
        return load_cached_dataset(name, [archive], lambda: _read_archive(source, archive))

    files = _find_members(source, archive.parent)
    if missing := _format_missing_members(source, files):
        raise FileNotFoundError(
            f"{archive.parent} is not a directory with {source.archive_name}, or with its "
            f"{missing}. Put {_URL}{source.archive_name} there, or pass no directory to "
            "download it."
        )
    return load_cached_dataset(name, list(files.values()), lambda: _read_dataset(source, files))


def _find_members(source: _LarochelleSource, root: _PathType) -> dict[str, _PathType]:
    """Locate the members under `root`, also flattened or under the archive's stem."""
    files = {}
    for member in source.train_member, source.test_member:
        for parent in root, root / Path(source.archive_name).stem:
            for path in parent / member, parent / Path(member).name:
                if member not in files and path.exists():
                    files[member] = path
    return files


def _format_missing_members(source: _LarochelleSource, files: dict[str, _PathType]) -> str:
    members = source.train_member, source.test_member
    return " and ".join(member for member in members if member not in files)


def _read_archive(source: _LarochelleSource, path: Path) -> Dataset:
    with translate_read_errors(path):
        archive = zipfile.ZipFile(path)
    with archive:
        files = _find_members(source, zipfile.Path(archive))
        with translate_read_errors(path):
            if missing := _format_missing_members(source, files):
                raise ValueError(f"it lacks {missing}")
        return _read_dataset(source, files)


def _read_dataset(source: _LarochelleSource, files: dict[str, _PathType]) -> Dataset:
    X_train, y_train = read_amat(files[source.train_member], source.n_train, source.n_classes)
    X_test, y_test = read_amat(files[source.test_member], source.n_test, source.n_classes)
    if source.is_transposed:
        for X in X_train, X_test:
            # Transpose one image at a time, to avoid a copy of X.
            for image in X.reshape(-1, SIDE_LENGTH, SIDE_LENGTH):
                image[:] = image.T
    return Dataset(X_train, y_train, X_test, y_test)
