"""The convolutional part of a stack: norm coefficients per image, and tiles of image pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ..._backends.base import Backend
from ..._layers import Layer
from ..._layers.images import Image
from ..._layers.primitives import NormCoefficients
from ..._layers.program import Operation, propagate_norms
from ..._runtime.runtime import Runtime
from ..._utils.arrays import Index, split_range
from ..._utils.vectors import Vectors
from ..base_kernels import WORK_PER_LAYER, BaseInputs, BaseKernel, CoefficientCaster
from .levels import BLOCK_ENTRIES, LevelRunner
from .plan import plan_levels


@dataclass(frozen=True, eq=False)
class PreparedImages:
    """Images prepared for a network. A subset shares the arrays of the full set.

    Attributes
    ----------
    norm_coefficients : list
        For each level and operation, arrays with all images concatenated along the last axis.
    index : ndarray of shape (n_images,)
        The indices of this subset's images in those arrays.
    """

    norm_coefficients: list[list[NormCoefficients]]
    index: np.ndarray

    def __getitem__(self, index: Index) -> "PreparedImages":
        return replace(self, index=self.index[index])


class ImageNetwork(BaseKernel[PreparedImages]):
    """The layers from `Image` to `Flatten` or `GlobalAveragePool`, in one precision.

    Attributes
    ----------
    depth : int
        The number of those layers.
    entries_per_pair : int
        The total number of entries that the operations process for one pair of images.
    bytes_per_image, working_bytes : float
        Upper bounds on the memory of `PreparedImages` per image, and of one thread per tile.
    """

    is_expensive = True

    def __init__(self, image: Image, layers: Sequence[Layer], ntk: bool, dtype: str) -> None:
        levels = plan_levels(image, layers)
        self.image = image
        self.ntk = ntk
        self.dtype = dtype
        self.level_runners = [
            LevelRunner(level, next_level, ntk, dtype)
            for level, next_level in zip(levels, [*levels[1:], None], strict=True)
        ]
        self.depth = levels[-1].layer_indices[0] + 1
        entries = [level.n_positions * len(level.offsets) for level in levels]
        self.entries_per_pair = int(np.dot(entries, [len(level.program) for level in levels]))
        # The first level is computed block by block; each later level is stored in full.
        max_stored_entries = max(levels[0].n_positions, *entries[1:])
        # The number of images along each axis of a batch of pairs.
        self.batch_size = max(1, int((BLOCK_ENTRIES / max_stored_entries) ** 0.5))
        self.bytes_per_image = sum(level.bytes_per_image for level in self.level_runners)
        self.working_bytes = (1 + ntk) * 24.0 * max_stored_entries * self.batch_size**2

    def reserve_memory(self, runtime: Runtime) -> Runtime:
        """Reserve `working_bytes` for each thread."""
        self._check_backend(runtime.backend)
        operation_name = f"Comparing two images of {self.image!r}"
        return runtime.reserve_memory(
            0, operation_name, ", or use smaller images", bytes_per_thread=self.working_bytes
        )

    def copy_to_device(self, rows: PreparedImages, backend: Backend) -> PreparedImages:
        self._check_backend(backend)
        return rows

    def _check_backend(self, backend: Backend) -> None:
        if not backend.supports_images:
            raise ValueError(
                f'{self.image!r} cannot run on device={backend.name!r}. Use device="cpu".'
            )

    def estimate_work(self, rows: PreparedImages) -> int:
        return WORK_PER_LAYER * self.entries_per_pair

    def prepare_inputs(
        self, vectors: Vectors, cast_coefficients: CoefficientCaster
    ) -> BaseInputs[PreparedImages]:
        self.image._check_feature_count(vectors.values.shape[1])
        n_images = len(vectors)
        norm_coefficients: list[list[NormCoefficients]] = []
        log_norm = np.empty(n_images)
        state = np.empty((1 + self.ntk, n_images), self.dtype)
        for batch in split_range(n_images, 2 * self.batch_size):
            batch_coefficients, log_norm[batch], state[:, batch] = self._prepare_batch(
                vectors[batch], cast_coefficients
            )
            norm_coefficients = norm_coefficients or [
                [
                    tuple(
                        _allocate_coefficient(coefficient, n_images, batch.stop)
                        for coefficient in step_coefficients
                    )
                    for step_coefficients in level
                ]
                for level in batch_coefficients
            ]
            for destination, coefficient in zip(
                _flatten_coefficients(norm_coefficients),
                _flatten_coefficients(batch_coefficients),
                strict=True,
            ):
                start = destination.shape[-1] // n_images * batch.start
                destination[..., start : start + coefficient.shape[-1]] = coefficient
        images = PreparedImages(norm_coefficients, np.arange(n_images))
        # An image of norm zero has no defined tangent with itself, so use at least 1.
        return BaseInputs(images, log_norm, np.maximum(state[1], 1) if self.ntk else 1.0)

    def _prepare_batch(
        self, rows: Vectors, cast_coefficients: CoefficientCaster
    ) -> tuple[list[list[NormCoefficients]], np.ndarray, np.ndarray]:
        """Compare each image with itself, which determines the norms after a pooling layer."""
        if not isinstance(rows.values, np.ndarray):
            rows = replace(rows, values=rows.values.toarray())
        image_indices = np.arange(len(rows))
        norm_coefficients = []
        state = None
        level_input: object = rows
        for runner in self.level_runners:
            program = runner.level.program
            layer_indices = runner.level.layer_indices
            log_norms, float64_coefficients = propagate_norms(program, level_input)  # type: ignore[arg-type]
            level_coefficients = [
                runner.repeat_coefficients(cast_coefficients(operation, coefficients, index))
                if coefficients and isinstance(operation, Operation)
                else ()
                for operation, coefficients, index in zip(
                    program, float64_coefficients, layer_indices, strict=True
                )
            ]
            norm_coefficients.append(level_coefficients)
            state = runner.propagate_state(
                state, level_coefficients, level_coefficients, image_indices, image_indices
            )
            level_input = log_norms[-1], state[0, :: len(state[0]) // len(rows)].ravel()
        assert state is not None
        return norm_coefficients, log_norms[-1], state[:, :, 0]

    def compute_state(
        self, x: PreparedImages, y: PreparedImages, backend: Backend
    ) -> np.ndarray:
        out = np.empty((1 + self.ntk, len(x.index), len(y.index)), self.dtype)
        row_slices = split_range(len(x.index), self.batch_size)
        column_slices = split_range(len(y.index), self.batch_size**2 // row_slices[0].stop)
        for rows, columns in product(row_slices, column_slices):
            x_indices = x.index[rows]
            y_indices = y.index[columns]
            state = None
            pairs = x_indices.repeat(len(y_indices)), np.tile(y_indices, len(x_indices))
            for runner, x_coefficients, y_coefficients in zip(
                self.level_runners, x.norm_coefficients, y.norm_coefficients, strict=True
            ):
                state = runner.propagate_state(state, x_coefficients, y_coefficients, *pairs)
            assert state is not None
            out[:, rows, columns] = state.reshape(-1, len(x_indices), len(y_indices))
        return out


def _allocate_coefficient(
    coefficient: np.ndarray, n_images: int, batch_size: int
) -> np.ndarray:
    """Allocate a coefficient array for `n_images`, given one for `batch_size` images."""
    return np.empty(
        (*coefficient.shape[:-1], coefficient.shape[-1] // batch_size * n_images),
        coefficient.dtype,
    )


def _flatten_coefficients(norm_coefficients: list[list[NormCoefficients]]) -> list[np.ndarray]:
    return [
        coefficient
        for level in norm_coefficients
        for step_coefficients in level
        for coefficient in step_coefficients
    ]
