"""The distance from a row to the nearest training row."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Protocol

import numpy as np

from .._backends.base import Backend
from .._inputs.input_maps import InputMap
from .._inputs.table import Features
from .._kernels import tiles
from .._kernels.stack import PreparedInputs, Stack
from .._layers import Layer
from .._runtime.runtime import Runtime
from .._utils.arrays import ALL, Matrix, check_sizes, split_range, split_rows

TILE_SIZE = 480


class NeighborSearch(Protocol):
    """A nearest-neighbor search over the training rows."""

    @property
    def vectors(self) -> Matrix:
        """The scaled training rows, or a prefix of them."""

    def compute_distances(self, X: Features, rank: int, runtime: Runtime) -> np.ndarray:
        """Return the cosine distances to the nearest training rows, skipping `rank` of them."""


@dataclass(frozen=True, eq=False)
class NeighborIndex:
    """An exhaustive search of the training rows.

    Attributes
    ----------
    scaling : InputMap
        Maps an input row to a vector.
    stack : Stack
        From `make_distance_stack`.
    vectors : {ndarray, CSR array} of shape (n_samples, n_features)
        The scaled training rows.
    """

    scaling: InputMap
    stack: Stack
    vectors: Matrix

    def __post_init__(self) -> None:
        check_sizes(self.scaling.can_output_columns(self.vectors.shape[1]))

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def compute_distances(self, X: Features, rank: int, runtime: Runtime) -> np.ndarray:
        """Return the cosine distances to the nearest training rows, skipping `rank` of them."""
        references = self._prepared_inputs.copy_to_device(runtime.backend)

        def search_block(rows: slice) -> np.ndarray:
            vectors = self.scaling.compute_vectors(X[rows], ALL, self.stack.dtype)
            queries = self.stack.prepare_inputs(vectors).copy_to_device(runtime.backend)
            return find_nearest_distances(queries, references, rank, runtime.backend)

        blocks = split_rows(X.shape[0], self.scaling.get_output_width(X), TILE_SIZE)
        work_per_entry = tiles.estimate_work_per_entry(references)
        operation_count = work_per_entry * len(references) * X.shape[0]
        return np.concatenate(runtime.map(search_block, blocks, operation_count))

    @cached_property
    def _prepared_inputs(self) -> PreparedInputs:
        return self.stack.prepare_inputs(self.scaling.attach_norms(self.vectors))


def make_distance_stack(layers: tuple[Layer, ...], dtype: str) -> Stack:
    """Return the stack whose values are the negated cosine distances after `layers`."""
    return Stack(layers, False, dtype, is_normalized=True, offset=1.0)


def find_nearest_distances(
    queries: PreparedInputs, references: PreparedInputs, rank: int, backend: Backend
) -> np.ndarray:
    """Return each query's cosine distance to its nearest reference, skipping `rank` of them."""
    distances = np.empty(len(queries))
    for rows in split_range(len(queries), TILE_SIZE):
        candidates = []
        for block in split_range(len(references), TILE_SIZE**2 // (rows.stop - rows.start)):
            values = backend.copy_to_host(tiles.compute_tile(queries[rows], references[block]))
            for _ in range(rank + 1):
                nearest = np.arange(len(values)), values.argmax(axis=1)
                candidates.append(-values[nearest])
                values[nearest] = -np.inf
        distances[rows] = np.sort(candidates, axis=0)[rank]
    return distances
