"""Robustness of the defaults to extreme targets, distribution shift, wide and raw tables."""

import warnings

import numpy as np
import pandas as pd
from harness import main, report_target_status
from peers import load_raw_tables
from scipy import sparse
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, roc_auc_score

from mlkernel import KernelMachine, KernelMachineCV, LearnedKernelMachine

REPEAT_COUNT = 5


def fit_regressor(X, y, cls=LearnedKernelMachine, **fit_parameters):
    return cls(task="regression").fit(X, y, **fit_parameters)


def compute_coverage(model, X, y, coverage=0.9):
    lower, upper = model.predict_interval(X, coverage)
    return np.mean((lower <= y) & (y <= upper))


def report_mean(description, measure, repeat_count=REPEAT_COUNT, **target):
    """Print the mean of `measure(rng)` over `repeat_count` seeds, and its target status."""
    values = [measure(np.random.default_rng(seed)) for seed in range(repeat_count)]
    report_target_status(
        f"{description} ({min(values):.3f} to {max(values):.3f})", np.mean(values), **target
    )


def read_table(data_directory, name):
    X = pd.read_csv(data_directory / f"tables/{name}.csv.gz")
    return X.drop(columns="target"), X["target"].to_numpy()


def check_outliers(data_directory):
    for row_count, fraction, ratio in (1500, 0.1, 50), (1500, 0.02, 1e6), (7000, 0.5, 50):

        def score_cluster(rng, row_count=row_count, fraction=fraction, ratio=ratio):
            X = pd.DataFrame(rng.normal(size=(2 * row_count, 5))).add_prefix("x")
            X["kind"] = np.where(rng.random(len(X)) < fraction, "large", "small")
            y = (80 + 5 * X.x0 + 2 * rng.normal(size=len(X))) * ratio ** (X.kind == "large")
            return fit_regressor(X[::2], y[::2]).score(X[1::2], y[1::2])

        description = f"R^2, {fraction:.0%} of {row_count} rows times {ratio:g}"
        report_mean(description, score_cluster, min_value=0.98)

    def compare_means(rng):
        X = rng.normal(size=(8000, 5))
        y = (rng.random(8000) < expit(X[:, 0] - 2)) * rng.lognormal(0, 2, 8000)
        return abs(
            fit_regressor(X[:3000], y[:3000]).predict(X[3000:]).mean() / y[:3000].mean() - 1
        )

    report_mean(
        "relative error of the mean, zero-inflated lognormal", compare_means, max_value=0.1
    )
    _, _, X, y, X_test, y_test = next(load_raw_tables(data_directory, 2000, ["ames"]))
    y, y_test = (t * 20 ** (x.Neighborhood == "StoneBr") for x, t in [(X, y), (X_test, y_test)])
    report_target_status(
        "R^2, ames with one neighborhood times 20",
        fit_regressor(X, y).score(X_test, y_test),
        0.89,
    )
    _, _, X, y, X_test, _ = next(load_raw_tables(data_directory, names=["mine_injuries"]))
    report_target_status(
        "minimum predicted count", fit_regressor(X, y).predict(X_test).min(), min_value=0
    )


def check_duplicates(data_directory):
    def make_rows(rng):
        X = rng.normal(size=(3500, 5))
        row_indices = rng.permutation(np.arange(500).repeat(3))
        signal = np.sin(X[:, 0]) + X[:, 1]
        return X, signal, row_indices, np.c_[X[row_indices], :1500], np.c_[X[500:], 1500:4500]

    for cls in LearnedKernelMachine, KernelMachineCV:

        def measure_coverage(rng, cls=cls):
            X, signal, row_indices, X_duplicated, X_test = make_rows(rng)
            y = signal + 0.5 * rng.normal(size=len(X))
            return compute_coverage(
                fit_regressor(X_duplicated, y[row_indices], cls), X_test, y[500:]
            )

        def measure_excess_loss(rng, cls=cls):
            X, signal, row_indices, X_duplicated, X_test = make_rows(rng)
            y = rng.random(len(X)) < expit(2 * signal)
            duplicated_loss = log_loss(
                y[500:], cls().fit(X_duplicated, y[row_indices]).predict_proba(X_test)
            )
            return duplicated_loss - log_loss(
                y[500:], cls().fit(X[:500], y[:500]).predict_proba(X[500:])
            )

        report_mean(f"{cls.__name__}, coverage", measure_coverage, min_value=0.85)
        report_mean(f"{cls.__name__}, added log loss", measure_excess_loss, max_value=0.03)


def check_new_subjects(data_directory):
    for jitter, has_groups in (0, False), (0, True), (0.3, False), (0.3, True):

        def measure_coverage(rng, jitter=jitter, has_groups=has_groups):
            groups = np.arange(420).repeat(10)
            group_features = rng.normal(size=(420, 5))
            X = np.c_[
                group_features[groups] + jitter * rng.normal(size=(4200, 5)),
                rng.normal(size=4200),
            ]
            y = (group_features[:, 0] + rng.normal(size=420))[groups] + X[:, 5]
            y += 0.25 * rng.normal(size=4200)
            model = fit_regressor(
                X[:1200], y[:1200], groups=groups[:1200] if has_groups else None
            )
            return compute_coverage(model, X[1200:], y[1200:])

        description = f"coverage, within-group std {jitter}" + ", with groups" * has_groups
        report_mean(description, measure_coverage, min_value=0.86 if has_groups else 0.8)


