"""MultilayerKernel: input formats, tiles, threads and integration with scikit-learn."""

import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_blob_data
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import KernelPCA
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import WhiteKernel
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC, NuSVC
from threadpoolctl import threadpool_info, threadpool_limits

from mlkernel import Affine, ArcCosine, MultilayerKernel
from mlkernel._runtime.runtime import open_runtime
from mlkernel._utils import threads

KERNEL = MultilayerKernel([1, 2, 0])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool", "float16", "longdouble", "object"])
def test_kernel_converts_other_dtypes_to_float64(random, dtype):
    X = random.integers(128, size=(9, 40)).astype(dtype)
    kernel = MultilayerKernel([1])
    assert kernel(X).dtype == np.float64
    assert_array_equal(kernel(X), kernel(X.astype(float)))


def test_kernel_returns_float32_only_if_both_inputs_are_float32():
    X = np.eye(3, dtype=np.float32)
    assert KERNEL(X, X.copy()).dtype == KERNEL(sparse.csc_array(X)).dtype == np.float32
    assert KERNEL(X, np.eye(3)).dtype == np.float64


@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, np.asfortranarray, np.ndarray.tolist, sparse.csr_matrix, sparse.coo_array],
)
@pytest.mark.usefixtures("small_tiles")
def test_kernel_is_invariant_to_input_container(random, convert):
    X = random.normal(size=(130, 300)) * (
        random.random((130, 300)) < np.geomspace(1, 0.001, 300)
    )
    assert_allclose(KERNEL(convert(X)), KERNEL(X), atol=1e-12)
    assert_allclose(KERNEL(X[:3], convert(X)), KERNEL(X)[:3], atol=1e-12)


def test_kernel_does_not_mutate_non_canonical_sparse_input():
    X = sparse.csr_array(([1.0, 2.0, 3.0, 4.0], [2, 0, 2, 1], [0, 3, 4]), (2, 3))
    assert_allclose(KERNEL(X), KERNEL([[2, 0, 4], [0, 4, 0]]))
    assert X.indices.tolist() == [2, 0, 2, 1]


