"""PASCAL VOC: an XML file for each image, and optional lists of the images in each split."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mfc_np.data import layout
from mfc_np.data.annotations import Annotation, AnnotationSet, Box, Label, LabelEntry, Note, normalize_class_name
from mfc_np.data.file_index import FileIndex, parse_path
from mfc_np.data.files import group_by_directory
from mfc_np.data.formats import parsing
from mfc_np.data.image_lookup import ImageLookup
from mfc_np.data.layout import get_directory_key, get_name_key, get_role
from mfc_np.errors import MfcError, describe_error

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
CLASS_COLUMN = re.compile(r"\s+(-1|0|1)$")
"""The second column of a per-class list."""

type SplitList = tuple[Path, Path, str | None]
"""A list of images, the root directory of its data set, and the name of its split."""
type PathsByName = dict[tuple[Path, tuple[str, ...] | None, str], list[Path]]
"""XML files by their data set's root, their directory key below it (None for any), and the name key of their stem."""


def find_entries(index: FileIndex, notes: list[Note]) -> list[LabelEntry]:
    """Return the entries of the XML files in `index`. Lists in `ImageSets` define the splits, or else directories."""
    entries = _create_entries(index, index.select_label_files(index.find_files(".xml"), _is_voc_file), notes)
    split_lists = _find_split_lists(index) if entries else []
    if not any(get_role(split) for _, _, split in split_lists):
        return list(entries.values())
    listed_entries = _read_lists(split_lists, entries)
    listed_paths = {entry.label_path for entry in listed_entries if get_role(entry.split)}
    train_roots = {root for _, root, split in split_lists if get_role(split) in ("train", "trainval")}
    roots = {root for _, root, _ in split_lists}
    return listed_entries + [
        replace(entry, split=None, is_unlisted=True) if _find_root(path.parent, roots) in train_roots else entry
        for path, entry in entries.items()
        if path not in listed_paths
    ]


def find_listed_entries(list_path: Path, notes: list[Note]) -> tuple[list[LabelEntry], Path]:
    """For the list `ROOT/ImageSets/Main/NAME.txt`, return the entries of its images without splits, and `ROOT`."""
    root = next((parent for parent in list_path.parents[:3] if (parent / "Annotations").is_dir()), None)
    if root is None:
        raise MfcError(
            f"{list_path}: a VOC split list belongs in ImageSets/Main, beside Annotations and JPEGImages; "
            "for other formats, give the data set's directory"
        )
    index = FileIndex(root, [root])
    entries = _create_entries(index, index.find_files(".xml"), notes)
    listed_entries = _read_lists([(list_path, root, None)], entries)
    listed_paths = {entry.label_path for entry in listed_entries}
    images = {entry.image_path for entry in listed_entries if entry.image_path}
    # Another XML file of a listed image must agree with the listed one.
    others = [entry for path, entry in entries.items() if path not in listed_paths and entry.image_path in images]
    return listed_entries + [replace(entry, split=None) for entry in others], root


def _create_entries(index: FileIndex, label_paths: Sequence[Path], notes: list[Note]) -> dict[Path, LabelEntry]:
    lookup = ImageLookup(index, label_paths, notes)
    entries = lookup.create_entries("VOC", _read_entries, lambda path: _get_texts(_parse_xml(path))["filename"])
    return dict(zip(label_paths, entries, strict=True))


def _is_voc_file(path: Path) -> bool:
    return re.search(rb"<(\w+:)?annotation[\s>/]", parsing.read_header(path), re.IGNORECASE) is not None


