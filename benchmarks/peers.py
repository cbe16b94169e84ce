"""Loading of the raw tables, and baseline models wrapped to accept raw data frames."""

import contextlib
import io
import os
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


class BenchmarkTable(NamedTuple):
    name: str
    task: str
    X: pd.DataFrame
    y: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray

    def compute_test_loss(self, model):
        """Return a fitted model's RMSE or log loss on the test rows."""
        if self.task == "regression":
            return root_mean_squared_error(self.y_test, model.predict(self.X_test))
        return log_loss(self.y_test, model.predict_proba(self.X_test), labels=model.classes_)


def load_raw_tables(data_directory, n_train=3000, names=None):
    """Yield shuffled tables with min(`n_train`, 70%) training rows and <= 5,000 test rows."""
    if data_directory is None:
        raise SystemExit("The raw tables require --data, a directory with tables/index.csv")
    for name, task in pd.read_csv(data_directory / "tables/index.csv")[["name", "task"]].values:
        if names is None or name in names:
            frame = pd.read_csv(data_directory / f"tables/{name}.csv.gz").sample(
                frac=1, random_state=0
            )
            X = frame.drop(columns="target")
            y = frame["target"].to_numpy()
            train_count = min(n_train, int(0.7 * len(frame)))
            test = slice(train_count, train_count + 5000)
            yield BenchmarkTable(name, task, X[:train_count], y[:train_count], X[test], y[test])


def make_encoder():
    """One-hot encode categories; impute and standardize numbers, with missing indicators."""
    numeric_encoder = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True), StandardScaler()
    )
    categorical_encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer(
        (numeric_encoder, make_column_selector(dtype_include="number")),
        (categorical_encoder, make_column_selector(dtype_exclude="number")),
    )


class BoostingBaseline:
    """CatBoost or LightGBM, with the non-numeric columns declared as categorical."""

    def __init__(self, library, task, **settings):
        self.library = library
        self.task = task
        self.settings = settings

    def fit(self, X, y):
        self.categorical_columns = list(X.select_dtypes(exclude="number"))
        class_suffix = "Regressor" if self.task == "regression" else "Classifier"
        if self.library == "catboost":
            import catboost

            fixed_settings = dict(
                verbose=0, allow_writing_files=False, cat_features=self.categorical_columns
            )
            self.model = getattr(catboost, f"CatBoost{class_suffix}")(
                **fixed_settings, **self.settings
            )
        else:
            import lightgbm

            self.model = getattr(lightgbm, f"LGBM{class_suffix}")(
                verbose=-1, n_jobs=os.cpu_count()
            )
        self.model.fit(self._convert_frame(X), y)
        self.classes_ = getattr(self.model, "classes_", None)
        return self

    def predict(self, X):
        return self.model.predict(self._convert_frame(X))

    def predict_proba(self, X):
        return self.model.predict_proba(self._convert_frame(X))

    def _convert_frame(self, X):
        if self.library == "catboost":
            return X.fillna(dict.fromkeys(self.categorical_columns, "missing"))
        return X.astype(dict.fromkeys(self.categorical_columns, "category"))


class XrfmBaseline:
    """xRFM with default settings; the last 20% of the rows are its required validation set."""

    def __init__(self, task):
        self.task = task
        self.encoder = make_encoder()

    def fit(self, X, y):
        from xrfm import xRFM

        X = self.encoder.fit_transform(X).astype(np.float32)
        train_count = len(y) * 4 // 5
        if self.task == "regression":
            self.target_mean = y.mean()
            self.target_std = y.std()
            y = ((y - self.target_mean) / self.target_std).astype(np.float32)
        else:
            self.classes_, y = np.unique(y, return_inverse=True)
        self.model = xRFM(device="cpu", verbose=False, random_state=0)
        with contextlib.redirect_stdout(io.StringIO()):
            self.model.fit(X[:train_count], y[:train_count], X[train_count:], y[train_count:])
        return self

    def predict(self, X):
        return (
            self.model.predict(self._convert_frame(X)).ravel() * self.target_std
            + self.target_mean
        )

    def predict_proba(self, X):
        class_probabilities = self.model.predict_proba(self._convert_frame(X)).astype(float)
        return class_probabilities / class_probabilities.sum(axis=1, keepdims=True)

    def _convert_frame(self, X):
        return self.encoder.transform(X).astype(np.float32)
