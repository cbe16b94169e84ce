"""Compare the working tree with release 0.1 on cases that were slow in that release.

Each version runs in a separate process. The release is extracted from the git history.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np
from peers import load_raw_tables, make_encoder
from sklearn.datasets import make_friedman1
from sklearn.preprocessing import scale

import mlkernel as mk

RELEASE_COMMIT = "735a80d"
LAYER_CANDIDATES = [[1] * depth for depth in range(1, 7)]
CS = [0.25, 1, 4, 16, 64, 256]


def load_mnist_rows(n_rows, data_directory):
    return harness.load_images("mnist", data_directory, n_rows)


def load_standardized_mnist(data_directory):
    X, y, X_test, y_test = load_mnist_rows(50_000, data_directory)
    return scale(X, axis=1), y, scale(X_test, axis=1), y_test


def make_friedman_dataset(data_directory):
    X, y = make_friedman1(25_000, 9, noise=1, random_state=0)
    return X[:20_000], y[:20_000], X[20_000:], y[20_000:]


def load_encoded_table(name, data_directory):
    (table,) = load_raw_tables(data_directory, 10_000, [name])
    fitted_encoder = make_encoder().fit(table.X)
    return (
        fitted_encoder.transform(table.X),
        table.y,
        fitted_encoder.transform(table.X_test),
        table.y_test,
    )


def make_sweep_dataset(n_rows, n_features, data_directory):
    from sweep import make_synthetic_dataset

    X, labels, _ = make_synthetic_dataset(n_rows + 500, n_features, "f8")
    return X[500:], labels[500:], X[:500], labels[:500]


make_ridge_machine = partial(mk.KernelMachine, solver="ridge")
make_ridge_search = partial(mk.KernelMachineCV, LAYER_CANDIDATES, Cs=CS, solver="ridge")
NNGP_LAYERS = [mk.Affine(0.10 / 784, 0.48), 1, mk.Affine(0.10 / 2, 0.48)]
CASES = {
    "ridge, MNIST": (make_ridge_machine(), partial(load_mnist_rows, 20_000)),
    "ridge, nine columns": (make_ridge_machine(task="regression"), make_friedman_dataset),
    "NNGP": (
        make_ridge_machine(NNGP_LAYERS, scale=False, C=1e10, max_memory="4GB"),
        load_standardized_mnist,
    ),
    "ridge search": (make_ridge_search(cv=5), partial(load_mnist_rows, 3000)),
    "leave-one-out": (make_ridge_search(), partial(load_mnist_rows, 3000)),
}
for table_name, task in [("adult", None), ("electricity", None), ("california", "regression")]:
    CASES[f"search, {table_name}"] = (
        mk.KernelMachineCV(task=task),
        partial(load_encoded_table, table_name),
    )
    CASES[f"fit, {table_name}"] = (
        mk.KernelMachine(task=task),
        partial(load_encoded_table, table_name),
    )
for shape in [(210, 11), (210, 613), (2300, 11), (2300, 613)]:
    CASES[f"MKM, {shape}"] = mk.MKMClassifier([1]), partial(make_sweep_dataset, *shape)
    CASES[f"LMNN, {shape}"] = mk.LMNN(n_components=8), partial(make_sweep_dataset, *shape)


def time_in_process(name, data_directory):
    """Print [seconds, score] of case `name` as JSON, using the imported mlkernel version."""
    model, load_dataset = CASES[name]
    X, y, X_test, y_test = load_dataset(Path(data_directory))

    def fit_and_score(rows=slice(None)):
        model.fit(X[rows], y[rows])
        return model.score(X_test, y_test) if hasattr(model, "score") else -model.loss_

    fit_and_score(slice(300 if isinstance(model, mk.KernelMachineCV) else 4300))
    elapsed, score = harness.measure_seconds(
        fit_and_score, 1 if len(y) >= 3000 else 2, warm_up=False
    )
    print(json.dumps([elapsed, float(np.round(score, 4))]))


def time_in_subprocess(package_root, name, data_directory):
    code = f"import release; release.time_in_process({name!r}, {str(data_directory)!r})"
    paths = os.pathsep.join([str(package_root), str(Path(__file__).parent)])
    environment = os.environ | {"PYTHONPATH": paths}
    output = subprocess.check_output([sys.executable, "-P", "-c", code], env=environment)
    return json.loads(output.splitlines()[-1])


def compare_with_release(targets, data_directory, get_baseline_name=lambda name: name):
    repository_root = Path(__file__).parent.parent
    with tempfile.TemporaryDirectory() as release_root:
        archive = subprocess.check_output(
            ["git", "archive", RELEASE_COMMIT, "mlkernel"], cwd=repository_root
        )
        subprocess.run(["tar", "-x"], input=archive, cwd=release_root, check=True)
        for name, target in targets.items():
            current_seconds, score = time_in_subprocess(repository_root, name, data_directory)
            release_seconds, release_score = time_in_subprocess(
                release_root, get_baseline_name(name), data_directory
            )
            note = f"scores {score} and {release_score}"
            harness.report_time_ratio(
                name,
                current_seconds,
                f"0.1: {get_baseline_name(name)}",
                release_seconds,
                **target,
                note=note,
            )


def time_ridge(data_directory):
    compare_with_release(
        {"ridge, MNIST": {"min_speedup": 3}, "ridge, nine columns": {"min_speedup": 6}},
        data_directory,
    )


def time_nngp(data_directory):
    compare_with_release({"NNGP": {"min_speedup": 3}}, data_directory)


def time_ridge_search(data_directory):
    compare_with_release(
        {"ridge search": {"min_speedup": 4}, "leave-one-out": {"min_speedup": 4}},
        data_directory,
    )


def compare_search_with_fit(data_directory):
    names = [name for name in CASES if name.startswith("search")]
    compare_with_release(
        {name: {"max_time_ratio": 8} for name in names},
        data_directory,
        lambda name: name.replace("search", "fit"),
    )


def compare_default_searches(data_directory):
    compare_with_release(
        {name: {} for name in CASES if name.startswith("search")}, data_directory
    )


def time_metric_learning(data_directory):
    compare_with_release(
        {name: {"min_speedup": 2} for name in CASES if name.startswith(("MKM", "LMNN"))},
        data_directory,
    )


if __name__ == "__main__":
    harness.main(
        [
            time_ridge,
            time_nngp,
            time_ridge_search,
            compare_search_with_fit,
            compare_default_searches,
            time_metric_learning,
        ]
    )
