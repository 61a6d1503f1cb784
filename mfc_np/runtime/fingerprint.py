"""Fingerprints of code and data, for the keys of cached features and checkpoints.

A user's layer or loss function can change while its name stays the same. The key must then change too.
"""

import hashlib
import pickle
import site
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from mfc_np.arrays import to_host

LIBRARY_DIRECTORIES = (*site.getsitepackages(), site.getusersitepackages())


def compute_fingerprint(value: object) -> str:
    """The SHA-256 of `value` and of all that it refers to. Equal definitions give the same one in every process.

    For a function, that is its bytecode, constants, defaults and closure, and the global variables that it reads.
    For an object, it is its attributes and its class's methods. File names, line numbers and comments have no effect.
    A function or class of an installed library is identified by its name only.
    """
    return hashlib.sha256(repr(_Serializer().serialize(value)).encode()).hexdigest()


def _is_identified_by_name(module_name: str | None) -> bool:
    """Whether the module's code is left out: a library, `mfc_np.runtime`, or a fast form of our plain code."""
    package, *submodules = (module_name or "__main__").split(".")
    if package == "mfc_np":
        return "runtime" in submodules or "fast" in submodules
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and (package in sys.stdlib_module_names or file.startswith(LIBRARY_DIRECTORIES))


def _list_names(code: CodeType) -> list[str]:
    """The names of the global variables and attributes that the code, and any code nested in it, uses."""
    nested_names = [name for item in code.co_consts if isinstance(item, CodeType) for name in _list_names(item)]
    return [*code.co_names, *nested_names]


class _Serializer:
    """Converts an object graph to nested lists of strings, bytes and numbers, with no memory addresses."""

    def __init__(self) -> None:
        self.visited: dict[int, tuple[int, object]] = {}
        """Each visited object's index, by its `id`. The reference to the object prevents reuse of the `id`."""

    def serialize(self, value: Any, names: frozenset[str] = frozenset()) -> object:
        """`names` are those that the referring function uses. Of a module, only these attributes are included."""
        match value:
            case None | int() | float() | complex() | str() | bytes() | np.generic():
                return repr(value)
            case tuple():
                return [self.serialize(item, names) for item in value]
            case set() | frozenset():
                return sorted(map(compute_fingerprint, value))
            case CodeType():
                return [value.co_code, value.co_names, self.serialize(value.co_consts)]
            case ModuleType():
                used_names = [] if _is_identified_by_name(value.__name__) else sorted(names & vars(value).keys())
                return [value.__name__, *(self.serialize(vars(value)[name], names - {name}) for name in used_names)]
        if id(value) in self.visited:
            return self.visited[id(value)][0]
        self.visited[id(value)] = len(self.visited), value
        return self.serialize_object(value)

    def serialize_object(self, value: Any) -> object:
        """An object that may be part of a reference cycle."""
        match value:
            case list():
                return self.serialize(tuple(value))
            case Mapping():
                return self.serialize(tuple(value.items()))
            case FunctionType() | type() if _is_identified_by_name(value.__module__):
                return f"{value.__module__}.{value.__qualname__}"
            case FunctionType():
                return self.serialize_function(value)
            case type():
                members = {name: item for name, item in vars(value).items() if _is_class_definition(name, item)}
                return self.serialize((value.__bases__, *sorted(members.items())))
            case MethodType():
                return self.serialize((value.__func__, value.__self__))
            case partial():
                return self.serialize((value.func, value.args, value.keywords))
            case property():
                return self.serialize(value.fget)
            case cached_property():
                return self.serialize(value.func)
        if isinstance(value, np.ndarray) or type(value).__name__ == "ndarray":  # the second is CuPy's
            array = np.ascontiguousarray(to_host(value))
            return [array.shape, array.dtype.str, hashlib.sha256(array.data).digest()]
        if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # staticmethod, functools.cache, ...
            return self.serialize(value.__wrapped__)
        if isinstance(value, SimpleNamespace) or not _is_identified_by_name(type(value).__module__):
            return self.serialize((type(value), object.__getstate__(value)))
        with suppress(Exception):  # a library's object that cannot be pickled, such as a lock, has only its type
            return hashlib.sha256(pickle.dumps(value)).digest()
        return self.serialize(type(value))

    def serialize_function(self, function: FunctionType) -> object:
        code, names = function.__code__, frozenset(_list_names(function.__code__))
        constants = tuple(item for item in code.co_consts if item is None or item is not function.__doc__)
        variables = [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                variables.append(cell.cell_contents)
        references = (constants, function.__defaults__, function.__kwdefaults__, *variables)
        return [code.co_code, code.co_names, self.serialize(references, names)]


def _is_class_definition(name: str, member: object) -> bool:
    """Whether a class's member is a method or a constant, and not a record that Python adds."""
    is_added_by_python = name.startswith(("__", "_abc_", "_is_protocol"))
    return not is_added_by_python or name in ("__call__", "__getitem__", "__getattr__")
