"""The exercises about windows, in notebooks 3 and 12."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import (
    BOXES,
    SWAPPED_AXES_HINT,
    XYWH_HINT,
    build_strategy,
    make_floats,
    make_window,
    swap_xy,
)
from mfc_np.course.running import Case
from mfc_np.data.images import Size
from mfc_np.features.levels import Level
from mfc_np.multifc.pyramid import plan_pyramid
from mfc_np.multifc.windows import canvas_boxes, sub_windows, windows_of


@register_exercise(
    notebook=3,
    strategy=build_strategy(lambda h, w, rows, columns: (h + rows, w + columns, h, w), (1, 6), (1, 6), (0, 4), (0, 4)),
    examples=[(6, 6, 6, 6), (13, 13, 4, 6), (7, 9, 5, 4)],
    notebook_cases=lambda: [(27, 27, 4, 5), (13, 13, 6, 6), (6, 6, 4, 4)],
    mistakes={
        "The last position is missing: a window may touch the map's edge.": (
            lambda rows, columns, height, width: my_window_places(rows - 1, columns - 1, height, width)
        ),
        "The whole window must lie inside the map.": lambda rows, columns, *_: my_window_places(rows, columns, 1, 1),
        "The height goes with the rows, and the width with the columns.": (
            lambda rows, columns, height, width: my_window_places(rows, columns, width, height)
        ),
        "Each position is (row, column), not (column, row).": lambda *case: my_window_places(*case)[:, ::-1],
        "The positions are right, but not their order: finish each row before the next.": (
            lambda rows, columns, height, width: my_window_places(columns, rows, width, height)[:, ::-1]
        ),
    },
    forbidden_functions=[sub_windows],
)
def my_window_places(rows: int, columns: int, height: int, width: int) -> Array:
    """(N, 2) integers: the top left cell, (row, column), of every height x width window on a rows x columns map.

    The order is row by row: (0, 0), (0, 1), and so on. A list of pairs is accepted too.
    """
    windows = sub_windows([(rows, columns)], ALEXNET.blob, [(height, width)])
    return np.stack([windows.row, windows.column], axis=1)


def _compute_window_box(row: int, column: int, height: int, width: int, *, extra: int = ALEXNET.extra) -> Array:
    backbone = replace(ALEXNET, input_size=ALEXNET.stride * ALEXNET.blob + extra)
    return canvas_boxes(make_window(row, column, height, width), backbone)[0]


@register_exercise(
    notebook=3,
    strategy=build_strategy(lambda *case: case, (0, 21), (0, 21), (1, 6), (1, 6)),
    examples=[(0, 0, 6, 6), (2, 5, 4, 6)],
    notebook_cases=lambda: [(23, 22, 4, 5), (0, 21, 6, 6), (9, 0, 4, 4)],
    mistakes={
        "The 35 extra pixels are missing. A window of 6 x 6 cells covers a whole canvas of 227 pixels.": (
            lambda *case: _compute_window_box(*case, extra=0)
        ),
        SWAPPED_AXES_HINT: lambda *case: swap_xy(_compute_window_box(*case)),
        "The height goes with the row, and the width with the column.": (
            lambda row, column, height, width: _compute_window_box(row, column, width, height)
        ),
        "The 35 extra pixels make the box larger. They do not move it.": (
            lambda *case: _compute_window_box(*case, extra=0) + ALEXNET.extra
        ),
        XYWH_HINT: lambda *case: np.append(
            _compute_window_box(*case)[:2], box_ops.box_sizes(_compute_window_box(*case))
        ),
    },
    forbidden_functions=[canvas_boxes],
)
def my_window_box(row: int, column: int, height: int, width: int) -> Array:
    """The box (x0, y0, x1, y1) on the canvas for a window of height x width cells that starts at (row, column).

    The backbone is AlexNet: its stride is 32 pixels and its `extra` is 35.
    """
    return _compute_window_box(row, column, height, width)


def _make_image_box_case(box: Array, corner: Size, resized: Size, scale: Size) -> Case:
    return box, corner, resized, (resized[0] * scale[0], resized[1] * scale[1])


def _sample_pairs(*values: int) -> st.SearchStrategy[Size]:
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


def _list_cat_window_cases() -> list[Case]:
    """Some windows of the cat's pyramid, among them windows that lie partly on the padding."""
    levels = plan_pyramid((451, 300), ALEXNET, 3, square=True)
    windows = windows_of(levels, ALEXNET)[::500]
    pairs = zip(canvas_boxes(windows, ALEXNET), (levels[index] for index in windows.level), strict=True)
    return [(box, level.corner, level.resized, level.original) for box, level in pairs]


