"""Tests that fitting and prediction stay within `max_memory`, and of its default value."""

import mmap
import tracemalloc
import weakref
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_blob_data, make_sales_table
from scipy import sparse

import mlkernel
from mlkernel import KernelMachine, KernelMachineCV
from mlkernel._runtime.runtime import open_runtime
from mlkernel._utils import memory


def measure_peak_memory(function):
    """Call `function`; return an upper bound on its peak memory in bytes, and its result.

    tracemalloc does not track mapped pages, such as the SVM's cache, so those are added.
    """
    live_mappings = weakref.WeakSet()
    mapped_byte_counts = [0]

    class TrackedMmap(mmap.mmap):
        def __init__(self, *arguments, **options):
            live_mappings.add(self)
            mapped_byte_counts.append(sum(map(len, live_mappings)))

    tracemalloc.start()
    try:
        with patch("mmap.mmap", TrackedMmap):
            result = function()
        return tracemalloc.get_traced_memory()[1] + max(mapped_byte_counts), result
    finally:
        tracemalloc.stop()


def test_measure_peak_memory_includes_mapped_pages():
    assert measure_peak_memory(lambda: memory.allocate_scratch(10**7))[0] > 40e6


def test_memory_reservation_does_not_mutate_runtime():
    runtime = open_runtime(n_jobs=4, max_memory="400MB")
    available_bytes = runtime.available_bytes
    remaining_runtime = runtime.reserve_memory(100e6, "A job", bytes_per_thread=80e6)
    assert (runtime.available_bytes, runtime.n_threads) == (available_bytes, 4)
    assert remaining_runtime.n_threads == 2
    assert remaining_runtime.reserved_bytes == 260e6
    assert not remaining_runtime.can_allocate(100e6)


@pytest.mark.parametrize(
    ("model", "n_rows"),
    [
        (KernelMachine(), 12_000),
        (KernelMachine(solver="ridge"), 6000),
        (KernelMachine(solver="ridge", n_landmarks=500), 100_000),
        (KernelMachineCV([[1]], Cs=[1], cv=2), 6000),
    ],
    ids=["svm", "ridge", "landmarks", "search"],
)
def test_fit_stays_within_max_memory(model, n_rows):
    X, y, _ = make_blob_data(n_rows, spread=3)
    model.set_params(max_memory="100MB").fit(X[:600], y[:600])
    assert measure_peak_memory(lambda: model.fit(X, y))[0] < 100e6
    assert model.score(X[:999], y[:999]) > 0.85


def test_svm_with_400_classes_stays_within_max_memory():
    X, y, _ = make_blob_data(3200, 400, spread=6)
    machine = KernelMachine(task="classification", max_memory="100MB")
    machine.fit(X[:300], y[:300] % 100).predict(X[:20])
    assert measure_peak_memory(lambda: machine.fit(X, y).predict(X[:100]))[0] < 100e6


def test_svm_with_imbalanced_classes_stays_within_max_memory():
    X, y, _ = make_blob_data(6000, 2, spread=6)
    y[:100] = 2 + np.arange(100) % 20
    machine = KernelMachine(task="classification", max_memory="100MB").fit(X[:1400], y[:1400])
    assert measure_peak_memory(lambda: machine.fit(X, y))[0] < 100e6
    assert machine.score(X[100:999], y[100:999]) > 0.95


def make_hashed_rows(n_rows, n_words, words_per_row):
    """Return sparse X with 2,000,000 columns, and y; row i has an entry in column y[i]."""
    random = np.random.default_rng(0)
    column_indices = random.integers(2_000_000, size=n_words)[
        random.integers(n_words, size=(n_rows, words_per_row))
    ]
    y = column_indices[:, 0] = np.arange(n_rows) % 2
    csr_components = (
        random.uniform(0.5, 1.5, column_indices.size),
        column_indices.ravel(),
        np.arange(n_rows + 1) * words_per_row,
    )
    return sparse.csr_array(csr_components, (n_rows, 2_000_000)), y


def make_float16_data():
    X = np.tile(make_blob_data(4000, n_features=60)[0].astype(np.float16), (60, 1))
    return X, X[:, 0] > 0


def make_mixed_frame():
    X, y = make_sales_table(200_000)
    return X, y > 2.5