def _find_split_lists(index: FileIndex) -> list[SplitList]:
    lists_by_root: dict[Path, list[Path]] = defaultdict(list)
    for path in index.find_files(".txt"):
        names = [get_name_key(name) for name in path.parts[len(index.root.parts) :]]
        if names[-3:-1] == ["imagesets", "main"]:
            lists_by_root[path.parents[2]].append(path)
        elif names[-2:-1] == ["imagesets"] or get_name_key(path.stem) in layout.ROLES:
            root = path.parents[1] if names[-2:-1] == ["imagesets"] else path.parent
            if (root / "Annotations").is_dir() or (root / "annotations").is_dir():
                lists_by_root[root].append(path)

    split_lists: list[SplitList] = []
    root_splits = layout.infer_splits([root.relative_to(index.root).parts for root in lists_by_root])
    roots_are_splits = len(set(root_splits)) > 1
    for (root, paths), root_split in zip(lists_by_root.items(), root_splits, strict=True):
        # `train_val.txt` may list the validation images for the class "train". Such lists count if there are no others.
        general_lists = [path for path in paths if not _is_per_class_list(path)]
        for path in general_lists or paths:
            split = path.stem if general_lists else path.stem.rpartition("_")[2]
            if roots_are_splits and root_split and get_role(root_split) != "trainval":
                split = root_split
            split_lists.append((path, root, split))
    return split_lists


def _is_per_class_list(path: Path) -> bool:
    first_line = parsing.read_first_line(path)
    return "_" in path.stem and (not first_line or CLASS_COLUMN.search(first_line) is not None)


def _find_root(directory: Path, roots: set[Path]) -> Path | None:
    return next((path for path in (directory, *directory.parents) if path in roots), None)


def _read_lists(split_lists: Sequence[SplitList], entries: dict[Path, LabelEntry]) -> list[LabelEntry]:
    """Return an entry for each line of each list."""
    roots = {root for _, root, _ in split_lists}
    paths_by_name: PathsByName = defaultdict(list)
    for directory, paths in group_by_directory(entries).items():
        if root := _find_root(directory, roots):
            for key in (get_directory_key(directory.relative_to(root)), None):
                for path in paths:
                    paths_by_name[root, key, get_name_key(path.stem)].append(path)

    listed_entries = []
    for list_path, root, split in split_lists:
        for line in filter(None, parsing.read_lines(list_path)):
            paths = _find_listed_paths(line, root, paths_by_name)
            if len(paths) == 1:
                listed_entries.append(replace(entries[paths[0]], split=split))
            else:
                reason = f"could mean {paths[0]} or {paths[1]}" if paths else f"has no XML file in {root}"
                listed_entries.append(
                    LabelEntry("VOC", _read_entries, None, None, split, f"{list_path}: {line[:80]!r} {reason}")
                )
    return listed_entries


def _find_listed_paths(line: str, root: Path, paths_by_name: PathsByName) -> list[Path]:
    """Return the XML files under `root` that a line of a list may mean."""
    declared_path = parse_path(CLASS_COLUMN.sub("", line).strip('"'))
    declared_key = get_directory_key(declared_path.parent)
    keys = [declared_key[start:] for start in range(len(declared_key) + 1)]
    # A stem may end with a number or hold dots, and some tools list file names.
    for stem in (line.rpartition("/")[2], declared_path.name, declared_path.stem):
        for key in keys if declared_key else [(), None]:
            paths = paths_by_name.get((root, key, get_name_key(stem)), [])
            if len(paths) > 1:
                paths = [path for path in paths if path.parts[len(root.parts)].lower() == "annotations"] or paths
                paths = [path for path in paths if path.stem == stem] or paths
            if paths:
                return paths
    return []


def _read_entries(entries: Sequence[LabelEntry]) -> AnnotationSet:
    return parsing.read_label_files(_parse_file, entries)


