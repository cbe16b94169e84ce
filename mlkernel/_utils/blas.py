"""Limiting BLAS to one thread while mlkernel's threads run, and restoring its thread count."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from threadpoolctl import LibController, ThreadpoolController

ThreadCounts = dict[LibController, int]


class _ThreadLimitState(threading.local):
    """One thread's nesting depth in `BlasLimit`, and the per-thread counts it must restore."""

    def __init__(self) -> None:
        self.depth = 0
        self.original_counts: ThreadCounts = {}


class BlasLimit:
    """A context in which BLAS uses one thread. Calls on different threads may overlap.

    OpenBLAS has a process-wide limit, which the last thread to exit restores. MKL has a
    per-thread limit, which each thread restores itself.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread_state = _ThreadLimitState()
        self.n_active_threads = 0
        self.original_counts: ThreadCounts = {}

    def __enter__(self) -> None:
        if not self.thread_state.depth:
            with self.lock:
                self.n_active_threads += 1
                for library in _find_blas_libraries():
                    if (thread_count := library.num_threads) > 1:
                        _set_thread_count(library, 1)
                        owner = self.thread_state if _is_per_thread(library) else self
                        owner.original_counts[library] = thread_count
        self.thread_state.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.thread_state.depth -= 1
        if not self.thread_state.depth:
            with self.lock:
                self.n_active_threads -= 1
                _restore_thread_counts(self.thread_state.original_counts)
                if not self.n_active_threads:
                    _restore_thread_counts(self.original_counts)

    def limit_current_thread(self) -> None:
        """Apply an active limit to the calling worker thread, for the thread's lifetime."""
        with self.lock:
            for library in _find_blas_libraries():
                _set_thread_count(library, 1)

    def get_original_counts(self) -> list[int]:
        """Return the thread count of each BLAS library outside this context."""
        with self.lock:
            original_counts = self.original_counts | self.thread_state.original_counts
            return [
                original_counts.get(library) or library.num_threads
                for library in _find_blas_libraries()
            ]

    def count_other_threads(self) -> int:
        """Return the number of other threads that are inside this context."""
        return self.n_active_threads - bool(self.thread_state.depth)

    def reset_after_fork(self) -> None:
        """Discard the state of the threads that do not exist in a forked child process."""
        self.lock = threading.Lock()
        self.n_active_threads = int(bool(self.thread_state.depth))
        if not self.n_active_threads:
            _restore_thread_counts(self.original_counts)


_limit = BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.reset_after_fork)


def limit_blas_threads() -> BlasLimit:
    """Return a context in which BLAS uses one thread."""
    return _limit


@cache
def _find_blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _is_per_thread(library: LibController) -> bool:
    """Return True if the limit of 1 that this thread has just set does not affect others."""
    with ThreadPoolExecutor(1) as executor:
        return bool(executor.submit(library.get_num_threads).result() > 1)


def _restore_thread_counts(original_counts: ThreadCounts) -> None:
    while original_counts:
        _set_thread_count(*original_counts.popitem())


def _set_thread_count(library: LibController, thread_count: int) -> None:
    # Since threadpoolctl 3.8 one thread controls OpenBLAS's limit, until that is cleared.
    # Here one thread may set it and another restore it, under `BlasLimit`'s lock.
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(thread_count)
    release(force=True)
