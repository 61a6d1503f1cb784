"""YOLO: a text file for each image, with the class names in `data.yaml` or in a list such as `classes.txt`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mfc_np.data.annotations import LabelEntry, Note
from mfc_np.data.file_index import FileIndex, path_exists
from mfc_np.data.formats import yolo_config, yolo_rows, yolo_splits
from mfc_np.data.formats.yolo_config import ConfigLookup, YoloConfig
from mfc_np.data.image_lookup import MISSING_IMAGE, ImageLookup
from mfc_np.data.layout import get_name_key, get_role
from mfc_np.errors import MfcError

DERIVED_DIRECTORY_NAMES = frozenset(
    {"masks", "preview", "previews", "thumbnails", "thumbs", "visualization", "visualizations"}
)
"""Images without a label file in these directories show the objects of other images, so they are not background."""


def find_entries(index: FileIndex, notes: list[Note]) -> list[LabelEntry]:
    """Return the entries of the YOLO labels in `index`. `data.yaml` or lists define the splits, or else directories."""
    configs = list(filter(None, map(yolo_config.read_yaml_if_relevant, index.find_files(*yolo_config.YAML_SUFFIXES))))
    splits = yolo_splits.find_splits(index, configs, notes)
    if not splits and not any(map(yolo_config.is_label_file, index.find_files(".txt"))):
        return []
    return _create_entries(index, configs, splits, notes)


def find_yaml_entries(path: Path, notes: list[Note]) -> tuple[list[LabelEntry], FileIndex]:
    """Return the entries of the splits of one YAML file, and an index of their image and label directories."""
    config = yolo_config.read_yaml(path)
    locations = yolo_splits.resolve_splits(config, path.parent, notes)
    splits = yolo_splits.list_splits(config, locations, path.parent)
    if not splits:
        raise MfcError(f"{path}: no images were found in the directories and lists that it names")
    directories = {location for paths in locations.values() for location in paths}
    directories |= {image.parent for split in splits for image in split.images}
    for parts in [directory.parts for directory in directories]:
        if positions := [index for index, name in enumerate(parts) if get_name_key(name) in ("images", "jpegimages")]:
            last = positions[-1]
            directories |= {Path(*parts[:last], name, *parts[last + 1 :]) for name in ("labels", "Labels")}
    outermost = [path for path in sorted(directories) if path.is_dir() and directories.isdisjoint(path.parents)]
    index = FileIndex(path.parent, outermost)
    return _create_entries(index, [config], splits, notes), index


def _create_entries(
    index: FileIndex, configs: Sequence[YoloConfig], splits: Sequence[yolo_splits.YoloSplit], notes: list[Note]
) -> list[LabelEntry]:
    """Return the entries of the images of `splits`, and then those of the other label files."""
    text_paths = [path for path in index.find_files(".txt") if not yolo_config.is_class_list(path)]
    label_paths = [path for path in text_paths if index.find_images(path.stem) or yolo_config.is_label_file(path)]
    lookup = ConfigLookup(index, configs, label_paths, notes)
    reader = partial(yolo_rows.read_entries, lookup)
    label_entries = ImageLookup(index, label_paths, notes).create_entries("YOLO", reader)
    entries_by_image: dict[Path | None, list[LabelEntry]] = defaultdict(list)
    for entry in label_entries:
        entries_by_image[entry.image_path].append(entry)

    entries = []
    roles: dict[Path, set[str | None]] = defaultdict(set)  # by directory: the roles that a YAML file or list defines
    for split in splits:
        roles[split.path.parent].add(get_role(split.name))
        error = None
        if not any(image in entries_by_image for image in split.images):
            error = f"{split.path}: no image of the split {split.name} has a label file, in `labels` or beside it"
        for image in split.images:
            image_entries = entries_by_image.get(image, [])
            if not image_entries and get_name_key(image.parent.name) not in DERIVED_DIRECTORY_NAMES:
                image_error = error if path_exists(image) else f"{split.path}: the image {image} is missing"
                image_entries = [LabelEntry("YOLO", reader, None, image, error=image_error, is_fallback=True)]
            for entry in image_entries:
                entries.append(replace(entry, split=split.name))
                lookup.add_split((entry.label_path or image).parent, split.path)
                if entry.label_path:
                    roles[entry.label_path.parent] = roles[split.path.parent]

    listed_paths = {entry.label_path for entry in entries}
    for path, entry in zip(label_paths, label_entries, strict=True):
        if path in listed_paths:
            continue
        owner = next((parent for parent in path.parents if parent in roles or lookup.has_config(parent)), index.root)
        defined_roles = roles.get(owner, set())
        has_names = lookup.find_config(path.parent) is not None
        if (defined_roles or not has_names) and MISSING_IMAGE in (entry.error or ""):
            notes.append(("label files skipped because their image is missing", path))
            continue
        has_train_list = not defined_roles.isdisjoint({"train", "trainval"})
        if entry.image_path and has_train_list and get_role(entry.split) in {None, *defined_roles}:
            entry = replace(entry, split=None, is_unlisted=True)
        entries.append(entry)
    for position, entry in enumerate(entries):
        if (file := entry.label_path or entry.image_path) and lookup.find_config(file.parent) is None:
            entries[position] = replace(entry, is_fallback=True)  # the numbers may not be labels at all
    return entries
