"""Progress bars, on stderr."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext

from mfc_np.runtime import parallel
from mfc_np.runtime.stderr import SafeStream

MAX_PENDING_TASKS = 256
"""The tasks that are submitted ahead to a caller's executor, whose worker count is unknown."""


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None, initial_count: int = 0
) -> Iterable[Item]:
    """`items`, with a progress bar once they have taken more than a second."""
    from tqdm import tqdm

    return tqdm(
        items,
        description,
        total,
        file=SafeStream(sys.stderr),
        dynamic_ncols=True,
        initial=initial_count,
        delay=1,
        mininterval=1,
        smoothing=0.02,
        unit="",
    )


def map_with_progress[Item, Value](
    function: Callable[[Item], Value],
    items: Sequence[Item],
    description: str,
    executor: Executor | None = None,
    bytes_per_item: int = 0,
    max_workers: int | None = None,
) -> Iterator[Value]:
    """`map(function, items)` with a progress bar, on `executor` or else on a local thread pool.

    `bytes_per_item` is the memory that one call needs. It limits the size of the local pool, as does `max_workers`.
    """
    with nullcontext(executor) if executor else parallel.create_thread_pool(bytes_per_item, max_workers) as pool:
        values = parallel.map_buffered(pool, function, items, buffer_size=MAX_PENDING_TASKS if executor else None)
        yield from track_progress(values, description, len(items))
