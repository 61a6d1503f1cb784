"""The limits of a container, and the memory allocator."""

import os
import platform

import pytest

from mfc_np.runtime import parallel, resource_limits
from tests.support.processes import run_python


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Simulates a machine of 64 cores. The function writes this process's cgroup list, and the cgroups' files."""

    def write_files(process_cgroups, files):
        for name, text in ({"process": process_cgroups} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resource_limits, "PROCESS_CGROUP_FILE", tmp_path / "process")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return write_files


@pytest.mark.parametrize(
    ("process_cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/abc", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpu_quota_limits_the_core_count(write_cgroups, process_cgroups, files, expected):
    write_cgroups(process_cgroups, files)
    assert resource_limits.get_allowed_core_count() == expected


@pytest.mark.parametrize(("limit", "has_free_memory"), [("1000", False), ("max", True)])
@pytest.mark.parametrize(
    ("process_cgroups", "name"), [("0::/job", "job/memory.max"), ("5:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_memory_limit_bounds_the_free_memory(write_cgroups, process_cgroups, name, limit, has_free_memory):
    write_cgroups(process_cgroups, {name: limit})
    assert (resource_limits.get_free_memory() > 0) == has_free_memory


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("5,2", 5), ("", 64), ("0", 64), ("many", 64)])
def test_thread_count_follows_omp_num_threads_without_a_visible_blas(write_cgroups, monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    no_libraries = parallel.ThreadpoolController().select(user_api="none")
    monkeypatch.setattr(parallel, "_get_blas_controller", lambda has_scipy: no_libraries)
    assert parallel.get_thread_count.__wrapped__() == expected


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("trim_threshold", "expects_reuse"), [("65536", True), ("0", False)], ids=["Dask's", "user's"])
def test_configure_allocator_overrides_only_the_default_of_dask(trim_threshold, expects_reuse):
    script = """
import resource
from mfc_np.runtime.allocator import configure_allocator
configure_allocator()
for _ in range(3):
    start_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len(b"x" * 1_000_000)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_count)
"""
    page_fault_count = int(run_python("-c", script, env=os.environ | {"MALLOC_TRIM_THRESHOLD_": trim_threshold}).stdout)
    assert (page_fault_count < 10) == expects_reuse
