"""Random features that approximate the arc-cosine kernel with a finite-width network."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from .._inputs.checks import check_rows
from .._layers import ArcCosine, LayersLike, parse_layers
from .._layers.builtin import build_program
from .._runtime.runtime import open_runtime
from .._utils import memory
from .._utils.arrays import convert_to_float, get_working_dtype, split_range
from .._utils.parameters import check_count


class ArcCosineSampler(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A random network whose inner products converge to the multilayer kernel with its width.

    Each layer is ``sqrt(2 / n_components) * step(w.x) * (w.x)**degree`` with standard
    normal weights. The approximation error decreases as ``1 / sqrt(n_components)``.

    Parameters
    ----------
    layers : sequence of float or ArcCosine, default=(1,)
        The degree of each layer, from input to output.
    n_components : int, default=100
        The width of every layer.
    n_jobs : int, default=None
        The number of threads. None uses all cores not taken by an outer parallel search.
    random_state : int or RandomState, default=None
        The seed of the weights.

    Attributes
    ----------
    weights_ : list of ndarray of shape (n_inputs, n_components)
        One matrix for each layer.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names, if X had column names.

    Examples
    --------
    >>> from mlkernel import ArcCosineSampler
    >>> sampler = ArcCosineSampler([1], n_components=100_000, random_state=0)
    >>> features = sampler.fit_transform([[1.0, 0.0], [0.0, 1.0]])
    >>> (features @ features.T).round(1)  # the kernel is 1 and 1 / pi
    array([[1. , 0.3],
           [0.3, 1. ]])
    """

    def __init__(
        self,
        layers: LayersLike = (1,),
        *,
        n_components: int = 100,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.layers = layers
        self.n_components = n_components
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Sample the weights.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Only its number of features and its dtype are used.
        y : None
            Ignored.

        Returns
        -------
        ArcCosineSampler
            This transformer.
        """
        degrees = _get_layer_degrees(self.layers)
        width = check_count(self.n_components, "n_components")
        X = check_rows(self, X, reset=True)
        input_widths = [X.shape[1]] + [width] * (len(degrees) - 1)
        memory.check_usable_memory(
            8 * sum(input_widths) * width, "The network", "Decrease n_components."
        )
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        self.weights_ = [
            rng.standard_normal((input_width, width)).astype(get_working_dtype(X), copy=False)
            for input_width in input_widths
        ]
        self._degrees = degrees
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the activations of the last layer.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The input rows.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            float32 if X is, and otherwise float64.
        """
        check_is_fitted(self, "weights_")
        X = check_rows(self, X, reset=False)
        shape = (X.shape[0], self._n_features_out)
        error_hint = "Transform fewer rows at a time."
        out = memory.allocate_result(shape, get_working_dtype(X), error_hint)
        weights = [matrix.astype(out.dtype, copy=False) for matrix in self.weights_]

        def transform_rows(rows: slice) -> None:
            activations = convert_to_float(X[rows], out.dtype)
            for degree, matrix in zip(self._degrees, weights, strict=True):
                activations = _apply_activation(activations @ matrix, degree)
            out[rows] = activations

        operation_count = len(out) * sum(matrix.size for matrix in weights)
        blocks = split_range(len(out), 256)
        open_runtime(self.n_jobs).map(transform_rows, blocks, operation_count)
        return out

    @property
    def _n_features_out(self) -> int:
        return self.weights_[-1].shape[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _get_layer_degrees(layers: object) -> list[float]:
    degrees = []
    for layer in parse_layers(layers):
        if not (isinstance(layer, ArcCosine) and build_program([layer]) == [layer]):
            raise ValueError(f"ArcCosineSampler has arc-cosine layers only, got {layer!r}.")
        degrees.append(layer.degree)
    return degrees


def _apply_activation(inputs: np.ndarray, degree: float) -> np.ndarray:
    """Apply the activation of this `degree` to `inputs` in place, times sqrt(2 / width)."""
    with np.errstate(over="ignore", invalid="ignore"):
        if degree == 0:
            np.sign(inputs, out=inputs)
            inputs += 1
            inputs /= 2
        else:
            np.maximum(inputs, 0, out=inputs)
            if degree != 1:
                np.power(inputs, degree, out=inputs, where=inputs > 0 if degree < 0 else True)
        inputs *= math.sqrt(2 / inputs.shape[1])
    if not np.isfinite(inputs.max()):
        raise ValueError(
            f"The activations of degree {degree} overflow {inputs.dtype}. Scale the rows of X "
            "to a norm of about 1."
        )
    return inputs
