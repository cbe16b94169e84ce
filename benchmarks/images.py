"""Exact convolutional kernels: speed compared with neural-tangents, and test errors."""

from functools import partial

import numpy as np
from harness import (
    is_installed,
    load_images,
    main,
    measure_peak_memory,
    measure_seconds,
    report_target_status,
    report_time_ratio,
)
from networks import BIAS, compute_relative_error, set_jax_precision
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import mlkernel as mk

IMAGE_SHAPES = [(28, 28, 1), (32, 32, 3)]
# Layer codes: c = convolution and ReLU, p = AveragePool, g = GlobalAveragePool, f = Flatten.
NETWORKS = {
    "three convolutions, global mean": "cccg",
    "Myrtle-5": "ccpcpcg",
    "three convolutions, Flatten": "cccf",
    "twenty convolutions, Flatten": "c" * 20 + "f",
}


def make_mlkernel_layers(layer_codes, shape):
    blocks = {
        "c": [mk.Convolution(3), mk.Affine(1, BIAS), 1],
        "v": [mk.Convolution(3, 2, "valid"), mk.Affine(1, BIAS), 1],
        "s": [mk.Convolution(4, 2), mk.Affine(1, BIAS), 1],
        "p": mk.AveragePool(2),
        "g": mk.GlobalAveragePool(),
        "f": mk.Flatten(),
    }
    return [mk.Image(shape), *(blocks[layer_code] for layer_code in layer_codes)]


def make_baseline_kernel(layer_codes, kernel_type):
    """Return the jitted neural-tangents kernel, rescaled: mlkernel's ReLU is twice its ReLU."""
    import jax
    from neural_tangents import stax

    layers = []
    variance = 1
    for layer_code in layer_codes:
        if layer_code in "cvs":
            filter_size = 4 if layer_code == "s" else 3
            stride = 1 if layer_code == "c" else 2
            padding = "VALID" if layer_code == "v" else "SAME"
            std_parameters = {"W_std": variance**0.5, "b_std": BIAS**0.5}
            layers += [
                stax.Conv(1, (filter_size,) * 2, (stride,) * 2, padding, **std_parameters),
                stax.Relu(),
            ]
            variance = 2
        else:
            pool = stax.AvgPool((2, 2), (2, 2))
            layers.append(
                {"p": pool, "g": stax.GlobalAvgPool(), "f": stax.Flatten()}[layer_code]
            )
    return jax.jit(
        partial(stax.serial(*layers, stax.Dense(1, W_std=2**0.5))[2], get=kernel_type)
    )


