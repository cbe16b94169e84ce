"""The zip archive of a saved model: a JSON manifest, and one .npy member per array."""

import json
import math
import os
import shutil
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from sklearn.utils.validation import check_is_fitted

from .._layers import Layer
from .._utils import memory
from .._utils.files import write_atomically
from .migration import migrate_tree
from .schema import VERSION
from .tree import ModelDecoder, ModelEncoder

FORMAT_NAME = "mlkernel"
MANIFEST_NAME = "model.json"
MAX_MANIFEST_BYTES = 64e6  # parsing takes many times as much memory
ALLOWED_DTYPE_KINDS = "biufUSMm"


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to a file that every later release can load.

    The file is replaced atomically, so a failed write leaves the previous file intact.

    Parameters
    ----------
    model : estimator
        A fitted estimator or transformer of mlkernel's, or a Pipeline of them.
    path : str or path-like
        The file to write; ".mlk" is the conventional extension.

    Examples
    --------
    >>> import tempfile
    >>> from mlkernel import KernelMachine, load, save
    >>> machine = KernelMachine().fit([[0.0], [1.0]], ["low", "high"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(machine, f"{directory}/model.mlk")
    ...     print(load(f"{directory}/model.mlk").predict([[0.9]]))
    ['high']
    """
    check_is_fitted(model)
    encoder = ModelEncoder()
    manifest = json.dumps(
        {"format": FORMAT_NAME, "version": VERSION, "model": encoder.encode(model)}
    )
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"The model's settings and labels take {memory.format_size(len(manifest))}, "
            f"over the format's limit of {memory.format_size(MAX_MANIFEST_BYTES)}."
        )
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path.name}: {path.parent} is not a directory.")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.exists():
            shutil.copymode(path, temporary_path)
        _write_archive(file, manifest, encoder.arrays)
        file.flush()
        os.fsync(file.fileno())


def _write_archive(file: IO[bytes], manifest: str, arrays: list[np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST_NAME), manifest)
        for array_index, array in enumerate(arrays):
            with archive.open(f"{array_index}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)


def load(path: str | os.PathLike[str], layer_classes: Sequence[type[Layer]] = ()) -> Any:
    """Read a model that `save` wrote. No code in the file is executed.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    layer_classes : sequence of type, default=()
        The classes of any custom layers that the model uses.

    Returns
    -------
    estimator
        The model, whose predictions are identical to those of the saved model.

    Raises
    ------
    ValueError
        If the file is truncated, corrupted, not a saved model, too large for memory, or of
        a newer format version.

    Examples
    --------
    >>> import tempfile
    >>> from mlkernel import ArcCosineSampler, load, save
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(ArcCosineSampler([2]).fit([[1.0]]), f"{directory}/sampler.mlk")
    ...     load(f"{directory}/sampler.mlk")
    ArcCosineSampler(layers=[2])
    """
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_model(archive, os.fstat(file.fileno()).st_size, layer_classes)
        except zipfile.BadZipFile as error:
            raise ValueError(
                f"Cannot load {path}: it is truncated, corrupted or not a saved model "
                f"({error})."
            ) from None
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from None
        except (
            LookupError,
            TypeError,
            AttributeError,
            RuntimeError,
            EOFError,
            OSError,
            ArithmeticError,
        ) as error:
            raise ValueError(f"Cannot load {path}: it is corrupted ({error!r}).") from None


def _read_model(archive: zipfile.ZipFile, file_size: int, layer_classes: Sequence[type]) -> Any:
    if MANIFEST_NAME not in archive.namelist():
        raise ValueError(f"it is not a saved model: it has no {MANIFEST_NAME}.")
    total_bytes = sum(member.file_size for member in archive.infolist())
    manifest_bytes = archive.getinfo(MANIFEST_NAME).file_size
    if total_bytes > file_size or manifest_bytes > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"it is oversized: its members total {total_bytes:,} bytes in a file of "
            f"{file_size:,}, or {MANIFEST_NAME} exceeds "
            f"{memory.format_size(MAX_MANIFEST_BYTES)}."
        )
    if total_bytes > (usable_bytes := memory.get_usable_memory()):
        raise ValueError(
            f"it is oversized: it needs {memory.format_size(total_bytes)} of memory, and "
            f"{memory.format_size(usable_bytes)} is free."
        )
    manifest = json.loads(archive.read(MANIFEST_NAME))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT_NAME:
        raise ValueError("it is not a model saved by mlkernel.")
    if manifest["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"its format version is {manifest['version']!r}, newer than the {VERSION} "
            "that this release reads. Upgrade mlkernel."
        )
    tree = migrate_tree(manifest["model"], manifest["version"])
    model = ModelDecoder(partial(_read_array, archive), layer_classes).decode(tree)
    check_is_fitted(model)
    return model


def _read_array(archive: zipfile.ZipFile, array_index: int) -> np.ndarray:
    info = archive.getinfo(f"{array_index}.npy")
    with archive.open(info) as member:
        # Reading to the end verifies the CRC before NumPy can parse a corrupted header.
        while member.read(2**22):
            pass
        member.seek(0)
        npy.read_magic(member)
        shape, _, dtype = npy.read_array_header_1_0(member)
        if dtype.kind not in ALLOWED_DTYPE_KINDS:
            raise ValueError(f"{info.filename} has the unsupported dtype {dtype}.")
        if member.tell() + math.prod(shape) * max(1, dtype.itemsize) != info.file_size:
            raise ValueError(f"{info.filename} is truncated or oversized for shape {shape}.")
        member.seek(0)
        array = npy.read_array(member, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)
