"""Solvers, which compute model coefficients from a Gram matrix and targets."""

from .base import Solver
from .ridge.solver import RidgeSolver
from .svm.solver import SvmSolver

SOLVERS: dict[str, type[Solver]] = {"svm": SvmSolver, "ridge": RidgeSolver}
