"""Compare each method with a reference implementation in NumPy and scikit-learn."""

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.svm import SVC

from mlkernel import datasets
from mlkernel._runtime.runtime import open_runtime
from mlkernel.reproduce._methods import (
    MKM,
    NNGP,
    GaussianSVM,
    make_validation_mask,
)
from mlkernel.reproduce._svms import ArcCosineSVM, fit_svms, predict_svms


def apply_arc_cosine(gram, degree):
    norm_products = np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))
    cos = np.clip(gram / norm_products, -1, 1)
    sin = np.sqrt(1 - cos**2)
    supplementary_angle = np.pi - np.arccos(cos)
    angular = (
        supplementary_angle,
        sin + supplementary_angle * cos,
        3 * sin * cos + supplementary_angle * (1 + 2 * cos**2),
    )
    return norm_products**degree * angular[degree] / np.pi


def fit_libsvm_search(model, grid, X, y):
    split = PredefinedSplit([-1] * 250 + [0] * 50)
    return GridSearchCV(model, grid, cv=split).fit(X[:300], y[:300])


@pytest.fixture(scope="module")
def rectangles():
    return datasets.make_rectangles(500, random_state=0)


def test_arc_cosine_svms_match_libsvm_on_published_stacks(rectangles):
    X, y = rectangles
    methods = [ArcCosineSVM(*cell) for cell in [(0, 1), (1, 1), (1, 2), (1, 4), (2, 4)]]
    tuned_svms = fit_svms(methods, X[:300], y[:300], open_runtime())
    predictions = predict_svms(
        [tuned_svm.fit for tuned_svm in tuned_svms], X[300:], open_runtime()
    )
    for method, (_, score, C), predicted in zip(methods, tuned_svms, predictions, strict=True):
        gram = X.astype(float) @ X.T
        for n in [method.degree] + [1] * (method.depth - 1):
            gram = apply_arc_cosine(gram, n)
        gram = gram[:, :300] / gram.diagonal()[:300].mean()
        expected = fit_libsvm_search(SVC(kernel="precomputed"), {"C": method.Cs}, gram, y)
        assert (C, score) == (expected.best_params_["C"], pytest.approx(expected.best_score_))
        decisions = expected.decision_function(gram[300:])
        is_off_boundary = abs(decisions) > 0.01
        np.testing.assert_array_equal(
            predicted[is_off_boundary], decisions[is_off_boundary] > 0
        )


def test_gaussian_svm_matches_libsvm_grid_search(rectangles):
    X, y = rectangles
    method = GaussianSVM()
    gammas = np.divide(method.multiples, X[:300].var(axis=0).sum())
    grid = [{"gamma": [gamma], "C": method.Cs} for gamma in gammas]
    expected = fit_libsvm_search(SVC(), grid, X, y)

    model, score, settings = method.fit(X[:300], y[:300])
    assert settings == "gamma={gamma:.3g} C={C}".format(**expected.best_params_)
    assert score == pytest.approx(expected.best_score_)
    assert np.mean(model.predict(X[300:]) == expected.predict(X[300:])) >= 0.99


@pytest.mark.parametrize("factor_fits_in_memory", [True, False])
def test_nngp_matches_recursion_of_lee_et_al(digits, factor_fits_in_memory, monkeypatch):
    if not factor_fits_in_memory:
        # Simulate 50,000 rows, where the Cholesky factor exceeds the budget.
        monkeypatch.setattr(
            "mlkernel._solvers.ridge.plan.estimate_factor_bytes",
            lambda n_rows, *_: 10e9 if n_rows == len(digits[0]) else 0,
        )
    X, y, X_test, _ = digits
    rows = np.vstack([X, X_test], dtype=float)
    rows = (rows - rows.mean(axis=1, keepdims=True)) / rows.std(axis=1, keepdims=True)
    gram = 0.28 + 1.45 * rows @ rows.T / 784
    for _ in range(3):
        gram = 0.28 + 1.45 * apply_arc_cosine(gram, 1) / 2
    train = slice(len(y))
    weights = np.linalg.solve(gram[train, train], np.eye(10)[y] - 0.1)
    expected = (gram[len(y) :, train] @ weights).argmax(axis=1)

    model, score, _ = NNGP(3, 1.45, 0.28).fit(X, y)
    assert score is None
    used_cholesky = model[-1].n_iter_ == 1
    assert used_cholesky == factor_fits_in_memory
    np.testing.assert_array_equal(model.predict(X_test), expected)


def test_mkm_transform_is_independent_of_validation_labels(digits):
    X = digits.X_train[:120]
    y = digits.y_train[:120]
    X_test = digits.X_test
    corrupted_labels = np.where(make_validation_mask(len(y)), (y + 1) % 10, y)
    clean_fit = MKM((0,)).fit(X, y)
    corrupted_fit = MKM((0,)).fit(X, corrupted_labels)
    assert clean_fit.validation_score > 0.7
    assert corrupted_fit.validation_score < 0.2
    np.testing.assert_allclose(
        clean_fit.model.transform(X_test), corrupted_fit.model.transform(X_test), atol=1e-4
    )


@pytest.mark.parametrize(
    ("n_rows", "expected_count"), [(12_000, 2000), (8000, 2000), (1200, 200), (60_000, 2000)]
)
def test_validation_split_selects_last_rows(n_rows, expected_count):
    row_indices = np.flatnonzero(make_validation_mask(n_rows))
    np.testing.assert_array_equal(row_indices, range(n_rows - expected_count, n_rows))
