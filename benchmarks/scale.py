"""Large problems: time and peak resident memory excluding the data, each in a new process."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import joblib
import numpy as np
import psutil
from harness import (
    is_installed,
    load_images,
    main,
    measure_peak_memory,
    measure_seconds,
    report_target_status,
    report_time_ratio,
)
from sklearn.datasets import make_friedman1
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mlkernel import Affine, Gaussian, KernelMachine, KernelMachineCV, MultilayerKernel


def make_friedman_dataset(n_rows, classification=False):
    X, y = make_friedman1(n_rows + 10_000, 20, noise=1, random_state=0)
    y = np.digitize(y, [11, 14, 18]) if classification else y
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def _measure_in_process(model, load_dataset):
    X, y, X_test, y_test = load_dataset()
    model.fit(X[:600], y[:600]).predict(X_test[:100])  # loads the compiled code
    elapsed, peak_bytes, score = measure_peak_memory(
        lambda: model.fit(X, y).score(X_test, y_test)
    )
    return elapsed, peak_bytes, score, getattr(model, "n_iter_", None)


def measure_in_subprocess(description, model, load_dataset):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        elapsed, peak_bytes, score, iteration_count = pool.submit(
            _measure_in_process, model, load_dataset
        ).result()
    print(
        f"  {description}: {elapsed:.3g} s, {peak_bytes / 1e6:.0f} MB, score {score:.4f}, "
        f"iterations {iteration_count}"
    )
    return elapsed, peak_bytes


def check_blas_crash_sizes(data_directory):
    """Run sizes at which unblocked X @ X.T and cho_factor can crash OpenBLAS."""
    X = load_images("fashion_mnist", data_directory, 20_000)[0]
    elapsed = measure_seconds(partial(MultilayerKernel(), X), 1, warm_up=False)[0]
    print(f"  k(X), 20,000 rows: {elapsed:.3g} s")
    measure_in_subprocess(
        "ridge, 20,000 rows",
        KernelMachine(solver="ridge"),
        partial(load_images, "fashion_mnist", data_directory, 20_000),
    )


def load_standardized_mnist(data_directory):
    X, y, X_test, y_test = load_images("mnist", data_directory, 50_000)
    for rows in (X, X_test):
        rows -= rows.mean(axis=1, keepdims=True)
        rows /= rows.std(axis=1, keepdims=True)
    return X, y, X_test, y_test


def measure_exact_ridge(data_directory):
    layers = [Affine(0.10 / 784, 0.48), 1, Affine(0.10 / 2, 0.48)]
    model = KernelMachine(layers, solver="ridge", scale=False, C=1e10, max_memory="4GB")
    measure_in_subprocess(
        "NNGP, 50,000 MNIST rows, 4GB", model, partial(load_standardized_mnist, data_directory)
    )


def make_landmark_regressor(n_landmarks, **settings):
    return KernelMachine(
        solver="ridge", task="regression", n_landmarks=n_landmarks, random_state=0, **settings
    )


def compare_nystrom(data_directory):
    load_dataset = partial(make_friedman_dataset, 200_000)
    transformer = Nystroem(gamma=0.01, n_components=2000, random_state=0)
    baseline_cost = measure_in_subprocess(
        "Nystroem, Ridge",
        make_pipeline(StandardScaler(), transformer, Ridge(0.1)),
        load_dataset,
    )
    equivalent_model = make_pipeline(
        StandardScaler(), make_landmark_regressor(2000, layers=[Gaussian(0.01)], scale=False)
    )
    for description, model in [
        ("the same model", equivalent_model),
        ("defaults", make_landmark_regressor(2000)),
    ]:
        mlkernel_cost = measure_in_subprocess(description, model, load_dataset)
        report_time_ratio(description, mlkernel_cost[0], "Nystroem, Ridge", baseline_cost[0], 3)
        report_target_status(
            f"{description}: memory ratio", mlkernel_cost[1] / baseline_cost[1], max_value=0.25
        )


def measure_million_rows(data_directory):
    small_seconds, large_seconds = (
        measure_in_subprocess(
            f"{n_rows:,} rows",
            make_landmark_regressor(5000, max_memory="2GB"),
            partial(make_friedman_dataset, n_rows),
        )[0]
        for n_rows in (100_000, 1_000_000)
    )
    report_time_ratio(
        "1,000,000 rows", large_seconds, "100,000 rows", small_seconds, max_time_ratio=12
    )


def measure_memory_budgets(data_directory):
    load_regression = partial(make_friedman_dataset, 12_000)
    load_classification = partial(make_friedman_dataset, 30_000, classification=True)
    for budget in ["100MB", "300MB", "1GB"]:
        regression_settings = {"task": "regression", "max_memory": budget}
        search = KernelMachineCV([[1], [1, 1]], Cs=[1, 4], cv=3, max_memory=budget)
        for description, model, load_dataset in [
            ("SVM", KernelMachine(max_memory=budget), load_classification),
            ("SVM regression", KernelMachine(**regression_settings), load_regression),
            ("ridge", KernelMachine(solver="ridge", **regression_settings), load_regression),
            (
                "landmarks",
                make_landmark_regressor(1000, max_memory=budget),
                partial(make_friedman_dataset, 200_000),
            ),
            ("search", search, partial(make_friedman_dataset, 5000, classification=True)),
        ]:
            measure_in_subprocess(f"{budget}, {description}", model, load_dataset)


def measure_dask_traffic(data_directory):
    """Measure the bytes per iteration on the loopback interface, which carries all traffic."""
    if not is_installed("distributed"):
        return
    from distributed import Client

    warnings.filterwarnings("ignore", ".*did not converge")  # expected with max_iter <= 5

    def measure_transferred_bytes(model, X, y):
        initial_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        model.fit(X, y)
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - initial_bytes

    X, y = make_friedman_dataset(200_000)[:2]
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(host="127.0.0.1", **options), joblib.parallel_config(backend="dask"):
        for description, model, n_rows in [
            ("2,000 landmarks", make_landmark_regressor(2000), 200_000),
            (
                "exact",
                KernelMachine(solver="ridge", task="regression", max_memory="100MB"),
                20_000,
            ),
        ]:
            one_iteration_bytes, five_iteration_bytes = (
                measure_transferred_bytes(
                    model.set_params(tol=1e-12, max_iter=iteration_count),
                    X[:n_rows],
                    y[:n_rows],
                )
                for iteration_count in (1, 5)
            )
            extra_iteration_bytes = (five_iteration_bytes - one_iteration_bytes) / 4
            print(
                f"  {description}, {n_rows:,} rows ({X[:n_rows].nbytes / 1e6:.1f} MB): "
                f"{one_iteration_bytes / 1e6:.1f} MB for a fit of one iteration, "
                f"{extra_iteration_bytes / 1e3:.0f} kB per extra iteration"
            )


def time_gpu(data_directory):
    if not is_installed("torch"):
        return
    import torch

    if not torch.cuda.is_available():
        print("  (no CUDA device)")
        return
    X, y, X_test, y_test = load_images("mnist", data_directory, 50_000, "float32")

    def compute_matrix_product():
        rows = torch.tensor(X, device="cuda")
        return (rows @ rows.T).cpu()

    mlkernel_seconds = measure_seconds(partial(MultilayerKernel(device="cuda"), X))[0]
    report_time_ratio(
        "k(X), with host transfers",
        mlkernel_seconds,
        "X @ X.T",
        measure_seconds(compute_matrix_product)[0],
        max_time_ratio=1.5,
    )
    model = KernelMachine(solver="ridge", device="cuda")
    elapsed = measure_seconds(partial(model.fit, X, y), 1)[0]
    print(f"  exact ridge: {elapsed:.3g} s, score {model.score(X_test, y_test):.4f}")


if __name__ == "__main__":
    main(
        [
            check_blas_crash_sizes,
            measure_exact_ridge,
            compare_nystrom,
            measure_million_rows,
            measure_memory_budgets,
            measure_dask_traffic,
            time_gpu,
        ]
    )
