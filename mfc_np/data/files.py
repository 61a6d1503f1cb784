"""Listing the files under a directory, and recognising the images among them."""

import hashlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from pathlib import Path

from mfc_np.errors import MfcError, describe_error

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)

DRAWING_COMMENT = b"Drawn by mfc_np.localize"
"""The JPEG comment of a drawing that `localize --save` wrote. It lies in the first `HEADER_BYTES` of the file."""
HEADER_BYTES = 256

METADATA_PREFIXES = (".git", ".mfc_np-", "._", "__MACOSX")
"""Names that Git, our export and macOS give to their metadata."""


def has_image_suffix(path: Path) -> bool:
    """Return whether `path` has one of `IMAGE_SUFFIXES`, in any letter case."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_drawing(path: Path) -> bool:
    """Return whether `localize --save` wrote this file."""
    try:
        if path.suffix.lower() not in (".jpg", ".jpeg") or not path.is_file():
            return False
        with path.open("rb", buffering=0) as file:
            return DRAWING_COMMENT in file.read(HEADER_BYTES)
    except OSError:  # reported when the image is decoded
        return False


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file. It is empty for an unreadable file, which is reported when it is decoded."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def normalize_path(path: Path) -> Path:
    """Return the absolute path without `..`. `Path.resolve` would follow symbolic links out of the data set."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def list_visible_files(directory: Path, errors: list[MfcError] | None = None) -> list[Path]:
    """Return the sorted files under `directory`, without hidden ones. A linked directory is listed once.

    An unreadable directory raises `MfcError`. If `errors` is given, the error is appended to it instead.
    """
    return walk_directory(directory, list_aliases=False, errors=errors)[0]


def walk_directory(
    directory: Path, list_aliases: bool, errors: list[MfcError] | None = None
) -> tuple[list[Path], list[Path]]:
    """Return the sorted visible files under `directory`, and the hidden directories and images that were skipped.

    Symbolic links to directories are followed, except those to an ancestor. A directory with several paths is
    listed once, under its real path if possible. With `list_aliases`, it is also listed under each link that lies
    in the tree of `directory` itself.
    """
    files: list[Path] = []
    hidden_paths: list[Path] = []
    visited: set[Path] = set()
    root = directory.resolve()
    queue = deque([(directory, 0)])  # each directory, with the number of links in its path
    while queue:
        current, link_count = queue.popleft()
        real_path = current.resolve()
        if real_path in visited and not (list_aliases and link_count == 1):
            continue
        visited.add(real_path)
        for entry in _scan_directory(current, errors):
            path = current / entry.name
            is_directory = path.is_dir() if entry.is_symlink() else entry.is_dir()
            if entry.name.startswith((".", "__MACOSX")):
                if (is_directory or has_image_suffix(path)) and not entry.name.startswith(METADATA_PREFIXES):
                    hidden_paths.append(path)
            elif not is_directory:
                files.append(path)
            elif not entry.is_symlink():
                queue.appendleft((path, link_count))
            elif not any(descendant.is_relative_to(path.resolve()) for descendant in (real_path, root)):
                queue.append((path, link_count + 1))
    return sorted(files, key=lambda path: path.parts), hidden_paths


def _scan_directory(directory: Path, errors: list[MfcError] | None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        failure = MfcError(f"{directory}: {describe_error(error)}")
        if errors is None:
            raise failure from error
        errors.append(failure)
        return []


def group_by_directory(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return `paths` by their parent. A loop over the groups avoids `path.parent`, which is slow, for each file."""
    groups = defaultdict(list)
    for path in paths:
        groups[os.path.dirname(path)].append(path)  # noqa: PTH120
    return {Path(directory): group for directory, group in groups.items()}


def create_image_key_function() -> Callable[[Path], Hashable]:
    """Return a function whose result is equal for the paths of one file through different directory links."""
    resolve = cache(os.path.realpath)

    def get_image_key(path: Path) -> Hashable:
        directory, name = os.path.split(path)  # several times faster than `path.parent`
        return resolve(directory), name

    return get_image_key
