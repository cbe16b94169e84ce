"""Accuracy of the defaults on unscaled data, compared with standardized and tuned baselines."""

import time
import warnings

import numpy as np
from harness import (
    BUNDLED_DATASETS,
    TABULAR_DATASETS,
    load_images,
    load_table,
    main,
    report_time_ratio,
)
from sklearn import datasets
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    RepeatedKFold,
    RepeatedStratifiedKFold,
    StratifiedKFold,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from mlkernel import Gaussian, KernelMachine, KernelMachineCV

MAX_ROW_COUNT = 3000
# for rows of norm about 1
GAMMAS = [1 / 16, 1 / 4, 1, 4]
CS = [0.25, 1, 4, 16, 64, 256]
warnings.filterwarnings("ignore", "The least populated class")


def load_classification_datasets(data_directory, with_images=False):
    """Yield (name, X, y): up to `MAX_ROW_COUNT` shuffled rows, omitting classes of < 9 rows."""
    datasets_by_name = {
        name: load_table(name, data_directory) for name in BUNDLED_DATASETS + TABULAR_DATASETS
    }
    if with_images:
        datasets_by_name |= {
            name: load_images(name, data_directory, MAX_ROW_COUNT)[:2]
            for name in ["mnist", "fashion_mnist"]
        }
    for name, (X, y) in datasets_by_name.items():
        row_indices = np.random.default_rng(0).permutation(len(y))[:MAX_ROW_COUNT]
        row_indices = row_indices[np.bincount(y[row_indices])[y[row_indices]] >= 9]
        yield name, X[row_indices], y[row_indices]


def load_regression_datasets(data_directory):
    yield "servo", *load_table("servo", data_directory)
    yield "diabetes", *datasets.load_diabetes(return_X_y=True, scaled=False)
    yield "friedman1", *datasets.make_friedman1(1000, noise=1, random_state=0)
    yield "friedman2", *datasets.make_friedman2(500, noise=50, random_state=0)
    yield "friedman3", *datasets.make_friedman3(500, noise=0.1, random_state=0)


def make_standardized_pipeline(model):
    return make_pipeline(StandardScaler(), model)


def print_score_table(column_names, rows):
    """Print each (name, scores) of `rows` as it is generated, then the column means."""
    print(f"  {'':18}" + "".join(f"{column:>14}" for column in column_names))
    score_rows = []
    for name, scores in rows:
        score_rows.append(scores)
        print(f"  {name:18}" + "".join(f"{score:14.4f}" for score in scores))
    print(f"  {'mean':18}" + "".join(f"{score:14.4f}" for score in np.mean(score_rows, axis=0)))
    return np.array(score_rows)


def compare_untuned_models(data_directory):
    def generate_scores(named_datasets, models, splitter_class):
        for name, X, y in named_datasets:
            # One split of a small data set varies by percentage points, so average ten.
            folds = splitter_class(n_repeats=10 if len(y) < 1000 else 1, random_state=0)
            yield (name, [cross_val_score(model, X, y, cv=folds).mean() for model in models])

    models = [
        KernelMachine(),
        KernelMachine(solver="ridge"),
        make_standardized_pipeline(SVC()),
        make_standardized_pipeline(SVC(C=10)),
    ]
    named_datasets = load_classification_datasets(data_directory, with_images=True)
    print_score_table(
        ["svm", "ridge", "SVC", "SVC, C=10"],
        generate_scores(named_datasets, models, RepeatedStratifiedKFold),
    )
    models = [KernelMachine(solver=solver, task="regression") for solver in ["svm", "ridge"]]
    models.append(
        TransformedTargetRegressor(
            make_standardized_pipeline(SVR()), transformer=StandardScaler()
        )
    )
    print_score_table(
        ["svm", "ridge", "SVR"],
        generate_scores(load_regression_datasets(data_directory), models, RepeatedKFold),
    )


def make_rbf_search(n_features):
    gammas = np.divide(GAMMAS, n_features)
    grid = {"svc__C": CS, "svc__gamma": gammas}
    return GridSearchCV(make_standardized_pipeline(SVC()), grid, n_jobs=-1)


def compare_tuned_models(data_directory):
    """Compare accuracy by nested cross-validation: three outer folds and five inner folds."""
    total_seconds = np.zeros(5)

    def generate_scores():
        for name, X, y in load_classification_datasets(data_directory):
            models = [
                KernelMachineCV(),
                make_rbf_search(X.shape[1]),
                RandomForestClassifier(n_jobs=-1, random_state=0),
                HistGradientBoostingClassifier(random_state=0),
                # This model isolates the effect of mlkernel's input scaling.
                KernelMachineCV([[Gaussian(gamma)] for gamma in GAMMAS], Cs=CS),
            ]
            scores = []
            for index, model in enumerate(models):
                if name == BUNDLED_DATASETS[0]:
                    model.fit(X, y)
                start = time.perf_counter()
                scores.append(cross_val_score(model, X, y, cv=3).mean())
                total_seconds[index] += time.perf_counter() - start
            yield name, scores

    print_score_table(
        ["search", "tuned RBF", "forest", "boosting", "Gaussian"], generate_scores()
    )
    report_time_ratio(
        "all data sets", total_seconds[0], "tuned RBF", total_seconds[1], min_speedup=2
    )
    print(
        f"  forest {total_seconds[2]:.0f} s, boosting {total_seconds[3]:.0f} s, "
        f"Gaussian {total_seconds[4]:.0f} s"
    )


def compare_calibration(data_directory):
    def generate_log_losses():
        for name, X, y in load_classification_datasets(data_directory):
            models = (
                KernelMachineCV(),
                make_standardized_pipeline(CalibratedClassifierCV(SVC())),
            )
            fold_losses = [
                [
                    log_loss(y[test], model.fit(X[train], y[train]).predict_proba(X[test]))
                    for model in models
                ]
                for train, test in StratifiedKFold(3).split(X, y)
            ]
            yield name, np.mean(fold_losses, axis=0)

    def generate_coverages():
        for name, X, y in load_regression_datasets(data_directory):
            is_covered = np.zeros((2, len(y)))
            for train, test in KFold(5, shuffle=True, random_state=0).split(X):
                for solver_index, solver in enumerate(["svm", "ridge"]):
                    search = KernelMachineCV(solver=solver, task="regression").fit(
                        X[train], y[train]
                    )
                    lower, upper = search.predict_interval(X[test])
                    is_covered[solver_index, test] = (lower <= y[test]) & (y[test] <= upper)
            yield name, is_covered.mean(axis=1)

    print_score_table(["log loss", "calibr. SVC"], generate_log_losses())
    print_score_table(["90%, svm", "90%, ridge"], generate_coverages())


if __name__ == "__main__":
    main([compare_untuned_models, compare_tuned_models, compare_calibration])
