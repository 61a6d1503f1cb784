"""The exercises about scores, in notebooks 1 and 5."""

import numpy as np
from hypothesis import strategies as st

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.box_geometry import my_iou
from mfc_np.course.exercises.cases import (
    BOXES,
    INCLUSIVE_ENDS,
    SWAPPED_AXES_HINT,
    XYWH_HINT,
    load_notebook_arrays,
    make_floats,
    read_as_xywh,
    swap_xy,
)
from mfc_np.course.running import Case, Function
from mfc_np.multifc.scores import POWER, grid_boxes, score_maps
from mfc_np.nn.fast import nms

SCORES = st.sampled_from([0.5, 1.0, 0.25, 0.75])
LABELS = st.integers(0, 2)


def _make_count_case(detections: list[tuple[float, int]], label: int, conf: float) -> Case:
    scores, labels = zip(*detections, strict=True)
    return make_floats(*scores), np.array(labels), label, conf


@register_exercise(
    notebook=1,
    strategy=st.builds(_make_count_case, st.lists(st.tuples(SCORES, LABELS), min_size=1, max_size=5), LABELS, SCORES),
    examples=[_make_count_case([(1, 2), (0.75, 2), (0.75, 1), (0.5, 2), (0.25, 2)], 2, conf) for conf in (0.75, 0.25)],
    notebook_cases=lambda: [
        (*load_notebook_arrays("detection_scores", "detection_labels"), label, 0.05) for label in (0, 14)
    ],
    mistakes={
        "A score that equals conf counts too.": lambda scores, *rest: my_count_confident(scores - 0.01, *rest),
        "Count only the detections of this class.": lambda scores, _, __, conf: np.sum(scores >= conf),
        "Count only the detections whose score is high enough.": lambda _, labels, label, __: np.sum(labels == label),
        "Use the argument conf, not 0.5.": lambda *case: my_count_confident(*case[:3], 0.5),
    },
)
def my_count_confident(scores: Array, labels: Array, label: int, conf: float) -> int:
    """How many detections have the class `label` and a score of at least `conf`. `scores` and `labels` are (D,)."""
    return labels[scores >= conf].tolist().count(label)


@st.composite
def _draw_map_case(draw: st.DrawFn) -> Case:
    rows, columns = draw(st.integers(1, 4)), draw(st.integers(1, 4))
    boxes, scores = [], []
    for _ in range(draw(st.integers(1, 3))):
        x0, y0 = draw(st.integers(0, columns - 1)), draw(st.integers(0, rows - 1))
        boxes.append((x0, y0, draw(st.integers(x0 + 1, columns)), draw(st.integers(y0 + 1, rows))))
        scores.append(draw(SCORES))
    return np.array(boxes), make_floats(*scores), rows, columns, draw(st.sampled_from(["sum", "mean"]))


_MAP_EXAMPLE = (
    np.array([[0, 0, 3, 1], [1, 0, 2, 3], [1, 2, 4, 3], [2, 1, 2, 3], [0, 0, 2, 2]]),
    make_floats(1, 0.5, 0.75, 1, 0),
    4,
    5,
)


def _list_person_map_cases() -> list[Case]:
    """The astronaut's windows and their scores for "person", on a small grid."""
    boxes, scores = load_notebook_arrays("window_boxes", "window_scores")
    return [(grid_boxes(boxes, (512, 512), (16, 14)), scores, 14, 16, aggregate) for aggregate in ("sum", "mean")]


def _overwrite_scores(boxes: Array, scores: Array, rows: int, columns: int, aggregate: str) -> Array:
    total, count = np.zeros((2, rows, columns))
    for (x0, y0, x1, y1), score in zip(boxes, scores, strict=True):
        total[y0:y1, x0:x1] = score**POWER
        count[y0:y1, x0:x1] += 1
    return total / np.maximum(count, 1) if aggregate == "mean" else total


