"""LearnedKernelMachine on raw tables, compared with boosting and xRFM on the same cores."""

from functools import partial

import numpy as np
from harness import (
    is_installed,
    main,
    measure_peak_memory,
    measure_seconds,
    report_target_status,
)
from peers import BoostingBaseline, XrfmBaseline, load_raw_tables
from scipy.stats import gmean, loguniform
from sklearn.datasets import make_friedman1
from sklearn.model_selection import ParameterSampler

from mlkernel import LearnedKernelMachine, datasets

LARGE_TABLES = ["california", "hotel_rates", "mine_injuries", "pol"]
LARGE_TABLES += ["adult", "electricity", "letter", "belgian_claims"]
TUNING_TABLES = ["computers", "kin8nm", "power_plant", "electricity", "phoneme", "pol"]

MODEL_FACTORIES = {
    "catboost": partial(BoostingBaseline, "catboost"),
    "mlkernel": lambda task: LearnedKernelMachine(task=task),
    "no layers": lambda task: LearnedKernelMachine([], task=task),
    "lightgbm": partial(BoostingBaseline, "lightgbm"),
    "xrfm": XrfmBaseline,
}


def compare_models(data_directory, n_train, model_names, table_names=None):
    """Print losses and times relative to the first model; return the second model's ratios."""
    model_names = [
        name for name in model_names if name in ("mlkernel", "no layers") or is_installed(name)
    ]
    for table in load_raw_tables(data_directory, 1200, ["computers", "phoneme"]):
        for name in model_names:
            table.compute_test_loss(MODEL_FACTORIES[name](table.task).fit(table.X, table.y))
    print(f"  {'':16}{model_names[0]:>20}" + "".join(f"{name:>16}" for name in model_names[1:]))
    ratios = []
    for table in load_raw_tables(data_directory, n_train, table_names):

        def fit_and_evaluate(name, table=table):
            return table.compute_test_loss(
                MODEL_FACTORIES[name](table.task).fit(table.X, table.y)
            )

        measurements = np.array(
            [
                measure_seconds(partial(fit_and_evaluate, name), 1, False)[::-1]
                for name in model_names
            ]
        )
        ratios.append(measurements[1:] / measurements[0])
        print_ratio_row(table.name, "{:12.4g} {:5.1f} s".format(*measurements[0]), ratios[-1])
    print_ratio_row("geometric mean", "", gmean(ratios))
    loss_ratios, time_ratios = np.array(ratios)[:, 0].T
    print(
        f"  {model_names[1]}: lower loss on {np.sum(loss_ratios < 1)}, "
        f"max ratio {loss_ratios.max():.3f}"
    )
    return loss_ratios, time_ratios


def print_ratio_row(name, baseline_text, ratios):
    print(
        f"  {name:16}{baseline_text:>20}"
        + "".join(f"{loss_ratio:9.3f} {time_ratio:5.2f}t" for loss_ratio, time_ratio in ratios),
        flush=True,
    )


def compare_3000_rows(data_directory):
    loss_ratios, time_ratios = compare_models(
        data_directory, 3000, ["catboost", "mlkernel", "no layers", "lightgbm"]
    )
    report_target_status("loss", gmean(loss_ratios), max_value=0.88)
    report_target_status("tables with lower loss", np.sum(loss_ratios < 1), min_value=18)
    report_target_status("max loss ratio", loss_ratios.max(), max_value=1.05)
    report_target_status("time", gmean(time_ratios), max_value=0.5)


def compare_300_rows(data_directory):
    loss_ratios, _ = compare_models(
        data_directory, 300, ["catboost", "mlkernel", "no layers", "lightgbm"]
    )
    report_target_status("loss", gmean(loss_ratios), max_value=0.95)


