"""Time every public class and method against its closest baseline, on inputs not tuned for.

Each table entry is the baseline's time divided by mlkernel's, so higher is better.
"""

import tempfile
import timeit
import warnings
from functools import partial
from pathlib import Path

import joblib
import numpy as np
from harness import main, measure_peak_memory
from peers import load_raw_tables, make_encoder
from scipy import sparse
from sklearn import datasets as generators
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import KernelPCA
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, NeighborhoodComponentsAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize
from sklearn.svm import SVC, SVR

import mlkernel as mk

warnings.simplefilter("ignore")
INPUT_CONFIGURATIONS = [
    (rows, width, dtype)
    for rows in (210, 2300)
    for width in (11, 613, "sparse")
    for dtype in ("f8", "f4")
]
TABLES = [("credit_data", 300), ("abalone", 2900), ("churn", 1700), ("hotel_rates", 900)]


def load_encoded_table(name, n_rows, data_directory):
    """Return an encoded table in the format of `make_synthetic_dataset`."""
    (table,) = load_raw_tables(data_directory, n_rows, [name])
    X = make_encoder().fit_transform(table.X)
    y = table.y
    X /= np.sqrt(np.square(X).sum(axis=1).mean())
    if table.task == "regression":
        return X, np.digitize(y, np.quantile(y, [0.25, 0.5, 0.75])), (y - y.mean()) / y.std()
    labels = np.unique(y, return_inverse=True)[1]
    return X, labels, labels.astype(float)


def make_synthetic_dataset(n_rows, feature_spec, dtype):
    """Return X with row norms of about 1, labels of four classes, and regression targets."""
    n_features = 9001 if feature_spec == "sparse" else feature_spec
    rng = np.random.default_rng(n_rows)
    if feature_spec == "sparse":
        X = sparse.random_array((n_rows, n_features), density=0.006, rng=rng)
        X = normalize(X.tocsr())
    else:
        X = rng.normal(size=(n_rows, 8)) @ rng.normal(size=(8, feature_spec))
        X = (X + rng.normal(size=X.shape)) / np.sqrt(9 * feature_spec)
    targets = np.sin(X @ rng.normal(size=n_features)) + 0.1 * rng.normal(size=n_rows)
    return (
        X.astype(dtype),
        np.digitize(targets, np.quantile(targets, [0.25, 0.5, 0.75])),
        targets,
    )


def measure_min_seconds(function):
    """Return the minimum seconds of 2 to 21 calls of `function`, lasting about 0.3 s in all."""
    first_seconds = timeit.timeit(function, number=1)
    return min(
        first_seconds,
        *timeit.repeat(function, number=1, repeat=int(np.clip(0.3 / first_seconds, 1, 20))),
    )


def make_regressor(**settings):
    return mk.KernelMachine(task="regression", **settings)


def make_rbf_search(model):
    return GridSearchCV(model, {"gamma": [0.5, 2], "C": [1, 10]}, cv=3, n_jobs=-1)


SEARCH_SETTINGS = {"layers": [[1], [1, 2, 1]], "Cs": [1, 10], "cv": 3}
# Values: (mlkernel model, baseline, is_regression, both accept sparse input, method names).
MODEL_PAIRS = {
    "SVM / SVC": (mk.KernelMachine(), SVC(C=10), False, True, ["predict", "decision_function"]),
    "SVM / SVR": (make_regressor(), SVR(C=2.5), True, True, ["predict"]),
    "ridge / KernelRidge": (
        make_regressor(solver="ridge"),
        KernelRidge(0.1, kernel="rbf"),
        True,
        True,
        ["predict"],
    ),
    "ridge / GP": (
        make_regressor(solver="ridge"),
        GaussianProcessRegressor(RBF(), alpha=0.1, optimizer=None),
        True,
        False,
        ["std"],
    ),
    "landmarks / Nystroem": (
        make_regressor(solver="ridge", n_landmarks=200),
        make_pipeline(Nystroem(n_components=200), Ridge()),
        True,
        True,
        ["predict"],
    ),
    "search / GridSearchCV": (
        mk.KernelMachineCV(**SEARCH_SETTINGS),
        make_rbf_search(SVC()),
        False,
        True,
        ["predict"],
    ),
    "search / calibrated SVC": (
        mk.KernelMachineCV([[1, 2, 1]], Cs=[10], cv=3),
        CalibratedClassifierCV(SVC(C=10), cv=3, ensemble=False),
        False,
        True,
        ["predict_proba"],
    ),
    "sampler / RBFSampler": (
        mk.ArcCosineSampler(n_components=500),
        RBFSampler(n_components=500),
        False,
        True,
        ["transform"],
    ),
    "LMNN / NCA": (
        mk.LMNN(n_components=8),
        NeighborhoodComponentsAnalysis(8, max_iter=15),
        False,
        False,
        ["transform"],
    ),
    "MKM / KernelPCA, kNN": (
        mk.MKMClassifier([1]),
        make_pipeline(KernelPCA(200, kernel="rbf"), KNeighborsClassifier()),
        False,
        False,
        ["predict"],
    ),
}


