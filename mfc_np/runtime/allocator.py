"""The settings of glibc's `malloc`, for the processes that the package controls: commands and Dask workers."""

import ctypes
import os
import sys

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
"""The parameters of `mallopt`, from glibc's malloc.h."""

DASK_TRIM_THRESHOLD = "65536"
"""The `MALLOC_TRIM_THRESHOLD_` that Dask gives its workers by default."""


def configure_allocator() -> None:
    """Make `malloc` reuse freed arrays of up to 32 MB, unless the user has set its thresholds in the environment.

    Otherwise it returns them to the kernel, and the arrays of the next image cause a page fault for every 4 kB.
    Dask's setting makes that worse, because it also fixes the mmap threshold at 128 kB.
    """
    trim_threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", DASK_TRIM_THRESHOLD)
    if sys.platform != "linux" or trim_threshold != DASK_TRIM_THRESHOLD or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 128 << 20)
