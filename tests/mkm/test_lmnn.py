import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris, load_wine, make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlkernel import LMNN
from mlkernel._mkm import loss
from mlkernel._mkm.neighbors import find_target_neighbors
from mlkernel._runtime.runtime import open_runtime


def compute_reference_loss(components, X, y, n_neighbors, push):
    input_distances = cdist(X, X)
    squared_distances = cdist(X @ components.T, X @ components.T, "sqeuclidean")
    total = 0
    for i in range(len(X)):
        same_class_indices = [
            j for j in np.argsort(input_distances[i]) if j != i and y[j] == y[i]
        ]
        for j in same_class_indices[:n_neighbors]:
            hinges = np.maximum(
                0, 1 + squared_distances[i, j] - squared_distances[i, y != y[i]]
            )
            total += (1 - push) * squared_distances[i, j] + push * hinges.sum()
    return total / (len(X) * n_neighbors)


def compute_knn_accuracy(X, y):
    return KNeighborsClassifier(3).fit(X[::2], y[::2]).score(X[1::2], y[1::2])


def make_noisy_dataset(n_rows=300):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=n_rows)
    X = 10 * rng.normal(size=(n_rows, 6))
    X[:, 2] = y + 0.1 * rng.normal(size=n_rows)
    return X, y


@parametrize_with_checks([LMNN()])
def test_lmnn_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tile_shape", [(256, 2048), (3, 7)])
def test_lmnn_loss_and_gradient_match_reference(seed, tile_shape, monkeypatch):
    monkeypatch.setattr(loss, "_TILE_ROWS", tile_shape[0])
    monkeypatch.setattr(loss, "_TILE_COLUMNS", tile_shape[1])
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(5), rng.permutation([1, 2, 8, 11, 15]))
    shape = (2, 3) if seed % 2 else (1, 8)  # (1, 8) selects the low-rank code path
    X = rng.normal(size=(len(y), shape[1]))
    components = rng.normal(size=shape)
    n_neighbors = seed + 1
    push = rng.uniform(0.1, 0.9)
    target_neighbors = find_target_neighbors(X, y, n_neighbors, open_runtime())
    loss_value, gradient = loss.MarginLoss(X, y, target_neighbors, push, open_runtime())(
        components
    )

    def compute_perturbed_loss(offset):
        return compute_reference_loss(components + offset, X, y, n_neighbors, push)

    perturbations = 1e-7 * np.eye(components.size).reshape(-1, *shape)
    assert loss_value == pytest.approx(compute_perturbed_loss(0), rel=1e-12)
    finite_differences = [
        (compute_perturbed_loss(perturbation) - compute_perturbed_loss(-perturbation)) / 2e-7
        for perturbation in perturbations
    ]
    assert_allclose(gradient.ravel(), finite_differences, atol=1e-6)


def test_lmnn_loss_reaches_nelder_mead_minimum():
    X, y = make_blobs(24, centers=3, cluster_std=[2, 4, 6], random_state=0)
    model = LMNN(tol=1e-9).fit(X, y)
    reference_result = minimize(
        lambda flat_components: compute_reference_loss(
            flat_components.reshape(2, 2), X, y, 3, 0.5
        ),
        np.eye(2).ravel(),
        method="Nelder-Mead",
    )
    assert model.loss_ == pytest.approx(compute_reference_loss(model.components_, X, y, 3, 0.5))
    assert model.loss_ <= reference_result.fun * 1.001


@pytest.mark.parametrize("n_components", [None, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lmnn_recovers_low_variance_informative_feature(n_components, dtype):
    X, y = make_noisy_dataset()
    model = LMNN(n_components=n_components).fit(X[::2].astype(dtype), y[::2])
    X_transformed = model.transform(X)
    assert X_transformed.shape == (300, n_components or 6)
    assert len(model.get_feature_names_out()) == X_transformed.shape[1]
    assert compute_knn_accuracy(X, y) < 0.5
    assert compute_knn_accuracy(X_transformed, y) > 0.95


def test_lmnn_gives_high_knn_accuracy_on_unscaled_wine():
    X, y = load_wine(return_X_y=True)
    assert compute_knn_accuracy(LMNN().fit(X[::2], y[::2]).transform(X), y) > 0.92


@pytest.mark.parametrize(("factor", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e6)])
def test_lmnn_is_invariant_to_input_scale_and_offset(factor, offset):
    X, y = make_blobs(60, n_features=3, cluster_std=5, random_state=0)
    rescaled_model = LMNN().fit(X * factor + offset, y)
    assert_allclose(
        rescaled_model.components_ * factor, LMNN().fit(X, y).components_, atol=1e-6
    )


def test_lmnn_accepts_duplicates_constant_columns_and_singleton_classes():
    X = np.repeat([[0.0, 0.1], [1.0, 0.1], [3.0, 0.1]], [6, 6, 1], axis=0)
    y = np.repeat([0, 1, 2], [6, 6, 1])
    X_transformed = LMNN().fit_transform(X, y)
    assert cdist(X_transformed, X_transformed)[y[:, None] != y].min() >= 1
    assert np.isfinite(LMNN().fit_transform(np.ones_like(X), y)).all()


def test_lmnn_components_are_independent_of_n_jobs():
    X, y = make_blobs(2400, n_features=20, cluster_std=9, random_state=0)
    serial_model, parallel_model = (LMNN(tol=0.1, n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 2))
    assert_array_equal(serial_model.components_, parallel_model.components_)


def test_lmnn_peak_memory_is_below_tenth_of_distance_matrix():
    X, y = make_blobs(8000, n_features=4, cluster_std=3, random_state=0)
    tracemalloc.start()
    LMNN(tol=0.5, n_jobs=1).fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8000**2 * 8 / 10


def test_lmnn_runs_five_iterations_before_testing_convergence():
    assert LMNN(tol=1e9).fit(*load_wine(return_X_y=True)).n_iter_ == 5


def test_lmnn_warns_at_max_iter(capsys):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = LMNN(max_iter=2, verbose=True).fit(*load_wine(return_X_y=True))
    assert model.n_iter_ == 2
    assert "LMNN: 2it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_neighbors", 0),
        ("n_neighbors", 2.5),
        ("n_components", 5),
        ("push", 0),
        ("push", np.nan),
        ("max_iter", 0),
        ("tol", np.nan),
        ("n_jobs", 0),
    ],
)
def test_lmnn_error_names_invalid_parameter(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        LMNN(**{name: value}).fit(*load_iris(return_X_y=True))
