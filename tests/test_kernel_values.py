"""The kernel's values, against mpmath, finite networks and scikit-learn."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Erf, compute_exact_kernel, compute_exact_tangent, make_pairs_at_angles
from scipy import sparse
from scipy.special import erf
from scipy.stats import norm
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

from mlkernel import (
    Affine,
    ArcCosineSampler,
    BiasedThreshold,
    Gaussian,
    MultilayerKernel,
    Normalize,
    Polynomial,
)

ANGLES = np.r_[np.geomspace(1e-6, 1, 19), 1.5, 1.6, 2.5, np.pi - np.geomspace(0.1, 1e-9, 9)]
STACKS = [
    *([degree] * depth for degree in (0, 1) for depth in (1, 2, 5, 20)),
    [2],
    [2, Normalize()] * 20,
    [3, Normalize()] * 20,
    [0, 1, 2, 0, 2, 1],
    [2, 0, 0, 1] * 5,
    [Normalize(), Affine(2, 0), 0, 0],
    [Affine(1.3, 0.2), 0, 0, Gaussian(2.0), Polynomial(3), 1],
]


def compute_max_relative_error(layers, X, Y, converters=(np.asarray,)):
    kernel = MultilayerKernel(layers)
    exact = [compute_exact_kernel(layers, x, y) for x, y in zip(X, Y, strict=True)]
    return max(
        abs(float(v) - xy) / mpmath.sqrt(xx * yy)
        for convert in converters
        for v, (xy, xx, yy) in zip(
            kernel(convert(X), convert(Y)).diagonal(), exact, strict=True
        )
    )


@pytest.mark.parametrize("layers", STACKS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 1e-4)])
def test_kernel_matches_mpmath_at_all_angles(layers, dtype, tolerance):
    X, Y = make_pairs_at_angles(np.r_[ANGLES, np.pi, 0.0045, 0.045], n_features=200)
    X = (0.7 * X).astype(dtype)
    Y = (1.9 * Y).astype(dtype)
    assert compute_max_relative_error(layers, X, Y, [np.asarray, sparse.csr_array]) < tolerance


@pytest.mark.parametrize("seed", range(10))
def test_kernel_matches_mpmath_for_random_stacks(seed):
    random = np.random.default_rng(seed)
    layers = [layer for n in random.integers(3, size=20) for layer in (int(n), Normalize())]
    assert compute_max_relative_error(layers, *make_pairs_at_angles(ANGLES, seed=seed)) < 1e-10


@pytest.mark.parametrize(
    "degree", [3, 8, 9, 30, -0.45, -0.25, 0.1, 0.5, 0.5 + 1e-9, 1.5, 7.7, 8.5]
)
def test_arc_cosine_matches_defining_integral_for_any_degree(degree):
    tolerance = 1e-10 if degree == int(degree) else 1e-9
    assert compute_max_relative_error([degree], *make_pairs_at_angles(ANGLES[::3])) < tolerance


@pytest.mark.parametrize(
    ("layers", "diagonal", "off_diagonal"),
    [
        ([0], 1, 1 / 2),
        ([1], 1, 1 / np.pi),
        ([2], 3, 1 / 2),
        ([0, 0], 1, 2 / 3),
        ([1, 2, 1], 3, 1.5167014400956),
        ([1] * 10, 1, 0.87153551602),
        ([1] * 100, 1, 0.99642314668),
    ],
)
def test_kernel_matches_known_values_on_orthonormal_rows(layers, diagonal, off_diagonal):
    assert_allclose(
        MultilayerKernel(layers)(np.eye(2)),
        [[diagonal, off_diagonal], [off_diagonal, diagonal]],
        rtol=1e-10,
    )


def test_kernel_is_accurate_when_cosine_rounds_above_one():
    assert_allclose(MultilayerKernel([1])([[1, 1, 1]]), [[3]], rtol=1e-15)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "layers", [[0] * 5, [1, 2, 1], [Affine(), 0, Erf(), 0], [Gaussian(), 0.5]]
)
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_kernel_of_equal_rows_equals_diagonal_exactly(random, dtype, layers, convert):
    X = random.normal(size=(70, 33)).astype(dtype)
    kernel = MultilayerKernel(layers)
    diagonal = kernel.diag(convert(X))
    assert diagonal.dtype == dtype
    assert_array_equal(kernel(convert(X), convert(X[::-1]))[:, ::-1].diagonal(), diagonal)
    assert_array_equal(kernel(convert(np.vstack([X, X]))).diagonal(70), diagonal)


def test_degree_zero_kernel_of_parallel_rows_equals_one(random):
    X = random.integers(-9, 9, size=(20, 7))
    assert_array_equal(MultilayerKernel([0] * 9)(X, 3 * X).diagonal(), 1)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_kernel_of_zero_rows_matches_defining_integral(convert):
    X = convert([[0.0, 0.0], [3.0, 4.0], [0.0, 0.0]])
    assert_allclose(MultilayerKernel([0])(X), [[0.5] * 3, [0.5, 1, 0.5], [0.5] * 3])
    assert_allclose(MultilayerKernel([1])(X), np.diag([0, 25, 0]))
    assert_allclose(MultilayerKernel([1, 2, 0, 0])(X)[0], [1, 0.75, 1])
    mixed_layers = [
        0.5,
        Normalize(),
        Polynomial(2, coef0=0),
        Erf(),
        BiasedThreshold(),
        Gaussian(),
    ]
    assert np.isfinite(MultilayerKernel(mixed_layers)(X)).all()
    with pytest.raises(ValueError, match="all-zero row"):
        MultilayerKernel([-0.25])(X)


@pytest.mark.parametrize(
    ("scale_factor", "dtype"), [(1e-200, "f8"), (1e200, "f8"), (1e-30, "f4"), (1e30, "f4")]
)
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_degree_zero_kernel_is_invariant_to_extreme_norms(random, scale_factor, dtype, convert):
    X = random.normal(size=(9, 4))
    kernel = MultilayerKernel([0])
    row_scales = np.where(np.arange(9) % 2, scale_factor, 1)[:, None]
    assert_allclose(kernel(convert((X * row_scales).astype(dtype))), kernel(X), atol=1e-6)


def test_overflow_error_names_layer_and_suggests_normalize():
    with pytest.raises(ValueError, match=r"ArcCosine\(degree=2\), number 6 of 6.*Normalize"):
        MultilayerKernel([2] * 6)([[1000.0, 0]])
    assert MultilayerKernel([2] * 30 + [Normalize()]).diag([[1000.0, 0]]) == 1


@pytest.mark.parametrize("layers", [[0], [1], [2], [0.5], [1, 0], [0, 1, 1]])
def test_sampler_features_approximate_kernel(layers):
    X = np.vstack([*make_pairs_at_angles(np.array([0.3, 1.2, 2.5])), np.zeros(5)])
    width, network_count = (20_000, 10) if len(layers) == 1 else (600, 40)
    features = [
        ArcCosineSampler(layers, n_components=width, random_state=seed).fit_transform(X)
        for seed in range(network_count)
    ]
    expected = MultilayerKernel(layers)(X)
    assert_allclose(
        np.mean([f @ f.T for f in features], axis=0), expected, atol=0.06 * expected.max()
    )


def test_gaussian_and_polynomial_layers_match_sklearn(random):
    X = random.normal(size=(30, 4))
    Y = random.normal(size=(20, 4))
    assert_allclose(MultilayerKernel([Gaussian(0.7)])(X, Y), rbf_kernel(X, Y, 0.7), atol=1e-13)
    for degree, gamma, coef0 in [(1, 1, 0), (2, 0.5, 0), (3, 0.3, 2), (7, 0.1, 1)]:
        expected = polynomial_kernel(X, Y, degree, gamma, coef0)
        assert_allclose(
            MultilayerKernel([Polynomial(degree, gamma, coef0)])(X, Y), expected, atol=1e-11
        )


def test_gaussian_layer_is_invariant_to_large_translation(random):
    X = random.normal(size=(30, 4))
    assert_allclose(
        MultilayerKernel([Gaussian(0.3)])(X + 1e4), rbf_kernel(X, gamma=0.3), atol=1e-9
    )


@pytest.mark.parametrize("bias", [-0.8, 0.0, 0.5, 2.0])
def test_biased_threshold_matches_orthant_probability(bias):
    angles = np.array([0.2, 1.0, 2.0, 3.0])
    X, Y = make_pairs_at_angles(angles)
    values = MultilayerKernel([BiasedThreshold(bias)])(X, 2 * Y).diagonal()
    for value, t in zip(values, angles, strict=True):

        def evaluate_density(u, t=t):
            return norm.pdf(float(u)) * norm.sf((bias / 2 - float(u) * np.cos(t)) / np.sin(t))

        with mpmath.workdps(15):
            assert value == pytest.approx(
                2 * float(mpmath.quad(evaluate_density, np.linspace(bias, 9, 12))), abs=1e-9
            )


def test_custom_layer_matches_wide_network(random):
    X = random.normal(size=(5, 3))
    activations = erf(0.7 * X @ random.normal(size=(3, 400_000)))
    assert_allclose(
        MultilayerKernel([Erf(0.7)])(X), activations @ activations.T / 400_000, atol=5e-3
    )


@pytest.mark.parametrize(
    "layers",
    [
        [1],
        [1, 2, 1],
        [0.75],
        [Affine(1.5, 0.1), 1, Affine(0.7, 0.2), Normalize(), 2],
        [Gaussian(0.3), Polynomial(3, 0.5, 2.0), 1],
    ],
    ids=str,
)
def test_tangent_kernel_matches_chain_rule(random, layers):
    X, Y = random.normal(size=(2, 5, 3))
    expected = [compute_exact_tangent(layers, x, y) for x, y in zip(X, Y, strict=True)]
    assert_allclose(
        MultilayerKernel(layers, ntk=True)(X, Y).diagonal(), expected, rtol=1e-8, atol=1e-9
    )


def test_tangent_kernel_matches_wide_network_gradients(random):
    """Compare with the explicit parameter gradients of f = v . relu(W x + b) sqrt(2 / m)."""
    X = random.normal(size=(4, 3))
    width = 400_000
    preactivations = X @ random.normal(size=(3, width)) + np.sqrt(0.5) * random.normal(
        size=width
    )
    output_weight_gradients = np.maximum(preactivations, 0)
    hidden_gradients = (preactivations > 0) * random.normal(size=width)
    expected = (
        2
        / width
        * (
            output_weight_gradients @ output_weight_gradients.T
            + (hidden_gradients @ hidden_gradients.T) * (X @ X.T + 0.5)
        )
    )
    assert_allclose(MultilayerKernel([Affine(1, 0.5), 1], ntk=True)(X), expected, atol=0.1)


@pytest.mark.parametrize("layer", [0, 0.5, -0.25, BiasedThreshold()])
def test_tangent_kernel_rejects_non_differentiable_layers(layer):
    with pytest.raises(ValueError, match="tangent kernel is undefined"):
        MultilayerKernel([1, layer], ntk=True)(np.eye(2))
