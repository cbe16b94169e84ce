"""The angles between rows, layer by layer."""

from typing import Any, Self

import numpy as np

from .._inputs.checks import check_matrix
from .._inputs.column_subset import build_scaling
from .._inputs.frames import fit_table, is_frame
from .._kernels import tiles
from .._kernels.stack import Stack
from .._layers import parse_layers
from .._layers.images import reject_image_layers
from .._machine.tuning import BIAS, resolve_gamma
from ._axes import add_legend, get_or_create_axes

MAX_ROW_COUNT = 500
PERCENTILES = (5, 25, 50, 75, 95)


class AngleDisplay:
    """A plot of the distribution of angles between rows after each layer.

    Where the percentile band has zero width, further layers no longer distinguish rows.
    Create it with `from_estimator`.

    Parameters
    ----------
    angles : ndarray of shape (n_layers + 1, 5)
        The 5th, 25th, 50th, 75th and 95th percentiles in degrees. Row 0 is the input.

    Attributes
    ----------
    ax_ : matplotlib Axes
        Set by `plot`.
    figure_ : matplotlib Figure
        Set by `plot`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from mlkernel import KernelMachine
    >>> from mlkernel.plotting import AngleDisplay
    >>> display = AngleDisplay.from_estimator(KernelMachine([1] * 8), load_iris().data)
    >>> display.angles.shape
    (9, 5)
    """

    def __init__(self, angles: np.ndarray) -> None:
        self.angles = angles

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, *, ax: Any = None) -> Self:
        """Plot the angles among up to 500 evenly spaced rows of X.

        Parameters
        ----------
        estimator : KernelMachine, KernelMachineCV or MultilayerKernel
            Provides the layers, and whether X is scaled first. Only a search must be fitted.
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            At least two rows.
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a new figure.

        Returns
        -------
        AngleDisplay
            The display.
        """
        estimator = getattr(estimator, "best_estimator_", estimator)
        layers = parse_layers(estimator.layers, estimator.depth)
        reject_image_layers(layers, "AngleDisplay")
        scale = getattr(estimator, "scale", False)
        if scale and is_frame(X):
            X = fit_table(X, np.ones(len(X)), np.inf)[0]
        else:
            X = check_matrix(X, "X", allow_missing=scale)
        if X.shape[0] < 2:
            raise ValueError(f"X needs at least two rows to have an angle, got {X.shape[0]}.")
        scaling = build_scaling(X, np.ones(X.shape[0]), scale)
        layers = resolve_gamma(layers, X, np.ones(X.shape[0]), scale)
        row_indices = np.linspace(0, X.shape[0] - 1, min(X.shape[0], MAX_ROW_COUNT)).astype(int)
        rows = scaling.compute_vectors(X, row_indices, "float64")
        pair_indices = np.triu_indices(len(rows), 1)
        angles = []
        for depth in range(len(layers) + 1):
            layer_prefix = (BIAS,) * scale + layers[:depth]
            stack = Stack(layer_prefix, False, "float64", is_normalized=True)
            inputs = stack.prepare_inputs(rows)
            cosines = tiles.compute_tile(inputs, inputs)[pair_indices].clip(-1, 1)
            angles.append(np.percentile(np.degrees(np.arccos(cosines)), PERCENTILES))
        return cls(np.array(angles)).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the median and the percentile bands.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a new figure.

        Returns
        -------
        AngleDisplay
            This display.
        """
        self.ax_, self.figure_ = get_or_create_axes(ax)
        depths = np.arange(len(self.angles))
        angles = self.angles.T
        (line,) = self.ax_.plot(depths, angles[2], marker="o", label="median")
        for lower_index, opacity, label in [(1, 0.35, "middle half"), (0, 0.15, "5% to 95%")]:
            style = {"color": line.get_color(), "alpha": opacity, "linewidth": 0}
            lower, upper = angles[[lower_index, 4 - lower_index]]
            self.ax_.fill_between(depths, lower, upper, label=label, **style)
        self.ax_.set(
            xlabel="layers passed", ylabel="angle between rows (degrees)", ylim=(0, None)
        )
        add_legend(self.ax_)
        return self
