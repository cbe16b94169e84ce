"""Tests on a Dask cluster of worker processes, on the loopback interface."""

import os
import time
from types import SimpleNamespace
from unittest.mock import Mock

import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_blob_data, make_sales_table
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import mlkernel
from mlkernel import KernelMachine, KernelMachineCV, LearnedKernelMachine
from mlkernel._inputs import distributed_dataset
from mlkernel._runtime.runtime import open_runtime

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")


@pytest.fixture(scope="module")
def client():
    options = dict(n_workers=2, threads_per_worker=1, dashboard_address=None, silence_logs=50)
    with distributed.Client(
        host="127.0.0.1", memory_limit="1GB", set_as_default=False, **options
    ) as client:
        yield client


def use_dask_backend(client):
    return joblib.parallel_config(backend="dask", client=client)


@pytest.fixture
def client_spies(client, monkeypatch):
    """Mocks that record the calls of `client.submit` and `client.scatter`."""
    spies = {name: Mock(wraps=getattr(client, name)) for name in ("submit", "scatter")}
    for name, spy in spies.items():
        monkeypatch.setattr(client, name, spy)
    return SimpleNamespace(**spies)


@pytest.mark.parametrize(
    "model",
    [
        KernelMachine(solver="ridge", max_memory="8MB", tol=1e-5),
        KernelMachine(solver="ridge", n_landmarks=100, random_state=0, tol=1e-7),
        KernelMachineCV([[1], [0], [1, 2]], Cs=[1, 10], cv=3),
    ],
    ids=["products", "landmarks", "search"],
)
def test_dask_backend_matches_local_fit(client, client_spies, model):
    X, y, _ = make_blob_data(1500)
    local_model = clone(model).fit(X, y)
    with use_dask_backend(client):
        remote_model = clone(model).fit(X, y)
        fit_task_count = client_spies.submit.call_count
        scores = remote_model.decision_function(np.tile(X, (5, 1)))
    assert 0 < fit_task_count < client_spies.submit.call_count
    assert_allclose(scores[-1500:], local_model.decision_function(X), atol=1e-5)
    if hasattr(local_model, "cv_results_"):
        assert_allclose(
            remote_model.cv_results_["mean_test_score"],
            local_model.cv_results_["mean_test_score"],
        )
        assert_allclose(remote_model.predict_proba(X), local_model.predict_proba(X), atol=1e-5)
    deadline = time.monotonic() + 5
    while any(client.has_what().values()):
        assert time.monotonic() < deadline, "The scattered data was not freed."
        time.sleep(0.01)


def test_cross_val_score_on_dask_matches_local_scores(client):
    X, y, _ = make_blob_data(200)
    expected = cross_val_score(KernelMachine(), X, y)
    with use_dask_backend(client):
        assert_allclose(cross_val_score(KernelMachine(), X, y, n_jobs=-1), expected)


def test_landmark_fit_scatters_once_and_recovers_from_worker_failure(client, client_spies):
    X, y, _ = make_blob_data(30_000)
    model = KernelMachine(solver="ridge", n_landmarks=400, random_state=0, tol=1e-9)
    expected = model.fit(X, y).decision_function(X[:99])
    worker_pid = client.run(os.getpid).popitem()[1]

    def submit_and_kill(*arguments, **options):
        future = distributed.Client.submit(client, *arguments, **options)
        if client_spies.submit.call_count == 8:
            psutil.Process(worker_pid).kill()
        return future

    client_spies.submit.side_effect = submit_and_kill
    with use_dask_backend(client):
        model.fit(X, y)
    assert client_spies.submit.call_count > 16
    scattered_values = [call.args[0][0] for call in client_spies.scatter.call_args_list]
    row_counts = [
        len(value.gram.rows.X) for value in scattered_values if hasattr(value, "gram")
    ]
    assert max(row_counts) < 0.6 * len(X)  # no worker needs all the rows
    assert len(X) <= sum(row_counts) <= 2 * len(X)
    assert_allclose(model.decision_function(X[:99]), expected, atol=1e-6)


def test_local_models_fit_on_dask_workers(client, client_spies, small_regions):
    X, _, y = make_blob_data(1500)
    reference_model = LearnedKernelMachine(task="regression").fit(X, y)
    with use_dask_backend(client):
        predicted = clone(reference_model).fit(X, y).predict(X)
    assert client_spies.submit.call_count > 8
    assert_allclose(predicted, reference_model.predict(X), atol=1e-3)


def test_runtime_respects_worker_thread_and_memory_limits(client):
    def get_resource_limits():
        runtime = open_runtime()
        return runtime.n_threads, runtime.budget.total_bytes

    with use_dask_backend(client):
        worker_limits = joblib.Parallel(2)([joblib.delayed(get_resource_limits)()] * 2)
    for n_threads, budget in [*worker_limits, client.submit(get_resource_limits).result()]:
        assert n_threads == 1
        assert 100e6 < budget < 500e6


