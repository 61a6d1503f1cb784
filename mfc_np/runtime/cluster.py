"""A Dask cluster as a `concurrent.futures.Executor`. Its workers need mfc_np, the images and MFC_HOME at our paths."""

import importlib
import logging
import operator
import os
import pickle
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime.allocator import configure_allocator

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60
"""How long tasks wait on a cluster that has no workers."""
POLL_SECONDS = 1

logger = logging.getLogger(__name__)
_worker_state: dict[str, int] = {}


def assign_worker_indices(addresses: Iterable[str]) -> dict[str, int]:
    """For each worker's address, its index among the workers of its host."""
    worker_counts: Counter[str | None] = Counter()
    indices = {}
    for address in sorted(addresses):
        host = urlsplit(address).hostname
        indices[address] = worker_counts[host]
        worker_counts[host] += 1
    return indices


def select_worker_gpu(worker_index: int) -> None:
    """Make this thread use the worker's GPU. The first selection is final, because the backbone stays on that GPU."""
    runtime = importlib.import_module("cupy").cuda.runtime
    runtime.setDevice(_worker_state.setdefault("device", worker_index % runtime.getDeviceCount()))


class _PickledFunction:
    """A worker unpickles this function at its first call, after selecting the GPU that gets its weights."""

    def __init__(self, content: bytes, worker_indices: dict[str, int] | None) -> None:
        self._content = content
        self._worker_indices = worker_indices
        self._function: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _PickledFunction, (self._content, self._worker_indices)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._worker_indices is not None:
            from distributed import get_worker

            # A worker that joined later has no index.
            select_worker_gpu(self._worker_indices.get(get_worker().address, os.getpid()))
        if self._function is None:
            configure_allocator()
            self._function = pickle.loads(self._content)
        return self._function(*args, **kwargs)


class _ClusterExecutor(Executor):
    """Dask's executor, with two changes.

    Each function, with the weights that it references, is uploaded only once. And when the cluster closes or has no
    workers, the pending tasks fail with an `MfcError`.
    """

    def __init__(self, client: Any, address: str, device: str) -> None:
        self._client = client
        self._address = address
        self._device = device
        self._executor = client.get_executor(pure=False)
        self._uploads: dict[int, tuple[Callable[..., Any], Any]] = {}
        self._pending_futures: set[Future[Any]] = set()
        self._shutdown_event = threading.Event()
        threading.Thread(target=self._monitor_cluster, daemon=True).start()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            task = self._executor.submit(operator.call, self._upload_function(function), *args, **kwargs)
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, CancelledError | OSError):
                raise
            raise self._create_closed_error() from error
        future: Future[Any] = Future()
        self._pending_futures.add(future)
        task.add_done_callback(partial(self._resolve_future, future))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._shutdown_event.set()

    def _upload_function(self, function: Callable[..., Any]) -> Any:
        """Dask's future for `function`. It is a task's result, so Dask can recompute it if its worker dies."""
        import cloudpickle
        import dask.config

        if id(function) not in self._uploads:
            worker_indices = assign_worker_indices(self._client.nthreads()) if self._device == "gpu" else None
            pickled_function = _PickledFunction(cloudpickle.dumps(function), worker_indices)
            # Dask warns that a large task is slow to send repeatedly. This one is sent once.
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
                self._uploads[id(function)] = function, self._client.submit(lambda: pickled_function, pure=False)
        return self._uploads[id(function)][1]

    def _resolve_future(self, future: Future[Any], task: Future[Any]) -> None:
        """Copy the value or the exception of Dask's `task` to `future`."""
        from distributed import KilledWorker

        self._pending_futures.discard(future)
        with suppress(InvalidStateError):  # `_monitor_cluster` has failed it already
            error = CancelledError() if task.cancelled() else task.exception()
            if error is None:
                future.set_result(task.result())
            elif isinstance(error, KilledWorker):
                future.set_exception(MfcError(f"{self._address}: workers keep dying; check their logs and memory"))
            else:
                future.set_exception(self._create_closed_error() if isinstance(error, CancelledError) else error)

    def _monitor_cluster(self) -> None:
        """Fail the pending tasks if the cluster has closed, or has had no workers for `WORKER_TIMEOUT_SECONDS`."""
        deadline = None
        while not self._shutdown_event.wait(POLL_SECONDS):
            try:
                is_stalled = bool(self._pending_futures) and not self._client.nthreads()
            except Exception:  # Dask raises several types for a lost connection
                self._fail_pending_futures(self._create_closed_error())
                continue
            message = f"{self._address}: the cluster has no workers"
            if not is_stalled:
                deadline = None
            elif deadline is None:
                logger.warning("%s; waiting %s s for one", message, WORKER_TIMEOUT_SECONDS)
                deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                remedy = f"start one with: dask worker {self._address} --nworkers auto --nthreads 1"
                self._fail_pending_futures(MfcError(f"{message}; {remedy}"))

    def _fail_pending_futures(self, error: MfcError) -> None:
        for future in self._pending_futures.copy():
            with suppress(InvalidStateError):
                future.set_exception(error)

    def _create_closed_error(self) -> MfcError:
        return MfcError(f"{self._address}: the Dask cluster has closed; start it and run the command again")


@contextmanager
def connect_cluster(address: str | None, device: str = "cpu") -> Iterator[Executor | None]:
    """An executor for the scheduler at `address`, or None if `address` is None.

    With `device="gpu"`, the workers of each host are assigned to its GPUs round-robin.
    """
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise MfcError("--scheduler needs Dask; run pip install '.[cluster]' in the mfc_np directory") from error
    from distributed.utils import silence_logging_cmgr

    with silence_logging_cmgr(logging.CRITICAL):  # Dask logs a traceback for a lost connection
        try:
            client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise MfcError(f"{address}: cannot reach a Dask scheduler: {describe_error(error)}") from error
        with client, _ClusterExecutor(client, address, device) as executor:
            yield executor
