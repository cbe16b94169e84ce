"""Loaders and generators of the image data sets of the published experiments.

Every image is a flattened row of 28 x 28 pixels between 0 and 1, in row-major order.
"""

from ._convex import make_convex
from ._dataset import Dataset
from ._larochelle import load_larochelle
from ._mnist import load_fashion_mnist, load_mnist
from ._rectangles import make_rectangles, make_rectangles_image
from ._variations import add_noise, add_photographs, rotate

__all__ = [
    "Dataset",
    "add_noise",
    "add_photographs",
    "load_fashion_mnist",
    "load_larochelle",
    "load_mnist",
    "make_convex",
    "make_rectangles",
    "make_rectangles_image",
    "rotate",
]