def test_image_kernel_runs_on_dask_workers(client, client_spies):
    layers = [mlkernel.Image((6,)), mlkernel.Convolution(), 1, mlkernel.GlobalAveragePool()]
    X, y, _ = make_blob_data(600)
    expected = KernelMachine(layers, solver="ridge").fit(X, y).decision_function(X)
    with use_dask_backend(client):
        machine = KernelMachine(layers, solver="ridge").fit(X, y)
    assert client_spies.submit.call_count > 2
    assert_allclose(machine.decision_function(X), expected, atol=1e-9)


@pytest.fixture
def small_sample(monkeypatch):
    """Limit the sample to 1,000 rows, so that 3,000 rows are sampled and not collected."""
    monkeypatch.setattr(distributed_dataset, "MIN_SAMPLE_ROW_COUNT", 1000)
    monkeypatch.setattr(distributed_dataset, "MAX_SAMPLE_ROW_COUNT", 1000)


def make_landmark_machine(**settings):
    return KernelMachine(solver="ridge", n_landmarks=60, random_state=0, tol=1e-9, **settings)


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_landmark_fit_on_dask_array_matches_dense_solve(task, random):
    X, labels, values = make_blob_data(3000)
    labels[1234] = 7
    weights = random.uniform(0, 2, 3000) * (np.arange(3000) >= 700)
    y, class_weight = (labels, "balanced") if task == "classification" else (values, None)
    machine = make_landmark_machine(
        task=task, scale=False, class_weight=class_weight, layers=[1]
    )
    machine.fit(da.from_array(X, (700, 4)), da.from_array(y, 500), weights)
    if task == "classification":
        assert_array_equal(machine.classes_, [0, 1, 2, 7])
        class_weight_sums = np.bincount(labels, weights)
        weights = weights * weights.sum() / 4 / class_weight_sums[labels]
        y = np.where(labels[:, None] == machine.classes_, 1, -1)
    B = mlkernel.MultilayerKernel([1])(X, X[machine.support_])
    normal_matrix = (weights * B.T) @ B + B[machine.support_] / 10
    mean = machine._model.expansion.intercept
    expected = B @ np.linalg.solve(normal_matrix, (weights * B.T) @ (y - mean)) + mean
    method = machine.predict if task == "regression" else machine.decision_function
    assert_allclose(method(X), expected, atol=1e-6)


@pytest.mark.usefixtures("small_sample")
def test_landmark_fit_on_parquet_frame_matches_pandas_fit(client, tmp_path):
    X, y = make_sales_table(3000)
    X_test, y_test = make_sales_table(500, seed=1)
    table = X.assign(sales=y).sort_values("sales")
    dd.from_pandas(table, npartitions=5, sort=False).to_parquet(tmp_path)
    dask_frame = dd.read_parquet(tmp_path)
    # This filter makes the first partition empty.
    dask_frame = dask_frame[dask_frame.sales > table.sales.iloc[600]]
    pandas_frame = dask_frame.compute()
    machine = make_landmark_machine(task="regression").set_params(n_landmarks=100, tol=1e-3)
    expected = (
        clone(machine).fit(pandas_frame[X.columns], pandas_frame.sales).score(X_test, y_test)
    )
    with dask.config.set(scheduler=client):
        machine.fit(dask_frame[list(X)], dask_frame.sales)
        predicted = machine.predict(dask_frame[list(X)])
        assert isinstance(predicted, da.Array)
        assert_allclose(predicted.compute(), machine.predict(pandas_frame[X.columns]))
        score = machine.score(dask_frame[list(X)], dask_frame.sales, dask_frame.staff)
    assert score == pytest.approx(
        machine.score(pandas_frame[X.columns], pandas_frame.sales, pandas_frame.staff)
    )
    assert machine.score(X_test, y_test) == pytest.approx(expected, abs=0.03)


@pytest.mark.usefixtures("small_sample", "small_regions")
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_learned_machine_on_dask_frame_matches_pandas_fit(task):
    X, y = make_sales_table(4000)
    X_test, y_test = make_sales_table(1000, seed=1)
    if task == "classification":
        y, y_test = (np.where(sales > 2.5, "high", "low") for sales in (y, y_test))
    expected = LearnedKernelMachine(task=task).fit(X, y).score(X_test, y_test)
    machine = LearnedKernelMachine(task=task).fit(dd.from_pandas(X, npartitions=3), y)
    dask_frame = dd.from_pandas(X_test, npartitions=2)
    assert machine.score(dask_frame, y_test) > expected - 0.02
    if task == "classification":
        assert_allclose(
            machine.predict_proba(dask_frame).compute(),
            machine.predict_proba(X_test),
            atol=1e-4,
        )
        assert_array_equal(machine.predict(dask_frame).compute(), machine.predict(X_test))
    else:
        lower, upper = dask.compute(*machine.predict_interval(dask_frame, 0.8))
        assert np.mean((lower < y_test) & (y_test < upper)) == pytest.approx(0.8, abs=0.06)


