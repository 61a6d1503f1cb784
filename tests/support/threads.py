"""Running the package as it runs on a machine with another number of cores."""

from contextlib import contextmanager
from unittest import mock

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that its thread count is set too)
from threadpoolctl import threadpool_limits

from mfc_np.runtime import parallel, resource_limits


@contextmanager
def use_thread_count(thread_count):
    """Set the inputs of `get_thread_count`, so that modules which imported that name see the new count too."""

    def clear_caches():
        parallel.get_thread_count.cache_clear()
        parallel._get_shared_pool.cache_clear()

    try:
        with (
            mock.patch.object(resource_limits, "get_allowed_core_count", return_value=thread_count),
            threadpool_limits(thread_count, "blas"),
        ):
            clear_caches()
            assert parallel.get_thread_count() == thread_count
            yield
    finally:
        clear_caches()
