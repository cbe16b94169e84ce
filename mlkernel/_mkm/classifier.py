"""The multilayer kernel machine."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from .._inputs.checks import check_features, check_labeled_data, restore_state_on_error
from .._inputs.scaling import Scaling, fit_scaling
from .._inputs.sources import open_row_source
from .._inputs.table import Features, get_sources, take_features
from .._layers import Affine, Layer, LayersLike, parse_layers
from .._layers.images import reject_image_layers
from .._runtime.runtime import open_runtime
from .._utils.arrays import ALL, get_working_dtype
from .._utils.parameters import check_count, check_flag
from .energy import EnergyRule
from .kernel_pca import KernelComponents
from .lmnn import LMNN, check_loss_parameters
from .neighbors import compute_row_squared_norms
from .pruning import MAX_FEATURE_COUNT, prune_features

# Further iterations of LMNN lower its loss, but not the error on validation rows.
_METRIC_TOLERANCE = 1e-2


class MKMClassifier(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """The multilayer kernel machine of Cho and Saul (2009).

    It prunes the features by their mutual information with the class. Each layer then
    replaces them by their leading kernel principal components, and prunes those. `LMNN`
    learns a metric on the last features, and a row is classified by its neighbors in it.

    Parameters
    ----------
    layers : sequence of float or Layer, default=(0, 0)
        The kernel of each kernel PCA stage, starting at the input. A number means
        `ArcCosine` of that degree. If empty, LMNN is applied to the pruned input.
    n_neighbors : int, default=5
        The number of nearest rows per class that LMNN and prediction use.
    push : float, default=0.1
        The weight of the margin violations, above 0 and below 1, as in `LMNN`.
    scale : bool, default=True
        Parse and scale a raw table as `KernelMachine` does, and give each layer rows of
        mean squared norm 1 and a bias of variance 1. If False, each kernel receives the
        unscaled features, and X must be numeric.
    n_landmarks : int, default=6000
        The maximum number of randomly sampled rows from which a layer's components are
        computed. Memory is quadratic in it.
    n_jobs : int, default=None
        The number of threads for the kernels and LMNN. None means all cores not used by an
        outer parallel search.
    verbose : bool, default=False
        Show progress bars.
    random_state : int or RandomState, default=0
        The seed of the landmarks, the eigensolver and the rows that score the pruning.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The classes.
    features_ : ndarray
        The indices of the selected input columns, the most informative first.
    widths_ : list of int
        The number of selected features of the input, and then of each layer.
    validation_score_ : float or None
        The accuracy on the `validation_rows` of `fit`, if any were given.
    scaling_ : object
        The standardization of the selected columns.
    stages_ : list
        Each layer's projection.
    metric_ : LMNN
        The metric on the last layer's features.
    rule_ : object
        The training rows in that metric.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X had any.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from mlkernel import MKMClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> model = MKMClassifier(layers=[0, 0]).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    >>> model.transform(X).shape == (len(X), model.widths_[-1])
    True
    """

    def __init__(
        self,
        layers: LayersLike = (0, 0),
        *,
        n_neighbors: int = 5,
        push: float = 0.1,
        scale: bool = True,
        n_landmarks: int = 6000,
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.layers = layers
        self.n_neighbors = n_neighbors
        self.push = push
        self.scale = scale
        self.n_landmarks = n_landmarks
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(
        self, X: ArrayLike, y: ArrayLike, validation_rows: ArrayLike | slice | None = None
    ) -> Self:
        """Learn the features and the metric.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class labels.
        validation_rows : slice, array of indices or boolean mask, default=None
            Rows of X that are excluded from learning and scored for `validation_score_`.
            Afterward they are added to the neighbors used for prediction.

        Returns
        -------
        MKMClassifier
            This estimator.
        """
        layers = self._check_parameters()
        with restore_state_on_error(self):
            rows, targets = check_labeled_data(self, X, y, allow_raw=self.scale)
            labels = targets.values
            self.classes_ = np.asarray(targets.classes)
            held_out = _make_validation_mask(validation_rows, labels)
            features = self._fit_features(layers, rows, labels, held_out)
            self._fit_metric(features, labels, held_out)
        return self

    def _fit_metric(
        self, features: np.ndarray, labels: np.ndarray, held_out: np.ndarray
    ) -> None:
        self.metric_ = LMNN(
            self.n_neighbors,
            push=self.push,
            tol=_METRIC_TOLERANCE,
            n_jobs=self.n_jobs,
            verbose=self.verbose,
        ).fit(features[~held_out], labels[~held_out])
        features = features @ self.metric_.components_.T

        self.validation_score_ = None
        if held_out.any():
            rule = self._fit_rule(features[~held_out], labels[~held_out])
            predicted = rule.compute_energies(features[held_out]).argmin(axis=1)
            self.validation_score_ = float(np.mean(predicted == labels[held_out]))
        self.rule_ = self._fit_rule(features, labels)

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return the learned features, whose Euclidean distance is the metric.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, widths_[-1])
            Their features, in the precision of the training rows.
        """
        return self._embed_rows(X)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return the negated large-margin loss that each row would add to each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples,)
            With two classes, the score of the second class minus that of the first.
        """
        scores = -self._compute_energies(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the class to which each row would add the minimum large-margin loss.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted class labels.
        """
        class_indices = self._compute_energies(X).argmin(axis=1)
        return self.classes_[class_indices]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.scale is True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self.widths_[-1]

    def _check_parameters(self) -> tuple[Layer, ...]:
        check_loss_parameters(self.n_neighbors, self.push)
        check_flag(self.scale, "scale")
        if check_count(self.n_landmarks, "n_landmarks") < 2:
            raise ValueError(
                f"n_landmarks must be at least 2 for kernel PCA, got {self.n_landmarks!r}."
            )
        layers = parse_layers(self.layers)
        reject_image_layers(layers, "MKMClassifier")
        return layers

    def _fit_features(
        self,
        layers: tuple[Layer, ...],
        rows: Features,
        labels: np.ndarray,
        held_out: np.ndarray,
    ) -> np.ndarray:
        """Learn the pruning and layers without `held_out`; return every row's features."""
        train = np.flatnonzero(~held_out)
        weights = 1.0 - held_out
        dtype = get_working_dtype(rows)
        random_state = check_random_state(self.random_state)
        labels = labels[train]
        runtime = open_runtime(self.n_jobs, verbose=self.verbose)
        with runtime, runtime.track_progress("Layers", len(layers) + 1) as advance_progress:
            scaling = _fit_dense_scaling(rows, weights, self.scale)
            selected_columns = prune_features(
                scaling.transform(rows, train, dtype), labels, random_state, runtime
            )
            source_columns = scaling.get_source_columns(rows.shape[1])[selected_columns]
            sources = get_sources(rows)[source_columns]
            self.features_ = np.array(list(dict.fromkeys(sources)))
            rows = take_features(rows, self.features_)
            self.scaling_ = _fit_dense_scaling(rows, weights, self.scale)
            X = self.scaling_.transform(rows, ALL, dtype)
            self.stages_ = []
            self.widths_ = [X.shape[1]]
            advance_progress(1)
            for layer in layers:
                landmarks = X[random_state.permutation(train)[: self.n_landmarks]]
                kernel = (_fit_rescaling_layer(landmarks), layer) if self.scale else (layer,)
                stage = KernelComponents.fit(
                    kernel, landmarks, MAX_FEATURE_COUNT, random_state, self.n_jobs
                )
                X = stage.project_rows(X, self.n_jobs)
                selected_columns = prune_features(X[train], labels, random_state, runtime)
                X = X[:, selected_columns]
                self.stages_.append(stage.select_components(selected_columns))
                self.widths_.append(len(selected_columns))
                advance_progress(1)
        return X

    def _fit_rule(self, features: np.ndarray, labels: np.ndarray) -> EnergyRule:
        with open_runtime(self.n_jobs) as runtime:
            return EnergyRule.fit(features, labels, self.n_neighbors, self.push, runtime)

    def _embed_rows(self, X: ArrayLike) -> np.ndarray:
        # Separate from `transform`, which `set_output` can wrap to return a data frame.
        check_is_fitted(self)
        rows = check_features(self, open_row_source(X), require_dense=True)
        rows = take_features(rows, self.features_)
        features = self.scaling_.transform(rows, ALL, self.rule_.rows.dtype.name)
        for stage in self.stages_:
            features = stage.project_rows(features, self.n_jobs)
        return features @ self.metric_.components_.T

    def _compute_energies(self, X: ArrayLike) -> np.ndarray:
        features = self._embed_rows(X)
        return self.rule_.compute_energies(features)


def _fit_dense_scaling(X: Features, weights: np.ndarray, scale: bool) -> Scaling:
    """Return the input scaling with dense output, for the most frequent categories only."""
    return fit_scaling(X, weights, require_dense=True) if scale else Scaling(False)


def _fit_rescaling_layer(X: np.ndarray) -> Affine:
    """Return a layer that scales rows to mean squared norm 1 and adds a bias of variance 1."""
    return Affine(1 / (compute_row_squared_norms(X).mean(dtype=np.float64) or 1), 1.0)


def _make_validation_mask(rows: ArrayLike | slice | None, labels: np.ndarray) -> np.ndarray:
    held_out = np.zeros(len(labels), bool)
    if rows is not None:
        if np.isscalar(rows):
            raise ValueError(
                "validation_rows must be a slice, an index array or a boolean mask, such as "
                f"slice(-100, None), got {rows!r}."
            )
        try:
            held_out[rows if isinstance(rows, slice) else np.asarray(rows)] = True
        except IndexError as error:
            raise ValueError(f"validation_rows does not select rows of X: {error}") from error
    if len(np.unique(labels[~held_out])) <= labels.max():
        raise ValueError("validation_rows must leave at least 1 training row in every class.")
    return held_out
