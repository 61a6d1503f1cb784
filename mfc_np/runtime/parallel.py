"""Threads over images, levels and bands of rows, and the lock that lets one thread at a time use a GPU.

BLAS parallelises only the matmuls. NumPy also releases the GIL in copies, ReLU and pooling. So one thread for each
core, each with a single-threaded BLAS, keeps every core busy all the time.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from types import ModuleType
from typing import Any

from threadpoolctl import ThreadpoolController

from mfc_np.arrays import with_gpu_form
from mfc_np.errors import MfcError
from mfc_np.runtime import cuda_errors, resource_limits

MEMORY_FRACTION = 0.8
"""Concurrent tasks are limited to this fraction of the free memory."""


class _ThreadState(threading.local):
    is_serial = False
    """Whether `parallel_map` uses this thread only, because the other cores have tasks already."""
    holds_gpu = False


_this_thread = _ThreadState()
_gpu_lock = threading.RLock()
_blas_lock = threading.Lock()
_blas_limiters: dict[ThreadpoolController, Any] = {}
_blas_block_count = 0


@cache
def _get_blas_controller(has_scipy: bool = False) -> ThreadpoolController:
    """The loaded BLAS libraries. Finding them is slow, so it is repeated only once SciPy has loaded its own."""
    return ThreadpoolController().select(user_api="blas")


@cache
def get_thread_count() -> int:
    """The number of threads to use: one for each allowed core, or fewer if NumPy's BLAS is set to use fewer."""
    libraries = _get_blas_controller(False).info()  # empty for Apple's Accelerate
    return min([resource_limits.get_allowed_core_count(), *(library["num_threads"] for library in libraries)])


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit NumPy's BLAS to one thread, and SciPy's if `scipy.linalg` is imported. `parallel_map` stays parallel.

    The limit is process-wide, so the last block to exit restores the setting. It has two uses:
    - Between calls of `parallel_map`: after a matmul, BLAS's threads busy-wait on their cores for about 0.1 seconds.
    - In training: the order of a long sum, and so its rounding, depends on the number of BLAS threads.
    """
    global _blas_block_count
    get_thread_count()  # caches the setting before it is changed
    with _blas_lock:
        controller = _get_blas_controller("scipy.linalg" in sys.modules)
        if controller not in _blas_limiters:
            _blas_limiters[controller] = controller.limit(limits=1)
        _blas_block_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_block_count -= 1
            while _blas_limiters and not _blas_block_count:
                _, limiter = _blas_limiters.popitem()  # in reverse order
                limiter.restore_original_limits()


@cache
def _get_shared_pool(process_id: int) -> ThreadPoolExecutor:
    """The pool of `parallel_map`. There is one for each `process_id`, because a forked child inherits no threads."""
    return ThreadPoolExecutor(get_thread_count() - 1)


def parallel_map[Item, Value](function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """`[function(item) for item in items]`, on the calling thread and any idle ones.

    The caller runs tasks itself and waits only for workers that have started, so nested calls cannot deadlock.
    """
    if _this_thread.is_serial or _this_thread.holds_gpu:
        return [function(item) for item in items]
    tasks = deque(enumerate(partial(function, item) for item in items))
    values: dict[int, Value] = {}

    def run_tasks() -> None:
        while True:
            try:
                index, task = tasks.popleft()
            except IndexError:
                return
            values[index] = task()

    with single_threaded_blas():
        worker_count = min(get_thread_count(), len(tasks)) - 1
        futures = [_get_shared_pool(os.getpid()).submit(run_tasks) for _ in range(worker_count)]
        try:
            run_tasks()
        finally:
            tasks.clear()
            for future in futures:
                if not future.cancel():
                    future.result()
    return [values.pop(index) for index in range(len(values))]


@contextmanager
def _lock_gpu(xp: ModuleType) -> Iterator[None]:
    with _gpu_lock:
        is_nested = _this_thread.holds_gpu
        _this_thread.holds_gpu = True
        try:
            yield
        except Exception as error:
            if is_nested or not cuda_errors.is_cupy_error(error):  # an outer `map_in_batches` may retry
                raise
            raise MfcError(cuda_errors.format_resource_error(error)) from error
        finally:
            _this_thread.holds_gpu = is_nested


@with_gpu_form(_lock_gpu)
@contextmanager
def lock_device(xp: ModuleType) -> Iterator[None]:
    """The reentrant lock around all work on a GPU. With NumPy it does nothing.

    One thread holds it at a time, so that tasks do not add up in the GPU's memory. That thread does all its work
    itself: `parallel_map` and `create_thread_pool` start no other thread. A CUDA error becomes an `MfcError`.
    """
    yield


class SerialExecutor(Executor):
    """An executor that runs each task immediately, on the thread that submits it."""

    def submit[Value](self, function: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Future[Value]:
        future: Future[Value] = Future()
        future.set_result(function(*args, **kwargs))
        return future


def get_max_concurrency(bytes_per_item: int = 0) -> int:
    """The number of items to process concurrently: as many as fit in the free memory, in [1, thread count]."""
    if bytes_per_item <= 0 or get_thread_count() == 1:
        return get_thread_count()
    capacity = int(MEMORY_FRACTION * resource_limits.get_free_memory()) // bytes_per_item
    return max(1, min(get_thread_count(), capacity))


@contextmanager
def create_thread_pool(bytes_per_item: int = 0, max_workers: int | None = None) -> Iterator[Executor]:
    """An executor with `get_max_concurrency` threads, for tasks that each need `bytes_per_item` of memory.

    With a thread for each core, `parallel_map` is serial inside a task. With fewer, it uses the idle cores.
    """
    if _this_thread.holds_gpu:  # other threads would deadlock on it
        yield SerialExecutor()
        return
    worker_count = min(get_max_concurrency(bytes_per_item), max_workers or get_thread_count())
    is_serial = worker_count == get_thread_count()
    with single_threaded_blas():
        pool = ThreadPoolExecutor(worker_count, initializer=setattr, initargs=(_this_thread, "is_serial", is_serial))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def map_buffered[Item, Value](
    executor: Executor, function: Callable[[Item], Value], items: Iterable[Item], buffer_size: int | None = None
) -> Iterator[Value]:
    """`executor.map` with at most `buffer_size` pending results, so that memory does not grow with `items`.

    This is Python 3.14's `Executor.map(buffersize=)`, which the Python 3.12 of CUDA images does not have.
    """
    if isinstance(executor, SerialExecutor):
        yield from map(function, items)
        return
    futures = (executor.submit(function, item) for item in items)
    pending_futures: deque[Future[Value]] = deque(islice(futures, buffer_size or 2 * get_thread_count()))
    while pending_futures:
        value = pending_futures.popleft().result()
        pending_futures.extend(islice(futures, 1))
        yield value
