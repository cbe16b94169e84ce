"""Kernel matrix speed compared with a matrix product alone, and with neural-tangents."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from harness import (
    is_installed,
    load_images,
    main,
    measure_peak_memory,
    measure_seconds,
    report_time_ratio,
)

from mlkernel import (
    Activation,
    Affine,
    BiasedThreshold,
    Erf,
    Gaussian,
    Gelu,
    Layer,
    LeakyRelu,
    MultilayerKernel,
    Normalize,
    Polynomial,
    Residual,
)

ROW_COUNT = 6000
DTYPES = ["float64", "float32"]


def compare_matrix_product(data_directory):
    for dtype in DTYPES:
        X, _, Y, _ = load_images("fashion_mnist", data_directory, ROW_COUNT, dtype)
        Y = Y[:ROW_COUNT]
        product_seconds = measure_seconds(partial(np.matmul, X, X.T), 7)[0]
        for layers in [[1, 1, 1], [1, 2, 1], [0, 0, 0], [2, 2, 2], [0, 1, 2]]:
            mlkernel_seconds = measure_seconds(partial(MultilayerKernel(layers), X), 7)[0]
            report_time_ratio(
                f"k(X) {layers} {dtype}",
                mlkernel_seconds,
                "X @ X.T",
                product_seconds,
                max_time_ratio=1.4,
            )
        compute_kernel = partial(MultilayerKernel([1, 2, 1]), X, Y)
        product_seconds = measure_seconds(partial(np.matmul, X, Y.T), 7)[0]
        _, peak_bytes, K = measure_peak_memory(compute_kernel)
        note = f"{(peak_bytes - K.nbytes) / 1e6:.0f} MB excluding the result"
        report_time_ratio(
            f"k(X, Y) {dtype}",
            measure_seconds(compute_kernel, 7)[0],
            "X @ Y.T",
            product_seconds,
            max_time_ratio=1.4,
            note=note,
        )


def make_baseline_kernel(depth, weight=1.0, bias=0.0):
    """Return the neural-tangents version of `make_nngp_layers`; it applies 1/d implicitly."""
    from neural_tangents import stax

    def make_dense_layer(variance):
        return stax.Dense(1, W_std=variance**0.5, b_std=bias**0.5 if bias else None)

    return stax.serial(
        make_dense_layer(weight), *[stax.Relu(), make_dense_layer(2 * weight)] * depth
    )[2]


def make_nngp_layers(depth, weight, bias, n_features):
    return [Affine(weight / n_features, bias), *[1, Affine(weight, bias)] * depth]


def compare_neural_tangents(data_directory):
    if not is_installed("neural_tangents"):
        return
    import jax

    for dtype in DTYPES:
        jax.config.update("jax_enable_x64", dtype == "float64")
        pixels = load_images("fashion_mnist", data_directory, ROW_COUNT, dtype)[0]
        pixel_subset = np.ascontiguousarray(pixels[:, 400:416]) + 0.01
        for X, depth, bias, kernel_type, min_speedup in [
            (pixels, 3, 0, "nngp", 10),
            (pixels, 20, 0, "nngp", 40),
            (pixel_subset, 3, 0, "nngp", 20),
            (pixels, 3, 0.1, "nngp", 10),
            (pixels, 20, 0.1, "nngp", 30),
            (pixels, 3, 0.1, "ntk", 10),
            (pixels, 20, 0.1, "ntk", 30),
        ]:
            baseline_kernel = jax.jit(
                partial(make_baseline_kernel(depth, 1.0, bias), x2=None, get=kernel_type)
            )
            baseline_seconds, expected = measure_seconds(
                lambda f=baseline_kernel, X=X: f(X).block_until_ready(), 1
            )
            kernel = MultilayerKernel(
                make_nngp_layers(depth, 1.0, bias, X.shape[1]), ntk=kernel_type == "ntk"
            )
            mlkernel_seconds, K = measure_seconds(partial(kernel, X), 5)
            error = abs(K[:500] - np.asarray(expected)[:500]).max() / K.max()
            assert expected.dtype == K.dtype
            description = (
                f"{kernel_type}, {X.shape[1]} features, depth {depth}, bias {bias}, {dtype}"
            )
            note = f"differ by {error:.0e}"
            report_time_ratio(
                description,
                mlkernel_seconds,
                "neural-tangents",
                baseline_seconds,
                min_speedup=min_speedup,
                note=note,
            )


def compare_scikit_ntk(data_directory):
    if not is_installed("skntk"):
        return
    from skntk import NeuralTangentKernel

    X = load_images("fashion_mnist", data_directory, 2000)[0]
    baseline_seconds, expected = measure_seconds(
        partial(NeuralTangentKernel(depth=3, bias=0), X), 2
    )
    mlkernel_seconds, K = measure_seconds(partial(MultilayerKernel([1, 1, 1], ntk=True), X))
    note = f"differ by {abs(K / 4 - expected).max() / expected.max():.0e}"
    report_time_ratio(
        "2,000 rows, depth 3", mlkernel_seconds, "scikit-ntk", baseline_seconds, note=note
    )


@dataclass(frozen=True)
class UserDefinedErf(Layer):
    def covariance(self, xy, xx, yy):
        return 2 / np.pi * np.arcsin(2 * xy / np.sqrt((1 + 2 * xx) * (1 + 2 * yy)))


def time_layers(data_directory):
    """Print each layer's nanoseconds per entry on one core, from depth 11 minus depth 1."""
    compiled_layers = [1, 0, 2, 3, 12, 0.5, -0.25, 1.3, Affine(), Polynomial(3), Gaussian()]
    compiled_layers += [
        Erf(),
        Gelu(),
        LeakyRelu(),
        Residual([1]),
        BiasedThreshold(),
        UserDefinedErf(),
    ]
    for dtype in DTYPES:
        X = np.random.default_rng(0).normal(size=(1440, 16)).astype(dtype)
        entry_nanoseconds = []
        for layer in [*compiled_layers, Activation(np.tanh)]:
            rows, repeat_count = (X, 3) if layer in compiled_layers else (X[:960], 1)
            shallow_seconds, deep_seconds = (
                measure_seconds(
                    partial(MultilayerKernel(layers, n_jobs=1), rows, rows.copy()), repeat_count
                )[0]
                for layers in ([layer, Normalize()] * depth for depth in (1, 11))
            )
            entry_nanoseconds.append(
                (deep_seconds - shallow_seconds) / 10 / len(rows) ** 2 * 1e9
            )
            print(
                f"  {layer}, {dtype}: {entry_nanoseconds[-1]:.2f} ns, "
                f"{entry_nanoseconds[-1] / entry_nanoseconds[0]:.1f}x degree 1"
            )


if __name__ == "__main__":
    main([compare_matrix_product, compare_neural_tangents, compare_scikit_ntk, time_layers])
