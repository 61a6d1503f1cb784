"""The exercises of notebooks 10 and 11: parts of the other detectors."""

import numpy as np
from hypothesis import strategies as st

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import (
    BOXES,
    SWAPPED_AXES_HINT,
    XYWH_HINT,
    build_strategy,
    load_notebook_array,
    load_notebook_arrays,
    make_floats,
    make_small_arrays,
    read_as_xywh,
    swap_xy,
)
from mfc_np.course.photographs import photo
from mfc_np.course.running import Case, Function

ASTRONAUT_BOX = make_floats(20, 15, 365, 512)


def _build_histogram(degrees: Array, lengths: Array, period: int = 180) -> Array:
    return np.histogram(degrees % period, 9, (0, period), weights=lengths)[0]


def _compute_degrees(dx: Array, dy: Array) -> Array:
    return np.angle(dx + 1j * dy, deg=True)


def _make_gradient_case(rows: int, columns: int, seed: int) -> Case:
    return tuple(make_small_arrays(seed, (rows, columns), (rows, columns)))


def _list_cup_cases() -> list[Case]:
    """One cell of the cup's gradients, and a larger part of them."""
    gray = np.asarray(photo("coffee").crop((130, 0, 530, 400)).resize((144, 144)).convert("L"), np.float32)
    dx = gray[1:-1, 2:] - gray[1:-1, :-2]
    dy = gray[2:, 1:-1] - gray[:-2, 1:-1]
    return [(dx[40:stop, 40:stop], dy[40:stop, 40:stop]) for stop in (48, 80)]


