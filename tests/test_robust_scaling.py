"""Test that scaling is determined by the inliers and is robust to outliers and weights."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_blob_data
from scipy import sparse
from sklearn import datasets
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

import mlkernel as mk
from mlkernel._inputs.quantiles import find_quantiles, make_uniform_levels
from mlkernel._inputs.scaling import fit_scaling
from mlkernel._inputs.weights import normalize_weights

X, Y = datasets.make_friedman1(1200, noise=1, random_state=0)


def fit_and_score_friedman(X=X, y=Y, weights=None, **settings):
    machine = mk.KernelMachine(task="regression", **settings).fit(X[:720], y[:720], weights)
    return machine, machine.score(X[720:], y[720:])


def replace_entries(array, values_by_index):
    array = array.copy()
    for index, value in values_by_index.items():
        array[index] = value
    return array


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "values_by_index",
    [
        {(3, 0): -9999},
        {(3, 0): 8},
        {(3, 0): np.finfo(float).max},
        {(3, 0): -9999, (4, 0): -999, (5, 0): 1e30},
        {7: 999999},
    ],
    ids=str,
)
def test_regression_is_robust_to_outliers_in_training_data(values_by_index, convert):
    assert (
        fit_and_score_friedman(convert(replace_entries(X, values_by_index)))[1]
        > fit_and_score_friedman()[1] - 0.02
    )


def test_classification_is_robust_to_outlier_row():
    X, y = datasets.load_wine(return_X_y=True)
    scores = [
        cross_val_score(mk.KernelMachine(), A, y).mean()
        for A in (X, replace_entries(X, {9: 999999}))
    ]
    assert scores[1] > scores[0] - 0.02


def test_classification_is_robust_to_missing_value_sentinels(data_directory, random):
    with np.load(data_directory / "tabular/satellite.npz") as arrays:
        rows = random.permutation(len(arrays["y"]))
        X = arrays["X"][rows].astype(float)
        y = arrays["y"][rows]
    X[random.random(X.shape) < 0.01] = -9999
    with threadpool_limits(1):  # OpenMP threads busy-wait while other tests occupy the cores
        score, baseline_score = (
            model.fit(X[:2000], y[:2000]).score(X[2000:], y[2000:])
            for model in (mk.KernelMachine(), HistGradientBoostingClassifier(max_iter=40))
        )
    assert score > baseline_score - 0.02


@pytest.mark.parametrize("sign", [1, -1])
def test_scaling_resolves_inliers_of_long_tailed_column(random, sign):
    X = random.normal(size=(1500, 4))
    y = X[:, 0] > 0
    X[:, 0] = sign * np.exp(3 * X[:, 0])
    assert cross_val_score(mk.KernelMachine(), X, y, cv=2).mean() > 0.95


@pytest.mark.parametrize("cls", [mk.KernelMachine, mk.LearnedKernelMachine])
def test_regression_fits_target_linear_in_long_tailed_column(cls, random):
    X = random.lognormal(0, 2.2, size=(2000, 3))
    y = X[:, 0] + random.normal(size=2000)
    machine = cls(task="regression").fit(X[:1000], y[:1000])
    in_range_rows = 1000 + np.flatnonzero(y[1000:] < np.sort(y[:1000])[-5])
    assert machine.score(X[in_range_rows], y[in_range_rows]) > 0.9


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_svm_regression_compresses_tail_unless_target_is_linear_in_it(convert, random):
    z = random.normal(size=(2000, 3))
    X = np.exp(2 * z)
    X[0, 1] = 1e9
    for y in X[:, 0], z[:, 0], z[:, 1]:
        rows = 1000 + np.flatnonzero(y[1000:] < np.sort(y[:1000])[-5])
        machine = mk.KernelMachine(task="regression").fit(convert(X[:1000]), y[:1000])
        assert machine.score(convert(X[rows]), y[rows]) > (0.98 if y.base is X else 0.85)
        search = mk.KernelMachineCV([[1]], Cs=[10], cv=2, task="regression").fit(
            X[:300], y[:300]
        )
        scores = cross_val_score(search.best_estimator_, X[:300], y[:300], cv=2)
        assert search.best_score_ == pytest.approx(scores.mean(), abs=1e-3)


@pytest.mark.parametrize("outlier_value", [1e20, -1e7])
@pytest.mark.parametrize(
    "model",
    [
        mk.KernelMachine([mk.Image((8, 8)), mk.Convolution(3), 1, mk.Flatten()]),
        make_pipeline(
            mk.ConvolutionalArcCosine((8, 8), [mk.Stage(3, n_landmarks=16)], random_state=0),
            mk.KernelMachine(),
        ),
    ],
    ids=["exact", "features"],
)
def test_image_models_are_robust_to_outlier_pixel(model, outlier_value):
    X, y = datasets.load_digits(return_X_y=True)
    baseline_score, score = (
        model.fit(rows, y[:200]).score(X[200:500], y[200:500])
        for rows in (X[:200], replace_entries(X[:200], {(5, 20): outlier_value}))
    )
    assert score > baseline_score - 0.02


@pytest.mark.parametrize("solver", ["svm", "ridge"])
@pytest.mark.parametrize("values_by_index", [{}, {7: 999999}], ids=str)
def test_predictions_are_bounded_for_outlier_inputs(solver, values_by_index):
    machine, _ = fit_and_score_friedman(replace_entries(X, values_by_index), solver=solver)
    rows = np.vstack([np.where(np.eye(10), 999999, X[0]), np.full(10, -1e300), [999999] * 10])
    assert (abs(machine.predict(rows) - 15) < 22).all()


@pytest.mark.filterwarnings("ignore:Ignoring . of the values of y")
@pytest.mark.parametrize("values_by_index", [{0: -9999}, {0: 1e12, 1: 1e9}], ids=str)
def test_svm_regression_is_robust_to_target_outliers(values_by_index):
    assert fit_and_score_friedman(y=replace_entries(Y, values_by_index))[1] > 0.85


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_scaling_ignores_column_constant_up_to_rounding_error(random, dtype):
    components = random.random((1200, 30), dtype)
    fraction_sums = (components / components.sum(axis=1, keepdims=True)).sum(axis=1)
    assert fraction_sums.std() > 0
    machine, _ = fit_and_score_friedman(np.c_[X, fraction_sums].astype(dtype))
    expected = fit_and_score_friedman(np.c_[X, np.ones(1200)].astype(dtype))[0].predict(
        np.c_[X, fraction_sums]
    )
    assert_allclose(machine.predict(np.c_[X, fraction_sums + 1e-6]), expected)


@pytest.mark.parametrize("solver", ["svm", "ridge"])
def test_float32_regression_score_is_invariant_to_target_offset(solver):
    baseline_score, shifted_score = (
        fit_and_score_friedman(X.astype("f4"), Y + offset, solver=solver)[1]
        for offset in (0, 1.7e9)
    )
    assert shifted_score == pytest.approx(baseline_score, abs=1e-3)


@pytest.mark.parametrize("solver", ["svm", "ridge"])
@pytest.mark.parametrize("weight", [1 / 720, 1e-300, 1234.5, 1234])
def test_predictions_are_invariant_to_relative_weight_scale(solver, weight):
    weighted_model, unweighted_model = (
        fit_and_score_friedman(weights=w, solver=solver)[0] for w in (weight, None)
    )
    assert_allclose(weighted_model.predict(X), unweighted_model.predict(X), atol=0.02)


def test_large_sample_weights_are_relative_even_if_integer(random):
    weights = random.integers(500, 3000, 720).astype(float)
    expected = fit_and_score_friedman(weights=weights / weights.mean())[0].predict(X)
    for fraction in 0, 0.5:
        perturbed_weights = weights + fraction * (np.arange(720) == 0)
        actual = fit_and_score_friedman(weights=perturbed_weights)[0].predict(X)
        assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("mean_weight", [2, 10, 30, 100])
def test_weight_normalization_is_continuous(random, mean_weight):
    weights = random.integers(1, 2 * mean_weight, 1000).astype(float)
    for perturbed_weights in (
        weights + 0.5 * (np.arange(1000) == 0),
        weights + (np.arange(1000) < 10),
    ):
        assert normalize_weights(perturbed_weights).mean() == pytest.approx(
            normalize_weights(weights).mean(), rel=0.03
        )


@pytest.mark.parametrize("convert", [np.array, pd.Series])
def test_fit_rejects_nat_in_targets(convert):
    y = convert(np.array([1, 2, "NaT"], "m8[s]"))
    with pytest.raises(ValueError, match=r"y has missing values \(NaT\)"):
        mk.KernelMachine(task="regression").fit(X[:3], y)


@pytest.mark.parametrize("labels", [["1", "2"], ["1.5", "2"], [True, False], [1.0, 2.0]])
def test_class_weight_is_keyed_by_label(labels):
    y = np.array(labels)[(Y > 14).astype(int)]
    machine = mk.KernelMachine(scale=False, C=0.1)
    weights = np.where(y[:99] == labels[0], 3, 1)
    expected = machine.fit(X[:99], y[:99], weights).decision_function(X)
    machine.set_params(class_weight={labels[0]: 3, labels[1]: 1}).fit(X[:99], y[:99])
    assert_allclose(machine.decision_function(X), expected, atol=1e-4)
    with pytest.raises(ValueError, match="class_weight has unknown keys"):
        mk.KernelMachine(class_weight={"other": 2}).fit(X, y)


def test_tf_idf_accuracy_is_comparable_to_linear_svc(random):
    y = random.integers(4, size=4000)
    word_indices = (20_000 ** random.random((4000, 60))).astype(int)
    word_indices[:, :4] = 200 + y[:, None] * 90 + (200 ** random.random((4000, 4))).astype(int)
    counts = sparse.csr_array(
        (np.ones(word_indices.size), (np.arange(4000).repeat(60), word_indices.ravel()))
    )
    X = sparse.csr_matrix(TfidfTransformer(sublinear_tf=True).fit_transform(counts))
    X.indices = X.indices.astype("i4")
    X.indptr = X.indptr.astype("i4")
    score, baseline_score = (
        cross_val_score(model, X, y, cv=2).mean() for model in (mk.KernelMachine(), LinearSVC())
    )
    assert score > baseline_score - 0.01


@pytest.mark.parametrize("channel_scale", [30, 1e-6])
def test_convolutional_features_are_robust_to_channel_scale(random, channel_scale):
    y = np.arange(120) % 2
    time = np.arange(48)
    waves = np.sin(time * (0.5 + y[:, None] / 2) + 6 * random.random((120, 1)))
    X = np.stack([waves, random.normal(size=waves.shape)], axis=-1)[:, None]
    model = make_pipeline(mk.ConvolutionalArcCosine(None, random_state=0), mk.KernelMachine())
    assert cross_val_score(model, X * [1, channel_scale], y, cv=2).mean() > 0.98


@pytest.mark.parametrize(
    ("model", "patch_target"),
    [
        (mk.MKMClassifier([0]), "mlkernel._mkm.classifier.EnergyRule.fit"),
        (mk.LMNN(), "mlkernel._mkm.lmnn.minimize"),
        (
            mk.ConvolutionalArcCosine(None),
            "mlkernel._features.convolution.transformer.fit_embedding",
        ),
    ],
    ids=repr,
)
def test_interrupted_refit_preserves_previous_model(model, patch_target, monkeypatch):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    X, y, _ = make_blob_data(60, n_features=12)
    model = clone(model).fit(X, y)
    compute_output = getattr(model, "predict", model.transform)
    expected = compute_output(X)
    monkeypatch.setattr(patch_target, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :9], y + 10)
    assert_array_equal(compute_output(X), expected)


@pytest.mark.parametrize("seed", range(20))
def test_scaling_is_monotone_and_invariant_to_data_representation(seed):
    random = np.random.default_rng(seed)
    n_rows = random.choice([9, 80, 900])
    X = random.standard_cauchy((n_rows, 6)).round(random.integers(4)) * (
        random.random((n_rows, 6)) < 0.7
    )
    X[:, :2] = random.normal(size=(n_rows, 2))
    weights = random.integers(1, 4, n_rows).astype(float)
    X_test = np.sort(np.vstack([X, 50 * X]), axis=0)
    X_repeated = random.permutation(X.repeat(weights.astype(int), axis=0))
    scaling = fit_scaling(X, weights)
    expected, X_scaled = (
        scaling.transform(rows, slice(None), "float64") for rows in (X_test, X)
    )
    assert (np.diff(expected, axis=0) >= 0).all()
    assert np.average((X_scaled**2).sum(axis=1), weights=weights) == pytest.approx(1)
    equivalent_scaling = fit_scaling(X_repeated, np.ones(len(X_repeated)))
    assert_allclose(
        equivalent_scaling.transform(X_test, slice(None), "float64"), expected, atol=1e-9
    )
    equivalent_scaling = fit_scaling(sparse.csr_array(X), weights)
    uncentered = equivalent_scaling.transform(
        sparse.csr_array(X_test), slice(None), "float64"
    ).toarray()
    assert_allclose(uncentered - equivalent_scaling.centering.center, expected, atol=1e-9)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_weighted_quantiles_match_numpy(random, convert):
    X = random.normal(size=(99, 3)) * (random.random((99, 3)) < 0.6)
    weights = random.random(99) * (np.arange(99) > 9)
    levels = make_uniform_levels(7)
    bounds = np.array([[-np.inf] * 3, [np.inf] * 3])
    expected = np.quantile(X, levels, axis=0, weights=weights, method="inverted_cdf")
    assert_array_equal(
        find_quantiles(convert(X), weights, np.arange(3), levels, bounds), expected.T
    )
