"""Readers of the two file formats: `.amat` text and binary IDX."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ._dataset import N_PIXELS

_IDX_UNSIGNED_BYTES = b"\0\0\x08"


@contextmanager
def translate_read_errors(path: Path | zipfile.Path) -> Iterator[None]:
    """Re-raise errors from malformed contents as a ValueError with `path` and a hint."""
    try:
        yield
    except PermissionError:
        raise
    except (
        EOFError,
        OSError,  # An invalid gzip file, or an invalid offset in a zip file.
        RuntimeError,  # A zip file that declares encryption or an unknown compression.
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(
            f"{path} is truncated or malformed: {str(error).rstrip('.')}. "
            "Replace it with a new copy."
        ) from error


def read_amat(
    path: Path | zipfile.Path, n_samples: int, n_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Read `n_samples` lines of 784 pixels and a label, with one line in memory at a time."""
    X = np.empty((n_samples, N_PIXELS), np.float32)
    y = np.empty(n_samples, np.int64)
    n_read = 0
    with translate_read_errors(path), path.open(encoding="utf-8-sig") as lines:
        for line_number, line in enumerate(lines, start=1):
            if line.lstrip()[:1] in ("", "#"):
                continue
            if n_read == n_samples:
                raise ValueError(f"it has more than {n_samples} rows")
            try:
                X[n_read], y[n_read] = _parse_row(line, n_classes)
            except ValueError as error:
                # NumPy parsed a single line, so its row number is always 0.
                cause = str(error).replace("row 0, ", "")
                raise ValueError(f"on line {line_number}, {cause}") from None
            n_read += 1
        if n_read < n_samples:
            raise ValueError(f"it has {n_read} rows instead of {n_samples}")
    return X, y


def _parse_row(line: str, n_classes: int) -> tuple[np.ndarray, int]:
    values = np.loadtxt([line], ndmin=1)
    if len(values) != N_PIXELS + 1:
        raise ValueError(f"{len(values)} values instead of {N_PIXELS} and a label")
    pixels = values[:-1]
    label = float(values[-1])
    for extreme in pixels.min(), pixels.max():
        if not 0 <= extreme <= 1:
            raise ValueError(f"the pixel {extreme:g} is not between 0 and 1")
    if label not in range(n_classes):
        raise ValueError(f"the label {label:g} is not one of 0 to {n_classes - 1}")
    return pixels, int(label)


def read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    """Read a uint8 IDX file, gzipped or not, as an array of shape (n, *item_shape)."""
    n_axes = 1 + len(item_shape)
    header = struct.Struct(f">3sB{n_axes}I")
    with translate_read_errors(path):
        data = path.read_bytes()
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        if len(data) < header.size:
            raise ValueError(f"it has only {len(data)} bytes")
        magic_bytes, rank, *shape = header.unpack_from(data)
        if (magic_bytes, rank, *shape[1:]) != (_IDX_UNSIGNED_BYTES, n_axes, *item_shape):
            expected = " x ".join(map(str, ("n", *item_shape)))
            raise ValueError(f"its header does not describe {expected} bytes")
        values = np.frombuffer(data, np.uint8, offset=header.size)
        if len(values) != math.prod(shape):
            raise ValueError(f"it has {len(values)} values, not {math.prod(shape)}")
        return values.reshape(shape)
