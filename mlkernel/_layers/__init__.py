"""Layers: how each maps the norm of a point and the angle between two points."""

from .activations import Erf, Gelu, LeakyRelu
from .affine import Affine, Normalize
from .arccosine import ArcCosine
from .base import Layer
from .branches import Product, Residual, Sum
from .classical import Gaussian, Polynomial
from .hermite import Activation
from .images import AveragePool, Convolution, Flatten, GlobalAveragePool, Image
from .parsing import LayersLike, parse_layers
from .threshold import BiasedThreshold

__all__ = [
    "Activation",
    "Affine",
    "ArcCosine",
    "AveragePool",
    "BiasedThreshold",
    "Convolution",
    "Erf",
    "Flatten",
    "Gaussian",
    "Gelu",
    "GlobalAveragePool",
    "Image",
    "Layer",
    "LayersLike",
    "LeakyRelu",
    "Normalize",
    "Polynomial",
    "Product",
    "Residual",
    "Sum",
    "parse_layers",
]
