"""LabelMe and X-AnyLabeling: a JSON file of shapes for each image."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from mfc_np.data.annotations import Annotation, AnnotationSet, Box, Label, LabelEntry, Note, normalize_class_name
from mfc_np.data.file_index import FileIndex
from mfc_np.data.formats import parsing
from mfc_np.data.image_lookup import ImageLookup
from mfc_np.errors import describe_error

SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def find_entries(index: FileIndex, notes: list[Note]) -> list[LabelEntry]:
    """Return an entry for each LabelMe file in `index`."""
    label_paths = index.select_label_files(index.find_files(".json"), is_labelme_file)
    reader = partial(parsing.read_label_files, _parse_file)
    return ImageLookup(index, label_paths, notes).create_entries("LabelMe", reader, _read_image_path)


def is_labelme_file(path: Path) -> bool:
    """Return whether a JSON file has LabelMe's keys. Old versions write the encoded image before the shapes."""
    header = parsing.read_header(path)
    if b'"shapes"' not in header and b'"imageData"' not in header:
        return False
    return b'"shape_type"' in header or b'"imagePath"' in header or b'"imagePath"' in parsing.read_bytes(path)


def _read_image_path(path: Path) -> str:
    content = parsing.read_json(path)
    return str(content.get("imagePath") or "") if isinstance(content, dict) else ""


def _parse_file(path: Path, image_path: Path, annotation_set: AnnotationSet) -> None:
    content = parsing.read_json(path)
    if not isinstance(content, dict) or "shapes" not in content:
        annotation_set.notes.append(("files skipped because they hold no labels", path))
        return
    try:
        labels = _parse_shapes(content["shapes"], path, annotation_set.notes)
    except KeyError as error:
        raise ValueError(f"a shape has no {error}") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"its shapes are not in LabelMe's format: {describe_error(error)}") from error
    size = parsing.parse_size(content.get("imageWidth"), content.get("imageHeight"))
    annotation_set.annotations.append(Annotation("LabelMe", str(path), image_path, path.stem, labels, size))


def _parse_shapes(shapes: list[dict[str, Any]], path: Path, notes: list[Note]) -> list[Label]:
    """Return one label for each object. Shapes with the same label and `group_id` are parts of one object."""
    objects: dict[tuple[str, float | str], list[dict[str, Any]]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        if shape.get("shape_type") in SHAPES_WITHOUT_AREA:
            notes.append(("points and lines skipped because they have no box", path))
            continue
        group_id = shape.get("group_id")
        group_text = "" if group_id is None else str(group_id).strip()
        objects[normalize_class_name(shape["label"]), group_text or index].append(shape)
    return [
        Label(
            name,
            parsing.get_bounding_box([value for shape in parts for value in _parse_box(shape)]),
            any(parsing.parse_flag(shape.get("difficult"), "difficult") for shape in parts),
        )
        for (name, _), parts in objects.items()
    ]


def _parse_box(shape: dict[str, Any]) -> Box:
    points = shape["points"]
    if not all(isinstance(point, list) and len(point) >= 2 for point in points):
        raise ValueError("a shape's points are not pairs of x and y")
    values = [parsing.parse_number(value, "a coordinate") for point in points for value in point[:2]]
    x0, y0, x1, y1 = parsing.get_bounding_box(values)
    match shape.get("shape_type"), len(points):
        case "circle", 2:  # the centre, and a point on the edge
            diameter = 2 * math.dist(values[:2], values[2:])
            return parsing.create_centered_box(values[0], values[1], diameter, diameter)
        case "ellipse", 4:  # the corners of its rotated frame, in order
            width = math.hypot(values[2] - values[0], values[6] - values[0])
            height = math.hypot(values[3] - values[1], values[7] - values[1])
            return parsing.create_centered_box((x0 + x1) / 2, (y0 + y1) / 2, width, height)
        case "circle", point_count:
            raise ValueError(f"a circle must have 2 points, got {point_count}")
        case "mask", _:  # the first and the last pixel
            return x0, y0, x1 + 1, y1 + 1
    return x0, y0, x1, y1
