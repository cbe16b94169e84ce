"""The user's cache of downloaded files and of the arrays parsed from files."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .._utils.files import write_atomically
from ._dataset import Dataset

# Increment this whenever a reader returns different arrays for the same file contents.
_READERS_VERSION = 1


def get_cache_directory() -> Path:
    """Return MLKERNEL_CACHE, or else the platform's cache directory for mlkernel."""
    import pooch

    directory = os.environ.get("MLKERNEL_CACHE") or pooch.os_cache("mlkernel")
    return Path(directory).expanduser()


def download_file(name: str, url: str, checksum: str) -> Path:
    """Return the path of a checksum-verified file of data set `name`, downloaded if needed."""
    import pooch
    from requests.exceptions import ChunkedEncodingError, RequestException

    file_name = url.rpartition("/")[2]
    directory = get_cache_directory() / "downloads" / name
    error_hint = f"Try again, or copy {file_name} to a directory and pass that directory."
    try:
        return Path(pooch.retrieve(url, checksum, file_name, directory, progressbar=True))
    except ChunkedEncodingError as error:
        raise ValueError(f"The download of {url} was truncated. {error_hint}") from error
    except RequestException as error:
        raise FileNotFoundError(f"{url} could not be downloaded. {error_hint}") from error
    except ValueError as error:
        raise ValueError(
            f"The download of {url} does not have the checksum {checksum}, "
            f"and was discarded. {error_hint}"
        ) from error


def load_cached_dataset(
    name: str, source_paths: Sequence[Path], read_dataset: Callable[[], Dataset]
) -> Dataset:
    """Return `read_dataset()`, cached while the contents of `source_paths` are unchanged.

    Each data set has one entry, so the cache does not grow when its files change.
    """
    entry_path = get_cache_directory() / "parsed" / f"{name}.npz"
    # Hash the contents: an edit can preserve size and mtime, and a copy can change mtime.
    key = " ".join([str(_READERS_VERSION), *map(_compute_file_digest, source_paths)])
    dataset = _read_cache_entry(entry_path, key)
    if dataset is None:
        dataset = read_dataset()
        try:
            _write_cache_entry(entry_path, key, dataset)
        except OSError as error:
            warnings.warn(
                f"{name} will be parsed again next time, because {entry_path} could not be "
                f"written ({error}). Set MLKERNEL_CACHE to a writable directory.",
                stacklevel=3,
            )
    return dataset


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_cache_entry(entry_path: Path, key: str) -> Dataset | None:
    try:
        with entry_path.open("rb") as file, np.load(file) as stored:
            if stored["key"] != key or stored.zip.testzip():
                return None
            return Dataset(*(stored[field] for field in Dataset._fields))
    except Exception:
        # A corrupted entry raises many exception types; parsing again handles all of them.
        return None


def _write_cache_entry(entry_path: Path, key: str, dataset: Dataset) -> None:
    """Write a cache entry atomically."""
    entry_path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(entry_path) as temporary_path:
        np.savez(temporary_path, key=key, **dataset._asdict())
