"""pandas and polars DataFrames with text, missing values and dates."""

import datetime as dt
import io
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_sales_table
from scipy import sparse
from test_memory_budget import measure_peak_memory

import mlkernel as mk


def make_regressor(**settings):
    return mk.KernelMachine(task="regression", **settings)


def compute_held_out_score(X, y, model=None):
    training_count = len(y) // 2
    return (
        (model or make_regressor())
        .fit(X[:training_count], y[:training_count])
        .score(X[training_count:], y[training_count:])
    )


def convert_to_polars(frame):
    return pl.read_csv(io.StringIO(frame.to_csv(index=False)), try_parse_dates=True)


FRAME_CONVERTERS = {
    "object": lambda X: X.astype({"town": object, "open": object, "area": object}),
    "string": lambda X: X.astype({"town": "string"}),
    "category": lambda X: X.astype({"town": pd.CategoricalDtype([*"zdcba"], ordered=True)}),
    "nullable": lambda X: X.convert_dtypes(),
    "blank": lambda X: X.fillna({"town": " "}),
    "decimal": lambda X: X.assign(staff=X.staff.map(Decimal)),
    "seconds": lambda X: X.astype({"day": "M8[s]"}),
    "nanoseconds": lambda X: X.astype({"day": "M8[ns]"}),
    "date objects": lambda X: X.assign(day=X.day.dt.date),
    "utc": lambda X: X.assign(day=X.day.dt.tz_localize("UTC")),
    "index": lambda X: X.set_axis([7] * len(X)),
    "csv": lambda X: pd.read_csv(io.StringIO(X.to_csv(index=False))),
    "polars": convert_to_polars,
    "polars csv": lambda X: pl.read_csv(io.StringIO(X.to_csv(index=False))),
    "polars category": lambda X: convert_to_polars(X).cast({"town": pl.Categorical}),
    "polars enum": lambda X: convert_to_polars(X).cast({"town": pl.Enum([*"dcbaz"])}),
    "polars ms": lambda X: convert_to_polars(X).cast({"day": pl.Datetime("ms")}),
    "polars ns": lambda X: convert_to_polars(X).cast({"day": pl.Datetime("ns")}),
}


@pytest.mark.parametrize("converter_name", FRAME_CONVERTERS)
def test_fit_is_invariant_to_frame_representation(converter_name):
    X, y = make_sales_table(200)
    reference_model = make_regressor().fit(X, y)
    X_converted = FRAME_CONVERTERS[converter_name](X)
    expected = reference_model.predict(X)
    assert_allclose(
        make_regressor().fit(X_converted, y).predict(X_converted), expected, atol=1e-6
    )
    assert_allclose(reference_model.predict(X_converted), expected, atol=1e-9)


@pytest.mark.parametrize("convert", [pd.DataFrame, convert_to_polars])
def test_single_row_frame_predictions_match_batch(convert):
    X, y = make_sales_table(200)
    machine = make_regressor().fit(convert(X), y)
    row_predictions = [machine.predict(convert(X[row : row + 1]))[0] for row in range(30)]
    assert_allclose(row_predictions, machine.predict(X)[:30], atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        make_regressor(),
        make_regressor(solver="ridge"),
        make_regressor(solver="ridge", n_landmarks=200, random_state=0),
        mk.KernelMachineCV([[1]], Cs=[10], task="regression"),
    ],
    ids=repr,
)
def test_fit_uses_every_column_type(model):
    assert compute_held_out_score(*make_sales_table(1200), model) > 0.85


def test_mkm_classifier_selects_categorical_column():
    X, _ = make_sales_table(400)
    y = X.town.isin(["a", "c"])
    model = mk.MKMClassifier([0])
    assert compute_held_out_score(X, y, model) > 0.95
    assert model.features_[0] == X.columns.get_loc("town")


def test_classifier_learns_from_missingness(random):
    X = random.normal(size=(600, 8))
    y = random.random(600) < 0.3
    X[y, 3] = np.nan
    assert compute_held_out_score(X, y, mk.KernelMachine()) > 0.98


@pytest.mark.filterwarnings("ignore:Most values in column")
def test_predict_accepts_unseen_categories_and_missing_values():
    X, y = make_sales_table(300)
    machine = make_regressor().fit(X.assign(note=None), y)
    X_unseen = X.assign(town="new", staff=np.nan, day=pd.NaT, note="hello")
    assert (abs(machine.predict(X_unseen) - y.mean()) < 3 * y.std()).all()