def test_kernel_does_not_densify_sparse_input():
    X = sparse.csr_array(
        (np.ones(400), np.arange(400) * 5000, np.arange(401)), (400, 2_000_000)
    )
    KERNEL(X[:2])
    tracemalloc.start()
    KERNEL(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6


@pytest.mark.parametrize("tile_size", [16, 48, 512])
@pytest.mark.parametrize(
    ("n_jobs", "backend"), [(1, "loky"), (3, "loky"), (-1, "multiprocessing")]
)
def test_kernel_is_invariant_to_tile_size_and_backend(
    random, monkeypatch, tile_size, n_jobs, backend
):
    X = random.normal(size=(101, 7))
    expected = KERNEL(X)
    monkeypatch.setattr("mlkernel._backends.cpu.backend.CpuBackend.tile_size", tile_size)
    monkeypatch.setattr("mlkernel._runtime.runtime.MIN_PARALLEL_WORK", 1)
    kernel = clone(KERNEL).set_params(n_jobs=n_jobs)
    with joblib.parallel_config(backend=backend):
        K = kernel(X)
        K_rectangular = kernel(X[:37], X)
    assert_array_equal(K, K.T)
    assert_allclose(K, expected, atol=1e-13)
    assert_allclose(K_rectangular, expected[:37], atol=1e-13)


@pytest.mark.usefixtures("small_tiles")
def test_concurrent_kernel_calls_restore_blas_thread_limits(random):
    X = random.normal(size=(300, 7))
    initial_limits = threadpool_info()
    with ThreadPoolExecutor(2) as pool:
        for K in pool.map(KERNEL, [X] * 6):
            assert_array_equal(K, KERNEL(X))
    assert threadpool_info() == initial_limits


def test_thread_pool_limits_blas_when_called_from_non_main_thread():
    def get_blas_thread_counts(_):
        return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        initial_limits = get_blas_thread_counts(0)
        assert all(
            thread_counts <= {1}
            for thread_counts in pool.submit(
                threads.map_on_threads, get_blas_thread_counts, range(4), 2
            ).result()
        )
        assert get_blas_thread_counts(0) == initial_limits


def test_thread_count_respects_outer_parallelism():
    with threadpool_limits(1):
        assert threads.count_threads(None) == 1
    threads_per_worker = max(1, joblib.cpu_count() // 2)
    jobs = [joblib.delayed(threads.count_threads)(None)] * 2
    assert max(joblib.Parallel(2)(jobs)) <= threads_per_worker


def test_memory_budget_is_divided_among_joblib_workers():
    def get_memory_fraction():
        # Set the variable and the limit as joblib does if the parent has OMP_NUM_THREADS.
        with pytest.MonkeyPatch.context() as patch, threadpool_limits(threads.count_cores()):
            patch.setenv("OMP_NUM_THREADS", str(threads.count_cores()))
            return open_runtime().budget.memory_fraction

    assert max(joblib.Parallel(2)([joblib.delayed(get_memory_fraction)()] * 2)) <= 0.5


def test_thread_pool_propagates_task_exception():
    with pytest.raises(ZeroDivisionError):
        threads.map_on_threads(lambda item: 1 / item, [3, 2, 1, 0, 5], thread_count=3)


def test_thread_pool_cancels_other_tasks_and_raises_original_error():
    def run_task(item):
        while item:
            time.sleep(0.001)
            threads.raise_if_cancelled()
        time.sleep(0.02)
        raise KeyError(item)

    for items in ([0, 1, 1], [1, 1, 0]):
        with pytest.raises(KeyError):
            threads.map_on_threads(run_task, items, thread_count=3)


def test_kernel_runs_with_joblib_multiprocessing_disabled():
    code = "import numpy, mlkernel; mlkernel.MultilayerKernel(n_jobs=2)(numpy.ones((1500, 99)))"
    environment = os.environ | {"JOBLIB_MULTIPROCESSING": "0"}
    assert (
        subprocess.run([sys.executable, "-c", code], env=environment, timeout=60).returncode
        == 0
    )


def test_kernel_raises_memory_error_for_oversized_matrix():
    with pytest.raises(MemoryError, match=r"2,000,000 x 2,000,000.*GB.*KernelMachine"):
        KERNEL(np.ones((2_000_000, 1)))


@pytest.mark.parametrize("estimator", [SVC, NuSVC, KernelRidge, GaussianProcessRegressor])
def test_kernel_layers_are_tunable_with_grid_search(estimator):
    X, y, _ = make_blob_data(90, n_classes=2, spread=4)
    grid = {"kernel__layers": [[Affine(), 0], [Affine(), 1, 1, 0]]}
    search = GridSearchCV(estimator(kernel=MultilayerKernel()), grid, cv=3).fit(X, y)
    assert search.best_score_ > 0.6
    assert search.best_estimator_.kernel.layers in grid["kernel__layers"]


def test_kernel_supports_nystroem_kernel_pca_and_kernel_sums():
    X, _, values = make_blob_data(50)
    features = Nystroem(KERNEL, n_components=50).fit_transform(X)
    assert_allclose(features @ features.T, KERNEL(X), atol=1e-9)
    expected = KernelPCA(3, kernel="precomputed").fit_transform(KERNEL(X))
    assert_allclose(KernelPCA(3, kernel=KERNEL).fit_transform(X), expected, atol=1e-9)
    gaussian_process = GaussianProcessRegressor(
        1.0 * MultilayerKernel([1]) + WhiteKernel()
    ).fit(X, values)
    assert gaussian_process.score(X, values) > 0.8


def test_kernel_ridge_calls_kernel_once(monkeypatch):
    calls = []
    original_call = MultilayerKernel.__call__
    monkeypatch.setattr(
        MultilayerKernel, "__call__", lambda *a, **k: calls.append(1) or original_call(*a, **k)
    )
    KernelRidge(kernel=KERNEL).fit(*make_blob_data(30)[:2])
    assert len(calls) == 1


def test_kernel_equality_and_repr_reflect_parameters():
    assert MultilayerKernel([1, 0]) == MultilayerKernel((ArcCosine(1), 0))
    assert MultilayerKernel([1]) != MultilayerKernel([1], ntk=True)
    assert repr(KERNEL) == "MultilayerKernel([1, 2, 0])"


@pytest.mark.parametrize(
    ("X", "Y", "message"),
    [
        ([[np.nan]], None, "NaN"),
        ([[1.0]], [[np.inf]], "Y contains infinity"),
        (np.empty((0, 2)), None, "0 sample"),
        ([1.0, 2.0], None, "2D"),
        ([[1.0]], [[1.0, 2.0]], "X has 1 features, but Y has 2"),
        (pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [1], "a": [2]}), "same order"),
        (pd.DataFrame({"town": ["Oslo"]}), None, "'town'"),
    ],
)
def test_kernel_rejects_invalid_input(X, Y, message):
    with pytest.raises(ValueError, match=message):
        KERNEL(X, Y)


@pytest.mark.parametrize("wrap_kernel", [lambda kernel: kernel, lambda kernel: 1.0 * kernel])
def test_gaussian_process_computes_float32_input_in_float64(random, wrap_kernel):
    X = random.random((300, 2), np.float32)
    gaussian_process = GaussianProcessRegressor(wrap_kernel(MultilayerKernel()), optimizer=None)
    actual, expected = (
        gaussian_process.fit(rows, np.sin(X[:, 0], dtype=float)).predict(
            rows[:9] / 2, return_std=True
        )
        for rows in (X, X.astype(np.float64))
    )
    assert_allclose(actual, expected, atol=1e-9)
