"""The fitted parameters of a stage, and the forward pass of images through the stages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._utils.arrays import split_range
from .directions import compute_patch_kernel, normalize_rows, whiten_patches
from .patches import extract_patches
from .pooling import pool_feature_maps
from .stage import Shape, Stage, compute_stage_geometry

BLOCK_ENTRIES = 2**18  # entries per block of patches, so that a block fits in the CPU cache
MIN_BLOCK_ROWS = 256  # with fewer rows, reading the whitening matrix dominates the product


@dataclass(frozen=True, eq=False)
class Embedding:
    """A fitted stage, in float64.

    A patch x is represented by the unit vector along ``[(x - center) @ whitening, bias]``.
    Its features are its kernel values with the landmarks, times `projection`.

    Attributes
    ----------
    stage : Stage
        The settings, with `n_landmarks` set to the number of landmarks found.
    center : ndarray of shape (n_values,)
        The mean patch.
    whitening : ndarray of shape (n_values, n_values)
        Decorrelates a patch's values.
    bias : float
        The norm below which the bias dominates the direction of a whitened patch.
    landmarks : ndarray of shape (n_landmarks, n_values + 1)
        The k-means centers of the patch directions, as unit rows.
    projection : ndarray of shape (n_landmarks, n_landmarks)
        The inverse square root of the landmarks' kernel matrix.
    """

    stage: Stage
    center: np.ndarray
    whitening: np.ndarray
    bias: float
    landmarks: np.ndarray
    projection: np.ndarray


class StageMap:
    """An `Embedding` prepared for one input shape and one dtype."""

    def __init__(self, embedding: Embedding, shape: Shape, dtype: str) -> None:
        self.geometry = compute_stage_geometry(embedding.stage, shape)
        self.center = embedding.center.astype(dtype)
        self.whitening = embedding.whitening.astype(dtype)
        self.bias = embedding.bias
        self.degree = embedding.stage.degree
        self.landmarks = embedding.landmarks.astype(dtype, order="F")
        self.projection = embedding.projection.astype(dtype)
        self.block_row_count = max(MIN_BLOCK_ROWS, BLOCK_ENTRIES // max(self.landmarks.shape))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        geometry = self.geometry
        n_channels = len(self.projection)
        maps_shape = (len(images), *geometry.position_shape, n_channels)
        feature_maps = np.empty(maps_shape, images.dtype)
        kernel_values = feature_maps.reshape(-1, n_channels)
        for block in split_range(len(kernel_values), self.block_row_count):
            indices = np.arange(block.start, block.stop)
            patches = extract_patches(images, geometry, indices, self.center)
            rows = whiten_patches(patches, self.whitening, self.bias)
            normalize_rows(rows)
            compute_patch_kernel(rows, self.landmarks, self.degree, out=kernel_values[block])
        # Pooling and projection are both linear; pooling first leaves fewer cells to project.
        feature_maps = pool_feature_maps(feature_maps, geometry.pooling)
        features = feature_maps.reshape(-1, n_channels) @ self.projection
        return features.reshape(feature_maps.shape)


class StageNetwork:
    """A sequence of fitted stages that maps a batch of images to the last stage's output.

    Attributes
    ----------
    output_shape : Shape
        The shape of one image after the last stage.
    image_bytes, block_bytes, constant_bytes : int
        Upper bounds on the memory per image of a batch, per thread, and shared by all threads.
    operations_per_image : int
        The number of multiply-adds for one image.
    """

    def __init__(self, embeddings: Sequence[Embedding], input_shape: Shape, dtype: str) -> None:
        self.input_shape = self.output_shape = input_shape
        self.dtype = dtype
        self.stage_maps: list[StageMap] = []
        image_entries = math.prod(input_shape)
        block_entries = 0
        constant_entries = 0
        self.operations_per_image = 0
        for embedding in embeddings:
            stage_map = StageMap(embedding, self.output_shape, dtype)
            n_positions = math.prod(stage_map.geometry.position_shape)
            n_channels, landmark_width = embedding.landmarks.shape
            total_width = landmark_width + n_channels
            stage_entries = math.prod(self.output_shape) + 2 * n_positions * n_channels
            image_entries = max(image_entries, stage_entries)
            block_entries = max(block_entries, 2 * stage_map.block_row_count * total_width)
            constant_entries += total_width**2
            self.operations_per_image += n_positions * landmark_width * total_width
            self.stage_maps.append(stage_map)
            self.output_shape = stage_map.geometry.output_shape
        itemsize = np.dtype(dtype).itemsize
        self.image_bytes = image_entries * itemsize
        self.block_bytes = block_entries * itemsize
        self.constant_bytes = constant_entries * itemsize

    def __call__(self, images: np.ndarray) -> np.ndarray:
        feature_maps = np.ascontiguousarray(images, self.dtype).reshape(-1, *self.input_shape)
        for stage_map in self.stage_maps:
            feature_maps = stage_map(feature_maps)
        return feature_maps
