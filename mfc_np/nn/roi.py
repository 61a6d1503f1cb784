"""RoI max pooling (Girshick, 2015): a box of any size on a feature map, as a fixed grid of maxima."""

import numpy as np

from mfc_np.arrays import Array, module_of


def compute_bin_edges(starts: Array, ends: Array, output_size: int, cell_count: int) -> tuple[Array, Array]:
    """Two (R, output_size) arrays: each bin's start and stop index, along an axis of `cell_count` cells.

    Each of R regions is split into equal bins. A bin has every cell that it touches, or else the nearest one.
    """
    edges = np.linspace(starts, ends, output_size + 1, axis=1)
    bin_starts = np.floor(edges[:, :-1]).astype(np.int32).clip(0, cell_count - 1)
    bin_stops = np.ceil(edges[:, 1:]).astype(np.int32).clip(bin_starts + 1, cell_count)
    return bin_starts, bin_stops


def roi_pool(feature_map: Array, regions: Array, output_size: int) -> Array:
    """(R, output_size, output_size, C): each channel's maximum in each bin of each region.

    The map is (rows, columns, C). The regions are (R, 4) boxes on the host, measured in cells.
    """
    rows, columns, channels = feature_map.shape
    left, right = compute_bin_edges(regions[:, 0], regions[:, 2], output_size, columns)
    top, bottom = compute_bin_edges(regions[:, 1], regions[:, 3], output_size, rows)
    out = module_of(feature_map).zeros((len(regions), output_size, output_size, channels), feature_map.dtype)
    for region, y, x in np.ndindex(len(regions), output_size, output_size):
        cells = feature_map[top[region, y] : bottom[region, y], left[region, x] : right[region, x]]
        out[region, y, x] = cells.max(axis=(0, 1))
    return out


def roi_pool_backward(grad: Array, feature_map: Array, regions: Array) -> Array:
    """The gradient for the map. Each bin's gradient goes to the cell that has its maximum, or the last such cell."""
    xp = module_of(grad)
    rows, columns, _ = feature_map.shape
    output_size = grad.shape[1]
    left, right = compute_bin_edges(regions[:, 0], regions[:, 2], output_size, columns)
    top, bottom = compute_bin_edges(regions[:, 1], regions[:, 3], output_size, rows)
    cell_indices = xp.arange(rows * columns).reshape(rows, columns, 1)
    grad_map = xp.zeros(feature_map.shape, grad.dtype)
    for region, y, x in np.ndindex(len(regions), output_size, output_size):
        bin_slices = slice(top[region, y], bottom[region, y]), slice(left[region, x], right[region, x])
        is_maximum = feature_map[bin_slices] == feature_map[bin_slices].max(axis=(0, 1))
        argmax_index = (is_maximum * cell_indices[bin_slices]).max(axis=(0, 1))
        grad_map[bin_slices] += (cell_indices[bin_slices] == argmax_index) * grad[region, y, x]
    return grad_map
