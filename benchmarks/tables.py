"""KernelMachineCV defaults on raw tables: loss, probabilities, intervals and frame encoding."""

from functools import partial

import numpy as np
import pandas as pd
from harness import is_installed, main, measure_seconds, report_target_status, report_time_ratio
from peers import BoostingBaseline, load_raw_tables, make_encoder
from scipy.stats import gmean
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from mlkernel import KernelMachine, KernelMachineCV, LearnedKernelMachine
from mlkernel._inputs.frames import fit_table
from mlkernel._inputs.scaling import fit_scaling


def compare_loss(data_directory):
    if is_installed("catboost"):
        ratios = []
        for table in load_raw_tables(data_directory):
            models = KernelMachineCV(task=table.task), BoostingBaseline("catboost", table.task)
            ratios.append(
                np.divide(
                    *[table.compute_test_loss(model.fit(table.X, table.y)) for model in models]
                )
            )
            print(f"  {table.name}: {ratios[-1]:.3f}")
        report_target_status("loss relative to CatBoost", gmean(ratios), max_value=1.135)


def compare_probabilities(data_directory):
    for table in load_raw_tables(data_directory):
        if table.task == "classification":
            models = (
                KernelMachineCV(),
                make_pipeline(make_encoder(), LogisticRegression(max_iter=1000)),
            )
            losses = [table.compute_test_loss(model.fit(table.X, table.y)) for model in models]
            auc_scores = [
                compute_auc(table.y_test, model.predict_proba(table.X_test)) for model in models
            ]
            report_target_status(
                f"{table.name}: AUC minus logistic regression's",
                np.subtract(*auc_scores),
                min_value=-0.01,
            )
            report_target_status(
                f"{table.name}: log loss ratio", np.divide(*losses), max_value=1.02
            )


def compute_auc(y, class_probabilities):
    return roc_auc_score(
        y,
        class_probabilities[:, 1] if class_probabilities.shape[1] == 2 else class_probabilities,
        multi_class="ovr",
    )


def compute_interval_score(y, lower, upper):
    return np.mean(upper - lower + 20 * (np.maximum(lower - y, 0) + np.maximum(y - upper, 0)))


def compare_intervals(data_directory):
    ratios = {KernelMachineCV: [], LearnedKernelMachine: []}
    for name, task, X, y, X_test, y_test in load_raw_tables(data_directory):
        if task == "regression":
            quantile_models = [
                HistGradientBoostingRegressor(loss="quantile", quantile=q) for q in (0.05, 0.95)
            ]
            baseline_bounds = [
                make_pipeline(make_encoder(), quantile_model).fit(X, y).predict(X_test)
                for quantile_model in quantile_models
            ]
            for cls, score_ratios in ratios.items():
                model = cls(task=task).fit(X, y)
                lower, upper = model.predict_interval(X_test)
                row_order = model.predict(X_test).argsort()
                is_covered = ((lower <= y_test) & (y_test <= upper))[row_order]
                min_coverage = min(
                    quintile.mean() for quintile in np.array_split(is_covered, 5)
                )
                score = compute_interval_score(y_test, lower, upper)
                score_ratios.append(score / compute_interval_score(y_test, *baseline_bounds))
                label = f"{name}, {cls.__name__}"
                print(f"  {label}: score {score:.4g}, {score_ratios[-1]:.2f} of boosting's")
                report_target_status(
                    f"{label}: coverage", is_covered.mean(), min_value=0.87, max_value=0.93
                )
                report_target_status(f"{label}: worst quintile", min_coverage, min_value=0.84)
    for cls, score_ratios in ratios.items():
        report_target_status(
            f"{cls.__name__}: interval score relative to boosting",
            gmean(score_ratios),
            max_value=1,
        )


def encode_frame(frame):
    weights = np.ones(len(frame))
    table, _ = fit_table(frame, weights, np.inf)
    return fit_scaling(table, weights).transform(table, slice(None), "float64")


def time_data_frames(data_directory):
    import polars as pl

    for name, _, X, *_ in load_raw_tables(data_directory, 30_000, ["adult", "ames", "spam"]):
        encoder_seconds = measure_seconds(partial(make_encoder().fit_transform, X))[0]
        y = np.arange(2000.0) % 7
        categorical_columns = X.select_dtypes(exclude="number").columns
        baseline = HistGradientBoostingRegressor(early_stopping=False)
        X_categorical = X[:2000].astype(dict.fromkeys(categorical_columns, "category"))
        single_row_seconds = measure_seconds(
            partial(baseline.fit(X_categorical, y).predict, X_categorical[:1]), 30
        )[0]
        for frame in (
            X,
            pl.DataFrame({k: v.replace({np.nan: None}).tolist() for k, v in X.items()}),
        ):
            library = "pandas" if isinstance(frame, pd.DataFrame) else "polars"
            report_time_ratio(
                f"{name}, {library}",
                measure_seconds(partial(encode_frame, frame))[0],
                "ColumnTransformer",
                encoder_seconds,
                1,
            )
            machine = KernelMachine(task="regression").fit(frame[:2000], y)
            report_time_ratio(
                "  one row",
                measure_seconds(partial(machine.predict, frame[:1]), 30)[0],
                "boosting",
                single_row_seconds,
                1,
            )


if __name__ == "__main__":
    main([compare_loss, compare_probabilities, compare_intervals, time_data_frames])
