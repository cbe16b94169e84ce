"""Property tests on seeded random stacks, shapes, scales, dtypes, weights and memory limits."""

import warnings
from itertools import takewhile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Erf
from scipy import sparse
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

import mlkernel as mk

LAYERS = [0, 1, 1, 2, 0.5, 0.75, -0.25, mk.Affine(0.5, 2), mk.Normalize(), mk.Gaussian(0.3)]
LAYERS += [mk.Polynomial(3), mk.BiasedThreshold(0.3), Erf(), mk.Erf(), mk.Gelu()]
LAYERS += [
    mk.LeakyRelu(0.1),
    mk.Residual([1, mk.Affine()]),
    mk.Product([[1], [mk.Gaussian(0.5)]]),
]
NON_DIFFERENTIABLE_LAYERS = [0, 0.5, -0.25, mk.BiasedThreshold(0.3)]
# These layers map an all-zero row to a vector of nonzero norm.
BIASED_LAYERS = [0, mk.Affine(0.5, 2), mk.Gaussian(0.3), mk.Polynomial(3)]
BIASED_LAYERS += [mk.Residual([1, mk.Affine()])]

# The seeds of `generate_case` whose values exceed the floating-point range or precision.
# Seeds 1 and 62: Gaussian receives float32 rows of norm above 1e25, whose squares overflow.
GAUSSIAN_OVERFLOW = r"overflows float32.*at layer Gaussian"
# Seeds 6 and 192: Erf.derivative divides by sqrt((1 + 2 xx) (1 + 2 yy) - 4 xy^2), which cancels
# to 0 on the diagonal for norms above 1e25.
ERF_CANCELLATION = r"Erf\(gain=1.0\) returned NaN or infinity in derivative"
# Seed 11: on norms of 1e-22, BiasedThreshold's variance is about exp(-1e42), and its power
# -1/4 overflows.
NEGATIVE_DEGREE_OVERFLOW = r"overflows float64.*at layer ArcCosine\(degree=-0.25\)"
KERNEL_ERRORS_BY_SEED = {
    1: GAUSSIAN_OVERFLOW,
    6: ERF_CANCELLATION,
    11: NEGATIVE_DEGREE_OVERFLOW,
    62: GAUSSIAN_OVERFLOW,
}
# The fits of seeds 1 and 11 use scale=True, which brings the norms to about 1.
FIT_ERRORS_BY_SEED = {6: ERF_CANCELLATION, 62: GAUSSIAN_OVERFLOW, 192: ERF_CANCELLATION}


def choose_option(random, options):
    return options[random.integers(len(options))]


def generate_case(seed):
    random = np.random.default_rng(seed)
    n_rows = choose_option(random, [2, 5, 40, 130])
    n_features = choose_option(random, [1, 2, 9, 70])
    X = random.normal(size=(n_rows, n_features)) + choose_option(random, [0, 0, 1e3])
    X *= 10.0 ** choose_option(
        random, [0, 0, 0, -25, -3, 4, 25, random.integers(-6, 6, n_features)]
    )
    X *= random.random(X.shape) < choose_option(random, [1, 0.3])
    X[-1] = choose_option(random, [X[-1], X[0], -X[0], 0])
    X = choose_option(random, [np.asarray, np.asarray, sparse.csr_array])(
        X.astype(choose_option(random, ["f4", "f8"]))
    )
    layers = [choose_option(random, LAYERS) for _ in range(random.integers(1, 6))]
    return random, X, layers, random.random() < 0.15


def predict_layer_errors(layers, ntk, is_any_row_zero):
    """Return a message pattern for each reason why the kernel of `layers` is undefined."""
    error_patterns = []
    if ntk and any(layer in NON_DIFFERENTIABLE_LAYERS for layer in layers):
        error_patterns.append("tangent kernel is undefined")
    if is_any_row_zero and -0.25 in takewhile(lambda layer: layer not in BIASED_LAYERS, layers):
        error_patterns.append("infinite on an all-zero row")
    return error_patterns


