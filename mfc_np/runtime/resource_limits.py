"""The cores and the memory that this process may use. A container or a batch job gets less than the machine has.

This module does not import NumPy, so a command can use it before NumPy starts its threads.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")


def get_allowed_core_count() -> int:
    """The minimum of the CPU affinity, the container's CPU quota and `OMP_NUM_THREADS`."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    omp_threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if omp_threads.isdecimal() and int(omp_threads) > 0:
        limits.append(int(omp_threads))
    for cgroup in _iter_cgroups("cpu"):
        version_1_files = cgroup / "cpu.cfs_quota_us", cgroup / "cpu.cfs_period_us"
        if values := _read_integers(cgroup / "cpu.max") or _read_integers(*version_1_files):
            quota, period = values
            limits.append(math.ceil(quota / period))
    return min(limits)


def get_free_memory() -> int:
    """The bytes that this process can still allocate without swapping and without exceeding its container's limit."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    limits = [psutil.virtual_memory().available]
    for cgroup in _iter_cgroups("memory"):
        for limit in _read_integers(cgroup / "memory.max") or _read_integers(cgroup / "memory.limit_in_bytes"):
            limits.append(limit - usage.rss)
    if hasattr(process, "rlimit"):
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)  # what `ulimit -v` sets
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - usage.vms)
    return max(0, min(limits))


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's Linux cgroup and of its parents, in version 1 or 2. Each may set a limit."""
    with suppress(OSError):
        for line in PROCESS_CGROUP_FILE.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            cgroup = PurePosixPath(name.lstrip("/"))
            yield from (root / directory for directory in (cgroup, *cgroup.parents))


def _read_integers(*paths: Path) -> list[int]:
    """The integers in these files. The list is empty if a file is missing or sets no limit, with `max` or -1."""
    try:
        tokens = [token for path in paths for token in path.read_text().split()]
    except OSError:
        return []
    return [int(token) for token in tokens] if all(token.isdecimal() for token in tokens) else []
