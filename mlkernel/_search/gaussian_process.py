"""A Gaussian process for `return_std`, if the selected model is not exact ridge."""

from dataclasses import replace

import numpy as np

from .._layers.images import get_image_layer
from .._machine.fitting import build_grams, fit_path
from .._machine.model import FittedModel
from .._runtime.runtime import Runtime
from .._solvers.ridge.solver import RidgeSolver
from .grid import SearchGrid

MAX_ROW_COUNT = 3000
MAX_IMAGE_COUNT = 100  # lower, because image kernels are slow to compute


def fit_gaussian_process(grid: SearchGrid, config_index: int, runtime: Runtime) -> FittedModel:
    """Fit exact ridge regression with the selected stack and C on a sample of the rows."""
    configuration = grid.configurations[config_index]
    settings = grid.settings_by_solver[configuration.solver]
    settings = replace(settings, solver=RidgeSolver(settings.scale, tol=settings.solver.tol))
    max_row_count = MAX_IMAGE_COUNT if get_image_layer(configuration.layers) else MAX_ROW_COUNT
    targets = grid.targets[np.sort(grid.ranks[grid.targets.rows].argsort()[:max_row_count])]
    X = grid.data.X
    weights = np.bincount(grid.targets.rows, grid.targets.weights, X.shape[0])
    (gram,) = build_grams(
        settings, [configuration.layers], X, weights, targets, targets.rows, runtime
    )
    (fit,) = fit_path(settings.solver, gram, targets, [configuration.C], runtime)
    return fit.build_model()
