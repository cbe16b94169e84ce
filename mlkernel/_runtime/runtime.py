"""The resources of one call: its back end, threads, memory, cluster and progress bar."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Self

import numpy as np
from joblib.parallel import get_active_backend

from .._backends.base import Backend, DeviceUnavailableError
from .._backends.cpu.backend import CPU
from .._utils import memory, threads
from .._utils.arrays import DeviceArray
from .._utils.blas import limit_blas_threads
from .._utils.extras import require_module
from .._utils.threads import Item, Result
from .shards import LazyShards, Shared

if TYPE_CHECKING:
    from .cluster import Cluster


# Work is counted in multiply-adds. Below this, about 2 ms, threads cost more than they save.
MIN_PARALLEL_WORK = 1e8
BASE_MEMORY_BYTES = 24e6  # compiled code, and the memory that the allocator retains


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that a call may allocate, in addition to its input and result.

    Attributes
    ----------
    max_memory : int or None
        The user's limit in bytes.
    memory_fraction : float
        Without `max_memory`, the fraction of the default budget: below 1 in a parallel search.
    backend : Backend
        The back end, whose device's free memory also limits the default budget.
    process_limit : float
        The memory limit in bytes of the Dask worker, if the call runs on one.
    """

    max_memory: int | None
    memory_fraction: float
    backend: Backend
    process_limit: float = np.inf

    @cached_property
    def total_bytes(self) -> int:
        """The budget in bytes. It is computed lazily: the query is slow for a small call."""
        return self.max_memory or int(
            min(
                self.memory_fraction * memory.compute_default_budget(self.process_limit),
                0.8 * self.backend.get_free_bytes(),
            )
        )


@dataclass(frozen=True)
class Runtime:
    """The back end, threads, memory budget and cluster of a call.

    It is immutable: `reserve_memory` returns a new runtime with less available memory. A `with`
    block applies the device's settings, and on exit frees the data scattered to the cluster.
    """

    backend: Backend
    n_threads: int
    budget: MemoryBudget
    cluster: "Cluster | None" = None
    verbose: bool = False
    reserved_bytes: float = 0.0

    def __enter__(self) -> Self:
        self.backend.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.backend.__exit__()
        if self.cluster:
            self.cluster.close()

    @property
    def available_bytes(self) -> float:
        """The budget in bytes, minus `reserved_bytes` and the base and per-thread overhead."""
        total_bytes = self.budget.total_bytes
        overhead = min(
            BASE_MEMORY_BYTES + self.n_threads * self.backend.thread_memory, 0.65 * total_bytes
        )
        return total_bytes - overhead - self.reserved_bytes

    @property
    def parallelism(self) -> int:
        """The number of threads that can run jobs: the cluster's, or else `n_threads`."""
        return self.cluster.n_threads if self.cluster else self.n_threads

    def can_allocate(self, size_bytes: float) -> bool:
        """Return True if `size_bytes` more bytes fit in the budget."""
        is_small = (
            self.budget.max_memory is None
            and size_bytes + self.reserved_bytes < memory.UNCHECKED_MEMORY_BYTES
        )
        return is_small or size_bytes <= self.available_bytes

    def reserve_memory(
        self,
        size_bytes: float,
        operation_name: str,
        error_hint: str = "",
        bytes_per_thread: float = 0,
    ) -> Self:
        """Return a runtime with `size_bytes`, plus `bytes_per_thread` per thread, reserved.

        `n_threads` is reduced until the total fits. If it does not fit with one thread, raise
        a MemoryError that names `operation_name` and ends with `error_hint`.
        """
        required_bytes = size_bytes + bytes_per_thread * self.n_threads
        if self.can_allocate(required_bytes):
            return replace(self, reserved_bytes=self.reserved_bytes + required_bytes)
        if self.n_threads > 1:
            return replace(self, n_threads=self.n_threads - 1).reserve_memory(
                size_bytes, operation_name, error_hint, bytes_per_thread
            )
        required_bytes += self.reserved_bytes + BASE_MEMORY_BYTES + self.backend.thread_memory
        raise memory.make_memory_error(
            operation_name,
            required_bytes,
            self.budget.total_bytes,
            f"Raise max_memory{error_hint}.",
        )

    def make_thread_runtime(self) -> Self:
        """Return a single-thread runtime with ``1 / n_threads`` of the available memory."""
        single_thread_runtime = replace(self, n_threads=1)
        return replace(
            single_thread_runtime,
            reserved_bytes=self.reserved_bytes
            + single_thread_runtime.available_bytes
            - self.available_bytes / self.n_threads,
        )

    def disable_progress(self) -> Self:
        """Return a copy without progress bars, for work that is nested inside another bar."""
        return replace(self, verbose=False)

    def map(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        work: float = float("inf"),
        label: str = "",
    ) -> list[Result]:
        """Apply `function` to each item, on threads if `work` reaches `MIN_PARALLEL_WORK`."""
        if label and self.verbose:
            with self.track_progress(label, len(items)) as advance:
                return self.map(lambda item: (function(item), advance(1))[0], items, work)
        if work < MIN_PARALLEL_WORK or not self.backend.uses_thread_pool:
            return [function(item) for item in items]
        return threads.map_on_threads(function, items, self.n_threads)

    def run_jobs(
        self,
        function: Callable[[Shared, Item, "Runtime"], Result],
        shared: Shared | LazyShards[Shared],
        jobs: Sequence[Item],
        store_result: Callable[[int, Result], None],
        work: float = float("inf"),
        label: str = "",
    ) -> None:
        """Call ``store_result(index, function(shared, job, runtime))`` for each job.

        The jobs run on the cluster, to which `shared` is sent once, or else on threads.
        """
        if not self.cluster:

            def run_local_job(index: int) -> None:
                job_data = shared[index] if isinstance(shared, LazyShards) else shared
                store_result(index, function(job_data, jobs[index], self))

            self.map(run_local_job, range(len(jobs)), work, label)
            return
        with self.track_progress(label, len(jobs)) as advance:
            for index, result in self.cluster.run_jobs(
                self.make_dask_task(function), shared, jobs
            ):
                store_result(index, result)
                advance(1)

    def make_dask_task(
        self, function: Callable[[Shared, Item, "Runtime"], Result]
    ) -> Callable[[Shared, Item], Result]:
        """Wrap `function` as a Dask task, which opens its own runtime on the worker."""
        return partial(_run_task, function, self.budget.max_memory, self.backend.name)

    def sum_over_parts(
        self,
        function: Callable[[Shared, tuple[slice, Item], "Runtime"], DeviceArray],
        shared: Shared | LazyShards[Shared],
        job: Item,
        work: float,
    ) -> DeviceArray:
        """Return the sum of ``function(shared, (part, job), runtime)`` over all parts.

        Each part is a strided slice of a list of tiles; a shard's part is the full slice. The
        summation order is fixed, so that the result is reproducible.
        """
        part_count = self.parallelism if self.cluster or work >= MIN_PARALLEL_WORK else 1
        jobs = [(slice(part, None, part_count), job) for part in range(part_count)]
        if isinstance(shared, LazyShards):
            jobs = [(slice(None), job)] * len(shared)
        results: dict[int, DeviceArray] = {}
        self.run_jobs(function, shared, jobs, results.__setitem__, work)
        return sum((results[part] for part in range(1, len(jobs))), results[0])

    @contextmanager
    def track_progress(
        self, label: str, total: int | None = None
    ) -> Iterator[Callable[[int], object]]:
        """Yield a function that advances a progress bar, shown if `label` and `verbose`."""
        if not (label and self.verbose):
            yield lambda steps: None
            return
        from tqdm.auto import tqdm

        with tqdm(desc=label, total=total) as bar:
            yield bar.update


