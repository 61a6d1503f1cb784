"""Comparing many boxes without an N x N matrix: a box is compared only with the boxes near it. On the host."""

from collections.abc import Callable, Iterator

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array

MAX_GROUP_PAIRS = 1 << 16
"""A group with more pairs is split, unless it has at most `MIN_GROUP_ROWS` rows. Its matrices then fit the cache."""

MIN_GROUP_ROWS = 8

NMS_BLOCK_SIZE = 4096

type NmsFunction = Callable[[Array, Array, float], Array]
type IouFunction = Callable[[Array, Array], Array]


def take_boxes(boxes: Array, indices: Array) -> Array:
    """`boxes[indices]` in column-major order. `iou` reads one coordinate at a time, so it is then much faster."""
    return boxes.T.take(indices, axis=1).T


def group_neighbors(a: Array, b: Array) -> Iterator[tuple[Array, Array]]:
    """Groups of (rows, columns): indices into the (N, 4) boxes `a` and the (M, 4) boxes `b`.

    Each box of `a` is in exactly one group, and that group's `columns` include every box of `b` that intersects it.
    A large group is halved along the coordinate that varies most, as in a k-d tree.
    """
    groups = [(np.arange(len(a)), np.arange(len(b)))]
    while groups:
        rows, columns = groups.pop()
        if len(rows) <= MIN_GROUP_ROWS or len(rows) * len(columns) <= MAX_GROUP_PAIRS:
            yield rows, columns
            continue
        axis = np.ptp(a[rows], axis=0).argmax()
        x0, y0, x1, y1 = take_boxes(b, columns).T
        for half in np.array_split(rows[np.argsort(a[rows, axis])], 2):
            left, top = a[half, :2].min(axis=0)
            right, bottom = a[half, 2:].max(axis=0)
            is_apart = (x0 > right) | (y0 > bottom) | (x1 < left) | (y1 < top)
            groups.append((half, columns[~is_apart]))


def blockwise_nms(
    boxes: Array,
    scores: Array,
    threshold: float,
    nms: NmsFunction = box_ops.nms,
    iou: IouFunction = box_ops.iou,
    block_size: int = NMS_BLOCK_SIZE,
) -> Array:
    """The result of `nms(boxes, scores, threshold)`, from calls of `nms` on at most `block_size` boxes.

    NMS runs on the half of the boxes with the higher scores. The boxes that it keeps suppress their neighbours in the
    other half. NMS then runs on the remainder of that half.
    """
    if len(boxes) <= block_size:
        return nms(boxes, scores, threshold)

    def suppress(indices: Array) -> Array:
        return indices[blockwise_nms(boxes[indices], scores[indices], threshold, nms, iou, block_size)]

    high_indices, low_indices = np.array_split(np.argsort(-scores, kind="stable"), 2)
    keep_indices = suppress(high_indices)
    kept_boxes, low_boxes = boxes[keep_indices], boxes[low_indices]
    is_suppressed = np.zeros(len(low_indices), bool)
    for rows, columns in group_neighbors(kept_boxes, low_boxes):
        is_suppressed[columns] |= (iou(kept_boxes[rows], take_boxes(low_boxes, columns)) > threshold).any(axis=0)
    return np.concatenate([keep_indices, suppress(low_indices[~is_suppressed])])
