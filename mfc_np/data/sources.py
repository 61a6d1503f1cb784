"""What one `--data` path holds: its label entries in all formats, their splits, and the images without labels."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from mfc_np.data import layout
from mfc_np.data.annotations import AnnotationSet, LabelEntry, Note, Reader
from mfc_np.data.file_index import FileIndex, path_exists
from mfc_np.data.files import (
    compute_file_digest,
    create_image_key_function,
    has_image_suffix,
    is_drawing,
    normalize_path,
)
from mfc_np.data.formats import coco, labelme, voc, yolo
from mfc_np.data.formats.coco_images import is_label_directory
from mfc_np.data.formats.yolo_config import YAML_SUFFIXES
from mfc_np.data.layout import get_name_key, get_role
from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime.text import format_count

FORMATS = (coco, voc, yolo, labelme)
EXPECTED = "a directory with VOC, COCO, YOLO or LabelMe labels, a VOC split list (.txt), a COCO file or a data.yaml"
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
NO_LABELS = "images skipped because no label file describes them"

type Split = dict[Hashable, LabelEntry]
"""For the key of each image of a split, the entry that puts it there."""


class DatasetSource:
    """The labels at one path.

    `root` is the data set's directory, and `images` are the image files to account for. Each of them is read with
    its split, or is counted in a note.
    """

    def __init__(
        self, path: Path, root: Path, entries: Sequence[LabelEntry], images: Sequence[Path], notes: list[Note]
    ) -> None:
        self.path = path
        self._root = root
        self._notes = notes
        self._entries: dict[Hashable, list[LabelEntry]] = defaultdict(list)
        """All the entries of each image, by its key."""
        self._splits: dict[str | None, Split] = defaultdict(dict)
        """The only key is None if the data has no splits."""
        self._unlisted: Split = {}
        get_image_key = create_image_key_function()
        for entry in entries:
            key = get_image_key(entry.image_path) if entry.image_path else (entry.label_path, entry.error)
            self._entries[key].append(entry)
            if entry.split:
                self._splits[entry.split].setdefault(key, entry)
        unique_images = {get_image_key(image): image for image in images}
        self._notes += [(NO_LABELS, image) for key, image in unique_images.items() if key not in self._entries]
        self._complete_splits()
        self.splits = list(filter(None, self._splits))
        """The names of the splits. Empty if the data has none."""

    def find_role(self, *roles: str) -> str | None:
        """Return the first of `roles` that a split has."""
        available_roles = set(map(get_role, self.splits))
        return next((role for role in roles if role in available_roles), None)

    def select_splits(self, split: str | None) -> list[str]:
        """Return the splits that `split` names. It may join several with `+`. Data without splits gives []."""
        split_list = ", ".join(self.splits)
        if split is None and len(set(map(get_role, self.splits))) > 1:
            raise MfcError(f"{self.path}: it has the splits {split_list}; choose one with --split, or split= in Python")
        if split is None or not self.splits:
            return self.splits
        selected = []
        for name in split.split("+"):
            if not (matches := self._match_splits(name.strip())):
                raise MfcError(f"{self.path}: it has no split {name!r}; its splits are {split_list}")
            selected += matches
        return list(dict.fromkeys(selected))

    def _match_splits(self, name: str) -> list[str]:
        """A plain word such as `val` matches all the splits with that role. Any other name must match in full."""
        role = layout.ROLES.get(get_name_key(name))
        if role is None:
            return [split for split in self.splits if get_name_key(split) == get_name_key(name)]
        if role == "trainval" and not self.find_role("trainval") and self.find_role("val"):
            return self._match_splits("train") + self._match_splits("val")
        return [split for split in self.splits if get_role(split) == role]

    def describe_splits(self, splits: Sequence[str]) -> str:
        """Return a name for the images of `splits` that has no absolute path, such as `BCCD, split test`."""
        file_name = "" if self.path.is_dir() else self.path.name
        selection = f"split {'+'.join(splits)}" if splits else "" if file_name else "all images"
        return ", ".join(filter(None, [self._root.name, file_name, selection]))

    def read_splits(self, splits: Sequence[str]) -> list[AnnotationSet]:
        """Parse every label source of each image of `splits`. The first set has only errors and notes."""
        images_by_split = [self._splits[name] for name in splits] or [self._splits[None]]
        selected = {key: entry for split in images_by_split for key, entry in split.items()}
        report = AnnotationSet(notes=list(self._notes))
        report.notes += [
            ("labelled images skipped because no list of a split names them", entry.image_path or entry.label_path)
            for key, entry in self._unlisted.items()
            if key not in selected
        ]
        entries_by_reader: dict[Reader, list[LabelEntry]] = defaultdict(list)
        for key, selected_entry in selected.items():
            for entry in self._select_entries(selected_entry, self._entries[key], report):
                entries_by_reader[entry.reader].append(entry)
        annotation_sets = [reader(entries) for reader, entries in entries_by_reader.items()]
        read_images = {annotation.image_path for item in annotation_sets for annotation in item.annotations}
        images = dict.fromkeys(entry.image_path for entries in entries_by_reader.values() for entry in entries)
        report.notes += [(NO_LABELS, image) for image in images if image not in read_images]
        if not any(item.annotations or item.errors for item in (report, *annotation_sets)):
            location = f" in the split {splits[0]}" if splits else ""
            raise MfcError(f"{self.path}: no labelled images{location}; expected {EXPECTED}")
        return [report, *annotation_sets]

    def _select_entries(
        self, selected: LabelEntry, all_entries: list[LabelEntry], report: AnnotationSet
    ) -> list[LabelEntry]:
        """Return one of an image's entries for each of its label files. Add errors and notes to `report`."""
        if image := selected.image_path:
            if is_drawing(image):
                report.notes.append(("images skipped because `localize --save` drew them", image))
                return []
            if image.parts[: len(self._root.parts)] != self._root.parts:
                report.notes.append((f"images read from outside {self._root}", image))
        report.errors += _find_split_conflicts(all_entries)
        entries = list({entry.label_path: entry for entry in (*all_entries, selected)}.values())
        if not all(entry.is_fallback for entry in entries):
            description = "YOLO label files without class names skipped, because their image has other labels"
            report.notes += [
                (description, entry.label_path) for entry in entries if entry.is_fallback and entry.label_path
            ]
            entries = [entry for entry in entries if not entry.is_fallback]
        report.errors += [entry.error for entry in entries if entry.error]
        return [entry for entry in entries if not entry.error]

    def _merge_splits(self, *roles: str | None) -> Split:
        """Return the images of the splits that have one of `roles`."""
        splits = [split for name, split in self._splits.items() if get_role(name) in roles]
        return {key: entry for split in splits for key, entry in split.items()}

    def _complete_splits(self) -> None:
        """Make the labelled images outside the splits training images, unless a list omits them."""
        names_by_role = {role: name for name in self._splits if (role := get_role(name))}
        roles = set(names_by_role)
        assigned = self._merge_splits(*roles)
        unassigned: Split = {}
        for key, entries in self._entries.items():
            if key not in assigned:
                (self._unlisted if any(entry.is_unlisted for entry in entries) else unassigned)[key] = entries[0]
        if not roles or (unassigned and roles == {"train"}):  # a directory `train` beside `bus` is a class
            self._splits = {None: self._merge_splits(None, *roles) | unassigned}
            return

        if roles >= {"trainval", "val"} and "train" not in roles:
            excluded = self._merge_splits("val", "test")
            if split := {key: entry for key, entry in self._merge_splits("trainval").items() if key not in excluded}:
                self._splits["train"], names_by_role["train"] = split, "train"
        self._remove_copies(unassigned, assigned)
        training_names = [names_by_role[role] for role in ("train", "trainval") if role in names_by_role]
        for key, entry in unassigned.items():
            for name in training_names or ["train"]:
                self._splits[name][key] = entry
            if training_names:
                description = "labelled images outside the splits, which are training images"
                self._notes.append((description, entry.image_path or entry.label_path))

    def _remove_copies(self, unassigned: Split, assigned: Split) -> None:
        """Remove from `unassigned` the images that have the name and the bytes of an `assigned` one.

        A directory with all the images, beside the splits made from it, would put test images into training. The
        labels of such a copy become another source for the image in the split.
        """
        paths = {key: entry.image_path for key, entry in (assigned | unassigned).items() if entry.image_path}
        names = {paths[key].name for key in unassigned if key in paths}
        names &= {paths[key].name for key in assigned if key in paths}
        contents = {key: (path.name, compute_file_digest(path)) for key, path in paths.items() if path.name in names}
        originals = {content: key for key, content in contents.items() if key in assigned}
        for key, content in contents.items():
            if key in unassigned and (original := originals.get(content)):
                del unassigned[key]
                self._notes.append(("images skipped because a split has the same file", paths[key]))
                self._entries[original] += [replace(entry, image_path=paths[original]) for entry in self._entries[key]]


