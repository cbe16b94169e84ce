"""Time, memory and network traffic on a Dask LocalCluster, with data beyond worker memory."""

import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from harness import is_installed, main, report_target_status
from sklearn.base import clone
from sklearn.datasets import make_friedman1

from mlkernel import KernelMachine, LearnedKernelMachine

PARTITION_BYTES = 30e6


def make_friedman_frame(n_rows, n_features, seed):
    X, y = make_friedman1(n_rows, n_features, noise=1, random_state=seed)
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


def write_partition(seed, n_features, output_directory):
    partition = make_friedman_frame(int(PARTITION_BYTES / 8 / n_features), n_features, seed)
    partition.to_parquet(
        Path(output_directory, f"{seed:04}.parquet"), compression=None, use_dictionary=False
    )


@contextmanager
def open_local_cluster(size_bytes, n_features):
    """Yield a client of two 1 GB workers, and a Parquet-backed Dask frame of `size_bytes`."""
    import dask.dataframe as dd
    from distributed import Client

    options = dict(
        n_workers=2, threads_per_worker=1, memory_limit="1GB", dashboard_address=None
    )
    with (
        tempfile.TemporaryDirectory() as parquet_directory,
        Client(host="127.0.0.1", **options) as client,
    ):
        seeds = range(round(size_bytes / PARTITION_BYTES))
        futures = client.map(
            write_partition, seeds, n_features=n_features, output_directory=parquet_directory
        )
        client.gather(futures)
        yield client, dd.read_parquet(parquet_directory)


def measure_cluster_job(function, client, kill_delay=None):
    """Call `function`; return (seconds, client peak RSS, worker peak RSS, transferred bytes).

    This process is both the client and the scheduler. If `kill_delay` is given, one worker is
    killed after that many seconds.
    """
    client_process = psutil.Process()
    stop_event = threading.Event()
    rss_samples = [(0, 0)]
    transferred_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    start = time.perf_counter()

    def sample_memory():
        while not stop_event.wait(0.05):
            try:
                worker_rss = [child.memory_info().rss for child in client_process.children()]
            except psutil.NoSuchProcess:
                continue
            rss_samples.append((client_process.memory_info().rss, max(worker_rss)))

    threading.Thread(target=sample_memory, daemon=True).start()
    if kill_delay:
        terminated_worker = psutil.Process(next(iter(client.cluster.workers.values())).pid)
        threading.Timer(kill_delay, terminated_worker.kill).start()
    function()
    stop_event.set()
    transferred_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - transferred_bytes
    return time.perf_counter() - start, *np.max(rss_samples, axis=0), transferred_bytes


def compare_with_in_memory_fit(model, size_bytes, n_features, kill_delays):
    if not is_installed("distributed"):
        return
    test_frame = make_friedman_frame(20_000, n_features, seed=10**6)
    X_test = test_frame.iloc[:, :-1]
    y_test = test_frame.y
    with open_local_cluster(size_bytes, n_features) as (client, frame):
        X = frame[list(X_test)]
        y = frame.y
        for delay in kill_delays:
            elapsed, client_peak, worker_peak, transferred_bytes = measure_cluster_job(
                lambda: model.fit(X, y), client, delay
            )
            print(
                f"  {len(y):,} x {n_features}{', a worker killed' if delay else ''}: "
                f"{elapsed:.0f} s, {getattr(model, 'n_iter_', 'some')} iterations, "
                f"R^2 {model.score(X_test, y_test):.4f}, "
                f"worker peak {worker_peak / 1e6:.0f} MB, "
                f"{transferred_bytes / 1e6:.0f} MB transferred"
            )
            report_target_status("client and scheduler, MB", client_peak / 1e6, max_value=500)
        scoring_seconds = measure_cluster_job(lambda: model.score(X, y), client)[0]
        print(f"  scoring all the rows: {scoring_seconds:.0f} s")
        in_memory_frame = frame.compute(scheduler="threads")
    start = time.perf_counter()
    model = clone(model).fit(in_memory_frame.iloc[:, :-1], in_memory_frame.y)
    elapsed = time.perf_counter() - start
    print(f"  in memory: {elapsed:.0f} s, R^2 {model.score(X_test, y_test):.4f}")


def measure_landmark_solver(data_directory):
    model = KernelMachine(solver="ridge", task="regression", n_landmarks=300, random_state=0)
    compare_with_in_memory_fit(model, 3e9, 100, kill_delays=[None, 40])


def measure_learned_machine(data_directory):
    compare_with_in_memory_fit(
        LearnedKernelMachine(task="regression"), 90e6, 20, kill_delays=[None]
    )


if __name__ == "__main__":
    # Run these in separate processes, or the second one's peak memory includes the first's.
    main([measure_landmark_solver, measure_learned_machine])
