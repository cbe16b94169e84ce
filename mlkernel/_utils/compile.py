"""Decorators that compile loops with numba, and the maintenance of their disk cache."""

import re
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import numba

Loop = TypeVar("Loop", bound=Callable[..., object])

# Fused multiply-add is the only default fast-math flag: infinities must be preserved.
OPTIONS: dict[str, object] = {"error_model": "numpy", "fastmath": {"contract"}}

CACHE_FILE_NAME = re.compile(r".*_(?P<checksum>[0-9a-f]{1,8})-\d+\.py\d+(\.\d+)?\.nb[ic]")


def compute_source_checksum(package_directory: Path) -> str:
    """Return a checksum of every Python file in a package, in hexadecimal."""
    sources = (path.read_bytes() for path in sorted(package_directory.rglob("*.py")))
    return f"{zlib.crc32(b''.join(sources)):x}"


# numba's disk cache tracks only the loop's own file, so it would stay valid after a change to
# code that is inlined from others. So the package's checksum is part of each loop's name.
_CHECKSUM = compute_source_checksum(Path(__file__).parent.parent)


def compile_loop(function: Loop, **options: object) -> Loop:
    """Compile a module-level loop on first use, releasing the GIL, with a disk cache."""
    function.__qualname__ += f"_{_CHECKSUM}"
    options = OPTIONS | {"nogil": True} | options
    try:
        loop = numba.njit(function, cache=True, **options)
    except RuntimeError:  # neither the package directory nor the home directory is writable
        return numba.njit(function, **options)
    _use_unique_cache_names(loop)
    if cache_directory := getattr(getattr(loop, "_cache", None), "cache_path", None):
        remove_stale_files(Path(cache_directory), _CHECKSUM)
    return loop


@cache
def remove_stale_files(cache_directory: Path, checksum: str) -> None:
    """Delete the files in `cache_directory` whose source checksum differs from `checksum`."""
    for path in cache_directory.glob("*.nb[ic]"):
        match = CACHE_FILE_NAME.fullmatch(path.name)
        if match and match["checksum"] != checksum:
            with suppress(OSError):  # another process has deleted it, or has it open
                path.unlink()


def _use_unique_cache_names(loop: object) -> None:
    """Give each specialization of `loop` a cache file with a random number in its name.

    numba takes the next unused number, without a lock. Two processes that compile concurrently
    can take the same number, and permanently cache code under the wrong signature.
    """
    cache_file = getattr(getattr(loop, "_cache", None), "_cache_file", None)
    if format_name := getattr(cache_file, "_data_name", None):
        cache_file._data_name = lambda number: format_name(uuid.uuid4().int >> 80)  # type: ignore[union-attr]


def compile_reduction(function: Loop) -> Loop:
    """Compile a loop whose sum may be reordered, so that it vectorizes."""
    return compile_loop(function, fastmath={"contract", "reassoc"})