def _find_split_conflicts(entries: Sequence[LabelEntry]) -> list[str]:
    """Return an error if label files of two formats put one image into splits of different roles."""
    roles: dict[str, dict[str | None, LabelEntry]] = defaultdict(dict)
    for entry in entries:
        if entry.label_path and get_role(entry.split) in ("train", "val", "test"):
            roles[entry.format][get_role(entry.split)] = entry
    for first_roles, second_roles in combinations(roles.values(), 2):
        if first_roles.keys().isdisjoint(second_roles):
            first, second = first_roles.popitem()[1], second_roles.popitem()[1]
            return [
                f"{first.image_path}: it is in the split {first.split} with {first.label_path}, "
                f"and in {second.split} with {second.label_path}; give the file of one format, or remove the other"
            ]
    return []


def open_sources(paths: Sequence["str | os.PathLike[str]"], split: str | None) -> list[DatasetSource]:
    """Return a source for each path. It is an error to choose a `split` if none of them has splits."""
    sources = []
    for path in map(Path, paths):
        try:
            sources.append(_open_source(path))
        except OSError as error:
            raise MfcError(f"{error.filename or path}: {describe_error(error)}") from error
    if split is not None and not any(source.splits for source in sources):
        for source in sources:
            if get_role(split) is None or get_role(split) != get_role(source.path.stem):
                raise MfcError(f"{source.path}: it has no splits, so the split {split!r} cannot be chosen")
    return sources


