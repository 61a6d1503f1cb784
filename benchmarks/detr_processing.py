"""DETR's preprocessing and post-processing, in NumPy. Both frameworks use them."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.data.annotations import match_classes
from mfc_np.data.images import Size
from mfc_np.errors import MfcError
from mfc_np.nn.fast.nms import nms
from mfc_np.result import Result

MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
MIN_SCORE = 0.001
NMS_IOU_THRESHOLD = 0.6
"""DETR needs no NMS, but NMS raises its box AP slightly."""


def map_classes(classes: Sequence[str], coco_classes: Sequence[str]) -> list[int]:
    """Return the index in `coco_classes` of each of `classes`. VOC's names match their COCO synonyms."""
    indices = match_classes(classes, coco_classes)
    if unknown_names := [name for name, index in zip(classes, indices, strict=True) if index is None]:
        raise MfcError(f"DETR has no class {', '.join(unknown_names)}; pass --detr-sizes without values to omit it")
    return indices


def preprocess(image: Image.Image, shorter_side: int) -> Array:
    """Resize `image` to a shorter side of `shorter_side` pixels, and return its normalised (H, W, 3) pixels."""
    size = [round(length * shorter_side / min(image.size)) for length in image.size]
    pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32)
    return (pixels - 255 * MEAN) / (255 * STD)


def postprocess(logits: Array, boxes: Array, size: Size, classes: Sequence[str], coco_indices: list[int]) -> Result:
    """Convert the queries' outputs to a result with `classes`, whose logits are at `coco_indices`.

    A query is a detection of every class, with that class's probability.
    So a van counts as a VOC car even where COCO's "truck" has the highest probability.
    """
    scores = nn.softmax(logits)[:, coco_indices]
    boxes = box_ops.clip(box_ops.cxcywh_to_xyxy(boxes[:, :2], boxes[:, 2:]) * np.tile(np.float32(size), 2), size)
    queries, labels = np.nonzero(scores >= MIN_SCORE)
    class_offsets = 2 * max(size) * labels[:, None]  # boxes of different classes are disjoint, so one NMS is enough
    keep_indices = nms(boxes[queries] + class_offsets, scores[queries, labels], NMS_IOU_THRESHOLD)
    queries, labels = queries[keep_indices], labels[keep_indices]
    class_scores, points = scores.max(axis=0), box_ops.centers(boxes[scores.argmax(axis=0)])
    return Result(
        tuple(classes), size, class_scores, points, class_scores, boxes[queries], scores[queries, labels], labels
    )
