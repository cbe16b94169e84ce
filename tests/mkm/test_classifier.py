import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris, load_wine, make_circles
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlkernel import Gaussian, MKMClassifier
from mlkernel.datasets import add_noise, load_mnist


@pytest.fixture(scope="module")
def wine():
    return load_wine(return_X_y=True)


@parametrize_with_checks([MKMClassifier(n_landmarks=40)])
def test_mkm_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("layers", [(), [0, 0], [1], [2] * 4, [Gaussian(1.0), 1]])
def test_mkm_classifies_unscaled_wine_accurately(layers, wine):
    X, y = wine
    model = MKMClassifier(layers).fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) > 0.9
    assert len(model.widths_) == len(layers) + 1
    assert model.transform(X).shape == (len(X), len(model.get_feature_names_out()))


def test_mkm_separates_concentric_circles():
    X, y = make_circles(150, noise=0.05, factor=0.5, random_state=0)
    assert cross_val_score(MKMClassifier(), X, y, cv=2).min() > 0.95


def test_mkm_features_give_high_knn_accuracy(wine):
    X, y = wine
    features = MKMClassifier().fit(X[::2], y[::2]).transform(X)
    assert (
        KNeighborsClassifier().fit(features[::2], y[::2]).score(features[1::2], y[1::2]) > 0.9
    )


def test_mkm_is_invariant_to_column_scale_and_offset(wine):
    X, y = wine
    X_rescaled = X * np.logspace(-100, 100, 13) + np.logspace(-97, 103, 13)
    model, rescaled_model = (
        MKMClassifier([1]).fit(rows[::2], y[::2]) for rows in (X, X_rescaled)
    )
    assert_allclose(
        model.decision_function(X), rescaled_model.decision_function(X_rescaled), rtol=1e-3
    )


def test_mkm_does_not_center_inputs_if_scale_is_false(wine):
    X, y = wine
    model = MKMClassifier([0], scale=False).fit(X[:, :8], y)
    # Degree 0 is invariant to row norms, unless the inputs are centered or a bias is added.
    assert_allclose(model.transform(3 * X[:, :8] + 3), model.transform(X[:, :8] + 1), atol=1e-6)


def test_mkm_is_deterministic_given_random_state(wine):
    X, y = wine
    first, same_seed, other_seed = (
        MKMClassifier([1], n_landmarks=30, random_state=seed).fit_transform(X, y)
        for seed in (1, 1, 2)
    )
    assert_array_equal(first, same_seed)
    assert not np.allclose(cdist(first, first), cdist(other_seed, other_seed))


@pytest.mark.parametrize(
    "validation_rows", [slice(1, None, 2), range(1, 178, 2), np.arange(178) % 2 == 1]
)
def test_mkm_scores_validation_rows_before_adding_them_as_neighbors(validation_rows, wine):
    X, y = wine
    y = np.where(np.arange(178) % 5, y, (y + 1) % 3)
    model = MKMClassifier([1], n_landmarks=30).fit(X, y, validation_rows=validation_rows)
    train_only_model = MKMClassifier([1], n_landmarks=30).fit(X[::2], y[::2])
    assert model.validation_score_ == train_only_model.score(X[1::2], y[1::2])
    assert_allclose(model.transform(X), train_only_model.transform(X), atol=1e-8)
    assert model.score(X[1::2], y[1::2]) > model.validation_score_
    assert train_only_model.validation_score_ is None


def test_mkm_decision_function_is_finite_for_identical_rows():
    X = np.full((12, 3), 0.1)
    y = np.arange(12) % 3
    assert np.isfinite(MKMClassifier().fit(X, y).decision_function(X + 1)).all()


def test_mkm_predicts_accurately_with_pandas_output():
    X, y = load_iris(return_X_y=True, as_frame=True)
    model = MKMClassifier([1], n_landmarks=20).set_output(transform="pandas").fit(X, y)
    assert model.transform(X).columns[0] == "mkmclassifier0"
    assert model.score(X, y) > 0.95


def test_mkm_prints_progress_only_if_verbose(wine, capsys):
    MKMClassifier([1], n_landmarks=20).fit(*wine)
    assert capsys.readouterr() == ("", "")
    MKMClassifier([1], n_landmarks=20, verbose=True).fit(*wine)
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("layers", "121"),
        ("layers", ""),
        ("layers", [True]),
        ("n_neighbors", 0),
        ("push", 1),
        ("scale", "no"),
        ("n_landmarks", 1),
    ],
)
def test_mkm_error_names_invalid_parameter(name, value, wine):
    with pytest.raises((ValueError, TypeError), match=name):
        MKMClassifier(**{name: value}).fit(*wine)


@pytest.mark.parametrize(
    "validation_rows", [[500], [0.5], [True], 30, slice(None), slice(100, None)]
)
def test_mkm_rejects_invalid_validation_rows(validation_rows, wine):
    with pytest.raises(ValueError, match="validation_rows"):
        MKMClassifier().fit(*wine, validation_rows=validation_rows)


def test_mkm_outperforms_knn_on_noisy_mnist():
    if "MLKERNEL_DATA" not in os.environ:
        pytest.skip("requires MNIST in the MLKERNEL_DATA directory")
    digits = load_mnist(os.environ["MLKERNEL_DATA"])
    X = add_noise(digits.X_train[:3000], random_state=0)
    y = digits.y_train[:3000]
    model = MKMClassifier(scale=False).fit(X, y, validation_rows=slice(2000, None))
    baseline_score = KNeighborsClassifier().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:])
    assert 1 - model.validation_score_ < 0.6 * (1 - baseline_score)
