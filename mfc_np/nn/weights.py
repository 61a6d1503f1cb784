"""A network's named arrays, in which an edit either takes effect or is refused."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from mfc_np.arrays import Array, Arrays, get_backend, get_device_module, to_device, to_host
from mfc_np.errors import MfcError


class Weights(Mapping[str, Array]):
    """`weights[name]` is a read-only NumPy array, and `weights[name] = array` replaces it.

    The fast stages keep rearranged copies of some weights. They cannot detect an edit in place, so such an
    edit is refused. Replacing an array discards those copies.
    """

    def __init__(self, arrays: Mapping[str, Array], xp: ModuleType = np) -> None:
        """The caller's arrays are copied, so that it can still change them. Those from `freeze_array` are shared."""
        self.xp = xp
        self.on_device: Arrays = to_device(arrays, xp)
        """The same arrays on the device of `xp`, to compute with. Do not change them through this dictionary."""
        for name, array in self.on_device.items():
            is_shared = array is arrays[name] and not _is_frozen(array)
            self.on_device[name] = freeze_array(array.copy() if is_shared else array)
        self.edited = False
        """Whether an array has been replaced."""
        self._derived: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __getitem__(self, name: str) -> Array:
        return freeze_array(to_host(self.on_device[name]))

    def __setitem__(self, name: str, array: Array) -> None:
        if name not in self:
            raise MfcError(f"there are no weights named {name!r}; the names are {', '.join(self)}")
        old_array = self.on_device[name]
        if np.shape(array) != old_array.shape:
            raise MfcError(f"{name} must have the shape {old_array.shape}, got {np.shape(array)}")
        copy = np.array(to_host(array), old_array.dtype)
        with self._lock:
            self.on_device[name] = freeze_array(self.xp.asarray(copy))
            self.edited = True
            self.clear_derived()

    def __contains__(self, name: object) -> bool:
        return name in self.on_device

    def __iter__(self) -> Iterator[str]:
        return iter(self.on_device)

    def __len__(self) -> int:
        return len(self.on_device)

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {array.shape}" for name, array in self.on_device.items())

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy, or another process, gets the arrays and computes its own derived values."""
        return _rebuild_weights, (dict(self), get_backend(self.xp).device, self.edited)

    def __copy__(self) -> "Weights":
        """Weights that share these arrays, but in which an array is replaced independently."""
        copy = Weights({}, self.xp)
        copy.on_device, copy.edited = dict(self.on_device), self.edited
        return copy

    def update(self, arrays: Mapping[str, Array]) -> None:
        """Replace several arrays."""
        for name, array in arrays.items():
            self[name] = array

    def clear_derived(self) -> None:
        """Discard the results of `get_derived`."""
        with self._lock:
            self._derived.clear()

    def get_derived[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """The result of `compute()`. It is computed once, even with many threads, and again after each edit."""
        with self._lock:
            if key not in self._derived:
                self._derived[key] = compute()
            return self._derived[key]


def _rebuild_weights(arrays: Arrays, device: str, edited: bool) -> Weights:
    weights = Weights(arrays, get_device_module(device))
    weights.edited = edited
    return weights


def freeze_array(array: Array) -> Array:
    """`array` itself. If it is a NumPy array, writing to it is now an error; CuPy has no such flag."""
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array


def _is_frozen(array: Array) -> bool:
    """Whether this is a read-only NumPy array, and not a view of memory that another object can write to."""
    return isinstance(array, np.ndarray) and not array.flags.writeable and array.base is None
