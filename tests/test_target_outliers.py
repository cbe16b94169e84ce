"""Test that extreme values of y are kept if X predicts them, and else clipped or ignored."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import make_friedman1

import mlkernel as mk
from mlkernel._inputs.outliers import limit_outliers
from mlkernel._inputs.targets import encode_targets

pytestmark = pytest.mark.usefixtures("reduced_optimizer_steps")

ESTIMATORS = {
    "learned": mk.LearnedKernelMachine(task="regression"),
    "svm": mk.KernelMachine(task="regression"),
    "ridge": mk.KernelMachine(task="regression", solver="ridge"),
    "search": mk.KernelMachineCV([[1], [0]], Cs=[1, 64], task="regression"),
}


def make_clustered_table(random, row_count, fraction, ratio):
    X = pd.DataFrame(random.normal(size=(row_count, 5))).add_prefix("x")
    is_large = random.random(row_count) < fraction
    X["kind"] = np.where(is_large, "large", random.choice([*"abc"], row_count))
    y = (80 + 5 * X.x0 + 2 * random.normal(size=row_count)) * np.where(is_large, ratio, 1)
    return X, y.to_numpy(copy=True)


def compute_limited_targets(X, y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    return limit_outliers(X, encode_targets(y, weights, "regression", None))


@pytest.mark.parametrize(("fraction", "ratio"), [(0.1, 50), (0.02, 1e6), (0.5, 50), (0.9, 0)])
def test_learned_machine_fits_category_dependent_target_cluster(random, fraction, ratio):
    X, y = make_clustered_table(random, 2500, fraction, ratio)
    assert ESTIMATORS["learned"].fit(X[:1500], y[:1500]).score(X[1500:], y[1500:]) > 0.98


@pytest.mark.usefixtures("small_regions")
def test_local_models_fit_category_dependent_target_cluster(random):
    X, y = make_clustered_table(random, 2500, 0.1, 50)
    assert ESTIMATORS["learned"].fit(X[:1500], y[:1500]).score(X[1500:], y[1500:]) > 0.98


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_fits_target_cluster_and_ignores_outliers(random, name):
    X, y = make_clustered_table(random, 1200, 0.1, 50)
    y[:2] = -999_999, 1e9
    with pytest.warns(UserWarning, match="Ignoring 2 of the values of y as outliers"):
        model = ESTIMATORS[name].fit(X[:600], y[:600])
    assert model.score(X[600:], y[600:]) > 0.95


def test_search_outperforms_svm_on_step_function(random):
    X = random.random((1200, 4))
    y = np.where(X[:, 0] > 0.8, 30_000, 80 + 5 * X[:, 1]) + random.normal(size=1200)
    svm_score, search_score = (
        model.fit(X[:600], y[:600]).score(X[600:], y[600:])
        for model in (ESTIMATORS["svm"], mk.KernelMachineCV(task="regression"))
    )
    assert search_score > svm_score > 0.7


def test_learned_machine_predicts_near_zero_when_flag_is_false(random):
    X = np.column_stack([random.random((600, 3)), random.random(600) < 0.9])
    y = X[:, 3] * (230 + 5 * X[:, 0] + random.normal(size=600))
    predicted = ESTIMATORS["learned"].fit(X[:400], y[:400]).predict(X[400:])
    assert predicted[y[400:] == 0].max() < 10


def test_learned_machine_fits_real_data_with_one_scaled_category(data_directory):
    X = pd.read_csv(data_directory / "tables/ames.csv.gz").sample(frac=1, random_state=0)
    y = X.pop("target") * np.where(X.Neighborhood == "StoneBr", 20, 1)
    assert ESTIMATORS["learned"].fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.89


@pytest.mark.parametrize("name", ["learned", "ridge"])
@pytest.mark.parametrize("slope", [0, 1])
def test_mean_prediction_matches_heavy_tailed_target_mean(random, name, slope):
    X = random.normal(size=(4200, 4))
    y = (random.random(4200) < 0.15) * np.exp(2 * random.normal(size=4200) + slope * X[:, 0])
    predicted = ESTIMATORS[name].fit(X[:1200], y[:1200]).predict(X[1200:])
    assert predicted.mean() == pytest.approx(y[:1200].mean(), rel=0.1)


def test_learned_machine_is_robust_to_cauchy_noise(random):
    X, y = make_friedman1(2000, random_state=0)
    noisy_y = y + random.standard_cauchy(2000)
    assert ESTIMATORS["learned"].fit(X[:1000], noisy_y[:1000]).score(X[1000:], y[1000:]) > 0.7


@pytest.mark.parametrize("name", ["learned", "search"])
def test_count_predictions_are_nonnegative_and_within_intervals(random, name):
    X = random.normal(size=(1200, 3))
    y = random.poisson(np.exp(2 * X[:, 0] - 2))
    model = ESTIMATORS[name].fit(X[:400], y[:400])
    predicted = model.predict(X[400:])
    lower, upper = model.predict_interval(X[400:])
    assert predicted.min() == lower.min() == 0
    assert_array_equal(np.clip(predicted, lower, upper), predicted)


@pytest.mark.filterwarnings("ignore:Ignoring")
@pytest.mark.parametrize("n_landmarks", [None, 50])
def test_ridge_with_outlier_matches_fit_without_outlier_row(n_landmarks):
    X, y = make_friedman1(300, noise=1, random_state=0)
    model = mk.KernelMachine(
        solver="ridge", task="regression", n_landmarks=n_landmarks, random_state=0
    )
    expected = model.fit(X[1:], y[1:]).predict(X)
    assert_allclose(model.fit(X, np.r_[-9999, y[1:]]).predict(X), expected, atol=0.1)


def test_unscaled_ridge_does_not_limit_outliers():
    X, y = make_friedman1(100, random_state=0)
    model = mk.KernelMachine(solver="ridge", task="regression", scale=False)
    assert model.fit(X, np.r_[-9999, y[1:]]).intercept_ < -80


def test_limit_outliers_preserves_other_targets_of_outlier_row():
    X, y = make_friedman1(100, random_state=0)
    targets = compute_limited_targets(X, np.c_[np.r_[-9999, y[1:]], y])
    assert_array_equal(targets.values[:, 1], y)
    assert y.min() < targets.values[0, 0] < y.max()


@pytest.mark.parametrize("seed", range(12))
def test_limit_outliers_removes_only_sentinel_values(seed):
    random = np.random.default_rng(seed)
    row_count = random.choice([60, 300, 1500])
    column_count = random.choice([3, 30])
    X = random.random((row_count, column_count))
    y = 10 * X[:, 0] + random.normal(size=row_count)
    sentinel_count = random.choice([1, 2, row_count // 10])
    y[:sentinel_count] = random.choice([-9999, 999, 1e30])
    X = sparse.csr_array(X * (X > 0.3)) if seed % 3 == 0 else X
    assert_array_equal(compute_limited_targets(X, y).rows, np.arange(sentinel_count, row_count))


@pytest.mark.parametrize(
    "select_rows",
    [
        lambda X: X[:, 0] > 0.99,
        lambda X: abs(X[:, 0] - X[:, 1]) < 0.02,
        lambda X: (X[:, :3] > 0.7).all(axis=1),
        lambda X: np.arange(len(X)) % 5 == 0,
    ],
    ids=["threshold", "band", "conjunction", "unexplained but common"],
)
def test_limit_outliers_preserves_target_cluster(random, select_rows):
    X = random.random((1500, 6))
    y = (80 + random.normal(size=1500)) * np.where(select_rows(X), 50, 1)
    assert_array_equal(compute_limited_targets(X, y).build_target_matrix()[:, 0], y)


def test_limit_outliers_treats_weights_as_duplicate_rows_in_any_order(random):
    X = random.normal(size=(400, 3))
    weights = random.integers(1, 4, 400)
    y = np.r_[-1e9, random.lognormal(0, 2, 399)]
    rows = random.permutation(np.arange(400).repeat(weights))
    expected = compute_limited_targets(X, y, weights.astype(float)).limits
    assert expected.mean_excess > 0
    for actual_part, expected_part in zip(
        compute_limited_targets(X[rows], y[rows]).limits, expected, strict=True
    ):
        assert_allclose(actual_part, expected_part)