def has_zero_row(X):
    return (abs(X).sum(axis=1) == 0).any()


def call_with_expected_errors(function, error_patterns):
    """Return `function()` if `error_patterns` is empty; else assert that it raises a match."""
    with warnings.catch_warnings():
        for category in (ConvergenceWarning, LinAlgWarning, UserWarning):
            warnings.simplefilter("ignore", category)
        if not error_patterns:
            return function()
        with pytest.raises((ValueError, MemoryError), match="|".join(error_patterns)):
            function()
    return None


@pytest.mark.parametrize("seed", range(150))
def test_random_kernel_is_positive_semidefinite_or_raises_expected_error(seed):
    _, X, layers, ntk = generate_case(seed)
    error_patterns = predict_layer_errors(layers, ntk, has_zero_row(X))
    if seed in KERNEL_ERRORS_BY_SEED:
        error_patterns.append(KERNEL_ERRORS_BY_SEED[seed])
    check_kernel(mk.MultilayerKernel(layers, ntk), X, error_patterns)


def check_kernel(kernel, X, error_patterns):
    K = call_with_expected_errors(lambda: kernel(X), error_patterns)
    if error_patterns:
        return
    assert np.isfinite(K).all()
    assert_array_equal(K, K.T)
    underflow_tolerance = np.finfo(K.dtype).tiny ** 0.5
    norms = np.sqrt(kernel.diag(X).astype(float)) + underflow_tolerance
    cosines = K / norms / norms[:, None]
    assert np.linalg.eigvalsh(cosines).min() > -1e-3 * len(K)
    assert_allclose(K.diagonal(), kernel.diag(X), rtol=1e-5, atol=underflow_tolerance)


@pytest.mark.parametrize("seed", range(200))
def test_random_fit_has_finite_outputs_or_raises_expected_error(seed):
    random, X, layers, ntk = generate_case(seed)
    n_rows = X.shape[0]
    task = choose_option(random, [None, "regression"])
    y = (
        random.normal(size=n_rows) * 10.0 ** random.integers(-9, 9)
        if task
        else np.arange(n_rows) % 3
    )
    weights = choose_option(
        random, [None, 10 ** random.uniform(-4, 4, n_rows), np.arange(n_rows) % 4 != 3]
    )
    settings = choose_option(
        random, [{}, {"solver": "ridge"}, {"solver": "ridge", "n_landmarks": 7}]
    )
    settings |= dict(
        task=task, ntk=ntk, scale=random.random() < 0.7, max_iter=20_000, random_state=0
    )
    settings |= dict(max_memory=choose_option(random, [None, None, "100MB", "150kB"]))
    C = 10.0 ** random.integers(-3, 7)
    model = choose_option(
        random,
        [mk.KernelMachine(layers, C=C, **settings)] * 3
        + [mk.KernelMachineCV([layers], Cs=[C], **settings)],
    )

    def fit_and_predict():
        model.fit(X, y, weights)
        return model.predict(X) if task else model.decision_function(X)

    error_patterns = predict_layer_errors(
        layers, ntk, not settings["scale"] and has_zero_row(X)
    )
    if seed in FIT_ERRORS_BY_SEED:
        error_patterns.append(FIT_ERRORS_BY_SEED[seed])
    # 150 kB leaves about 50 kB for arrays: enough for a 40 x 40 Gram matrix, but for 130 rows
    # only with 7 landmarks and a single column.
    is_small = n_rows <= 40 or ("n_landmarks" in settings and X.shape[1] == 1)
    if settings["max_memory"] == "150kB" and not is_small:
        error_patterns.append("Raise max_memory")
    result = call_with_expected_errors(fit_and_predict, error_patterns)
    if not error_patterns:
        assert len(result) == n_rows
        assert np.isfinite(result).all()