def print_ratio_row(name, ratios):
    print(f"  {name:38}" + "".join("      -" if r is None else f"{r:7.1f}" for r in ratios))


def get_method(model, name):
    return partial(model.predict, return_std=True) if name == "std" else getattr(model, name)


def time_synthetic_inputs(data_directory):
    for name, header_values in zip(
        ["rows", "features", "precision"], zip(*INPUT_CONFIGURATIONS, strict=True), strict=True
    ):
        print(f"  {name:38}" + "".join(f"{value:>7}" for value in header_values))
    compare_model_pairs([make_synthetic_dataset(*shape) for shape in INPUT_CONFIGURATIONS])


def time_tables(data_directory):
    print("  " + ", ".join(f"{name} ({n_rows} rows)" for name, n_rows in TABLES))
    compare_model_pairs([load_encoded_table(*table, data_directory) for table in TABLES])


def compare_model_pairs(datasets):
    kernel = mk.MultilayerKernel([1, 2, 1])
    print_ratio_row(
        "k(X) / rbf_kernel",
        [
            measure_min_seconds(partial(rbf_kernel, X))
            / measure_min_seconds(partial(kernel, X))
            for X, _, _ in datasets
        ],
    )
    for name, pair in MODEL_PAIRS.items():
        mlkernel_model, baseline, is_regression, accepts_sparse, method_names = pair
        ratios = {method_name: [] for method_name in ["fit", *method_names]}
        for X, labels, targets in datasets:
            is_supported = accepts_sparse or not sparse.issparse(X)
            y = targets if is_regression else labels
            for method_name, ratio_row in ratios.items():
                arguments = (X, y) if method_name == "fit" else (X.copy(),)
                times = [
                    measure_min_seconds(partial(get_method(m, method_name), *arguments))
                    for m in (baseline, mlkernel_model)
                    if is_supported
                ]
                ratio_row.append(times[0] / times[1] if is_supported else None)
        for method_name, ratio_row in ratios.items():
            print_ratio_row(f"{name}: {method_name}", ratio_row)


def make_likelihood_function(kernel, X, y):
    """Return a function that computes a GP's log marginal likelihood and its gradient."""
    process = GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None).fit(X, y[: len(X)])
    return partial(process.log_marginal_likelihood, kernel.theta, eval_gradient=True)


