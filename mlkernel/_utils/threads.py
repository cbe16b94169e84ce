"""Running tasks on a pool of threads, each with BLAS on one thread.

It uses the standard library's pool. joblib's pool polls for results every 10 ms, which is
longer than most solver iterations take.
"""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from typing import TypeVar

import joblib
import psutil

from .blas import limit_blas_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

# In a thread that runs tasks, the attribute `stop` is its pool's stop event.
_thread_state = threading.local()


@cache
def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return joblib.cpu_count()


def count_threads(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs` in the current context; 1 inside a pool's task."""
    if hasattr(_thread_state, "stop"):
        return 1
    if n_jobs is None:
        caller_count = limit_blas_threads().count_other_threads() + 1
        return max(1, _count_allowed_threads() // caller_count)
    return n_jobs if n_jobs > 0 else max(1, count_cores() + 1 + n_jobs)


def _count_allowed_threads() -> int:
    """Return the thread limit that the user or an outer parallel search sets on this process.

    joblib passes its workers' limit in OMP_NUM_THREADS, which works even where threadpoolctl
    cannot detect the BLAS library, as with Apple's Accelerate.
    """
    variable = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    requested_count = int(variable) if variable.isdecimal() else 0
    blas_counts = limit_blas_threads().get_original_counts()
    return min(count_cores(), requested_count or count_cores(), *blas_counts)


def count_worker_processes() -> int:
    """Return the number of processes in the joblib pool that this one belongs to, or 1.

    The thread limit does not imply it: joblib passes on the parent's OMP_NUM_THREADS if set.
    """
    if multiprocessing.parent_process() is None:
        return 1
    # A new pool's processes start one by one, so the count is cached for at most a second.
    return _count_sibling_processes(int(time.monotonic()))


@lru_cache(maxsize=1)
def _count_sibling_processes(second: int) -> int:
    """Count the parent's children that run the same module as this process."""
    process = psutil.Process()
    count = 0
    command = process.cmdline()[:3]
    for sibling in psutil.Process(process.ppid()).children():
        with suppress(psutil.Error):  # the sibling has just exited
            count += sibling.cmdline()[:3] == command
    return max(count, 1)


def raise_if_cancelled() -> None:
    """Raise CancelledError if another task in this thread's pool failed or was interrupted."""
    if hasattr(_thread_state, "stop") and _thread_state.stop.is_set():
        raise CancelledError


def map_on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """Return ``[function(item) for item in items]``, computed on `thread_count` threads.

    The calling thread is one of them, so that it receives KeyboardInterrupt without delay.
    """
    results: dict[int, Result] = {}
    pending_indices = iter(range(len(items)))
    stop_event = threading.Event()

    def process_items() -> None:
        for index in pending_indices:
            raise_if_cancelled()
            results[index] = function(items[index])

    def run_worker() -> None:
        _thread_state.stop = stop_event
        try:
            process_items()
        except BaseException as error:
            is_cancelled = isinstance(error, CancelledError) and stop_event.is_set()
            stop_event.set()
            if not is_cancelled:  # the thread that failed first raises the original error
                raise
        finally:
            del _thread_state.stop

    if hasattr(_thread_state, "stop"):  # nested call: the outer pool uses the other threads
        process_items()
    else:
        blas_limit = limit_blas_threads()
        initializer = blas_limit.limit_current_thread
        worker_count = min(thread_count, len(items)) - 1
        with blas_limit, ThreadPoolExecutor(thread_count, initializer=initializer) as pool:
            try:
                futures = [pool.submit(run_worker) for _ in range(worker_count)]
                run_worker()
                for future in futures:
                    future.result()
            finally:
                stop_event.set()
    return [results[index] for index in range(len(items))]