@pytest.mark.parametrize(
    "make_data",
    [
        make_float16_data,
        make_mixed_frame,
        lambda: make_hashed_rows(2000, 10**5, 30),
        lambda: make_hashed_rows(20_000, 10**4, 60),
    ],
    ids=["float16", "frame", "many columns", "many entries"],
)
def test_landmark_fit_stays_within_max_memory_for_each_input_format(make_data):
    X, y = make_data()
    machine = KernelMachine(solver="ridge", n_landmarks=60, max_memory="100MB", random_state=0)
    machine.fit(X[:300], y[:300])
    peak_bytes, score = measure_peak_memory(lambda: machine.fit(X, y).score(X[:2000], y[:2000]))
    assert peak_bytes < 100e6
    assert score > 0.8


def test_sparse_fit_ignores_all_zero_columns(tmp_path):
    X, y = make_hashed_rows(300, 200, 9)
    nonzero_columns = np.unique(X[:200].indices)
    expected = (
        KernelMachine(solver="ridge")
        .fit(X[:200, nonzero_columns], y[:200])
        .decision_function(X[:, nonzero_columns])
    )
    mlkernel.save(KernelMachine(solver="ridge").fit(X[:200], y[:200]), tmp_path / "wide.mlk")
    assert_allclose(
        mlkernel.load(tmp_path / "wide.mlk").decision_function(X), expected, atol=1e-9
    )


def test_scaling_raises_memory_error_for_too_many_nonzero_columns():
    with pytest.raises(MemoryError, match="Scaling 2,000,000 columns needs"):
        KernelMachine(max_memory="100MB").fit(*make_hashed_rows(10_000, 10**6, 100))


def test_return_std_reuses_cached_cholesky_factor():
    X, _, y = make_blob_data(2500)
    machine = KernelMachine(solver="ridge", task="regression").fit(X, y)
    expected_std = machine.predict(X[:9], return_std=True)[1]
    machine.set_params(max_memory="20MB")  # less than the size of the Cholesky factor
    assert_allclose(machine.predict(X[:9], return_std=True)[1], expected_std)


def test_predict_streams_memory_mapped_rows(tmp_path, random):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.uint8, (1_000_000, 20))
    X[:] = random.integers(256, size=X.shape, dtype=np.uint8)
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    machine = KernelMachine(task="regression").fit(X[:200], X[:200, 0])
    expected = machine.predict(np.array(X[-600:], float))
    peak_bytes, predicted = measure_peak_memory(lambda: machine.predict(X))
    assert peak_bytes < predicted.nbytes + 20e6 * machine._open_runtime("cpu").n_threads
    assert_allclose(predicted[-600:], expected)


@pytest.mark.parametrize(
    ("settings", "error_hint"),
    [
        ({}, "n_landmarks"),
        ({"solver": "ridge"}, "n_landmarks"),
        ({"solver": "ridge", "n_landmarks": 9000}, "lower n_landmarks"),
    ],
)
def test_fit_over_max_memory_raises_memory_error_with_hint(settings, error_hint):
    X = np.broadcast_to(np.arange(20_000.0)[:, None], (20_000, 700))
    with pytest.raises(MemoryError, match=rf"needs [\d.]+[MG]B, but only 100MB.*{error_hint}"):
        KernelMachine(max_memory="100MB", **settings).fit(X, np.arange(20_000) % 2)


@pytest.mark.parametrize(
    ("size", "expected_bytes"),
    [("4GB", 4e9), ("1.5 mib", 1.5 * 2**20), ("2G", 2e9), (5e6, 5e6)],
)
def test_parse_size_returns_byte_count(size, expected_bytes):
    assert memory.parse_size(size) == expected_bytes


@pytest.mark.parametrize("size", ["", "GB", "-1GB", "4 gallons", 0, True, np.nan, [1]])
def test_parse_size_rejects_invalid_values(size):
    with pytest.raises(ValueError, match="max_memory"):
        memory.parse_size(size)


@pytest.mark.parametrize("version", [0, 1])
def test_default_budget_respects_cgroup_limit(tmp_path, monkeypatch, version):
    _, limit_file, usage_file, prefix = memory.CONTROL_GROUPS[version]
    for directory, limit_text in [("job", "300000000"), ("job/step", "max")]:
        (tmp_path / directory).mkdir()
        for name, text in {
            limit_file: limit_text,
            usage_file: "150000000",
            "memory.stat": f"{prefix}inactive_file 20000000\n{prefix}active_file 30000000",
        }.items():
            (tmp_path / directory / name).write_text(text + "\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory, "CONTROL_GROUPS", [(tmp_path, limit_file, usage_file, prefix)])
    assert memory.compute_default_budget() == 100e6
