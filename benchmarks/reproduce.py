"""Time the convex table against a NumPy and libsvm baseline that computes each cell separately.

python benchmarks/reproduce.py time_sampled_cells --data DIR  # baseline on one cell per depth
python benchmarks/reproduce.py time_all_cells --data DIR      # baseline on all 18 cells

The baseline uses the same rows, float32 kernels and grid of C. It computes each Gram matrix
once, and test kernels only against support vectors. The mlkernel time also includes loading,
the tuned SVM-RBF and writing the output files, which the baseline omits.
"""

import contextlib
import io
import tempfile
from functools import partial

import harness
import numpy as np
from sklearn.svm import SVC

from mlkernel import datasets
from mlkernel.reproduce import reproduce

CS = [4**power for power in range(8)]
N_VALIDATION = 2000
BLOCK_ROW_COUNT = 100  # small enough for NumPy's temporary arrays to stay in the CPU cache


def generate_kernel_blocks(X, Y, layers):
    for start in range(0, len(X), BLOCK_ROW_COUNT):
        yield harness.compute_numpy_kernel(X[start : start + BLOCK_ROW_COUNT], Y, layers)


def compute_baseline_error(dataset, degree, depth):
    """Return the test error of one cell, in percent."""
    X, y, X_test, y_test = dataset
    layers = [degree] + [1] * (depth - 1)
    gram = np.vstack(list(generate_kernel_blocks(X, X, layers)), dtype=float)
    mean_diagonal = gram.diagonal().mean()
    gram /= mean_diagonal
    train = slice(-N_VALIDATION)
    validation = slice(-N_VALIDATION, None)
    train_gram = gram[train, train].copy()
    validation_gram = gram[validation, train].copy()

    def compute_validation_score(C):
        model = SVC(C=C, kernel="precomputed").fit(train_gram, y[train])
        return model.score(validation_gram, y[validation])

    model = SVC(C=max(CS, key=compute_validation_score), kernel="precomputed").fit(gram, y)
    weights = model.dual_coef_[0] / mean_diagonal
    blocks = generate_kernel_blocks(X_test, X[model.support_], layers)
    decisions = np.hstack([block @ weights for block in blocks]) + model.intercept_
    return 100 * np.mean((decisions > 0) != y_test)


def time_table(data_directory):
    def reproduce_table(quick):
        with (
            tempfile.TemporaryDirectory() as output_directory,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            return reproduce("convex", data_directory, output_directory, quick)

    reproduce_table(quick=True)  # warm-up: compiles the loops and parses the data files
    return harness.measure_seconds(
        partial(reproduce_table, quick=False), repeat_count=1, warm_up=False
    )


def compare_with_baseline(data_directory, cells):
    if data_directory is None:
        raise SystemExit("This benchmark requires --data, a directory with convex.zip")
    dataset = datasets.load_larochelle("convex", data_directory)
    mlkernel_seconds, results = time_table(data_directory)
    errors = {(result.degree, result.depth): result.error for result in results}
    baseline_seconds = 0
    for cell in cells:
        evaluate_cell = partial(compute_baseline_error, dataset, *cell)
        cell_seconds, error = harness.measure_seconds(
            evaluate_cell, repeat_count=1, warm_up=False
        )
        print(
            f"  degree {cell[0]}, depth {cell[1]}: baseline {cell_seconds:.1f} s, "
            f"error {error:.2f}%; mlkernel error {errors[cell]:.2f}%"
        )
        baseline_seconds += cell_seconds * 18 / len(cells)
    note = f"baseline time estimated from {len(cells)} of 18 cells"
    harness.report_time_ratio(
        "convex table", mlkernel_seconds, "script", baseline_seconds, min_speedup=8, note=note
    )


def time_sampled_cells(data_directory):
    compare_with_baseline(data_directory, [(depth % 3, depth) for depth in range(1, 7)])


def time_all_cells(data_directory):
    compare_with_baseline(
        data_directory, [(degree, depth) for degree in range(3) for depth in range(1, 7)]
    )


if __name__ == "__main__":
    harness.main([time_sampled_cells, time_all_cells])
