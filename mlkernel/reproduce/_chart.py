"""The chart of a run: measured and published test errors, with one panel per table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ._result import Result, is_depth_comparison

PANEL_INCHES = 5.6, 3.6
BASELINE_MODEL = "SVM-RBF"
PUBLISHED_STYLE: dict[str, Any] = {"marker": "o", "markerfacecolor": "white", "linewidth": 1}


def draw_chart(tables: Sequence[Sequence[Result]]) -> Figure:
    """Return the figure. It does not use pyplot, so it needs no display."""
    n_columns = min(2, len(tables))
    n_rows = -(-len(tables) // n_columns)
    width, height = PANEL_INCHES
    figure = Figure((width * n_columns, height * n_rows), dpi=110, layout="constrained")
    for panel_number, results in enumerate(tables, 1):
        axes = figure.add_subplot(n_rows, n_columns, panel_number)
        draw_panel = _draw_depth_curves if is_depth_comparison(results) else _draw_grouped_bars
        draw_panel(axes, results)
        origins = " and ".join(sorted({result.data for result in results}))
        row_counts = {result.train_rows for result in results}
        title_suffix = f", {row_counts.pop():,} rows" if len(row_counts) == 1 else ""
        axes.set_title(f"{results[0].table}: {origins}{title_suffix}", loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    return figure


def _draw_depth_curves(axes: Axes, results: Sequence[Result]) -> None:
    """Draw error against depth for each kernel, and the baseline as a horizontal line."""
    lines: dict[str, list[Result]] = {}
    for result in results:
        if result.model == BASELINE_MODEL:
            axes.axhline(result.error, color="grey", label=BASELINE_MODEL)
            if result.published is not None:
                axes.axhline(result.published, color="grey", linestyle=":", linewidth=1)
        elif result.depth == 0:
            lines["no layers"] = [result]
        else:
            label = result.model if result.degree is None else f"degree {result.degree}"
            lines.setdefault(label, []).append(result)
    # Sorting by label gives each degree the same color in every panel.
    for label, line in sorted(lines.items(), key=lambda item: item[0].lower()):
        depths, errors, published, error_bars = _collect_plot_arrays(line)
        color = axes.errorbar(depths, errors, error_bars, fmt="o-", label=label)[0].get_color()
        axes.plot(depths, published, ":", color=color, zorder=1, **PUBLISHED_STYLE)
    axes.plot([], [], ":", color="black", label="published", **PUBLISHED_STYLE)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Depth", ylabel="Test error, %")


def _draw_grouped_bars(axes: Axes, results: Sequence[Result]) -> None:
    """Draw a bar for each model, grouped by data set or by training row count."""
    has_multiple_datasets = len({result.set for result in results}) > 1
    group_labels = [
        result.set + "*" * (result.data == "regenerated")
        if has_multiple_datasets
        else f"{result.train_rows:,} rows"
        for result in results
    ]
    unique_labels = list(dict.fromkeys(group_labels))
    for model_index, model in enumerate(dict.fromkeys(result.model for result in results)):
        indices = [i for i, result in enumerate(results) if result.model == model]
        bar_positions = [
            unique_labels.index(group_labels[i]) + 0.4 * model_index - 0.2 for i in indices
        ]
        _, errors, published, error_bars = _collect_plot_arrays([results[i] for i in indices])
        color = "lightgrey" if model == BASELINE_MODEL else "C0"
        axes.barh(bar_positions, errors, 0.4, xerr=error_bars, color=color, label=model)
        axes.plot(published, bar_positions, linestyle="", color="black", **PUBLISHED_STYLE)
    axes.plot([], [], linestyle="", color="black", label="published", **PUBLISHED_STYLE)
    axes.set_yticks(range(len(unique_labels)), unique_labels)
    axes.invert_yaxis()
    label_suffix = " (* regenerated)" if any("*" in label for label in unique_labels) else ""
    axes.set_xlabel(f"Test error, %{label_suffix}")


def _collect_plot_arrays(results: Sequence[Result]) -> tuple[np.ndarray, ...]:
    """Return depths, errors, published errors (NaN if none) and error bars."""
    rows = [(r.depth, r.error, r.published, r.low, r.high) for r in results]
    depths, errors, published, low, high = np.array(rows, float).T
    return depths, errors, published, np.array([errors - low, high - errors])
