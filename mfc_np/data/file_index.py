"""The files of a data set, listed once, and the resolution of paths that its files declare."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from mfc_np.data.files import has_image_suffix, walk_directory
from mfc_np.data.layout import get_name_key


class FileIndex:
    """The visible files under `directories`. `root` is the data set's directory. All paths are absolute."""

    def __init__(self, root: Path, directories: Iterable[Path]) -> None:
        self.root = root
        listings = [walk_directory(directory, list_aliases=True) for directory in directories]
        self.files = list(dict.fromkeys(path for files, _ in listings for path in files))
        self.hidden_paths = [path for _, hidden_paths in listings for path in hidden_paths]
        self.images = list(filter(has_image_suffix, self.files))
        self._images_by_name: dict[str, list[Path]] = defaultdict(list)
        for path in self.images:
            for name in (path.name, path.stem):
                self._images_by_name[get_name_key(name)].append(path)

    def find_images(self, name: str) -> list[Path]:
        """Return the images with this file name or stem, in any letter case."""
        return self._images_by_name.get(get_name_key(name), [])

    def find_files(self, *suffixes: str) -> list[Path]:
        """Return the files whose names end with one of `suffixes`, in any letter case."""
        return [path for path in self.files if path.name.lower().endswith(suffixes)]

    def select_label_files(self, candidates: Sequence[Path], has_format: Callable[[Path], bool]) -> list[Path]:
        """Return the candidates that have a format. If there are any, those with an image's stem count too.

        So a damaged or empty label file is not skipped.
        """
        if not any(map(has_format, candidates)):
            return []
        return [path for path in candidates if self.find_images(path.stem) or has_format(path)]


def parse_path(text: str) -> PurePosixPath:
    """Return a path that a file declares, which may have Windows separators."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def iterate_tails(path: PurePosixPath) -> Iterator[PurePosixPath]:
    """Yield the trailing parts of `path` that cannot lead out of a directory, from the longest to the empty one.

    A file may declare a path of another computer, or of the original that the data set was copied from. One of its
    tails is the path inside the data set.
    """
    parts = path.parts
    start = max((index + 1 for index, part in enumerate(parts) if part == ".." or part[-1] in "/:"), default=0)
    for index in range(start, len(parts) + 1):
        yield PurePosixPath(*parts[index:])


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists` in Python 3.12, it accepts a name that is too long."""
    return os.path.exists(path)  # noqa: PTH110
