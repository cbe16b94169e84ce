"""Time to fit and predict 10,000 rows, compared with the fastest CPU baselines."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
from harness import (
    compute_numpy_kernel,
    is_installed,
    load_images,
    load_table,
    main,
    measure_peak_memory,
    measure_seconds,
    report_target_status,
    report_time_ratio,
)
from peers import load_raw_tables, make_encoder
from scipy import sparse
from sklearn.datasets import make_blobs, make_friedman1
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC, SVR

from mlkernel import Gaussian, KernelMachine, MultilayerKernel
from mlkernel._inputs.targets import encode_targets
from mlkernel._layers import parse_layers
from mlkernel._machine.fitting import ModelSettings, build_grams
from mlkernel._runtime.runtime import open_runtime
from mlkernel._solvers import SvmSolver

LAYERS = [1, 2, 1]


def measure_time_and_accuracy(model, data, repeat_count=3, warm_up=True):
    X, y, X_test, y_test = data
    if warm_up:
        model.fit(X[:3500], y[:3500]).predict(X_test[:600])
    elapsed, predicted = measure_seconds(
        lambda: model.fit(X, y).predict(X_test), repeat_count, warm_up=False
    )
    return elapsed, 100 * np.mean(predicted == y_test)


def make_intelex_svc(**parameters):
    from sklearnex.svm import SVC

    return SVC(cache_size=2000, **parameters)


def report_fastest_baseline(description, mlkernel_result, baseline_results, min_speedup):
    name, (baseline_seconds, accuracy) = min(
        baseline_results.items(), key=lambda item: item[1][0]
    )
    report_time_ratio(
        description,
        mlkernel_result[0],
        name,
        baseline_seconds,
        min_speedup,
        note=f"accuracy {mlkernel_result[1]:.2f} against {accuracy:.2f}",
    )


def time_fashion_mnist(data_directory):
    if not is_installed("sklearnex"):
        return
    for dtype in ["float32", "float64"]:
        data = load_images("fashion_mnist", data_directory, 10_000, dtype)
        baseline_results = {"intelex": measure_time_and_accuracy(make_intelex_svc(C=10), data)}
        report_fastest_baseline(
            f"10,000 rows, {dtype}",
            measure_time_and_accuracy(KernelMachine(), data),
            baseline_results,
            4,
        )
        equivalent_model = KernelMachine(
            [Gaussian(1 / (784 * float(data[0].var())))], scale=False
        )
        report_fastest_baseline(
            f"the same RBF model, {dtype}",
            measure_time_and_accuracy(equivalent_model, data),
            baseline_results,
            3,
        )


def time_full_fashion_mnist(data_directory):
    data = load_images("fashion_mnist", data_directory, 60_000, "float32")
    _, peak_bytes, mlkernel_result = measure_peak_memory(
        partial(measure_time_and_accuracy, KernelMachine(), data, 1)
    )
    print(
        f"  {mlkernel_result[0]:.3g} s, accuracy {mlkernel_result[1]:.2f}, "
        f"{peak_bytes / 1e9:.2f} GB excluding the data"
    )
    if is_installed("sklearnex"):
        report_fastest_baseline(
            "60,000 rows",
            mlkernel_result,
            {"intelex": measure_time_and_accuracy(make_intelex_svc(C=10), data, 1)},
            3,
        )


def compare_numpy_baselines(data_directory):
    X, y, X_test, y_test = data = load_images("fashion_mnist", data_directory, 10_000)
    rms_norm = np.sqrt((X * X).sum(axis=1).mean())
    X = X / rms_norm
    X_test = X_test / rms_norm
    start = time.perf_counter()
    K = compute_numpy_kernel(X, X, LAYERS)
    K_test = compute_numpy_kernel(X_test, X, LAYERS)
    kernel_seconds = time.perf_counter() - start
    elapsed, accuracy = measure_time_and_accuracy(
        SVC(kernel="precomputed", C=10), (K, y, K_test, y_test), 1, False
    )
    report_fastest_baseline(
        "SVM",
        measure_time_and_accuracy(KernelMachine(), data),
        {"NumPy, SVC": (kernel_seconds + elapsed, accuracy)},
        10,
    )

    targets = np.eye(10)[y] - 0.1
    baseline = KernelRidge(kernel="precomputed", alpha=0.1)
    elapsed, scores = measure_seconds(
        lambda: baseline.fit(K, targets).predict(K_test), 1, False
    )
    baseline_results = {
        "NumPy, KernelRidge": (
            kernel_seconds + elapsed,
            100 * np.mean(scores.argmax(1) == y_test),
        )
    }
    K = K_test = None
    if is_installed("neural_tangents"):
        import jax
        from kernel import make_baseline_kernel
        from neural_tangents import predict

        jax.config.update("jax_enable_x64", True)
        kernel = partial(make_baseline_kernel(3), get="nngp")

        @jax.jit
        def predict_exact_gp(X, targets, X_test):
            solve = predict.gp_inference(kernel(X, None), targets, diag_reg=1e-2)
            return solve(get="nngp", k_test_train=kernel(X_test, X))

        elapsed, scores = measure_seconds(
            lambda: np.asarray(predict_exact_gp(X, targets, X_test)), 1
        )
        baseline_results["neural-tangents"] = elapsed, 100 * np.mean(scores.argmax(1) == y_test)
    print(
        "  "
        + ", ".join(f"{name} {result[0]:.3g} s" for name, result in baseline_results.items())
    )
    report_fastest_baseline(
        "ridge",
        measure_time_and_accuracy(KernelMachine(solver="ridge"), data, 2),
        baseline_results,
        3,
    )


def time_stored_gram(data_directory):
    X, y, _, _ = load_images("fashion_mnist", data_directory, 10_000)
    X_regression, y_regression = make_friedman1(10_000, noise=1.0, random_state=0)
    y_regression = (y_regression - y_regression.mean()) / y_regression.std()
    # libsvm is single-threaded, so use n_jobs=1.
    weights = np.ones(len(y))
    svm = SvmSolver()
    runtime = open_runtime(n_jobs=1)
    settings = ModelSettings(svm, None, False, False, None)
    layers = [parse_layers([1, 1, 1])]
    for description, rows, targets, min_speedup in [
        ("two classes", X, y % 2, 3),
        ("ten classes", X, y, 5),
        ("regression", X_regression - 0.5, y_regression, 3),
    ]:
        K = MultilayerKernel([1, 1, 1])(normalize(rows))
        # Each solver receives the precomputed Gram matrix in its native format.
        task, baseline_class = (
            ("regression", SVR) if description == "regression" else (None, SVC)
        )
        encoded_targets = encode_targets(targets, weights, task, None)
        (gram,) = build_grams(
            settings,
            layers,
            normalize(rows),
            weights,
            encoded_targets,
            encoded_targets.rows,
            runtime,
            is_shared=True,
        )
        solve_mlkernel = partial(svm.solve, gram, encoded_targets, [10.0], runtime)
        fit_baseline = partial(
            baseline_class(kernel="precomputed", C=10, cache_size=2000).fit, K, targets
        )
        report_time_ratio(
            description,
            measure_seconds(solve_mlkernel)[0],
            "libsvm",
            measure_seconds(fit_baseline, 2, False)[0],
            min_speedup,
        )


def make_text_dataset(n_rows=15_000, n_words=50_000, n_topics=5):
    """Return sparse documents of 100 Zipf-distributed words, 5 topic-specific, and labels."""
    rng = np.random.default_rng(0)
    y = rng.integers(n_topics, size=n_rows)
    words = (n_words ** rng.random((n_rows, 100))).astype(np.int32) - 1
    words[:, :5] = 200 + y[:, None] * 150 + (400 ** rng.random((n_rows, 5))).astype(int)
    row_offsets = np.arange(0, words.size + 1, 100)
    X = sparse.csr_matrix((np.ones(words.size), words.ravel(), row_offsets), (n_rows, n_words))
    X.sum_duplicates()
    return normalize(X.log1p()), y


def time_tables(data_directory):
    has_intelex = is_installed("sklearnex")
    for name in ["letterrecognition", "shuttle", "spam", "text"]:
        X, y = make_text_dataset() if name == "text" else load_table(name, data_directory)
        test_size = 10_000 if len(y) > 10_000 else 0.3
        X, X_test, y, y_test = train_test_split(
            X, y, test_size=test_size, random_state=0, stratify=y
        )
        mlkernel_result = measure_time_and_accuracy(KernelMachine(), (X, y, X_test, y_test))
        if name != "text":  # the baselines require scaling, which is excluded from their time
            scaler = StandardScaler().fit(X)
            X = scaler.transform(X)
            X_test = scaler.transform(X_test)
        data = X, y, X_test, y_test
        baseline_results = {
            "SVC": measure_time_and_accuracy(SVC(C=10, cache_size=2000), data, 1, False)
        }
        if has_intelex:
            baseline_results["intelex"] = measure_time_and_accuracy(
                make_intelex_svc(C=10), data, 2
            )
        report_fastest_baseline(name, mlkernel_result, baseline_results, 2)


def compare_with_intelex(tables):
    if not is_installed("sklearnex"):
        return
    from sklearnex import svm

    for name, task, X, y, X_test, y_test in tables:
        fitted_encoder = make_encoder().fit(X)
        X = fitted_encoder.transform(X)
        X_test = fitted_encoder.transform(X_test)
        baseline = svm.SVC(C=10, cache_size=1000)
        if task == "regression":  # C=2.5 equals mlkernel's effective C on a standardized target
            y, y_test = ((values - y.mean()) / y.std() for values in (y, y_test))
            baseline = svm.SVR(C=2.5, cache_size=1000)
        results = []
        for model in (KernelMachine(task=task, max_memory="1GB"), baseline):
            model.fit(X[:5000], y[:5000]).predict(X_test)
            results.append(
                measure_peak_memory(
                    lambda m=model, a=(X, y), b=(X_test, y_test): m.fit(*a).score(*b)
                )
            )
        (mlkernel_seconds, peak_bytes, score), (baseline_seconds, _, baseline_score) = results
        note = f"{peak_bytes / 1e9:.2f} GB; scores {score:.4f} and {baseline_score:.4f}"
        report_time_ratio(
            f"{name}, {len(y):,} rows",
            mlkernel_seconds,
            "intelex",
            baseline_seconds,
            3,
            note=note,
        )


def time_noisy_tables(data_directory):
    names = ["adult", "electricity", "california", "mine_injuries", "belgian_claims"]
    compare_with_intelex(load_raw_tables(data_directory, 30_000, names))


def time_large_noisy_table(data_directory):
    compare_with_intelex(load_raw_tables(data_directory, 100_000, ["belgian_claims"]))


def time_many_classes(data_directory):
    class_and_row_counts = [
        (150, 3000),
        (150, 3001),
        (400, 4000),
        (1000, 5000),
        (150, 20_000),
        (150, 45_000),
    ]
    for n_classes, n_rows in class_and_row_counts:
        X, y = make_blobs(n_rows + 1000, 20, centers=n_classes, cluster_std=4, random_state=0)
        X /= X.std()
        data = X[1000:], y[1000:], X[:1000], y[:1000]
        mlkernel_result = measure_time_and_accuracy(
            KernelMachine(task="classification"), data, 1
        )
        baseline_results = {
            "SVC": measure_time_and_accuracy(SVC(C=10, cache_size=1000), data, 1, False)
        }
        report_fastest_baseline(
            f"{n_classes} classes, {n_rows:,} rows", mlkernel_result, baseline_results, 2
        )


def time_small_datasets(data_directory):
    for name, row_count in [
        ("iris", 150),
        ("wine", 178),
        ("breast_cancer", 569),
        ("digits", 300),
        ("digits", 1000),
    ]:
        X, y = load_table(name, data_directory)
        X = StandardScaler().fit_transform(X[:row_count])
        y = y[:row_count]
        machine = KernelMachine()
        baseline = SVC()
        times = [
            measure_seconds(partial(model.fit, X, y), 100)[0] for model in (machine, baseline)
        ]
        report_time_ratio(
            f"fit {name}, {row_count} rows", times[0], "SVC", times[1], max_time_ratio=1.5
        )
        times = [
            measure_seconds(partial(model.predict, X[:1]), 1000)[0]
            for model in (machine, baseline)
        ]
        report_time_ratio("  predict one row", times[0], "SVC", times[1], max_time_ratio=1.5)


def time_process_startup(data_directory):
    def fit_in_subprocess(module_name, class_name, **environment):
        code = (
            f"from {module_name} import {class_name}; from sklearn.datasets import load_iris; "
        )
        code += f"{class_name}().fit(*load_iris(return_X_y=True))"
        subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | environment)

    fit_mlkernel = partial(fit_in_subprocess, "mlkernel", "KernelMachine")
    report_time_ratio(
        "import and fit iris",
        measure_seconds(fit_mlkernel)[0],
        "SVC",
        measure_seconds(partial(fit_in_subprocess, "sklearn.svm", "SVC"))[0],
        max_time_ratio=2,
    )
    with tempfile.TemporaryDirectory() as empty_cache_directory:
        cold_cache_seconds = measure_seconds(
            partial(fit_mlkernel, NUMBA_CACHE_DIR=empty_cache_directory), 1, warm_up=False
        )[0]
    report_target_status("seconds with an empty numba cache", cold_cache_seconds, max_value=15)


if __name__ == "__main__":
    main(
        [
            time_fashion_mnist,
            time_full_fashion_mnist,
            compare_numpy_baselines,
            time_stored_gram,
            time_tables,
            time_noisy_tables,
            time_large_noisy_table,
            time_many_classes,
            time_small_datasets,
            time_process_startup,
        ]
    )
