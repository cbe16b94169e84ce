"""Test hyperparameter gradients, posterior sampling and ensembles of trained networks."""

from dataclasses import dataclass

import mpmath
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.linalg import expm
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import WhiteKernel
from sklearn.model_selection import GridSearchCV, validation_curve

from mlkernel import (
    Activation,
    Affine,
    BiasedThreshold,
    Erf,
    Gaussian,
    Gelu,
    KernelMachine,
    KernelMachineCV,
    Layer,
    LeakyRelu,
    MultilayerKernel,
    Normalize,
    Polynomial,
    Product,
    Residual,
    Sum,
    load,
    save,
)
from mlkernel.plotting import DepthDisplay

BOUNDS = (1e-4, 1e4)


@pytest.mark.parametrize(
    ("layers", "ntk", "parameter_count"),
    [
        ([Affine(0.5, 0.2), 0, 0.3, Affine(2, 0), 2, Normalize()], False, 3),
        ([Affine(), Residual([Gelu(), Affine(0.7, 0.1)]), Erf(), LeakyRelu(0.3)], True, 5),
        (
            [
                Gaussian(0.4),
                Product([[Polynomial(2, 0.5)], [1.5]]),
                Normalize(),
                Sum([[9, Normalize()], []]),
            ],
            True,
            3,
        ),
        ([Affine(), BiasedThreshold(0.8), BiasedThreshold(2.0)], False, 4),
        ([Affine(), Activation(np.tanh), oracles.Erf(0.6)], True, 3),
        ([1, Affine()], True, 2),
    ],
    ids=["degrees", "activations", "classical", "thresholds", "general", "origin"],
)
def test_kernel_gradient_matches_finite_differences(layers, ntk, parameter_count, random):
    X = np.vstack([random.normal(size=(110, 3)) / 2, np.zeros(3)])
    X[1] = X[0]
    kernel = MultilayerKernel(layers, ntk, bounds=BOUNDS)
    K, gradient = kernel(X, eval_gradient=True)
    assert (
        gradient.shape == (111, 111, parameter_count) == (*K.shape, len(kernel.hyperparameters))
    )
    assert_array_equal(gradient, gradient.swapaxes(0, 1))
    for index, offset in enumerate(1e-4 * np.eye(parameter_count)):
        forward_value, backward_value = (
            kernel.clone_with_theta(kernel.theta + s)(X) for s in (offset, -offset)
        )
        assert_allclose(
            gradient[..., index],
            (forward_value - backward_value) / 2e-4,
            rtol=0,
            atol=2e-6 * K.max(),
        )
    assert_allclose(
        kernel(X[:5], X[3:], eval_gradient=True)[1], gradient[:5, 3:], atol=1e-9 * K.max()
    )


@pytest.mark.parametrize("final_layers", [[], [oracles.Erf(0.6)]], ids=["compiled", "numpy"])
def test_kernel_gradient_is_independent_of_tiling(final_layers, random):
    X = random.normal(size=(450, 3))
    X[1] = -X[0]
    X[2] = 2 * X[0]
    kernel = MultilayerKernel([Affine(0.5, 0.2), 2, *final_layers], bounds=BOUNDS)
    full_gradient = kernel(X, eval_gradient=True)[1]
    for rows, columns in [np.s_[:, 100:], np.s_[:3, :3], np.s_[-1:, :], np.s_[:, -1:]]:
        block_gradient = kernel(X[rows], X[columns], eval_gradient=True)[1]
        assert_allclose(
            block_gradient,
            full_gradient[rows, columns],
            rtol=0,
            atol=1e-12 * abs(full_gradient).max(),
        )


def test_kernel_gradient_matches_mpmath_with_shared_parameters():
    x = [0.3, -1.0]
    y = [0.5, -0.9]
    kernel = MultilayerKernel([[Affine(1.5, 0.25), 1]], depth=3, bounds=BOUNDS)

    def compute_exact_kernel(*log_parameters):
        layer = Affine()
        vars(layer).update(zip(vars(layer), map(mpmath.exp, log_parameters), strict=True))
        return oracles.compute_exact_kernel([layer, 1] * 3, x, y)[0]

    expected = [
        float(mpmath.diff(compute_exact_kernel, kernel.theta.tolist(), n))
        for n in [(1, 0), (0, 1)]
    ]
    assert_allclose(kernel([x, y], eval_gradient=True)[1][0, 1], expected, rtol=1e-12)