def generate_table(seed):
    """Return a generator and a small DataFrame with random column types and missing values."""
    random = np.random.default_rng(seed)
    n_rows = choose_option(random, [4, 9, 40, 130])
    column_factories = [
        lambda: random.normal(size=n_rows) * 10.0 ** random.integers(-200, 200),
        lambda: random.standard_cauchy(n_rows) ** 5,
        lambda: random.integers(choose_option(random, [1, 2, 9]), size=n_rows),
        lambda: [
            f"v{k}" for k in random.integers(choose_option(random, [1, 3, 999]), size=n_rows)
        ],
        lambda: pd.Categorical(random.integers(3, size=n_rows)),
        lambda: pd.to_datetime(
            random.integers(choose_option(random, [2, 10**9]), size=n_rows), unit="s"
        ),
        lambda: pd.to_timedelta(random.integers(99, size=n_rows), unit="h"),
        lambda: random.random(n_rows) < 0.1,
    ]
    X = pd.DataFrame(
        {
            f"c{k}": choose_option(random, column_factories)()
            for k in range(random.integers(1, 6))
        }
    )
    return random, X.mask(random.random(X.shape) < random.choice([0, 0, 0.3, 1], X.shape[1]))


@pytest.mark.parametrize("seed", range(60))
def test_random_table_fit_has_finite_outputs(seed, monkeypatch):
    monkeypatch.setattr("mlkernel._learning.cross_fitting.MEMBER_ITERATION_COUNT", 5)
    random, X = generate_table(seed)
    task = choose_option(random, [None, "regression"])
    n_rows = len(X)
    y = (
        choose_option(random, [random.normal(size=n_rows), np.ones(n_rows)])
        if task
        else np.arange(n_rows) % 2
    )
    weights = choose_option(random, [None, 10 ** random.uniform(-4, 4, n_rows)])
    model = choose_option(
        random, [mk.LearnedKernelMachine(), mk.KernelMachineCV([[1]], Cs=[1])]
    )

    def fit_and_predict():
        model.set_params(task=task).fit(X, y, weights)
        return model.predict_interval(X) if task else model.predict_proba(X)

    result = call_with_expected_errors(fit_and_predict, error_patterns=[])
    assert np.isfinite(result).all()
    assert not task or (result[0] <= result[1]).all()


def generate_convolutional_case(seed):
    """Return a generator, small images with zeros and duplicates, random layers and `ntk`."""
    random = np.random.default_rng(seed)
    shape = choose_option(random, [(5, 6), (4, 4, 3), (17,), (1, 9, 2), (7, 1)])
    X = random.normal(size=(7, np.prod(shape))) * 10.0 ** choose_option(random, [0, 0, -3, 2])
    X *= random.random(X.shape) < choose_option(random, [1, 0.2])
    X[-1] = choose_option(random, [X[0], -X[0], 0])
    layers = [mk.Image(shape)]
    for _ in range(random.integers(1, 4)):
        convolution = mk.Convolution(
            int(random.integers(1, 5)), choose_option(random, [1, 1, 2])
        )
        layers += [
            choose_option(random, [convolution, mk.Residual([mk.Convolution(), 1])]),
            choose_option(random, [0, 1, 2, mk.Affine(0.5, 2), mk.Normalize()]),
        ]
    layers[2:2] = [mk.AveragePool(2)] * choose_option(random, [0, 1])
    layers += [
        choose_option(random, [mk.Flatten(), mk.GlobalAveragePool()]),
        choose_option(random, [0, 1]),
    ]
    return random, X.astype(choose_option(random, ["f4", "f8"])), layers, random.random() < 0.15


@pytest.mark.parametrize("seed", range(30))
def test_convolutional_kernel_is_positive_semidefinite_or_raises_expected_error(seed):
    _, X, layers, ntk = generate_convolutional_case(seed)
    error_patterns = predict_layer_errors(layers, ntk, has_zero_row(X))
    check_kernel(mk.MultilayerKernel(layers, ntk), X, error_patterns)
