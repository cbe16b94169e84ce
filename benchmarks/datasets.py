"""Time the loaders and generators, or compare generated data sets with the originals.

python benchmarks/datasets.py time_datasets --data DIR
python benchmarks/datasets.py compare_difficulty --data DIR
"""

import argparse
import os
import tempfile
import time
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.svm import SVC

from mlkernel import datasets

GAMMAS = [0.0025, 0.005, 0.01, 0.02, 0.04]
CS = [1, 10, 100]
BLOCK_ROW_COUNT = 2000


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_datasets(data_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        with zipfile.ZipFile(data_directory / "convex.zip") as archive:
            archive.extractall(temporary_directory)
        loaders = {
            "convex, zip": partial(datasets.load_larochelle, "convex", data_directory),
            "convex, unpacked": partial(
                datasets.load_larochelle, "convex", temporary_directory
            ),
            "mnist": partial(datasets.load_mnist, data_directory),
        }
        os.environ["MLKERNEL_CACHE"] = f"{temporary_directory}/cache"
        for name, load in loaders.items():
            first_seconds = measure_seconds(load)
            second_seconds = measure_seconds(load)
            print(f"{name}: first load {first_seconds:.2f} s, second {second_seconds:.2f} s")

        tracemalloc.start()
        size_bytes = sum(array.nbytes for array in loaders["convex, zip"]())
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"first load of convex: peak {peak_bytes / 1e6:.0f} MB "
            f"for {size_bytes / 1e6:.0f} MB"
        )
        digits = datasets.load_mnist(data_directory).X_train

    for name in "make_convex", "make_rectangles", "make_rectangles_image":
        print(f"{name}: {measure_seconds(partial(getattr(datasets, name), 60_000)):.2f} s")
    for name in "add_noise", "add_photographs", "rotate":
        print(f"{name}: {measure_seconds(partial(getattr(datasets, name), digits)):.2f} s")


def generate_squared_distances(X, Y):
    blocks = np.split(X, range(BLOCK_ROW_COUNT, len(X), BLOCK_ROW_COUNT))
    return (euclidean_distances(block, Y, squared=True) for block in blocks)


def evaluate_rbf_svm(dataset, n_validation):
    """Tune on the last `n_validation` rows, refit on all, and return the test error as text."""
    X, y, X_test, y_test = dataset
    distances = np.vstack(list(generate_squared_distances(X, X)))
    train = slice(-n_validation)
    validation = slice(-n_validation, None)
    scores = {}
    for gamma in GAMMAS:
        gram = np.exp(-gamma * distances[:, train], dtype=float)
        for C in CS:
            model = SVC(C=C, kernel="precomputed").fit(gram[train], y[train])
            scores[gamma, C] = model.score(gram[validation], y[validation])
    gamma, C = max(scores, key=scores.get)
    model = SVC(C=C, kernel="precomputed").fit(np.exp(-gamma * distances), y)
    blocks = generate_squared_distances(X_test, X[model.support_])
    kernel_sums = np.hstack([np.exp(-gamma * block) @ model.dual_coef_[0] for block in blocks])
    error = np.mean((kernel_sums + model.intercept_ > 0) != y_test)
    return f"{100 * error:.2f}% (gamma {gamma}, C {C})"


def compare_difficulty(data_directory):
    for name, make_dataset, n_validation in [
        ("convex", datasets.make_convex, 2000),
        ("rectangles", datasets.make_rectangles, 200),
    ]:
        original = datasets.load_larochelle(name, data_directory)
        print(f"{name}, original: {evaluate_rbf_svm(original, n_validation)}", flush=True)
        for seed in range(3):
            random_state = np.random.RandomState(seed)
            generated = datasets.Dataset(
                *make_dataset(len(original.y_train), random_state=random_state),
                *make_dataset(len(original.y_test), random_state=random_state),
            )
            print(
                f"{name}, seed {seed}: {evaluate_rbf_svm(generated, n_validation)}", flush=True
            )


if __name__ == "__main__":
    benchmarks = {"time_datasets": time_datasets, "compare_difficulty": compare_difficulty}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=benchmarks)
    parser.add_argument("--data", type=Path, default=os.environ.get("MLKERNEL_DATA"))
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("--data must be a directory with convex.zip, rectangles.zip and mnist/")
    benchmarks[arguments.part](arguments.data)