def test_gaussian_process_recovers_weight_variance(random):
    X = random.normal(size=(150, 2))
    true_kernel = MultilayerKernel([Affine(9.0, 1.0), Erf(), Affine(4.0, 0)])
    y = random.multivariate_normal(np.zeros(150), true_kernel(X)) + 0.05 * random.normal(
        size=150
    )
    initial_kernel = MultilayerKernel([Affine(), Erf(), Affine(1.0, 0)], bounds=BOUNDS)
    fitted_model = GaussianProcessRegressor(initial_kernel + WhiteKernel()).fit(X, y)
    reference_model = GaussianProcessRegressor(true_kernel, alpha=0.05**2).fit(X, y)
    assert (
        fitted_model.log_marginal_likelihood_value_
        > reference_model.log_marginal_likelihood_value_
    )
    assert 3 < fitted_model.kernel_.k1.layers[0].weight_variance < 27
    assert initial_kernel.layers[0] == Affine()


def test_kernel_bounds_are_settable_and_validated():
    kernel = MultilayerKernel([Affine(), 1])
    assert kernel.n_dims == 0
    kernel = clone(kernel.set_params(bounds=BOUNDS))
    assert_allclose(kernel.bounds, np.log([BOUNDS] * 2))
    assert kernel.hyperparameters[1].name == "layers[0].bias_variance"
    assert eval(repr(kernel)) == kernel != MultilayerKernel([Affine(), 1])
    for invalid_bounds in ["free", (0, 1), (2, 1), 3]:
        with pytest.raises(ValueError, match="bounds must be"):
            kernel.set_params(bounds=invalid_bounds).clone_with_theta([0, 0])


def test_kernel_gradient_rejects_nondifferentiable_layer():
    @dataclass(frozen=True)
    class Bessel(Layer):
        def covariance(self, xy, xx, yy):
            return special.i0(xy)

    with pytest.raises(TypeError, match="cannot be differentiated"):
        MultilayerKernel([Affine(), Bessel()], bounds=BOUNDS)(np.eye(2), eval_gradient=True)


@pytest.mark.parametrize("n_targets", [(), (2,)])
def test_sample_y_matches_posterior_moments(n_targets, random):
    X = random.normal(size=(30, 2))
    y = random.normal(size=(30, *n_targets)) * 5
    machine = KernelMachine(solver="ridge", task="regression").fit(X, y)
    rows = np.vstack([X[:2], 2 * X[:2], X[:1]])
    mean, covariance = machine.predict(rows, return_cov=True)
    samples = machine.sample_y(rows, 40_000)
    assert samples.shape == (5, *n_targets, 40_000)
    assert_allclose(samples.mean(axis=-1), mean, atol=0.03 * covariance.max() ** 0.5)
    last_target_index = (..., -1) if n_targets else ...
    assert_allclose(
        np.cov(samples[:, -1] if n_targets else samples),
        covariance[last_target_index],
        atol=0.03 * covariance.max(),
    )
    assert_array_equal(machine.sample_y(rows), machine.sample_y(rows))
    assert not hasattr(KernelMachine(task="regression"), "sample_y")


def make_ntk_regressor(layers, **settings):
    return KernelMachine(
        layers, solver="ridge", task="regression", ntk=True, scale=False, **settings
    )


def test_predict_ensemble_matches_gradient_flow_solution(random):
    X = random.normal(size=(17, 3))
    y = 4 + random.normal(size=(12, 2))
    weights = random.uniform(1, 3, 12)
    layers = [Affine(), 1, Affine()]
    C = 30
    times = [0, 0.5, 20, np.inf]
    K, T = (MultilayerKernel(layers, ntk)(X) for ntk in (False, True))
    machine = make_ntk_regressor(layers, C=C).fit(X[:12], y, weights)
    means, covariances = machine.predict_ensemble(X[12:], times, return_cov=True)
    rate_matrix = weights[:, None] * T[:12, :12] + np.eye(12) / C
    for time, mean, covariance in zip(times, means, covariances, strict=True):
        decay = expm(-rate_matrix * min(time, 1e6) / (2 * weights.sum()))
        M = T[12:, :12] @ np.linalg.solve(rate_matrix, np.eye(12) - decay) * weights
        assert_allclose(mean, M @ y, atol=1e-9)
        output_map = np.hstack([-M, np.eye(5)])
        assert_allclose(covariance, output_map @ K @ output_map.T, atol=1e-9)
    mean, std = machine.predict_ensemble(X[12:], return_std=True)
    assert_allclose(mean, machine.predict_ensemble(X[12:]))
    assert_allclose(std**2, covariances[-1].diagonal())


