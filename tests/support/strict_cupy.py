"""A stand-in for CuPy that computes with NumPy, refuses what CuPy refuses, and counts launches, transfers and memory.

It has only the functions listed here, all of which CuPy has with NumPy's meaning. Where CuPy would silently differ, as
with an index out of range, it raises. Its rules for launches and copies follow the source of CuPy 14.3. It counts
the bytes of live arrays, and not the fragmentation of CuPy's pool or the workspace of cuBLAS.
"""

import math
import operator
import threading
import weakref
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

__version__ = "14.3 (stand-in)"

counts = Counter()
"""Of "uploads", "downloads", "waits" (other synchronisations), "launches" (of kernels) and "failed allocations".

"copies" are those of the launches that the code does not show, and "copied bytes" is their size.
"""

SCALARS = (bool, int, float, np.generic)


class OutOfMemoryError(MemoryError):
    __module__ = "cupy.cuda.memory"


class CUDARuntimeError(RuntimeError):
    __module__ = "cupy_backends.cuda.api.runtime"


class DeviceMemory:
    """The device's memory. A test may set `capacity`, and may set `peak` back to `used`."""

    def __init__(self, capacity=8 << 30):
        self.capacity, self.used, self.peak = capacity, 0, 0
        self._owners = set()
        self._lock = threading.RLock()

    def track(self, data):
        """Count the memory behind this NumPy array until its last view is gone."""
        while getattr(data, "base", None) is not None:
            data = data.base
        with self._lock:
            if id(data) in self._owners or not isinstance(data, np.ndarray):
                return
            size = -(-data.nbytes // 512) * 512  # the pool's unit
            if self.used + size > self.capacity:
                counts["failed allocations"] += 1
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes (allocated so far: {self.used:,}).")
            self._owners.add(id(data))
            self.used += size
            self.peak = max(self.peak, self.used)
            weakref.finalize(data, self._release, id(data), size)

    def _release(self, owner, size):
        with self._lock:
            self._owners.discard(owner)
            self.used -= size


device_memory = DeviceMemory()

product = np.matmul
"""The arithmetic of `matmul`. A test that only counts can replace it with a faster function."""


def launch(kernels=1):
    """Every kernel is counted here, so a test can replace this function to trace them."""
    counts["launches"] += kernels


class ndarray:  # CuPy's name for it
    __array_ufunc__ = None  # NumPy's operators then defer to ours, which refuse host arrays
    __hash__ = None

    def __init__(self, data):
        self._data = np.asarray(data)
        device_memory.track(self._data)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_function__(self, function, *args):
        raise TypeError(f"numpy.{function.__name__} was given a device array")

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key, index_array_count = _unwrap_key(key)
        if not index_array_count:
            return ndarray(self._data[key])
        launch(_count_gather_launches(index_array_count))
        return ndarray(np.asarray(self._data[key], order="C"))

    def __setitem__(self, key, value):
        (key, index_array_count), value = _unwrap_key(key), _unwrap_operand(value)
        if index_array_count:
            launch(_count_gather_launches(index_array_count))
        elif _is_same_view(target := np.asarray(self._data[key]), value):  # the last step of `x[key] += y`
            return
        else:
            launch()
            if np.may_share_memory(target, value):
                _make_implicit_copy(value)
        self._data[key] = value

    @property
    def T(self):
        return ndarray(self._data.T)

    def reshape(self, *shape):
        reshaped = self._data.reshape(*shape)
        if reshaped.size and not np.may_share_memory(reshaped, self._data):
            _count_copy(reshaped)
        return ndarray(reshaped)

    def ravel(self):
        return self.reshape(-1) if self._data.flags.c_contiguous else _make_implicit_copy(self._data).reshape(-1)

    def transpose(self, *axes):
        return ndarray(self._data.transpose(*axes))


def _unwrap_operand(value):
    if isinstance(value, ndarray):
        return value._data
    if isinstance(value, SCALARS):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def _unwrap_key(key):
    """The key for NumPy, and how many arrays are in it."""
    parts = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, np.ndarray | list):
            counts["uploads"] += 1
        part = part._data if isinstance(part, ndarray) else part
        if isinstance(part, np.ndarray) and part.dtype == bool:
            counts["waits"] += 1
        parts.append(part)
    return tuple(parts), sum(isinstance(part, np.ndarray | list) for part in parts)


