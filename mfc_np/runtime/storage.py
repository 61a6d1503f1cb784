"""Files that the package writes: where they go, atomic writes, and their HDF5 layout."""

import io
import json
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mfc_np.arrays import Array, Arrays, to_host
from mfc_np.errors import MfcError, describe_error

FORMAT_VERSION = 2
CHUNK_VALUES = 1 << 22
MAX_BYTES = 4 << 30
"""The maximum total size of one file's arrays. VGG16, the largest backbone, has 0.55 GB."""
MAX_NAME_BYTES = 255
"""The limit of the common file systems."""


def get_cache_directory() -> Path:
    """The directory for converted backbones and cached features: `MFC_HOME`, or the user's cache."""
    if directory := os.environ.get("MFC_HOME"):
        return Path(directory).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("mfc_np", appauthor=False)


def make_temporary_path(directory: Path) -> Path:
    """A unique hidden path in `directory`. `tempfile` is not used: on Windows it hangs where writing is denied."""
    return directory / f".{uuid.uuid4().hex}.part"


@contextmanager
def _open_temporary(path: Path) -> Iterator[Path]:
    """A temporary path in the directory of `path`. The file is removed afterwards, and an `OSError` names `path`."""
    temporary_path = make_temporary_path(path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise MfcError(f"{path}: cannot write: {describe_error(error)}") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary path to write to. It is renamed to `path` only if the block finishes."""
    with _open_temporary(path) as temporary_path:
        yield temporary_path
        temporary_path.replace(path)


class OutputDirectory:
    """Adds files to a directory and never replaces one, even if another process adds files with the same names."""

    def __init__(self, directory: Path) -> None:
        check_writable(make_temporary_path(directory))
        self.directory = directory
        # Names that differ only in letter case would collide if the directory were copied to Windows or macOS.
        self._used_names = {path.name.casefold() for path in directory.iterdir()}
        self._attempt_counts: Counter[str] = Counter()

    def add_file(self, name: str, content: bytes) -> Path:
        """Write `content` to a new file, and return its path. If `cat.jpg` exists it is `cat-2.jpg`, and so on."""
        with self.open_temporary(name) as temporary_path:
            temporary_path.write_bytes(content)
            return self.commit_temporary(temporary_path, name)

    def open_temporary(self, name: str) -> AbstractContextManager[Path]:
        """A temporary path for a file that is written incrementally. Call `commit_temporary` before the block ends."""
        return _open_temporary(self.directory / name)

    def commit_temporary(self, temporary_path: Path, name: str) -> Path:
        """Rename a finished temporary file, and return its path. The name is chosen as in `add_file`."""
        return temporary_path.replace(self._reserve_path(Path(name)))

    def _reserve_path(self, name: Path) -> Path:
        """Create a new empty file, exclusively, so that no other process gets its path. A long name is truncated."""
        key = name.name.casefold()
        while True:
            self._attempt_counts[key] += 1
            attempt = self._attempt_counts[key]
            ending = name.suffix if attempt == 1 else f"-{attempt}{name.suffix}"
            stem = name.stem
            while len(os.fsencode(stem + ending)) > MAX_NAME_BYTES:
                stem = stem[:-1]
            path = self.directory / (stem + ending)
            if path.name.casefold() not in self._used_names:
                self._used_names.add(path.name.casefold())
                with suppress(FileExistsError):
                    path.touch(exist_ok=False)
                    return path


def check_writable(path: Path) -> None:
    """Raise `MfcError` if `path` cannot be written. Call it before long work."""
    if path.is_dir():
        raise MfcError(f"{path}: is a directory; give a file name")
    probe_path = make_temporary_path(path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        probe_path.touch(exist_ok=False)
        probe_path.unlink()
    except OSError as error:
        cause = "it is not a directory" if isinstance(error, FileExistsError) else describe_error(error)
        raise MfcError(f"{path.parent}: cannot write in it: {cause}") from error


def check_output(path: Path, description: str, has_expected_type: Callable[[Path], bool]) -> None:
    """Raise `MfcError` unless `path` can be written and is new, empty, or a file of the type that will replace it.

    Every option that names an output file calls this before its work. `description` names the type, as in "a model".
    `has_expected_type` inspects the existing file; an `OSError` or a `ValueError` from it means False.
    """
    check_writable(path)
    if not path.exists():
        return
    with suppress(OSError, ValueError):
        if path.is_file() and (path.stat().st_size == 0 or has_expected_type(path)):
            return
    raise MfcError(f"{path}: exists, and only {description} is overwritten; remove it or choose another name")


def has_file_type(path: Path, file_type: str) -> bool:
    """Whether `path` is one of our HDF5 files of `file_type`. Only its header is read."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return bool(file.attrs["mfc_np"] == file_type.encode())
    except (OSError, KeyError, ValueError, TypeError, RuntimeError):
        return False


def check_disk_space(directory: Path, byte_count: int, description: str) -> None:
    """Raise `MfcError` unless `directory` is writable and has `byte_count` free bytes. `description` is plural."""
    check_writable(make_temporary_path(directory))
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < byte_count:
        raise MfcError(
            f"{directory}: {description} need {byte_count / 1e6:,.0f} MB, but only {free_bytes / 1e6:,.0f} MB are free"
        )


def write_hdf5(path: Path, file_type: str, metadata: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Write a "model", "backbone" or "checkpoint" file: JSON metadata and checksummed arrays.

    The file is built in memory. HDF5 itself would lock it, which some network disks refuse, and crashes on a full disk.
    """
    content = io.BytesIO()
    with h5py.File(content, "w", libver=("v110", "v110")) as file:
        # Fixed-length strings are stored in the object header, which this HDF5 version checksums.
        file.attrs["mfc_np"] = np.bytes_(file_type)
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["metadata"] = np.bytes_(_encode_metadata(path, metadata))
        for name, array in arrays.items():
            file.create_dataset(name, data=to_host(array), chunks=_choose_chunk_shape(array.shape), fletcher32=True)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as output:
        output.write(content.getbuffer())
        output.flush()
        os.fsync(output.fileno())  # on the disk before it replaces an older file, in case the power fails


def _encode_metadata(path: Path, metadata: Mapping[str, Any]) -> str:
    """`metadata` as JSON. NumPy's scalars and arrays, such as a seed from `np.arange`, become numbers and lists."""

    def to_builtin(value: object) -> object:
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"JSON cannot store {value!r}")

    try:
        return json.dumps(metadata, default=to_builtin)
    except (TypeError, ValueError) as error:
        raise MfcError(f"{path}: not written: invalid metadata: {describe_error(error)}") from error


def _choose_chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The HDF5 chunk shape: whole rows, in a count that divides the array. That reads fast and wastes no space."""
    max_row_count = max(1, CHUNK_VALUES // int(np.prod(shape[1:])))
    divisors = [count for count in range(1, min(max_row_count, shape[0]) + 1) if shape[0] % count == 0]
    return (max(divisors), *shape[1:])


def read_hdf5(path: Path, file_type: str, skip: tuple[str, ...] = ()) -> tuple[dict[str, Any], Arrays]:
    """The metadata and the float32 arrays of a file of `file_type`, without those whose names start with `skip`."""
    if not path.is_file():
        raise MfcError(f"{path}: {'is a directory' if path.is_dir() else 'no such file'}")
    try:
        if path.stat().st_size == 0:
            raise MfcError(f"{path}: damaged: it is empty")
        if not h5py.is_hdf5(path):
            raise MfcError(f"{path}: not an mfc_np {file_type} file: it is not HDF5")
        with h5py.File(path, "r", locking=False, rdcc_nbytes=0) as file:  # a chunk cache would copy every array
            _check_header(path, dict(file.attrs), file_type)
            nodes: dict[str, Any] = {}
            file.visititems(nodes.__setitem__)
            datasets = {
                name: node
                for name, node in nodes.items()
                if isinstance(node, h5py.Dataset) and not name.startswith(skip)
            }
            if sum(dataset.nbytes for dataset in datasets.values()) > MAX_BYTES:
                raise MfcError(f"{path}: its arrays exceed the limit of {MAX_BYTES >> 30} GB")
            arrays = {name: np.asarray(dataset[()], np.float32) for name, dataset in datasets.items()}
            return dict(json.loads(file.attrs["metadata"])), arrays
    except PermissionError as error:
        raise MfcError(f"{path}: cannot read: permission denied") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise MfcError(f"{path}: damaged {file_type} file: {describe_error(error)}") from error


def _check_header(path: Path, header: Mapping[str, Any], file_type: str) -> None:
    if "mfc_np" not in header:
        raise MfcError(f"{path}: not an mfc_np {file_type} file: another program wrote it")
    if (version := int(header["format_version"])) > FORMAT_VERSION:
        raise MfcError(
            f"{path}: written by a newer mfc_np (format {version}; this one reads {FORMAT_VERSION}); upgrade mfc_np"
        )
    if (actual_type := bytes(header["mfc_np"]).decode()) != file_type:
        raise MfcError(f"{path}: not an mfc_np {file_type} file: it holds a {actual_type}")


def check_shapes(
    path: Path, arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], error_prefix: str
) -> None:
    """Raise `MfcError` unless `arrays` has a finite array of each of the `shapes`."""
    for name, shape in shapes.items():
        if name not in arrays:
            raise MfcError(f"{path}: {error_prefix}: it has no {name}")
        if arrays[name].shape != shape:
            raise MfcError(f"{path}: {error_prefix}: {name} has shape {arrays[name].shape}, expected {shape}")
        if not np.isfinite(arrays[name]).all():
            raise MfcError(f"{path}: {error_prefix}: {name} holds NaN or infinity")
