"""The multilayer kernel machine of Cho and Saul, and its metric learner."""

from .classifier import MKMClassifier
from .lmnn import LMNN

__all__ = ["LMNN", "MKMClassifier"]
