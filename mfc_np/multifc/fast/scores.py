"""Equation 1 and the points for all the classes at once, in a time that does not depend on the sizes of the boxes."""

import numpy as np

from mfc_np.arrays import Array
from mfc_np.data.images import Size
from mfc_np.multifc.scores import PLATEAU, POWER, grid_boxes

MAX_RELATIVE_ERROR = 1e-5
"""The windows that `score_maps` omits add up to less than this fraction of the class's best `score ** 5`."""


def score_maps(boxes: Array, window_scores: Array, size: Size, grid: Size, aggregate: str = "sum") -> Array:
    """A faster `scores.score_maps` with the same result, to rounding.

    The fifth power makes most windows negligible beside the best one of their class, so those are omitted.
    """
    x0, y0, x1, y1 = ranges = grid_boxes(boxes, size, grid).T
    has_pixels = ((x1 > x0) & (y1 > y0)).astype(np.float32)
    scores = window_scores.T * has_pixels
    min_scores = scores.max(axis=1, keepdims=True) * (MAX_RELATIVE_ERROR / len(boxes)) ** (1 / POWER)
    selected = np.flatnonzero(scores > min_scores)
    labels = selected // len(boxes)
    values = scores.take(selected).astype(np.float32) ** POWER
    maps = _sum_boxes(ranges, selected - labels * len(boxes), labels, values, grid, len(scores))
    if aggregate == "mean":
        maps /= np.maximum(_sum_boxes(ranges, np.arange(len(boxes)), 0, has_pixels, grid, 1), 1)
    return maps


def _sum_boxes(ranges: Array, indices: Array, labels: Array | int, values: Array, grid: Size, map_count: int) -> Array:
    """(map_count, rows, columns) maps: each value is added to its label's map, in the range `ranges[:, index]`.

    A box adds plus or minus its value at its four corners only. A cumulative sum along each axis then fills it in.
    As a product with a triangular matrix of ones, that sum is faster than `cumsum`.
    """
    columns, rows = grid
    x0, y0, x1, y1 = ranges
    deltas = np.zeros((map_count, rows + 1, columns + 1), np.float32)
    map_offsets = labels * deltas[0].size
    for y, x, add in ((y0, x0, np.add), (y0, x1, np.subtract), (y1, x0, np.subtract), (y1, x1, np.add)):
        add.at(deltas.reshape(-1), (y * (columns + 1) + x).take(indices) + map_offsets, values)
    row_sums = deltas.reshape(-1, columns + 1) @ np.tri(columns, columns + 1, dtype=np.float32).T
    maps = np.tri(rows, rows + 1, dtype=np.float32) @ row_sums.reshape(map_count, rows + 1, columns)
    return maps.clip(0, np.inf, out=maps)


def points(maps: Array, size: Size) -> tuple[Array, Array]:
    """A faster `scores.points` with the same result."""
    class_count, rows, columns = maps.shape
    peak_values = maps.max(axis=(1, 2))
    on_plateau = np.flatnonzero(maps >= PLATEAU * peak_values[:, None, None])
    labels, y, x = np.unravel_index(on_plateau, maps.shape)
    counts = np.bincount(labels, minlength=class_count)
    starts = counts.cumsum() - counts
    distances = sum((axis - (np.add.reduceat(axis, starts) / counts)[labels]) ** 2 for axis in (y, x))
    minima = np.flatnonzero(distances == np.minimum.reduceat(distances, starts)[labels])
    nearest = minima[np.searchsorted(minima, starts)]
    locations = (x[nearest] + 0.5) * size[0] / columns, (y[nearest] + 0.5) * size[1] / rows
    return np.stack(locations, axis=1, dtype=np.float32), peak_values
