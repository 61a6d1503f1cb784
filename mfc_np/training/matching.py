"""Matching boxes to ground-truth objects, for their training targets."""

from dataclasses import dataclass

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.errors import MfcError

NEGATIVE_IOU_THRESHOLD = 0.3
"""A box whose IoU with an object is below this is a negative for that object."""


def find_best_matches(boxes: Array, objects: Array) -> tuple[Array, Array]:
    """For each of (N, 4) boxes, the index of the object with the highest IoU, and that IoU. Without objects, zeros."""
    if len(objects) == 0:
        return np.zeros(len(boxes), np.int64), np.zeros(len(boxes), np.float32)
    ious = box_ops.iou(objects, np.asfortranarray(boxes))  # `iou` reads one column at a time
    return ious.argmax(axis=0), ious.max(axis=0)


@dataclass(frozen=True)
class BoxMatches:
    """For each of N boxes, the IoU, class and box of its best object. Without objects, `box` is the box itself."""

    iou: Array
    label: Array
    box: Array
    ignore_mask: Array
    """Whether the box overlaps a difficult object or a crowd, so that it must not be labelled as background."""


def match_boxes(boxes: Array, sample: Sample) -> BoxMatches:
    """Match each of (N, 4) boxes on the image to the non-difficult object with the highest IoU."""
    difficult = sample.difficult
    difficult_ious = box_ops.crowd_iou(boxes, sample.boxes[difficult], sample.crowd[difficult])
    ignore_mask = difficult_ious.max(axis=1, initial=0) >= NEGATIVE_IOU_THRESHOLD
    objects, labels = sample.boxes[~difficult], sample.labels[~difficult]
    object_indices, ious = find_best_matches(boxes, objects)
    if len(objects) == 0:
        return BoxMatches(ious, object_indices, boxes, ignore_mask)
    return BoxMatches(ious, labels[object_indices], objects[object_indices], ignore_mask)


def get_class_presence(sample: Sample, class_count: int) -> tuple[Array, Array]:
    """Two (K,) masks: the classes that are present in the image, and the classes whose presence is known.

    The presence of a class with only difficult objects is unknown: it is trained neither as present nor as absent.
    """
    is_present = np.isin(np.arange(class_count), sample.labels[~sample.difficult])
    has_difficult = np.isin(np.arange(class_count), sample.labels[sample.difficult])
    return is_present, is_present | ~has_difficult


def require_objects(dataset: Dataset) -> None:
    """Raise an error if the data set has no trainable object."""
    if not any(sample.has_trainable_objects for sample in dataset.samples):
        object_count = sum(len(sample.boxes) for sample in dataset.samples)
        cause = f"every object is difficult or iscrowd (count: {object_count})" if object_count else "it has no boxes"
        raise MfcError(f"data set has no trainable objects: {cause}")
