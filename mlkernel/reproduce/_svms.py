"""The arc-cosine SVMs of a table, which are fitted and tested together.

They differ only in their layers, so they share one computation of the inner products.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._inputs.targets import encode_targets
from .._kernels.gram import Gram
from .._kernels.multilayer import MultilayerKernel
from .._kernels.shared_prefixes import multiply_shared_kernels
from .._layers import Affine, Layer, parse_layers
from .._machine.fitting import FitResult, build_grams, fit_path
from .._machine.settings import ModelSettings
from .._runtime.runtime import Runtime
from .._solvers import SvmSolver
from .._utils.arrays import ALL
from ._methods import make_validation_mask

SETTINGS = ModelSettings(
    SvmSolver(), "classification", scale=False, ntk=False, class_weight=None
)


@dataclass(frozen=True)
class ArcCosineSVM:
    """The SVM of Cho and Saul: one layer of `degree`, then `depth - 1` layers of degree 1."""

    degree: int
    depth: int
    Cs: tuple[float, ...] = tuple(4**power for power in range(8))

    def build_layers(self, X: np.ndarray) -> tuple[Layer, ...]:
        """Return the layers, scaled to a mean diagonal of 1 so that all degrees share `Cs`."""
        layers = [self.degree] + [1] * (self.depth - 1)
        diagonal = MultilayerKernel(layers).diag(X).mean(dtype=float)
        return parse_layers([*layers, Affine(1 / diagonal, 0)])


class TunedSvm(NamedTuple):
    """A fit to all training rows, with the C selected on the validation rows."""

    fit: FitResult
    validation_score: float
    C: float


def fit_svms(
    methods: Sequence[ArcCosineSVM], X: np.ndarray, y: np.ndarray, runtime: Runtime
) -> list[TunedSvm]:
    """Select C and fit each of `methods`, in parallel on the threads of `runtime`."""
    weights = np.ones(len(y))
    held_out = make_validation_mask(len(y))
    targets = encode_targets(y, weights, SETTINGS.task, None)
    train_indices = np.flatnonzero(~held_out)
    validation_indices = np.flatnonzero(held_out)
    n_workers = min(runtime.n_threads, len(methods))
    thread_runtime = runtime.make_thread_runtime()
    tuned_by_method: dict[ArcCosineSVM, TunedSvm] = {}

    def select_and_refit(gram: Gram, Cs: Sequence[float]) -> TunedSvm:
        fits = fit_path(
            SETTINGS.solver,
            gram.select_rows(train_indices),
            targets[train_indices],
            Cs,
            thread_runtime,
        )
        combinations = [
            (train_indices[fit.solution.support], fit.solution.coefficients) for fit in fits
        ]
        products = gram.compute_cross_products(validation_indices, combinations, thread_runtime)
        scores = [
            np.mean(_predict_labels(*pair) == y[validation_indices])
            for pair in zip(fits, products, strict=True)
        ]
        C = Cs[scores.index(max(scores))]
        (fit,) = fit_path(SETTINGS.solver, gram, targets, [C], thread_runtime)
        # Drop the stored matrix, which is large and is about to be overwritten.
        return TunedSvm(
            fit._replace(gram=Gram(gram.stack, gram.rows, gram.backend)), float(max(scores)), C
        )

    def fit_methods(assigned_methods: Sequence[ArcCosineSVM]) -> None:
        stacks = [method.build_layers(X) for method in assigned_methods]
        grams = build_grams(
            SETTINGS, stacks, X, weights, targets, targets.rows, thread_runtime, is_shared=True
        )
        for method, gram in zip(assigned_methods, grams, strict=True):
            tuned_by_method[method] = select_and_refit(gram, method.Cs)

    runtime.map(
        fit_methods, [methods[worker_index::n_workers] for worker_index in range(n_workers)]
    )
    return [tuned_by_method[method] for method in methods]


def predict_svms(
    fits: Sequence[FitResult], X: np.ndarray, runtime: Runtime
) -> list[np.ndarray]:
    """Return each fit's labels for the rows of X."""
    rows = fits[0].gram.rows
    stacks = [fit.gram.stack for fit in fits]
    coefficients = [np.zeros((len(rows), len(fit.solution.intercept))) for fit in fits]
    for dense_coefficients, fit in zip(coefficients, fits, strict=True):
        dense_coefficients[fit.solution.support] = sparse.csr_array(
            fit.solution.coefficients
        ).toarray()
    dtype = stacks[0].dtype
    test_vectors = rows.scaling.compute_vectors(X, ALL, dtype)
    train_vectors = rows.compute_vectors(ALL, dtype)
    products = multiply_shared_kernels(
        stacks, test_vectors, train_vectors, coefficients, runtime
    )
    return [_predict_labels(*pair) for pair in zip(fits, products, strict=True)]


def _predict_labels(fit: FitResult, products: np.ndarray) -> np.ndarray:
    assert fit.coding is not None
    outputs = np.add(products, fit.solution.intercept, order="C")
    return np.asarray(fit.targets.classes)[fit.coding.predict_labels(outputs)]