def _count_gather_launches(index_array_count):
    """Several index arrays are first added into one array of zeros."""
    return 1 if index_array_count == 1 else index_array_count + 2


def _is_same_view(a, b):
    return isinstance(b, np.ndarray) and a.__array_interface__ == b.__array_interface__


def _count_copy(data):
    launch()
    counts["copies"] += 1
    counts["copied bytes"] += data.nbytes


def _make_implicit_copy(data):
    """A copy that CuPy makes without being asked. It takes memory while the caller keeps it."""
    _count_copy(data)
    return ndarray(data.copy())


def _wrap_kernel(function, operands=None, launches=1):
    """`function` on device arrays. Its first `operands` arguments, or all of them, must be on the device or scalars.

    An operand that may overlap `out` is copied first, unless it is the very same object. Results are C-contiguous.
    """

    def call(*args, out=None, **options):
        launch(launches)
        if options.keys() - {"axis", "keepdims", "dtype"}:
            raise TypeError(f"not known to be supported by CuPy: {options}")
        operand_count = len(args) if operands is None else operands
        inputs = list(args[:operand_count])
        if out is not None:
            options["out"] = _unwrap_operand(out)
            for position, x in enumerate(inputs):
                if x is not out and np.may_share_memory(_unwrap_operand(x), out._data):
                    inputs[position] = _make_implicit_copy(x._data)
        result = function(*map(_unwrap_operand, inputs), *args[operand_count:], **options)
        if result is None or out is not None:
            return out
        return ndarray(np.asarray(result, order="C"))

    return call


def _is_cublas_operand(data, is_batched):
    """Whether cuBLAS can use the array in place. A batched product needs only one contiguous matrix axis."""
    if data.flags.c_contiguous or not is_batched:
        return data.flags.c_contiguous or data.flags.f_contiguous
    (rows, columns), (row_stride, column_stride) = data.shape[-2:], data.strides[-2:]
    if columns == 1 or column_stride == data.itemsize:
        return rows == 1 or row_stride >= columns * data.itemsize
    return (rows == 1 or row_stride == data.itemsize) and column_stride >= rows * data.itemsize


def _has_uniform_batch_stride(data, batch_count):
    """Whether one stride leads from each matrix to the next. A single matrix broadcasts with a stride of 0."""
    axes = [(size, stride) for size, stride in zip(data.shape[:-2], data.strides[:-2], strict=True) if size > 1]
    are_nested = all(outer_stride == size * stride for (_, outer_stride), (size, stride) in pairwise(axes))
    return are_nested and math.prod(data.shape[:-2]) in (1, batch_count)


def matmul(a, b, out=None):
    """An operand that cuBLAS cannot use in place is copied. Without a uniform batch stride it needs pointer arrays."""
    if not (isinstance(a, ndarray) and isinstance(b, ndarray)):
        raise TypeError(f"Unsupported types {type(a)} and {type(b)}")
    is_batched, dtype = max(a.ndim, b.ndim) > 2, np.promote_types(a.dtype, b.dtype)

    def is_usable(x):
        return x.dtype == dtype and _is_cublas_operand(_unwrap_operand(x), is_batched and x.ndim > 1)

    operands = [x if is_usable(x) else _make_implicit_copy(x._data.astype(dtype, copy=False)) for x in (a, b)]
    result = np.asarray(product(*(x._data for x in operands)), order="C")
    if out is not None:
        if result.shape != out.shape:
            raise ValueError("Output array has an invalid size")
        overlaps = any(np.may_share_memory(x._data, _unwrap_operand(out)) for x in operands)
        writes_in_place = is_usable(out) and not overlaps and (is_batched or out._data.flags.c_contiguous)
        operands.append(out if writes_in_place else _make_implicit_copy(out._data))
        out._data[...] = result
    batch_count = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    launch(1 if all(_has_uniform_batch_stride(x._data, batch_count) for x in operands) else 4)
    return ndarray(result) if out is None else out