@register_exercise(
    notebook=5,
    strategy=_draw_map_case(),
    examples=[(*_MAP_EXAMPLE, "sum"), (*_MAP_EXAMPLE, "mean")],
    notebook_cases=_list_person_map_cases,
    mistakes={
        "The fifth power is missing.": lambda boxes, scores, *rest: my_score_map(boxes, scores ** (1 / POWER), *rest),
        "Raise each score to the power before you add.": (
            lambda boxes, scores, *rest: my_score_map(boxes, scores ** (1 / POWER), *rest) ** POWER
        ),
        SWAPPED_AXES_HINT: lambda boxes, *rest: my_score_map(swap_xy(boxes), *rest),
        XYWH_HINT: lambda boxes, *rest: my_score_map(read_as_xywh(boxes), *rest),
        "Column x1 and row y1 are outside the box.": lambda boxes, *rest: my_score_map(boxes + INCLUSIVE_ENDS, *rest),
        'The argument aggregate is not used: this is always the "sum".': lambda *case: my_score_map(*case[:4], "sum"),
        'The argument aggregate is not used: this is always the "mean".': lambda *case: my_score_map(*case[:4], "mean"),
        "The mean is over the boxes that hold the pixel, not over all the boxes.": (
            lambda *case: my_score_map(*case[:4], "sum") / (len(case[0]) if case[4] == "mean" else 1)
        ),
        "A pixel that is in no box should get 0, not 0 / 0.": (
            lambda boxes, scores, *rest: (
                my_score_map(boxes, scores, *rest) / (my_score_map(boxes, scores**0, *rest) if rest[2] == "mean" else 1)
            )
        ),
        "Each box overwrites the boxes before it. Did you write = in place of +=?": _overwrite_scores,
    },
    forbidden_functions=[score_maps],
)
def my_score_map(boxes: Array, scores: Array, rows: int, columns: int, aggregate: str) -> Array:
    """Equation 1 for one class: a (rows, columns) map, from (N, 4) boxes of integers and their (N,) scores.

    A box (x0, y0, x1, y1) holds the pixels with x0 <= x < x1 and y0 <= y < y1. A pixel gets the "sum" or the "mean",
    as `aggregate` says, of score ** 5 over the boxes that hold it. A pixel that is in no box gets 0.
    """
    return score_maps(boxes, scores[:, None], (columns, rows), (columns, rows), aggregate)[0]


@st.composite
def _draw_nms_case(draw: st.DrawFn) -> Case:
    boxes = draw(st.lists(BOXES, min_size=1, max_size=5))
    scores = draw(st.permutations([1, 0.875, 0.75, 0.625, 0.5][: len(boxes)]))
    return np.stack(boxes), make_floats(*scores), draw(st.sampled_from([0.25, 0.125, 0.5])), my_iou


def _suppress_with_removed_boxes(boxes: Array, scores: Array, threshold: float, iou: Function) -> Array:
    order = np.argsort(-scores)
    ious = np.triu(box_ops.iou(boxes[order], boxes[order]), 1)
    return order[ious.max(axis=0, initial=0) <= threshold]


_CHAINED_BOXES = make_floats([4, 0, 10, 2], [0, 0, 6, 2], [2, 0, 8, 2], [20, 0, 22, 2], [20, 0, 22, 2], [0, 0, 5, 2])


@register_exercise(
    notebook=5,
    strategy=_draw_nms_case(),
    examples=[
        (_CHAINED_BOXES, make_floats(0.5, 1, 0.75, 0.875, 0.25, 0.125), 0.25, my_iou),
        (make_floats([0, 0, 2, 1], [0, 0, 1, 1]), make_floats(1, 0.5), 0.5, my_iou),
        (np.empty((0, 4), np.float32), make_floats(), 0.5, my_iou),
        (make_floats([0, 0, 1, 1], [5, 5, 6, 6]), make_floats(0, 0.5), 0.5, my_iou),
    ],
    notebook_cases=lambda: [(*load_notebook_arrays("window_boxes", "window_scores"), 0.35, my_iou)],
    mistakes={
        "Start from the highest score, not the lowest.": lambda boxes, scores, *rest: my_nms(boxes, -scores, *rest),
        "The argument boxes is not sorted by score.": (
            lambda boxes, scores, *rest: my_nms(boxes, -np.arange(len(scores)), *rest)
        ),
        "A box that was removed must not remove others.": _suppress_with_removed_boxes,
        "A box whose IoU equals the threshold stays.": (
            lambda boxes, scores, threshold, iou: my_nms(boxes, scores, threshold - 1e-4, iou)
        ),
        "The indices are right, but the best box must come first.": lambda *case: np.sort(my_nms(*case)),
        "These are positions in the sorted list. Return indices into the argument boxes.": (
            lambda boxes, scores, *rest: np.argsort(np.argsort(-scores))[my_nms(boxes, scores, *rest)]
        ),
        "Return the indices of the boxes, not the boxes.": lambda boxes, *rest: boxes[my_nms(boxes, *rest)],
    },
    forbidden_functions=[box_ops.nms, nms.nms],
)
def my_nms(boxes: Array, scores: Array, threshold: float, iou: Function) -> Array:
    """The indices, best first, of the boxes that non-maximum suppression keeps. A list is accepted too.

    `boxes` is (N, 4) and `scores` is (N,); N may be 0. A box is removed if its IoU with a better box that was kept is
    over `threshold`. `iou(a, b)` is a function like your `my_iou`: it takes two (4,) boxes.
    """
    return box_ops.nms(boxes, scores, threshold)
