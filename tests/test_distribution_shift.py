"""Intervals and probabilities for rows outside the training distribution."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_validate
from sklearn.pipeline import make_pipeline

import mlkernel as mk
from mlkernel._inputs.targets import encode_targets
from mlkernel._machine.near_duplicates import find_duplicates
from mlkernel._runtime.runtime import open_runtime

pytestmark = pytest.mark.usefixtures("reduced_optimizer_steps")


def make_learned_machine(**parameters):
    return mk.LearnedKernelMachine(**{"task": "regression"} | parameters)


def make_search(**parameters):
    return mk.KernelMachineCV(
        [[1], [0]], Cs=[0.25, 4, 64], **{"task": "regression"} | parameters
    )


def compute_coverage(model, X, y, coverage=0.9):
    lower, upper = model.predict_interval(X, coverage)
    return np.mean((lower <= y) & (y <= upper))


def make_rows(random, row_count):
    X = random.normal(size=(row_count, 4))
    signal = np.sin(X[:, 0]) + X[:, 1]
    y = signal + 0.5 * random.normal(size=row_count)
    return X, y, random.random(row_count) < expit(2 * signal)


def make_subjects(random, subject_count):
    """Return X, y and groups: 10 rows per subject, with an unobserved subject effect in y."""
    groups = np.arange(subject_count).repeat(10)
    subject_features = random.normal(size=(subject_count, 5))
    doses = random.normal(size=len(groups))
    y = (subject_features[:, 0] + random.normal(size=subject_count))[groups] + doses
    return np.c_[subject_features[groups], doses], y + 0.25 * random.normal(size=len(y)), groups


@pytest.mark.parametrize("make_model", [make_learned_machine, make_search])
def test_calibration_groups_duplicates_that_differ_in_row_id(random, make_model):
    X, y, labels = make_rows(random, 1800)
    rows = random.permutation(np.arange(300).repeat(3))
    X_repeated = np.c_[X[rows], :900]
    X_test = np.c_[X[300:], 900:2400]
    assert (
        0.85 < compute_coverage(make_model().fit(X_repeated, y[rows]), X_test, y[300:]) < 0.94
    )
    expected = make_model(task=None).fit(X[:300], labels[:300]).predict_proba(X[300:])
    actual = make_model(task=None).fit(X_repeated, labels[rows]).predict_proba(X_test)
    assert log_loss(labels[300:], actual) < log_loss(labels[300:], expected) + 0.03


@pytest.mark.parametrize("difference", ["load date", "jitter"])
def test_intervals_keep_coverage_with_near_duplicate_real_rows(
    data_directory, random, difference
):
    X = pd.read_csv(data_directory / "tables/california.csv.gz").sample(frac=1, random_state=0)
    y = X.pop("target").to_numpy()
    X_repeated = pd.concat([X[:1000]] * 2)
    X_test = X[1000:3000]
    if difference == "jitter":
        numeric_frame = X.select_dtypes("number")
        X_repeated[numeric_frame.columns] += (
            0.01 * numeric_frame.std().to_numpy() * random.normal(size=(2000, 8))
        )
    else:
        X_repeated = X_repeated.assign(
            loaded=pd.to_datetime(["2024-01", "2024-02"]).repeat(1000)
        )
        X_test = X_test.assign(loaded=pd.Timestamp("2024-03"))
    model = make_learned_machine().fit(X_repeated, np.tile(y[:1000], 2))
    assert 0.85 < compute_coverage(model, X_test, y[1000:3000]) < 0.94


@pytest.mark.parametrize("seed", range(8))
def test_find_duplicates_groups_only_repeated_rows(seed):
    random = np.random.default_rng(seed)
    X, y, labels = make_rows(random, 200)
    rows = random.permutation(np.arange(200).repeat(random.integers(1, 5, 200)))
    jittered = X[rows] + random.choice([0, 0.002]) * random.normal(size=(len(rows), 4))
    task, y = ("regression", y) if seed % 2 else ("classification", labels)
    targets = encode_targets(y[rows], np.ones(len(rows)), task, None)
    X_without_id, representatives = find_duplicates(
        np.c_[jittered, : len(rows)], targets, open_runtime()
    )
    assert_array_equal(rows[representatives], rows)
    assert len(set(representatives)) < 205
    assert_array_equal(X_without_id, np.c_[jittered, np.zeros(len(rows))])


@pytest.mark.parametrize("column_count", [1, 2, 5])
@pytest.mark.parametrize("replicate_count", [1, 3])
def test_find_duplicates_keeps_close_rows_and_replicates(random, column_count, replicate_count):
    X = random.normal(size=(600 // replicate_count, column_count)).repeat(
        replicate_count, axis=0
    )
    y = np.sin(X.sum(axis=1)) + 0.3 * (replicate_count > 1) * random.normal(size=600)
    targets = encode_targets(y, np.ones(600), "regression", None)
    assert_array_equal(find_duplicates(X, targets, open_runtime())[1], np.arange(600))


def test_intervals_widen_for_new_subjects_only(random):
    X, y, _ = make_subjects(random, 400)
    is_training = (np.arange(4000) < 1400) & (np.arange(4000) % 10 > 1)
    is_known = (np.arange(4000) < 1400) & ~is_training
    model = make_learned_machine().fit(X[is_training], y[is_training])
    assert compute_coverage(model, X[1400:], y[1400:]) > 0.8
    assert 0.84 < compute_coverage(model, X[is_known], y[is_known]) < 0.96
    known_width, new_width = (
        np.median(np.subtract(*model.predict_interval(rows)[::-1]))
        for rows in (X[is_known], X[1400:])
    )
    assert new_width > 2 * known_width


@pytest.mark.usefixtures("small_regions")
def test_local_models_widen_intervals_for_new_subjects(random):
    X, y, _ = make_subjects(random, 400)
    assert (
        compute_coverage(make_learned_machine().fit(X[:1500], y[:1500]), X[1500:], y[1500:])
        > 0.8
    )


def test_probabilities_lose_confidence_for_new_subjects(random):
    X, _, groups = make_subjects(random, 400)
    labels = (random.random(400) < 0.5)[groups]
    model = make_learned_machine(task=None).fit(X[:1200], labels[:1200])
    assert log_loss(labels[:1200], model.predict_proba(X[:1200])) < 0.1
    probabilities = model.predict_proba(X[1200:])
    assert log_loss(labels[1200:], probabilities) < 0.85
    assert_array_equal(probabilities.argmax(axis=1), model.predict(X[1200:]))


def test_grouped_calibration_keeps_coverage_for_new_subjects(random):
    X, y, groups = make_subjects(random, 400)
    model = make_learned_machine().fit(
        X[:1200], y[:1200], groups=[f"s{k}" for k in groups[:1200]]
    )
    assert 0.86 < compute_coverage(model, X[1200:], y[1200:]) < 0.96


def test_metadata_routing_passes_groups(random):
    X, y, groups = make_subjects(random, 12)
    expected = make_learned_machine(cv=2).fit(X, y, groups=groups).predict_interval(X)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(make_learned_machine(cv=GroupKFold(2))).fit(
            X, y, groups=groups
        )
        results = cross_validate(pipeline, X, y, cv=GroupKFold(2), params={"groups": groups})
    assert_array_equal(pipeline[0].predict_interval(X), expected)
    assert np.isfinite(results["test_score"]).all()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([0, 1], "groups has 2 labels, but X has 4 rows"),
        ([7] * 4, "1 distinct"),
        (["a", None] * 2, "missing"),
    ],
)
def test_learned_machine_rejects_invalid_groups(groups, message):
    with pytest.raises(ValueError, match=message):
        make_learned_machine().fit(np.eye(4), np.arange(4.0), groups=groups)


@pytest.mark.parametrize(
    ("name", "cv"),
    [("hotel_rates", None), ("computers", None), ("computers", TimeSeriesSplit(2))],
)
def test_intervals_keep_coverage_on_chronological_split(data_directory, name, cv):
    X = pd.read_csv(data_directory / f"tables/{name}.csv.gz")  # in chronological order
    X = X[:: len(X) // 2000]
    y = X.pop("target").to_numpy()
    training_count = int(0.7 * len(X))
    model = make_learned_machine(cv=cv).fit(X[:training_count], y[:training_count])
    assert compute_coverage(model, X[training_count:], y[training_count:]) > 0.8


@pytest.mark.parametrize("is_date", [True, False])
def test_learned_machine_extrapolates_linear_trend(random, is_date):
    days = np.arange(1461)
    X = pd.DataFrame({"day": pd.to_datetime(days, unit="D") if is_date else days})
    y = 0.05 * days + random.normal(size=1461)
    model = make_learned_machine().fit(X[:1096], y[:1096])
    assert model.score(X[1096:], y[1096:]) > 0.9
    assert 0.85 < compute_coverage(model, X[1096:], y[1096:]) < 0.99
    if not is_date:
        sentinel_rows = pd.DataFrame({"day": [999_999, -1e300]})
        assert_allclose(model.predict(sentinel_rows), [y[1095], y[0]], atol=4)


@pytest.mark.parametrize("make_model", [make_learned_machine, make_search])
def test_intervals_keep_coverage_when_column_becomes_missing(random, make_model):
    X, y, _ = make_rows(random, 1500)
    model = make_model().fit(X[:500], y[:500] + 2 * X[:500, 1])
    X_test = np.where(np.arange(4) == 1, np.nan, X[500:])
    assert 0.85 < compute_coverage(model, X_test, y[500:] + 2 * X[500:, 1]) < 0.96


def test_predict_interval_widens_and_warns_for_unknown_categories(random):
    levels = random.integers(8, size=1000)
    X = pd.DataFrame(
        {"shop": [f"s{k}" for k in levels], "color": random.choice([*"rgb"], 1000)}
    )
    X["x"] = random.normal(size=1000)
    y = levels + X.x + 0.3 * random.normal(size=1000)
    model = make_learned_machine().fit(X[:400], y[:400])
    with pytest.warns(
        UserWarning, match="Most values in column 'shop' of X are unknown"
    ) as records:
        coverage = compute_coverage(model, X[400:].assign(shop="new", color="new"), y[400:])
    assert coverage > 0.85
    assert len(records) == 1


def test_intervals_reach_nominal_coverage_with_twelve_rows():
    coverages = []
    for random in map(np.random.default_rng, range(25)):
        X = random.normal(size=(212, 2))
        y = X[:, 0] + 0.5 * random.normal(size=212)
        coverages.append(
            compute_coverage(make_learned_machine().fit(X[:12], y[:12]), X[12:], y[12:], 0.95)
        )
    assert 0.92 < np.mean(coverages) < 0.98


@pytest.mark.parametrize("has_outlier", [False, True])
def test_ridge_std_increases_beyond_clipping_limits(random, has_outlier):
    X = np.r_[random.random(99), -9999 if has_outlier else 0][:, None]
    model = mk.KernelMachine(solver="ridge", task="regression").fit(
        X, np.sin(3 * X[:, 0].clip(0))
    )
    X_test = np.array([[0.5], [1.5], [3], [1000]])
    stds = model.predict(X_test, return_std=True)[1]
    covariances = model.predict(X_test, return_cov=True)[1]
    assert (np.diff(stds) > 0).all()
    assert_allclose(covariances.diagonal(), stds**2)
    assert np.linalg.eigvalsh(covariances / np.outer(stds, stds)).min() > 0.01
