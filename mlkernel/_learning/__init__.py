"""`LearnedKernelMachine`: a kernel machine whose first layer is a learned metric."""

from .estimator import LearnedKernelMachine

__all__ = ["LearnedKernelMachine"]
