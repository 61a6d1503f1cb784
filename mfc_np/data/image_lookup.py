"""Finding the image of a label file, for the formats that have one label file for each image.

An equal stem is not enough: cameras repeat their file names, so another directory may hold a different image with
that stem. The image's directory must also belong to the label file's directory.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product, zip_longest
from pathlib import Path

from mfc_np.data.annotations import LabelEntry, Note, Reader
from mfc_np.data.file_index import FileIndex, parse_path, path_exists
from mfc_np.data.files import group_by_directory, has_image_suffix, is_drawing, normalize_path
from mfc_np.data.layout import get_directory_key, get_name_key, get_role, infer_splits
from mfc_np.errors import MfcError, describe_error

MISSING_IMAGE = "its image is missing"


class ImageLookup:
    """Pairs the label files of one format with their images. Each look-up takes constant time."""

    def __init__(self, index: FileIndex, label_paths: Sequence[Path], notes: list[Note]) -> None:
        self.index = index
        self.label_paths = label_paths
        self.notes = notes
        self._label_stems = {
            directory: {get_name_key(path.stem) for path in paths}
            for directory, paths in group_by_directory(label_paths).items()
        }
        label_keys = set(map(get_directory_key, self._label_stems))
        # The images by (directory, name), by (directory key, name), and by (relation, name) if they have no labels.
        self._images: dict[tuple[Hashable, str], list[Path]] = defaultdict(list)
        for directory, paths in group_by_directory(index.images if label_paths else ()).items():
            key = get_directory_key(directory)
            scopes = [directory, key] + ([] if key in label_keys else _list_relations(directory, is_label=False))
            for path in paths:
                for scope, name in product(scopes, map(get_name_key, (path.name, path.stem))):
                    self._images[scope, name].append(path)
        self._related_images: dict[Path, dict[str, list[Path]]] = {}

    def create_entries(
        self, format: str, reader: Reader, read_declared_path: Callable[[Path], str] = lambda _: ""
    ) -> list[LabelEntry]:
        """Return an entry for each label file, with the split that its directories name.

        `read_declared_path` parses a label file for its image's name or path. It is called only where the stem is not
        enough. LabelMe's path is relative to the label file, so it is used unless the image lies beside that file.
        """
        depth = len(self.index.root.parts)
        splits = infer_splits([path.parts[depth:-1] for path in self.label_paths])
        entries = []
        for path, split in zip(self.label_paths, splits, strict=True):
            directory, stem = path.parent, path.stem
            images = self._find(directory, stem)
            if not images and format != "LabelMe":
                images = self._find(get_directory_key(directory), stem)
            try:
                image_path = images[0] if len(images) == 1 else self._search(path, read_declared_path(path))
                entries.append(LabelEntry(format, reader, path, image_path, split))
            except MfcError as error:
                entries.append(LabelEntry(format, reader, path, None, split, str(error)))
            except ValueError as error:
                entries.append(LabelEntry(format, reader, path, None, split, f"{path}: {describe_error(error)}"))
        return entries

    def _find(self, scope: Hashable, name: str) -> list[Path]:
        return self._images.get((scope, get_name_key(name)), [])

    def _search(self, label_path: Path, declared_text: str) -> Path:
        """Return the image of a label file that declares it as `declared_text`."""
        images = next(filter(None, self._iterate_candidates(label_path, declared_text)), [])
        if not images:
            reason = f"there is none named {label_path.stem!r}"
            if namesakes := self.index.find_images(label_path.stem):
                reason = f"{namesakes[0]} has its name but lies in an unrelated directory"
            raise ValueError(f"{MISSING_IMAGE}: {reason}")

        standard_name = "JPEGImages" if label_path.suffix.lower() == ".xml" else "images"
        declared_name = parse_path(declared_text).name

        def get_rank(path: Path) -> tuple[bool, ...]:
            is_standard = standard_name in {a for a, b in zip_longest(path.parts, label_path.parts) if a != b}
            return is_drawing(path), path.stem != label_path.stem, path.name != declared_name, not is_standard

        ranks = {path: get_rank(path) for path in images}
        best, *others = sorted(ranks, key=ranks.__getitem__)
        if others and ranks[others[0]] == ranks[best]:
            raise ValueError(f"it could belong to {best} or to {others[0]}")
        return best

    def _iterate_candidates(self, label_path: Path, declared_text: str) -> Iterator[list[Path]]:
        """Yield the candidate images by each rule, starting with the most reliable rule."""
        directory, stem = label_path.parent, get_name_key(label_path.stem)
        key = get_directory_key(directory)
        declared_path = parse_path(declared_text)
        declared_stem = get_name_key(declared_path.stem)
        if declared_stem != stem and declared_stem in self._label_stems[directory]:
            declared_path = parse_path("")  # that image has its own label file, so this one was copied from it
        target = normalize_path(directory / declared_path)
        is_relative = not re.match(r"/|\w:", str(declared_path))
        subdirectory_key = get_directory_key(declared_path.parent) if is_relative else ()

        # The stem comes before the declared name, which is not updated when files are renamed.
        yield self._find(directory, stem)
        if is_relative and target.parent != directory:
            yield self._find(target.parent, target.name)
        yield self._find(key, stem)
        yield self._find(key + subdirectory_key, declared_path.name)
        yield self._find(key, declared_path.name)
        related_images = self._find_related_images(directory).get(stem, [])
        yield [path for path in related_images if subdirectory_key[-1:] in ((), get_directory_key(path.parent)[-1:])]
        yield [target] if has_image_suffix(target) and path_exists(target) else []

    def _find_related_images(self, directory: Path) -> dict[str, list[Path]]:
        """Return the images for each stem of a label directory whose layout is not a usual one.

        They must be in related directories that have no labels of their own, and exist for most of the stems.
        """
        if directory not in self._related_images:
            stems = self._label_stems[directory]
            matches: dict[str, list[Path]] = {}
            if not any(self._find(get_directory_key(directory), stem) for stem in stems):
                relations = _list_relations(directory, is_label=True)
                for stem in stems:
                    # Two candidates are an error already, so a longer list would only cost time.
                    images = dict.fromkeys(path for scope in relations for path in self._find(scope, stem)[:2])
                    if paths := [path for path in images if _can_pair(directory, path.parent, len(stems))]:
                        matches[stem] = paths
            self._related_images[directory] = matches = matches if 2 * len(matches) > len(stems) else {}
            description = "images paired by name alone with the label files of another directory"
            self.notes += [(description, paths[0]) for paths in sorted(matches.values())]
        return self._related_images[directory]


def _list_relations(directory: Path, is_label: bool) -> list[Hashable]:
    """Return keys of which a label directory and an image directory share one if they are related.

    They are related if one's directory key starts with the other's, or if their paths differ in one component.
    """
    key, parts = get_directory_key(directory), directory.parts
    role, other_role = ("labels", "images") if is_label else ("images", "labels")
    relations: list[Hashable] = [(f"{role} above", key)]
    relations += [(f"{other_role} above", key[:depth]) for depth in range(len(key))]
    return relations + [(parts[:depth], parts[depth + 1 :]) for depth in range(len(parts))]


def _can_pair(label_directory: Path, image_directory: Path, stem_count: int) -> bool:
    """Return False if two related directories are siblings such as `day1` and `day2`, or share only one stem."""
    differences = [(a, b) for a, b in zip(label_directory.parts, image_directory.parts, strict=False) if a != b]
    if len(label_directory.parts) != len(image_directory.parts) or len(differences) != 1:
        return True
    first, second = differences[0]
    return (
        stem_count > 1 and re.sub(r"\d", "", first) != re.sub(r"\d", "", second) and get_role(first) == get_role(second)
    )
