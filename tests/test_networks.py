"""Test activation and branch layers against quadrature and sampled finite networks."""

from dataclasses import dataclass

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from mlkernel import (
    Activation,
    Affine,
    ArcCosine,
    BiasedThreshold,
    Erf,
    Gaussian,
    Gelu,
    Layer,
    LeakyRelu,
    MultilayerKernel,
    Normalize,
    Polynomial,
    Product,
    Residual,
    Sum,
)
from mlkernel._backends.cpu import steps
from mlkernel._layers.expressions import trace_expression


def compute_gelu(u):
    return u * special.ndtr(u)


def compute_gelu_derivative(u):
    return special.ndtr(u) + u * np.exp(-u * u / 2) / np.sqrt(2 * np.pi)


ACTIVATION_FUNCTIONS = {
    Erf(): (special.erf, lambda u: 2 / np.sqrt(np.pi) * np.exp(-u * u)),
    Gelu(): (compute_gelu, compute_gelu_derivative),
    LeakyRelu(0.2): (lambda u: np.maximum(u, 0.2 * u), lambda u: np.where(u > 0, 1, 0.2)),
    LeakyRelu(-1): (abs, np.sign),
    ArcCosine(1): (lambda u: np.maximum(u, 0), lambda u: 1.0 * (u > 0)),
    Activation(np.tanh): (np.tanh, lambda u: np.cosh(u) ** -2),
    Activation(np.cos): (np.cos, np.sin),
    Activation(special.expit): (special.expit, lambda u: special.expit(u) * special.expit(-u)),
}


def integrate_expectation(f, a, b, angle):
    """Return 2 E[f(u) f(v)] for Gaussian u, v with std `a`, `b` and correlation cos(`angle`).

    Integrates in polar coordinates, over intervals on which neither u nor v changes sign.
    """
    nodes, weights = np.polynomial.legendre.leggauss(120)
    breakpoints = np.array([0, angle, np.pi, np.pi + angle, 2 * np.pi])
    polar_angles = (
        breakpoints[:-1, None] + np.diff(breakpoints)[:, None] * (nodes + 1) / 2
    ).ravel()
    radii = 5 * (nodes[:, None] + 1)
    values = f(a * radii * np.sin(polar_angles)) * f(b * radii * np.sin(polar_angles - angle))
    angular_integrals = values @ np.outer(np.diff(breakpoints) / 2, weights).ravel()
    return (
        5 * weights * radii[:, 0] * np.exp(-(radii[:, 0] ** 2) / 2) @ angular_integrals / np.pi
    )


@pytest.mark.parametrize("layer", ACTIVATION_FUNCTIONS, ids=repr)
@pytest.mark.parametrize(("a", "b"), [(1, 1), (1e-3, 0.02), (0.4, 3), (4, 4.5)])
def test_activation_kernel_matches_quadrature(layer, a, b):
    f, derivative = ACTIVATION_FUNCTIONS[layer]
    angles = np.array([0, 1e-3, 0.3, 1.2, 2, 3.1, np.pi])
    X, Y = oracles.make_pairs_at_angles(angles)
    expected_covariance = np.array([integrate_expectation(f, a, b, angle) for angle in angles])
    expected_derivative = np.array(
        [integrate_expectation(derivative, a, b, angle) for angle in angles]
    )
    for ntk, expected in [
        (False, expected_covariance),
        (True, expected_covariance + a * b * np.cos(angles) * expected_derivative),
    ]:
        kernel = MultilayerKernel([layer], ntk)
        kernel_scale = np.sqrt(kernel.diag(a * X[:1]) * kernel.diag(b * X[:1]))[0]
        tolerance = 1e-6 if isinstance(layer, Activation) else 1e-10
        assert_allclose(
            kernel(a * X[:1], b * Y)[0], expected, rtol=0, atol=tolerance * kernel_scale
        )
        float32_values = kernel(np.float32(a * X[:1]), np.float32(b * Y))[0]
        assert_allclose(float32_values, expected, rtol=0, atol=1e-4 * kernel_scale)


