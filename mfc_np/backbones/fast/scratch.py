"""Thread-local scratch buffers. A reused buffer stays in the processor's cache, and a new array does not."""

import math
import threading

import numpy as np

from mfc_np.arrays import Array
from mfc_np.nn.fast.panels import aligned_empty

MAX_CACHED_BYTES = 1 << 24
"""A temporary array of more bytes than this is freed after use."""

_thread_buffers = threading.local()


def get_scratch(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An uninitialised host array. It is valid until this thread asks for the same name again."""
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_CACHED_BYTES:
        return aligned_empty(shape, dtype)
    buffer = getattr(_thread_buffers, name, None)
    if buffer is None or len(buffer) < size:
        buffer = aligned_empty((size,), np.dtype(np.uint8))
        setattr(_thread_buffers, name, buffer)
    return np.ndarray(shape, dtype, buffer)
