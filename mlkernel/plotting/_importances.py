"""The feature importances of a learned kernel."""

from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._utils.parameters import check_count
from ._axes import get_or_create_axes


class ImportanceDisplay:
    """A bar chart of the largest feature importances of a learned kernel.

    Create it with `from_estimator`.

    Parameters
    ----------
    importances : dict of str to float
        The importance of each column by name, as a fraction, in descending order.

    Attributes
    ----------
    ax_ : matplotlib Axes
        Set by `plot`.
    figure_ : matplotlib Figure
        Set by `plot`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from mlkernel import LearnedKernelMachine
    >>> from mlkernel.plotting import ImportanceDisplay
    >>> machine = LearnedKernelMachine().fit(*load_iris(return_X_y=True, as_frame=True))
    >>> sorted(ImportanceDisplay.from_estimator(machine, most=2).importances)
    ['petal length (cm)', 'petal width (cm)']
    """

    def __init__(self, importances: dict[str, float]) -> None:
        self.importances = importances

    @classmethod
    def from_estimator(cls, estimator: Any, *, most: int = 20, ax: Any = None) -> Self:
        """Plot a fitted machine's `feature_importances_`.

        Parameters
        ----------
        estimator : LearnedKernelMachine
            A fitted estimator.
        most : int, default=20
            The maximum number of columns to show.
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a new figure.

        Returns
        -------
        ImportanceDisplay
            The display.
        """
        check_is_fitted(estimator)
        importances = estimator.feature_importances_
        default_names = [f"x{j}" for j in range(len(importances))]
        names = getattr(estimator, "feature_names_in_", default_names)
        order = np.argsort(-importances, kind="stable")[: check_count(most, "most")]
        return cls({names[column]: float(importances[column]) for column in order}).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the bars.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a new figure.

        Returns
        -------
        ImportanceDisplay
            This display.
        """
        self.ax_, self.figure_ = get_or_create_axes(ax, integer_ticks=False)
        bar_positions = np.arange(len(self.importances))
        self.ax_.barh(bar_positions, list(self.importances.values()))
        self.ax_.set_yticks(bar_positions, list(self.importances), parse_math=False)
        y_limits = len(bar_positions) - 0.4, -0.6
        self.ax_.set(xlabel="fraction of the effect on the outputs", ylim=y_limits)
        return self
