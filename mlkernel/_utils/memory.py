"""Measurement of the available memory, and rejection of allocations that exceed it."""

import mmap
import re
from contextlib import suppress
from numbers import Real
from pathlib import Path

import numpy as np
import psutil

BYTES_PER_UNIT = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
BYTES_PER_UNIT |= {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", start=1)}
DEFAULT_MEMORY_FRACTION = 0.5
# Below this size, querying the free memory takes longer than the computation.
UNCHECKED_MEMORY_BYTES = 32e6

# For cgroups v2 and v1: the directory, the limit file, the usage file and the statistic prefix.
CONTROL_GROUPS = [
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", ""),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
RECLAIMABLE_STATISTICS = "active_file", "inactive_file"  # page cache, which is freed on demand
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def parse_size(size: object) -> int:
    """Return `size` in bytes. It is a number, or a string such as "4GB" or "512 MiB"."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]i?|)b?\s*", size.lower())
        size_bytes = float(match[1]) * BYTES_PER_UNIT[match[2]] if match else 0
    else:
        size_bytes = float(size) if isinstance(size, Real) and not isinstance(size, bool) else 0
    if not 1 <= size_bytes < float("inf"):
        raise ValueError(
            f'max_memory must be a number of bytes or a size such as "4GB", got {size!r}.'
        )
    return int(size_bytes)


def format_size(size_bytes: float) -> str:
    """Format `size_bytes` as a string that `parse_size` accepts."""
    return f"{size_bytes / 1e9:.1f}GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.3g}MB"


def compute_default_budget(process_limit: float = np.inf) -> int:
    """Return the budget in bytes of a call that has no `max_memory` and runs alone."""
    remaining_bytes = max(0, process_limit - psutil.Process().memory_info().rss)
    return int(min(get_usable_memory(), remaining_bytes) * DEFAULT_MEMORY_FRACTION)


def get_usable_memory() -> int:
    """Return the bytes that this process can still allocate, within rlimits and cgroups."""
    available_bytes = [psutil.virtual_memory().available, *_get_rlimit_available_bytes()]
    membership = CGROUP_MEMBERSHIP_PATH.read_text() if CGROUP_MEMBERSHIP_PATH.exists() else ""
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in membership.splitlines()}
    # A limit may be set on any ancestor, as batch schedulers do.
    for group in groups.union(*(path.parents for path in groups)):
        for root, *cgroup_names in CONTROL_GROUPS:
            available_bytes += _get_cgroup_available_bytes(root / group, *cgroup_names)
    return max(0, min(available_bytes))


def _get_rlimit_available_bytes() -> list[int]:
    """Return the bytes remaining under `ulimit -v` and `ulimit -d`, on Linux only."""
    if not psutil.LINUX:
        return []
    process = psutil.Process()
    memory_info = process.memory_info()
    used = {psutil.RLIMIT_AS: memory_info.vms, psutil.RLIMIT_DATA: memory_info.data}
    limits = {resource: process.rlimit(resource)[0] for resource in used}
    return [
        limits[resource] - used[resource]
        for resource in used
        if limits[resource] != psutil.RLIM_INFINITY
    ]


def _get_cgroup_available_bytes(
    directory: Path, limit_file: str, usage_file: str, prefix: str
) -> list[int]:
    try:
        tokens = (directory / "memory.stat").read_text().split()
        cached_bytes = sum(
            int(tokens[tokens.index(prefix + name) + 1]) for name in RECLAIMABLE_STATISTICS
        )
        used_bytes = int((directory / usage_file).read_text()) - cached_bytes
        return [int((directory / limit_file).read_text()) - used_bytes]
    except (OSError, ValueError):  # no such group, or its limit is "max"
        return []


def make_memory_error(
    operation_name: str, required_bytes: float, budget_bytes: float, error_hint: str
) -> MemoryError:
    """Return the error for an operation whose `required_bytes` exceed `budget_bytes`."""
    return MemoryError(
        f"{operation_name} needs {format_size(required_bytes)}, "
        f"but only {format_size(budget_bytes)} may be used. {error_hint}"
    )


def check_usable_memory(size_bytes: float, operation_name: str, error_hint: str) -> None:
    """Raise MemoryError if `size_bytes` exceeds the memory that the process can allocate."""
    if size_bytes > UNCHECKED_MEMORY_BYTES:
        usable_bytes = get_usable_memory()
        if size_bytes > usable_bytes:
            raise make_memory_error(operation_name, size_bytes, usable_bytes, error_hint)


def allocate_result(shape: tuple[int, int], dtype: str, error_hint: str) -> np.ndarray:
    """Return an uninitialized array, or raise MemoryError if it exceeds the usable memory."""
    size_bytes = shape[0] * shape[1] * np.dtype(dtype).itemsize
    check_usable_memory(size_bytes, f"A {shape[0]:,} x {shape[1]:,} matrix", error_hint)
    return np.empty(shape, dtype)


def allocate_scratch(n_entries: int) -> np.ndarray:
    """Return a float32 buffer of `n_entries`, whose pages are unmapped when it is freed.

    malloc retains freed blocks of tens of megabytes, which would accumulate during a search.
    """
    pages = mmap.mmap(-1, 4 * n_entries, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # huge pages need Linux, and may be disabled
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.float32)
