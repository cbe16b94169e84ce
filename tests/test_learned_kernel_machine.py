"""LearnedKernelMachine: gradients, local models and robustness to overfitting."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Erf, make_blob_data, make_sales_table
from scipy import sparse
from sklearn.datasets import make_friedman1
from sklearn.inspection import permutation_importance
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, recall_score, root_mean_squared_error
from sklearn.utils.estimator_checks import parametrize_with_checks
from test_memory_budget import measure_peak_memory

import mlkernel as mk
from mlkernel import Gelu, KernelMachineCV, LearnedKernelMachine, Residual
from mlkernel._inputs.frames import fit_table
from mlkernel._layers import parse_layers
from mlkernel._learning import gradients
from mlkernel._learning.columns import fit_column_encoder
from mlkernel._learning.metric import Metric, build_metric_stack


def make_regressor(**settings):
    return LearnedKernelMachine(task="regression", **settings)


@parametrize_with_checks([LearnedKernelMachine(), make_regressor()])
def test_learned_machine_passes_estimator_checks(estimator, check, monkeypatch):
    # The checks run about 200 fits, so each uses few iterations.
    monkeypatch.setattr("mlkernel._learning.cross_fitting.MEMBER_ITERATION_COUNT", 4)
    check(estimator)


def compute_reference_kernel(metric, cells, layers):
    """Compute the kernel by its definition, from public layers and explicit unit vectors."""
    knot_values = np.c_[
        np.zeros(len(metric.warp_increments)), metric.warp_increments.cumsum(axis=1)
    ]
    warped = np.array(
        [
            np.interp(p, np.arange(len(h)), h)
            for p, h in zip(cells.knot_positions.T, knot_values, strict=True)
        ]
    ).T
    differences = abs(warped[:, None] - warped)
    projected = cells.values @ metric.projection
    distances = differences @ metric.absolute_weights + differences**2 @ metric.squared_weights
    distances += (cells.codes[:, None] != cells.codes) @ metric.category_weights
    distances += np.square(projected[:, None] - projected).sum(axis=2)
    kernel = mk.MultilayerKernel([*layers, mk.Normalize()])
    orthogonal_value = kernel(np.eye(2))[0, 1]
    return (kernel(np.linalg.cholesky(1 / (1 + distances))) - orthogonal_value) / (
        1 - orthogonal_value
    ) + 1


@pytest.mark.parametrize(
    ("layers", "group_count"),
    [([1, 1, 1], 40), ([0], 40), ([Erf(), Residual([Gelu()]), 2], 40), ([1], 9)],
    ids=str,
)
def test_learned_kernel_and_gradient_match_brute_force(random, layers, group_count):
    groups = np.arange(40) % group_count
    frame, y = make_sales_table(40)
    X = fit_table(frame, np.ones(40), np.inf)[0]
    weights = random.uniform(0.5, 2, 40)
    columns = fit_column_encoder(X, np.ones(40), np.arange(40))
    cells = columns.encode_rows(X, slice(None))
    n_numeric = cells.values.shape[1]
    n_categories = cells.codes.shape[1]
    shapes = (
        (n_numeric, columns.knots.shape[1] - 1),
        n_numeric,
        n_numeric,
        n_categories,
        (n_numeric, 2),
    )
    metric = Metric(columns, *(random.uniform(0.02, 0.2, shape) for shape in shapes))
    stack = build_metric_stack(parse_layers(layers), "float64")
    y = y - y.mean()
    prepared_inputs = stack.prepare_inputs(metric.compute_vectors(X, slice(None), "float64"))
    expected = compute_reference_kernel(metric, cells, layers)
    assert_allclose(
        mk._kernels.tiles.compute_tile(prepared_inputs, prepared_inputs), expected, atol=1e-5
    )

    def compute_half_log_loss(metric, ridge=0.1):
        K = compute_reference_kernel(metric, cells, layers) + np.diag(
            ridge / weights + gradients.MIN_RIDGE
        )
        errors = []
        for row, training_mask in enumerate(groups[:, None] != groups):
            errors.append(
                y[row]
                - K[row, training_mask]
                @ np.linalg.solve(K[training_mask][:, training_mask], y[training_mask])
            )
        return np.log(weights @ (np.square(errors) + gradients.MIN_LOSS_PER_ROW)) / 2

    batch = gradients.TrainingBatch(cells, y[:, None].astype("f4"), weights.astype("f4"), None)
    batch = batch._replace(groups=groups if group_count < 40 else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradients, "HUBER_THRESHOLD", 1e9)
        gradient = gradients.compute_metric_gradient(
            metric, 0.1, gradients.build_kernel_table(stack), batch
        )
    for name in [
        "warp_increments",
        "absolute_weights",
        "squared_weights",
        "category_weights",
        "projection",
    ]:
        values = getattr(metric, name)
        direction = random.normal(size=values.shape)
        perturbation = 1e-4 * direction * (1 if name == "projection" else values)
        forward_loss, backward_loss = (
            compute_half_log_loss(replace(metric, **{name: values + s}))
            for s in (perturbation, -perturbation)
        )
        derivative = np.vdot(getattr(gradient, name), direction)
        assert derivative == pytest.approx(
            (forward_loss - backward_loss) / 2e-4, rel=0.02, abs=1e-4
        ), name
    derivative = (
        compute_half_log_loss(metric, 0.1001) - compute_half_log_loss(metric, 0.0999)
    ) / 2e-3
    assert gradient.ridge == pytest.approx(derivative, rel=0.01)


def test_feature_importances_identify_informative_columns():
    X, y = make_friedman1(1500, 40, noise=1, random_state=0)
    machine = make_regressor().fit(X[:500], y[:500])
    assert machine.score(X[500:], y[500:]) > 0.92  # the noise limits R^2 to 0.96
    assert set(machine.feature_importances_.argsort()[-5:]) == set(range(5))
    assert machine.feature_importances_.sum() == pytest.approx(1)


def test_mixed_frame_fit_gives_valid_intervals_and_importances(random):
    X, y = make_sales_table(3200)
    X = X.assign(noise=random.choice([*"xyz"], len(X)), constant=1)
    machine = make_regressor().fit(X[:1200], y[:1200])
    assert machine.score(X[1200:], y[1200:]) > 0.98
    lower, upper = machine.predict_interval(X[1200:])
    assert 0.87 < np.mean((lower <= y[1200:]) & (y[1200:] <= upper)) < 0.93
    importances = pd.Series(machine.feature_importances_, X.columns)
    assert list(importances.nsmallest(2).index) == ["constant", "noise"]
    display = mk.plotting.ImportanceDisplay.from_estimator(machine, most=3)
    labels = [label.get_text() for label in display.ax_.get_yticklabels()]
    assert labels == list(importances.nlargest(3).index)


@pytest.mark.parametrize("n_rows", [300, 1100])
def test_learned_machine_probabilities_are_calibrated(n_rows):
    X, y, _ = make_blob_data(5000, n_classes=4)
    machine = LearnedKernelMachine().fit(X[:n_rows], y[:n_rows])
    probabilities = machine.predict_proba(X[n_rows:])
    assert_array_equal(probabilities.argmax(axis=1), machine.predict(X[n_rows:]))
    assert probabilities.max(axis=1).mean() == pytest.approx(
        machine.score(X[n_rows:], y[n_rows:]), abs=0.04
    )


def test_learned_machine_respects_class_and_sample_weights(random):
    X = random.normal(size=(3000, 3))
    y = X[:, 0] + random.normal(size=3000) > 2
    unweighted_recall, balanced_recall = (
        recall_score(
            y[500:], LearnedKernelMachine(class_weight=w).fit(X[:500], y[:500]).predict(X[500:])
        )
        for w in (None, "balanced")
    )
    assert balanced_recall > max(0.65, unweighted_recall + 0.2)
    is_uncorrupted = np.arange(300) % 2 == 0
    machine = make_regressor().fit(
        X[:300], X[:300, 0] + 3 * ~is_uncorrupted, np.where(is_uncorrupted, 1, 1e-4)
    )
    assert machine.score(X[300:], X[300:, 0]) > 0.95


@pytest.mark.parametrize("case", ["50 rows", "noise", "noisy labels", "wide", "one of a class"])
def test_learned_machine_does_not_overfit_relative_to_fixed_kernel(case):
    loss_ratios = []
    for seed in range(1 if case == "wide" else 3):
        random = np.random.default_rng(seed)
        training_count = 50 if case == "50 rows" else 150
        X, y = make_friedman1(
            training_count + 1000, 2000 if case == "wide" else 10, noise=1, random_state=seed
        )
        y = {
            "noise": random.normal(size=len(y)),
            "noisy labels": random.integers(2, size=len(y)),
            "one of a class": np.r_[2, y[1:] > 14],
        }.get(case, y)
        task = "regression" if y.dtype == float else None
        losses = []
        for model in LearnedKernelMachine(task=task), KernelMachineCV(task=task):
            model.fit(X[:training_count], y[:training_count])
            if task:
                losses.append(
                    root_mean_squared_error(
                        y[training_count:], model.predict(X[training_count:])
                    )
                )
            else:
                losses.append(
                    log_loss(
                        y[training_count:],
                        model.predict_proba(X[training_count:]),
                        labels=model.classes_,
                    )
                )
        loss_ratios.append(losses[0] / losses[1])
    assert np.mean(loss_ratios) < 1.03


@pytest.mark.usefixtures("small_regions")
def test_local_models_are_accurate_continuous_and_serializable(tmp_path):
    X, y = make_friedman1(3000, 6, noise=1, random_state=0)
    machine = make_regressor().fit(X[:1500], y[:1500])
    assert len(machine._model.expansion.components[1].region_rows) == 8
    assert machine.score(X[1500:], y[1500:]) > 0.94
    lower, upper = machine.predict_interval(X[1500:])
    assert 0.86 < np.mean((lower <= y[1500:]) & (y[1500:] <= upper)) < 0.94
    # On lines that cross regions, a discontinuity would not decrease with the grid spacing.
    for start, stop in X[:6].reshape(3, 2, -1):
        max_differences = [
            abs(np.diff(machine.predict(np.linspace(start, stop, n)))).max()
            for n in (300, 6000)
        ]
        assert max_differences[1] < max_differences[0] / 8
    mk.save(machine, tmp_path / "model.mlk")
    assert_array_equal(mk.load(tmp_path / "model.mlk").predict(X), machine.predict(X))


@pytest.mark.usefixtures("small_regions")
def test_local_models_fit_data_with_few_distinct_rows(random):
    X = random.integers(2, size=(3000, 2))
    y = np.where(X[:, 0] == X[:, 1], "same", "not")
    y[::10] = "other"
    assert LearnedKernelMachine().fit(X, y).score(X, y) == pytest.approx(0.9)


def test_learned_machine_stays_within_max_memory(monkeypatch):
    monkeypatch.setattr("mlkernel._learning.fitting.METRIC_ITERATION_COUNT", 3)
    X, y = make_friedman1(6000, random_state=0)
    machine = make_regressor(max_memory="100MB").fit(X[:1000], y[:1000])
    assert measure_peak_memory(lambda: machine.fit(X, y))[0] < 100e6
    with pytest.raises(MemoryError, match="Raise max_memory"):
        machine.fit(np.broadcast_to(X[0], (10**6, 10)), np.arange(1e6))


def test_learned_machine_depends_on_seed_but_not_threads_or_row_order():
    X, _, y = make_blob_data(150)
    expected = make_regressor().fit(X, y).predict(X)
    assert_allclose(
        make_regressor(n_jobs=1).fit(X[::-1], y[::-1]).predict(X), expected, atol=1e-4
    )
    assert abs(make_regressor(random_state=1).fit(X, y).predict(X) - expected).max() > 1e-3


@pytest.mark.filterwarnings("ignore:Ignoring 1 of the values of y")
def test_learned_machine_fits_wide_sparse_data_with_target_outlier(random):
    X = sparse.random_array((400, 3000), density=0.005, random_state=random, format="lil")
    X[:, 2500] = y = random.random(400) + 1
    X = X.tocsr()
    y[0] = -9999
    machine = make_regressor().fit(X[:200], y[:200])
    assert machine.feature_importances_.argmax() == 2500
    assert root_mean_squared_error(y[200:], machine.predict(X[200:])) < 0.15


def test_interrupted_fit_preserves_previous_model(monkeypatch, capsys):
    X, y, _ = make_blob_data(60)
    machine = LearnedKernelMachine(verbose=True).fit(X, y)
    assert "Learning: 100%" in capsys.readouterr().err
    expected = machine.predict_proba(X)

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("mlkernel._learning.optimizer.compute_metric_gradient", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        machine.fit(X[:, :3], y + 1)
    assert_array_equal(machine.predict_proba(X), expected)


@pytest.mark.usefixtures("reduced_optimizer_steps")
def test_learned_machine_finds_informative_columns_in_wide_data(random):
    X = random.normal(size=(700, 1000))
    y = 2 * np.sin(X[:, 0]) + X[:, 1] ** 2 + 2 * (X[:, 2] > 0) + X[:, 3] + abs(X[:, 4])
    assert make_regressor().fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.84
    labels = random.random(700) < 0.5
    X[:, 5:8] += 2.5 * labels[:, None]
    assert LearnedKernelMachine().fit(X[:120], labels[:120]).score(X[120:], labels[120:]) > 0.95


def test_learned_machine_uses_every_sparse_column(random, monkeypatch, tmp_path):
    monkeypatch.setattr("mlkernel._learning.cross_fitting.MEMBER_ITERATION_COUNT", 2)
    monkeypatch.setattr("mlkernel._learning.columns.MAX_SPARSE_COLUMN_COUNT", 210)
    X = sparse.random_array((1400, 300), density=0.1, random_state=random, format="csr")
    coefficients = random.normal(size=300)
    y = X @ coefficients + 0.2 * random.normal(size=1400)
    machine = make_regressor().fit(X[:1000], y[:1000])
    expected = Ridge().fit(X[:1000], y[:1000]).score(X[1000:], y[1000:])
    assert machine.score(X[1000:], y[1000:]) > expected - 0.005
    assert np.corrcoef(machine.feature_importances_, coefficients**2)[0, 1] > 0.8
    mk.save(machine, tmp_path / "model.mlk")
    assert_array_equal(mk.load(tmp_path / "model.mlk").predict(X[:9]), machine.predict(X[:9]))


@pytest.mark.usefixtures("reduced_optimizer_steps")
@pytest.mark.parametrize("kind", ["rare flag", "many levels"])
def test_feature_importances_approximate_permutation_importances(random, kind):
    X = pd.DataFrame(random.normal(size=(6000, 2)), columns=["signal", "noise"])
    if kind == "rare flag":
        X["key"] = np.arange(6000) % 200 == 0
        effects = 22 * X.key
    else:
        levels = random.integers(1000, size=6000)
        X["key"] = [f"k{level}" for level in levels]
        effects = random.normal(size=1000)[levels]
    y = X.signal + effects + 0.3 * random.normal(size=6000)
    machine = make_regressor().fit(X[:3000], y[:3000])
    expected = permutation_importance(machine, X[3000:], y[3000:], n_repeats=1, random_state=0)
    expected = expected.importances_mean
    assert_allclose(machine.feature_importances_, expected / expected.sum(), atol=0.12)


def test_learned_machine_raises_memory_error_for_too_many_classes():
    X = np.zeros((20_000, 10))
    y = np.arange(20_000) % 500
    with pytest.raises(MemoryError, match="20,000 rows of 500 classes"):
        LearnedKernelMachine(task="classification", max_memory="350MB").fit(X, y)
