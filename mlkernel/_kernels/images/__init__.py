"""Exact kernels of convolutional networks.

A convolution couples two pairs of positions only if they have the same *offset*: the position
in the second image minus that in the first. A tile therefore has one row per pair of images and
offset, and one column per position. Its rows are independent until a pooling layer.

Positions are numbered in C order, and offsets wrap around: column p of offset d compares
position p with position (p + d) mod n. Each image's norm coefficients are stored twice in
succession, so that each row reads a contiguous range. Positions past an edge have weight 0.
"""

from .network import ImageNetwork

__all__ = ["ImageNetwork"]
