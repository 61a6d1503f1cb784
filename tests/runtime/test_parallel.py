"""Thread pools, and the limit on BLAS's threads."""

import json
import os
import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from mfc_np.runtime import parallel, resource_limits
from tests.support.processes import run_python


def test_nested_parallel_map_keeps_the_order():
    def map_row(row):
        return parallel.parallel_map(lambda column: 10 * row + column, range(10))

    assert parallel.parallel_map(map_row, range(10)) == np.arange(100).reshape(10, 10).tolist()


def test_parallel_map_raises_the_error_of_a_task():
    with pytest.raises(ZeroDivisionError):
        parallel.parallel_map(lambda value: 1 / value, range(-20, 20))


def test_parallel_map_restores_the_blas_threads_after_an_error():
    expected = threadpool_info()
    with pytest.raises(ZeroDivisionError):
        parallel.parallel_map(lambda value: 1 / value, [0])
    assert threadpool_info() == expected


def test_single_threaded_blas_covers_a_library_that_loads_inside_an_outer_block():
    script = """
from threadpoolctl import threadpool_info, threadpool_limits
from mfc_np.runtime.parallel import single_threaded_blas
def get_thread_counts():
    return sorted({library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"})
threadpool_limits(2)
with single_threaded_blas():
    import scipy.linalg
    threadpool_limits(2)
    with single_threaded_blas():
        inside = get_thread_counts()
print([inside, get_thread_counts()])
"""
    actual = json.loads(run_python("-c", script, env=os.environ | {"OPENBLAS_NUM_THREADS": "2"}).stdout)
    if actual == [[], []]:
        pytest.skip("threadpoolctl cannot control this BLAS")
    assert actual == [[1], [2]]


def test_map_buffered_submits_at_most_buffer_size_items_ahead():
    submitted_items = []
    items = (submitted_items.append(item) or item for item in range(50))
    with parallel.create_thread_pool() as pool:
        actual = [(value, len(submitted_items)) for value in parallel.map_buffered(pool, abs, items, buffer_size=3)]
    assert actual == [(index, min(50, index + 4)) for index in range(50)]


@pytest.mark.parametrize(("gigabytes_per_item", "expected"), [(0, 4), (4, 2), (100, 1)])
def test_thread_pool_has_no_more_threads_than_fit_in_memory(monkeypatch, gigabytes_per_item, expected):
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 4)
    monkeypatch.setattr(resource_limits, "get_free_memory", lambda: 11 << 30)
    barrier = threading.Barrier(expected, timeout=30)

    def get_thread_id(item):
        barrier.wait()
        return threading.get_ident()

    with parallel.create_thread_pool(gigabytes_per_item << 30) as pool:
        assert len(set(parallel.map_buffered(pool, get_thread_id, range(16)))) == expected
