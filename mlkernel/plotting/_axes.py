"""Axes utilities shared by the displays."""

from typing import Any

from .._utils.extras import require_module


def get_or_create_axes(ax: Any, integer_ticks: bool = True) -> tuple[Any, Any]:
    """Return `ax`, or new axes if it is None, and the figure."""
    require_module("matplotlib", extra="plot", purpose="mlkernel.plotting")
    from matplotlib import pyplot, ticker

    ax = pyplot.subplots(figsize=(8, 4.5), layout="constrained")[1] if ax is None else ax
    if integer_ticks:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return ax, ax.figure


def add_legend(ax: Any) -> None:
    """Add the legend to the right of the axes, so that it covers no data."""
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small")
