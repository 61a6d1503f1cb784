"""COCO: a JSON file with the annotations of many images."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mfc_np.data import layout
from mfc_np.data.annotations import Annotation, AnnotationSet, Box, Label, LabelEntry, Note, normalize_class_name
from mfc_np.data.file_index import FileIndex
from mfc_np.data.formats import parsing
from mfc_np.data.formats.coco_images import CocoImageLookup
from mfc_np.data.formats.labelme import is_labelme_file
from mfc_np.errors import MfcError, describe_error

OTHER_TASK_PREFIXES = ("panoptic_", "person_keypoints_", "stuff_")
"""COCO's files that give other boxes for the images of `instances_*.json`."""
FILE_NAME_PATTERN = re.compile(rb'"file_name"\s*:\s*("[^"\\]*(?:\\.[^"\\]*)*")')


def find_entries(index: FileIndex, notes: list[Note]) -> list[LabelEntry]:
    """Return an entry for each image of each COCO file in `index`. A file's directories or name give its split."""
    json_paths = index.find_files(".json")
    directories_with_instances = {path.parent for path in json_paths if path.name.startswith("instances_")}
    lookup = CocoImageLookup()
    file_names: dict[Path, list[str]] = {}
    for path in json_paths:
        if is_labelme_file(path):
            continue
        is_beside_instances = path.parent in directories_with_instances and not path.name.startswith("instances_")
        if is_beside_instances and path.name.startswith(OTHER_TASK_PREFIXES):
            notes.append(("COCO files of other tasks skipped", path))
        elif _is_coco_file(path, content := _read_as_utf8(path)):
            is_captions = b'"caption"' in content and b'"categories"' not in content
            if is_captions or (is_beside_instances and b'"file_name"' in content and b'"bbox"' not in content):
                notes.append(("COCO files of other tasks skipped", path))
            else:
                file_names[path] = _scan_file_names(content)
    depth = len(index.root.parts)
    splits = layout.infer_splits([(*path.parts[depth:-1], path.stem.removeprefix("instances_")) for path in file_names])
    return [
        entry
        for (path, names), split in zip(file_names.items(), splits, strict=True)
        for entry in _create_entries(path, names, split, lookup)
    ]


def find_file_entries(path: Path) -> list[LabelEntry]:
    """Return an entry for each image of one COCO file."""
    return _create_entries(path, _scan_file_names(_read_as_utf8(path)), None, CocoImageLookup())


def _read_as_utf8(path: Path) -> bytes:
    content = parsing.read_bytes(path)
    encoding = json.detect_encoding(content)
    return content if encoding.startswith("utf-8") else content.decode(encoding, "replace").encode()


def _is_coco_file(path: Path, content: bytes) -> bool:
    """Return whether a JSON file has COCO's keys. A truncated or empty one counts too, so that it is reported."""
    if not content or content.isspace():
        return bool(layout.get_role(path.stem) or {"annotations", "instances"} & set(layout.split_words(path.stem)))
    has_images = b'"images"' in content and b'"file_name"' in content
    return has_images or (b'"annotations"' in content and b'"category_id"' in content)


def _scan_file_names(content: bytes) -> list[str]:
    """Return the `file_name` values without parsing the file, which is done only if its split is read."""
    try:
        return list(dict.fromkeys(json.loads(b"[" + b",".join(FILE_NAME_PATTERN.findall(content)) + b"]")))
    except ValueError:  # reported when the file is parsed
        return []


def _create_entries(path: Path, names: Sequence[str], split: str | None, lookup: CocoImageLookup) -> list[LabelEntry]:
    images = dict(zip(names, lookup.find_images(path, names), strict=True))
    create_entry = partial(LabelEntry, "COCO", partial(_read_entries, path, images), path, split=split)
    entries = [
        create_entry(image) if isinstance(image, Path) else create_entry(None, error=f"{path}: {image}")
        for image in images.values()
    ]
    return entries or [create_entry(None)]  # a file without images is parsed too, to report what is wrong with it


def _read_entries(path: Path, images: Mapping[str, Path | str], entries: Sequence[LabelEntry]) -> AnnotationSet:
    selected_paths = {entry.image_path for entry in entries}
    image_paths = {name: image if image in selected_paths else None for name, image in images.items()}
    content = parsing.read_json(path)
    try:
        return _parse_content(path, content, image_paths)
    except KeyError as error:
        raise MfcError(f"{path}: not a COCO instances file: the key {error.args[0]!r} is missing") from error
    except (TypeError, AttributeError, ValueError) as error:
        raise MfcError(f"{path}: not a COCO instances file: {describe_error(error)}") from error


