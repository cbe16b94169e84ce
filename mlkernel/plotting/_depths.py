"""A search's scores against depth."""

from collections import defaultdict
from collections.abc import Collection
from itertools import cycle
from textwrap import fill
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._layers import Affine, ArcCosine, Layer, Normalize, parse_layers
from .._layers.images import ImageLayer
from .._utils.parameters import check_choice
from ._axes import add_legend, get_or_create_axes

PENALTY_PARAMETERS = {"C", "alpha"}  # each point uses the best value of these parameters
LayerBlock = tuple[Layer, ...]


class DepthDisplay:
    """A search's score against depth, with a line for each family of stacks.

    A family is a stack, its prefixes, and its extensions that repeat the last layer. Only
    nonlinear layers count as depth, unless the search varied `depth` itself. Any other varied
    parameter, except C, gets a line per value. Create it with `from_search`.

    Parameters
    ----------
    curves : dict of str to ndarray of shape (n_depths, 3)
        For each family: the depth, the mean score at the best C, and its standard error.
    metric : str, default="score"
        The name of the score.

    Attributes
    ----------
    ax_ : matplotlib Axes
        Set by `plot`.
    figure_ : matplotlib Figure
        Set by `plot`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from mlkernel import KernelMachineCV
    >>> from mlkernel.plotting import DepthDisplay
    >>> stacks = [[degree] + [1] * more for degree in (0, 2) for more in range(3)]
    >>> search = KernelMachineCV(stacks).fit(*load_iris(return_X_y=True))
    >>> list(DepthDisplay.from_search(search).curves)
    ['degree 0, then 1', 'degree 2, then 1']
    """

    def __init__(self, curves: dict[str, np.ndarray], metric: str = "score") -> None:
        self.curves = curves
        self.metric = metric

    @classmethod
    def from_search(cls, search: Any, *, metric: str | None = None, ax: Any = None) -> Self:
        """Plot the results of a search.

        Parameters
        ----------
        search : KernelMachineCV or GridSearchCV
            A fitted search, with `layers` among the searched parameters.
        metric : str, default=None
            Which of several metrics to plot. None is the one that `refit` names, or the first.
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a new figure.

        Returns
        -------
        DepthDisplay
            The display.
        """
        check_is_fitted(search)
        results = search.cv_results_
        metric = _choose_metric(search, metric)
        candidates = list(map(_strip_parameter_prefixes, results["params"]))
        if not any({"layers", "depth"} & candidate.keys() for candidate in candidates):
            raise ValueError(
                "The search did not vary layers or depth, so it has no depths to plot."
            )
        varied_names = _find_varied_parameters(candidates)
        estimator = getattr(search, "estimator", search)
        fixed_parameters = _strip_parameter_prefixes(estimator.get_params())
        candidates = [fixed_parameters | candidate for candidate in candidates]
        stacks = {_StackBlocks.from_layers(candidate["layers"]) for candidate in candidates}
        scores = results[f"mean_test_{metric}"]
        score_stds = results[f"std_test_{metric}"]
        standard_errors = score_stds / np.sqrt(max(search.n_splits_ - 1, 1))
        points: dict[str, dict[int, tuple[int, float, float]]] = defaultdict(dict)
        # In ascending order of score, the best C overwrites the others. NaN scores sort last.
        for index in np.argsort(scores)[: np.count_nonzero(~np.isnan(scores))]:
            candidate = candidates[index]
            stack = _StackBlocks.from_layers(candidate["layers"])
            depth = candidate.get("depth")
            families = {stack.format_label()}
            if depth is None:
                depth = len(stack.blocks)
                families = stack.find_family_labels(stacks)
            label_suffix = "".join(f"; {name}={candidate.get(name)!r}" for name in varied_names)
            point = depth, scores[index], standard_errors[index]
            for family in families:
                points[family + label_suffix][depth] = point
        curves = {name: np.array(sorted(points[name].values())) for name in sorted(points)}
        return cls(curves, metric).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a new figure.

        Returns
        -------
        DepthDisplay
            This display.
        """
        self.ax_, self.figure_ = get_or_create_axes(ax)
        # Offset the curves horizontally, so that points at the same depth do not overlap.
        x_offsets = np.arange(len(self.curves)) - (len(self.curves) - 1) / 2
        x_offsets *= min(0.05, 0.5 / max(1, len(self.curves)))
        markers = cycle("osD^v<>")
        for name, x_offset, marker in zip(self.curves, x_offsets, markers, strict=False):
            depths, scores, standard_errors = self.curves[name].T
            label = fill(name, 40).replace("$", r"\$")
            x = depths + x_offset
            self.ax_.errorbar(x, scores, standard_errors, marker=marker, capsize=3, label=label)
        self.ax_.set(xlabel="depth", ylabel=f"cross-validated {self.metric}")
        add_legend(self.ax_)
        return self


def _strip_parameter_prefixes(parameters: dict[str, Any]) -> dict[str, Any]:
    """Remove the `prefix__` that a pipeline or a kernel adds to parameter names."""
    return {name.split("__")[-1]: value for name, value in parameters.items()}


def _choose_metric(search: Any, metric: str | None) -> str:
    prefix = "mean_test_"
    metrics = [key.removeprefix(prefix) for key in search.cv_results_ if key.startswith(prefix)]
    if metric is None:
        return search.refit if search.refit in metrics else metrics[0]
    check_choice(metric, "metric", metrics)
    return metric


def _find_varied_parameters(candidates: list[dict[str, Any]]) -> list[str]:
    """Return the parameters that get a line for each of their values."""
    names = {name for candidate in candidates for name in candidate}
    names -= {"layers", "depth", *PENALTY_PARAMETERS}
    return sorted(
        name
        for name in names
        if len({repr(candidate.get(name)) for candidate in candidates}) > 1
    )


class _StackBlocks(NamedTuple):
    """A stack split into blocks that each end in a nonlinear layer, and its trailing layers."""

    blocks: tuple[LayerBlock, ...]
    trailing_layers: LayerBlock

    @staticmethod
    def from_layers(layers: Any) -> "_StackBlocks":
        """Split `layers` into blocks. The depth is the number of blocks."""
        blocks: list[LayerBlock] = []
        trailing_layers: LayerBlock = ()
        for layer in parse_layers(layers):
            trailing_layers += (layer,)
            if not isinstance(layer, Affine | Normalize | ImageLayer):
                blocks.append(trailing_layers)
                trailing_layers = ()
        return _StackBlocks(tuple(blocks), trailing_layers)

    def strip_repeated_blocks(self) -> "_StackBlocks":
        """Return the root: the shortest stack that gives this by repeating its last block."""
        blocks = self.blocks
        while len(blocks) > 1 and blocks[-1] == blocks[-2]:
            blocks = blocks[:-1]
        return self._replace(blocks=blocks)

    def find_family_labels(self, stacks: Collection["_StackBlocks"]) -> set[str]:
        """Return the labels of this stack's curve and of `stacks` that have it as a prefix."""
        roots = {
            other.strip_repeated_blocks()
            for other in stacks
            if other != self
            and (other.blocks[: len(self.blocks)], other.trailing_layers) == self
        }
        own_root = self.strip_repeated_blocks()
        has_shared_root = any(
            other != self and other.strip_repeated_blocks() == own_root for other in stacks
        )
        if has_shared_root or not roots:
            roots.add(own_root)
        return {root.format_label() for root in roots}

    def format_label(self) -> str:
        """Return a legend label, such as "degree 0, then 1"."""
        layers = [layer for block in (*self.blocks, self.trailing_layers) for layer in block]
        if not layers:
            return "linear"
        names = [
            f"{layer.degree:g}" if type(layer) is ArcCosine else repr(layer) for layer in layers
        ]
        if len(names) > 1:
            names[-1] = f"then {names[-1]}"
        return "degree " * (type(layers[0]) is ArcCosine) + ", ".join(names)