def _wrap_concatenation(function):
    def call(arrays, axis=0):
        inputs = [_unwrap_operand(array) for array in arrays]
        joined = ndarray(np.asarray(function(inputs, axis=axis), order="C"))
        one_kernel = len(inputs) > 8 and joined.nbytes < len(inputs) * (2 << 20)
        launch(1 if one_kernel and len({x.dtype for x in inputs}) == 1 else len(inputs))
        return joined

    return call


def _wrap_synchronizing(convert):
    def call(self):
        counts["waits"] += 1
        return convert(self._data)

    return call


def _wrap_in_place(function):
    return lambda self, other: _wrap_kernel(function)(self, other, out=self)


def _astype(x, dtype):
    launch()
    return ndarray(x._data.astype(dtype))  # unlike a ufunc, it keeps the order of the axes in memory


for _name in ("shape", "dtype", "ndim", "size", "strides", "nbytes", "itemsize"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_data.{_name}")))
for _name in ("argmax", "copy", "max", "mean", "min", "sum"):
    setattr(ndarray, _name, _wrap_kernel(getattr(np.ndarray, _name), operands=1))
ndarray.var = _wrap_kernel(np.ndarray.var, operands=1, launches=2)
ndarray.std = _wrap_kernel(np.ndarray.std, operands=1, launches=3)
ndarray.clip = _wrap_kernel(np.ndarray.clip)
ndarray.astype = _astype
ndarray.__matmul__ = matmul
ndarray.__rmatmul__ = lambda right, left: matmul(left, right)
for _name in ("add", "sub", "mul", "truediv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne", "neg"):
    _function = getattr(operator, _name)
    setattr(ndarray, f"__{_name}__", _wrap_kernel(_function))
    setattr(ndarray, f"__r{_name}__", _wrap_kernel(lambda right, left, function=_function: function(left, right)))
for _name, _function in {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}.items():
    setattr(ndarray, f"__i{_name}__", _wrap_in_place(_function))
for _type in (bool, int, float):
    setattr(ndarray, f"__{_type.__name__}__", _wrap_synchronizing(_type))

# The elementwise functions have no `reduce`, `accumulate` or `reduceat`: CuPy has few of those.
for _name in (
    "add",
    "clip",
    "divide",
    "exp",
    "log",
    "logaddexp",
    "maximum",
    "minimum",
    "multiply",
    "sqrt",
    "subtract",
    "tanh",
):
    globals()[_name] = _wrap_kernel(getattr(np, _name))
for _name in ("tile", "zeros_like"):
    globals()[_name] = _wrap_kernel(getattr(np, _name), operands=1)
for _name in ("arange", "full", "ones", "zeros"):
    globals()[_name] = _wrap_kernel(getattr(np, _name), operands=0)
concatenate, stack = _wrap_concatenation(np.concatenate), _wrap_concatenation(np.stack)


def ascontiguousarray(x):
    return x if _unwrap_operand(x).flags.c_contiguous else x.copy()


globals()["add"].at = _wrap_kernel(np.add.at)
lib = SimpleNamespace(
    stride_tricks=SimpleNamespace(
        as_strided=lambda x, shape, strides: ndarray(
            np.lib.stride_tricks.as_strided(_unwrap_operand(x), shape, strides)
        )
    )
)


def empty(shape, dtype):
    """A GPU's recycled memory is not zero, so reading before writing must show."""
    return ndarray(np.full(shape, np.nan, dtype))


def empty_like(x):
    return empty(_unwrap_operand(x).shape, x.dtype)


def asarray(x):
    if isinstance(x, ndarray):
        return x
    counts["uploads"] += 1
    return ndarray(np.array(x))


def asnumpy(x):
    counts["downloads"] += 1
    return _unwrap_operand(x).copy()


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0, used_bytes=lambda: device_memory.used, get_limit=lambda: 0)


cuda = SimpleNamespace(
    runtime=SimpleNamespace(
        getDeviceProperties=lambda index: {"name": b"no GPU"},
        memGetInfo=lambda: (device_memory.capacity - device_memory.used, device_memory.capacity),
    )
)
