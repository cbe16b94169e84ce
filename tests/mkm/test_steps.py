"""Compare each component of MKMClassifier with a reference implementation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.decomposition import KernelPCA
from sklearn.metrics import mutual_info_score
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from mlkernel import Affine, Gaussian
from mlkernel._mkm import energy, kernel_pca
from mlkernel._mkm.neighbors import find_nearest_neighbors
from mlkernel._mkm.pruning import (
    compute_mutual_information,
    compute_vote_accuracy,
    prune_features,
)
from mlkernel._runtime.runtime import open_runtime


@pytest.fixture
def random_state():
    return np.random.RandomState(0)


def test_neighbor_search_excludes_query_row(random_state):
    X = np.repeat(random_state.normal(size=(3, 2)), 10, axis=0)
    (neighbor_indices,) = find_nearest_neighbors(X, np.arange(30), [2], 4, open_runtime())
    assert (neighbor_indices != np.arange(30)[:, None]).all()
    assert (X[neighbor_indices] == X[:, None]).all()


@pytest.mark.parametrize(
    "probabilities", [[0.5, 0.5], [0.99, 0.01], [0.01, 0.99], [0.3, 0.3, 0.4]]
)
def test_mutual_information_is_exact_for_discrete_feature(probabilities, random_state):
    column = random_state.choice(len(probabilities), size=1000, p=probabilities)
    labels = column + random_state.randint(2, size=1000)
    assert compute_mutual_information(column[:, None], labels) == pytest.approx(
        mutual_info_score(column, labels)
    )


def test_mutual_information_matches_quantile_binning(random_state):
    column = random_state.lognormal(sigma=5, size=1600)
    labels = (np.log(column) ** 2 > random_state.exponential(25, size=1600)).astype(int)
    bins = np.digitize(column, np.quantile(column, np.arange(1, 16) / 16))
    assert compute_mutual_information(column[:, None], labels) == pytest.approx(
        mutual_info_score(bins, labels)
    )


def test_vote_accuracy_matches_leave_one_out_knn(random_state):
    X = random_state.normal(size=(17, 5))
    labels = np.arange(17) % 3
    expected = [
        cross_val_score(KNeighborsClassifier(k), X[:, :4], labels, cv=LeaveOneOut())
        for k in range(1, 16)
    ]
    runtime = open_runtime()
    neighbor_indices = find_nearest_neighbors(X, np.arange(17), [2, 4, 5], 15, runtime)[1]
    assert compute_vote_accuracy(labels[neighbor_indices], labels, 3) == pytest.approx(
        np.mean(expected)
    )


def test_pruning_selects_informative_features_and_drops_noise(random_state):
    X = random_state.normal(size=(600, 400))
    labels = np.arange(600) % 2
    X[:, [7, 170, 399]] += 1.5 * labels[:, None]
    selected_columns = prune_features(X, labels, random_state, open_runtime())
    assert set(selected_columns[:3]) == {7, 170, 399}
    assert 10 <= len(selected_columns) < 50


def test_kernel_pca_matches_dense_eigensolver(random_state, monkeypatch):
    monkeypatch.setattr(kernel_pca, "_BLOCK_ENTRIES", 2000)
    landmarks = random_state.normal(size=(300, 3)) * [1, 2, 3]
    X = random_state.normal(size=(20, 3))
    stage = kernel_pca.KernelComponents.fit((Gaussian(0.05),), landmarks, 8, random_state)
    reference = KernelPCA(8, kernel="rbf", gamma=0.05, eigen_solver="dense").fit(landmarks)
    actual = stage.project_rows(X)
    expected = reference.transform(X)
    assert_allclose(actual * np.sign((actual * expected).sum(axis=0)), expected, atol=1e-4)
    assert_allclose(
        stage.select_components([5, 1]).project_rows(X), actual[:, [5, 1]], atol=1e-12
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kernel_pca_limits_component_count_to_rank(dtype, random_state):
    X = random_state.normal(size=(200, 3)).astype(dtype)
    projections = kernel_pca.KernelComponents.fit(
        (Affine(),), X, 50, random_state
    ).project_rows(X)
    assert projections.shape == (200, 3)
    assert_allclose(cdist(projections, projections), cdist(X, X), atol=1e-4)


def test_energy_rule_matches_reference_formula(random_state, monkeypatch):
    monkeypatch.setattr(energy, "_BLOCK_ENTRIES", 100)
    labels = random_state.permutation(np.repeat(np.arange(4), [9, 1, 2, 14]))
    X = random_state.normal(5, size=(26, 2))
    queries = random_state.normal(5, size=(10, 2))
    train_distances = cdist(X, X, "sqeuclidean")
    query_distances = cdist(queries, X, "sqeuclidean")
    expected = np.zeros((10, 4))
    for query, label in np.ndindex(10, 4):
        expected[query, label] = (
            0.7 * np.sort(query_distances[query, labels == label])[:3].mean()
        )
        for i in np.flatnonzero(labels != label):
            margins = 1 + np.sort(train_distances[i, labels == labels[i]])[1:4]
            expected[query, label] += (
                0.3 * np.maximum(margins - query_distances[query, i], 0).sum() / 3
            )
    actual = energy.EnergyRule.fit(X, labels, 3, 0.3, open_runtime()).compute_energies(queries)
    assert_allclose(actual, expected)
