"""Test parsing of text columns (numbers, dates, ranks, codes) and matching of column labels."""

import datetime as dt
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlkernel as mk
from mlkernel._inputs.frames import fit_table, read_table
from mlkernel._inputs.table import ColumnKind

VALUES = np.arange(1, 41) * 37
DAYS = pd.date_range("2019-12-20", periods=40, freq="11D")
MONTHS = pd.date_range("1995-01", periods=100, freq="MS")


def make_regressor():
    return mk.KernelMachine(task="regression")


def read_column(cells, new_cells=None):
    """Return the columns and kinds parsed from `cells`, or from `new_cells` by their schema."""
    table, schema = fit_table(pd.DataFrame({"a": cells}), np.ones(len(cells)), np.inf)
    if new_cells is not None:
        table = read_table(pd.DataFrame({"a": new_cells}), schema, np.inf)
    return table[:].T, schema.kinds


def convert_to_epoch_seconds(dates):
    return (dates - pd.Timestamp(0)).total_seconds()


NUMBER_FORMATS = {
    "unit": lambda value: f"{value:.1f} kg",
    "square meters": lambda value: f"{value}m²",
    "spaces": lambda value: f"{value:,}".replace(",", " "),
    "narrow spaces": lambda value: f"{value:,} €".replace(",", "\u202f"),
    "swiss": lambda value: f"CHF {value:,.2f}".replace(",", "'"),
    "decimal comma": lambda value: f"R$ {value:,.2f}".translate(str.maketrans(",.", ".,")),
    "thousands points": lambda value: f"{value:,}".replace(",", "."),
    "thousands commas": lambda value: f"${value:,}",
    "percent": lambda value: f"{value}%",
    "exponent": lambda value: f"{value:.3e}",
    "mixed units": lambda value: f"{value} g" if value < 1000 else f"{value / 1000} kg",
    "multipliers": lambda value: f"${value}" if value < 1000 else f"${value / 1000}K",
    "digits": str,
}


@pytest.mark.parametrize("name", NUMBER_FORMATS)
def test_number_parser_reads_formatted_numbers(name):
    cells = list(map(NUMBER_FORMATS[name], VALUES))
    assert_allclose(read_column([*cells, "n/a", None])[0][0], [*VALUES, np.nan, np.nan])
    assert_allclose(read_column(cells, cells[-1:])[0][0], VALUES[-1:])


@pytest.mark.parametrize("pattern", ["-{}.0", "\u2212{}", "-${}", "$-{}", "(${})"])
def test_number_parser_preserves_negative_sign(pattern):
    assert_allclose(read_column(list(map(pattern.format, VALUES)))[0][0], -VALUES)


@pytest.mark.parametrize(
    "cells",
    [
        ["<1", *map(str, range(1, 21)), ">20"],
        ["less than 1 year", "1 year", *(f"{k} years" for k in range(2, 11)), "10+ years"],
        ["under 10", *(f"{k}-{k + 9}" for k in range(10, 200, 10)), "200 or more"],
        [f"[{k}-{k + 5})" for k in range(0, 100, 5)],
    ],
    ids=lambda cells: cells[0],
)
def test_number_parser_preserves_order_of_bounds_and_ranges(cells):
    assert (np.diff(read_column(cells)[0][0]) > 0).all()


def test_fit_table_encodes_words_in_numeric_column_as_categories():
    cells = [*(f"{value} kg" for value in VALUES), *["never", "refused"] * 2]
    (numbers, labels), kinds = read_column(cells)
    assert kinds == [ColumnKind.NUMBERS, ColumnKind.CATEGORIES]
    assert_array_equal(numbers, [*VALUES, *[np.nan] * 4])
    assert len({labels[0], labels[-2], labels[-1]}) == 3


def test_model_on_parsed_text_matches_model_on_numbers(random):
    X = pd.DataFrame({"weight": random.uniform(40, 90, 200).round(1), "x": random.random(200)})
    X_text = X.assign(weight=X.weight.map("{} kg".format))
    expected = make_regressor().fit(X, X.weight + X.x).predict(X)
    model = make_regressor().fit(X_text, X.weight + X.x)
    assert_allclose(model.predict(X_text), expected)
    assert_allclose(model.predict(X), expected)
    with pytest.raises(ValueError, match=r"Column 'weight' of X has the cell '92 lb'.*unit"):
        model.predict(X_text[:1].assign(weight="92 lb"))