@pytest.mark.filterwarnings("ignore:Most values in column")
@pytest.mark.parametrize("pattern", ["id{}", "{}"])
@pytest.mark.parametrize("rows_per_id", [1, 2])
def test_identifier_column_does_not_reduce_score(pattern, rows_per_id):
    X, y = make_sales_table(1200)
    X_with_id = X.assign(id=[pattern.format(row // rows_per_id) for row in range(len(X))])
    assert compute_held_out_score(X_with_id, y) > compute_held_out_score(X, y) - 0.01


def test_high_cardinality_column_is_learned_within_max_memory(random):
    effects = random.normal(size=1500)
    level = random.integers(1500, size=12_000)
    X = pd.DataFrame({"shop": [f"s{code}" for code in level], "x": random.random(12_000)})
    model = make_regressor(max_memory="100MB")
    model.fit(X[:3000], X.x[:3000])
    peak_bytes, score = measure_peak_memory(
        lambda: compute_held_out_score(X, effects[level] + X.x, model)
    )
    assert score > 0.8  # 4 training rows per category on average; 10% have fewer than 2
    assert peak_bytes < 100e6
    assert sparse.issparse(model._model.expansion.vectors)


def test_fitted_model_omits_singleton_categories(random):
    X = pd.DataFrame(
        {"id": [f"id{row}" for row in range(100_000)], "x": random.random(100_000)}
    )
    model = make_regressor(solver="ridge", n_landmarks=30, random_state=0).fit(X, X.x)
    assert model.score(X, X.x) > 0.99
    assert len(pickle.dumps(model)) < 20_000


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_predict_does_not_copy_entire_frame(random, convert):
    columns = {f"x{k}": pd.array(random.integers(9, size=200_000), "Int8") for k in range(30)}
    X = convert(pd.DataFrame(columns).mask(lambda X: X == 0).assign(town="a"))
    y = np.nan_to_num(X["x0"].to_numpy().astype(float))
    model = make_regressor(solver="ridge", n_landmarks=50, random_state=0).fit(X[:999], y[:999])
    expected = model.predict(X[-99:])
    peak_bytes, predicted = measure_peak_memory(
        lambda: model.set_params(max_memory="60MB").predict(X)
    )
    assert peak_bytes < 8 * 30 * len(X) / 3
    assert_allclose(predicted[-99:], expected)


@pytest.mark.parametrize(
    "compute_target",
    [
        lambda t: np.sin(t.hour * np.pi / 12),
        lambda t: t.day_of_week >= 5,
        lambda t: t.month.isin([6, 7, 8]),
        lambda t: (t - t.min()).days,
    ],
    ids=["hour", "weekend", "summer", "trend"],
)
def test_datetime_features_encode_cycles_and_trend(random, compute_target):
    times = pd.to_datetime(random.integers(1.5e9, 1.6e9, 1500), unit="s")
    assert (
        compute_held_out_score(
            pd.DataFrame({"when": times}), np.array(compute_target(times), float)
        )
        > 0.8
    )


def test_fit_is_invariant_to_time_zone_and_duration_unit(random):
    seconds = random.integers(1.5e9, 1.6e9, 200)
    X = pd.DataFrame(
        {
            "when": pd.to_datetime(seconds, unit="s", utc=True).tz_convert("Europe/Berlin"),
            "wait": pd.to_timedelta(seconds % 999, unit="s"),
        }
    )
    y = random.normal(size=200)
    machine = make_regressor().fit(X, y)
    X_tokyo = X.assign(when=X.when.dt.tz_convert("Asia/Tokyo"), wait=X.wait.astype("m8[ms]"))
    X_polars = pl.DataFrame({"when": seconds * 1000, "wait": seconds % 999 * 10**9}).cast(
        {"when": pl.Datetime("ms", "America/Lima"), "wait": pl.Duration("ns")}
    )
    for X_converted in X_tokyo, X_polars, X.astype(object), X.astype({"when": str}):
        assert_allclose(machine.predict(X_converted), machine.predict(X), atol=1e-9)
        assert_allclose(
            make_regressor().fit(X_converted, y).predict(X), machine.predict(X), atol=1e-6
        )
    with pytest.raises(ValueError, match=r"'when' of X holds dates, but .* with a time zone"):
        machine.predict(X.assign(when=X.when.dt.tz_localize(None)))


def test_integer_weights_match_repeated_frame_rows(random):
    X, y = make_sales_table(150)
    X = X.assign(code=[f"c{k}" for k in random.integers(90, size=150)], tail=np.exp(3 * y))
    weights = random.integers(4, size=150)
    reference_model = make_regressor().fit(X.loc[X.index.repeat(weights)], y.repeat(weights))
    assert_allclose(
        make_regressor().fit(X, y, weights).predict(X), reference_model.predict(X), atol=1e-5
    )


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["2021-03-04", "2021-03-04T10:00+01:00"] * 20, "mixes dates and dates with a time"),
        ([np.inf, *range(39)], "infinity"),
        (pd.array([-np.inf, *range(39)], object), "infinity"),
        ([[1, 2]] * 40, "type list"),
        (["a"] * 39 + [{"b": 1}], "type dict"),
        ([1j] * 40, "type complex"),
        ([dt.date(2020, 1, 1), 1.5] * 20, "mixes dates and numbers"),
    ],
)
def test_fit_error_names_invalid_pandas_column(column, message):
    with pytest.raises(ValueError, match=f"Column 'bad' of X .*{message}"):
        make_regressor().fit(pd.DataFrame({"fine": range(40), "bad": column}), np.arange(40.0))