def time_network_layers(data_directory):
    """Time activation and composite layers in each interface, against scikit-learn's RBF."""
    stacks = {
        "LeakyRelu": [mk.LeakyRelu()],
        "Erf": [mk.Erf()],
        "Gelu": [mk.Gelu()],
        "tanh": [mk.Activation(np.tanh)],
        "Residual": [mk.Residual([1])],
        "Sum": [mk.Sum([[1], [2]])],
        "Product": [mk.Product([[1], [2]])],
    }
    print(f"  {'':38}" + "".join(f"{name[:6]:>7}" for name in stacks))
    make_gaussian_process = partial(GaussianProcessRegressor, alpha=0.1, optimizer=None)
    for n_rows in (210, 2300):
        X, labels, targets = make_synthetic_dataset(n_rows, 37, "f8")
        X_query = X[::2].copy()
        X_subset = X[:700]
        baselines = SVC(C=10).fit(X, labels), make_gaussian_process(RBF()).fit(X, targets)
        times = {}
        for layers in stacks.values():
            layers = [mk.Affine(), *layers]
            kernel = mk.MultilayerKernel(layers)
            machine = mk.KernelMachine(layers)
            learnable_kernel = mk.MultilayerKernel(layers, bounds=(0.1, 9))
            ridge = make_regressor(layers=layers, solver="ridge").fit(X, targets)
            search = mk.KernelMachineCV([layers, 2 * layers], Cs=[1, 10], cv=3)
            cases = {
                "k(X)": (partial(kernel, X), partial(rbf_kernel, X)),
                "k(X, Y), tangent": (
                    partial(mk.MultilayerKernel(layers, ntk=True), X, X_query),
                    partial(rbf_kernel, X, X_query),
                ),
                "gradient in theta": (
                    partial(learnable_kernel, X_subset, None, True),
                    partial(1.0 * RBF(), X_subset, None, True),
                ),
                "marginal likelihood": (
                    make_likelihood_function(learnable_kernel, X_subset, targets),
                    make_likelihood_function(1.0 * RBF(), X_subset, targets),
                ),
                "SVM: fit": (
                    partial(machine.fit, X, labels),
                    partial(baselines[0].fit, X, labels),
                ),
                "SVM: predict": (
                    partial(machine.predict, X_query),
                    partial(baselines[0].predict, X_query),
                ),
                "search: fit": (
                    partial(search.fit, X, labels),
                    partial(make_rbf_search(SVC()).fit, X, labels),
                ),
                "sample_y": (
                    partial(ridge.sample_y, X_subset),
                    partial(baselines[1].sample_y, X_subset),
                ),
            }
            for name, (mlkernel_entry, baseline_entry) in cases.items():
                times[name] = [
                    *(times.get(name) or [measure_min_seconds(baseline_entry)]),
                    measure_min_seconds(mlkernel_entry),
                ]
        for name, (baseline_entry, *mlkernel_entry) in times.items():
            print_ratio_row(
                f"{n_rows} rows, {name}",
                [baseline_entry / elapsed for elapsed in mlkernel_entry],
            )


def time_data_frames(data_directory):
    """Time the estimators on raw data frames, against scikit-learn's gradient boosting."""
    print("  " + ", ".join(f"{name} ({n_rows} rows)" for name, n_rows in TABLES))
    ratios = {}
    for name, n_rows in TABLES:
        ((_, task, X, y, X_test, _),) = load_raw_tables(data_directory, n_rows, [name])
        categorical_dtypes = dict.fromkeys(X.select_dtypes(exclude="number"), "category")
        X = X.astype(categorical_dtypes)
        X_test = X_test[:1000].astype(categorical_dtypes)
        class_suffix = "Regressor" if task == "regression" else "Classifier"
        baseline = getattr(ensemble, f"HistGradientBoosting{class_suffix}")()
        for mlkernel_model in mk.LearnedKernelMachine(task=task), mk.KernelMachine(task=task):
            for method_name, arguments in [("fit", (X, y)), ("predict", (X_test,))]:
                baseline_seconds, mlkernel_seconds = (
                    measure_min_seconds(partial(get_method(m, method_name), *arguments))
                    for m in (baseline, mlkernel_model)
                )
                ratios.setdefault(f"{type(mlkernel_model).__name__}: {method_name}", []).append(
                    baseline_seconds / mlkernel_seconds
                )
    for name, ratio_row in ratios.items():
        print_ratio_row(name, ratio_row)


def time_image_layers(data_directory):
    """Print microseconds per image pair for each interface; the values should be similar."""
    block = [mk.Convolution(3), 1]
    rng = np.random.default_rng(0)
    for shape, layers, image_counts in [
        ((13, 11), [block, block, mk.Flatten()], (70, 900)),
        ((90,), [mk.Convolution(5, 2), 1, block, mk.GlobalAveragePool()], (70, 500)),
        ((10, 10, 3), [block, mk.AveragePool(), block, mk.GlobalAveragePool()], (30, 200)),
    ]:
        layers = [mk.Image(shape), *layers]
        for image_count in image_counts:
            X = rng.random((image_count, np.prod(shape)), "f4")
            y = np.arange(image_count) % 3
            ridge = mk.KernelMachine(layers, solver="ridge")
            machine = mk.KernelMachine(layers)
            cases = {
                "k(X)": (partial(mk.MultilayerKernel(layers), X), image_count**2 / 2),
                "SVM": (partial(machine.fit, X, y), image_count**2 / 2),
                "ridge": (partial(ridge.fit, X, y), image_count**2 / 2),
                "predict": (partial(ridge.predict, X), image_count**2),
                "one row": (partial(ridge.predict, X[:1]), image_count),
                "3 folds": (
                    partial(mk.KernelMachineCV([layers], cv=3).fit, X, y),
                    image_count**2 / 2,
                ),
            }
            timing_texts = [
                f"{name} {1e6 * measure_min_seconds(function) / pair_count:.2g}"
                for name, (function, pair_count) in cases.items()
            ]
            print(f"  {image_count} of {shape}: {', '.join(timing_texts)}")


