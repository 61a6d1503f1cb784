"""Average precision (AP), and the tolerances of a true positive."""

import numpy as np

from mfc_np.arrays import Array

POINT_TOLERANCE = 18
"""The maximum distance of a point outside an object's box, in pixels of the original image (Oquab et al., 2015)."""

IOU_THRESHOLD = 0.5
"""The default minimum IoU of a true positive with its object."""

RULES = ("voc", "coco")
RECALL_GRID = np.linspace(0, 1, 101)


def average_precision(scores: Array, is_true_positive: Array, ground_truth_count: int, rules: str = "voc") -> float:
    """Return the area under the precision-recall curve of N predictions, or NaN if `ground_truth_count` is 0.

    VOC's rules, since 2010, use all the points of the curve. COCO's rules use 101 equally spaced recalls.
    """
    if ground_truth_count == 0:
        return float("nan")
    order = np.argsort(-np.asarray(scores), kind="stable")
    is_true_positive = np.asarray(is_true_positive, bool)[order]
    true_positive_counts = np.cumsum(is_true_positive)
    precision = true_positive_counts / np.arange(1, len(order) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]  # the maximum precision at each rank or a later one
    if rules == "coco":
        ranks = np.searchsorted(true_positive_counts / ground_truth_count, RECALL_GRID)
        return float(np.append(envelope, 0)[ranks].mean())  # the precision is 0 above the maximum recall
    return float(envelope[is_true_positive].sum() / ground_truth_count)


def judge_point(point: Array, boxes: Array) -> bool:
    """Return whether an (x, y) `point` is within `POINT_TOLERANCE` of one of (M, 4) `boxes`."""
    is_after_start = point >= boxes[:, :2] - POINT_TOLERANCE
    is_before_end = point <= boxes[:, 2:] + POINT_TOLERANCE
    return bool((is_after_start & is_before_end).all(axis=1).any())