@register_exercise(
    notebook=3,
    strategy=st.builds(
        _make_image_box_case, BOXES, _sample_pairs(0, 1, 5), _sample_pairs(10, 20), _sample_pairs(1, 2, 3)
    ),
    examples=[
        (make_floats(32, 64, 195, 227), (0, 38), (227, 151), (451, 300)),
        (make_floats(1, 2, 5, 9), (3, 1), (4, 8), (8, 24)),
    ],
    notebook_cases=_list_cat_window_cases,
    mistakes={
        "The image does not start at the canvas's corner.": lambda box, _, *sizes: my_image_box(box, (0, 0), *sizes),
        "The corner moves the box in the wrong direction.": (
            lambda box, corner, *sizes: my_image_box(box + np.tile(corner, 2), (0, 0), *sizes)
        ),
        "The scale factor is inverted: go from the resized image to the original.": (
            lambda box, corner, resized, original: my_image_box(box, corner, original, resized)
        ),
        "The corner is in the canvas's pixels. Which comes first, the shift or the scaling?": (
            lambda box, corner, *sizes: my_image_box(box, (0, 0), *sizes) - np.tile(corner, 2)
        ),
        "x and y have separate scale factors, because the resized width and height were rounded.": (
            lambda box, corner, resized, original: my_image_box(box, corner, resized[:1] * 2, original[:1] * 2)
        ),
        SWAPPED_AXES_HINT: lambda box, *rest: swap_xy(my_image_box(swap_xy(box), *rest)),
    },
    forbidden_functions=[Level.to_image],
)
def my_image_box(box: Array, corner: Size, resized: Size, original: Size) -> Array:
    """A (4,) box on a canvas, in pixels of the original image. It may reach past the image's edge.

    The image was resized from `original` to `resized`, both (width, height), and starts on the canvas at `corner`,
    (x, y).
    """
    canvas = resized[0] + 2 * corner[0], resized[1] + 2 * corner[1]
    return Level(original, resized, canvas).to_image(box[None])[0]


@register_exercise(
    notebook=12,
    strategy=build_strategy(
        lambda window_size, margin, cell: (cell % (window_size + margin), window_size + margin, window_size),
        (1, 6),
        (0, 8),
        (0, 13),
    ),
    examples=[(0, 13, 4), (6, 13, 4), (12, 13, 6), (3, 6, 6), (3, 7, 5)],
    notebook_cases=lambda: [(cell, 27, 5) for cell in (0, 3, 13, 23, 26)],
    mistakes={
        "Fewer windows cover a cell that is near an edge.": lambda cell, map_size, window_size: window_size,
        "The far edge limits the windows too.": lambda cell, map_size, window_size: my_windows_over(
            cell, map_size + window_size, window_size
        ),
        "On a small map, both edges limit the windows at once. How many windows are there in all?": (
            lambda cell, map_size, window_size: min(cell + 1, map_size - cell, window_size)
        ),
    },
)
def my_windows_over(cell: int, map_size: int, window_size: int) -> int:
    """In one dimension: how many windows of `window_size` cells, on a map of `map_size` cells, cover index `cell`."""
    return int(np.convolve(np.ones(map_size - window_size + 1), np.ones(window_size))[cell])
