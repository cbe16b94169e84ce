"""Test the Cholesky, conjugate gradient and landmark ridge solvers against scikit-learn."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_blob_data
from scipy import sparse
from scipy.linalg import LinAlgWarning
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from mlkernel import Affine, Gaussian, KernelMachine, KernelMachineCV, MultilayerKernel
from mlkernel._kernels import tiles
from mlkernel._solvers.ridge import dispatch, mixed_precision

LAYERS = [Affine(0.2, 1), 1, 2]
KERNEL = MultilayerKernel(LAYERS)


def make_regressor(layers=LAYERS, **settings):
    return KernelMachine(
        layers, **{"solver": "ridge", "task": "regression", "scale": False} | settings
    )


@pytest.fixture
def executed_methods(monkeypatch):
    """The names of the ridge methods that have run, in order."""
    names = []
    run_plan = dispatch.run_plan

    def record_method(problem, Cs, plan):
        names.append(plan.method.name)
        return run_plan(problem, Cs, plan)

    monkeypatch.setattr(dispatch, "run_plan", record_method)
    return names


@pytest.mark.parametrize("n_rows", [1, 30, 430])
@pytest.mark.usefixtures("small_tiles")
def test_ridge_matches_kernel_ridge_on_centered_targets(random, n_rows):
    X, _, y = make_blob_data(n_rows)
    y = np.c_[y, 100 + X[:, 1]]
    weights = random.uniform(0.1, 5, n_rows)
    mean = np.average(y, axis=0, weights=weights)
    expected = (
        KernelRidge(kernel=KERNEL, alpha=0.1).fit(X, y - mean, weights).predict(X + 1) + mean
    )
    assert_allclose(make_regressor().fit(X, y, weights).predict(X + 1), expected, atol=1e-8)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_ridge_classifier_matches_regression_on_signed_labels(n_classes):
    X, y, _ = make_blob_data(80, n_classes)
    signed_labels = 2 * np.eye(n_classes)[y] - 1
    expected = (
        make_regressor()
        .fit(X, signed_labels[:, 1] if n_classes == 2 else signed_labels)
        .predict(X)
    )
    assert_allclose(
        make_regressor(task=None).fit(X, y).decision_function(X), expected, atol=1e-10
    )


@pytest.mark.parametrize("n_targets", [1, 2])
@pytest.mark.parametrize("ntk", [False, True])
@pytest.mark.usefixtures("small_tiles")
def test_ridge_posterior_matches_gaussian_process_regressor(n_targets, ntk):
    X, _, y = make_blob_data(130)
    y = np.c_[50 * y + 7, X[:, 1]][:, :n_targets].squeeze()
    model = make_regressor(ntk=ntk).fit(X, y)
    X_test = X[:60] + 0.5
    kernel = MultilayerKernel(LAYERS, ntk=ntk)
    reference_model = GaussianProcessRegressor(kernel, alpha=0.1, normalize_y=True).fit(X, y)
    for option in ({"return_std": True}, {"return_cov": True}):
        for actual, expected in zip(
            model.predict(X_test, **option),
            reference_model.predict(X_test, **option),
            strict=True,
        ):
            assert actual.shape == expected.shape
            assert_allclose(actual, expected, atol=1e-7)
    expected_log_likelihood = (
        reference_model.log_marginal_likelihood_value_ - len(y) * np.log(y.std(axis=0)).sum()
    )
    assert model.log_marginal_likelihood_ == pytest.approx(expected_log_likelihood)
    assert len(pickle.dumps(model)) < 3 * X.nbytes  # the Cholesky factor is not pickled


def test_predict_rejects_unsupported_uncertainty_options():
    X, labels, y = make_blob_data(30)
    for machine in [
        make_regressor(solver="svm").fit(X, y),
        make_regressor(task=None).fit(X, labels),
        make_regressor(n_landmarks=5).fit(X, y),
    ]:
        with pytest.raises(ValueError, match="return_std and return_cov need"):
            machine.predict(X, return_std=True)
    with pytest.raises(ValueError, match="not both"):
        make_regressor().fit(X, y).predict(X, return_std=True, return_cov=True)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("C", [0.01, 10, 1e3, 1e7])
def test_ridge_in_float32_matches_float64_on_near_duplicate_rows(random, scale, C):
    X = (1 + 1e-3 * random.normal(size=(200, 3))).astype(np.float32)
    y = np.sin(1000 * X[:, 0].astype(float))
    machine = make_regressor(scale=scale, C=C)
    expected = machine.fit(X.astype(float), y).predict(X.astype(float))
    predicted = machine.fit(X, y).predict(X)
    assert predicted.dtype == np.float32
    assert_allclose(predicted, expected, atol=2e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ridge_adds_jitter_for_duplicate_rows_with_large_c(dtype):
    X, _, y = make_blob_data(40)
    machine = make_regressor(scale=True, C=1e20)
    with pytest.warns(LinAlgWarning, match="jitter_"):
        machine.fit(np.vstack([X, X]).astype(dtype), np.r_[y - 1, y + 1])
    assert 0 < machine.jitter_ < 1e-9
    assert_allclose(machine.predict(X.astype(dtype)), y, atol=1e-3)
    assert machine.fit(X, y).jitter_ == 0


@pytest.mark.parametrize(("dtype", "C"), [("float64", 10), ("float64", 1e4), ("float32", 1)])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_iterative_ridge_matches_cholesky_under_memory_limit(random, dtype, C, convert):
    X, y, _ = make_blob_data(1500, n_features=10)
    X = convert(X[y.argsort()].astype(dtype))
    y = np.sort(y)
    weights = random.uniform(0.5, 2, 1500)
    direct_model = KernelMachine(solver="ridge", C=C).fit(X, y, weights)
    iterative_model = KernelMachine(solver="ridge", C=C, max_memory="8MB", tol=1e-5).fit(
        X, y, weights
    )
    assert direct_model.n_iter_ == 1 < iterative_model.n_iter_ < 150
    assert iterative_model.log_marginal_likelihood_ is None
    assert_allclose(
        iterative_model.decision_function(X * 1.1),
        direct_model.decision_function(X * 1.1),
        atol=2e-3,
    )


def test_ridge_warns_when_max_iter_is_reached():
    X, _, y = make_blob_data(1500)
    with pytest.warns(ConvergenceWarning):
        make_regressor(max_memory="8MB", max_iter=1).fit(X, y)


@pytest.mark.parametrize("C", [0.1, 10, 1e4])
@pytest.mark.parametrize(
    ("layers", "n_features"), [(LAYERS, 3), (LAYERS, 30), ([Gaussian(0.1)], 3)]
)
@pytest.mark.usefixtures("small_tiles")
def test_landmark_ridge_matches_nystroem_ridge(random, C, layers, n_features):
    X, _, y = make_blob_data(1500, n_features=n_features)
    weights = random.uniform(0.5, 2, 1500) * (random.random(1500) < 0.9)
    model = make_regressor(layers, C=C, n_landmarks=70, random_state=0, tol=1e-5).fit(
        X, y, weights
    )
    assert len(model.support_) == 70
    assert weights[model.support_].all()
    features = (
        Nystroem(MultilayerKernel(layers), n_components=70).fit(X[model.support_]).transform(X)
    )
    mean = np.average(y, weights=weights)
    reference_model = Ridge(1 / C, fit_intercept=False, solver="svd").fit(
        features, y - mean, weights
    )
    assert_allclose(model.predict(X), reference_model.predict(features) + mean, atol=2e-3)


def test_landmark_ridge_is_reproducible_with_duplicate_and_zero_rows():
    X, y, _ = make_blob_data(12, spread=6)
    X[0] = 0
    X = np.tile(X, (50, 1))
    y = np.tile(y, 50)
    machine = KernelMachine([1], solver="ridge", scale=False, n_landmarks=100, random_state=1)
    expected = machine.fit(X, y).decision_function(X)
    assert_array_equal(machine.fit(X, y).decision_function(X), expected)
    assert_allclose(
        machine.set_params(n_landmarks=10_000).fit(X, y).decision_function(X),
        expected,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("dtype", "C", "scale"),
    [
        ("f8", 10, True),
        ("f4", 10, True),
        ("f8", 1e3, True),
        ("f8", 1e8, True),
        ("f8", 1, False),
    ],
)
def test_mixed_precision_ridge_matches_cholesky(
    random, monkeypatch, executed_methods, dtype, C, scale
):
    X, _, y = make_blob_data(1400)
    X = X.astype(dtype)
    weights = random.integers(1, 4, 1400)
    direct_model = make_regressor(C=C, scale=scale).fit(X, y, weights)
    monkeypatch.setattr("mlkernel._solvers.ridge.mixed_precision.MIN_ROW_COUNT", 0)
    mixed_precision_model = make_regressor(C=C, scale=scale).fit(X, y, weights)
    assert direct_model.n_iter_ == 1
    assert ("log_marginal_likelihood_" in dir(mixed_precision_model)) == (
        mixed_precision_model.n_iter_ == 1
    )
    assert executed_methods == ["CHOLESKY", "MIXED_PRECISION"]
    actual, expected = (
        machine.predict(X[:200] + 0.1, return_std=True)
        for machine in (mixed_precision_model, direct_model)
    )
    assert_allclose(actual, expected, atol=2e-3)
    assert mixed_precision_model.log_marginal_likelihood_ == pytest.approx(
        direct_model.log_marginal_likelihood_, abs=0.5
    )


def test_mixed_precision_falls_back_to_cholesky_on_singular_matrix(
    monkeypatch, executed_methods
):
    monkeypatch.setattr(mixed_precision, "MIN_ROW_COUNT", 0)
    X, _, y = make_blob_data(1400, n_features=2)
    machine = make_regressor(C=1e7, scale=True).fit(X, y)
    assert executed_methods == ["MIXED_PRECISION", "CHOLESKY"]
    coefficients = machine._model.expansion.coefficients[:, 0]
    assert_allclose(machine.predict(X) + coefficients / machine.C, y, atol=1e-5)


def test_log_marginal_likelihood_is_maximized_over_amplitude():
    X, _, y = make_blob_data(60)
    machine = make_regressor(scale=True).fit(X, y)
    prepared_inputs = machine._model.expansion.prepared_support
    K = tiles.compute_tile(prepared_inputs, prepared_inputs) + np.eye(60) / machine.C
    log_densities = [
        multivariate_normal(cov=amplitude * K).logpdf(y - y.mean())
        for amplitude in np.geomspace(0.01, 9, 300)
    ]
    assert machine.log_marginal_likelihood_ == pytest.approx(max(log_densities), abs=0.01)


@pytest.mark.parametrize("Cs", [[0.1, 1, 30, 300], [1e-4, 1, 1e7]], ids=str)
@pytest.mark.parametrize("n_classes", [2, 4])
def test_ridge_path_matches_direct_solve_for_each_c(random, Cs, n_classes):
    X, y, _ = make_blob_data(900, n_classes)
    weights = random.integers(1, 5, 900)
    iteration_counts = []

    def compute_max_error(machine, X_test, y_test):
        direct_model = KernelMachine([1, 2], solver="ridge", C=machine.C).fit(
            X[:700], y[:700], weights[:700]
        )
        iteration_counts.append(machine.n_iter_)
        return abs(
            machine.decision_function(X_test) - direct_model.decision_function(X_test)
        ).max()

    search = KernelMachineCV(
        [[1, 2]], Cs=Cs, cv=[(np.r_[:700], np.r_[700:900])], solver="ridge"
    )
    with pytest.warns(UserWarning, match="sample_weight"):
        search.set_params(scoring=compute_max_error, refit=False).fit(X, y, weights)
    assert search.best_score_ < 1e-3
    assert max(iteration_counts) > 1


def test_int16_ridge_residual_is_within_tolerance(monkeypatch):
    monkeypatch.setattr(
        mixed_precision,
        "RESIDUAL_REDUCTION_BY_DTYPE",
        {"int16": mixed_precision.RESIDUAL_REDUCTION_BY_DTYPE["int16"]},
    )
    monkeypatch.setattr(mixed_precision, "MIN_ROW_COUNT", 0)
    X, _, y = make_blob_data(1500)
    machine = KernelMachine([0, 1], solver="ridge", task="regression", scale=False, tol=1e-6)
    coefficients = machine.fit(X, y)._model.expansion.coefficients[:, 0]
    residual = y - machine.predict(X) - coefficients / machine.C
    assert machine.n_iter_ > 1
    assert np.linalg.norm(residual) < 1e-6 * np.linalg.norm(y - y.mean())
