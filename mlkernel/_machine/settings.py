"""Validated estimator parameters."""

from dataclasses import dataclass

from .._inputs.targets import ClassWeight
from .._solvers.base import Solver

TASKS = ["classification", "regression", None]


@dataclass(frozen=True)
class ModelSettings:
    """The validated parameters that determine a model, other than its layers and C."""

    solver: Solver
    task: str | None
    scale: bool
    ntk: bool
    class_weight: ClassWeight
