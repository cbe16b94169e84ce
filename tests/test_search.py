"""Test KernelMachineCV against GridSearchCV and explicit refits, and test its plots."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Erf, make_blob_data, make_sales_table
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer, make_scorer, r2_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
    cross_validate,
)
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlkernel import (
    Affine,
    KernelMachine,
    KernelMachineCV,
    MultilayerKernel,
    Normalize,
    Residual,
)
from mlkernel.plotting import AngleDisplay, DepthDisplay

SOLVER_TASK_SETTINGS = [
    dict(solver=s, task=t) for s in ("svm", "ridge") for t in (None, "regression")
]
# Unsorted stacks, with one duplicate and common prefixes that diverge at several depths.
STACKS = [
    [1, 1, 2],
    [1],
    [1, Residual([Erf()]), 1],
    [Affine(), 1],
    [1, 1],
    [1, 2],
    [1],
    [1, 1, 2, 1],
]


def assert_matches_grid_search(
    X, y, layers, cv, scoring=None, fit=None, refit=True, **settings
):
    Cs = [3.0, 0.1]
    fit = fit or {}
    common_settings = dict(cv=cv, scoring=scoring, refit=refit)
    actual_search = KernelMachineCV(layers, Cs=Cs, **common_settings, **settings).fit(
        X, y, **fit
    )
    expected_search = GridSearchCV(
        KernelMachine(**settings), {"layers": layers, "C": Cs}, **common_settings
    )
    expected_search.fit(X, y, **fit)
    assert list(actual_search.cv_results_) == list(expected_search.cv_results_)
    assert actual_search.cv_results_["params"] == expected_search.cv_results_["params"]
    for name in expected_search.cv_results_:
        if "_test_" in name and not name.startswith("rank"):
            assert_allclose(
                actual_search.cv_results_[name], expected_search.cv_results_[name], atol=1e-4
            )
    if scoring or not settings.get("class_weight"):
        assert actual_search.best_score_ == pytest.approx(expected_search.best_score_, abs=1e-4)
    if scoring:
        assert actual_search.best_params_ == expected_search.best_params_
        assert_array_equal(actual_search.predict(X), expected_search.predict(X))


@parametrize_with_checks(
    [KernelMachineCV([[1, 0]], Cs=[1, 10], **pair) for pair in SOLVER_TASK_SETTINGS]
)
def test_search_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver_task", SOLVER_TASK_SETTINGS, ids=str)
@pytest.mark.parametrize(("ntk", "scale"), [(False, False), (True, False), (False, True)])
@pytest.mark.usefixtures("small_tiles")
def test_search_scores_match_grid_search(solver_task, ntk, scale):
    X, labels, values = make_blob_data(100)
    assert_matches_grid_search(
        X / 3,
        values if solver_task["task"] else labels,
        STACKS,
        3,
        ntk=ntk,
        scale=scale,
        **solver_task,
    )


@pytest.mark.parametrize("solver", ["svm", "ridge"])
@pytest.mark.parametrize(
    "options",
    [
        dict(cv=TimeSeriesSplit(3)),
        dict(cv=ShuffleSplit(3, random_state=0), scoring="f1_macro"),
        dict(cv=GroupKFold(3), fit=dict(groups=np.arange(120) % 7)),
        dict(cv=3, class_weight="balanced"),
        dict(cv=KFold(3), class_weight={0: 1, 1: 1, 2: 3.0}),
        dict(cv=[(np.r_[0:120, 0:9], np.arange(50))]),
        dict(cv=3, scoring=lambda model, X, y: model.decision_function(X).std()),
        dict(cv=3, scoring=lambda model, X, y: model.score(X[3:9], y[3:9])),
        dict(cv=3, scoring=lambda model, X, y: model.score(X * 2, y) + len(model.support_)),
        dict(cv=3, scoring=["accuracy", "f1_macro"], refit="f1_macro"),
        dict(cv=3, scoring=lambda model, X, y: {"a": model.score(X, y), "b": 1}, refit="a"),
        dict(cv=3, scoring="accuracy", fit=dict(sample_weight=np.arange(120) % 4 / 9)),
    ],
    ids=range(12),
)
@pytest.mark.parametrize("scale", [False, True])
def test_search_matches_grid_search_for_splitters_and_scorers(solver, options, scale):
    if "sample_weight" in options.get("fit", {}):
        pytest.importorskip(
            "sklearn", "1.7", "GridSearchCV does not pass sample_weight to scorers before 1.7"
        )
    X, y, _ = make_blob_data(120)
    y[:80] = np.minimum(y[:80], 1)  # class 2 is absent from some training folds
    assert_matches_grid_search(
        sparse.csr_array(X), y, [[0], [1]], solver=solver, scale=scale, **options
    )


@pytest.mark.parametrize("solver", ["svm", "ridge"])
def test_fold_preprocessing_excludes_test_rows(solver):
    X, y = make_sales_table(200)
    X = X.assign(time=np.arange(200), batch=[f"b{row // 7}" for row in range(200)])

    def score_open_rows(model, X, y):
        return model.score(X[X["open"]], y[X["open"]])

    for scoring in None, score_open_rows:
        settings = dict(solver=solver, task="regression")
        assert_matches_grid_search(
            X, y + X.time / 50, [[1]], TimeSeriesSplit(3), scoring, **settings
        )


@pytest.mark.parametrize(
    "scoring", ["neg_max_error", make_scorer(lambda y, z: -abs(y - z).sum())]
)
def test_search_warns_when_scorer_lacks_sample_weight(scoring):
    X, _, y = make_blob_data(60)
    fit_params = dict(sample_weight=1 + np.arange(60) % 3)
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        assert_matches_grid_search(X, y, [[1]], 3, scoring, fit_params, task="regression")


def test_search_metadata_routing_matches_grid_search():
    X, y, _ = make_blob_data(90)
    metadata = dict(groups=np.arange(90) % 9, sample_weight=1.0 + np.arange(90) % 4)
    with config_context(enable_metadata_routing=True):
        scorer = get_scorer("accuracy").set_score_request(sample_weight=True)
        common_settings = dict(cv=GroupKFold(3), scoring=scorer)
        actual_search = KernelMachineCV([[1]], Cs=[0.1, 1], **common_settings).set_fit_request(
            sample_weight=True
        )
        machine = KernelMachine([1]).set_fit_request(sample_weight=True)
        expected_search = GridSearchCV(machine, {"C": [0.1, 1]}, **common_settings)
        results = [
            cross_validate(
                search, X, y, params=metadata, return_estimator=True, **common_settings
            )
            for search in (actual_search, expected_search)
        ]
    assert_allclose(results[0]["test_score"], results[1]["test_score"])
    assert_allclose(
        *[[search.best_score_ for search in result["estimator"]] for result in results]
    )
    with pytest.raises(TypeError, match="enable_metadata_routing"):
        actual_search.fit(X, y, other=1)


def test_search_refit_accepts_callable_or_false():
    X, y, _ = make_blob_data(60)
    search = KernelMachineCV([[1]], Cs=[1, 2, 3], refit=lambda results: 1).fit(X, y)
    assert search.best_estimator_.C == 2
    search.set_params(refit=False, scoring=["accuracy", "f1_macro"]).fit(X, y)
    assert not hasattr(search, "best_params_")
    with pytest.raises(NotFittedError, match="refit=False"):
        search.predict(X)


@pytest.mark.parametrize("random_state", [None, np.random.RandomState(0)])
def test_search_candidates_use_same_landmarks(random_state):
    X, _, y = make_blob_data(200)
    search = KernelMachineCV([[1], [1, Normalize()]], Cs=[1, 1 + 1e-9], n_landmarks=9)
    search.set_params(task="regression", random_state=random_state).fit(X, y)
    assert np.ptp(search.cv_results_["mean_test_score"]) < 1e-6


@pytest.mark.parametrize("max_memory", ["20MB", "4MB"])
def test_search_folds_and_scores_are_independent_of_max_memory(max_memory):
    X, _, y = make_blob_data(320)
    search = KernelMachineCV([[1]], Cs=[1], solver="ridge", task="regression")
    expected = search.fit(X, y).best_score_
    search.set_params(max_memory=max_memory).fit(X, y)
    assert (search.n_splits_, search.best_score_) == (1, pytest.approx(expected, abs=1e-5))


@pytest.mark.parametrize("solver_task", SOLVER_TASK_SETTINGS, ids=str)
def test_search_scores_are_unchanged_without_shared_gram(solver_task):
    X, labels, values = make_blob_data(120)
    y = values if solver_task["task"] else labels
    search = KernelMachineCV([[0], [1]], cv=3, **solver_task)
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlkernel._solvers.svm.solver.MAX_SHARED_ROWS", 0)
        patch.setattr("mlkernel._solvers.ridge.solver.MAX_SHARED_ROWS", 0)
        assert_allclose(search.fit(X, y).cv_results_["mean_test_score"], expected, atol=1e-5)


def test_leave_one_out_scores_match_explicit_refits(random):
    X, _, y = make_blob_data(40)
    y = np.c_[y + 5, X[:, 1] ** 2]
    weights = random.uniform(0.5, 3, 40)
    settings = dict(solver="ridge", task="regression", scale=False)
    search = KernelMachineCV([[1], [0, 2]], Cs=[0.1, 100], **settings).fit(X, y, weights)
    assert search.n_splits_ == 1
    for parameters, score in zip(
        *map(search.cv_results_.get, ["params", "mean_test_score"]), strict=True
    ):
        machine = KernelMachine(**parameters, **settings)
        predicted = cross_val_predict(
            machine, X, y, cv=LeaveOneOut(), params={"sample_weight": weights}
        )
        assert score == pytest.approx(r2_score(y, predicted, sample_weight=weights), abs=1e-9)


@pytest.mark.parametrize("solver_task", SOLVER_TASK_SETTINGS, ids=str)
def test_fold_predictions_are_independent_of_held_out_labels(solver_task):
    X, y, _ = make_blob_data(90)
    predictions = []

    def record_predictions(model, X, y):
        predictions.append(model.predict(X) if solver_task["task"] else model.predict_proba(X))
        return 0.0

    class_weight = None if solver_task["task"] else "balanced"
    split = [(np.arange(60), np.arange(60, 90))]
    search = KernelMachineCV(
        [[1]],
        Cs=[1],
        cv=split,
        scoring=record_predictions,
        class_weight=class_weight,
        **solver_task,
    )
    search.fit(X, y).fit(X, np.r_[y[:60], np.zeros(30, int)])
    assert_allclose(*predictions, atol=1e-9)


def test_search_peak_memory_is_independent_of_candidate_count():
    X, y, _ = make_blob_data(600)
    peak_bytes = []
    for depth in (2, 2, 12):
        tracemalloc.start()
        KernelMachineCV([[1] * d for d in range(1, depth + 1)], Cs=[1], n_jobs=1).fit(X, y)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.2 * peak_bytes[1]


@pytest.mark.parametrize(
    ("settings", "fit_params", "message"),
    [
        (dict(layers=[1, 2, 1]), {}, "list of candidate stacks"),
        (dict(layers=[[1], [-1]]), {}, "degree"),
        (dict(Cs=10.0), {}, "Cs must be a list"),
        (dict(Cs=[1, -1]), {}, "Cs"),
        (dict(scoring=["accuracy", "f1"]), {}, "refit must name one"),
        (dict(scoring=lambda *_: np.nan), {}, "finite score"),
        (dict(cv=KFold(2)), {}, "fold 0.*1 class"),
        (dict(cv=3), dict(groups=np.arange(20)), "GroupKFold"),
    ],
)
def test_search_rejects_invalid_parameters(settings, fit_params, message):
    with pytest.raises(ValueError, match=message):
        KernelMachineCV(**settings).fit(
            make_blob_data(20)[0], np.arange(20) // 10, **fit_params
        )


def test_search_reports_progress_and_preserves_feature_names(capsys):
    X, y, _ = make_blob_data(60)
    search = KernelMachineCV(verbose=True).fit(pd.DataFrame(X, columns=list("abcdef")), y)
    assert "Searching: 100%" in capsys.readouterr().err
    assert search.best_estimator_.feature_names_in_.tolist() == list("abcdef")
    assert len(pd.DataFrame(search.cv_results_)) == 2 * len(search.layers) * len(search.Cs)


def test_depth_display_plots_best_score_per_depth():
    pytest.importorskip("matplotlib")
    X, y, _ = make_blob_data(60)
    stacks = [[degree] + [1] * extra_depth for degree in (0, 1) for extra_depth in (2, 0, 1)]
    search = KernelMachineCV(stacks, Cs=[0.01, 1]).fit(X, y)
    display = DepthDisplay.from_search(search)
    assert list(display.curves) == ["degree 0, then 1", "degree 1"]
    best_scores = search.cv_results_["mean_test_score"].reshape(2, 6).max(axis=0)
    assert_allclose(display.curves["degree 1"][:, :2], np.c_[[1, 2, 3], best_scores[[4, 5, 3]]])
    grid_search = GridSearchCV(clone(search.best_estimator_), {"layers": stacks}, cv=2).fit(
        X, y
    )
    assert DepthDisplay.from_search(grid_search, ax=display.ax_).figure_ is display.figure_


def test_depth_display_separates_curves_by_stack_and_parameters():
    pytest.importorskip("matplotlib")
    X, y, _ = make_blob_data(60)
    block = [Affine(), 1]
    stacks = [[2, 2, 0], [2, 0, 0], block, block * 2]
    grid = {"layers": stacks, "solver": ["svm", "ridge"], "C": [1, 10]}
    metrics = ["accuracy", "f1_macro"]
    search = GridSearchCV(KernelMachine(), grid, cv=2, scoring=metrics, refit="f1_macro").fit(
        X, y
    )
    display = DepthDisplay.from_search(search)
    depths = {
        name: curve[:, 0].tolist() for name, curve in display.curves.items() if "svm" in name
    }
    assert depths == {
        f"{Affine()!r}, then 1; solver='svm'": [1, 2],
        "degree 2, 2, then 0; solver='svm'": [3],
        "degree 2, then 0; solver='svm'": [3],
    }
    assert max(curve[:, 1].max() for curve in display.curves.values()) == search.best_score_
    display.figure_.draw_without_rendering()
    assert not display.ax_.get_legend().get_window_extent().overlaps(display.ax_.bbox)
    assert DepthDisplay.from_search(search, metric="accuracy").metric == "accuracy"
    with pytest.raises(ValueError, match="'accuracy' or 'f1_macro'"):
        DepthDisplay.from_search(search, metric="recall")


def test_angle_display_plots_angles_per_layer():
    pytest.importorskip("matplotlib")
    display = AngleDisplay.from_estimator(MultilayerKernel([0, 1]), np.eye(4))
    assert_allclose(display.angles[:2], [[90] * 5, [60] * 5])
    assert_allclose(display.ax_.lines[0].get_ydata(), display.angles[:, 2])


@pytest.mark.parametrize("has_several_metrics", [False, True])
def test_search_records_nan_and_warns_when_scorer_raises(has_several_metrics):
    X, labels, _ = make_blob_data(90)
    y = labels > 0

    def compute_score_or_raise(machine, X_test, y_test):
        if (X_test == X[0]).all(axis=1).any():
            raise ZeroDivisionError("in the first fold")
        score = machine.score(X_test, y_test)
        return {"score": score, "other": 0} if has_several_metrics else score

    search = KernelMachineCV(
        [[1]], Cs=[1e-9, 1], cv=3, solver="ridge", scoring=compute_score_or_raise
    )
    with pytest.warns(UserWarning, match="Scoring failed.*in the first fold"):
        search.set_params(refit="score" if has_several_metrics else True).fit(X, y)
    assert np.isnan(search.cv_results_["split0_test_score"]).all()
    assert np.isfinite(search.cv_results_["split1_test_score"]).all()
    assert search.best_params_["C"] == 1
