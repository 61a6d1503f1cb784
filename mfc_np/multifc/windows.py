"""Sub-windows of the feature maps, and the boxes they stand for (paper, section 3.1).

Shapes are (height, width) here; the paper writes the width first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.features.levels import Level

type Shape = tuple[int, int]


@dataclass(frozen=True)
class Windows:
    """Parallel (N,) arrays: each window's map, the index of its shape, its first cell, and its size in cells."""

    level: Array
    shape: Array
    row: Array
    column: Array
    height: Array
    width: Array

    def __len__(self) -> int:
        return len(self.level)

    def __getitem__(self, selection: Array | slice) -> "Windows":
        return Windows(*(getattr(self, field.name)[selection] for field in fields(self)))


def window_shapes(blob: int) -> list[Shape]:
    """The paper's nine shapes, from 4x4 to 6x6 for a blob of 6x6 cells."""
    lengths = range(blob - 2, blob + 1)
    return [(height, width) for height in lengths for width in lengths]


def sub_windows(map_sizes: Sequence[tuple[int, ...]], blob: int, shapes: Sequence[Shape] | None = None) -> Windows:
    """Every window of every (rows, columns) map, ordered by shape, then map, then row, then column.

    The default `shapes` are the paper's nine for this `blob` size.
    """
    tables = []
    for shape, (height, width) in enumerate(shapes or window_shapes(blob)):
        for level, (rows, columns) in enumerate(map_sizes):
            position_counts = max(rows - height + 1, 0), max(columns - width + 1, 0)
            first_cells = np.indices(position_counts).reshape(2, -1)
            table = np.repeat([[level], [shape], [0], [0], [height], [width]], first_cells.shape[1], axis=1)
            table[2:4] = first_cells
            tables.append(table)
    return Windows(*np.concatenate(tables, axis=1))


def windows_of(levels: Sequence[Level], backbone: Architecture, shapes: Sequence[Shape] | None = None) -> Windows:
    """The `sub_windows` of the maps that these levels will give."""
    return sub_windows([level.map_size(backbone) for level in levels], backbone.blob, shapes)


def canvas_boxes(windows: Windows, backbone: Architecture) -> Array:
    """(N, 4) boxes on the canvas of each window's level. A full blob covers the whole of the first level.

    This is a convention about centres and steps: a cell's receptive field is far wider than the stride.
    """
    x0 = backbone.stride * windows.column
    y0 = backbone.stride * windows.row
    x1 = x0 + backbone.stride * windows.width + backbone.extra
    y1 = y0 + backbone.stride * windows.height + backbone.extra
    return np.array([x0, y0, x1, y1], np.float32).T


def reach_edges(on_canvas: Array, windows: Windows, levels: Sequence[Level], backbone: Architecture) -> Array:
    """The (N, 4) `canvas_boxes`, with those in a map's last column or row extended to the edge of their canvas.

    A square canvas has a few pixels after its last cell: 9 of AlexNet's 908. Only the first level's few windows would
    hold that strip, and Equation 1's mean would be highest there.
    """
    canvas = np.array([level.canvas for level in levels], np.float32)[windows.level]
    far_corners = on_canvas[:, 2:]
    is_last = canvas - far_corners < backbone.stride
    return np.concatenate([on_canvas[:, :2], np.where(is_last, canvas, far_corners)], axis=1)


def image_boxes(windows: Windows, levels: Sequence[Level], on_canvas: Array) -> Array:
    """(N, 4) boxes, moved from each window's canvas to the original image. They may reach past the image's edge."""
    on_image = np.empty_like(on_canvas)
    for index, level in enumerate(levels):
        level_mask = windows.level == index
        on_image[level_mask] = level.to_image(on_canvas[level_mask])
    return on_image
