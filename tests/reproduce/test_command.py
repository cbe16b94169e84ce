import csv
import math
import runpy
import sys

import numpy as np
import pytest
from PIL import Image

from mlkernel import datasets
from mlkernel.__main__ import main
from mlkernel._utils import extras
from mlkernel._utils.files import write_atomically
from mlkernel.reproduce import TABLES, Result, _measuring, reproduce
from mlkernel.reproduce._chart import draw_chart
from mlkernel.reproduce._methods import NNGP, FittedClassifier
from mlkernel.reproduce._report import ReportSection, format_markdown
from mlkernel.reproduce._svms import ArcCosineSVM
from mlkernel.reproduce._tables import EXPERIMENT_TABLES, ExperimentCell, ExperimentTable


def read_results_csv(output_directory):
    with (output_directory / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def run_command(table, output_directory, *options):
    return main(["reproduce", table, "--out", str(output_directory), *map(str, options)])


@pytest.fixture
def short_tables(monkeypatch):
    """Reduce every table to its first two cells and its last cell, and disable the chart."""
    for name, (cells, credit) in EXPERIMENT_TABLES.items():
        monkeypatch.setitem(
            EXPERIMENT_TABLES, name, ExperimentTable([*cells[:2], cells[-1]], credit)
        )
    monkeypatch.setattr(extras, "find_spec", lambda module: None)


def test_quick_command_runs_offline_and_writes_all_outputs(output_directory, capsys):
    assert run_command("convex", output_directory, "--quick") == 0
    rows = read_results_csv(output_directory)
    captured = capsys.readouterr()
    assert [(row["degree"], row["depth"]) for row in rows] == [("", "")] + [
        (degree, depth) for degree in "012" for depth in "123456"
    ]
    assert {(row["table"], row["data"]) for row in rows} == {("convex", "regenerated")}
    assert (rows[0]["model"], rows[0]["published"]) == ("SVM-RBF", "19.13")
    assert rows[-1]["published"] == "17.16"
    for row in rows:
        low, error, high = (float(row[name]) for name in ("low", "error", "high"))
        assert f"{error:.2f} | {low:.2f} to {high:.2f} |" in captured.out

    report = (output_directory / "results.md").read_text()
    assert report.removeprefix("# Results\n") in captured.out
    assert "quick run" in report
    assert "read off the bar charts" in report
    assert "/19" in captured.err
    with Image.open(output_directory / "results.png") as chart:
        assert chart.format == "PNG"


@pytest.mark.parametrize("table", ["mnist-back-rand", "mnist-back-image"])
def test_mkm_tables_return_expected_models_and_bounded_errors(
    table, short_tables, digits, input_directory, output_directory
):
    results = reproduce(table, input_directory, output_directory)
    assert [(result.model, result.depth) for result in results] == [
        ("SVM-RBF", None),
        ("MKM", 0),
        ("MKM-RBF", 2),
    ]
    assert max(result.error for result in results) < 70


def test_reproduce_averages_subsets_and_skips_oversized_ones(
    digits, input_directory, output_directory, monkeypatch, short_tables
):
    method = NNGP(1, 1.0, 0.1)
    cells = [
        ExperimentCell("mnist", "NNGP", method, subset_size=size, n_subsets=3)
        for size in (50, 1000)
    ]
    monkeypatch.setitem(EXPERIMENT_TABLES, "nngp-mnist", ExperimentTable(cells, ""))
    (result,) = reproduce("nngp-mnist", input_directory, output_directory)

    X, y, X_test, y_test = digits
    subsets = [_measuring.sample_balanced_subset(y, 50, seed) for seed in range(3)]
    scores = [method.fit(X[s], y[s]).model.score(X_test, y_test) for s in subsets]
    assert len(set(scores)) > 1
    assert result.error == pytest.approx(100 - 100 * np.mean(scores), abs=1e-3)
    assert (result.data, result.train_rows) == ("original", 50)


def test_reproduce_reports_error_and_wilson_interval(
    digits, input_directory, output_directory, monkeypatch, short_tables
):
    class ConstantClassifier:
        def fit(self, X, y):
            return FittedClassifier(self)

        def predict(self, X):
            return np.full(len(X), 7)

    monkeypatch.setitem(
        EXPERIMENT_TABLES,
        "convex",
        ExperimentTable([ExperimentCell("mnist", "7", ConstantClassifier())], ""),
    )
    (result,) = reproduce("convex", input_directory, output_directory)
    p = np.mean(digits.y_test != 7)
    n = len(digits.y_test)
    z = 1.959964
    half_width = z * math.sqrt(p * (1 - p) / n + (z / 2 / n) ** 2)
    wilson_interval = [
        (p + z * z / 2 / n + d) / (1 + z * z / n) for d in (-half_width, half_width)
    ]
    assert result.error == pytest.approx(100 * p)
    assert [result.low / 100, result.high / 100] == pytest.approx(wilson_interval, abs=1e-5)


def test_reproduce_all_runs_available_tables_and_lists_missing_data(
    short_tables, output_directory, capsys
):
    assert run_command("all", output_directory, "--quick") == 0
    tables = {row["table"] for row in read_results_csv(output_directory)}
    assert tables == {"convex", "rectangles", "rectangles-image", "convolutional"}
    report = (output_directory / "results.md").read_text()
    assert all(f"## {table}\n" in report for table in TABLES[:-1])
    for name in "mnist-back-rand", "mnist-back-image", "mnist", "fashion-mnist":
        assert f"\n{name} is missing." in report


def test_command_omits_only_chart_without_matplotlib(short_tables, output_directory, capsys):
    output_directory.mkdir()
    (output_directory / "results.png").write_text("an earlier run's")
    assert run_command("rectangles", output_directory, "--quick") == 0
    assert "pip install" in capsys.readouterr().out
    names = {path.name for path in output_directory.iterdir()}
    assert names == {"results.csv", "results.md", "cells"}


def test_reproduce_resumes_after_interrupt(
    short_tables, measured_cells, output_directory, monkeypatch, capsys
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_measuring, "fit_svms", raise_interrupt)
        assert run_command("convex", output_directory, "--quick") == 130
    assert "resumes" in capsys.readouterr().err
    assert len(list((output_directory / "cells").iterdir())) == 1

    measured_cells.clear()
    resumed = reproduce("convex", out=output_directory, quick=True)
    assert [cell.model for cell in measured_cells] == ["SVM-arccos"] * 2
    assert reproduce("convex", out=output_directory, quick=True) == resumed
    assert len(measured_cells) == 2
    uncached = reproduce("convex", out=output_directory / "fresh", quick=True)
    assert [result[:-1] for result in uncached] == [result[:-1] for result in resumed]


@pytest.mark.parametrize("change", ["quick", "label", "settings", "version"])
def test_cell_cache_is_invalidated_by_changed_inputs(
    change, short_tables, measured_cells, input_directory, output_directory, monkeypatch
):
    X, y = datasets.make_rectangles(100, random_state=0)
    dataset = datasets.Dataset(X, y, X, y.copy())
    monkeypatch.setattr(datasets, "load_larochelle", lambda *_: dataset)
    cells = EXPERIMENT_TABLES["convex"].cells
    del cells[::2]
    reproduce("convex", input_directory, output_directory)
    if change == "label":
        dataset.y_test[-1] ^= 1
    elif change == "settings":
        cells[0] = cells[0]._replace(method=ArcCosineSVM(0, 1, Cs=(1, 4)))
    elif change == "version":
        monkeypatch.setattr(_measuring, "version", lambda package: "99")
    reproduce("convex", input_directory, output_directory, quick=change == "quick")
    assert len(measured_cells) == 2
    assert len(read_results_csv(output_directory)) == 1


def test_corrupted_cell_file_is_recomputed(short_tables, measured_cells, output_directory):
    first = reproduce("rectangles", out=output_directory, quick=True)
    for path, text in zip(
        (output_directory / "cells").iterdir(), [b"\xff", b"{}", b""], strict=True
    ):
        path.write_bytes(text)
    second = reproduce("rectangles", out=output_directory, quick=True)
    assert len(measured_cells) == 6
    assert [result.error for result in second] == [result.error for result in first]


def test_interrupted_atomic_write_preserves_existing_file(input_directory):
    def write_partial_file():
        with write_atomically(input_directory / "results.csv") as temporary_path:
            temporary_path.write_text("half")
            raise KeyboardInterrupt

    (input_directory / "results.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_partial_file()
    assert [path.read_text() for path in input_directory.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("table", "data_path", "output_path", "message"),
    [
        ("convex", "typo", "out", "typo"),
        ("convex", ".", "out", "convex.zip"),
        ("nngp-mnist", ".", "out", "train-images-idx3-ubyte"),
        ("rectangles", ".", "convex.zip", "convex.zip"),
    ],
)
def test_command_prints_single_line_error(
    table, data_path, output_path, message, input_directory, capsys
):
    (input_directory / "convex.zip").write_text("cut")
    assert (
        run_command(table, input_directory / output_path, "--data", input_directory / data_path)
        == 1
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("mlkernel: error: ")
    assert message in line


def test_reproduce_rejects_invalid_arguments(output_directory, monkeypatch, capsys):
    with pytest.raises(ValueError, match=r"table must be 'convex'.*'concave'"):
        reproduce("concave", out=output_directory)
    with pytest.raises((TypeError, ValueError), match="quick"):
        reproduce("convex", out=output_directory, quick="no")
    assert not output_directory.exists()
    monkeypatch.setattr(sys, "argv", ["mlkernel", "reproduce", "concave"])
    monkeypatch.delitem(sys.modules, "mlkernel.__main__")  # runpy warns if it is imported
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module("mlkernel", run_name="__main__")
    assert exit_info.value.code == 2
    assert "nngp-mnist" in capsys.readouterr().err


def make_result(**fields):
    default_result = Result("t", "s", "original", "MKM", 0, 1, 5, 4, 6, None, 5, 9, 9, "", 0)
    return default_result._replace(**fields)


def test_report_selects_best_cell_by_validation_error():
    results = [
        make_result(model="SVM-RBF", degree=None, depth=None, validation_error=1),
        make_result(depth=1, error=4.5, validation_error=7),
        make_result(depth=2, error=5.5, validation_error=6),
    ]
    text = format_markdown(ReportSection("t", results, []))
    assert "choose MKM of degree 0 at depth 2, whose test error is 5.50%" in text


def test_chart_plots_measured_and_published_errors():
    depth_results = [
        make_result(depth=1, error=4.5, published=3),
        make_result(depth=2, published=2),
    ]
    dataset_results = [
        make_result(set="a", error=4.5),
        make_result(set="b", data="regenerated"),
    ]
    line_axes, bar_axes = draw_chart([depth_results, dataset_results]).axes
    plotted_points = [line.get_xydata().tolist() for line in line_axes.lines]
    assert [[1, 4.5], [2, 5]] in plotted_points
    assert [[1, 3], [2, 2]] in plotted_points
    assert [bar.get_width() for bar in bar_axes.patches] == [4.5, 5]
    assert [label.get_text() for label in bar_axes.get_yticklabels()] == ["a", "b*"]
