"""Shared benchmark utilities: argument parsing, data loading, timing and target checks."""

import argparse
import importlib.util
import os
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from sklearn import datasets as bundled
from threadpoolctl import threadpool_info

from mlkernel import datasets

BUNDLED_DATASETS = ["iris", "wine", "breast_cancer", "digits"]
TABULAR_DATASETS = [
    "dna",
    "glass",
    "ionosphere",
    "letterrecognition",
    "satellite",
    "shuttle",
    "sonar",
    "spam",
]

# The descriptions of the targets that the current call of `main` has missed.
_missed_targets = []


def main(benchmarks):
    """Run the `benchmarks` named on the command line, or all; each takes the data directory.

    Exit with status 1, after the last benchmark, if any target was missed.
    """
    names = [benchmark.__name__ for benchmark in benchmarks]
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--data", type=Path, default=os.environ.get("MLKERNEL_DATA"))
    arguments = parser.parse_args()
    if unknown_names := set(arguments.parts) - set(names):
        parser.error(f"unknown benchmark: {', '.join(unknown_names)}")
    blas_kernels = {info.get("architecture") for info in threadpool_info()} - {None}
    print(f"{os.cpu_count()} cores, BLAS kernel {', '.join(blas_kernels)}")
    _missed_targets.clear()
    for benchmark in benchmarks:
        if benchmark.__name__ in (arguments.parts or names):
            print(f"\n{benchmark.__name__}")
            benchmark(arguments.data)
    if _missed_targets:
        print(f"\nMissed targets: {len(_missed_targets)}", *_missed_targets, sep="\n  ")
        raise SystemExit(1)


def is_installed(module_name):
    is_found = importlib.util.find_spec(module_name) is not None
    if not is_found:
        print(f"  (skipping {module_name}: not installed)")
    return is_found


def load_table(name, data_directory):
    if hasattr(bundled, f"load_{name}"):
        return getattr(bundled, f"load_{name}")(return_X_y=True)
    if data_directory is None:
        raise SystemExit(f"{name} requires --data, a directory with tabular/{name}.npz")
    with np.load(data_directory / "tabular" / f"{name}.npz") as arrays:
        return arrays["X"], arrays["y"]


def load_images(name, data_directory, n_train, dtype="float64"):
    """Return the first `n_train` training rows and all test rows of MNIST or Fashion-MNIST."""
    X, y, X_test, y_test = getattr(datasets, f"load_{name}")(data_directory)
    return X[:n_train].astype(dtype), y[:n_train], X_test.astype(dtype), y_test


def measure_seconds(function, repeat_count=3, warm_up=True):
    """Return the minimum seconds of `repeat_count` calls of `function`, and the last result."""
    if warm_up:
        function()
    time.sleep(0.2)  # BLAS threads busy-wait briefly after the previous call
    min_seconds = np.inf
    for _ in range(repeat_count):
        result = None
        start = time.perf_counter()
        result = function()
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return min_seconds, result


def measure_peak_memory(function):
    """Call `function`; return the seconds, the peak RSS increase in bytes, and its result."""
    process = psutil.Process()
    stop_event = threading.Event()
    rss_samples = [process.memory_info().rss]

    def sample_memory():
        while not stop_event.wait(0.005):
            rss_samples.append(process.memory_info().rss)

    sampler_thread = threading.Thread(target=sample_memory)
    sampler_thread.start()
    try:
        start = time.perf_counter()
        result = function()
        elapsed = time.perf_counter() - start
    finally:
        stop_event.set()
        sampler_thread.join()
    return elapsed, max(rss_samples) - rss_samples[0], result


def record_target_status(description, is_met):
    """Record a missed target for the exit status of `main`; return "met" or "MISSED"."""
    if is_met:
        return "met"
    _missed_targets.append(str(description).strip())
    return "MISSED"


def report_time_ratio(
    description,
    mlkernel_seconds,
    baseline_name,
    baseline_seconds,
    min_speedup=None,
    max_time_ratio=None,
    note="",
):
    """Print the ratio of two times, and whether it meets `min_speedup` or `max_time_ratio`."""
    if max_time_ratio:
        ratio_text = f"{mlkernel_seconds / baseline_seconds:.2f}x its time"
        is_target_met = mlkernel_seconds / baseline_seconds <= max_time_ratio
    else:
        ratio_text = f"{baseline_seconds / mlkernel_seconds:.1f}x as fast"
        is_target_met = baseline_seconds / mlkernel_seconds >= (min_speedup or 0)
    if target := min_speedup or max_time_ratio:
        ratio_text += f" (target {target}: {record_target_status(description, is_target_met)})"
    print(
        f"  {description}: {mlkernel_seconds:.3g} s; {baseline_name} {baseline_seconds:.3g} s; "
        f"{ratio_text} {note}"
    )


def report_target_status(description, value, min_value=-np.inf, max_value=np.inf):
    """Print `value`, and whether it is between `min_value` and `max_value`."""
    if max_value == np.inf:
        target_text = f"at least {min_value}"
    elif min_value == -np.inf:
        target_text = f"at most {max_value}"
    else:
        target_text = f"{min_value} to {max_value}"
    status_text = record_target_status(description, min_value <= value <= max_value)
    print(f"  {description}: {value:.3g} ({target_text}: {status_text})")


def compute_numpy_kernel(X, Y, layers):
    """Compute the arc-cosine kernel in plain NumPy; `layers` lists degrees from 0 to 2."""
    xy = X @ Y.T
    xx = (X * X).sum(axis=1)
    yy = (Y * Y).sum(axis=1)
    for degree in layers:
        norm_products = np.outer(np.sqrt(xx), np.sqrt(yy))
        cosine = np.clip(xy / norm_products, -1, 1)
        supplementary_angle = np.pi - np.arccos(cosine)
        if degree == 0:
            xy = supplementary_angle / np.pi
        elif degree == 1:
            xy = norm_products * (np.sqrt(1 - cosine**2) + supplementary_angle * cosine) / np.pi
        else:
            angular = 3 * np.sqrt(1 - cosine**2) * cosine + supplementary_angle * (
                1 + 2 * cosine**2
            )
            xy = norm_products**2 * angular / np.pi
        xx, yy = ((3 if degree == 2 else 1) * v**degree for v in (xx, yy))
    return xy