def test_fit_collects_dask_frame_only_within_memory_budget():
    X, y = make_sales_table(300)
    dask_frame = dd.from_pandas(X, npartitions=3)
    search = KernelMachineCV([[1]], Cs=[1], cv=2, scoring="r2", task="regression")
    for machine in (
        KernelMachine(task="regression"),
        make_landmark_machine(task="regression"),
        search,
    ):
        assert_allclose(machine.fit(dask_frame, y).predict(X), machine.fit(X, y).predict(X))
    with pytest.raises(MemoryError, match=r"Collecting 10,000,000,000 rows.*n_landmarks"):
        KernelMachine().fit(da.zeros((10**10, 99), chunks=(10**8, 99)), da.zeros(10**10))


@pytest.mark.usefixtures("small_sample")
def test_fit_and_predict_reject_inconsistent_dask_collections():
    X, y = make_sales_table(3000)
    dask_frame = dd.from_pandas(X, npartitions=3)
    machine = make_landmark_machine(task="regression")
    with pytest.raises(ValueError, match="do not have the same partitions"):
        machine.fit(dask_frame, dd.from_pandas(pd.Series(y), npartitions=4))
    with pytest.raises(ValueError, match="do not have the same partitions"):
        machine.fit(dask_frame, dd.from_pandas(pd.Series(y), chunksize=1100))
    with pytest.raises(ValueError, match="X has 3,000 rows, but y has 2,999"):
        machine.fit(dask_frame, y[1:])
    with pytest.raises(ValueError, match="feature names"):
        machine.fit(dask_frame, y).predict(dask_frame.drop(columns="town"))


@pytest.fixture
def shuffled_frames(random):
    table = pd.DataFrame({"key": random.integers(50, size=3000), "x": random.random(3000)})
    frame = dd.from_pandas(table.assign(y=table.x, label=table.x > 0.5), npartitions=6)
    key_frame = dd.from_pandas(pd.DataFrame({"key": range(50)}), npartitions=4)
    return [frame.merge(key_frame, on="key"), frame.set_index("key"), frame.sort_values("key")]


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize(
    "model",
    [
        KernelMachine(),
        make_landmark_machine().set_params(tol=1e-2),
        KernelMachineCV([[1]], Cs=[1], cv=2, n_landmarks=20),
    ],
    ids=["collected", "sampled", "search"],
)
def test_fit_keeps_rows_and_labels_aligned_after_dask_shuffle(shuffled_frames, model):
    X_test = pd.DataFrame({"x": np.linspace(0, 1, 100)})
    for frame in shuffled_frames:
        assert model.fit(frame[["x"]], frame.label).score(X_test, X_test.x > 0.5) > 0.95
    assert model.score(frame[["x"]], frame.label) > 0.95


def test_fit_rejects_labels_from_different_dask_shuffle(shuffled_frames):
    frame = shuffled_frames[0]
    arrays = frame[["x"]].to_dask_array(), frame.label.to_dask_array()
    for X, y in (frame[["x"]], frame.label.compute()), arrays:
        for model in KernelMachine(), make_landmark_machine():
            with pytest.raises(
                ValueError, match="X and y do not come from the same Dask shuffle"
            ):
                model.fit(X, y)


@pytest.mark.usefixtures("small_sample", "small_regions")
@pytest.mark.filterwarnings("ignore:Ignoring")
def test_dask_fit_ignores_unsampled_outliers_and_extrapolates_trend(random):
    X = random.random((6000, 2))
    y = 10 * X[:, 0] + 0.1 * random.normal(size=6000)
    y[[5, 3000, 5999]] = -9999
    for model in (
        make_landmark_machine(task="regression"),
        LearnedKernelMachine(task="regression"),
    ):
        assert model.fit(da.from_array(X, (2000, 2)), y).score(X[6:999], y[6:999]) > 0.99
    assert model.predict([[1.5, 0.5]]) == pytest.approx(15, abs=0.3)


def test_search_starts_worker_on_empty_adaptive_cluster():
    X, y, _ = make_blob_data(60)
    options = dict(processes=False, dashboard_address=None, protocol="tcp", host="127.0.0.1")
    with (
        distributed.LocalCluster(n_workers=0, silence_logs=50, **options) as cluster,
        distributed.Client(cluster, set_as_default=False, timeout=5) as client,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=100)
        with use_dask_backend(client):
            search = KernelMachineCV([[1]], Cs=[1], cv=2).fit(X, y)
        assert len(client.nthreads()) == 1
    assert search.best_score_ == clone(search).fit(X, y).best_score_
