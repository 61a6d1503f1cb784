"""Worked solutions for notebook 7, The ladder. Its last exercise uses the solutions of notebooks 2 to 5."""

import numpy as np


def get_center_and_size(box):
    """A box's centre (x, y) and its (width, height). Offsets are simpler in this form than with corners."""
    return (box[:2] + box[2:]) / 2, box[2:] - box[:2]


def my_encode(box, target):
    center, size = get_center_and_size(box)
    target_center, target_size = get_center_and_size(target)
    # Measured in widths and heights of the box, the shift is the same on every level of the pyramid.
    shift = (target_center - center) / size
    # With the logarithm, doubling and halving are equally large changes, and no offset can give a negative size.
    log_growth = np.log(target_size / size)
    # Typical values are about 0.1 and 0.2. Dividing by these gives the network targets of about 1.
    return np.concatenate([shift / 0.1, log_growth / 0.2])


def my_decode(box, offsets):
    center, size = get_center_and_size(box)
    # Each line undoes one of my_encode's. The shift uses the old size, as it did there.
    new_center = center + 0.1 * offsets[:2] * size
    new_size = size * np.exp(0.2 * offsets[2:])
    return np.concatenate([new_center - new_size / 2, new_center + new_size / 2])
