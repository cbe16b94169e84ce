"""Running jobs on the Dask cluster of joblib's active backend."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError

import cloudpickle
from distributed import Client, Future, as_completed, get_worker

from .._utils.threads import Item, Result
from .shards import LazyShards, Shared

MAX_ATTEMPTS = 4  # per job, whose scattered data is lost if a worker fails


class Cluster:
    """A Dask client, and the data that it has scattered for one fit or prediction."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.n_threads = max(1, sum(client.nthreads().values()))
        # Each entry references its value, so that the value's id is not reused.
        self._scattered: dict[tuple[int, int], tuple[Future, object]] = {}

    def run_jobs(
        self,
        function: Callable[[Shared, Item], Result],
        shared: Shared | LazyShards[Shared],
        jobs: Sequence[Item],
    ) -> Iterator[tuple[int, Result]]:
        """Yield each job's index and ``function(shared, job)``, as it finishes."""
        if not self.client.nthreads():
            # An adaptive cluster starts workers for a task, but not for data to be scattered.
            self.client.submit(int, pure=False).result()
        pending_indices = list(range(len(jobs)))[::-1]
        attempts = [0] * len(jobs)
        running_futures = as_completed(loop=self.client.loop)
        index_by_key = {}

        def submit_next_job() -> None:
            index = pending_indices.pop()
            # A pickled job is opaque to Dask, which would otherwise traverse its containers.
            job = cloudpickle.dumps(jobs[index])
            data = self._scatter_data(shared, index)
            future = self.client.submit(_run_pickled_job, function, data, job, pure=False)
            index_by_key[future.key] = index
            attempts[index] += 1
            running_futures.add(future)

        # Jobs may contain rows of data, so at most 2 * n_threads are in flight at a time.
        for _ in range(min(len(pending_indices), 2 * self.n_threads)):
            submit_next_job()
        for future in running_futures:
            index = index_by_key.pop(future.key)
            try:
                result = future.result()
            except CancelledError:  # Dask cannot recompute scattered data, so resubmit the job
                if attempts[index] == MAX_ATTEMPTS:
                    raise
                pending_indices.append(index)
            else:
                yield index, result
            if pending_indices:
                submit_next_job()

    def release_data(self, shared: object) -> None:
        """Free the scattered copy of `shared`, which no further job needs."""
        if entry := self._scattered.pop((id(shared), 0), None):
            entry[0].release()

    def close(self) -> None:
        """Free the scattered data."""
        while self._scattered:
            self._scattered.popitem()[1][0].release()

    def _scatter_data(self, shared: object, index: int) -> Future:
        """Return the future of the data for job `index`, scattering the data if necessary."""
        key = id(shared), index if isinstance(shared, LazyShards) else 0
        if key not in self._scattered or self._scattered[key][0].status != "finished":
            value = shared[index] if isinstance(shared, LazyShards) else shared
            try:
                [future] = self.client.scatter([value], hash=False)
            except OSError:  # the worker has just failed; wait for the scheduler to remove it
                time.sleep(1)
                [future] = self.client.scatter([value], hash=False)
            self._scattered[key] = future, shared
        return self._scattered[key][0]


def _run_pickled_job(
    function: Callable[[Shared, Item], Result], shared: Shared, job: bytes
) -> Result:
    return function(shared, cloudpickle.loads(job))


def get_worker_limits() -> tuple[float, int] | None:
    """Return the current Dask worker's memory limit in bytes and thread count, or None."""
    try:
        worker = get_worker()
    except ValueError:
        return None
    return worker.memory_manager.memory_limit or math.inf, worker.state.nthreads
