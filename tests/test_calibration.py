"""Model selection, probabilities and intervals of KernelMachineCV on difficult data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_blob_data
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, recall_score, roc_auc_score
from sklearn.svm import SVC

from mlkernel import KernelMachine, KernelMachineCV
from mlkernel._machine.link import ProbabilityLink
from mlkernel._solvers.coding import OneVsOne


def make_imbalanced_data(n_rows, intercept, slope, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 5))
    return X, random.random(n_rows) < expit(intercept + slope * X[:, 0])


def compute_coverage_mask(search, X, y, coverage=0.9):
    lower, upper = search.predict_interval(X, coverage)
    return (lower <= y) & (y <= upper)


@pytest.mark.parametrize("solver", ["svm", "ridge"])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_search_probabilities_are_calibrated(solver, n_classes):
    X, y, _ = make_blob_data(4400, n_classes)
    search = KernelMachineCV([[1]], Cs=[0.25], solver=solver, scoring="neg_log_loss").fit(
        X[:400], y[:400]
    )
    X = X[400:]
    y = y[400:]
    probabilities = search.predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(probabilities.argmax(axis=1), search.predict(X))
    assert probabilities.max(axis=1).mean() == pytest.approx(search.score(X, y), abs=0.05)
    assert log_loss(y, probabilities) == pytest.approx(-search.best_score_, abs=0.1)


@pytest.mark.parametrize("inverse_temperature", [1e-9, 1, 1e3])
def test_link_argmax_matches_label_with_cyclic_votes(random, inverse_temperature):
    outputs = random.integers(-2, 3, size=(500, 10)).astype(float)
    probabilities = (
        ProbabilityLink(inverse_temperature)
        .compute_probabilities(outputs, OneVsOne(5))
        .astype(np.float32)
    )
    assert_array_equal(probabilities.argmax(axis=1), OneVsOne(5).predict_labels(outputs))


@pytest.mark.parametrize("solver", ["svm", "ridge"])
def test_search_intervals_reach_nominal_coverage(solver):
    X, _, y = make_blob_data(4000)
    search = KernelMachineCV([[1, 2]], solver=solver, task="regression").fit(X[:1000], y[:1000])
    for coverage in (0.5, 0.9, 0.99):
        actual_coverage = compute_coverage_mask(search, X[1000:], y[1000:], coverage).mean()
        assert actual_coverage == pytest.approx(
            coverage, abs=0.1 * (coverage * (1 - coverage)) ** 0.5
        )
    with pytest.raises(ValueError, match="coverage"):
        search.predict_interval(X, 90)
    assert not hasattr(search, "predict_proba")


def test_search_matches_logistic_regression_on_weak_imbalanced_signal():
    # For about 1 seed in 15, a flexible model has the best cross-validation score by chance.
    X, y = make_imbalanced_data(3000, -2.2, 0.45, 2)
    X_test, y_test = make_imbalanced_data(9000, -2.2, 0.45, 1)
    search = KernelMachineCV().fit(X, y)
    actual, baseline = (
        m.predict_proba(X_test)[:, 1] for m in (search, LogisticRegression().fit(X, y))
    )
    assert roc_auc_score(y_test, actual) > roc_auc_score(y_test, baseline) - 0.01
    assert log_loss(y_test, actual) < 1.02 * log_loss(y_test, baseline)
    results = search.cv_results_
    assert_array_equal(results["dropped"], np.isnan(results["mean_test_score"]))
    assert results["dropped"].sum() > 40
    assert results["rank_test_score"][search.best_index_] == 1


@pytest.mark.parametrize("grid", [{}, {"layers": [[1], [2, 2, 2, 2]]}], ids=["default", "own"])
def test_search_selection_respects_class_weight(grid):
    X, y = make_imbalanced_data(700, -3.3, 1)
    X_test, y_test = make_imbalanced_data(9000, -3.3, 1, 1)
    actual_recall, baseline_recall = (
        recall_score(y_test, model.fit(X, y).predict(X_test))
        for model in (
            KernelMachineCV(**grid, class_weight="balanced"),
            SVC(class_weight="balanced"),
        )
    )
    assert actual_recall > baseline_recall - 0.05


def test_search_breaks_accuracy_ties_by_log_loss():
    X, y = make_imbalanced_data(600, -4, 1)
    search = KernelMachineCV([[1]], Cs=[1e-9, 1e-3], solver="ridge", cv=3, scoring=None)
    assert np.ptp(search.fit(X, y).cv_results_["mean_test_score"]) == 0
    assert search.best_params_["C"] == 1e-3


@pytest.mark.parametrize("solver", ["svm", "ridge"])
def test_search_scores_match_for_sorted_and_shuffled_rows(random, solver):
    X = np.sort(random.uniform(0, 12, (300, 1)), axis=0)
    y = np.sin(X[:, 0]) + 0.1 * random.normal(size=300)
    order = random.permutation(300)
    search = KernelMachineCV(solver=solver, task="regression")
    metrics = []
    for rows in order, slice(None), slice(None):
        lower, upper = search.fit(X[rows], y[rows]).predict_interval(X)
        metrics.append([search.best_score_, np.mean(upper - lower)])
    assert_allclose(metrics[0], metrics[1], rtol=0.15)
    assert metrics[1] == metrics[2]


@pytest.mark.parametrize("solver", ["svm", "ridge"])
@pytest.mark.parametrize("bootstrap", [False, True])
def test_search_intervals_keep_coverage_with_duplicate_rows(random, solver, bootstrap):
    search = KernelMachineCV([[1, 2]], solver=solver, task="regression")
    coverages = []
    for seed in range(4):  # one calibration on 500 rows has a coverage error of about 0.015
        X, _, y = make_blob_data(3000, seed=seed)
        rows = random.integers(800, size=800) if bootstrap else np.r_[:500, :500]
        coverages.append(
            compute_coverage_mask(search.fit(X[rows], y[rows]), X[800:], y[800:]).mean()
        )
    assert 0.87 < np.mean(coverages) < 0.93


def test_search_does_not_group_repeated_discrete_rows(random):
    X = random.integers(2, size=(600, 5))
    y = (X[:, :4].sum(axis=1) % 2 == 1) ^ (random.random(600) < 0.2)
    assert KernelMachineCV([[2, 2, 2, 2]]).fit(X, y).best_score_ > 0.72


def test_search_intervals_widen_with_poisson_mean(random):
    X = random.normal(size=(7000, 4))
    y = random.poisson(np.exp(1 + X[:, 0]))
    search = KernelMachineCV([[1, 2]], Cs=[1, 16], task="regression").fit(X[:1500], y[:1500])
    X = X[1500:]
    y = y[1500:]
    sorted_coverage_mask = compute_coverage_mask(search, X, y)[search.predict(X).argsort()]
    assert 0.87 < sorted_coverage_mask.mean() < 0.93
    assert sorted_coverage_mask.reshape(5, -1).mean(axis=1).min() > 0.84
    assert search.predict_interval(X)[0].min() >= 0


def test_search_intervals_adapt_to_heteroscedastic_and_skewed_noise(random):
    X = random.uniform(-1, 1, (6000, 4))
    y = np.c_[
        X[:, 0] + np.exp(1.5 * X[:, 1]) * random.normal(size=6000) / 4,
        random.exponential(size=6000) - 5,
    ]
    search = KernelMachineCV([[1]], Cs=[1], solver="ridge", task="regression").fit(
        X[:1000], y[:1000]
    )
    X = X[1000:]
    y = y[1000:]
    sorted_coverage_mask = compute_coverage_mask(search, X, y)[X[:, 1].argsort(), 0]
    assert_allclose(sorted_coverage_mask.reshape(4, -1).mean(axis=1), 0.9, atol=0.05)
    lower_width, upper_width = (
        abs(bound - search.predict(X))[:, 1].mean() for bound in search.predict_interval(X)
    )
    assert upper_width > 1.6 * lower_width


@pytest.mark.filterwarnings("ignore:Ignoring 1 of the values of y")
def test_search_is_robust_to_target_outlier():
    X, _, y = make_blob_data(900)
    search = KernelMachineCV(task="regression").fit(X[:300], np.r_[-9999, y[1:300]])
    assert search.score(X[300:], y[300:]) > 0.9
    assert np.subtract(*search.predict_interval(X)[::-1]).mean() < 1.5


@pytest.mark.parametrize("solver", ["svm", "ridge"])
def test_search_score_does_not_exceed_chance_on_random_labels(random, solver):
    search = KernelMachineCV([[1]], Cs=[1], cv=10, scoring="neg_log_loss", solver=solver)
    scores = [
        search.fit(random.normal(size=(40, 5)), np.arange(40) % 2).best_score_ for _ in range(8)
    ]
    assert np.mean(scores) < -0.68


@pytest.mark.parametrize("cv", [None, 5])
@pytest.mark.parametrize("class_size", [1, 3])
@pytest.mark.filterwarnings("ignore:The least populated")
def test_search_log_loss_is_finite_with_very_small_class(cv, class_size):
    X, y, _ = make_blob_data(90)
    y[:class_size] = 3
    search = KernelMachineCV([[1]], Cs=[1], cv=cv, scoring="neg_log_loss").fit(X, y)
    assert -1.2 < search.best_score_ < 0


@pytest.mark.parametrize("noise", [0.1, 0.5, 2])
def test_ridge_two_std_band_covers_true_function(noise):
    coverages = []
    for random in map(np.random.default_rng, range(8)):
        X = random.uniform(-3, 3, (100, 1))
        machine = KernelMachine(solver="ridge", task="regression")
        machine.fit(X, np.sin(X[:, 0]) + noise * random.normal(size=100))
        mean, std = machine.predict(X, return_std=True)
        coverages.append(np.mean(abs(mean - np.sin(X[:, 0])) < 2 * std))
    assert np.mean(coverages) > 0.88


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_search_is_invariant_to_row_order(random, task):
    X, labels, values = make_blob_data(300)
    y = values if task == "regression" else labels
    results = []
    for rows in slice(None), random.permutation(300):
        search = KernelMachineCV([[1], [0]], Cs=[1, 16], task=task).fit(X[rows], y[rows])
        method = search.predict_interval if task == "regression" else search.predict_proba
        results.append(method(X + 0.1))
    assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize("parameters", [{"solver": "svm"}, {"n_landmarks": 20}], ids=str)
def test_search_return_std_matches_exact_ridge_for_other_solvers(parameters):
    X, _, y = make_blob_data(100)
    search = KernelMachineCV([[1]], Cs=[4], task="regression", **parameters).fit(X, y)
    ridge = KernelMachine([1], C=4, solver="ridge", task="regression").fit(X, y)
    mean, std = search.predict(X + 0.1, return_std=True)
    assert_array_equal(mean, search.predict(X + 0.1))
    assert_allclose(std, ridge.predict(X + 0.1, return_std=True)[1])


@pytest.mark.parametrize("row_count", [1000, 7000])
def test_svm_auc_matches_logistic_regression_on_imbalanced_data(row_count):
    X, y = make_imbalanced_data(row_count, -2.2, 0.6)
    X_test, y_test = make_imbalanced_data(5000, -2.2, 0.6, 1)
    machine = KernelMachine().fit(X, y)
    baseline = LogisticRegression().fit(X, y)
    actual, expected = (
        roc_auc_score(y_test, m.decision_function(X_test)) for m in (machine, baseline)
    )
    assert actual > expected - 0.02
    assert machine.score(X_test, y_test) > baseline.score(X_test, y_test) - 0.005
    kernel_expansion = machine.kernel_(X_test[:9], X[machine.support_]) @ machine.dual_coef_[0]
    assert_allclose(
        kernel_expansion + machine.intercept_, machine.decision_function(X_test[:9]), atol=1e-6
    )
