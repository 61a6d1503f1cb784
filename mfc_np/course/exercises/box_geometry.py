"""The exercises about boxes, in notebooks 1, 3, 7 and 12."""

import numpy as np
from hypothesis import strategies as st

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.baselines.common.selective_search import compute_enclosing_boxes
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import (
    BOX_ARRAYS,
    BOXES,
    INCLUSIVE_ENDS,
    SWAPPED_AXES_HINT,
    XYWH_HINT,
    load_notebook_array,
    load_notebook_arrays,
    make_floats,
    read_as_xywh,
    swap_xy,
)
from mfc_np.course.running import Case


@register_exercise(
    notebook=1,
    strategy=st.tuples(BOX_ARRAYS),
    examples=[(make_floats([0, 0, 10, 21], [5, 4, 8, 9], [1, 2, 3, 8]),)],
    notebook_cases=lambda: [load_notebook_arrays("detection_boxes")],
    mistakes={
        "A centre can lie between two integers. Did you use //?": lambda boxes: box_ops.centers(boxes) // 1,
        "This is half of the box's size. Where does the box start?": lambda boxes: box_ops.box_sizes(boxes) / 2,
        XYWH_HINT: lambda boxes: box_ops.centers(read_as_xywh(boxes)),
        SWAPPED_AXES_HINT: lambda boxes: box_ops.centers(swap_xy(boxes)),
        "Each box should have a row, not a column.": lambda boxes: box_ops.centers(boxes).T,
    },
    forbidden_functions=[box_ops.centers],
)
def my_box_centers(boxes: Array) -> Array:
    """The (D, 2) centres (x, y) of a (D, 4) array of boxes (x0, y0, x1, y1)."""
    return box_ops.centers(boxes)


def _list_box_pairs() -> list[Case]:
    """The astronaut's best detection, with each of several others."""
    best, *others = load_notebook_array("detection_boxes")
    return [(other, best) for other in others[:8]]


def _compute_intersection(a: Array, b: Array) -> float:
    return box_ops.intersection(a[None], b[None]).item()


def _divide_by_union(intersection: float, a: Array, b: Array) -> Array:
    return intersection / (box_ops.area(a) + box_ops.area(b) - intersection)


@register_exercise(
    notebook=3,
    strategy=st.tuples(BOXES, BOXES),
    examples=[
        (make_floats(0, 0, 10, 10), make_floats(5, 2, 20, 14)),
        (make_floats(0, 0, 2, 2), make_floats(5, 5, 8, 9)),
        (make_floats(0, 0, 2, 6), make_floats(5, 1, 8, 9)),
        (make_floats(2, 3, 4, 4), make_floats(1, 1, 8, 9)),
        (make_floats(0.5, 0.25, 1, 1), make_floats(0.75, 0, 1.5, 0.5)),
        (make_floats(1, 2, 3, 5), make_floats(1, 2, 3, 5)),
        (make_floats(0, 0, 2, 2), make_floats(2, 0, 4, 2)),
        (make_floats(-5, -4, -1, 2), make_floats(-3, -6, 2, -1)),
    ],
    notebook_cases=_list_box_pairs,
    mistakes={
        "The sum of the two areas counts the intersection twice.": (
            lambda a, b: _compute_intersection(a, b) / (box_ops.area(a) + box_ops.area(b))
        ),
        "One box's area is used twice.": lambda a, b: _divide_by_union(_compute_intersection(a, b), a, a),
        "The union is the area that the boxes cover, not the rectangle around both.": (
            lambda a, b: _compute_intersection(a, b) / box_ops.area(compute_enclosing_boxes(a, b))
        ),
        "Boxes that are apart share nothing. What is the sign of the shared width and height then?": (
            lambda a, b: _divide_by_union((np.minimum(a, b)[2:] - np.maximum(a, b)[:2]).prod(), a, b)
        ),
        "A negative width and a negative height give a positive product. Limit each one separately.": (
            lambda a, b: _divide_by_union(max(0, (np.minimum(a, b)[2:] - np.maximum(a, b)[:2]).prod()), a, b)
        ),
        "A box's width is x1 - x0, with no + 1.": lambda a, b: my_iou(a + INCLUSIVE_ENDS, b + INCLUSIVE_ENDS),
        XYWH_HINT: lambda a, b: my_iou(read_as_xywh(a), read_as_xywh(b)),
    },
    forbidden_functions=[box_ops.iou],
)
def my_iou(a: Array, b: Array) -> float:
    """The intersection over union of two boxes. Each is a (4,) array (x0, y0, x1, y1), and is not empty."""
    return box_ops.iou(a[None], b[None]).item()