@pytest.mark.parametrize(
    ("dates", "pattern"),
    [
        *((DAYS, pattern) for pattern in ["%m/%d/%Y", "%d/%m/%Y", "%d.%m.%y", "%Y/%m/%d"]),
        *((DAYS, pattern) for pattern in ["%a, %d %b %Y", "%d-%b-%y", "%B %d, %Y"]),
        (DAYS + pd.to_timedelta(VALUES, "min"), "%m/%d/%Y %I:%M %p"),
        *((MONTHS, pattern) for pattern in ["%Y-%m", "%m/%Y", "%b-%y", "%B %Y"]),
        (pd.date_range("1945-01-13", periods=60, freq="366D"), "%d/%m/%y"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_date_parser_reads_formatted_dates(dates, pattern):
    cells = dates.strftime(pattern).tolist()
    assert_array_equal(read_column(cells)[0], [convert_to_epoch_seconds(dates)])
    # A single date can be ambiguous, so it is parsed with the field order found during fit.
    assert_array_equal(
        read_column(cells, cells[2:3])[0], [convert_to_epoch_seconds(dates[2:3])]
    )


def test_date_parser_rejects_field_order_different_from_fit():
    with pytest.raises(ValueError, match="Column 'a' of X has the cell '25/03/2021'"):
        read_column(DAYS.strftime("%m/%d/%Y"), ["03/04/2021", "25/03/2021"])


def test_date_parser_reads_year_only_values():
    cells = [*DAYS.strftime("%d-%b-%y"), "2017"]
    assert read_column(cells)[0][0, -1] == convert_to_epoch_seconds(pd.Timestamp("2017"))
    assert read_column(cells, [2018])[0][0, 0] == convert_to_epoch_seconds(pd.Timestamp("2018"))


@pytest.mark.parametrize(
    "format_duration",
    [
        lambda minutes: f"{minutes // 60}:{minutes % 60:02}",
        lambda minutes: f"{dt.time(*divmod(minutes, 60)):%I:%M %p}",
        lambda minutes: str(pd.Timedelta(minutes=minutes)),
    ],
)
def test_time_parser_reads_times_and_durations(format_duration):
    minutes = VALUES[:38].tolist()
    assert_array_equal(read_column(list(map(format_duration, minutes)))[0], [60 * VALUES[:38]])


@pytest.mark.parametrize(
    "cells",
    [
        [f"{day:02}/{month:02}/2021" for day in range(1, 13) for month in (3, 4)],
        [f"{year}/03/{day:02}" for day in range(1, 29) for year in (21, 22)],
        [*DAYS.strftime("%d/%m/%Y"), "03/25/2021"],
    ],
    ids=["no day above 12", "year or day first", "both orders"],
)
def test_date_parser_rejects_ambiguous_dates(cells):
    with pytest.raises(ValueError, match=r"Column 'a' of X .* ambiguous.*to_datetime"):
        read_column(cells)


def test_fit_table_warns_about_unused_cells():
    with pytest.warns(UserWarning, match="Column 'a' of X holds dates.*'2021-03-32'"):
        read_column([f"2021-03-{day:02}" for day in range(1, 33)])
    with pytest.warns(UserWarning, match="Column 'a' of X is almost ignored"):
        read_column([f"a {first}{second} film" for first in "abcdef" for second in "abcdef"])


@pytest.mark.parametrize("dtype", [str, "category"])
def test_fit_table_encodes_diagnosis_codes_as_categories(dtype):
    codes = pd.Series(
        [*(f"{250 + k}.01" for k in range(30)), "428", "V53", "V54", "E849"] * 2, dtype=dtype
    )
    (values,), kinds = read_column(codes)
    assert kinds == [ColumnKind.CATEGORIES]
    assert len(set(values)) == 34
    assert_array_equal(read_column(codes, [250.01, 428.0])[0], [values[[0, 30]]])


@pytest.mark.parametrize("has_order", [True, False])
def test_regressor_fits_ordinal_and_nominal_digit_strings(random, has_order):
    numbers = random.permutation(1000) if has_order else random.integers(60, size=1000)
    y = numbers / 300 if has_order else random.normal(size=60)[numbers]
    X = pd.DataFrame({"digits": (10_000 + numbers).astype(str)})
    assert make_regressor().fit(X[:500], y[:500]).score(X[500:], y[500:]) > 0.95


@pytest.mark.usefixtures("reduced_optimizer_steps")
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_learned_machine_uses_order_of_ordered_categorical(random, library):
    levels = [f"{first}{second}" for first in "qwertyuiop" for second in "asdfghjklz"]
    ranks = random.integers(100, size=800)
    y = np.sin(ranks / 15) + 0.15 * random.normal(size=800)
    X = pd.DataFrame({"grade": pd.Categorical.from_codes(ranks, levels, ordered=True)})
    if library == "polars":
        X = pl.DataFrame({"grade": X.grade.tolist()}, {"grade": pl.Enum(levels)})
    model = mk.LearnedKernelMachine(task="regression").fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.93
    assert_array_equal(model.feature_importances_, [1])


def test_mkm_classifier_selects_parsed_text_column(random):
    X = pd.DataFrame(
        {"x": random.random(200), "visits": random.choice(["<1", *"123", ">3"], 200)}
    )
    y = X.visits.isin(["<1", "1"])
    model = mk.MKMClassifier([0]).fit(X[:100], y[:100])
    assert model.features_[0] == 1
    assert model.score(X[100:], y[100:]) == 1


def test_read_table_maps_spelling_variants_to_fitted_categories():
    levels = ["North", "São Paulo", "007", "True", "a", "A"]
    variants = [" north ", unicodedata.normalize("NFD", "São  Paulo"), "7", "TRUE", "a ", "A "]
    expected = read_column(levels * 2, levels)[0]
    assert len(set(expected[0])) == 6
    assert_array_equal(read_column(levels * 2, variants)[0], expected)
    assert_array_equal(read_column(levels * 2, [True])[0], expected[:, 3:4])


def test_predict_parses_text_in_boolean_and_numeric_columns():
    X = pd.DataFrame({"flag": [True, False] * 5, "x": np.arange(10)})
    model = make_regressor().fit(X, X.flag + X.x)
    X_text = pd.DataFrame({"flag": ["true", " False"] * 5, "x": X.x.astype(str)})
    assert_array_equal(model.predict(X_text), model.predict(X))


def test_read_table_treats_date_like_categories_as_categories():
    cells = pd.Categorical(["2020-01-01", "pending", "lost", "late"] * 2)
    expected = read_column(cells)[0][0, 0]
    assert_array_equal(
        read_column(cells, pd.Categorical(["2020-01-01", None]))[0], [[expected, -1]]
    )


def test_fit_table_reads_periods_intervals_and_int128():
    assert_array_equal(read_column(MONTHS.to_period())[0], [convert_to_epoch_seconds(MONTHS)])
    assert_array_equal(read_column(pd.interval_range(0, 4))[0], [[0.5, 1.5, 2.5, 3.5]])
    if hasattr(pl, "Int128"):
        X = pl.DataFrame({"a": VALUES})
        expected = make_regressor().fit(X, VALUES).predict(X)
        assert_allclose(make_regressor().fit(X.cast(pl.Int128), VALUES).predict(X), expected)


@pytest.mark.parametrize("time_zone", [None, "Europe/Berlin"])
def test_predict_ignores_time_of_day_absent_from_training_data(time_zone):
    X = pd.DataFrame({"day": pd.date_range("2021", periods=300, tz=time_zone)})
    model = make_regressor().fit(X, (X.day.dt.day_of_week > 4).astype(float))
    assert_array_equal(model.predict(X + pd.Timedelta(hours=17)), model.predict(X))


@pytest.mark.parametrize(
    "make_frame",
    [
        pd.DataFrame,
        lambda X: pd.DataFrame(X, columns=[10, "b", 2.5]),
        lambda X: pd.DataFrame(X, columns=pd.MultiIndex.from_product([["a"], [*"xyz"]])),
        lambda X: pd.DataFrame(X, columns=[*"bca"]),
        lambda X: pl.DataFrame(X, [*"bca"]),
        lambda X: pa.table(list(X.T), [*"bca"]),
    ],
    ids=["integers", "mixed", "multi-index", "strings", "polars", "pyarrow"],
)
@pytest.mark.parametrize("scale", [True, False])
def test_predict_matches_columns_by_label(random, make_frame, scale):
    values = random.random((30, 3))
    X = make_frame(values)
    model = make_regressor().set_params(scale=scale).fit(X, values @ [1, 2, 3])
    if isinstance(X, pd.DataFrame):
        reordered = X.iloc[:, [2, 0, 1]]
        renamed = X.set_axis([7, 8, "z"], axis=1)
    else:
        reordered = X.select([*"abc"])
        renamed = pd.DataFrame(values, columns=[*"abz"])
    assert_array_equal(model.predict(reordered), model.predict(X))
    if list(getattr(X, "column_names", X.columns)) != [0, 1, 2]:
        with pytest.raises(ValueError, match=r"(?s)unseen at fit time.*- z"):
            model.predict(renamed)


def test_kernel_and_search_accept_pyarrow_tables(random):
    values = random.random((40, 2))
    X = pa.table(list(values.T), ["a", "b"])
    kernel = mk.MultilayerKernel()
    assert_allclose(kernel(X, X.slice(0, 5)), kernel(values, values[:5]))
    search = mk.KernelMachineCV([[1]], Cs=[1], scoring="accuracy")
    labels = values[:, 0] > 0.5
    assert search.fit(X, labels).best_score_ == search.fit(values, labels).best_score_


@pytest.mark.filterwarnings("ignore:Column .* is almost ignored")
@pytest.mark.parametrize(
    ("path", "name", "kind"),
    [
        ("mixed/employee_salaries", "date_first_hired", ColumnKind.DATES),
        ("mixed/horror_movies", "release_date", ColumnKind.DATES),
        ("mixed/horror_movies", "budget", ColumnKind.NUMBERS),
    ],
)
def test_fit_table_parses_every_cell_of_real_column(data_directory, path, name, kind):
    cells = pd.read_csv(data_directory / f"{path}.csv.gz")[name]
    columns, kinds = read_column(cells)
    assert kinds[0] == kind
    assert_array_equal(np.isnan(columns[0]), cells.isna())