def _parse_xml(path: Path) -> Any:
    """Return the root element, with lower-case tags and without namespaces."""
    from lxml import etree  # the standard library's parser refuses encodings such as GB2312 and Shift JIS

    parser = etree.XMLParser(resolve_entities="internal", remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(parsing.read_bytes(path).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        reason = describe_error(error).removesuffix(f" (<string>, line {error.lineno})")
        raise ValueError(f"malformed XML: {reason}") from error
    for element in root.iter("{*}*"):
        if (tag := element.tag)[0] == "{" or not tag.islower():  # assigning every tag would take as long as parsing
            element.tag = tag.rpartition("}")[2].lower()
    return root


def _get_texts(element: Any) -> dict[str, str]:
    """Return the text of the first child with each tag. It is empty for any other tag, and if `element` is None."""
    children = () if element is None else reversed(element)
    return defaultdict(str, {child.tag: (child.text or "").strip() for child in children})


def _parse_file(path: Path, image_path: Path, annotation_set: AnnotationSet) -> None:
    root = _parse_xml(path)
    if root.tag != "annotation":
        annotation_set.notes.append(("files skipped because they hold no labels", path))
        return
    objects = list(root.iterchildren("object"))
    if not objects and (nested := root.find(".//object")) is not None:
        raise ValueError(f"an <object> is inside <{nested.getparent().tag}>; expected it directly in <annotation>")
    texts = _get_texts(next(root.iterchildren("size", "imagesize"), None))  # the second is from web LabelMe
    size = parsing.parse_size(texts["width"] or texts["ncols"], texts["height"] or texts["nrows"])
    labels = list(filter(None, map(_parse_label, objects)))
    annotation_set.annotations.append(Annotation("VOC", str(path), image_path, path.stem, labels, size))


def _parse_label(element: Any) -> Label | None:
    """Return the label of an <object>, or None if it is marked as deleted."""
    texts = _get_texts(element)
    if parsing.parse_flag(texts["deleted"], "<deleted>"):
        return None
    name = normalize_class_name(texts["name"])
    box = _parse_box(element, name)
    for attribute in map(_get_texts, element.iterfind("attributes/attribute") if "attributes" in texts else ()):
        if attribute["name"] == "rotation":  # CVAT gives the box as it was before the rotation
            degrees = parsing.parse_number(attribute["value"] or 0, f"the rotation of {name!r}")
            box = parsing.get_rotated_bounding_box(box, degrees)
    return Label(name, box, parsing.parse_flag(texts["difficult"], "<difficult>"))


def _parse_box(element: Any, name: str) -> Box:
    """Return the box of an <object>. The <part> boxes inside it, such as a person's head, are not used."""
    boxes = list(element.iterchildren("bndbox"))
    if len(boxes) > 1:
        raise ValueError(f"an <object> of {name!r} has {len(boxes)} <bndbox> elements; expected one")
    if boxes:
        x0, y0, x1, y1 = parsing.get_bounding_box(_parse_numbers(boxes[0], CORNER_TAGS, name))
        offset = 0 if x0 == x1 or y0 == y1 else 1  # a click without a drag stays a box of zero area
        return x0 - offset, y0 - offset, x1, y1  # VOC coordinates are 1-based and inclusive
    if (shape := element.find("robndbox")) is not None:  # roLabelImg
        *values, radians = _parse_numbers(shape, ("cx", "cy", "w", "h", "angle"), name)
        return parsing.get_rotated_bounding_box(parsing.create_centered_box(*values), math.degrees(radians))
    if (shape := element.find("polygon")) is not None:  # <x1>, <y1>, ... from Roboflow; <pt><x>, <y></pt> from LabelMe
        xs, ys = ([child for child in shape.iter() if re.fullmatch(rf"{axis}\d*", child.tag)] for axis in "xy")
        children = [child for point in zip(xs, ys, strict=True) for child in point]
        return parsing.get_bounding_box(
            [parsing.parse_number(item.text, f"<{item.tag}> of {name!r}") for item in children]
        )
    return parsing.get_bounding_box(_parse_numbers(element.find("segm/box"), CORNER_TAGS, name))  # a web LabelMe mask


def _parse_numbers(element: Any, tags: Sequence[str], name: str) -> list[float]:
    texts = _get_texts(element)
    return [parsing.parse_number(texts[tag], f"<{tag}> of {name!r}") for tag in tags]