def load_padded_images(data_directory, shape, n_rows, dtype):
    """Return Fashion-MNIST images zero-padded to `shape`, with one image in each channel."""
    X = load_images("fashion_mnist", data_directory, n_rows * shape[2], dtype)[0].reshape(
        n_rows, -1, 28, 28
    )
    padding = (shape[0] - 28) // 2
    return np.pad(
        X.transpose(0, 2, 3, 1), [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    )


def check_agreement(data_directory):
    set_jax_precision("float64")
    for shape in IMAGE_SHAPES:
        X = load_padded_images(data_directory, shape, 4, "float64")
        for layer_codes in [*NETWORKS.values(), "vspg", "svf"][:: 1 if shape[2] == 1 else 2]:
            for kernel_type in ["nngp", "ntk"]:
                kernel = mk.MultilayerKernel(
                    make_mlkernel_layers(layer_codes, shape), kernel_type == "ntk"
                )
                actual = kernel(X[:2].reshape(2, -1), X[2:].reshape(2, -1))
                error = compute_relative_error(
                    actual, make_baseline_kernel(layer_codes, kernel_type)(X[:2], X[2:])
                )
                report_target_status(
                    f"{layer_codes} on {shape}, {kernel_type}", error, max_value=1e-9
                )


def measure_baseline_pair_seconds(baseline_kernel, X, batch_size):
    """Return the seconds per image pair of `baseline_kernel` on two batches of `X`."""
    batches = X[:batch_size], X[-batch_size:]
    elapsed = measure_seconds(lambda: baseline_kernel(*batches).block_until_ready(), 2)[0]
    return elapsed / batch_size**2


def compare_pair_times(data_directory, dtype, cases):
    """Compare seconds per image pair; neural-tangents uses its fastest of `batch_sizes`."""
    set_jax_precision(dtype)
    for shape in IMAGE_SHAPES:
        for name, kernel_type, min_speedup, n_rows, batch_sizes in cases:
            X = load_padded_images(data_directory, shape, 2 * n_rows, dtype)
            kernel = mk.MultilayerKernel(
                make_mlkernel_layers(NETWORKS[name], shape), kernel_type == "ntk"
            )
            rows = X.reshape(2, n_rows, -1)
            baseline_kernel = make_baseline_kernel(NETWORKS[name], kernel_type)
            kernel(rows[0, :2])
            mlkernel_seconds = (
                measure_seconds(partial(kernel, *rows), 1, warm_up=False)[0] / n_rows**2
            )
            baseline_seconds = {
                batch_size: measure_baseline_pair_seconds(baseline_kernel, X, batch_size)
                for batch_size in batch_sizes
            }
            best_batch_size = min(baseline_seconds, key=baseline_seconds.get)
            description = f"{name}, {kernel_type}, {shape}, {dtype}"
            report_time_ratio(
                description,
                mlkernel_seconds,
                f"batches of {best_batch_size}",
                baseline_seconds[best_batch_size],
                min_speedup,
            )


POOLING_CASES = [
    ("three convolutions, global mean", "nngp", 100, 32, [1, 2]),
    ("three convolutions, global mean", "ntk", 100, 32, [1, 2]),
    ("Myrtle-5", "nngp", 50, 32, [1, 2]),
]
FLATTEN_CASES = [
    ("three convolutions, Flatten", "nngp", 15, 1000, [16, 64, 128, 256]),
    ("twenty convolutions, Flatten", "nngp", 15, 600, [32, 128]),
]


def time_float32(data_directory):
    if is_installed("neural_tangents"):
        compare_pair_times(data_directory, "float32", POOLING_CASES + FLATTEN_CASES)


def time_float64(data_directory):
    if is_installed("neural_tangents"):
        compare_pair_times(data_directory, "float64", POOLING_CASES + FLATTEN_CASES)


def measure_memory(data_directory):
    kernel = mk.MultilayerKernel(make_mlkernel_layers("cccg", IMAGE_SHAPES[0]))
    X = load_padded_images(data_directory, IMAGE_SHAPES[0], 128, "float32").reshape(128, -1)
    kernel(X[:8])
    for n_rows in [32, 128]:
        peak_bytes = measure_peak_memory(partial(kernel, X[:n_rows]))[1]
        print(f"  {n_rows} images: {peak_bytes / 1e6:.0f} MB")


def downsample_images(X):
    """Return 14 x 14 images, equivalent to `AveragePool(2)` directly after `Image`."""
    return X.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(len(X), -1)


def measure_test_errors(data_directory, n_train=1000, n_test=2000):
    """Print test errors with default KernelMachine settings and the same random test rows."""
    block = [mk.Convolution(3), 1]
    pool = mk.AveragePool(2)
    myrtle = [mk.Image((14, 14)), block * 2, [pool, block] * 2, mk.GlobalAveragePool()]
    models = {
        "dense": [mk.KernelMachine()],
        "features": [mk.ConvolutionalArcCosine((28, 28), random_state=0), mk.KernelMachine()],
        "Flatten": [mk.KernelMachine([mk.Image((28, 28)), block * 3, mk.Flatten()])],
        "Myrtle-5, 14 x 14": [FunctionTransformer(downsample_images), mk.KernelMachine(myrtle)],
    }
    loaders = {
        "mnist": mk.datasets.load_mnist,
        "convex": partial(mk.datasets.load_larochelle, "convex"),
    }
    for name, load in loaders.items():
        X, y, X_test, y_test = load(data_directory)
        test_indices = np.random.default_rng(0).choice(len(y_test), n_test, replace=False)
        X = X[:n_train].astype(np.float32)
        X_test = X_test[test_indices].astype(np.float32)
        for label, steps in models.items():
            model = make_pipeline(*steps)
            score = model.fit(X, y[:n_train]).score(X_test, y_test[test_indices])
            print(f"  {name}, {label}: {100 * (1 - score):.2f}%", flush=True)


if __name__ == "__main__":
    main([check_agreement, time_float32, time_float64, measure_memory, measure_test_errors])
