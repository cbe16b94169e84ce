"""Convolutional features: stages that apply the arc-cosine map to patches and then pool."""

from .stage import Stage
from .transformer import ConvolutionalArcCosine

__all__ = ["ConvolutionalArcCosine", "Stage"]
