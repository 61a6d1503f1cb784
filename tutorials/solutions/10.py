"""Worked solutions for notebook 10, Sliding windows and regions."""

import numpy as np


def my_histogram(dx, dy):
    lengths = np.sqrt(dx**2 + dy**2)
    # arctan2 takes y first, and gives -180 to 180 degrees. The remainder by 180 joins opposite directions, so that
    # a dark object on a bright background looks like a bright object on a dark one.
    degrees = np.degrees(np.arctan2(dy, dx)) % 180
    # It also turns an angle of exactly 180 degrees into 0, so there is no tenth bin.
    bins = (degrees // 20).astype(int)
    # `histogram[bins] += lengths` would be wrong: NumPy adds only once to an index that is repeated.
    return np.array([lengths[bins == index].sum() for index in range(9)])


def my_hinge_loss(margins, signs):
    # The product is positive if the example is classified correctly, whichever class it has.
    signed_margins = signs * margins
    # An example costs nothing once its signed margin reaches 1. So only the difficult examples shape the template.
    losses = np.maximum(0, 1 - signed_margins)
    return losses.mean()