def check_forecasts(data_directory):
    for name in "hotel_rates", "computers":
        X, y = read_table(data_directory, name)  # the rows are in chronological order
        train_count = int(0.7 * len(X))
        model = fit_regressor(X[:train_count], y[:train_count])
        report_target_status(
            f"coverage, last 30% of {name}",
            compute_coverage(model, X[train_count:], y[train_count:]),
            0.8,
        )
    X = pd.DataFrame({"day": pd.date_range("2020", periods=1461)})
    y = 0.05 * np.arange(1461) + np.random.default_rng(0).normal(size=1461)
    model = fit_regressor(X[:1096], y[:1096])
    report_target_status(
        "R^2, fourth year of a trend", model.score(X[1096:], y[1096:]), min_value=0.88
    )
    report_target_status(
        "coverage, fourth year", compute_coverage(model, X[1096:], y[1096:]), min_value=0.82
    )


def check_missing_and_few_rows(data_directory):
    def measure_missing_coverage(rng):
        X = rng.normal(size=(3000, 5))
        y = 3 * X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=3000)
        X[1500:, 0] = np.nan
        return compute_coverage(fit_regressor(X[:1500], y[:1500]), X[1500:], y[1500:])

    def measure_small_sample_coverage(rng):
        X = rng.normal(size=(512, 2))
        y = X[:, 0] + 0.5 * rng.normal(size=512)
        return compute_coverage(fit_regressor(X[:12], y[:12]), X[12:], y[12:], 0.95)

    report_mean("coverage, main column missing", measure_missing_coverage, min_value=0.85)
    report_mean("95% coverage, 12 rows", measure_small_sample_coverage, 100, min_value=0.92)


def check_wide_tables(data_directory):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 2000))
    y = X[:, :5] @ [3, 2, 2, 1, 1] + rng.normal(size=1200)
    labels = rng.random(1200) < 0.5
    X_shifted = X + 2.5 * labels[:, None] * (np.arange(2000) < 3)
    X_sparse = sparse.random_array((4000, 620), density=0.05, random_state=rng, format="csr")
    y_sparse = X_sparse @ rng.normal(size=620) + 0.4 * rng.normal(size=4000)
    for rows, targets, train_count, task, baseline in [
        (X[:, :1000], y, 200, "regression", HistGradientBoostingRegressor()),
        (X_shifted, labels, 120, None, HistGradientBoostingClassifier()),
        (X_sparse, y_sparse, 3000, "regression", Ridge()),
    ]:
        actual, expected = (
            model.fit(rows[:train_count], targets[:train_count]).score(
                rows[train_count:], targets[train_count:]
            )
            for model in (LearnedKernelMachine(task=task), baseline)
        )
        description = (
            f"score, {train_count} x {rows.shape[1]}, versus {type(baseline).__name__}"
        )
        report_target_status(description, actual, min_value=round(expected - 0.005, 3))


def check_rare_class(data_directory):
    for row_count in 3000, 30_000:
        _, _, X, y, X_test, y_test = next(
            load_raw_tables(data_directory, row_count, ["belgian_claims"])
        )
        svm_auc, ridge_auc = (
            roc_auc_score(
                y_test, KernelMachine(solver=solver).fit(X, y).decision_function(X_test)
            )
            for solver in ("svm", "ridge")
        )
        description = f"the SVM's AUC on {row_count} rows; ridge has {ridge_auc:.3f}"
        report_target_status(description, svm_auc, min_value=round(ridge_auc - 0.02, 3))


def fit_all_tables(data_directory):
    """Run the README's examples on every single-target table, as `read_csv` returns it."""
    for index_path in sorted(data_directory.glob("*/index.csv")):
        for name, task in pd.read_csv(index_path)[["name", "task"]].values:
            X = pd.read_csv(index_path.with_name(f"{name}.csv.gz")).sample(
                frac=1, random_state=0
            )
            if "target" not in X:
                continue
            y = X.pop("target")
            train_count = int(0.8 * len(X))
            with warnings.catch_warnings(record=True) as records:
                learned = LearnedKernelMachine(task=task).fit(X[:train_count], y[:train_count])
                machine = KernelMachine([1, 2, 1], task=task).fit(
                    X[:train_count][:20_000], y[:train_count][:20_000]
                )
                scores = [
                    model.score(X[train_count:], y[train_count:])
                    for model in (learned, machine)
                ]
                if task == "regression":
                    scores.append(compute_coverage(learned, X[train_count:], y[train_count:]))
                else:
                    scores.append(
                        log_loss(y[train_count:], learned.predict_proba(X[train_count:]))
                    )
            print(f"  {name:22}", *(f"{score:.3f}" for score in scores), flush=True)
            for message in {str(record.message)[:90] for record in records}:
                print(f"    {message}")


if __name__ == "__main__":
    main(
        [
            check_outliers,
            check_duplicates,
            check_new_subjects,
            check_forecasts,
            check_missing_and_few_rows,
            check_wide_tables,
            check_rare_class,
            fit_all_tables,
        ]
    )
