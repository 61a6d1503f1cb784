"""The disk cache: one array a file, named by all that the array depends on, so that a stale one is never read."""

import hashlib
import io
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mfc_np.arrays import Array
from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime import storage

VERSION = 2
"""Increment this when decoding, `render`, a trunk's fast form or selective search changes its result for an image."""

CHECKSUM_BYTES = 4


def get_features_directory() -> Path:
    """The directory of all the cached arrays."""
    return storage.get_cache_directory().absolute() / "features"


def get_cache_path(category: str, inputs: tuple[object, ...], root: Path | None = None) -> Path:
    """The file for the array that is computed from `inputs`, in the subdirectory `category`."""
    name = hashlib.sha256(repr((VERSION, *inputs)).encode()).hexdigest()[:32]
    return (root or get_features_directory()) / category / name[:2] / f"{name}.npy"


def write_array(path: Path, array: Array) -> None:
    """Store a host array as a .npy file, followed by a checksum."""
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    with storage.atomic_write(path) as temporary, temporary.open("wb") as file:
        file.write(content.getbuffer())
        file.write(_compute_checksum(content.getbuffer()))


def has_valid_checksum(path: Path) -> bool:
    """Whether the file exists and matches its checksum. A power cut or a failing disk can damage one."""
    try:
        content = memoryview(path.read_bytes())
    except OSError:
        return False
    return len(content) > CHECKSUM_BYTES and _compute_checksum(content[:-CHECKSUM_BYTES]) == content[-CHECKSUM_BYTES:]


def _compute_checksum(content: memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES)


def read_array(path: Path) -> Array:
    """The array in a file that `has_valid_checksum`. It is memory-mapped, so only the parts that are used are read."""
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise MfcError(
            f"{path}: cached features are missing or damaged ({describe_error(error)}); run again"
        ) from error


def get_or_compute(category: str, inputs: tuple[object, ...], compute: Callable[[], Array]) -> Array:
    """The host array that `compute` gives, from the cache if it is cached. `inputs` are all that it depends on."""
    path = get_cache_path(category, inputs)
    if not has_valid_checksum(path):
        write_array(path, compute())
    return np.array(read_array(path))
