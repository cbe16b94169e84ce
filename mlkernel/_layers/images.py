"""The layers of convolutional networks. `_kernels.images` computes their kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NoReturn

import numpy as np

from .._utils.parameters import check_choice
from .base import FloatType, Layer
from .builtin import BuiltInLayer, build_program
from .parsing import is_sequence
from .program import Operation


class ImageLayer(BuiltInLayer, Operation):
    """A layer that acts on image positions, and therefore has no formula for entire rows."""

    def _propagate_norms(self, log_norm: np.ndarray) -> NoReturn:
        raise ValueError(
            f"{self!r} acts on images, so it must come between Image(shape), as the first "
            "layer, and the first Flatten() or GlobalAveragePool()."
        )

    def _build_step(self, float_type: FloatType, ntk: bool) -> None:
        return None

    def _check_sizes(
        self, name: str, allowed_lengths: tuple[int, ...], requirement: str
    ) -> None:
        """Validate the field `name` as positive integers, and store it as an int or a tuple.

        `allowed_lengths` lists the valid sequence lengths; 0 allows a scalar.
        """
        value = getattr(self, name)
        sizes = list(value) if is_sequence(value) else [value]
        are_positive_integers = all(
            isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0
            for size in sizes
        )
        length = len(sizes) if is_sequence(value) else 0
        if not (sizes and are_positive_integers and length in allowed_lengths):
            raise ValueError(
                f"{type(self).__name__}'s {name} must be {requirement}, got {value!r}."
            )
        object.__setattr__(self, name, tuple(map(int, sizes)) if length else int(value))


WINDOW_REQUIREMENT = "a positive integer, or a pair (height, width) of positive integers"


@dataclass(frozen=True)
class Image(ImageLayer):
    """Read each row as an image or a signal. It is the first layer of a convolutional network.

    The kernel between two pixels is the mean product of their channels. The layers that follow
    act on each pair of positions, until `Flatten` or `GlobalAveragePool`.

    Parameters
    ----------
    shape : tuple of int
        (height, width), (height, width, channels), (length,) for a signal, or
        (1, length, channels) for a multichannel signal. A row stores the image in C order.

    Examples
    --------
    >>> from mlkernel import Flatten, Image, MultilayerKernel
    >>> MultilayerKernel([Image((2, 2)), Flatten()])([[1.0, 2.0, 3.0, 4.0]]).round(6)
    array([[7.5]])
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        requirement = (
            "(length,), (height, width) or (height, width, channels), in positive integers"
        )
        self._check_sizes("shape", (1, 2, 3), requirement)

    def _propagate_norms(self, log_norm: np.ndarray) -> NoReturn:
        raise ValueError(f"{self!r} must be the first layer, and outside any branch.")

    @property
    def _grid_shape(self) -> tuple[int, int]:
        return (1, self.shape[0]) if len(self.shape) == 1 else (self.shape[0], self.shape[1])

    @property
    def _n_channels(self) -> int:
        return self.shape[2] if len(self.shape) == 3 else 1

    def _check_feature_count(self, n_features: int) -> None:
        if n_features != (expected_count := int(np.prod(self.shape))):
            raise ValueError(
                f"{self!r} reads rows of {expected_count:,} values, "
                f"but X has {n_features:,} features."
            )


@dataclass(frozen=True)
class Convolution(ImageLayer):
    """A convolution with infinitely many filters: the kernel's mean over a sliding window.

    Follow it with `Affine` for other variances or a bias, and with an activation.

    Parameters
    ----------
    size : int or pair of int, default=3
        The window shape. For a signal, an int is the window length.
    stride : int or pair of int, default=1
        The step between windows.
    padding : {"same", "valid"}, default="same"
        "same" pads with zeros, so that an axis of length n becomes ceil(n / stride). With odd
        total padding, the extra zero is last. "valid" uses only windows inside the image.

    Examples
    --------
    >>> from mlkernel import Convolution, Flatten, Image, MultilayerKernel
    >>> network = [Image((3,)), Convolution(2, padding="valid"), 1, Flatten()]
    >>> MultilayerKernel(network)([[1.0, 0.0, 1.0]], [[0.0, 1.0, 0.0]]).round(6)
    array([[0.159155]])
    """

    size: int | tuple[int, int] = 3
    stride: int | tuple[int, int] = 1
    padding: str = "same"

    def __post_init__(self) -> None:
        self._check_sizes("size", (0, 2), WINDOW_REQUIREMENT)
        self._check_sizes("stride", (0, 2), WINDOW_REQUIREMENT)
        check_choice(self.padding, "Convolution's padding", ["same", "valid"])


@dataclass(frozen=True)
class AveragePool(ImageLayer):
    """Average the units over windows that do not overlap.

    Trailing positions of an axis that do not fill a window are dropped.

    Parameters
    ----------
    size : int or pair of int, default=2
        The window shape. For a signal, an int is the window length.

    Examples
    --------
    >>> from mlkernel import AveragePool, Flatten, Image, MultilayerKernel
    >>> MultilayerKernel([Image((4,)), AveragePool(2), Flatten()])([[1.0, 3, 0, 0]]).round(6)
    array([[2.]])
    """

    size: int | tuple[int, int] = 2

    def __post_init__(self) -> None:
        self._check_sizes("size", (0, 2), WINDOW_REQUIREMENT)


@dataclass(frozen=True)
class GlobalAveragePool(ImageLayer):
    """Average the units over all positions, which ends the convolutional part of a network.

    Every position of one image is compared with every position of the other, so the time per
    pair of images is quadratic in the number of pixels.

    Examples
    --------
    >>> from mlkernel import GlobalAveragePool, Image, MultilayerKernel
    >>> network = [Image((2,)), 1, GlobalAveragePool()]
    >>> MultilayerKernel(network)([[2.0, 0.0]], [[0.0, 2.0]]).round(6)
    array([[1.]])
    """


@dataclass(frozen=True)
class Flatten(ImageLayer):
    """Concatenate the units of all positions, which ends the convolutional part of a network.

    The kernel is a mean over positions, each compared with the same one in the other image.

    Examples
    --------
    >>> from mlkernel import Flatten, Image, MultilayerKernel
    >>> MultilayerKernel([Image((2,)), 1, Flatten()])([[2.0, 1.0]], [[0.0, 2.0]]).round(6)
    array([[1.]])
    """


def get_image_layer(layers: Sequence[Layer]) -> Image | None:
    """Return the first layer if it is an `Image`, and otherwise None."""
    return layers[0] if layers and isinstance(layers[0], Image) else None


def reject_image_layers(layers: Sequence[Layer], caller_name: str) -> None:
    """Raise ValueError, naming `caller_name`, if `layers` contains an image layer."""
    for operation in build_program(layers):
        if isinstance(operation, ImageLayer):
            raise ValueError(f"{caller_name} takes no image layers, got {operation!r}.")