def compare_30000_rows(data_directory):
    loss_ratios, time_ratios = compare_models(
        data_directory, 30_000, ["catboost", "mlkernel", "lightgbm"], LARGE_TABLES
    )
    report_target_status("loss", gmean(loss_ratios), max_value=0.9)
    report_target_status("time", gmean(time_ratios), max_value=0.5)


def compare_xrfm(data_directory):
    compare_models(data_directory, 3000, ["mlkernel", "xrfm"])


def compare_tuned_catboost(data_directory):
    """Tune CatBoost over its defaults and 19 random settings, on a 20% validation split."""
    search_space = dict(
        depth=range(4, 9), learning_rate=loguniform(0.02, 0.2), l2_leaf_reg=loguniform(1, 10)
    )
    loss_ratios = []
    for table in load_raw_tables(data_directory, names=TUNING_TABLES):
        train_count = len(table.y) * 4 // 5
        trials = []
        validation_table = table._replace(
            X_test=table.X[train_count:], y_test=table.y[train_count:]
        )
        for settings in [{}, *ParameterSampler(search_space, 19, random_state=0)]:
            model = BoostingBaseline("catboost", table.task, **settings).fit(
                table.X[:train_count], table.y[:train_count]
            )
            trials.append((validation_table.compute_test_loss(model), len(trials), settings))
        baseline_loss = table.compute_test_loss(
            BoostingBaseline("catboost", table.task, **min(trials)[2]).fit(table.X, table.y)
        )
        loss_ratios.append(
            table.compute_test_loss(
                MODEL_FACTORIES["mlkernel"](table.task).fit(table.X, table.y)
            )
            / baseline_loss
        )
        print(
            f"  {table.name}: tuned {baseline_loss:.4g}; "
            f"mlkernel / tuned {loss_ratios[-1]:.3f}",
            flush=True,
        )
    print(f"  geometric mean {gmean(loss_ratios):.3f}")


def check_noise_columns(data_directory):
    X, y = make_friedman1(6000, 100, noise=1, random_state=7)
    clean_model, noisy_model = (
        MODEL_FACTORIES["mlkernel"]("regression").fit(X[:1000, :column_count], y[:1000])
        for column_count in (5, 100)
    )
    scores = clean_model.score(X[1000:, :5], y[1000:]), noisy_model.score(X[1000:], y[1000:])
    print(
        "  R^2 {:.3f} and {:.3f}; top features".format(*scores),
        np.argsort(-noisy_model.feature_importances_)[:5],
    )
    report_target_status("decrease in R^2", scores[0] - scores[1], max_value=0.02)


def check_mnist_back_rand(data_directory):
    X, y, X_test, y_test = datasets.load_mnist(data_directory)
    X = datasets.add_noise(X[:12_000], random_state=0)
    X_test = datasets.add_noise(X_test, random_state=1)
    model = LearnedKernelMachine()
    elapsed, score = measure_seconds(
        lambda: model.fit(X, y[:12_000]).score(X_test, y_test), 1, False
    )
    report_target_status(f"error, in {elapsed:.0f} s", 100 * (1 - score), max_value=7)


def measure_million_rows(data_directory):
    X, y = make_friedman1(1_010_000, 20, noise=1, random_state=0)
    model = LearnedKernelMachine(task="regression").fit(X[:9000], y[:9000])
    for row_count in 100_000, 1_000_000:
        elapsed, peak_bytes, _ = measure_peak_memory(
            partial(model.fit, X[:row_count], y[:row_count])
        )
        score = model.score(X[-10_000:], y[-10_000:])
        report_target_status(
            f"{row_count:,} rows, {elapsed:.0f} s, R^2 {score:.4f}: GB",
            peak_bytes / 1e9,
            max_value=2,
        )


if __name__ == "__main__":
    main(
        [
            compare_3000_rows,
            compare_300_rows,
            compare_30000_rows,
            compare_xrfm,
            compare_tuned_catboost,
            check_noise_columns,
            check_mnist_back_rand,
            measure_million_rows,
        ]
    )
