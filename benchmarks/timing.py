"""Timing that is fair on a small, noisy machine."""

import platform
import time
from collections.abc import Callable, Mapping
from statistics import median

import numpy as np
from threadpoolctl import threadpool_info

from mfc_np.runtime import parallel

PAUSE_SECONDS = 0.15
"""Thread pools spin for a while after their work, which would slow whatever is timed next."""


def measure_median_seconds(
    runs: Mapping[str, Callable[[], object]], round_count: int, pause_seconds: float = PAUSE_SECONDS
) -> dict[str, float]:
    """Each function's median seconds. The calls are interleaved, after one warm-up round."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(round_count + 1):
        for name, run in runs.items():
            time.sleep(pause_seconds)
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: median(seconds[1:]) for name, seconds in times.items()}


def measure_matmul_rate() -> float:
    """The float32 operations a second that all the cores reach on a large matmul."""
    square = np.ones((2000, 2000), np.float32)
    return 2 * 2000**3 / measure_median_seconds({"matmul": lambda: square @ square}, 5)["matmul"]


def describe_machine() -> str:
    """The processor, the kernels that NumPy's BLAS uses on it ("SkylakeX" is AVX-512, "Haswell" AVX2), and versions."""
    blas = [library for library in threadpool_info() if library["user_api"] == "blas"]
    kernels = blas[0].get("architecture", blas[0]["internal_api"]) if blas else "unknown"
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}"
    return f"{platform.machine()}, {kernels} kernels, {parallel.get_thread_count()} threads, {versions}"