def _parse_content(path: Path, content: dict[str, Any], image_paths: Mapping[str, Path | None]) -> AnnotationSet:
    """Return the annotations of the images whose `file_name` has a path in `image_paths`."""
    if isinstance(content, list):
        raise ValueError("it is a list, like a file of results or Label Studio's own format")
    if "shapes" in content:
        raise ValueError("it is a LabelMe file; give its directory")
    names = {
        _normalize_id(category["id"]): normalize_class_name(category["name"]) for category in content["categories"]
    }
    images = {_normalize_id(image["id"]): image for image in content["images"]}
    if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
        raise ValueError("two images or two categories share an id")
    sizes = {key: parsing.parse_size(image.get("width"), image.get("height")) for key, image in images.items()}
    info = content.get("info")
    is_label_studio = isinstance(info, dict) and str(info.get("contributor")).startswith("Label Studio")
    is_cvat = content.get("licenses") == [{"name": "", "id": 0, "url": ""}]

    result = AnnotationSet()
    labels: dict[str, list[Label]] = {key: [] for key in images}
    for index, record in enumerate(content["annotations"]):
        try:
            image_id = _normalize_id(record["image_id"])
            if image_id not in images:
                raise ValueError(f"image {record['image_id']!r} is not among the images")
            crowd = parsing.parse_flag(record.get("iscrowd"), "iscrowd")
            if crowd and _is_cvat_mask(record, is_cvat):
                crowd = False
                result.notes.append(("masks read as single objects, because CVAT marks each as a crowd", path))
            # Label Studio scales polygons by the declared size, even where that is not the upright image's size.
            scale = sizes[image_id] if is_label_studio and all(sizes[image_id]) and _get_polygon(record) else None
            labels[image_id].append(_parse_label(record, names, crowd, scale))
        except (KeyError, ValueError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else describe_error(error)
            result.errors.append(f"{path}: annotation {record.get('id', index)}: {reason}")

    result.category_ids = [(names[_normalize_id(item["id"])], item["id"]) for item in _select_categories(content)]
    result.classes = [name for name, _ in result.category_ids]
    for key, image in images.items():
        if not isinstance(image["file_name"], str):
            raise ValueError(f"the file_name of image {key} is not a string")
        if image_path := image_paths[image["file_name"]]:
            location = f"{path}: {image['file_name']}"
            result.annotations.append(
                Annotation("COCO", location, image_path, image["id"], labels[key], sizes[key], is_label_studio)
            )
    return result


def _normalize_id(value: object) -> str:
    """Return an id as text, because tools write 7, 7.0 and "7" for one id."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _select_categories(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the categories, without an unused `background` and without Roboflow's unused parent of the others."""
    used_ids = {_normalize_id(record.get("category_id")) for record in content["annotations"]}
    parent_names = {str(category.get("supercategory")) for category in content["categories"]}
    categories = []
    for category in content["categories"]:
        name = str(category["name"])
        is_parent = category.get("supercategory") != name and name in parent_names
        if _normalize_id(category["id"]) in used_ids or not (is_parent or name.lower() == "background"):
            categories.append(category)
    return categories


def _is_cvat_mask(record: dict[str, Any], is_cvat: bool) -> bool:
    """Return whether this is a brush mask from CVAT, which sets `iscrowd` on every run-length encoded mask."""
    attributes = record.get("attributes")
    has_cvat_attributes = isinstance(attributes, dict) and "occluded" in attributes
    return isinstance(record.get("segmentation"), dict) and (is_cvat or has_cvat_attributes)


def _parse_label(record: dict[str, Any], names: dict[str, str], crowd: bool, scale: tuple[int, int] | None) -> Label:
    """Return the label of one annotation. Its box is divided by `scale`, a width and a height, if that is given."""
    name = names.get(_normalize_id(record["category_id"]))
    if name is None:
        raise ValueError(f"category {record['category_id']!r} is not among the categories")
    x0, y0, x1, y1 = _parse_box(record)
    width, height = scale or (1, 1)
    box = x0 / width, y0 / height, x1 / width, y1 / height
    return Label(name, box, crowd, crowd, _parse_area(record.get("area")), is_normalized=scale is not None)


def _parse_area(value: object) -> float | None:
    """Return None if the area is missing or invalid, so that the area of the box is used."""
    with suppress(ValueError):
        if 0 < (area := parsing.parse_number(value, "area")) < 1e18:
            return area
    return None


def _parse_box(record: dict[str, Any]) -> Box:
    if record.get("bbox") in (None, [], [0, 0, 0, 0]) and (polygon := _get_polygon(record)):
        return parsing.get_bounding_box([parsing.parse_number(value, "a polygon's coordinate") for value in polygon])
    if not isinstance(record["bbox"], list) or len(record["bbox"]) != 4:
        raise ValueError("bbox is not [x, y, width, height]")
    x, y, width, height = (parsing.parse_number(value, "a bbox value") for value in record["bbox"])
    box = parsing.get_bounding_box([x, y, x + width, y + height])  # a box dragged backwards has a negative size
    attributes = record.get("attributes")
    if isinstance(attributes, dict) and attributes.get("rotation") and not record.get("segmentation"):
        # CVAT gives the box as it was before the rotation.
        return parsing.get_rotated_bounding_box(box, parsing.parse_number(attributes["rotation"], "the rotation"))
    return box


def _get_polygon(record: dict[str, Any]) -> list[Any]:
    """Return the coordinates x, y, x, y, ... of all the polygons of an annotation, which may be none."""
    segmentation = record.get("segmentation")
    if not isinstance(segmentation, list):
        return []
    return [value for polygon in segmentation for value in (polygon if isinstance(polygon, list) else [polygon])]
