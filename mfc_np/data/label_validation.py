"""Comparing labels with their image and with each other: coordinate systems, invalid boxes, disagreeing sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.data.annotations import Annotation, AnnotationSet, Label, Note, get_class_key, get_synonym_key
from mfc_np.data.images import TRANSPOSED_ORIENTATIONS, DecodedImage, Size
from mfc_np.errors import MfcError

SAME_FORMAT_TOLERANCE = 0.1
CROSS_FORMAT_TOLERANCE = 2.1
"""Pixels by which the corners of one object may differ between two files. Converters round, and shift VOC by one."""


@dataclass(frozen=True)
class ImageLabels:
    """(N, 4) `boxes` in pixels of the upright image, their N `labels`, and notes on what was dropped or assumed."""

    annotation: Annotation
    boxes: Array
    labels: list[Label]
    notes: list[Note]


def validate_annotations(annotations: Sequence[Annotation], image: DecodedImage) -> ImageLabels:
    """Return the labels of an image. Raise if two of its `annotations` disagree.

    Of annotations that agree, the one with the most difficult objects is returned, since YOLO cannot mark those.
    """
    candidates = [_validate_boxes(annotation, image) for annotation in annotations]
    best = max(candidates, key=lambda candidate: sum(label.difficult for label in candidate.labels))
    for other in candidates:
        if other is not best and not (_is_subset(best, other) and _is_subset(other, best)):
            raise MfcError(
                f"{best.annotation.location} and {other.annotation.location} give {other.annotation.image_path.name} "
                "different labels; remove the outdated one"
            )
    return best


def _is_subset(first: ImageLabels, second: ImageLabels) -> bool:
    """Return whether each object of `first` is in `second`. Another format may omit or unmark a difficult one."""
    from scipy.spatial import KDTree

    is_same_format = first.annotation.format == second.annotation.format
    group_indices: dict[tuple[str, bool], int] = {}

    def create_points(source: ImageLabels) -> Array:
        """Return (N, 5) points: each box, and a coordinate that keeps different classes far apart."""
        keys = [(get_synonym_key(label.name), label.difficult and is_same_format) for label in source.labels]
        return np.column_stack([source.boxes, [10 * group_indices.setdefault(key, len(group_indices)) for key in keys]])

    is_required = np.array([is_same_format or not label.difficult for label in first.labels], bool)
    distances, _ = KDTree(create_points(second)).query(create_points(first)[is_required], p=np.inf)
    return bool((distances <= (SAME_FORMAT_TOLERANCE if is_same_format else CROSS_FORMAT_TOLERANCE)).all())


def _validate_boxes(annotation: Annotation, image: DecodedImage) -> ImageLabels:
    """Clip the boxes to the image, and drop empty and repeated ones."""
    boxes, notes = _convert_to_upright(annotation, image)
    boxes = box_ops.clip(boxes, image.size).astype(np.float32)
    has_area = box_ops.box_sizes(boxes).min(axis=1) > 0
    first_indices: dict[tuple[object, ...], int] = {}
    for index, label in enumerate(annotation.labels):
        key = get_class_key(label.name), label.crowd, *boxes[index].tolist()
        if not has_area[index]:
            notes.append(("boxes dropped because they have no area inside the image", annotation.location))
        elif first_indices.setdefault(key, index) != index:
            notes.append(("boxes dropped because they are given twice", annotation.location))
    keep_indices = list(first_indices.values())
    return ImageLabels(annotation, boxes[keep_indices], [annotation.labels[index] for index in keep_indices], notes)


def _convert_to_upright(annotation: Annotation, image: DecodedImage) -> tuple[Array, list[Note]]:
    """Return the (N, 4) boxes in pixels of the upright image, and notes on what that assumed."""
    boxes = np.array([label.box for label in annotation.labels], np.float64).reshape(-1, 4)
    is_normalized = np.array([label.is_normalized for label in annotation.labels], bool)
    boxes[is_normalized] *= [*image.size, *image.size]
    declared_size = annotation.declared_size

    is_transposed = image.orientation in TRANSPOSED_ORIENTATIONS and image.size[0] != image.size[1]
    if is_transposed and declared_size == image.size[::-1]:  # the size of the stored pixels
        if annotation.is_upright:
            return boxes, []
        if _are_inside(boxes, image.size) and not _are_inside(boxes, declared_size):
            description = "EXIF-rotated images read as labelled upright, because their boxes exceed the declared size"
            return boxes, [(description, annotation.location)]
        return _apply_orientation(boxes, declared_size, image.orientation), []
    if 0 not in declared_size and declared_size != image.size:
        declared, actual = ("{} x {}".format(*size) for size in (declared_size, image.size))
        raise MfcError(
            f"{annotation.location}: the labels are for {declared} pixels but {annotation.image_path.name} has "
            f"{actual}; use the image that was labelled, or correct the size if the boxes fit this one"
        )
    if image.orientation != 1 and not (annotation.is_upright or (is_transposed and declared_size == image.size)):
        description = "EXIF-rotated images read as labelled upright, because the declared size is ambiguous"
        return boxes, [(description, annotation.location)]
    return boxes, []


def _are_inside(boxes: Array, size: Size) -> bool:
    """Return whether all the boxes end inside an image of `size`, with a tolerance of 2% and one pixel."""
    return bool((boxes[:, 2:] <= np.multiply(size, 1.02) + 1).all())


def _apply_orientation(boxes: Array, stored_size: Size, orientation: int) -> Array:
    """Map boxes from the stored pixels of an image of EXIF `orientation` 5 to 8 to the upright image."""
    if orientation in (7, 8):
        boxes = box_ops.flip_boxes(boxes, stored_size[0])
    boxes = boxes[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        boxes = box_ops.flip_boxes(boxes, stored_size[1])
    return boxes


def find_convention_error(annotation_set: AnnotationSet, decoded_sizes: Mapping[Path, Size]) -> str | None:
    """Return an error message if the boxes are clearly not in their format's coordinate convention."""
    rows, locations = [], []
    for annotation in annotation_set.annotations:
        size = annotation.declared_size
        if 0 in size:
            size = decoded_sizes.get(annotation.image_path, size)
        for label in annotation.labels:
            if not label.is_normalized:
                rows.append((*label.box, *size))
                locations.append(annotation.location)
    if not rows:
        return None
    boxes, image_sizes = np.hsplit(np.array(rows, np.float64), [4])
    if abs(boxes).max() <= 2 and box_ops.area(boxes).max() > 0:
        return f"{locations[0]}: the boxes are fractions of the image's size, here and in all labels; expected pixels"

    has_size = image_sizes.min(axis=1) > 0
    if annotation_set.category_ids is None or not has_size.any():
        return None
    boxes, image_sizes = boxes[has_size], image_sizes[has_size]
    last_values = box_ops.box_sizes(boxes)  # the third and fourth values of COCO's bbox
    is_valid_as_xyxy = ((last_values >= boxes[:, :2]) & (last_values <= image_sizes * 1.02 + 1)).all(axis=1)
    is_outside = (boxes[:, 2:] > image_sizes * 1.1).any(axis=1)
    if is_valid_as_xyxy.mean() >= 0.98 and is_outside.mean() >= 0.05:
        location = locations[np.flatnonzero(has_size)[is_outside.argmax()]]
        return f"{location}: the boxes are corners [x0, y0, x1, y1]; COCO's bbox is [x, y, width, height]"
    return None
