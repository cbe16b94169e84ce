"""The fitting code shared by `KernelMachine`, a search's folds and the search's refit."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from .._inputs.column_subset import ColumnSubsetScaling, build_scaling, estimate_scaling_bytes
from .._inputs.input_maps import ScaledRows
from .._inputs.pixels import fit_pixel_scaling
from .._inputs.scaling import Scaling
from .._inputs.table import Features
from .._inputs.targets import Targets
from .._kernels.gram import Gram
from .._kernels.gram_storage import open_grams
from .._kernels.stack import Stack
from .._layers import Layer
from .._layers.images import Image, get_image_layer
from .._runtime.runtime import Runtime
from .._solvers.base import VECTORS_PER_ROW, Solution, Solver
from .._solvers.coding import OutputCoding
from .._utils.arrays import get_working_dtype
from .model import FittedModel
from .posterior import Posterior
from .settings import ModelSettings
from .tuning import resolve_gamma, sample_vectors, should_use_float64, tune_stack


class FitResult(NamedTuple):
    """A solution with the problem that it solves. Only `build_model` copies rows."""

    gram: Gram
    targets: Targets
    solution: Solution
    coding: OutputCoding | None

    @property
    def support(self) -> np.ndarray:
        """The indices in X of the support rows."""
        rows = self.gram.rows.indices[self.solution.support]
        distributed_dataset = self.targets.distributed_dataset
        return distributed_dataset.sample_indices[rows] if distributed_dataset else rows

    def build_model(self) -> FittedModel:
        """Return the fitted model, which stores a copy of the support rows only."""
        solution = self.solution
        expansion = solution.build_expansion(self.gram)
        posterior = Posterior(*solution.gaussian_process) if solution.gaussian_process else None
        fits_float32 = self.targets.is_float32_sufficient()
        return FittedModel(expansion, self.coding, self.targets.shape, posterior, fits_float32)


def build_grams(
    settings: ModelSettings,
    candidates: Sequence[tuple[Layer, ...]],
    X: Features,
    weights: np.ndarray,
    train_targets: Targets,
    rows: np.ndarray,
    runtime: Runtime,
    is_shared: bool = False,
) -> Iterator[Gram]:
    """Fit the scaling to the weighted rows of X, and yield each candidate's Gram matrix.

    `train_targets` are the targets of the weighted rows. Each matrix is that of ``X[rows]``.
    `is_shared` means that each matrix will be used for many fits.
    """
    for image, group in groupby(candidates, get_image_layer):
        group_layers = [resolve_gamma(layers, X, weights, settings.scale) for layers in group]
        remaining_runtime = _reserve_memory(settings, group_layers, X, runtime)
        scaling = _fit_scaling(settings, image, X, weights, train_targets, runtime)
        stacks = _tune_stacks(settings, group_layers, X, weights, scaling)
        # The Gram matrix of images is too expensive to compute twice.
        storage = settings.solver.get_storage_policy(len(rows), is_shared or image is not None)
        yield from open_grams(stacks, ScaledRows(X, scaling, rows), storage, remaining_runtime)


def _reserve_memory(
    settings: ModelSettings,
    candidates: Sequence[tuple[Layer, ...]],
    X: Features,
    runtime: Runtime,
) -> Runtime:
    """Check that scaling X fits in memory, and reserve what the costliest candidate needs."""
    n_rows, n_columns = X.shape
    runtime.reserve_memory(8 * VECTORS_PER_ROW * n_rows, f"Fitting {n_rows:,} rows")
    if settings.scale:
        runtime.reserve_memory(
            estimate_scaling_bytes(X), f"Scaling {n_columns:,} columns", ", or use scale=False"
        )
    image = get_image_layer(candidates[0])
    if image is None:
        return runtime
    image._check_feature_count(n_columns)
    stacks = [Stack(layers, settings.ntk, "float64") for layers in candidates]
    runtimes = [stack.reserve_memory(runtime) for stack in stacks]
    return min(runtimes, key=lambda reserved: reserved.available_bytes)


def _fit_scaling(
    settings: ModelSettings,
    image: Image | None,
    X: Features,
    weights: np.ndarray,
    targets: Targets,
    runtime: Runtime,
) -> Scaling | ColumnSubsetScaling:
    """Return the scaling of the weighted rows of X: by channel for images, else by column."""
    if image and settings.scale:
        return fit_pixel_scaling(X, weights, image._n_channels)
    # With bounded coefficients, the few rows in a tail cannot compensate for its compression.
    keeps_trends = settings.solver.has_bounded_coefficients and targets.classes is None
    allow_sparse = runtime.backend.supports_sparse
    return build_scaling(
        X, weights, settings.scale, allow_sparse, targets if keeps_trends else None
    )


def _tune_stacks(
    settings: ModelSettings,
    candidates: Sequence[tuple[Layer, ...]],
    X: Features,
    weights: np.ndarray,
    scaling: Scaling | ColumnSubsetScaling,
) -> list[Stack]:
    """Return each candidate's stack, in the lowest precision that suffices for all of them."""
    can_shift = settings.solver.is_offset_invariant
    for dtype in (get_working_dtype(X), "float64"):
        sample = sample_vectors(X, weights, scaling, dtype)
        stacks = [
            tune_stack(layers, settings.ntk, settings.scale, can_shift, sample)
            for layers in candidates
        ]
        if not any(map(should_use_float64, stacks)):
            break
    return stacks


def fit_path(
    solver: Solver, gram: Gram, targets: Targets, Cs: Sequence[float], runtime: Runtime
) -> list[FitResult]:
    """Fit `targets`, one per row of `gram`, for each of the ascending `Cs`."""
    coding = solver.coding(targets.n_classes) if targets.n_classes else None
    solutions = solver.solve(gram, targets, Cs, runtime)
    return [FitResult(gram, targets, solution, coding) for solution in solutions]
