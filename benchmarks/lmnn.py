"""Compare LMNN with metric-learn's LMNN: fit time and 3-nearest-neighbor accuracy.

python benchmarks/lmnn.py --peer-python PYTHON [--data DIR] [--sets NAME ...]

metric-learn 0.7.0 needs an older scikit-learn, so it runs in the interpreter PYTHON,
from an environment with `pip install metric-learn==0.7.0 scikit-learn==1.5.2`.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from mlkernel import LMNN
from mlkernel.datasets import load_mnist

N_TRAIN = 1000
TABLES = ["letterrecognition", "satellite", "spam"]
# metric-learn's default learn_rate of 1e-7 is small, and its stopping criterion is strict. It
# is therefore also run with larger rates and fewer iterations. The "tuned" result is the
# fastest run whose test accuracy is at least that of its defaults.
BASELINE_LEARNING_RATES = [1e-6, 1e-5, 1e-4]
BASELINE_ITERATION_COUNTS = [5, 10, 20, 40]
BASELINE_SCRIPT = """
import sys, time
import numpy as np
from metric_learn import LMNN

data = np.load(sys.argv[1])
X, y, results = data["X"], data["y"], {}
LMNN(max_iter=3).fit(X, y)
for index, (step, iterations) in enumerate(data["settings"]):
    start = time.perf_counter()
    model = LMNN(n_neighbors=3, learn_rate=step, max_iter=int(iterations)).fit(X, y)
    results[f"seconds{index}"] = time.perf_counter() - start
    results[f"components{index}"] = model.components_
np.savez(sys.argv[2], **results)
"""


def load_dataset(name, data_directory):
    if name == "mnist":
        X, y, X_test, y_test = load_mnist(data_directory)
        X = X[:N_TRAIN].astype(float)
        y = y[:N_TRAIN]
        X_test = X_test.astype(float)
        preprocessor = PCA(50, svd_solver="full")
    else:
        if name == "digits":
            X, y = load_digits(return_X_y=True)
        else:
            with np.load(data_directory / "tabular" / f"{name}.npz") as table:
                X = table["X"].astype(float)
                y = np.unique(table["y"], return_inverse=True)[1]
        X, X_test, y, y_test = train_test_split(
            X, y, train_size=N_TRAIN, stratify=y, random_state=0
        )
        preprocessor = StandardScaler()
    return preprocessor.fit_transform(X), y, preprocessor.transform(X_test), y_test


def compute_knn_accuracy(components, X, y, X_test, y_test):
    classifier = KNeighborsClassifier(3).fit(X @ components.T, y)
    return 100 * classifier.score(X_test @ components.T, y_test)


def fit_baseline(python_path, X, y):
    """Return (seconds, components) for each metric-learn run; the first uses its defaults."""
    settings = [
        (1e-7, 1000),
        *((s, n) for s in BASELINE_LEARNING_RATES for n in BASELINE_ITERATION_COUNTS),
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_path = Path(temporary_directory, "task.npz")
        output_path = Path(temporary_directory, "answer.npz")
        np.savez(input_path, X=X, y=y, settings=settings)
        subprocess.run(
            [python_path, "-c", BASELINE_SCRIPT, input_path, output_path], check=True
        )
        with np.load(output_path) as runs:
            return [(runs[f"seconds{i}"], runs[f"components{i}"]) for i in range(len(settings))]


def fit_mlkernel(X, y):
    LMNN().fit(X, y)
    start = time.perf_counter()
    model = LMNN().fit(X, y)
    return time.perf_counter() - start, model.components_


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--data", type=Path, default=os.environ.get("MLKERNEL_DATA"))
    parser.add_argument("--sets", nargs="+", choices=["digits", "mnist", *TABLES])
    arguments = parser.parse_args()
    names = arguments.sets or ["digits", *(["mnist", *TABLES] if arguments.data else [])]
    if names != ["digits"] and not arguments.data:
        parser.error("all --sets except digits require --data")
    for name in names:
        dataset = X, y, _, _ = load_dataset(name, arguments.data)
        mlkernel_seconds, components = fit_mlkernel(X, y)
        baseline_runs = [
            (t, compute_knn_accuracy(L, *dataset))
            for t, L in fit_baseline(arguments.peer_python, X, y)
        ]
        tuned_run = min(run for run in baseline_runs if run[1] >= baseline_runs[0][1])
        runs = {
            "mlkernel": (mlkernel_seconds, compute_knn_accuracy(components, *dataset)),
            "metric-learn": baseline_runs[0],
            "metric-learn, tuned": tuned_run,
        }
        print(f"{name}: Euclidean {compute_knn_accuracy(np.eye(X.shape[1]), *dataset):.2f}%")
        for label, (elapsed, score) in runs.items():
            print(
                f"  {label:20} {score:.2f}% {elapsed:7.3f} s {elapsed / mlkernel_seconds:6.1f}x"
            )


if __name__ == "__main__":
    main()
