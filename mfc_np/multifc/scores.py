"""From the windows' scores to class scores, score maps and points (paper, section 4.3). On the host."""

import numpy as np

from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.data.images import Size
from mfc_np.features.levels import Level

POWER = 5
PLATEAU = 0.999
"""Pixels within this ratio of a map's highest value form the plateau of its peak."""


def class_scores(window_scores: Array) -> Array:
    """(K,): each class's best score among the (N, K) windows."""
    return window_scores.max(axis=0)


def grid_size(finest: Level, backbone: Architecture) -> Size:
    """The score maps' (columns, rows): 4 pixels for a cell of the finest level, and a longer side of at least 96."""
    max_size = max(96, 4 * max(finest.resized) // backbone.stride)
    columns, rows = (max(1, round(max_size * length / max(finest.original))) for length in finest.original)
    return columns, rows


def grid_boxes(boxes: Array, size: Size, grid: Size) -> Array:
    """(N, 4) integers: for each box on the image, the range of grid pixels whose centres it holds."""
    limits = np.tile(grid, 2)
    on_grid = boxes * limits / np.tile(size, 2)
    return np.ceil(on_grid - 0.5).clip(0, limits).astype(np.int64)


def score_maps(boxes: Array, window_scores: Array, size: Size, grid: Size, aggregate: str = "sum") -> Array:
    """Equation 1: (K, rows, columns) maps over an image of `size`, on a `grid` of (columns, rows).

    A pixel gets the sum of `score ** 5` over the (N, 4) boxes that hold its centre. "mean" divides that by the number
    of those boxes, as the paper does.
    """
    columns, rows = grid
    total = np.zeros((rows, columns, window_scores.shape[1]))
    count = np.zeros((rows, columns, 1))
    for (x0, y0, x1, y1), scores in zip(grid_boxes(boxes, size, grid), window_scores, strict=True):
        total[y0:y1, x0:x1] += scores.astype(np.float64) ** POWER
        count[y0:y1, x0:x1] += 1
    if aggregate == "mean":
        total /= np.maximum(count, 1)
    return total.transpose(2, 0, 1).astype(np.float32, order="C")


def points(maps: Array, size: Size) -> tuple[Array, Array]:
    """Each map's peak: its (K, 2) location as (x, y) in the image, and its (K,) value.

    The peak of a sum of boxes is a plateau. The location is the pixel of the plateau that is nearest to its centre.
    """
    _, rows, columns = maps.shape
    peak_values = maps.max(axis=(1, 2))
    locations = np.empty((len(maps), 2), np.float32)
    for index, score_map in enumerate(maps):
        plateau = np.argwhere(score_map >= PLATEAU * peak_values[index])
        distances = ((plateau - plateau.mean(axis=0)) ** 2).sum(axis=1)
        row, column = plateau[distances.argmin()]
        locations[index] = (column + 0.5) * size[0] / columns, (row + 0.5) * size[1] / rows
    return locations, peak_values
