"""Test portability: BLAS threading models, process limits and shared compilation caches."""

import importlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from mlkernel._utils import blas, threads
from mlkernel._utils.compile import compile_loop
from mlkernel._utils.files import write_atomically

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def run_python_script(code):
    command = [sys.executable, "-c", dedent(code)]
    completed_process = subprocess.run(command, capture_output=True, timeout=120)
    assert completed_process.returncode == 0, completed_process.stderr.decode()
    return completed_process.stdout.decode().split()


class FakeBlasLibrary:
    """BLAS stub with a global thread limit (like OpenBLAS) or a thread-local one (like MKL)."""

    def __init__(self, per_thread):
        self.state = threading.local() if per_thread else self

    def get_num_threads(self):
        return getattr(self.state, "count", 8)

    def set_num_threads(self, count):
        self.state.count = count

    num_threads = property(get_num_threads)


@pytest.mark.parametrize("libraries", [[FakeBlasLibrary(False)], [FakeBlasLibrary(True)], None])
def test_blas_thread_limit_is_restored_after_overlapping_calls(libraries, monkeypatch):
    libraries = libraries or blas._find_blas_libraries()
    monkeypatch.setattr(blas, "_find_blas_libraries", lambda: libraries)
    thread_limit = blas.limit_blas_threads()

    def get_thread_counts():
        return {library.num_threads for library in libraries}

    with ThreadPoolExecutor(1) as executor:
        initial_counts = get_thread_counts(), executor.submit(get_thread_counts).result()
        with thread_limit:
            executor.submit(thread_limit.__enter__).result()
            assert get_thread_counts() | executor.submit(get_thread_counts).result() <= {1}
        assert executor.submit(get_thread_counts).result() <= {1}
        executor.submit(thread_limit.__exit__).result()
        assert (
            get_thread_counts(),
            executor.submit(get_thread_counts).result(),
        ) == initial_counts


def test_worker_runtime_uses_omp_num_threads_without_blas(monkeypatch):
    from joblib import parallel_config

    from mlkernel._runtime.runtime import open_runtime

    monkeypatch.setattr(blas, "_find_blas_libraries", list)
    monkeypatch.setattr(threads, "count_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # joblib's value for 4 workers on 8 cores
    with parallel_config("threading", nesting_level=1):
        runtime = open_runtime()
    assert (runtime.n_threads, runtime.budget.memory_fraction) == (2, 0.25)


@linux_only
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_blas_thread_limit_is_reset_in_forked_process():
    def get_thread_counts():
        return [library.num_threads for library in blas._find_blas_libraries()]

    thread_limit = blas.limit_blas_threads()
    initial_counts = get_thread_counts()
    initial_thread_count = threads.count_threads(None)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(thread_limit.__enter__).result()
        if not (child_pid := os.fork()):
            os._exit(
                int(
                    get_thread_counts() != initial_counts
                    or threads.count_threads(None) != initial_thread_count
                )
            )
        executor.submit(thread_limit.__exit__).result()
    assert os.waitpid(child_pid, 0)[1] == 0


@linux_only
def test_fit_succeeds_under_address_space_limit():
    code = """
        import resource, numpy, psutil, mlkernel
        X = numpy.random.default_rng(0).normal(size=(9000, 3))
        y = X[:, 0] + X[:, 1] * X[:, 2] > 0
        machines = [mlkernel.KernelMachine(solver=solver) for solver in ("svm", "ridge")]
        for machine in machines:
            machine.fit(X[:500], y[:500])
        limit = psutil.Process().memory_info().vms + 250_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for machine in machines:
            print(machine.fit(X, y).score(X[:999], y[:999]))
    """
    assert [float(score) > 0.95 for score in run_python_script(code)] == [True, True]


def test_compilation_cache_is_valid_after_concurrent_writes(tmp_path, monkeypatch):
    """Simulate two processes that both read the cache index before either writes it."""
    (tmp_path / "halving_loop.py").write_text("def halve(x):\n    return x / 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    halve = importlib.import_module("halving_loop").halve
    copies = [type(halve)(halve.__code__, halve.__globals__) for _ in range(3)]
    first, second, later = map(compile_loop, copies)
    first(1j)
    second._cache._cache_file._load_index = dict
    second._cache._cache_file._save_index = lambda index: None  # `first` overwrites it
    second(3)
    assert later(1j) == 0.5j
    assert len(later.stats.cache_hits) == 1


def test_atomic_write_uses_target_directory_and_removes_temporary_file(tmp_path):
    with write_atomically(tmp_path / "a.txt") as temporary_path:
        assert temporary_path.parent == tmp_path  # to inherit directory permissions on Windows
        temporary_path.write_text("whole")
    with pytest.raises(KeyError), write_atomically(tmp_path / "a.txt") as temporary_path:  # noqa: PT012
        temporary_path.write_text("part")
        raise KeyError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]
