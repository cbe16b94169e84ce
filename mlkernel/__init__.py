"""Multilayer arc-cosine kernel machines for scikit-learn."""

from importlib import import_module
from types import ModuleType

from ._features.convolution import ConvolutionalArcCosine, Stage
from ._features.sampler import ArcCosineSampler
from ._kernels.multilayer import MultilayerKernel
from ._layers import (
    Activation,
    Affine,
    ArcCosine,
    AveragePool,
    BiasedThreshold,
    Convolution,
    Erf,
    Flatten,
    Gaussian,
    Gelu,
    GlobalAveragePool,
    Image,
    Layer,
    LeakyRelu,
    Normalize,
    Polynomial,
    Product,
    Residual,
    Sum,
)
from ._learning import LearnedKernelMachine
from ._machine.estimator import KernelMachine
from ._mkm import LMNN, MKMClassifier
from ._saving import load, save
from ._search import KernelMachineCV

__version__ = "0.2.0"
__all__ = [
    "LMNN",
    "Activation",
    "Affine",
    "ArcCosine",
    "ArcCosineSampler",
    "AveragePool",
    "BiasedThreshold",
    "Convolution",
    "ConvolutionalArcCosine",
    "Erf",
    "Flatten",
    "Gaussian",
    "Gelu",
    "GlobalAveragePool",
    "Image",
    "KernelMachine",
    "KernelMachineCV",
    "Layer",
    "LeakyRelu",
    "LearnedKernelMachine",
    "MKMClassifier",
    "MultilayerKernel",
    "Normalize",
    "Polynomial",
    "Product",
    "Residual",
    "Stage",
    "Sum",
    "load",
    "save",
]


def __getattr__(name: str) -> ModuleType:
    """Import the public submodules lazily, since most programs use none of them."""
    if name in ("datasets", "plotting", "reproduce", "testing"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
