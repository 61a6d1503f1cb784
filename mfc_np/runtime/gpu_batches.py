"""Batches of images: one image on the CPU, and on a GPU as many as fit its memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain, islice
from types import ModuleType

from mfc_np.arrays import get_backend, with_gpu_form
from mfc_np.errors import MfcError
from mfc_np.runtime import cuda_errors
from mfc_np.runtime.parallel import create_thread_pool, lock_device, map_buffered

MAX_BATCH_SIZE = 64
MEMORY_FRACTION = 0.7
"""A batch is sized for this fraction of the free memory. CuPy's pool loses some of the rest to fragmentation."""


def _choose_gpu_batch_size(xp: ModuleType, bytes_per_item: int) -> int:
    pool = xp.get_default_memory_pool()
    with lock_device(xp):  # so that no other thread's batch is counted
        free_bytes = xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        if limit := pool.get_limit():  # `CUPY_GPU_MEMORY_LIMIT`
            free_bytes = min(free_bytes, limit - pool.used_bytes())
    capacity = int(MEMORY_FRACTION * free_bytes) // max(1, bytes_per_item)
    return max(1, min(MAX_BATCH_SIZE, capacity))


@with_gpu_form(_choose_gpu_batch_size)
def choose_batch_size(xp: ModuleType, bytes_per_item: int) -> int:
    """1 on the CPU. On a GPU, the number of items that fit its memory, in [1, `MAX_BATCH_SIZE`]."""
    return 1


def stream_batches[Item, Value](
    function: Callable[[Sequence[Item]], Sequence[Value]], items: Iterable[Item], xp: ModuleType, bytes_per_item: int
) -> Iterator[Value]:
    """The value of each item, in order. `function` gets one batch at a time, and several batches run concurrently."""
    batch_size, max_pending = choose_batch_size(xp, bytes_per_item), get_backend(xp).max_pending_batches
    batches = batched(items, batch_size)
    first_batches = deque(islice(batches, 2))
    if len(first_batches) == 1:  # on the calling thread, so that `parallel_map` can use all the cores
        yield from function(first_batches[0])
        return
    all_batches = chain((first_batches.popleft() for _ in range(len(first_batches))), batches)  # keeps no reference
    with create_thread_pool(batch_size * bytes_per_item, max_pending) as pool:
        yield from chain.from_iterable(map_buffered(pool, function, all_batches, max_pending))


def map_in_batches[Item, Value](
    function: Callable[[list[Item]], Sequence[Value]], items: Sequence[Item], xp: ModuleType
) -> list[Value]:
    """`function(items)`, which returns a value for each item, called inside `lock_device`.

    After an out-of-memory error the batch is halved and retried. If a single item does not fit, that is an `MfcError`.
    """
    values: list[Value] = []
    start, batch_size = 0, len(items)
    while start < len(items):
        batch = list(items[start : start + batch_size])
        with lock_device(xp):
            try:
                values += function(batch)
                start += len(batch)
            except Exception as error:
                if not cuda_errors.is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise MfcError(cuda_errors.format_resource_error(error)) from error
                # Leaving this block drops the traceback, which references the arrays of the failed batch.
                batch_size = (len(batch) + 1) // 2
    return values