def test_predict_ensemble_matches_trained_finite_networks(random):
    X = random.normal(size=(9, 3))
    y = 1 + random.normal(size=5)
    width = 400
    network_count = 300
    input_weights = random.normal(size=(network_count, 3, width))
    output_weights = random.normal(size=(network_count, width, 1))
    X, y, input_weights, output_weights = (
        array.astype(np.float32) for array in (X, y, input_weights, output_weights)
    )
    for _ in range(31):
        preactivations = X @ input_weights
        activations = np.maximum(preactivations, 0) * (2 / width) ** 0.5
        outputs = activations @ output_weights
        scaled_residuals = 0.1 * (y[:, None] - outputs[:, :5]) / 5
        input_weights += (
            X[:5].T
            @ (scaled_residuals * output_weights.swapaxes(1, 2) * (preactivations[:, :5] > 0))
            * (2 / width) ** 0.5
        )
        output_weights += activations[:, :5].swapaxes(1, 2) @ scaled_residuals
    mean, std = (
        make_ntk_regressor([1], C=1e12)
        .fit(X[:5].astype(float), y)
        .predict_ensemble(X, 3.0, return_std=True)
    )
    assert (abs(outputs.mean(axis=0)[:, 0] - mean) < 0.25 * std + 0.02).all()
    assert_allclose(outputs.std(axis=0)[:, 0], std, rtol=0.15)


def test_predict_ensemble_rejects_invalid_settings_and_time():
    X = np.eye(3)
    y = [1.0, 2, 3]
    for invalid_settings in [{"ntk": False}, {"scale": True}, {"n_landmarks": 2}]:
        with pytest.raises(ValueError, match="ntk=True, scale=False"):
            make_ntk_regressor([1]).set_params(**invalid_settings).fit(X, y).predict_ensemble(X)
    with pytest.raises(ValueError, match="time must be"):
        make_ntk_regressor([1]).fit(X, y).predict_ensemble(X, [1, np.nan])


def test_depth_search_matches_grid_search_and_validation_curve():
    X, y, _ = oracles.make_blob_data(90)
    depths = [0, 1, 4]
    machine = KernelMachine([2, Residual([Erf()])])
    grid_search = GridSearchCV(machine, {"depth": depths, "C": [1, 10]}, cv=3).fit(X, y)
    search = KernelMachineCV(machine.layers, depth=depths, Cs=[1, 10], cv=3).fit(X, y)
    actual, expected = (
        pd.DataFrame(fitted_search.cv_results_).pivot(
            index="param_depth", columns="param_C", values="mean_test_score"
        )
        for fitted_search in (search, grid_search)
    )
    assert_allclose(actual, expected)
    assert search.best_estimator_.depth == search.best_params_["depth"]
    validation_scores = validation_curve(
        machine, X, y, param_name="depth", param_range=np.array(depths), cv=3
    )[1]
    assert_allclose(validation_scores.mean(axis=1), actual[10])
    for fitted_search in (search, grid_search):
        (points,) = DepthDisplay.from_search(fitted_search).curves.values()
        assert_allclose(points[:, :2], np.c_[depths, actual.max(axis=1)])


def test_save_round_trips_nested_layers(tmp_path):
    X, _, y = oracles.make_blob_data(40)
    product_layer = Product([[Erf(), oracles.Erf(0.5)], [Activation(special.expit)]])
    layers = [
        [Residual([Gelu(), Sum([[LeakyRelu(0.1)], [product_layer]])]), Activation(np.tanh)]
    ]
    machine = make_ntk_regressor(layers, depth=2).fit(X, y)
    save(machine, tmp_path / "model.mlk")
    loaded = load(tmp_path / "model.mlk", [oracles.Erf])
    assert loaded.get_params() == machine.get_params()
    assert_array_equal(
        loaded.predict_ensemble(X + 1, 5.0), machine.predict_ensemble(X + 1, 5.0)
    )
    with pytest.raises(TypeError, match="ufuncs"):
        save(make_ntk_regressor([Activation(lambda u: u)]).fit(X, y), tmp_path / "model.mlk")


def test_deep_ordered_phase_kernel_in_float32_matches_float64():
    X, y, _ = oracles.make_blob_data(100)
    machine = KernelMachine([[Erf(), Affine(0.3, 0.3)]], depth=20)
    expected, actual = (
        machine.fit(rows, y).decision_function(rows) for rows in (X, np.float32(X))
    )
    assert actual.dtype == np.float32
    assert_allclose(actual, expected, atol=1e-3)
