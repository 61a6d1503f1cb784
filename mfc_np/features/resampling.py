"""Resampling a feature map by area: each new cell is the mean of the old cells under it."""

from dataclasses import dataclass

import numpy as np

from mfc_np.arrays import Array, module_of, upload


@dataclass(frozen=True)
class Grids:
    """N grids of new cells on one map, as the fraction of each new row or column that lies on each old one."""

    y_weights: Array
    """(N, new rows, old rows)."""
    x_weights: Array
    """(N, new columns, old columns)."""


def compute_area_weights(start: Array, end: Array, new_cell_count: int, old_cell_count: int) -> Array:
    """(N, new cells, old cells) weights along one axis, for N spans from `start` to `end`, measured in old cells.

    The part of a new cell that lies outside the map adds nothing, as if the map were padded with zeros. A new cell
    that is narrower than an old one is widened to one old cell, which makes its mean a linear interpolation.
    """
    step = (end - start)[:, None, None] / new_cell_count
    centers = start[:, None, None] + step * (np.arange(new_cell_count)[:, None] + 0.5)
    width = np.maximum(abs(step), 1)
    old_start = np.arange(old_cell_count)
    overlap = np.minimum(centers + width / 2, old_start + 1) - np.maximum(centers - width / 2, old_start)
    return (np.maximum(overlap, 0) / width).astype(np.float32)


def build_grids(boxes: Array, new_size: tuple[int, int], old_size: tuple[int, ...]) -> Grids:
    """A grid of `new_size` (rows, columns) over each of (N, 4) boxes, which are measured in cells of the old map."""
    x0, y0, x1, y1 = boxes.T
    return Grids(
        compute_area_weights(y0, y1, new_size[0], old_size[0]), compute_area_weights(x0, x1, new_size[1], old_size[1])
    )


def resample(feature_map: Array, grids: Grids) -> Array:
    """The (N, new rows, new columns, C) cells of N grids on a (rows, columns, C) map: one matmul for each axis."""
    y_weights, x_weights = upload([grids.y_weights, grids.x_weights], module_of(feature_map))
    rows, columns, channels = feature_map.shape
    new_rows = y_weights.reshape(-1, rows) @ feature_map.reshape(rows, -1)
    return x_weights[:, None] @ new_rows.reshape(*y_weights.shape[:2], columns, channels)


def resample_backward(grad: Array, grids: Grids) -> Array:
    """The (rows, columns, C) gradient for the map: the same two matmuls, transposed and in the other order."""
    y_weights, x_weights = upload([grids.y_weights, grids.x_weights], module_of(grad))
    rows, columns, channels = y_weights.shape[2], x_weights.shape[2], grad.shape[3]
    grad_rows = x_weights.transpose(0, 2, 1)[:, None] @ grad
    grad_map = y_weights.reshape(-1, rows).T @ grad_rows.reshape(-1, columns * channels)
    return grad_map.reshape(rows, columns, channels)
