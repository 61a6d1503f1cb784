"""Labelling a crowded level without comparing every window with every object."""

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.multifc.labels import BACKGROUND, LabelFunction, Labels

BLOCK_SIZE = 256
"""The width and height of a block of window positions, in pixels of the canvas."""

MIN_PAIR_COUNT = 100_000
"""With fewer pairs of a window and an object, one call is faster than a call for each block."""


def label_in_blocks(
    label_function: LabelFunction, windows: Array, objects: Array, ignored: Array, min_overlap: float = 0
) -> Labels:
    """`label_function(windows, objects, ignored)`, for a rule in which only intersecting boxes affect a window.

    Each block of neighbouring windows is compared only with the boxes that intersect it. Objects that cannot cover
    more than the fraction `min_overlap` of a window are omitted, so a `max_overlap` up to that value may be too low.
    """
    if len(windows) * (len(objects) + len(ignored)) < MIN_PAIR_COUNT:
        return label_function(windows, objects, ignored)
    columns, rows = (windows[:, :2] // BLOCK_SIZE).astype(np.int64).T
    block_indices = rows * (np.ptp(columns) + 1) + columns
    min_intersection = min_overlap * box_ops.area(windows).min()
    order = np.argsort(block_indices, kind="stable")
    match = np.full(len(windows), BACKGROUND)
    probabilities, overlaps = np.zeros((2, len(windows)), np.float32)
    for indices in np.split(order, np.flatnonzero(np.diff(block_indices[order])) + 1):
        block = windows[indices]
        bounds = np.concatenate([block[:, :2].min(axis=0), block[:, 2:].max(axis=0)])[None]
        object_indices = np.flatnonzero(box_ops.intersection(bounds, objects)[0] > min_intersection)
        labels = label_function(block, objects[object_indices], ignored[box_ops.intersection(bounds, ignored)[0] > 0])
        is_matched = labels.match >= 0
        match[indices] = labels.match
        match[indices[is_matched]] = object_indices[labels.match[is_matched]]
        probabilities[indices], overlaps[indices] = labels.target_probability, labels.max_overlap
    return Labels(match, probabilities, overlaps)