@pytest.mark.parametrize("norm", [1e-30, 1e-6, 20, 1e6])
@pytest.mark.parametrize(("layer", "function"), [(Erf(), special.erf), (Gelu(), compute_gelu)])
def test_activation_series_matches_closed_form_at_any_norm(layer, function, norm):
    X, Y = oracles.make_pairs_at_angles(np.r_[0, np.linspace(0.15, 3, 20)])
    closed_form, series = (
        MultilayerKernel([tested_layer])(norm * X[:1], norm * Y)
        for tested_layer in (layer, Activation(function))
    )
    assert_allclose(
        series, closed_form, rtol=0, atol=(1e-6 if norm < 100 else 1e-3) * closed_form.max()
    )


def test_nonsmooth_activation_matches_arc_cosine_kernel(random):
    X = random.normal(size=(30, 5))
    for function, degree in [(lambda u: np.maximum(u, 0), 1), (lambda u: u > 0, 0)]:
        assert_allclose(
            MultilayerKernel([Activation(function)])(X),
            MultilayerKernel([degree])(X),
            atol=2e-5,
        )
    with pytest.raises(ValueError, match="tangent kernel is undefined"):
        MultilayerKernel([Activation(np.sign)], ntk=True)(X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.log, "NaN"),
        (lambda u: np.exp(u * u), "grows too fast"),
        (np.sum, "shape"),
        ("tanh", "takes a function"),
    ],
)
def test_activation_rejects_invalid_function(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MultilayerKernel([Activation(function)])(np.eye(2))


@pytest.mark.parametrize("bias", [-3, -0.5, 1e-4, 0.7, 1.9, 2.1, 5])
def test_biased_threshold_matches_owens_t_formula(bias):
    angles = np.geomspace(1e-4, 3.14, 30)
    norms = np.array([0.6, 1, 1.001, 7, 300])
    X, Y = oracles.make_pairs_at_angles(angles)
    for norm in norms:
        h = bias
        k = bias / norm
        cos = np.cos(angles)
        sin = np.sin(angles)
        owens_t_sum = special.owens_t(h, (k / h - cos) / sin) + special.owens_t(
            k, (h / k - cos) / sin
        )
        tail_probabilities = special.ndtr([-h, -k])
        actual = MultilayerKernel([BiasedThreshold(bias)])(X[:1], norm * Y)[0]
        assert_allclose(
            actual,
            tail_probabilities.sum() - 2 * owens_t_sum,
            rtol=0,
            atol=1e-10 * tail_probabilities.max(),
        )


def sample_finite_network(layers, u, random):
    """Return the outputs of a random finite network on `u`, and its backpropagation function.

    Inputs and outputs have shape (n_rows, width). The function maps an output gradient to the
    input gradient and `tangent`, the parameters' summed contribution to the tangent kernel.
    """
    backward_functions = []
    width = u.shape[1]
    for layer in layers:
        if isinstance(layer, Affine):
            gain = layer.weight_variance**0.5
            bias = layer.bias_variance
            u = gain * u + bias**0.5 * random.normal(size=width)
            backward_functions.append(
                lambda g, gain=gain, bias=bias: (gain * g, bias * g @ g.T)
            )
        elif isinstance(layer, Residual | Sum | Product):
            stacks = [(), layer.layers] if isinstance(layer, Residual) else layer.stacks
            outputs, branch_backward_functions = zip(
                *(sample_finite_network(s, u, random) for s in stacks), strict=True
            )
            factors = outputs[::-1] if isinstance(layer, Product) else [1] * len(stacks)
            u = np.prod(outputs, axis=0) if isinstance(layer, Product) else sum(outputs)

            def backpropagate_layer(
                g, branch_backward_functions=branch_backward_functions, factors=factors
            ):
                branch_results = [
                    function(g * factor)
                    for function, factor in zip(branch_backward_functions, factors, strict=True)
                ]
                return tuple(map(sum, zip(*branch_results, strict=True)))

            backward_functions.append(backpropagate_layer)
        else:
            f, derivative = ACTIVATION_FUNCTIONS[layer]
            activations = f(u) * (2 / width) ** 0.5
            weights = random.normal(size=(width, width))
            derivatives = derivative(u) * (2 / width) ** 0.5
            u = activations @ weights
            backward_functions.append(
                lambda g, a=activations, w=weights, s=derivatives: (
                    g @ w.T * s,
                    a @ a.T * (g @ g.T),
                )
            )

    def backpropagate(g):
        tangent = 0
        for backpropagate_layer in reversed(backward_functions):
            g, layer_tangent = backpropagate_layer(g)
            tangent = tangent + layer_tangent
        return g, tangent

    return u, backpropagate


RELU = ArcCosine(1)


@pytest.mark.parametrize(
    "layers",
    [
        [Affine(1, 0.3), Residual([Gelu(), Affine(0.5, 0.1)]), Residual([RELU]), Erf()],
        [Sum([[Erf()], [LeakyRelu(0.2), Residual([Activation(np.tanh)])], []]), RELU],
        [Product([[Erf(), Affine(1, 0.5)], [Residual([RELU])]])],
    ],
    ids=["residual", "sum", "product"],
)
def test_branch_kernel_matches_sampled_finite_networks(layers, random):
    X = random.normal(size=(4, 3)) / 2
    width = 200
    network_count = 150
    covariance = tangent = 0
    for _ in range(network_count):
        outputs, backpropagate = sample_finite_network(
            layers, X @ random.normal(size=(3, width)), random
        )
        # A fixed random projection of the outputs has the tangent kernel of a single output.
        g, hidden_tangent = backpropagate(
            np.tile(random.normal(size=width), (len(X), 1)) / width**0.5
        )
        covariance = covariance + outputs @ outputs.T / width / network_count
        tangent = tangent + (hidden_tangent + X @ X.T * (g @ g.T)) / network_count
    for ntk, sampled in [(False, covariance), (True, tangent)]:
        expected = MultilayerKernel(layers, ntk)(X)
        assert_allclose(sampled, expected, rtol=0, atol=0.05 * expected.max())


@pytest.mark.parametrize("ntk", [False, True])
def test_sum_and_product_match_combined_branch_kernels(ntk, random):
    X = np.vstack([random.normal(size=(20, 4)), np.zeros(4)])
    stacks = [[], [Affine(), 2], [Gaussian(0.3), Sum([[1], [Erf()]])]]
    covariances, branch_kernels = (
        [MultilayerKernel([1, *s], use_ntk)(X) for s in stacks] for use_ntk in (False, ntk)
    )
    assert_allclose(MultilayerKernel([1, Sum(stacks)], ntk)(X), sum(branch_kernels), atol=1e-12)
    product_terms = [
        branch_kernels[k] * covariances[k - 1] * covariances[k - 2] for k in range(3)
    ]
    assert_allclose(
        MultilayerKernel([1, Product(stacks)], ntk)(X),
        sum(product_terms) if ntk else product_terms[0],
        atol=1e-11,
    )


@pytest.mark.parametrize("stacks", [[], [1, 2], "ab", Erf()])
def test_sum_rejects_invalid_stacks(stacks):
    with pytest.raises(TypeError, match="list of stacks"):
        Sum(stacks)


BUILT_IN_LAYERS = [
    *ACTIVATION_FUNCTIONS,
    *map(ArcCosine, [0, 0.3, 2.5]),
    Affine(2, 3),
    Normalize(),
    Polynomial(3),
    Gaussian(0.2),
    BiasedThreshold(0.4),
    Residual([1, Affine()]),
    Product([[0], [Gelu()]]),
]


@pytest.mark.parametrize("layer", BUILT_IN_LAYERS, ids=repr)
def test_layer_covariance_and_derivative_match_kernel(layer, random):
    X, Y = random.normal(size=(2, 9, 4))
    xy = X @ Y.T
    xx = (X * X).sum(axis=1)[:, None]
    yy = (Y * Y).sum(axis=1)
    assert_allclose(layer.covariance(xy, xx, yy), MultilayerKernel([layer])(X, Y), atol=1e-9)
    assert_allclose(layer.covariance(yy, yy, yy), MultilayerKernel([layer]).diag(Y))
    forward_value, backward_value = (
        layer.covariance(xy + offset, xx, yy) for offset in (1e-5, -1e-5)
    )
    assert_allclose(
        layer.derivative(xy, xx, yy),
        (forward_value - backward_value) / 2e-5,
        rtol=1e-5,
        atol=1e-6,
    )
    assert layer.covariance(0.5, 1, 2) == pytest.approx(
        layer.covariance(*np.array([[0.5], [1], [2]]))[0]
    )


class DoubledCovarianceLayer(ArcCosine):
    def covariance(self, xy, xx, yy):
        return 2 * super().covariance(xy, xx, yy)


class DoubledDerivativeLayer(DoubledCovarianceLayer):
    def derivative(self, xy, xx, yy):
        return 2 * super().derivative(xy, xx, yy)


def test_kernel_uses_overridden_layer_methods(random):
    X = random.normal(size=(10, 3))
    for layer, ntk in [(DoubledCovarianceLayer(2), False), (DoubledDerivativeLayer(2), True)]:
        expected = MultilayerKernel([Residual([2, Affine(2, 0)])], ntk)(X)
        assert_allclose(MultilayerKernel([Residual([layer])], ntk)(X), expected)
    with pytest.raises(ValueError, match="no derivative"):
        MultilayerKernel([DoubledCovarianceLayer()], ntk=True)(X)


@dataclass(frozen=True)
class CustomArcCosineLayer(Layer):
    """Degree 1 arc-cosine layer whose square root has argument 0 on the diagonal."""

    def covariance(self, xy, xx, yy):
        angle = np.arccos(np.clip(xy / (xx * yy) ** 0.5, -1, 1))
        return (np.sqrt(abs(xx * yy - xy**2)) + (np.pi - angle) * xy) / np.pi


@pytest.mark.parametrize(
    ("layer", "ntk"), [(oracles.Erf(0.7), True), (CustomArcCosineLayer(), False)]
)
def test_compiled_custom_layer_matches_numpy(layer, ntk, random, monkeypatch):
    X = np.vstack([random.normal(size=(40, 3))] * 2)
    assert trace_expression(layer.covariance) is not None
    expected = MultilayerKernel([layer, 1], ntk)(X)
    monkeypatch.setattr(steps, "MIN_ENTRIES_TO_COMPILE", 0)
    assert_allclose(MultilayerKernel([layer, 1], ntk)(X), expected, atol=1e-7)


@pytest.mark.parametrize(
    "method",
    [
        lambda xy, xx, yy: special.erf(xy),
        lambda xy, xx, yy: xy if xy.min() > 0 else -xy,
        lambda xy, xx, yy: np.asarray(xy) ** 2,
        lambda xy, xx, yy: xy**0.3,
        lambda xy, xx, yy: xy * np.ones(3),
    ],
)
def test_expression_recording_returns_none_for_unsupported_code(method):
    assert trace_expression(method) is None


def test_kernel_depth_truncates_or_repeats_layers():
    X = np.eye(3) + 0.2
    block = [Affine(), 1]
    for layers, depth, expected in [
        ([2, 1], 4, [2, 1, 1, 1]),
        ([2, 1, 0], 1, [2]),
        ([2], 0, []),
        ([0, block], 3, [0, *block * 2]),
    ]:
        assert_array_equal(
            MultilayerKernel(layers, depth=depth)(X), MultilayerKernel(expected)(X)
        )
    assert_allclose(MultilayerKernel([])(X), X @ X.T)
    for layers, depth in [([1], -1), ([1], 2.0), ([1], True), ([], 2)]:
        with pytest.raises(ValueError, match="depth"):
            MultilayerKernel(layers, depth=depth)(X)