def test_fit_error_names_invalid_polars_column():
    for column in [[1]] * 4, [np.inf] * 4, [{"a": 1}] * 4:
        with pytest.raises(ValueError, match="Column 'bad'"):
            make_regressor().fit(pl.DataFrame({"bad": column}), np.arange(4.0))


@pytest.mark.parametrize("convert", [pd.DataFrame, convert_to_polars])
@pytest.mark.parametrize(
    ("name", "value"), [("town", 3), ("staff", "many"), ("day", 1.6e9), ("area", np.inf)]
)
def test_predict_error_names_incompatible_column(convert, name, value):
    X, y = make_sales_table(60)
    with pytest.raises(ValueError, match=f"Column '{name}'"):
        make_regressor().fit(X, y).predict(convert(X.assign(**{name: value})))


@pytest.mark.parametrize("convert", [pd.DataFrame, convert_to_polars])
@pytest.mark.parametrize("name", ["town", "day", "area"])
def test_unscaled_kernels_reject_non_numeric_and_missing_values(convert, name):
    X, y = make_sales_table(60)
    X = convert(X[["staff", name]])
    for call in mk.MultilayerKernel(), lambda X: make_regressor(scale=False).fit(X, y):
        with pytest.raises(ValueError, match="NaN" if name == "area" else f"'{name}'"):
            call(X)


def test_numeric_frame_fit_matches_array_fit(random):
    X = pd.DataFrame({"a": random.random(50, "f4"), "b": random.random(50) < 0.5})
    machine = make_regressor().fit(X, X.a)
    assert machine.predict(X).dtype == np.float32
    assert_array_equal(
        machine.predict(X),
        make_regressor().fit(X.to_numpy("f4"), X.a).predict(X.to_numpy("f4")),
    )
    with pytest.raises(ValueError, match="must be a data frame"):
        make_regressor().fit(*make_sales_table(50)).predict(np.zeros((1, 5)))


@pytest.mark.filterwarnings("ignore:Column .* of X")
@pytest.mark.parametrize(
    ("directory", "read_csv"),
    [(directory, pd.read_csv) for directory in ("tables", "tabarena", "mixed")]
    + [("tables", pl.read_csv)],
)
def test_fit_accepts_real_csv_tables_without_preprocessing(data_directory, directory, read_csv):
    for name, task in pd.read_csv(data_directory / directory / "index.csv")[
        ["name", "task"]
    ].values:
        frame = read_csv(data_directory / directory / f"{name}.csv.gz")
        if "target" in frame.columns:
            frame = frame[:: len(frame) // 400]
            X = frame[list(frame.columns[:-1])]
            y = frame["target"]
            assert mk.KernelMachine(task=task).fit(X, y).score(X, y) > 0.5, name
