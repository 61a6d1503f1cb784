"""A faster `boxes.nms` with the same result."""

import numpy as np

from mfc_np.arrays import Array
from mfc_np.boxes import iou
from mfc_np.neighbors import blockwise_nms, take_boxes

BLOCK_SIZE = 64
BITS = 1 << np.arange(BLOCK_SIZE, dtype=np.uint64)

MAX_DENSE_BOXES = 2048
"""Among more boxes than this, each is compared only with its neighbours."""


def nms(boxes: Array, scores: Array, threshold: float, max_count: int | None = None) -> Array:
    """The indices of the boxes that non-maximum suppression keeps, by decreasing score, and at most `max_count`."""
    if max_count is not None and max_count <= MAX_DENSE_BOXES:  # stopping early is then faster
        return _dense_nms(boxes, scores, threshold, max_count)
    return blockwise_nms(boxes, scores, threshold, _dense_nms, block_size=MAX_DENSE_BOXES)[:max_count]


def _dense_nms(boxes: Array, scores: Array, threshold: float, max_count: int | None = None) -> Array:
    """NMS runs on the `BLOCK_SIZE` best boxes first. Those that it keeps then suppress the others in one operation."""
    remaining = np.argsort(-scores, kind="stable")
    keep_indices = np.empty(0, np.int64)
    while len(remaining) and (max_count is None or len(keep_indices) < max_count):
        block, others = remaining[:BLOCK_SIZE], remaining[BLOCK_SIZE:]
        block = block[_find_kept_indices(take_boxes(boxes, block), threshold)]
        keep_indices = np.concatenate([keep_indices, block])
        if len(others) > 0:
            others = others[iou(boxes[block], take_boxes(boxes, others)).max(axis=0) <= threshold]
        remaining = others
    return keep_indices[:max_count]


def _find_kept_indices(boxes: Array, threshold: float) -> list[int]:
    """The indices that NMS keeps among at most 64 boxes that are sorted by decreasing score.

    A set of boxes is a Python integer with one bit for each box, so the loop makes no NumPy call.
    """
    overlap_sets = (~(iou(boxes, boxes) <= threshold) @ BITS[: len(boxes)]).tolist()
    keep_indices, suppressed_set = [], 0
    for index, overlap_set in enumerate(overlap_sets):
        if not suppressed_set >> index & 1:
            keep_indices.append(index)
            suppressed_set |= overlap_set
    return keep_indices
