"""The configurations that a search evaluates: the user's grid or the default grid."""

from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .._layers import Affine, Layer, parse_layers
from .._layers.parsing import check_depth, is_sequence
from .._machine.fixed import FixedKernelMixin
from .._machine.settings import ModelSettings
from .._solvers import SOLVERS
from .._utils.parameters import check_count, check_positive

# A large bias makes all angles small, and there a layer of degree 1 changes them little.
NEARLY_LINEAR_LAYERS = (Affine(1.0, 100.0), 1)
# Degree 2 narrows a kernel and degree 0 makes it non-smooth, so these stacks range from wide
# to narrow kernels for both smooth and non-smooth targets.
DEFAULT_LAYERS = (NEARLY_LINEAR_LAYERS, (1,), (1, 2, 1), (2, 2, 2, 2), (0,), (2, 2, 2, 0))
DEFAULT_CS = (1 / 64, 1 / 16, 0.25, 1.0, 4.0, 16.0, 64.0, 256.0)


class Configuration(NamedTuple):
    """One row of `cv_results_`: the parameters as given, and their validated values."""

    parameters: dict[str, Any]
    solver: str
    layers: tuple[Layer, ...]
    C: float

    @property
    def is_nearly_linear(self) -> bool:
        """Whether this is the default search's nearly linear model."""
        return self.solver == "ridge" and self.layers == parse_layers(NEARLY_LINEAR_LAYERS)


class SearchPlan(NamedTuple):
    """Each solver's `ModelSettings`, and the configurations in GridSearchCV's order."""

    settings_by_solver: dict[str, ModelSettings]
    configurations: list[Configuration]
    is_default: bool


def make_search_plan(search: FixedKernelMixin, layers: Any, depth: Any, Cs: Any) -> SearchPlan:
    """Validate the parameters of `search`, and list its configurations."""
    if isinstance(Cs, Integral):  # as in LogisticRegressionCV
        Cs = np.logspace(-4, 4, check_count(Cs, "Cs")).tolist()
    candidates = _check_candidates(layers, depth)
    checked_Cs = _check_Cs(Cs)
    stacks = [parse_layers(**candidate) for candidate in candidates]
    is_default = (
        depth is None
        and stacks == list(map(parse_layers, DEFAULT_LAYERS))
        and checked_Cs == list(DEFAULT_CS)
    )
    solver_names = [search.solver or ("svm" if search.n_landmarks is None else "ridge")]
    if is_default and search.solver is None and search.n_landmarks is None:
        solver_names = list(SOLVERS)
    settings_by_solver = {
        solver_name: search._build_settings(solver_name) for solver_name in solver_names
    }
    if search.random_state is None:
        seed = int(np.random.default_rng().integers(2**31))  # same landmarks for all candidates
        for solver_name, settings in settings_by_solver.items():
            settings_by_solver[solver_name] = replace(
                settings, solver=replace(settings.solver, random_state=seed)
            )
    configurations = [
        Configuration(
            {"C": given_C}
            | candidate_params
            | ({"solver": solver_name} if len(solver_names) > 1 else {}),
            solver_name,
            stack,
            C,
        )
        for given_C, C in zip(Cs, checked_Cs, strict=True)
        for candidate_params, stack in zip(candidates, stacks, strict=True)
        for solver_name in solver_names
    ]
    return SearchPlan(settings_by_solver, configurations, is_default)


def _check_candidates(layers: Any, depth: Any) -> list[dict[str, Any]]:
    """Return each candidate's `layers`, and its `depth` if `depth` is not None."""
    is_one_stack = is_sequence(layers) and not all(map(is_sequence, layers))
    if is_one_stack and depth is not None:
        layers = [layers]
    elif is_one_stack or not (is_sequence(layers) and len(layers)):
        raise ValueError(
            "layers must be a list of candidate stacks, such as [[1], [1, 2, 1]], "
            f"got {layers!r}."
        )
    if depth is None:
        return [{"layers": stack} for stack in layers]
    if not len(depths := depth if is_sequence(depth) else [depth]):
        raise ValueError("depth must be a list of depths, such as [1, 2, 3], but is empty.")
    return [
        {"depth": check_depth(candidate_depth), "layers": stack}
        for candidate_depth in depths
        for stack in layers
    ]


def _check_Cs(Cs: Any) -> list[float]:
    if np.ndim(Cs) != 1 or not len(Cs):
        raise ValueError(
            f"Cs must be a list of values of C, such as [1, 10], or their count; got {Cs!r}."
        )
    return [check_positive(C, "Each of Cs") for C in Cs]
