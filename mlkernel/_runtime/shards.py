"""The data that jobs share, whole or in shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .._utils.threads import Item

Shared = TypeVar("Shared")


@dataclass(frozen=True, eq=False)
class LazyShards(Sequence[Item]):
    """A lazy sequence of data shards, in which ``make_shard(k)`` creates shard k on access.

    Used as jobs, few shards exist at a time. Used as the shared data of `Runtime.run_jobs`,
    job k receives only shard k, so that a worker stores only the shards of its jobs.
    """

    make_shard: Callable[[int], Item]
    shard_count: int

    def __len__(self) -> int:
        return self.shard_count

    def __getitem__(self, index: int) -> Item:  # type: ignore[override]
        return self.make_shard(index)