def _run_task(
    function: Callable[[Shared, Item, Runtime], Result],
    max_memory: int | None,
    device: str,
    shared: Shared,
    job: Item,
) -> Result:
    # Dask runs one task on each of a worker's threads, so a task uses one core.
    with open_runtime(1, max_memory, device) as runtime, limit_blas_threads():
        return function(shared, job, runtime)


def open_runtime(
    n_jobs: int | None = None,
    max_memory: int | str | None = None,
    device: str = "cpu",
    verbose: bool = False,
) -> Runtime:
    """Return the runtime for an estimator's parameters, in the current parallel context."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a non-zero integer, got {n_jobs!r}.")
    max_bytes = None if max_memory is None else memory.parse_size(max_memory)
    backend = open_backend(device, max_bytes or np.inf)
    joblib_backend = get_active_backend()[0]
    memory_fraction = 1.0
    if joblib_backend.nesting_level:
        memory_fraction = min(
            threads.count_threads(None) / threads.count_cores(),
            1 / threads.count_worker_processes(),
        )
    process_limit = np.inf
    cluster = None
    if "distributed" in sys.modules:  # every Dask worker and client has imported it
        from .cluster import Cluster, get_worker_limits

        if limits := get_worker_limits():  # submitting tasks from a worker could deadlock
            n_jobs = n_jobs or 1
            process_limit, n_tasks = limits
            memory_fraction = 1 / (
                n_tasks if process_limit < np.inf else max(n_tasks, threads.count_cores())
            )
        elif hasattr(joblib_backend, "client"):
            cluster = Cluster(joblib_backend.client)
    n_threads = threads.count_threads(n_jobs) if backend.uses_thread_pool else 1
    if max_bytes:
        n_threads = max(1, min(n_threads, int(0.4 * max_bytes / backend.thread_memory)))
    budget = MemoryBudget(max_bytes, memory_fraction, backend, process_limit)
    return Runtime(backend, n_threads, budget, cluster, verbose)


def open_backend(name: str, max_memory: float = np.inf) -> Backend:
    """Return the back end for the device `name`: "cpu", "cuda", "cuda:N" or "torch"."""
    if name == "cpu":
        return CPU
    if not (isinstance(name, str) and re.fullmatch(r"torch|cuda(:\d+)?", name)):
        raise ValueError(f'device must be "cpu", "cuda", "cuda:N" or "torch", got {name!r}.')
    require_module("torch", extra="torch", purpose=f"device={name!r}")
    from .._backends.torch.backend import TorchBackend

    return TorchBackend(name, max_memory)


def select_available_device(name: str) -> str:
    """Return the device `name` if it is available on this machine, and otherwise "cpu"."""
    try:
        open_backend(name)
    except (ImportError, DeviceUnavailableError):
        return "cpu"
    return name
