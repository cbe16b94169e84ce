"""The `reproduce` entry point: validates the arguments, runs the tables, writes the files."""

from itertools import groupby
from os import PathLike
from pathlib import Path

from tqdm import tqdm

from .._utils.parameters import check_choice, check_flag
from ._data import DatasetSource, MissingDataError
from ._measuring import evaluate_cells
from ._report import ReportSection, format_markdown, write_reports
from ._result import Result
from ._tables import EXPERIMENT_TABLES

TABLES = (*EXPERIMENT_TABLES, "all")
QUICK_RUN_NOTE = "A quick run: expect higher errors than on the full data sets."


def reproduce(
    table: str,
    data: str | PathLike[str] | None = None,
    out: str | PathLike[str] = "results",
    quick: bool = False,
) -> list[Result]:
    """Run a published experiment, and print the measured and the published test errors.

    A data set whose original files are missing is regenerated, and labeled as such. One that
    cannot be regenerated is reported and skipped. Each cell is saved once measured, and
    is reused only for the same rows, settings and version of mlkernel.

    Parameters
    ----------
    table : str
        One of "convex", "rectangles", "rectangles-image", "mnist-back-rand",
        "mnist-back-image", "nngp-mnist", "convolutional" and "all".
    data : path-like, default=None
        A directory of the files that `mlkernel.datasets` loads, with an optional
        subdirectory `backgrounds` of photographs. If None, the files are downloaded,
        unless `quick` is True.
    out : path-like, default="results"
        The directory for results.csv, results.md, results.png and the saved cells. The
        chart needs matplotlib.
    quick : bool, default=False
        Use at most 4,000 training and 5,000 test rows, and download nothing.

    Returns
    -------
    list of Result
        The rows of results.csv. The list can be passed directly to `pandas.DataFrame`.

    Raises
    ------
    FileNotFoundError
        If `data` is not a directory, or none of the table's data sets is available.
    ValueError
        If a file in `data` is truncated or malformed.

    Examples
    --------
    >>> from mlkernel.reproduce import reproduce
    >>> results = reproduce("convex", quick=True)  # doctest: +SKIP
    >>> len(results), results[0].data  # doctest: +SKIP
    (19, 'regenerated')
    """
    check_choice(table, "table", list(TABLES))
    check_flag(quick, "quick")
    source = DatasetSource(None if data is None else Path(data).expanduser(), quick)
    if source.directory and not source.directory.is_dir():
        raise FileNotFoundError(f"data must be an existing directory, got {source.directory}.")
    out = Path(out).expanduser()
    cache_directory = out / "cells"
    cache_directory.mkdir(parents=True, exist_ok=True)

    print(source.describe_location(), end="\n\n", flush=True)
    names = list(EXPERIMENT_TABLES) if table == "all" else [table]
    sections = []
    for name in names:
        section = _run_table(name, source, cache_directory)
        if not section.results and table != "all":
            raise FileNotFoundError(" ".join(section.notes))
        print(format_markdown(section), flush=True)
        sections.append(section)
    print(write_reports(sections, out))
    return [result for section in sections for result in section.results]


def _run_table(name: str, source: DatasetSource, cache_directory: Path) -> ReportSection:
    cells, attribution = EXPERIMENT_TABLES[name]
    results = []
    notes = []
    for dataset_name, group in groupby(cells, lambda cell: cell.dataset_name):
        try:
            loaded_dataset = source.load_dataset(dataset_name)
        except MissingDataError as error:
            notes.append(f"{dataset_name} is missing. {error}")
            continue
        notes.append(loaded_dataset.note)
        n_rows = len(loaded_dataset.dataset.y_train)
        feasible_cells = [cell for cell in group if (cell.subset_size or 0) <= n_rows]
        label = f"{dataset_name}, {loaded_dataset.origin}"
        new_results = evaluate_cells(name, feasible_cells, loaded_dataset, cache_directory)
        results += tqdm(new_results, label, len(feasible_cells), unit="cell", leave=False)
    if results:
        notes += [QUICK_RUN_NOTE, attribution] if source.quick else [attribution]
    return ReportSection(name, results, notes)
