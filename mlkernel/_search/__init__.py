"""Selection of layers and C by cross-validation, with work shared between candidates."""

from .estimator import KernelMachineCV

__all__ = ["KernelMachineCV"]
