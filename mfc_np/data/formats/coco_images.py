"""Finding the images of a COCO file, which does not say which directory its file names are relative to."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath

from mfc_np.data import layout
from mfc_np.data.file_index import iterate_tails, parse_path, path_exists
from mfc_np.data.files import has_image_suffix, list_visible_files, normalize_path
from mfc_np.data.layout import get_name_key, get_role

IMAGE_DIRECTORY_NAMES = ("images", "JPEGImages", "data")


@dataclass
class _Listing:
    """The content of one directory."""

    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """By the name key of their name and, for images, of their stem."""
    subdirectories: dict[str, Path] = field(default_factory=dict)
    """By name key."""
    subdirectories_by_role: dict[str | None, list[Path]] = field(default_factory=lambda: defaultdict(list))
    has_images: bool = False


class CocoImageLookup:
    """Finds the images of COCO files. It lists each directory at most once."""

    def __init__(self) -> None:
        self._list_directory = cache(_list_directory)
        self._index_tails = cache(_index_tails)
        self._resolve_directory = cache(_resolve_directory)

    def find_images(self, coco_path: Path, file_names: Sequence[str]) -> list[Path | str]:
        """Return, for each of `file_names`, its image or else an error message.

        All the images must lie under one directory, so that a missing image is not replaced by one of equal name.
        """
        declared_paths = list(map(parse_path, file_names))
        no_matches: list[list[Path]] = [[] for _ in file_names]
        matches = next(filter(any, self._iterate_matches(coco_path, declared_paths)), no_matches)
        use_counts = Counter(paths[0] for paths in dict(zip(declared_paths, matches, strict=True)).values() if paths)
        results: list[Path | str] = []
        for declared_path, paths in zip(declared_paths, matches, strict=True):
            paths = [path for path in paths if path.name == declared_path.name] or paths
            if not paths:
                results.append(f"the image {declared_path} is missing")
            elif len(paths) > 1:
                results.append(f"the image {declared_path} could be {paths[0]} or {paths[1]}")
            elif use_counts[paths[0]] > 1 and not paths[0].as_posix().endswith(f"/{declared_path}"):
                results.append(f"the image {declared_path} is missing; {paths[0]} also fits another image's name")
            else:
                results.append(paths[0])
        return results

    def _iterate_matches(self, coco_path: Path, declared_paths: Sequence[PurePosixPath]) -> Iterator[list[list[Path]]]:
        """Yield the candidates for all the paths, for each possible base directory. The data set's own come first."""
        directory = coco_path.parent
        roots = [directory]
        if is_label_directory(directory) or not self._list_directory(directory).has_images:
            roots.append(directory.parent)
        role = get_role(coco_path.stem)
        for root in roots:
            bases = self._list_base_directories(root, coco_path)
            for allow_shorter_tail in (False, True):
                for base in bases:
                    if any(self._find_file(base, path, allow_shorter_tail) for path in declared_paths):
                        yield [self._find_file(base, path, allow_shorter_tail=True) for path in declared_paths]
            # The parent may hold other data sets. It is searched only from a directory such as `annotations`.
            for base in bases if root == directory or is_label_directory(directory) else ():
                tails = self._index_tails(base, role)
                yield [tails.get(get_name_key(str(path)), []) for path in declared_paths]
        literal_paths = [normalize_path(directory / path) for path in declared_paths]
        yield [[path] if has_image_suffix(path) and path_exists(path) else [] for path in literal_paths]

    def _find_file(self, base: Path, declared_path: PurePosixPath, allow_shorter_tail: bool) -> list[Path]:
        directory = self._resolve_directory(base, declared_path.parent, allow_shorter_tail)
        return self._list_directory(directory).files.get(get_name_key(declared_path.name), []) if directory else []

    def _list_base_directories(self, root: Path, coco_path: Path) -> list[Path]:
        """Return the directories where COCO's download and the usual tools put the images, the most specific first."""
        general_directories = [root / name for name in IMAGE_DIRECTORY_NAMES]
        words = get_name_key(coco_path.stem).split("_")
        split_names = ["_".join(words[start:]) for start in range(len(words))]  # `val2017` for `instances_val2017`
        role = get_role(coco_path.stem)
        bases = []
        for listing in map(self._list_directory, (root, *general_directories)):
            directories = [listing.subdirectories[name] for name in split_names if name in listing.subdirectories]
            for directory in directories or (listing.subdirectories_by_role[role] if role else []):
                bases += [directory / "images", directory]
        return [base for base in (*bases, *general_directories, root) if base.is_dir()]


def is_label_directory(directory: Path) -> bool:
    """Return whether a directory is named like `annotations` or `coco_labels`, so that images may lie beside it."""
    words = set(layout.split_words(directory.name)) - {"coco"}
    return bool(words) and words <= layout.LABEL_WORDS


def _list_directory(directory: Path) -> _Listing:
    listing = _Listing()
    for path in sorted(directory.iterdir()) if os.access(directory, os.R_OK) and directory.is_dir() else ():
        if has_image_suffix(path):
            listing.has_images = True
            listing.files[get_name_key(path.stem)].append(path)
        elif path.is_dir():
            listing.has_images |= path.name == "images"
            listing.subdirectories[get_name_key(path.name)] = path
            listing.subdirectories_by_role[get_role(path.name)].append(path)
            continue
        listing.files[get_name_key(path.name)].append(path)
    return listing


def _resolve_directory(base: Path, declared_directory: PurePosixPath, allow_shorter_tail: bool) -> Path | None:
    """Return the existing directory under `base` whose path ends most like `declared_directory`."""
    tails = list(iterate_tails(declared_directory))[: None if allow_shorter_tail else 1]
    directories = [base / tail for tail in tails if path_exists(base / tail)]

    def count_shared_components(directory: Path) -> int:
        matches = map(str.__eq__, reversed(directory.parts), reversed(declared_directory.parts))
        return sum(takewhile(bool, matches))

    # `/old/cats` means `base` itself if that is named `cats`, even if it has a subdirectory `cats`.
    if declared_directory.is_absolute():
        return max(reversed(directories), key=count_shared_components, default=None)
    return next(iter(directories), None)


def _index_tails(base: Path, role: str | None) -> dict[str, list[Path]]:
    """Return the images under `base` by each tail of their path, without those in a split of another role."""
    images: dict[str, list[Path]] = defaultdict(list)
    for path in filter(has_image_suffix, list_visible_files(base)):
        parts = path.parts[len(base.parts) :]
        if role is None or set(map(get_role, parts[:-1])) <= {None, "trainval", role}:
            for start in range(len(parts)):
                images[get_name_key("/".join(parts[start:]))].append(path)
    return images
