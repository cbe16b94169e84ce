"""KernelMachineCV versus GridSearchCV: 6 depths, 6 values of C, 5 folds, 3,000 MNIST rows."""

from functools import partial

import numpy as np
from harness import compute_numpy_kernel, load_images, main, measure_seconds, report_time_ratio
from joblib import Parallel, delayed
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from mlkernel import KernelMachine, KernelMachineCV

LAYER_CANDIDATES = [[1] * depth for depth in range(1, 7)]
CS = [0.25, 1, 4, 16, 64, 256]


def compare_with_grid_search(X, y, min_speedup=None, **settings):
    search = KernelMachineCV(LAYER_CANDIDATES, Cs=CS, cv=5, **settings)
    mlkernel_seconds = measure_seconds(partial(search.fit, X, y), 1)[0]
    # GridSearchCV is fastest with two processes; a small warm-up search starts them.
    grid_search = GridSearchCV(
        KernelMachine(**settings), {"layers": LAYER_CANDIDATES, "C": CS}, n_jobs=-1
    )
    grid_search.fit(X[:600], y[:600])
    baseline_seconds = measure_seconds(partial(grid_search.fit, X, y), 1, warm_up=False)[0]
    note = f"best scores {search.best_score_:.4f} and {grid_search.best_score_:.4f}"
    report_time_ratio(
        settings or "svm",
        mlkernel_seconds,
        "GridSearchCV",
        baseline_seconds,
        min_speedup,
        note=note,
    )


def time_svm_search(data_directory):
    compare_with_grid_search(*load_images("mnist", data_directory, 3000)[:2], min_speedup=5)


def time_ridge_and_regression(data_directory):
    X, y = load_images("mnist", data_directory, 3000)[:2]
    compare_with_grid_search(X, y, solver="ridge")
    compare_with_grid_search(X, y.astype(float), task="regression")
    compare_with_grid_search(X, y.astype(float), solver="ridge", task="regression")
    search = KernelMachineCV(LAYER_CANDIDATES, Cs=CS, solver="ridge")
    elapsed = measure_seconds(partial(search.fit, X, y), 1, warm_up=False)[0]
    print(f"  ridge, leave-one-out: {elapsed:.3g} s")


def compare_numpy_svc(data_directory):
    X, y = load_images("mnist", data_directory, 3000)[:2]
    X /= np.sqrt((X * X).sum(axis=1).mean())
    search = KernelMachineCV(LAYER_CANDIDATES, Cs=CS, cv=5, scale=False)
    mlkernel_seconds = measure_seconds(partial(search.fit, X, y), 2)[0]

    def compute_best_score(layers):
        """Compute the Gram matrix of `layers` once, for all folds and values of C."""
        grid_search = GridSearchCV(SVC(kernel="precomputed"), {"C": CS}, refit=False)
        return grid_search.fit(compute_numpy_kernel(X, X, layers), y).best_score_

    with Parallel(n_jobs=-1) as parallel:
        baseline_seconds, scores = measure_seconds(
            lambda: parallel(map(delayed(compute_best_score), LAYER_CANDIDATES)), 1
        )
    note = f"best scores {search.best_score_:.4f} and {max(scores):.4f}"
    report_time_ratio(
        "scale=False", mlkernel_seconds, "GridSearchCV over SVC", baseline_seconds, note=note
    )


if __name__ == "__main__":
    main([time_svm_search, time_ridge_and_regression, compare_numpy_svc])
