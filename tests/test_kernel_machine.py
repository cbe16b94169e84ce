"""The public interface of KernelMachine, including edge cases and invalid input."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Erf, make_blob_data
from scipy import sparse
from sklearn import datasets, ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import NuSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlkernel import Affine, KernelMachine, MultilayerKernel
from mlkernel.datasets import load_larochelle, load_mnist

SOLVERS = ["svm", "ridge"]
MACHINES = [KernelMachine(solver=s, task=t) for s in SOLVERS for t in (None, "regression")]
IRIS = datasets.load_iris(return_X_y=True)


@pytest.fixture(params=MACHINES, ids=repr)
def machine(request):
    return clone(request.param)


def compute_outputs(machine, X):
    return getattr(machine, "decision_function", machine.predict)(X)


@parametrize_with_checks(MACHINES)
def test_machine_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("dataset_name", "layers", "min_accuracy"),
    [
        ("iris", [1] * 100, 0.9),
        ("iris", [Erf(), 1], 0.9),
        ("wine", [1], 0.95),
        ("wine", [1, 2, 1], 0.95),
        ("wine", [2, 2, 2], 0.95),
        ("digits", [0, 1], 0.95),
    ],
)
def test_machine_reaches_min_accuracy_on_raw_data_at_any_depth(
    solver, dataset_name, layers, min_accuracy
):
    X, y = getattr(datasets, f"load_{dataset_name}")(return_X_y=True)
    assert cross_val_score(KernelMachine(layers, solver=solver), X, y).mean() > min_accuracy


@pytest.mark.parametrize("solver", SOLVERS)
def test_machine_fits_inputs_with_large_norms(solver):
    X, y = IRIS
    X_large_norm = 1000 * X / np.linalg.norm(X, axis=1, keepdims=True)
    assert (
        KernelMachine([2] * 6, solver=solver).fit(X_large_norm, y).score(X_large_norm, y) > 0.95
    )
    X = [[1, 1e5], [2, 1e5]]
    assert KernelMachine([2], solver=solver).fit(X, [0, 1]).predict(X).tolist() == [0, 1]


@pytest.mark.parametrize("outlier_value", [999, -9999, 99999])
def test_scaling_is_robust_to_outlier_row(machine, outlier_value):
    X = IRIS[0][::3]
    y = IRIS[1][::3]
    assert machine.fit(np.vstack([X, [outlier_value] * 4]), np.r_[y, 0]).score(*IRIS) > 0.8


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_machine_is_invariant_to_column_scale_and_offset(machine, convert):
    X, y = IRIS
    X_transformed = convert(X * [1e-200, 1e200, 1, 1e3] + [0, 0, 0, 1.7e9])
    assert_allclose(
        compute_outputs(clone(machine).fit(X_transformed, y), X_transformed),
        compute_outputs(machine.fit(X, y), X),
        atol=1e-4,
    )


@pytest.mark.parametrize("scale", [True, False])
def test_machine_outputs_match_for_sparse_and_dense_input(machine, random, scale):
    X = random.integers(1, 9, size=(150, 40)) * (
        random.random((150, 40)) < np.geomspace(1, 0.01, 40)
    )
    X[3] = 0
    X[5] = X[4]
    y = IRIS[1]
    weights = random.integers(3, size=150)
    machine.set_params(layers=[0, 1], scale=scale)
    expected = compute_outputs(machine.fit(X, y, weights), X)
    assert_allclose(compute_outputs(machine, sparse.csr_array(X)), expected, atol=1e-9)
    machine.fit(sparse.csc_matrix(X), y, weights)
    assert_allclose(compute_outputs(machine, X), expected, atol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_regression_fits_single_feature(solver):
    X = np.linspace(-2, 2, 300)[:, None]
    y = np.sin(3 * X[:, 0])
    assert (
        KernelMachine(solver=solver, task="regression").fit(X[::2], y[::2]).score(X, y) > 0.95
    )


@pytest.mark.parametrize("shape", ["rings", "bars"])
@pytest.mark.parametrize(
    "model", [KernelMachine(), NuSVC(kernel=MultilayerKernel([Affine(), 1, 2, 1]))]
)
def test_classifier_separates_rings_and_crossed_bars(random, shape, model):
    X, y = datasets.make_circles(400, noise=0.08, factor=0.5, random_state=0)
    if shape == "bars":
        X = random.uniform(-1, 1, (400, 2)) * np.where(y[:, None], [1, 0.08], [0.08, 1])
    assert (
        cross_val_score(model, pd.DataFrame(X, columns=["x", "y"]), pd.Series(y), cv=2).mean()
        > 0.9
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("shift", "factor"), [(1000, 1), (0, 1000), (0, 1e-200)])
def test_regression_is_equivariant_to_target_scale_and_offset(solver, shift, factor):
    X, _, y = make_blob_data(90)
    reference_model, transformed_model = (
        KernelMachine(solver=solver, task="regression").fit(X, t)
        for t in (y, factor * y + shift)
    )
    assert_allclose(
        (transformed_model.predict(X) - shift) / factor, reference_model.predict(X), atol=1e-6
    )
    if solver == "ridge":
        assert_allclose(
            transformed_model.predict(X, return_std=True)[1] / factor,
            reference_model.predict(X, return_std=True)[1],
        )


@pytest.mark.parametrize("zero_weight_count", [30, 50])
def test_zero_sample_weights_match_removed_rows(machine, zero_weight_count):
    X, y = IRIS
    expected = compute_outputs(
        clone(machine).fit(X[zero_weight_count:], y[zero_weight_count:]), X
    )
    assert_allclose(
        compute_outputs(machine.fit(X, y, np.arange(150) >= zero_weight_count), X),
        expected,
        atol=1e-6,
    )
    assert machine.support_.min() >= zero_weight_count


def test_integer_sample_weights_match_repeated_rows(machine, random):
    X, y = IRIS
    weights = random.integers(4, size=150)
    if machine.task is None:
        machine.set_params(class_weight="balanced")
    expected = compute_outputs(clone(machine).fit(X.repeat(weights, 0), y.repeat(weights)), X)
    assert_allclose(compute_outputs(machine.fit(X, y, weights), X), expected, atol=1e-6)


def test_zero_class_weight_excludes_class():
    assert KernelMachine(class_weight={0: 0}).fit(*IRIS).classes_.tolist() == [1, 2]


@pytest.mark.parametrize(
    "labels", [["b", "a", "c"], [7, -1, 3], [2.0, 0.0, 1.0], [True, False, False]]
)
@pytest.mark.parametrize("convert", [list, np.array, pd.Series, pd.Categorical])
def test_classifier_accepts_each_label_type_and_container(labels, convert):
    y = convert([labels[label] for label in IRIS[1]])
    assert KernelMachine().fit(IRIS[0], y).score(IRIS[0], y) > 0.97


@pytest.mark.usefixtures("small_tiles")
def test_machine_outputs_are_invariant_to_batching(machine):
    X, y, _ = make_blob_data(300)
    expected = compute_outputs(machine.fit(X, y), X)
    assert_allclose(
        np.concatenate([compute_outputs(machine, batch) for batch in np.split(X, [1, 9, 100])]),
        expected,
        atol=1e-10,
    )


def test_machine_preserves_float32_dtype(machine):
    X, y, _ = make_blob_data(300)
    expected = compute_outputs(machine.fit(X, y), X)
    result = compute_outputs(machine.fit(X.astype("f4"), y), X.astype("f4"))
    assert result.dtype == np.float32
    assert_allclose(result, expected, atol=2e-3)


def test_grid_search_is_stratified_and_invariant_to_n_jobs():
    grid = {"layers": [[1] * depth for depth in range(1, 7)], "C": [1, 10]}
    serial, parallel = (
        GridSearchCV(KernelMachine(), grid, cv=3, n_jobs=n).fit(*IRIS) for n in (1, 2)
    )
    assert serial.best_score_ > 0.93
    assert_array_equal(
        serial.cv_results_["mean_test_score"], parallel.cv_results_["mean_test_score"]
    )


@pytest.mark.usefixtures("small_tiles")
def test_concurrent_fits_match_serial_fit(machine):
    X, y, _ = make_blob_data(300)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(
            lambda _: compute_outputs(clone(machine).fit(X, y), X), range(4)
        ):
            assert_allclose(result, compute_outputs(machine.fit(X, y), X), atol=1e-9)


def test_machine_fits_inside_pipelines_and_ensembles(machine):
    class_suffix = "Regressor" if machine.task else "Classifier"
    members = [("deep", machine), ("shallow", clone(machine).set_params(layers=[0]))]
    models = [
        make_pipeline(StandardScaler(), machine),
        getattr(ensemble, f"Bagging{class_suffix}")(machine, random_state=0),
        getattr(ensemble, f"AdaBoost{class_suffix}")(machine, n_estimators=5, random_state=0),
        getattr(ensemble, f"Voting{class_suffix}")(members),
        getattr(ensemble, f"Stacking{class_suffix}")(members),
        *([] if machine.task else [CalibratedClassifierCV(machine)]),
    ]
    for model in models:
        assert model.fit(*IRIS).score(*IRIS) > 0.9, model


def test_fitted_svm_stores_only_support_vectors():
    X, y, _ = make_blob_data(4000, spread=6)
    machine = KernelMachine().fit(X, y)
    machine.predict(X)
    assert len(pickle.dumps(machine)) < X.nbytes / 5


def test_default_task_rejects_continuous_targets():
    X, y = datasets.load_diabetes(return_X_y=True)
    for target in (y, y.astype(int), y + 0.5, pd.Series(y, dtype=object)):
        with pytest.raises(ValueError, match='task="regression"'):
            KernelMachine().fit(X, target)
    assert len(KernelMachine(task="classification").fit(X[:40], y[:40]).classes_) > 30


@pytest.mark.parametrize(
    ("X", "y", "weights", "message"),
    [
        (sparse.csr_array([[np.nan], [1]]), [0, 1], None, "NaN"),
        (np.array([[np.inf], [1]]), [0, 1], None, "Column 0 .* infinity"),
        ([["a"], ["b"]], [0, 1], None, "strings"),
        (np.empty((0, 1)), [], None, "0 sample"),
        ([[0], [1]], [1, 1], None, "1 class"),
        ([[0], [1]], [0, 1, 1], None, "inconsistent"),
        ([[0], [1]], [0, np.nan], None, "y contains NaN"),
        ([[0], [1]], ["a", None], None, "missing labels"),
        ([[0], [1]], pd.Series(["a", None], dtype="string"), None, "missing"),
        ([[0], [1]], [[0, 1], [1, 0]], None, "2 columns"),
        ([[0], [1]], [0, 1], [1, -1], "negative"),
        ([[0], [1]], [0, 1], [0, 0], "all zero"),
    ],
)
def test_fit_rejects_invalid_data(X, y, weights, message):
    with pytest.raises(ValueError, match=message):
        KernelMachine().fit(X, y, weights)


@pytest.mark.parametrize(
    "setting",
    [
        {"layers": "deep"},
        {"solver": "lasso"},
        {"task": "ranking"},
        {"C": 0},
        {"C": np.inf},
        {"scale": "yes"},
        {"epsilon": -1},
        {"tol": 0},
        {"max_iter": -2},
        {"n_landmarks": 9},
        {"max_memory": "lots"},
        {"device": "tpu"},
        {"n_jobs": 0},
        {"class_weight": "equal"},
        {"class_weight": {0: -1}},
    ],
    ids=str,
)
def test_fit_error_names_invalid_parameter(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        KernelMachine(**setting).fit(*IRIS)


def test_predict_rejects_mismatched_columns():
    X = pd.DataFrame(IRIS[0], columns=list("abcd"))
    with pytest.raises(ValueError, match="now missing:\n- c"):
        KernelMachine().fit(X, IRIS[1]).predict(X[list("abd")])
    with pytest.raises(ValueError, match="3 features"):
        KernelMachine().fit(*IRIS).predict(IRIS[0][:, :3])


@pytest.mark.parametrize("scale", [True, False])
def test_fit_neither_mutates_nor_aliases_inputs(machine, scale):
    arrays = [IRIS[0].copy(), IRIS[1].astype(float), np.ones(150)]
    expected = compute_outputs(
        machine.set_params(layers=[1], scale=scale).fit(*arrays), IRIS[0]
    )
    for array, original in zip(arrays, [*IRIS, 1], strict=True):
        assert_array_equal(array, original)
        array[:] = 0
    assert_array_equal(compute_outputs(pickle.loads(pickle.dumps(machine)), IRIS[0]), expected)


def test_verbose_writes_progress_to_stderr(machine, capsys):
    X, y, _ = make_blob_data(1200)
    machine.fit(X, y).predict(X)
    assert not capsys.readouterr().err
    machine.set_params(verbose=True).fit(X, y).predict(np.tile(X, (9, 1)))
    stderr_text = capsys.readouterr().err
    assert "Predicting: 100%" in stderr_text
    assert "Solving" in stderr_text or "Factorising" in stderr_text


def test_svm_reproduces_test_error_on_convex_dataset(data_directory):
    X, y, X_test, y_test = load_larochelle("convex", data_directory)
    machine = KernelMachine(layers=[1, 1, 1], scale=False, C=64 / 289)
    machine.fit(X.astype(np.float32), y)
    error = 100 * (1 - machine.score(X_test.astype(np.float32), y_test))
    assert error == pytest.approx(17.9, abs=0.05)


@pytest.mark.parametrize(("name", "min_accuracy"), [("convex", 0.7), ("mnist", 0.9)])
def test_depth_search_reaches_min_accuracy_on_real_images(data_directory, name, min_accuracy):
    is_mnist = name == "mnist"
    X, y, X_test, y_test = (
        load_mnist(data_directory) if is_mnist else load_larochelle(name, data_directory)
    )
    X = X[:2000]
    y = y[:2000]
    X_test = X_test[::10]
    y_test = y_test[::10]
    assert KernelMachine(layers=[1, 2, 1]).fit(X, y).score(X_test, y_test) > min_accuracy
    grid = GridSearchCV(KernelMachine(), {"layers": [[1], [1, 1, 1]]}, cv=2).fit(X, y)
    assert grid.score(X_test, y_test) > min_accuracy - 0.03
