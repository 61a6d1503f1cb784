"""Faster forms of `resample` and `resample_backward` for many grids on one map, with the same results to rounding.

A small grid gives a weight of 0 to most of the map. So on the CPU, grids that lie in about the same columns form a
group, and each group reads only the part of the map that lies under it.
"""

from collections.abc import Iterator

import numpy as np

from mfc_np.arrays import Array, with_gpu_form
from mfc_np.features import resampling
from mfc_np.features.resampling import Grids

GROUP_SIZE = 8
"""The number of grids in a group."""


@with_gpu_form(resampling.resample)
def resample(feature_map: Array, grids: Grids) -> Array:
    """The (N, new rows, new columns, C) cells of N grids on a (rows, columns, C) map."""
    shape = (*grids.y_weights.shape[:2], grids.x_weights.shape[1], feature_map.shape[2])
    out = np.empty(shape, feature_map.dtype)
    for grid_indices, map_slices, group_grids in _iter_groups(grids):
        out[grid_indices] = resampling.resample(feature_map[map_slices], group_grids)
    return out


@with_gpu_form(resampling.resample_backward)
def resample_backward(grad: Array, grids: Grids) -> Array:
    """The (rows, columns, C) gradient for the map."""
    grad_map = np.zeros((grids.y_weights.shape[2], grids.x_weights.shape[2], grad.shape[3]), grad.dtype)
    for grid_indices, map_slices, group_grids in _iter_groups(grids):
        grad_map[map_slices] += resampling.resample_backward(grad[grid_indices], group_grids)
    return grad_map


def _iter_groups(grids: Grids) -> Iterator[tuple[Array, tuple[slice, slice], Grids]]:
    """Each group's indices, its (rows, columns) of the map, and its grids on that part of the map."""
    top, bottom = _find_extents(grids.y_weights)
    left, right = _find_extents(grids.x_weights)
    width_class = np.log2(right - left).astype(int)  # the widths in one class differ by less than a factor of 2
    order = np.lexsort((left, width_class))  # by class, and from left to right within each class
    for start in range(0, len(order), GROUP_SIZE):
        grid_indices = order[start : start + GROUP_SIZE]
        rows = slice(top[grid_indices].min(), bottom[grid_indices].max())
        columns = slice(left[grid_indices].min(), right[grid_indices].max())
        yield (
            grid_indices,
            (rows, columns),
            Grids(grids.y_weights[grid_indices, :, rows], grids.x_weights[grid_indices, :, columns]),
        )


def _find_extents(weights: Array) -> tuple[Array, Array]:
    """For (N, new cells, old cells) weights, where the old cells that each grid reads begin and end."""
    is_read = weights.any(axis=1)
    return is_read.argmax(axis=1), is_read.shape[1] - is_read[:, ::-1].argmax(axis=1)
