"""Show what is in the cache (MFC_HOME), or clear it. Backbones are kept, and so is whatever a running job may need."""

import logging
import math
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mfc_np.cli.arguments import create_parser
from mfc_np.cli.runner import run_command
from mfc_np.runtime.text import escape_control_characters, format_count
from mfc_np.visualization.tables import format_table

CLEARABLE_CATEGORIES = ("features", "checkpoints", "temporary")
PATH_PATTERNS = {
    "backbones": re.compile(r"backbones/[^./][^/]*\.h5"),
    "features": re.compile(r"features/[^/]+/([0-9a-f]{2})/\1[0-9a-f]{30}\.npy"),
    "checkpoints": re.compile(r"checkpoints/[^/]+-[0-9a-f]{32}\.h5"),
    "temporary": re.compile(r".*/\.[0-9a-f]{32}\.part"),
}
"""For each category, the paths in the cache that the package gives to its files."""
DOWNLOAD_PATTERN = re.compile(r"backbones/\.download-[0-9a-f]{32}")
"""The temporary directory of a download."""

ORPHANED_DAYS = 7
"""A checkpoint that has not been resumed for this long is orphaned."""
TEMPORARY_TIMEOUT_SECONDS = 600
"""A temporary file that has not been modified for this long is no longer being written."""

logger = logging.getLogger("mfc_np.cache")


@dataclass(frozen=True)
class CacheEntry:
    """A file in the cache, or the directory of a download. `category` is a key of `PATH_PATTERNS`."""

    path: Path
    category: str
    byte_count: int
    idle_seconds: float


def iter_entries(cache_directory: Path) -> Iterator[CacheEntry]:
    """All that the package has written in the cache."""
    for top_directory in ("backbones", "features", "checkpoints"):
        for parent, directory_names, file_names in os.walk(cache_directory / top_directory):
            for name in [*directory_names, *file_names]:
                path = Path(parent, name)
                with suppress(FileNotFoundError):  # a running job has renamed it
                    if category := _get_category(path, path.relative_to(cache_directory).as_posix()):
                        yield _create_entry(path, category)
            directory_names[:] = [name for name in directory_names if not name.startswith(".")]


def _get_category(path: Path, relative_path: str) -> str | None:
    """The category of `path`, or None if the package did not write it. Both its name and its content must match."""
    from mfc_np.runtime import storage

    if path.is_dir():
        return "temporary" if DOWNLOAD_PATTERN.fullmatch(relative_path) and not path.is_symlink() else None
    category = next((name for name, pattern in PATH_PATTERNS.items() if pattern.fullmatch(relative_path)), None)
    if category is None or category == "backbones":  # a backbone is listed, but never removed
        return category
    if path.is_symlink() or not path.is_file():
        return None
    if category == "checkpoints":
        file_type = "model" if path.name.startswith("finished-") else "checkpoint"
        return category if storage.has_file_type(path, file_type) else None
    return category if category == "temporary" or _has_feature_layout(path) else None


def _has_feature_layout(path: Path) -> bool:
    """Whether `path` is a .npy file followed by a checksum. Other programs' .npy files end with their array."""
    from numpy.lib import format as npy_format

    from mfc_np.features.disk import CHECKSUM_BYTES

    try:
        with path.open("rb") as file:
            npy_format.read_magic(file)
            shape, _, dtype = npy_format.read_array_header_1_0(file)
            return path.stat().st_size == file.tell() + math.prod(shape) * dtype.itemsize + CHECKSUM_BYTES
    except (OSError, ValueError):
        return False


def _create_entry(path: Path, category: str) -> CacheEntry:
    descendants = path.rglob("*") if path.is_dir() else ()
    stats = [member.lstat() for member in (path, *descendants)]
    modified_time = max(stat.st_mtime for stat in stats)
    return CacheEntry(path, category, sum(stat.st_size for stat in stats), time.time() - modified_time)


def is_orphaned(entry: CacheEntry) -> bool:
    """Whether `entry` is a checkpoint that has not been resumed for `ORPHANED_DAYS`."""
    return entry.category == "checkpoints" and entry.idle_seconds > ORPHANED_DAYS * 24 * 3600


def format_summary(cache_directory: Path) -> str:
    """A table of the number and the size of the files of each category."""
    byte_counts: dict[str, list[int]] = defaultdict(list)
    for entry in iter_entries(cache_directory):
        if entry.category in ("backbones", "features"):
            row_name = f"{entry.category}: {entry.path.relative_to(cache_directory).parts[1].removesuffix('.h5')}"
        else:
            row_name = "checkpoints: orphaned" if is_orphaned(entry) else entry.category
        byte_counts[row_name].append(entry.byte_count)
    groups = [*sorted(byte_counts.items()), ("total", [size for sizes in byte_counts.values() for size in sizes])]
    rows = [[row_name, f"{len(sizes):,}", f"{sum(sizes) / 1e6:,.1f}"] for row_name, sizes in groups]
    return format_table([["", "files", "MB"], *rows])


def should_remove(entry: CacheEntry, categories: Sequence[str]) -> bool:
    """Whether `--clear` with these `categories` selects `entry`. With none, recent checkpoints are kept."""
    if entry.category == "temporary" and entry.idle_seconds < TEMPORARY_TIMEOUT_SECONDS:
        return False
    if categories:
        return entry.category in categories
    return entry.category in ("features", "temporary") or is_orphaned(entry)


def clear_cache(cache_directory: Path, categories: Sequence[str]) -> int:
    """Remove the selected entries and print their total. Return the exit status: 1 if a running job kept some."""
    from mfc_np.runtime import cache_lock

    removed_count = removed_bytes = kept_count = 0
    is_locked = False
    for entry in iter_entries(cache_directory):
        if not should_remove(entry, categories):
            continue
        is_locked = is_locked or cache_lock.is_cache_locked()  # for each file, because a job may start at any time
        if is_locked and entry.category != "temporary":
            kept_count += 1
            continue
        if entry.path.is_dir():
            shutil.rmtree(entry.path)
        else:
            entry.path.unlink(missing_ok=True)
        removed_count += 1
        removed_bytes += entry.byte_count
    cache_lock.remove_stale_locks()
    print(f"removed {format_count(removed_count, 'file')}, {removed_bytes / 1e6:,.1f} MB")
    if kept_count:
        message = "kept %s, because a running job is using the cache; try again when it has ended"
        logger.warning(message, format_count(kept_count, "file"))
    return int(kept_count > 0)


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("mfc_np.cache", __doc__)
    default_categories = f"features, temporary files and checkpoints over {ORPHANED_DAYS} days old"
    parser.add_argument(
        "--clear", nargs="*", choices=CLEARABLE_CATEGORIES, help=f"remove these (default: {default_categories})"
    )
    args = parser.parse_args(argv)

    from mfc_np.runtime import storage

    cache_directory = storage.get_cache_directory()
    exit_status = 0 if args.clear is None else clear_cache(cache_directory, args.clear)
    print(escape_control_characters(str(cache_directory)))
    print(format_summary(cache_directory))
    return exit_status


if __name__ == "__main__":
    run_command(main)
