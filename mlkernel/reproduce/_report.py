"""Formatting of results for the terminal and results.md, and writing of the result files."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from .._utils.extras import require_module
from .._utils.files import write_atomically
from ._result import Result, is_depth_comparison


class ReportSection(NamedTuple):
    """A table's results, and the notes to print below them."""

    table: str
    results: list[Result]
    notes: list[str]


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


_COLUMNS: dict[str, Callable[[Result], object]] = {
    "Set": lambda result: result.set,
    "Data": lambda result: result.data,
    "Rows": lambda result: f"{result.train_rows:,}",
    "Model": lambda result: result.model,
    "Degree": lambda result: "" if result.degree is None else result.degree,
    "Depth": lambda result: "" if result.depth is None else result.depth,
    "Error %": lambda result: _format_number(result.error),
    "95% interval": lambda result: f"{result.low:.2f} to {result.high:.2f}",
    "Published": lambda result: _format_number(result.published),
}
_TEXT_COLUMNS = "Set", "Data", "Model"  # The other columns are numeric.
_OMITTED_IF_CONSTANT = "Set", "Rows", "Degree", "Depth"


def format_markdown(section: ReportSection) -> str:
    """Return a section as Markdown, with columns aligned for reading as plain text."""
    table, results, notes = section
    paragraphs = [f"## {table}"]
    if results:
        paragraphs.append(_format_table(results))
    if is_depth_comparison(results):
        paragraphs.append(_describe_selected_model(results))
    return "\n\n".join([*paragraphs, *notes]) + "\n"


def write_reports(sections: Sequence[ReportSection], output_directory: Path) -> str:
    """Write the result files to `output_directory`, and return a message that lists them."""
    with (
        write_atomically(output_directory / "results.csv") as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(Result._fields)
        for section in sections:
            writer.writerows(section.results)
    with write_atomically(output_directory / "results.md") as temporary_path:
        text = "\n".join(["# Results\n", *map(format_markdown, sections)])
        temporary_path.write_text(text, encoding="utf-8")

    chart_path = output_directory / "results.png"
    chart_path.unlink(missing_ok=True)  # Remove a stale chart even without matplotlib.
    try:
        require_module("matplotlib", extra="plot", purpose="The chart")
    except ImportError as error:
        return f"Wrote results.csv and results.md in {output_directory}. {error}"
    from ._chart import draw_chart

    with write_atomically(chart_path) as temporary_path:
        figure = draw_chart([section.results for section in sections if section.results])
        figure.savefig(temporary_path)
    return f"Wrote results.csv, results.md and results.png in {output_directory}."


def _format_table(results: Sequence[Result]) -> str:
    columns = []
    for title, formatter in _COLUMNS.items():
        entries = [str(formatter(result)) for result in results]
        if title in _OMITTED_IF_CONSTANT and len(set(entries)) == 1:
            continue
        width = max(map(len, [title, *entries]))
        if title in _TEXT_COLUMNS:
            columns.append([text.ljust(width) for text in [title, "-" * width, *entries]])
        else:
            separator = ":".rjust(width, "-")
            columns.append([text.rjust(width) for text in [title, separator, *entries]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _describe_selected_model(results: Sequence[Result]) -> str:
    """Describe the model with a depth that has the lowest validation (not test) error."""
    results_with_depth = [result for result in results if result.depth is not None]
    best = min(results_with_depth, key=lambda result: result.validation_error or 0)
    degree = "" if best.degree is None else f" of degree {best.degree}"
    return (
        f"The validation rows choose {best.model}{degree} at depth {best.depth}, "
        f"whose test error is {best.error:.2f}%."
    )