def time_auxiliary_functions(data_directory):
    X, labels, targets = make_synthetic_dataset(2300, 613, "f8")
    machine = mk.KernelMachine(solver="ridge").fit(X, labels)
    search = mk.KernelMachineCV(task="regression", **SEARCH_SETTINGS).fit(X, targets)
    ntk_machine = make_regressor(layers=[1], solver="ridge", ntk=True, scale=False).fit(
        X, targets
    )
    images = mk.datasets.make_convex(2300, random_state=0)[0]
    transformer = mk.ConvolutionalArcCosine((28, 28))
    with tempfile.TemporaryDirectory() as temporary_directory:
        mlkernel_path = Path(temporary_directory, "mlkernel")
        joblib_path = Path(temporary_directory, "joblib")
        make_baseline_dataset = partial(generators.make_classification, 2300, 784)
        cases = {
            "save / joblib.dump": (
                partial(mk.save, machine, mlkernel_path),
                partial(joblib.dump, machine, joblib_path),
            ),
            "load / joblib.load": (
                partial(mk.load, mlkernel_path),
                partial(joblib.load, joblib_path),
            ),
            "predict_interval / predict": (
                partial(search.predict_interval, X),
                partial(search.predict, X),
            ),
            "predict_ensemble / fit": (
                partial(ntk_machine.predict_ensemble, X, [1, 100], return_std=True),
                partial(clone(ntk_machine).fit, X, targets),
            ),
            "kernel_ / rbf_kernel": (partial(machine.kernel_, X), partial(rbf_kernel, X)),
            "convolution: fit": (partial(transformer.fit, images), None),
            "convolution: transform": (partial(transformer.transform, images), None),
        }
        for name in ["make_convex", "make_rectangles", "make_rectangles_image"]:
            cases[f"{name} / make_classification"] = (
                partial(getattr(mk.datasets, name), 2300),
                make_baseline_dataset,
            )
        for name in ["add_noise", "add_photographs", "rotate"]:
            cases[f"{name} / make_classification"] = (
                partial(getattr(mk.datasets, name), images),
                make_baseline_dataset,
            )
        if data_directory:
            cases["load_mnist, cached"] = partial(mk.datasets.load_mnist, data_directory), None
        for name, (function, baseline) in cases.items():
            elapsed = measure_min_seconds(function)
            print(
                f"  {name:48}{elapsed:8.3f} s"
                + (f"{measure_min_seconds(baseline) / elapsed:7.1f}" if baseline else "")
            )


def fit_and_apply(model, method_name, X, y):
    return get_method(model.fit(X, y), method_name)(X)


def measure_scaling(data_directory):
    """Compare 2,000 and 20,000 rows: kernel cost grows 100x, and factorization cost 1,000x."""
    models = {
        name: pair[0]
        for name, pair in MODEL_PAIRS.items()
        if "GP" not in name and "calib" not in name
    }
    for name, model in models.items():
        measurements = []
        for n_rows in (2000, 2000, 20_000):  # the first run is a warm-up
            X, labels, targets = make_synthetic_dataset(n_rows, 37, "f4")
            y = targets if MODEL_PAIRS[name][2] else labels
            run_model = partial(fit_and_apply, clone(model), MODEL_PAIRS[name][4][0], X, y)
            measurements.append(measure_peak_memory(run_model)[:2])
        (small_seconds, _), (large_seconds, peak_bytes) = measurements[1:]
        print(
            f"  {name:24} {small_seconds:.3f} s, then {large_seconds:.2f} s "
            f"({large_seconds / small_seconds:.0f}x) in {peak_bytes / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main(
        [
            time_synthetic_inputs,
            time_tables,
            time_network_layers,
            time_data_frames,
            time_image_layers,
            time_auxiliary_functions,
            measure_scaling,
        ]
    )