UNSCALED_HINT = "The offsets are measured in units of (0.1, 0.1, 0.2, 0.2)."


@register_exercise(
    notebook=7,
    strategy=st.tuples(BOXES, BOXES),
    examples=[
        (make_floats(10, 20, 50, 40), make_floats(14, 18, 74, 28)),
        (make_floats(0, 0, 0.5, 1.5), make_floats(-3, 0.25, 40, 0.75)),
    ],
    notebook_cases=_list_box_pairs,
    mistakes={
        UNSCALED_HINT: lambda box, target: box_ops.encode(box, target) * box_ops.OFFSET_SCALE,
        "The box and the target are swapped.": lambda box, target: box_ops.encode(target, box),
        "Measure the shift in widths and heights of the box, not of the target.": (
            lambda box, target: box_ops.encode(target, box) * -1
        ),
        "The last two offsets are natural logarithms.": (
            lambda *case: np.append(
                box_ops.encode(*case)[:2],
                np.exp(box_ops.encode(*case)[2:] * box_ops.OFFSET_SCALE[2]) / box_ops.OFFSET_SCALE[2],
            )
        ),
    },
    forbidden_functions=[box_ops.encode],
)
def my_encode(box: Array, target: Array) -> Array:
    """The four offsets that move a (4,) box onto a (4,) target.

    The first two are the shift of the centre in x and y, in widths and heights of the box, divided by 0.1.
    The last two are the natural logarithms of the growth in width and height, divided by 0.2.
    """
    return box_ops.encode(box, target)


@register_exercise(
    notebook=7,
    strategy=st.tuples(BOXES, st.builds(make_floats, *[st.integers(-5, 5)] * 4)),
    examples=[
        (make_floats(10, 20, 50, 40), make_floats(2, -1, 3, -4)),
        (make_floats(0, 0, 0.5, 1.5), make_floats(-25, 0.5, 12, -12)),
    ],
    notebook_cases=lambda: [(box, my_encode(box, target)) for box, target in _list_box_pairs()],
    mistakes={
        UNSCALED_HINT: lambda box, offsets: box_ops.cxcywh_to_xyxy(
            box_ops.centers(box) + offsets[:2] * box_ops.box_sizes(box), box_ops.box_sizes(box) * np.exp(offsets[2:])
        ),
        "The shift is measured in widths and heights of the box, not in pixels.": (
            lambda box, offsets: box_ops.decode(box, offsets / np.append(box_ops.box_sizes(box), [1, 1]))
        ),
        "The shift is measured in widths and heights of the box as it was before it grew.": (
            lambda box, offsets: box_ops.decode(box_ops.decode(box, offsets * [0, 0, 1, 1]), offsets * [1, 1, 0, 0])
        ),
        "Return two corners, not a centre and a size.": (
            lambda *case: np.append(box_ops.centers(box_ops.decode(*case)), box_ops.box_sizes(box_ops.decode(*case)))
        ),
    },
    forbidden_functions=[box_ops.decode],
)
def my_decode(box: Array, offsets: Array) -> Array:
    """The box (x0, y0, x1, y1) that results when (4,) offsets move a (4,) box. It undoes `my_encode`."""
    return box_ops.decode(box, offsets)


@register_exercise(
    notebook=12,
    strategy=st.tuples(BOX_ARRAYS, st.integers(17, 30)),
    examples=[(make_floats([10, 5, 30, 25], [0, 0, 100, 9]), 100), (make_floats([-2.5, 0.25, 12.75, 3]), 10)],
    notebook_cases=lambda: [(load_notebook_array("detection_boxes"), 512)],
    mistakes={
        "After the flip, the left edge is the right edge.": lambda *case: box_ops.flip_boxes(*case)[:, [2, 1, 0, 3]],
        "A box's edges run from 0 to width, not to width - 1.": lambda boxes, width: my_mirror(boxes, width - 1),
        SWAPPED_AXES_HINT: lambda boxes, width: swap_xy(box_ops.flip_boxes(swap_xy(boxes), width)),
    },
    forbidden_functions=[box_ops.flip_boxes],
)
def my_mirror(boxes: Array, width: int) -> Array:
    """The (N, 4) boxes after their image, of this width, is flipped left to right. x0 must stay less than x1."""
    return box_ops.flip_boxes(boxes, width)
