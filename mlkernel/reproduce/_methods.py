"""Model selection and fitting for each method. No method has access to the test rows.

A method's repr is part of the cache key of its results, so every setting must be a field.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, scale

from .._features.convolution import ConvolutionalArcCosine, Stage
from .._layers import Affine, Gaussian, Layer
from .._machine.estimator import KernelMachine
from .._mkm import MKMClassifier
from .._search import KernelMachineCV


class FittedClassifier(NamedTuple):
    """A fitted classifier, its validation score, and the settings selected by validation."""

    model: Any
    validation_score: float | None = None
    settings: str = ""


class ExperimentMethod(Protocol):
    """A procedure that fits a classifier to training rows."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> FittedClassifier:
        """Select a model on the validation rows, and fit it."""


@dataclass(frozen=True)
class GaussianSVM:
    """The baseline. The gamma candidates are `multiples` over the pixels' summed variance."""

    multiples: tuple[float, ...] = (0.25, 0.5, 1, 2, 4)
    Cs: tuple[float, ...] = (1, 4, 16, 64)

    def fit(self, X: np.ndarray, y: np.ndarray) -> FittedClassifier:
        variance = X.var(axis=0, dtype=float).sum()
        candidates = [[Gaussian(multiple / variance)] for multiple in self.multiples]
        split = PredefinedSplit(np.where(make_validation_mask(len(y)), 0, -1))
        search = KernelMachineCV(candidates, Cs=self.Cs, cv=split, scale=False).fit(X, y)
        settings = "gamma={layers[0].gamma:.3g} C={C:g}".format_map(search.best_params_)
        return FittedClassifier(search, search.best_score_, settings)


@dataclass(frozen=True)
class MKM:
    """A multilayer kernel machine, whose layers are not fitted to the validation rows."""

    layers: tuple[int | Layer, ...]
    scale: bool = False

    def fit(self, X: np.ndarray, y: np.ndarray) -> FittedClassifier:
        model = MKMClassifier(self.layers, scale=self.scale)
        model.fit(X, y, validation_rows=make_validation_mask(len(y)))
        widths = "-".join(map(str, model.widths_))
        return FittedClassifier(model, model.validation_score_, f"widths={widths}")


@dataclass(frozen=True)
class NNGP:
    """The Gaussian process of Lee et al., with fixed settings and no model selection."""

    depth: int
    weight_variance: float
    bias_variance: float
    C: float = 1e10
    max_memory: str = "4GB"

    def fit(self, X: np.ndarray, y: np.ndarray) -> FittedClassifier:
        input_layer = Affine(self.weight_variance / X.shape[1], self.bias_variance)
        # The kernel of degree 1 is twice that of a ReLU layer.
        hidden_affine = Affine(self.weight_variance / 2, self.bias_variance)
        hidden_layers: list[int | Layer] = [1, hidden_affine]
        layers = [input_layer, *hidden_layers * self.depth]
        machine = KernelMachine(
            layers, solver="ridge", C=self.C, scale=False, max_memory=self.max_memory
        )
        standardizer = FunctionTransformer(lambda X: scale(X.astype(float), axis=1))
        return FittedClassifier(make_pipeline(standardizer, machine).fit(X, y))


@dataclass(frozen=True)
class Convolutional:
    """Convolutional features followed by a `KernelMachine`, with fixed settings."""

    stages: tuple[Stage, ...]
    layers: tuple[int, ...] = (1, 2, 1)
    solver: str = "svm"
    C: float = 10
    n_landmarks: int | None = None

    def fit(self, X: np.ndarray, y: np.ndarray) -> FittedClassifier:
        features = ConvolutionalArcCosine((28, 28), self.stages, random_state=0)
        machine = KernelMachine(
            self.layers,
            solver=self.solver,
            C=self.C,
            n_landmarks=self.n_landmarks,
            random_state=0,
        )
        return FittedClassifier(make_pipeline(features, machine).fit(X, y))


def make_validation_mask(n_rows: int) -> np.ndarray:
    """Return a mask of the last 2,000 rows, or of the last sixth if `n_rows` < 8,000."""
    validation_count = 2000 if n_rows >= 8000 else n_rows // 6
    return np.arange(n_rows) >= n_rows - validation_count
