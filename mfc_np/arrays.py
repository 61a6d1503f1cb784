"""The two back ends, NumPy and CuPy. `get_backend` is the only function that distinguishes them.

The device is chosen once, where a model is loaded: `get_device_module` gives the array module, `xp`, that holds the
weights. Every other function gets `xp` from `module_of` its input, so there is no global device.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mfc_np.errors import MfcError, describe_error

type Array = NDArray[Any]
"""A NumPy or a CuPy array."""

type Arrays = dict[str, Array]
"""Named arrays: a network's weights, or their gradients."""


@dataclass(frozen=True)
class Backend:
    """How work is scheduled on one type of device."""

    device: str
    is_gpu: bool
    max_pending_batches: int | None
    """How many batches may be decoded ahead of the device. None leaves that to the thread pool."""

    def count_shards(self, cpu_shard_count: int) -> int:
        """Into how many shards to split work: `cpu_shard_count` for a CPU's cores and caches, and 1 for a GPU."""
        return 1 if self.is_gpu else cpu_shard_count


NUMPY_BACKEND = Backend("cpu", is_gpu=False, max_pending_batches=None)
CUPY_BACKEND = Backend("gpu", is_gpu=True, max_pending_batches=3)


def get_backend(x: Array | Sequence[Array] | ModuleType) -> Backend:
    """The back end of an array, of a list of arrays, or of an array module."""
    x = x[0] if isinstance(x, list | tuple) else x
    return NUMPY_BACKEND if x is np or isinstance(x, np.ndarray | np.generic) else CUPY_BACKEND


def module_of(x: Array) -> ModuleType:
    """`numpy` or `cupy`, whichever `x` belongs to."""
    return importlib.import_module("cupy") if get_backend(x).is_gpu else np


def with_gpu_form[**Parameters, Value](
    gpu_function: Callable[Parameters, Value],
) -> Callable[[Callable[Parameters, Value]], Callable[Parameters, Value]]:
    """A decorator: `gpu_function` is called instead if the first positional argument belongs to CuPy."""

    def decorate(cpu_function: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
        @wraps(cpu_function)
        def dispatch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
            first_argument: Any = args[0]
            return (gpu_function if get_backend(first_argument).is_gpu else cpu_function)(*args, **kwargs)

        return dispatch

    return decorate


def get_device_module(device: str) -> ModuleType:
    """The array module for "cpu" or "gpu". An unusable GPU is an error, never a fallback."""
    if device == "cpu":
        return np
    if device != "gpu":
        raise MfcError(f"device must be 'cpu' or 'gpu', got {device!r}")
    try:
        cupy = importlib.import_module("cupy")
        # The import succeeds without a driver, NVRTC or cuBLAS, so run a kernel and a matmul.
        probe = cupy.ones((2, 2), np.float32)
        cupy.asnumpy((probe + probe) @ probe)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            reason = "CuPy is not installed; run pip install '.[gpu]' in the mfc_np directory"
        else:
            remedy = "check the NVIDIA driver with nvidia-smi and that CuPy matches its CUDA version"
            reason = f"{describe_error(error)}; {remedy}"
        raise MfcError(f"no usable GPU: {reason}, or use the CPU") from error
    return cupy


@with_gpu_form(lambda x: module_of(x).asnumpy(x))
def to_host(x: Array) -> Array:
    """`x` as a NumPy array. For a device array this synchronises with the device."""
    return x


def to_device(arrays: Mapping[str, Array], xp: ModuleType) -> Arrays:
    """The same named arrays on the device of `xp`."""
    transfer = xp.asarray if get_backend(xp).is_gpu else to_host
    return {name: transfer(x) for name, x in arrays.items()}


def upload(arrays: Sequence[Array], xp: ModuleType) -> list[Array]:
    """Host arrays of one dtype on the device of `xp`, in a single transfer."""
    return _transfer_together(arrays, xp.asarray) if get_backend(xp).is_gpu else list(arrays)


def download(arrays: Sequence[Array]) -> list[Array]:
    """Arrays of one dtype on the host, in a single transfer."""
    return _transfer_together(arrays, to_host) if get_backend(arrays).is_gpu else list(arrays)


def _transfer_together(arrays: Sequence[Array], transfer: Callable[[Array], Array]) -> list[Array]:
    flat = transfer(module_of(arrays[0]).concatenate([x.ravel() for x in arrays]))
    stops = accumulate(x.size for x in arrays)
    return [flat[stop - x.size : stop].reshape(x.shape) for x, stop in zip(arrays, stops, strict=True)]


def as_strided(x: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """A view of `x` whose elements may overlap. Unlike `sliding_window_view`, it never synchronises with a GPU."""
    return module_of(x).lib.stride_tricks.as_strided(x, shape, strides)
