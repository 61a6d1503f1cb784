"""Worked solutions for notebook 11, One shared map."""

import math

import numpy as np


def get_bin_slice(bin_index, output_size, cell_count):
    """The slice of the cells that one of `output_size` equal bins touches."""
    # Rounding the start down and the end up includes the cells that are only partly inside. So no bin is empty,
    # even if there are fewer cells than bins.
    return slice(
        math.floor(bin_index * cell_count / output_size), math.ceil((bin_index + 1) * cell_count / output_size)
    )


def my_roi_pool(region, output_size):
    height, width, channel_count = region.shape
    out = np.empty((output_size, output_size, channel_count), region.dtype)
    for i in range(output_size):
        for j in range(output_size):
            cells = region[get_bin_slice(i, output_size, height), get_bin_slice(j, output_size, width)]
            # As in max pooling, each channel has a separate maximum.
            out[i, j] = cells.max(axis=(0, 1))
    return out


def my_responsible_cell(box, width, height, grid_size):
    x = (box[0] + box[2]) / 2
    y = (box[1] + box[3]) / 2
    # y / height is a fraction of the image, and times `grid_size` it is measured in cells.
    # Cell 2 covers 2 up to 3, so we round down. The row comes from y.
    return int(y / height * grid_size), int(x / width * grid_size)
