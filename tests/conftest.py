import os
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mlkernel._utils import blas, threads


@pytest.fixture(scope="session")
def real_data_cache(tmp_path_factory):
    """Cache directory shared by all xdist workers, since parsing the data files is slow."""
    base_directory = tmp_path_factory.getbasetemp()
    return (
        base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    ) / "cache"


@pytest.fixture
def data_directory(real_data_cache, monkeypatch):
    if not os.environ.get("MLKERNEL_DATA"):
        pytest.skip("MLKERNEL_DATA is not set to a directory of real data sets")
    monkeypatch.setenv("MLKERNEL_CACHE", str(real_data_cache))
    return Path(os.environ["MLKERNEL_DATA"])


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def interrupt_on_call(monkeypatch):
    """Return a function that patches `owner.name` to send SIGINT from inside a computation.

    The signal is sent in the main thread's call number `call_number`. The function returns a
    record of the calling threads, their BLAS thread counts, and the number of later calls.
    """

    def patch_function(owner, name, call_number):
        original_function = getattr(owner, name)
        calls = SimpleNamespace(
            main_thread_count=0,
            count_after_interrupt=0,
            threads=set(),
            blas_thread_counts=set(),
        )

        def record_and_call(*arguments, **options):
            calls.threads.add(threading.current_thread())
            calls.blas_thread_counts.update(
                library.num_threads for library in blas._find_blas_libraries()
            )
            if calls.main_thread_count >= call_number:
                calls.count_after_interrupt += 1
                # Fail here, since a computation that ignores the signal may not terminate.
                assert calls.count_after_interrupt < 10, f"{name} is still called after SIGINT."
                # Block until the pool is cancelled, so the count is independent of scheduling.
                if stop_event := getattr(threads._thread_state, "stop", None):
                    stop_event.wait(timeout=10)
            elif threading.current_thread() is threading.main_thread():
                calls.main_thread_count += 1
                if calls.main_thread_count == call_number:
                    signal.raise_signal(signal.SIGINT)
            return original_function(*arguments, **options)

        monkeypatch.setattr(owner, name, record_and_call)
        return calls

    # A background job starts with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield patch_function
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def small_tiles(monkeypatch):
    """Make small inputs use the code path of large ones: many tiles, on a thread pool."""
    monkeypatch.setattr("mlkernel._backends.cpu.backend.CpuBackend.tile_size", 48)
    monkeypatch.setattr("mlkernel._runtime.runtime.MIN_PARALLEL_WORK", 1)


@pytest.fixture
def small_regions(monkeypatch):
    """Make 1,500 rows use the code path of large inputs: one metric and 8 local models."""
    for name, value in {
        "MAX_EXACT_ROW_COUNT": 500,
        "METRIC_ITERATION_COUNT": 12,
        "MAX_GLOBAL_ROW_COUNT": 300,
    }.items():
        monkeypatch.setattr(f"mlkernel._learning.fitting.{name}", value)
    for name, value in {"MAX_CORE_ROW_COUNT": 200, "MAX_REGION_ROW_COUNT": 400}.items():
        monkeypatch.setattr(f"mlkernel._learning.local_models.{name}", value)


@pytest.fixture
def reduced_optimizer_steps(monkeypatch):
    """Halve the optimizer steps of metric learning, for tests of the other stages of a fit."""
    monkeypatch.setattr("mlkernel._learning.fitting.METRIC_ITERATION_COUNT", 20)
    monkeypatch.setattr("mlkernel._learning.cross_fitting.MEMBER_ITERATION_COUNT", 15)
