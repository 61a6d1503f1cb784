"""Boxes on the host. Each row is (x0, y0, x1, y1) as floats: pixels count from 0, and x1 and y1 are outside."""

from collections.abc import Callable

import numpy as np

from mfc_np.arrays import Array

OFFSET_SCALE = np.array([0.1, 0.1, 0.2, 0.2], np.float32)
"""Typical sizes of the four offsets. Dividing by them gives regression targets of about 1."""

MAX_SCALE_FACTOR = 16.0
"""The most that `decode` enlarges a width or a height. The limit keeps `exp` finite."""


def box_sizes(boxes: Array) -> Array:
    """(N, 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def centers(boxes: Array) -> Array:
    """(N, 2) centres (x, y)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def cxcywh_to_xyxy(points: Array, sizes: Array) -> Array:
    """(N, 4) boxes with these centres and these widths and heights."""
    return np.concatenate([points - sizes / 2, points + sizes / 2], axis=-1)


def area(boxes: Array) -> Array:
    """(N,) areas."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def clip(boxes: Array, size: tuple[int, int]) -> Array:
    """The parts of the boxes that lie inside an image of this (width, height)."""
    return np.clip(boxes, 0, np.array([*size, *size], boxes.dtype))


def flip_boxes(boxes: Array, width: float) -> Array:
    """(N, 4): where the boxes are after an image of this width is flipped left to right."""
    return np.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], axis=1)


def intersection(a: Array, b: Array) -> Array:
    """(N, M) areas that each of N boxes shares with each of M."""
    width = np.minimum(a[:, None, 2], b[:, 2]) - np.maximum(a[:, None, 0], b[:, 0])
    height = np.minimum(a[:, None, 3], b[:, 3]) - np.maximum(a[:, None, 1], b[:, 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: Array, b: Array) -> Array:
    """(N, M) intersection over union (IoU) of each of N boxes with each of M. It is 0 for two empty boxes."""
    intersections = intersection(a, b)
    unions = area(a)[:, None] + area(b) - intersections
    return intersections / np.maximum(unions, 1e-20)


def crowd_iou(boxes: Array, objects: Array, crowd: Array) -> Array:
    """(N, M) `iou` with M objects. For an object that is a `crowd`, it is the fraction of the box inside the object."""
    containment = intersection(boxes, objects) / np.maximum(area(boxes), 1e-20)[:, None]
    return np.where(crowd, containment, iou(boxes, objects))


def encode(boxes: Array, targets: Array) -> Array:
    """(N, 4) offsets that turn each box into its target: the centre's shift in box sizes, and the log of the scale."""
    shift = (centers(targets) - centers(boxes)) / box_sizes(boxes)
    log_scale = np.log(box_sizes(targets) / box_sizes(boxes))
    return np.concatenate([shift, log_scale], axis=-1) / OFFSET_SCALE


def decode(boxes: Array, offsets: Array) -> Array:
    """(N, 4) boxes after (N, 4) regression offsets are applied. It inverts `encode` up to `MAX_SCALE_FACTOR`."""
    offsets = offsets * OFFSET_SCALE
    shift, log_scale = offsets[..., :2], offsets[..., 2:]
    scale = np.exp(np.minimum(log_scale, np.float32(np.log(MAX_SCALE_FACTOR))))
    return cxcywh_to_xyxy(centers(boxes) + shift * box_sizes(boxes), box_sizes(boxes) * scale)


def nms(
    boxes: Array,
    scores: Array,
    threshold: float,
    max_count: int | None = None,
    iou: Callable[[Array, Array], Array] = iou,
) -> Array:
    """The indices of the boxes that non-maximum suppression (NMS) keeps, by decreasing score, and at most `max_count`.

    Keep the highest-scoring box, remove the boxes whose IoU with it is over `threshold`, and repeat with the others.
    `nn.fast.nms.nms` is a faster form with the same result.
    """
    remaining = np.argsort(-scores, kind="stable")
    keep_indices: list[int] = []
    while len(remaining) > 0 and len(keep_indices) != max_count:
        best, others = remaining[0], remaining[1:]
        keep_indices.append(best)
        ious = iou(boxes[[best]], boxes[others])[0]
        remaining = others[ious <= threshold]
    return np.array(keep_indices, np.int64)