def _open_source(path: Path) -> DatasetSource:
    path.stat()
    absolute_path, suffix = normalize_path(path), path.suffix.lower()
    notes: list[Note] = []
    if path.is_dir():
        index = FileIndex(absolute_path, [absolute_path])
        entries = [entry for module in FORMATS for entry in module.find_entries(index, notes)]
        if not entries:
            raise MfcError(f"{path}: no labelled images; it holds {_describe_files(index)}; expected {EXPECTED}")
    elif suffix in YAML_SUFFIXES:
        entries, index = yolo.find_yaml_entries(absolute_path, notes)
    elif suffix == ".json":
        entries = coco.find_file_entries(absolute_path)
        directories = dict.fromkeys(entry.image_path.parent for entry in entries if entry.image_path)
        images = [image for directory in directories for image in sorted(directory.glob("[!.]*"))]
        root = absolute_path.parents[is_label_directory(absolute_path.parent)]
        return DatasetSource(path, root, entries, list(filter(has_image_suffix, images)), notes)
    elif suffix == ".txt":
        entries, root = voc.find_listed_entries(absolute_path, notes)
        return DatasetSource(path, root, entries, [], notes)
    else:
        raise MfcError(f"{path}: expected {EXPECTED}{'; unpack it first' if suffix in ARCHIVE_SUFFIXES else ''}")
    notes += [("hidden directories and images skipped", hidden_path) for hidden_path in index.hidden_paths]
    notes += [("broken links skipped", file) for file in index.files if not file.suffix and not path_exists(file)]
    return DatasetSource(path, index.root, entries, index.images, notes)


def _describe_files(index: FileIndex) -> str:
    """Return the number of images in `index`, and the most frequent types of its other files."""
    other_paths = [path for path in index.files if not has_image_suffix(path)]
    examples = {path.suffix.lower(): path for path in reversed(other_paths)}
    descriptions = [format_count(len(index.images), "image")]
    for suffix, count in Counter(path.suffix.lower() for path in other_paths).most_common(5):
        example = examples[suffix]
        name = example.name + (" (empty)" if example.is_file() and example.stat().st_size == 0 else "")
        descriptions.append(name if count == 1 else f"{count} files like {name}")
    return ", ".join(descriptions)
