"""Worked solutions for notebook 1, First localization."""

import numpy as np


def my_box_centers(boxes):
    # The first two columns are the top left corner, and the last two are the bottom right corner.
    top_left = boxes[:, :2]
    bottom_right = boxes[:, 2:]
    # The centre is halfway between them. It can lie between two integers, so we use / and not //.
    return (top_left + bottom_right) / 2


def my_count_confident(scores, labels, label, conf):
    # Each comparison gives a (D,) array of True and False, with one entry for each detection.
    is_of_class = labels == label
    is_confident = scores >= conf
    # & keeps the detections for which both are true.
    return np.count_nonzero(is_of_class & is_confident)
