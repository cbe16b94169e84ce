"""Activations, residual networks and trained ensembles, compared with neural-tangents."""

from functools import partial

import numpy as np
from harness import (
    is_installed,
    load_images,
    main,
    measure_seconds,
    report_target_status,
    report_time_ratio,
)

import mlkernel as mk

ROW_COUNT = 6000
BIAS = 0.1
DTYPES = ["float64", "float32"]


def make_dense_layer(variance):
    from neural_tangents import stax

    return stax.Dense(1, W_std=variance**0.5, b_std=BIAS**0.5)


def make_hidden_layers(mlkernel_activation, baseline_activation):
    """Return one hidden layer per library; mlkernel's activation kernels are 2x as large."""
    return [mlkernel_activation, mk.Affine(1, BIAS)], [baseline_activation, make_dense_layer(2)]


def make_blocks():
    from neural_tangents import stax

    def make_branches(fan_in, *stacks):
        return [stax.FanOut(2), stax.parallel(*(stax.serial(*s) for s in stacks)), fan_in]

    relu = make_hidden_layers(1, stax.Relu())
    skip_connection = [stax.Identity()]
    erf = make_hidden_layers(mk.Erf(), stax.Erf())
    return {
        "Erf": erf,
        "Gelu": make_hidden_layers(mk.Gelu(), stax.Gelu()),
        "LeakyRelu": make_hidden_layers(mk.LeakyRelu(0.1), stax.LeakyRelu(0.1)),
        "Residual": (
            [mk.Residual(relu[0])],
            make_branches(stax.FanInSum(), skip_connection, relu[1]),
        ),
        "Sum": ([mk.Sum([erf[0], relu[0]])], make_branches(stax.FanInSum(), erf[1], relu[1])),
        "Product": (
            [mk.Product([erf[0], relu[0]])],
            make_branches(stax.FanInProd(), erf[1], relu[1]),
        ),
    }


def make_kernels(block, depth, kernel_type, n_features):
    """Return the mlkernel kernel and the jitted neural-tangents kernel, as functions of X."""
    import jax
    from neural_tangents import stax

    kernel = mk.MultilayerKernel(
        [mk.Affine(1 / n_features, BIAS), *block[0] * depth], kernel_type == "ntk"
    )
    return kernel, jax.jit(
        partial(
            stax.serial(make_dense_layer(1), *block[1] * depth)[2], x2=None, get=kernel_type
        )
    )


def set_jax_precision(dtype):
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")


def compute_relative_error(actual, expected):
    return float(abs(actual - np.asarray(expected)).max() / abs(actual).max())


def check_agreement(data_directory):
    X = load_images("fashion_mnist", data_directory, 200)[0]
    set_jax_precision("float64")
    for name, block in make_blocks().items():
        # The ReLU NTK of neural-tangents loses half of the significant digits.
        for kernel_type, tolerance in [("nngp", 1e-12), ("ntk", 1e-6)]:
            kernel, baseline_kernel = make_kernels(
                block, 1 if name == "Product" else 3, kernel_type, 784
            )
            report_target_status(
                f"{name}, {kernel_type}",
                compute_relative_error(kernel(X), baseline_kernel(X)),
                max_value=tolerance,
            )


def time_ensembles(data_directory):
    from neural_tangents import predict, stax

    set_jax_precision("float64")
    X, y, X_test, _ = load_images("fashion_mnist", data_directory, 1000)
    Y = np.eye(10)[y]
    X_test = X_test[:200]
    training_times = [1, 1e3, 1e5]
    layers, block = make_blocks()["Erf"]
    machine = mk.KernelMachine(
        [mk.Affine(1 / 784, BIAS), layers],
        depth=3,
        solver="ridge",
        task="regression",
        C=1e3,
        scale=False,
        ntk=True,
    )
    baseline_kernel = stax.serial(make_dense_layer(1), *block * 2)[2]

    def predict_baseline():
        ensemble = predict.gradient_descent_mse_ensemble(
            baseline_kernel, X, Y, diag_reg=1e-3, diag_reg_absolute_scale=True
        )
        return list(
            map(np.asarray, ensemble(np.array(training_times), X_test, "ntk", compute_cov=True))
        )

    mlkernel_seconds, actual = measure_seconds(
        lambda: machine.fit(X, Y).predict_ensemble(X_test, training_times, return_cov=True)
    )
    baseline_seconds, expected = measure_seconds(predict_baseline)
    note = "means and covariances differ by {:.0e} and {:.0e}".format(
        *map(compute_relative_error, actual, expected)
    )
    report_time_ratio(
        "1,000 rows, 3 training times",
        mlkernel_seconds,
        "neural-tangents",
        baseline_seconds,
        note=note,
    )


def time_closed_forms(data_directory):
    for dtype in DTYPES:
        set_jax_precision(dtype)
        X = load_images("fashion_mnist", data_directory, ROW_COUNT, dtype)[0]
        for name in ["Erf", "Gelu", "LeakyRelu", "Residual"]:
            for depth, min_speedup in [(3, 8), (20, 20)]:
                kernel, baseline_kernel = make_kernels(make_blocks()[name], depth, "nngp", 784)
                compiled_baseline = baseline_kernel.lower(X).compile()
                baseline_seconds, expected = measure_seconds(
                    lambda f=compiled_baseline, X=X: f(X).block_until_ready(), 1, warm_up=False
                )
                mlkernel_seconds, K = measure_seconds(partial(kernel, X), 2)
                error = compute_relative_error(K[:500], np.asarray(expected)[:500])
                report_time_ratio(
                    f"{name}, depth {depth}, {dtype}",
                    mlkernel_seconds,
                    "neural-tangents",
                    baseline_seconds,
                    min_speedup,
                    note=f"differ by {error:.0e}",
                )


def time_numerical_activation(data_directory):
    """Time tanh on 600 rows only: neural-tangents stores a quadrature grid for every pair."""
    import jax
    from neural_tangents import stax

    set_jax_precision("float64")
    X = load_images("fashion_mnist", data_directory, 50)[0]
    for degree in range(10, 100, 5):  # find the minimum degree with relative error below 1e-6
        block = make_hidden_layers(
            mk.Activation(np.tanh), stax.ElementwiseNumerical(jax.numpy.tanh, degree)
        )
        kernel, baseline_kernel = make_kernels(block, 3, "nngp", 784)
        if compute_relative_error(kernel(X), baseline_kernel(X)) < 1e-6:
            break
    for dtype in DTYPES:
        set_jax_precision(dtype)
        X = load_images("fashion_mnist", data_directory, 600, dtype)[0]
        baseline_seconds = measure_seconds(
            lambda f=baseline_kernel, X=X: f(X).block_until_ready(), 1
        )[0]
        report_time_ratio(
            f"tanh, depth 3, {dtype}",
            measure_seconds(partial(kernel, X))[0],
            f"degree {degree}",
            baseline_seconds,
            20,
        )
        X = load_images("fashion_mnist", data_directory, ROW_COUNT, dtype)[0]
        elapsed = measure_seconds(partial(kernel, X), 1, warm_up=False)[0]
        print(f"  mlkernel, {ROW_COUNT:,} rows: {elapsed:.3g} s")


if __name__ == "__main__" and is_installed("neural_tangents"):
    main([check_agreement, time_ensembles, time_closed_forms, time_numerical_activation])
