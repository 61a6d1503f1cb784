"""A shared lock on the cache, so that `python -m mfc_np.cache` does not clear it while a job runs.

A job creates an empty file in `MFC_HOME/jobs`, and updates its modification time as a heartbeat. Unlike `flock`, that
works on every network file system.
"""

import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mfc_np.runtime import storage

LOCK_FILE_PATTERN = re.compile(r"[0-9a-f]{32}\.[0-9]+\..*\.job")
"""A UUID, the process id and the host name."""
HEARTBEAT_SECONDS = 20
LOCK_TIMEOUT_SECONDS = 600
"""Another host's lock file is stale after this time without a heartbeat."""


@contextmanager
def lock_cache() -> Iterator[None]:
    """Mark the cached features and the checkpoints as in use until the block ends. Blocks may nest."""
    lock_path = storage.get_cache_directory() / "jobs" / f"{uuid.uuid4().hex}.{os.getpid()}.{socket.gethostname()}.job"
    released = threading.Event()

    def touch_lock_file() -> None:
        with suppress(OSError):  # a job may read a cache that it cannot write to
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            lock_path.touch()

    def send_heartbeats() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            touch_lock_file()

    touch_lock_file()
    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        with suppress(OSError):
            lock_path.unlink()


def is_cache_locked() -> bool:
    """Whether any job, on any host, is using the cache."""
    return any(map(_is_job_running, _list_lock_files()))


def remove_stale_locks() -> None:
    """Remove the lock files of the jobs that were killed."""
    for lock_path in _list_lock_files():
        if not _is_job_running(lock_path):
            lock_path.unlink(missing_ok=True)


def _list_lock_files() -> list[Path]:
    """The lock files of running jobs and of killed jobs."""
    directory = storage.get_cache_directory() / "jobs"
    return [path for path in directory.glob("*.job") if LOCK_FILE_PATTERN.fullmatch(path.name)]


def _is_job_running(lock_path: Path) -> bool:
    """Whether the lock's process is alive or, for another host, whether its last heartbeat is recent."""
    import psutil

    _, process_id, host_name = lock_path.stem.split(".", 2)
    try:
        heartbeat_time = lock_path.stat().st_mtime
        if host_name != socket.gethostname():
            return time.time() - heartbeat_time < LOCK_TIMEOUT_SECONDS
        process = psutil.Process(int(process_id))
        is_same_process = process.create_time() < heartbeat_time + HEARTBEAT_SECONDS  # process ids are reused
        return bool(is_same_process and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.AccessDenied:
        return True
    except (FileNotFoundError, psutil.NoSuchProcess):
        return False
