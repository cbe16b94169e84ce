"""The scikit-learn transformer."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from ..._inputs.checks import check_rows, restore_state_on_error
from ..._runtime.runtime import Runtime, open_runtime
from ..._utils.arrays import get_working_dtype
from ..._utils.parameters import check_count
from .embedding import Embedding, StageNetwork
from .learning import fit_embedding
from .stage import Shape, Stage, check_stages
from .streaming import embed_images, sample_patches


class ConvolutionalArcCosine(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Features of images or signals that approximate a convolutional arc-cosine kernel.

    Each stage whitens the patches of its input, compares them with landmarks by the
    arc-cosine kernel, and pools. No labels are used. Use it before `KernelMachine`.

    Parameters
    ----------
    image_shape : tuple of int, or None
        ``(height, width)``, ``(height, width, channels)``, ``(length,)`` for signals,
        or ``(1, length, channels)`` for signals of several channels. None means
        ``X.shape[1:]``, so that flat rows are signals.
    stages : sequence of Stage, default=None
        The stages, from input to output. None means two stages, of 32 and 128 landmarks,
        that pool an image of any size to at most 36 cells.
    max_memory : int or str, default=None
        The limit on working memory, excluding X and the result, such as "4GB". None means
        half of the free memory.
    n_jobs : int, default=None
        The number of threads. None uses all cores not taken by an outer parallel search.
    verbose : bool, default=False
        Show progress bars.
    random_state : int or RandomState, default=None
        Seeds the sample of patches and the landmarks.

    Attributes
    ----------
    image_shape_ : tuple of int
        The input's (height, width, channels).
    output_shape_ : tuple of int
        The (height, width, channels) to which a row of features can be reshaped.
    embeddings_ : list
        The fitted parameters of each stage; an entry's `stage` holds its settings.
    n_features_in_ : int
        The number of values in one image.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X had them.

    Examples
    --------
    >>> from mlkernel import ConvolutionalArcCosine
    >>> from mlkernel.datasets import make_rectangles
    >>> X, y = make_rectangles(20, random_state=0)
    >>> features = ConvolutionalArcCosine((28, 28), random_state=0).fit(X)
    >>> features.output_shape_, features.transform(X).shape
    ((5, 5, 128), (20, 3200))
    """

    def __init__(
        self,
        image_shape: Sequence[int] | None,
        stages: Sequence[Stage] | None = None,
        *,
        max_memory: int | str | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.image_shape = image_shape
        self.stages = stages
        self.max_memory = max_memory
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn each stage's whitening and landmarks from a sample of the images.

        Parameters
        ----------
        X : array-like of shape (n_samples, *image_shape) or (n_samples, n_features)
            Images, or images flattened in C order, on any scale.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted transformer.
        """
        with restore_state_on_error(self):
            images = check_rows(self, X, reset=True, require_dense=True, allow_images=True)
            self._fit_stages(images)
        return self

    def _fit_stages(self, images: np.ndarray) -> None:
        image_shape = images.shape[1:] if self.image_shape is None else self.image_shape
        shape = _parse_image_shape(image_shape)
        _check_image_shape(images, shape)
        stages = check_stages(self.stages, shape)
        rng = check_random_state(self.random_state)
        embeddings: list[Embedding] = []
        network = StageNetwork(embeddings, shape, get_working_dtype(images))
        with (
            self._open_runtime() as runtime,
            runtime.track_progress("Fitting", len(stages)) as advance_progress,
        ):
            for stage in stages:
                patches = sample_patches(stage, network, images, rng, runtime)
                n_channels = None if embeddings else shape[2]
                embeddings.append(fit_embedding(stage, patches, n_channels, rng, runtime))
                network = StageNetwork(embeddings, shape, network.dtype)
                advance_progress(1)
        self.image_shape_ = shape
        self.output_shape_ = network.output_shape
        self.embeddings_ = embeddings

    def transform(self, X: Any) -> np.ndarray:
        """Return the features of each image.

        Parameters
        ----------
        X : array-like of shape (n_samples, *image_shape) or (n_samples, n_features)
            Images, or images flattened in C order, on the same scale as in `fit`.

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
            Maps of `output_shape_`, flattened. float32 if X is, and otherwise float64.
        """
        check_is_fitted(self, "embeddings_")
        images = check_rows(self, X, reset=False, require_dense=True, allow_images=True)
        _check_image_shape(images, self.image_shape_)
        network = StageNetwork(self.embeddings_, self.image_shape_, get_working_dtype(images))
        with self._open_runtime() as runtime:
            return embed_images(network, images, runtime)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return math.prod(self.output_shape_)

    def _open_runtime(self) -> Runtime:
        return open_runtime(self.n_jobs, self.max_memory, verbose=self.verbose)


def _parse_image_shape(image_shape: Any) -> Shape:
    """Return (height, width, channels); a signal is an image of height 1."""
    if np.ndim(image_shape) != 1 or not 1 <= len(image_shape) <= 3:
        raise ValueError(
            "image_shape must be (length,), (height, width) or (height, width, "
            f"channels), got {image_shape!r}."
        )
    sizes = [check_count(size, "image_shape") for size in image_shape]
    height, width, channels = [1, *sizes, 1] if len(sizes) == 1 else [*sizes, 1][:3]
    return height, width, channels


def _check_image_shape(images: np.ndarray, shape: Shape) -> None:
    """Raise ValueError unless `images` are flat or have `shape`, ignoring axes of size 1."""
    actual, expected = ([n for n in sizes if n != 1] for sizes in (images.shape[1:], shape))
    if images.shape[1:] != (math.prod(shape),) and actual != expected:
        raise ValueError(
            f"X has shape {images.shape}, but image_shape gives {shape} as the height, "
            "width and channels. Each entry of X must have that shape, with channels "
            f"last, or be a flat row of {math.prod(shape)} values."
        )
