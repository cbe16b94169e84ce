"""A kernel matrix that is stored in float32 or int16, for fast products with vectors."""

import numpy as np

from ..._kernels import tiles
from ..._kernels.gram import Gram
from ..._runtime.runtime import Runtime
from ..._utils.arrays import DeviceArray
from ..._utils.threads import raise_if_cancelled


class LowPrecisionMatrix:
    """The lower-triangular tiles of the kernel matrix, shifted and scaled to low precision.

    int16 is too coarse for the kernel itself, so int16 tiles store ``K - Z Z.T``.

    Attributes
    ----------
    rounding_error : float
        The typical error of one entry, including that of its summation.
    """

    def __init__(
        self, gram: Gram, storage_dtype: str, Z: DeviceArray, runtime: Runtime
    ) -> None:
        backend = runtime.backend
        n_rows = len(gram)
        is_integer = storage_dtype == "int16"
        sample = np.arange(0, n_rows, n_rows // 100)
        sample_values = backend.copy_to_host(gram.compute_block(sample, sample, runtime))
        sample_values = sample_values.astype(np.float64)
        self.runtime = runtime
        self.Z = Z if is_integer else None
        self.offset = 0.0 if is_integer else float(sample_values.mean())
        self.scale_factor = float(gram.compute_diagonal().max()) or 1.0
        self.tile_slices = list(tiles.partition_triangle(n_rows, backend.stored_tile_size))
        self.tiles = self._allocate_tiles(storage_dtype)
        self.quantization_steps = runtime.map(
            lambda index: self._store_tile(gram, index),
            range(len(self.tiles)),
            50 * n_rows**2,
            "Storing",
        )
        self.rounding_error = float(np.finfo(np.float32).eps * sample_values.std())
        if is_integer:  # the error is uniformly distributed within a quantization step
            mean_squared_step = np.mean(np.square(self.quantization_steps))
            self.rounding_error += self.scale_factor * np.sqrt(mean_squared_step / 12)

    def _allocate_tiles(self, dtype: str) -> list[DeviceArray]:
        """Return views of one allocation, which the operating system backs with huge pages."""
        shapes = [(r.stop - r.start, c.stop - c.start) for r, c in self.tile_slices]
        offsets = [0, *np.prod(shapes, axis=1).cumsum().tolist()]
        buffer = self.runtime.backend.allocate_array((offsets[-1],), dtype)
        return [
            buffer[offsets[index] : offsets[index + 1]].reshape(shape)
            for index, shape in enumerate(shapes)
        ]

    def _store_tile(self, gram: Gram, index: int) -> float:
        """Compute and round the tile `index`, and return its quantization step."""
        backend = self.runtime.backend
        rows, columns = self.tile_slices[index]
        block = gram.compute_block(rows, columns, self.runtime)
        step = 1.0
        if self.Z is not None:
            # The first column is by far the largest; float32 suffices for the others.
            block = block - backend.xp.outer(self.Z[rows, 0], self.Z[columns, 0])
            row_factors = backend.cast_array(self.Z[rows, 1:], "float32")
            block -= row_factors @ backend.cast_array(self.Z[columns, 1:], "float32").T
            step = float(abs(block).max()) / self.scale_factor / np.iinfo(np.int16).max
        multiplier = 1 / (self.scale_factor * (step or 1))
        backend.round_tile(block, self.offset, multiplier, self.tiles[index])
        return step

    def multiply_vectors(self, vectors: DeviceArray) -> DeviceArray:
        """Return the product of the full symmetric matrix and `vectors`, in float64."""
        backend = self.runtime.backend
        n_threads = self.runtime.n_threads
        scales = backend.xp.amax(abs(vectors), 0).clip(1e-300, None)
        float32_vectors = backend.cast_array((vectors / scales).T, "float32")
        blocks = {
            rows.start: backend.clone_array(float32_vectors[:, rows])
            for rows, columns in self.tile_slices
            if rows == columns
        }

        def compute_partial_product(thread_index: int) -> DeviceArray:
            product = backend.allocate_zeros(float32_vectors.shape)
            for index in range(thread_index, len(self.tiles), n_threads):
                rows, columns = self.tile_slices[index]
                row_product, column_product = backend.multiply_both_sides(
                    self.tiles[index], blocks[rows.start], blocks[columns.start]
                )
                product[:, rows] += row_product * self.quantization_steps[index]
                if rows != columns:
                    product[:, columns] += column_product * self.quantization_steps[index]
            raise_if_cancelled()
            return product.T

        work = 8 * vectors.shape[1] * len(vectors) ** 2
        product, *others = self.runtime.map(compute_partial_product, range(n_threads), work)
        product = sum(others, product) * (scales * self.scale_factor)
        if self.Z is None:
            return product + self.offset * vectors.sum(0)
        return product + self.Z @ (vectors.T @ self.Z).T
