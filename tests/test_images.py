"""Exact convolutional kernels, against a dense reference and sampled finite networks."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Erf as UsersErf
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.svm import SVC

import mlkernel as mk
from mlkernel import (
    Affine,
    AveragePool,
    Convolution,
    Flatten,
    GlobalAveragePool,
    Image,
    KernelMachine,
    MultilayerKernel,
    Residual,
)
from mlkernel._kernels.images import levels, network
from mlkernel._kernels.images.network import ImageNetwork
from mlkernel._layers import parse_layers

CONV = Convolution(3)
AFFINE = Affine(1.3, 0.2)
GLOBAL_POOL = GlobalAveragePool()


def expand_to_pair(size, is_signal):
    return size if isinstance(size, tuple) else (1 if is_signal else size, size)


def make_window_selectors(layer, grid, is_signal):
    """Return a 0/1 selection matrix for each offset in the window, and the output grid."""
    window_size = expand_to_pair(layer.size, is_signal)
    stride = expand_to_pair(getattr(layer, "stride", layer.size), is_signal)
    selectors = []
    for n, k, s in zip(grid, window_size, stride, strict=True):
        is_same_padding = getattr(layer, "padding", "valid") == "same"
        window_count = -(-n // s) if is_same_padding else (n - k) // s + 1
        leading_padding = max((window_count - 1) * s + k - n, 0) // 2 if is_same_padding else 0
        start_indices = np.arange(window_count)[:, None] * s - leading_padding
        selectors.append([1.0 * (start_indices + w == np.arange(n)) for w in range(k)])
    output_grid = len(selectors[0][0]), len(selectors[1][0])
    return [
        np.kron(row_selector, column_selector)
        for row_selector in selectors[0]
        for column_selector in selectors[1]
    ], output_grid


def reshape_to_pixels(image, X):
    shape = (1, *image.shape) if len(image.shape) == 1 else image.shape
    return X.reshape(len(X), shape[0] * shape[1], -1), shape[:2]


def compute_reference_kernels(layers, X):
    """Return the kernel and tangent kernel, from the covariances of all position pairs."""
    image, *layers = parse_layers(layers)
    pixels, grid = reshape_to_pixels(image, X)
    K = np.einsum("ipc,jqc->ijpq", pixels, pixels) / pixels.shape[-1]

    def propagate_kernels(layers, K, T, grid, is_signal=grid[0] == 1):
        for layer in layers:
            if isinstance(layer, Convolution):
                selectors, grid = make_window_selectors(layer, grid, is_signal)
                K, T = (np.mean([P @ M @ P.T for P in selectors], axis=0) for M in (K, T))
            elif isinstance(layer, AveragePool):
                selectors, grid = make_window_selectors(layer, grid, is_signal)
                K, T = (
                    np.mean(selectors, axis=0) @ M @ np.mean(selectors, axis=0).T
                    for M in (K, T)
                )
            elif isinstance(layer, GlobalAveragePool):
                K, T = (M.mean(axis=(2, 3), keepdims=True) for M in (K, T))
            elif isinstance(layer, Flatten):
                K, T = (np.einsum("ijpp->ij", M)[..., None, None] / M.shape[-1] for M in (K, T))
            elif isinstance(layer, Residual):
                K, T = np.add((K, T), propagate_kernels(layer.layers, K, T, grid))
            elif isinstance(layer, Affine):
                K, T = (layer.weight_variance * M + layer.bias_variance for M in (K, T))
            else:
                variances = np.einsum("iipp->ip", K)
                arguments = K, variances[:, None, :, None], variances[None, :, None, :]
                derivative = (
                    layer.derivative(*arguments) if getattr(layer, "degree", 1) > 0.5 else 0
                )
                K = layer.covariance(*arguments)
                T = K + derivative * T
        return K, T

    return [M[:, :, 0, 0] for M in propagate_kernels(layers, K, K, grid)]


NETWORKS = {
    "global": [Image((5, 6)), CONV, AFFINE, 1, CONV, 2, GLOBAL_POOL],
    "flat": [Image((5, 4, 3)), CONV, 1, Convolution((2, 5)), AFFINE, 1, Flatten(), AFFINE, 1],
    "myrtle": [
        Image((9, 8)),
        [CONV, AFFINE, 1] * 2,
        [AveragePool(2), CONV, AFFINE, 1] * 2,
        GLOBAL_POOL,
    ],
    "pooled, flat": [Image((7, 8, 2)), CONV, 1, AveragePool((3, 2)), CONV, 1, Flatten()],
    "strides": [Image((8, 7)), Convolution(3, 2), 1, Convolution(4, (1, 3)), 1, GLOBAL_POOL],
    "valid": [
        Image((9, 8, 4)),
        Convolution(4, 2, "valid"),
        1,
        Convolution(2, 1, "valid"),
        GLOBAL_POOL,
    ],
    "strides, flat": [Image((8, 7)), Convolution(3, 2, "valid"), 1, Convolution(1), Flatten()],
    "signal": [
        Image((23,)),
        Convolution(7),
        1,
        AveragePool(3),
        Convolution(20),
        1,
        GLOBAL_POOL,
    ],
    "channels": [Image((1, 12, 2)), Convolution(4, 2), mk.Erf(), AveragePool(6), Flatten()],
    "residual": [
        Image((4, 5)),
        CONV,
        Residual([1, CONV, Residual([AFFINE, CONV])]),
        1,
        GLOBAL_POOL,
    ],
    "user's": [
        Image((4, 4)),
        CONV,
        UsersErf(0.7),
        AveragePool(2),
        mk.LeakyRelu(0.1),
        GLOBAL_POOL,
    ],
    "linear": [Image((4, 4)), AveragePool(2), GLOBAL_POOL],
}


def make_images(layers, n_rows=5, seed=0):
    return np.random.default_rng(seed).normal(0.3, size=(n_rows, np.prod(layers[0].shape)))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("ntk", [False, True])
def test_image_kernel_matches_reference(name, ntk, monkeypatch):
    if len(name) % 2:  # for these networks, split the computation into many blocks
        monkeypatch.setattr(levels, "BLOCK_ENTRIES", 300)
        monkeypatch.setattr(network, "BLOCK_ENTRIES", 300)
    X = make_images(NETWORKS[name])
    kernel = MultilayerKernel(NETWORKS[name], ntk)
    expected = compute_reference_kernels(NETWORKS[name], X)[ntk]
    # The reference rounds the cosines of parallel patches; ntk=True amplifies that error.
    tolerance = (1e-8 if ntk else 1e-13) * expected.max()
    assert_allclose(kernel(X), expected, atol=tolerance, rtol=0)
    assert_allclose(kernel(X[:2], X), expected[:2], atol=tolerance, rtol=0)
    assert_allclose(kernel.diag(X), expected.diagonal(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["global", "flat", "myrtle"])
def test_image_kernel_accepts_float32_and_sparse_input(name):
    X = make_images(NETWORKS[name]).clip(0)
    kernel = MultilayerKernel(NETWORKS[name])
    K_float32 = kernel(X.astype(np.float32))
    assert K_float32.dtype == np.float32
    assert_allclose(K_float32, kernel(X), rtol=3e-6)
    assert_allclose(kernel(sparse.csr_array(X)), kernel(X), rtol=1e-14)


@pytest.mark.parametrize("layer", [0, 0.5, -0.3, 3, mk.Gelu(), mk.Gaussian(), mk.Normalize()])
def test_image_kernel_matches_reference_for_each_activation(layer):
    layers = [Image((4, 3)), CONV, AFFINE, layer, AveragePool((2, 1)), CONV, layer, GLOBAL_POOL]
    X = make_images(layers)
    assert_allclose(
        MultilayerKernel(layers)(X), compute_reference_kernels(layers, X)[0], rtol=1e-10
    )


def test_image_kernel_matches_sampled_finite_networks():
    layers = NETWORKS["pooled, flat"]
    random = np.random.default_rng(0)
    width = 300
    X = make_images(layers, 3)
    estimates = []
    for _ in range(30):
        activations, grid = reshape_to_pixels(layers[0], X)
        for layer in layers[1:-1]:
            if layer == 1:
                activations = 2**0.5 * np.maximum(activations, 0)
                continue
            selectors, grid = make_window_selectors(layer, grid, False)
            if isinstance(layer, AveragePool):
                activations = np.mean(selectors, axis=0) @ activations
            else:
                patches = np.concatenate([P @ activations for P in selectors], axis=-1)
                fan_in = patches.shape[-1]
                activations = (
                    patches @ random.standard_normal((fan_in, width), np.float32) / fan_in**0.5
                )
        flattened = activations.reshape(len(X), -1)
        estimates.append(flattened @ flattened.T / flattened.shape[1])
    assert_allclose(np.mean(estimates, axis=0), MultilayerKernel(layers)(X), rtol=0.04)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("readout_layer", [Flatten(), GLOBAL_POOL])
@pytest.mark.parametrize(("degree", "ntk"), [(0, False), (1, True)])
def test_image_kernel_is_exact_for_zero_patches_and_parallel_images(
    degree, ntk, readout_layer, dtype
):
    layers = [Image((8, 8)), CONV, degree, AveragePool(2), CONV, degree, readout_layer, degree]
    X = make_images(layers, 4).astype(dtype)
    X[0] = 0
    X[1, :40] = 0
    X[2] = 4 * X[3]
    kernel = MultilayerKernel(layers, ntk)
    K = kernel(X, X.copy())
    tolerance = 30 * np.finfo(dtype).eps
    assert np.isfinite(K).all()
    assert_allclose(K.diagonal(), kernel.diag(X), rtol=tolerance)
    assert_allclose(K[2, 3], K[3, 3] * 4**degree, rtol=tolerance)
    # Omit the pairs of parallel images, whose angle has rounding error in the reference.
    expected = compute_reference_kernels(layers, X.astype(float))[ntk]
    assert_allclose(K[:2, 2:], expected[:2, 2:], rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("scale_factor", [1e-140, 1e140])
def test_image_kernel_is_homogeneous_at_extreme_scales(scale_factor):
    X = make_images(NETWORKS["strides"])
    kernel = MultilayerKernel(NETWORKS["strides"])
    assert_allclose(kernel(X * scale_factor) / scale_factor**2, kernel(X), rtol=1e-12)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([Image((4, 5)), Flatten()], r"Image\(shape=\(4, 5\)\) reads rows of 20 .* has 16"),
        ([Image((4, 4)), CONV, 1], "must include Flatten"),
        ([CONV, 1], r"Convolution\(.*must come between Image"),
        ([1, Image((4, 4)), Flatten()], "must be the first layer"),
        ([Image((4, 4)), Image((4, 4)), Flatten()], "must be the first layer"),
        ([Image((4, 4)), Flatten(), GLOBAL_POOL], r"GlobalAveragePool\(\) acts on images"),
        (
            [Image((4, 4)), AveragePool(3), AveragePool(2), GLOBAL_POOL],
            r"size=2\) does not fit .* 1 x 1",
        ),
        ([Image((4, 4)), Convolution(5, 1, "valid"), GLOBAL_POOL], "does not fit"),
        (
            [Image((4, 4)), Residual([Convolution(3, 2)]), GLOBAL_POOL],
            "cannot do inside Residual",
        ),
        (
            [Image((4, 4)), mk.Activation(np.tanh), GLOBAL_POOL],
            "Activation.* cannot act on images",
        ),
    ],
)
def test_invalid_image_stack_raises_value_error(layers, message):
    X = np.random.default_rng(0).normal(size=(6, 16))
    for call in (MultilayerKernel(layers), lambda X: KernelMachine(layers).fit(X, [0, 1] * 3)):
        with pytest.raises(ValueError, match=message):
            call(X)


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (Image, [28]),
        (Image, [()]),
        (Image, [(2, 2, 2, 2)]),
        (Convolution, [0]),
        (Convolution, [3, 1.5]),
        (Convolution, [3, 1, "full"]),
        (AveragePool, [(2,)]),
    ],
)
def test_image_layers_reject_invalid_parameters(cls, arguments):
    with pytest.raises(ValueError, match=cls.__name__):
        cls(*arguments)


SMALL_NETWORK = [Image((6, 6)), CONV, 1, AveragePool(2), CONV, 1, GLOBAL_POOL]


def make_bar_images(n_rows, seed=0):
    """Return noisy 6 x 6 images of a randomly placed bar: horizontal if y is 0, or vertical."""
    random = np.random.default_rng(seed)
    X = random.normal(0, 0.1, (n_rows, 6, 6))
    y = np.arange(n_rows) % 2
    for image, label, (i, j) in zip(X, y, random.integers(4, size=(n_rows, 2)), strict=True):
        image[i : i + 1 + 2 * label, j : j + 3 - 2 * label] += 1
    return X.reshape(n_rows, -1), y


def test_image_layers_raise_value_error_where_unsupported():
    X, y = make_bar_images(30)
    for call in [
        lambda: mk.LearnedKernelMachine(SMALL_NETWORK).fit(X, y),
        lambda: mk.MKMClassifier(SMALL_NETWORK).fit(X, y),
        lambda: MultilayerKernel([*SMALL_NETWORK, AFFINE], bounds=(0.1, 9))(
            X, eval_gradient=True
        ),
    ]:
        with pytest.raises(ValueError, match="takes no image layers"):
            call()
    with pytest.raises(ValueError, match="must be numbers, but X has text"):
        KernelMachine(SMALL_NETWORK).fit(
            pd.DataFrame(X[:, 1:]).add_prefix("x").assign(name="a"), y
        )


@pytest.mark.parametrize("ntk", [False, True])
def test_image_machine_matches_svc_and_kernel_ridge(ntk):
    X, y = make_bar_images(60)
    kernel = MultilayerKernel(SMALL_NETWORK, ntk)
    settings = {"scale": False, "ntk": ntk, "C": 1e3, "tol": 1e-8}
    svc = SVC(kernel=kernel, C=1e3, tol=1e-8).fit(X[:40], y[:40])
    machine = KernelMachine(SMALL_NETWORK, **settings).fit(X[:40], y[:40])
    assert_allclose(machine.decision_function(X), svc.decision_function(X), atol=1e-3)
    ridge = KernelRidge(kernel="precomputed", alpha=1e-3).fit(kernel(X[:40]), y[:40] - 0.5)
    machine = KernelMachine(SMALL_NETWORK, solver="ridge", task="regression", **settings)
    mean, std = machine.fit(X[:40], y[:40]).predict(X, return_std=True)
    assert_allclose(mean - 0.5, ridge.predict(kernel(X, X[:40])), atol=1e-8)
    assert std[:40].mean() < std[40:].mean()


@pytest.mark.parametrize("settings", [{}, {"solver": "ridge", "n_landmarks": 30}])
def test_scaled_image_machine_exceeds_dense_score_and_round_trips(settings, tmp_path, capsys):
    X, y = make_bar_images(60)
    X_test, y_test = make_bar_images(100, seed=1)
    machine = KernelMachine(SMALL_NETWORK, C=100, verbose=True, **settings).fit(255 * X + 9, y)
    assert "100%" in capsys.readouterr().err
    assert machine.score(255 * X_test + 9, y_test) > KernelMachine().fit(X, y).score(
        X_test, y_test
    )
    mk.save(machine, tmp_path / "model.mlk")
    loaded = mk.load(tmp_path / "model.mlk")
    assert loaded.layers == SMALL_NETWORK
    assert_array_equal(loaded.decision_function(X), machine.decision_function(X))


def test_image_machine_is_invariant_to_input_format():
    X, y = make_bar_images(30)
    X = (100 * X.clip(0)).round()
    expected = KernelMachine(SMALL_NETWORK).fit(X, y).decision_function(X)
    for X_converted in (sparse.csr_array(X), X.astype(np.uint8), pd.DataFrame(X)):
        assert_allclose(
            KernelMachine(SMALL_NETWORK).fit(X_converted, y).decision_function(X_converted),
            expected,
            atol=1e-6,
        )
    X[3, 4] = np.nan
    assert np.isfinite(KernelMachine(SMALL_NETWORK).fit(X, y).decision_function(X)).all()


def test_image_scaling_is_per_channel_and_position_independent():
    layers = [Image((1, 9, 2)), Convolution(1), 1, GLOBAL_POOL]
    random = np.random.default_rng(0)
    X = random.normal(size=(20, 9, 2)) * np.arange(1, 10)[:, None]
    outputs = [
        KernelMachine(layers, task="regression", solver="ridge")
        .fit((X * channel_scales).reshape(20, -1), np.arange(20.0))
        .predict((X[:, order] * channel_scales).reshape(20, -1))
        for channel_scales, order in [(1, slice(None)), ([1, 1e4], random.permutation(9))]
    ]
    assert_allclose(*outputs, rtol=1e-8)


def test_search_over_image_stacks_matches_grid_search():
    X, y = make_bar_images(48)
    candidates = [[1], SMALL_NETWORK, [Image((6, 6)), CONV, 1, Flatten()]]
    search = mk.KernelMachineCV(candidates, Cs=[100], solver="svm", cv=KFold(3)).fit(X, y)
    grid = GridSearchCV(KernelMachine(C=100), {"layers": candidates}, cv=KFold(3)).fit(X, y)
    assert_allclose(search.cv_results_["mean_test_score"], grid.cv_results_["mean_test_score"])
    assert search.best_params_["layers"] == SMALL_NETWORK


def test_image_kernel_peak_memory_is_bounded_in_pair_count():
    layers = [Image((12, 12)), CONV, 1, GLOBAL_POOL]
    peaks = []
    for n_rows in (2, 40, 80):
        X = make_images(layers, n_rows)
        tracemalloc.start()
        MultilayerKernel(layers, n_jobs=1)(X)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < min(2 * peaks[1], 20e6)


def test_fit_raises_memory_error_for_oversized_images():
    layers = [Image((200, 200)), CONV, 1, AveragePool(2), GLOBAL_POOL]
    with pytest.raises(MemoryError, match=r"Comparing two images of Image\(shape=\(200, 200"):
        KernelMachine(layers, max_memory="500MB").fit(make_images(layers, 4), [0, 1, 0, 1])


def test_image_kernel_stops_on_keyboard_interrupt(interrupt_on_call):
    layers = [Image((20, 20)), CONV, 1, GLOBAL_POOL]
    calls = interrupt_on_call(ImageNetwork, "compute_state", call_number=2)
    with pytest.raises(KeyboardInterrupt):
        MultilayerKernel(layers, n_jobs=2)(make_images(layers, 300))
    assert calls.count_after_interrupt <= 1  # the other thread may start one more tile
