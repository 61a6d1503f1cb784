"""Anchors: boxes of several sizes and aspect ratios around each cell of a map, and their targets. Host arrays."""

from functools import lru_cache
from itertools import product

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.training.matching import NEGATIVE_IOU_THRESHOLD, find_best_matches

SIZES = (3, 6, 12, 24)
"""In cells of the shared map."""

RATIOS = (1 / 2, 1, 2)
"""Width divided by height."""

ANCHORS_PER_CELL = len(SIZES) * len(RATIOS)
POSITIVE_IOU = 0.7


@lru_cache(64)
def anchors(row_count: int, column_count: int) -> Array:
    """Return (N, 4) anchors in cells, in the order of a flattened (row_count, column_count, ANCHORS_PER_CELL) array."""
    box_sizes = np.array([(size * ratio**0.5, size / ratio**0.5) for size, ratio in product(SIZES, RATIOS)])
    y, x = np.indices((row_count, column_count)).reshape(2, -1)
    centers = np.stack([x, y], axis=1) + 0.5
    boxes = box_ops.cxcywh_to_xyxy(centers[:, None], box_sizes).reshape(-1, 4).astype(np.float32)
    boxes.flags.writeable = False  # the cache returns this same array to every caller
    return boxes


def anchor_targets(anchor_boxes: Array, object_boxes: Array) -> tuple[Array, Array, Array]:
    """Return the (N,) positive mask, the (N,) negative mask and the (N, 4) target offsets of (N, 4) `anchor_boxes`.

    An anchor is positive if its IoU with an object is over 0.7.
    Each object's anchor of highest IoU is also positive, so that every object has one.
    """
    object_indices, ious = find_best_matches(anchor_boxes, object_boxes)
    is_positive = ious > POSITIVE_IOU
    best_anchor_indices, _ = find_best_matches(object_boxes, anchor_boxes)
    is_positive[best_anchor_indices] = True
    object_indices[best_anchor_indices] = np.arange(len(object_boxes))
    is_negative = ~is_positive & (ious < NEGATIVE_IOU_THRESHOLD)

    offsets = np.zeros_like(anchor_boxes)
    offsets[is_positive] = box_ops.encode(anchor_boxes[is_positive], object_boxes[object_indices[is_positive]])
    return is_positive, is_negative, offsets
