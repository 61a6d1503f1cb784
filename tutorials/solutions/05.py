"""Worked solutions for notebook 5, From scores to a location."""

import numpy as np


def my_score_map(boxes, scores, rows, columns, aggregate):
    total = np.zeros((rows, columns))
    count = np.zeros((rows, columns))
    # Equation 1 is written for one pixel. It is quicker to take one box at a time and add to all of its pixels.
    for (x0, y0, x1, y1), score in zip(boxes, scores, strict=True):
        # An array's first index is the row, which is y. A slice leaves out its end, as a box does.
        total[y0:y1, x0:x1] += score**5
        count[y0:y1, x0:x1] += 1
    if aggregate == "sum":
        return total
    # Where the count is 0 the total is 0 too, so dividing by 1 there gives 0.
    return total / np.maximum(count, 1)


def my_nms(boxes, scores, threshold, iou):
    keep_indices = []
    # argsort sorts upwards, so we sort the negated scores. It returns indices into the original arrays.
    for index in np.argsort(-scores):
        # We compare only with the boxes that were kept. A removed box was a duplicate, and removes nothing.
        is_duplicate = any(iou(boxes[index], boxes[keep_index]) > threshold for keep_index in keep_indices)
        if not is_duplicate:
            keep_indices.append(index)
    return keep_indices
