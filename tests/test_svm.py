"""Test the SVM solver against libsvm (scikit-learn's SVC and SVR)."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_blob_data
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, SVR

from mlkernel import Gaussian, KernelMachine, KernelMachineCV, MultilayerKernel
from mlkernel._inputs.targets import encode_targets
from mlkernel._layers import parse_layers
from mlkernel._machine.fitting import ModelSettings, build_grams
from mlkernel._runtime.runtime import open_runtime
from mlkernel._solvers.ridge.cholesky import CholeskyFactor
from mlkernel._solvers.svm import batches, large_problem, optimizers, row_stores, solver
from mlkernel._solvers.svm import path as svm_path

LAYERS = [Gaussian(0.1), 1]


@pytest.fixture(params=["whole", "working sets", "on demand", "evicting", "regions", "shrunk"])
def solver_code_path(request, monkeypatch):
    """Patch size thresholds so that a small problem takes each code path for large problems."""
    if request.param != "whole":
        monkeypatch.setattr(solver, "MAX_FULL_SET_ROWS", 0)
        monkeypatch.setattr(batches, "MAX_GROUP_ROWS", 0)
        monkeypatch.setattr(row_stores, "MAX_SMALL_PROBLEM_ROWS", 0)
        monkeypatch.setattr(optimizers, "WORKING_SET_SIZE", 32)
        monkeypatch.setattr(row_stores, "MIN_NEW_ROWS", 8)
        monkeypatch.setattr(row_stores, "MAX_NEW_ROWS", 16)
    if request.param in ("on demand", "evicting", "regions", "shrunk"):
        monkeypatch.setattr(solver, "MAX_STORED_ROWS", 0)
    if request.param == "regions":
        monkeypatch.setattr(large_problem, "MAX_REGION_ROWS", 15)
        monkeypatch.setattr(large_problem, "PROBE_ROWS", 30)
        monkeypatch.setattr(large_problem, "NOISY_BOUNDED_FRACTION", 0)
    if request.param == "shrunk":
        monkeypatch.setattr(large_problem, "MAX_FREE_ROWS_PER_CACHED_ROW", 0)
    if request.param == "evicting":
        monkeypatch.setattr(
            row_stores,
            "_plan_cache_capacity",
            lambda gram, sizes, runtime: (40 * max(sizes), runtime),
        )


def make_weighted_problem(seed, n_classes):
    """Return X, imbalanced labels, values, weights and C; duplicate rows differ in target."""
    random = np.random.default_rng(seed)
    X, y, values = make_blob_data(160, n_classes, seed=seed)
    y[n_classes * 8 :][random.random(160 - n_classes * 8) < 0.4] = 0
    X[-15:] = X[:15]
    return X, y, values, random.uniform(0.2, 3, 160), 10 ** random.uniform(-1.5, 2)


@pytest.mark.usefixtures("solver_code_path")
@pytest.mark.parametrize("seed", range(6))
def test_svm_classifier_matches_svc(seed):
    X, y, _, weights, C = make_weighted_problem(seed, n_classes=2 + seed % 3)
    settings = dict(C=C, tol=1e-7, class_weight={0: 0.5})
    model = KernelMachine(LAYERS, scale=False, **settings).fit(X, y, weights)
    reference_model = SVC(kernel=MultilayerKernel(LAYERS), break_ties=True, **settings).fit(
        X, y, weights
    )
    assert_allclose(
        model.decision_function(X + 0.1), reference_model.decision_function(X + 0.1), atol=1e-4
    )
    assert_array_equal(model.predict(X + 0.1), reference_model.predict(X + 0.1))
    assert model.n_iter_.shape == reference_model.n_iter_.shape


@pytest.mark.usefixtures("solver_code_path")
@pytest.mark.parametrize("seed", range(4))
def test_svm_regressor_matches_svr(seed):
    X, _, y, weights, C = make_weighted_problem(seed, 3)
    settings = dict(C=C, tol=1e-7, epsilon=[0, 0.1, 0.5, 99][seed])
    model = KernelMachine(LAYERS, task="regression", scale=False, **settings).fit(X, y, weights)
    reference_model = SVR(kernel=MultilayerKernel(LAYERS), **settings).fit(X, y, weights)
    assert_allclose(model.predict(X + 0.1), reference_model.predict(X + 0.1), atol=1e-4)


@pytest.mark.parametrize("stored_rows", [0, 3000])
def test_svm_matches_svc_with_many_imbalanced_classes(stored_rows, monkeypatch):
    monkeypatch.setattr(solver, "MAX_STORED_ROWS", stored_rows)
    monkeypatch.setattr(batches, "MAX_GROUP_CLASSES", 8)
    monkeypatch.setattr(batches, "MAX_BATCH_ENTRIES", 100_000)
    X, y, _ = make_blob_data(1500, 60)
    y[y > 35] = 17
    model = KernelMachine(LAYERS, scale=False, tol=1e-7).fit(X, y)
    reference_model = SVC(kernel=MultilayerKernel(LAYERS), C=10, tol=1e-7).fit(X, y)
    assert_allclose(
        model.decision_function(X[:99]), reference_model.decision_function(X[:99]), atol=1e-4
    )


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_svm_satisfies_kkt_tolerance_on_large_noisy_problem(task):
    random = np.random.default_rng(0)
    X = random.normal(size=(5000, 3))
    y = X[:, 0] + random.normal(size=5000)
    y = np.sign(y) if task == "classification" else y
    machine = KernelMachine(task=task, tol=1e-4, epsilon=0).fit(X, y)
    expansion = machine._model.expansion
    coefficients = np.zeros(len(y))
    coefficients[machine.support_] = expansion.coefficients.toarray()[:, 0]
    if task == "classification":
        coefficients = -coefficients
        errors = y - machine.decision_function(X)
    else:
        errors = (y - machine.predict(X)) / y.std()
    coefficient_bound = abs(coefficients).max()
    can_increase = (coefficients < coefficient_bound * (1 - 1e-9)) & (
        (coefficients < 0) | (y != -1)
    )
    can_decrease = (coefficients > -coefficient_bound * (1 - 1e-9)) & (
        (coefficients > 0) | (y != 1)
    )
    assert errors[can_increase].max() - errors[can_decrease].min() < 1.1e-4


def test_svm_support_indices_match_svc():
    X, y, _ = make_blob_data(120)
    reference_model = SVC(kernel=MultilayerKernel(LAYERS), C=10, tol=1e-9).fit(X, y)
    assert_array_equal(
        KernelMachine(LAYERS, scale=False).fit(X, y).support_, reference_model.support_
    )


@pytest.mark.parametrize("n_rows", [600, 2500])
def test_svm_warm_start_matches_svc_objective_in_fewer_iterations(n_rows):
    X, y, _ = make_blob_data(n_rows, 2)
    K = MultilayerKernel(LAYERS)(X)
    Cs = [8.0, 10.0, 12.0]
    weights = np.ones(n_rows)
    svm = solver.SvmSolver()
    targets = encode_targets(y, weights, None, None)
    runtime = open_runtime()
    settings = ModelSettings(svm, None, False, False, None)
    (gram,) = build_grams(
        settings, [parse_layers(LAYERS)], X, weights, targets, targets.rows, runtime
    )

    def compute_dual_objective(support, coefficients):
        return (
            abs(coefficients).sum()
            - coefficients @ K[np.ix_(support, support)] @ coefficients / 2
        )

    warm_solutions = svm.solve(gram, targets, Cs, runtime)
    for C, solution in zip(Cs, warm_solutions, strict=True):
        reference_model = SVC(kernel="precomputed", C=C).fit(K, y)
        expected = compute_dual_objective(
            reference_model.support_, reference_model.dual_coef_[0]
        )
        assert compute_dual_objective(
            solution.support, solution.coefficients.toarray()[:, 0]
        ) == pytest.approx(expected, rel=1e-5)
    (cold_solution,) = svm.solve(gram, targets, Cs[-1:], runtime)
    assert warm_solutions[-1].iterations < cold_solution.iterations


@pytest.mark.parametrize("scale", [True, False])
def test_svm_predicts_majority_class_for_identical_rows(scale):
    machine = KernelMachine(scale=scale).fit(np.ones((9, 2)), [0, 1, 1] * 3)
    assert machine.predict([[1, 1]]) == [1]


def test_svm_with_near_constant_float32_kernel_matches_linear_svc():
    X, y, _ = make_blob_data(200, 2)
    machine = KernelMachine([Gaussian(1e-8)], scale=False, C=1e7)
    expected = SVC(kernel="linear", C=0.2, tol=1e-8).fit(X, y).decision_function(X)
    X = X.astype(np.float32)
    assert_allclose(machine.fit(X, y).decision_function(X), expected, atol=1e-2)


@pytest.mark.parametrize("input_scale", [1e-30, 1e30])
def test_svm_supports_kernel_values_outside_float32_range(input_scale):
    X, y, _ = make_blob_data(90)
    expected = KernelMachine([1], scale=False).fit(X, y).decision_function(X)
    machine = KernelMachine([1], scale=False, C=10 / input_scale**2).fit(X * input_scale, y)
    assert_allclose(machine.decision_function(X * input_scale), expected, atol=1e-4)


def make_inseparable_problem(n_classes):
    random = np.random.default_rng(0)
    return random.normal(size=(5000, 2)), random.integers(n_classes, size=5000)


def test_svm_warns_and_stops_at_iteration_limit(monkeypatch):
    monkeypatch.setattr(svm_path, "MAX_ITERATIONS", 600_000)
    monkeypatch.setattr(svm_path, "MAX_ITERATIONS_PER_ROW", 0)
    with pytest.warns(ConvergenceWarning, match="did not converge .* 600,000 iterations"):
        machine = KernelMachine(C=1e9).fit(*make_inseparable_problem(2))
    assert np.isfinite(machine.decision_function(np.eye(2))).all()


@pytest.mark.parametrize("n_classes", [2, 3])
def test_interrupted_fit_stops_and_preserves_previous_model(n_classes, interrupt_on_call):
    X, y = make_inseparable_problem(n_classes)
    machine = KernelMachine(C=0.01, n_jobs=2).fit(X, y)
    expected = machine.predict(X[:9])
    calls = interrupt_on_call(
        optimizers.WorkingSetOptimizer, "_select_working_set", call_number=3
    )
    with pytest.raises(KeyboardInterrupt):
        machine.set_params(C=1e9, max_iter=10**9).fit(np.c_[X, X], y)
    assert calls.count_after_interrupt <= 1  # the other thread may start one more call
    assert_array_equal(machine.predict(X[:9]), expected)


def test_ridge_search_uses_one_thread_and_stops_on_interrupt(interrupt_on_call):
    search = KernelMachineCV(solver="ridge", Cs=[1, 10], n_jobs=1)
    calls = interrupt_on_call(CholeskyFactor, "_factorize_diagonal_block", call_number=3)
    with pytest.raises(KeyboardInterrupt):
        search.fit(*make_inseparable_problem(2))
    assert calls.count_after_interrupt == 0
    assert calls.threads == {threading.main_thread()}
    assert calls.blas_thread_counts <= {1}