def _keep_last_in_each_bin(dx: Array, dy: Array) -> Array:
    histogram = np.zeros(9)
    histogram[(_compute_degrees(dx, dy) % 180 // 20).astype(int)] += np.hypot(dx, dy)
    return histogram


def _bin_without_wrapping(dx: Array, dy: Array, bin_count: int) -> Array:
    """The histogram if an angle of 180 degrees stays 180, and is counted in the last of `bin_count` bins."""
    degrees = _compute_degrees(dx, dy)
    bins = (np.where(degrees < 0, degrees + 180, degrees) // 20).astype(int).clip(max=bin_count - 1)
    return np.bincount(bins.ravel(), np.hypot(dx, dy).ravel(), minlength=9)


HALF_TURN_HINT = "If dy is 0 and dx is negative, the angle is exactly 180 degrees, which belongs in bin 0."


@register_exercise(
    notebook=10,
    strategy=build_strategy(_make_gradient_case, (1, 3), (1, 3), (0, 9)),
    examples=[
        _make_gradient_case(4, 4, 0),
        (make_floats([-2, 1.5, 0], [0, 0, -1]), make_floats([0, 0, 0], [3, -0.5, -1])),
    ],
    notebook_cases=_list_cup_cases,
    mistakes={
        "Each pixel adds its gradient's length, not 1.": lambda dx, dy: _build_histogram(
            _compute_degrees(dx, dy), np.ones(dx.shape)
        ),
        "The length is a square root.": lambda dx, dy: _build_histogram(_compute_degrees(dx, dy), dx * dx + dy * dy),
        "dx and dy are swapped. Look at the order of arctan2's arguments.": lambda dx, dy: my_histogram(dy, dx),
        "Opposite directions share a bin: the nine bins cover 180 degrees, not 360.": (
            lambda dx, dy: _build_histogram(_compute_degrees(dx, dy), np.hypot(dx, dy), 360)
        ),
        "The opposite of -30 degrees is 150 degrees, not 30.": lambda dx, dy: my_histogram(dx, abs(dy)),
        "Each bin has only its last pixel. Both = and histogram[bins] += lengths do that; np.add.at adds them all.": (
            _keep_last_in_each_bin
        ),
        f"{HALF_TURN_HINT} Yours is in bin 8.": lambda dx, dy: _bin_without_wrapping(dx, dy, 9),
        f"{HALF_TURN_HINT} Yours is in a tenth bin.": lambda dx, dy: _bin_without_wrapping(dx, dy, 10),
        f"{HALF_TURN_HINT} Yours is in no bin.": lambda dx, dy: _bin_without_wrapping(dx, dy, 10)[:9],
    },
    error_hints={HALF_TURN_HINT: "index 9 is out of bounds"},
)
def my_histogram(dx: Array, dy: Array) -> Array:
    """The (9,) histogram of oriented gradients of one cell. `dx` and `dy` are (H, W): each pixel's gradient.

    A pixel adds its gradient's length to one bin. Bin 0 is for angles of 0 to 20 degrees, bin 1 for 20 to 40, and so
    on. The angle is measured from the x axis towards the y axis, and opposite directions share a bin.
    So an angle of exactly 180 degrees is in bin 0.
    """
    return _build_histogram(_compute_degrees(dx, dy), np.hypot(dx, dy))


def _make_hinge_case(count: int, seed: int) -> Case:
    margins, sign_values = make_small_arrays(seed, (count,), (count,))
    return margins / 2, np.where(sign_values > 0, 1, -1)


def _list_person_margin_cases() -> list[Case]:
    """The log odds of the astronaut's windows for "person", with a sign from each window's IoU with her box."""
    boxes, scores = load_notebook_arrays("window_boxes", "window_scores")
    return [(np.log(scores / (1.001 - scores)), np.where(box_ops.iou(boxes, ASTRONAUT_BOX[None])[:, 0] > 0.5, 1, -1))]


@register_exercise(
    notebook=10,
    strategy=build_strategy(_make_hinge_case, (1, 4), (0, 9)),
    examples=[(make_floats(2, 0.5, -1, -3, -0.5, 1.5), np.array([1, 1, 1, -1, -1, -1]))],
    notebook_cases=_list_person_margin_cases,
    mistakes={
        "No example has a negative loss.": lambda margins, signs: np.mean(1 - signs * margins),
        "Return the mean, not the sum.": lambda margins, signs: my_hinge_loss(margins, signs) * len(signs),
        "The signs are not used.": lambda margins, signs: my_hinge_loss(margins, abs(signs)),
        "An example on the correct side still has a loss if its margin is under 1.": (
            lambda margins, signs: my_hinge_loss(margins + signs, signs)
        ),
    },
    forbidden_functions=[nn.hinge],
)
def my_hinge_loss(margins: Array, signs: Array) -> float:
    """The mean hinge loss of N examples. `margins` is the SVM's (N,) outputs, and `signs` is (N,), +1 or -1."""
    return float(nn.hinge(margins.astype(float), signs, np.ones(1), smoothing=1e-9)[0]) / len(signs)


def _make_region_case(output_size: int, height: int, width: int, channel_count: int, seed: int) -> Case:
    values = np.random.default_rng(seed).permutation(height * width * channel_count)
    return (values - 3.5).astype(np.float32).reshape(height, width, channel_count), output_size


def _pool_with_rounding(round_edges: Function, region: Array, output_size: int) -> Array:
    """RoI pooling that rounds the start and the stop of a bin in the same way."""
    y_edges, x_edges = (round_edges(np.linspace(0, size, output_size + 1)).astype(int) for size in region.shape[:2])
    bins = [np.split(rows, x_edges[1:-1], axis=1) for rows in np.split(region, y_edges[1:-1])]
    return np.array([[cells.max(axis=(0, 1)) for cells in row] for row in bins])


ROUNDING_HINT = "A bin has every cell that it touches: round its start down and its end up."


@register_exercise(
    notebook=11,
    strategy=build_strategy(_make_region_case, (1, 3), (1, 5), (1, 5), (1, 2), (0, 3)),
    examples=[_make_region_case(2, 5, 3, 2, 0), _make_region_case(3, 7, 8, 3, 1), _make_region_case(3, 2, 4, 1, 0)],
    notebook_cases=lambda: [(load_notebook_array("shared_map_region"), 5)],
    mistakes={
        "A cell that two bins touch belongs to both, and no cell is left out. Which way do you round?": (
            lambda region, output_size: my_roi_pool(
                region[: len(region) // output_size * output_size, : region.shape[1] // output_size * output_size],
                output_size,
            )
        ),
        "Each channel has a separate maximum.": (
            lambda region, output_size: my_roi_pool(
                np.broadcast_to(region.max(axis=2, keepdims=True), region.shape), output_size
            )
        ),
        "Are the rows and the columns swapped?": lambda *case: my_roi_pool(*case).swapaxes(0, 1),
        "A maximum can be negative. Do you start from 0?": lambda *case: nn.relu(my_roi_pool(*case)),
        f"{ROUNDING_HINT} You round both down.": lambda *case: _pool_with_rounding(np.floor, *case),
        f"{ROUNDING_HINT} You round both up.": lambda *case: _pool_with_rounding(np.ceil, *case),
        f"{ROUNDING_HINT} You round to the nearest.": lambda *case: _pool_with_rounding(np.rint, *case),
    },
    error_hints={f"One of your bins is empty. {ROUNDING_HINT}": "zero-size array"},
    forbidden_functions=[nn.roi_pool],
)
def my_roi_pool(region: Array, output_size: int) -> Array:
    """(output_size, output_size, C): each channel's maximum in each bin of an (h, w, C) region.

    The region is cut into output_size x output_size bins.
    The bins have equal sizes, so their edges may pass through cells. A bin has every cell that is partly inside it.
    """
    return nn.roi_pool(region, np.array([[0.0, 0, region.shape[1], len(region)]]), output_size)[0]


def _is_center_inside_cell(case: Case) -> bool:
    """On the edge between two cells, rounding errors would decide the result of a correct answer."""
    box, width, height, grid_size = case
    return bool((box_ops.centers(box) * grid_size % (width, height)).all())


@register_exercise(
    notebook=11,
    strategy=st.tuples(BOXES, st.sampled_from([17, 19, 31]), st.sampled_from([17, 19, 31]), st.integers(1, 12)).filter(
        _is_center_inside_cell
    ),
    examples=[
        (make_floats(0, 0, 100, 40), 401, 401, 7),
        (make_floats(2, 4, 6, 12), 16, 16, 4),
        (make_floats(250, 10, 390, 280), 401, 307, 12),
    ],
    notebook_cases=lambda: [(ASTRONAUT_BOX, 512, 512, 12)],
    mistakes={
        SWAPPED_AXES_HINT: lambda *case: my_responsible_cell(*case)[::-1],
        "The width goes with x, and the height with y.": (
            lambda box, width, height, grid_size: my_responsible_cell(swap_xy(box), width, height, grid_size)[::-1]
        ),
        "Use the box's centre, not its corner.": lambda box, *rest: my_responsible_cell(np.tile(box[:2], 2), *rest),
        XYWH_HINT: lambda box, *rest: my_responsible_cell(read_as_xywh(box), *rest),
        "Round down, not to the nearest integer.": (
            lambda box, width, height, grid_size: np.rint(box_ops.centers(box) * grid_size / (width, height))[::-1]
        ),
    },
)
def my_responsible_cell(box: Array, width: int, height: int, grid_size: int) -> Array:
    """The integers (row, column) of the cell that holds the centre of a (4,) box.

    A grid of grid_size x grid_size equal cells covers the image, which has this width and height.
    """
    x, y = box_ops.centers(box)
    inner_edges = np.arange(1, grid_size) / grid_size
    return np.array([np.sum(inner_edges * height <= y), np.sum(inner_edges * width <= x)])
