"""The parts from which the exercises' cases are built. Hypothesis draws the sizes, and shrinks them."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from mfc_np.arrays import Array
from mfc_np.course.running import Case
from mfc_np.multifc.windows import Windows

NOTEBOOK_ARRAYS_PATH = Path(__file__).with_name("notebook_arrays.npz")
"""Parts of the arrays that the notebooks compute, so that `check` needs no backbone.

`python -m experiments.notebook_arrays` writes the file, and describes each array.
"""


@cache
def load_notebook_array(name: str) -> Array:
    with np.load(NOTEBOOK_ARRAYS_PATH) as arrays:
        return arrays[name]


def load_notebook_arrays(*names: str) -> tuple[Array, ...]:
    return tuple(map(load_notebook_array, names))


def build_strategy(make_case: Callable[..., Case], *ranges: tuple[int, int]) -> st.SearchStrategy[Case]:
    """A strategy that calls `make_case` with an integer from each inclusive (min, max) range."""
    return st.builds(make_case, *(st.integers(*limits) for limits in ranges))


def make_small_arrays(seed: int, *shapes: tuple[int, ...]) -> list[Array]:
    """A float32 array of each shape, with multiples of 0.5 in [-4, 4].

    A student can follow such values by hand, and an array of integers cannot hold them.
    """
    rng = np.random.default_rng(seed)
    return [rng.integers(-8, 9, shape).astype(np.float32) / 2 for shape in shapes]


def make_normal_arrays(*shapes: tuple[int, ...]) -> list[Array]:
    """A float32 array of each shape with seeded normal values, in place of a pretrained layer's weights."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def make_floats(*values: object) -> Array:
    """The values as a float32 array."""
    return np.array(values, np.float32)


def make_window(row: int, column: int, height: int, width: int) -> Windows:
    """One window on level 0."""
    return Windows(*np.array([0, 0, row, column, height, width])[:, None])


def _make_box(x0: int, y0: int, width: int, height: int, unit: float) -> Array:
    return make_floats(x0, y0, x0 + width, y0 + height) * unit


_COORDINATES, _SIZES = st.integers(0, 8), st.integers(1, 9)
BOXES = st.builds(_make_box, _COORDINATES, _COORDINATES, _SIZES, _SIZES, st.sampled_from([1, 0.5]))
"""(4,) boxes on an image of 17 x 17 pixels. Two of them often overlap."""

BOX_ARRAYS = st.lists(BOXES, min_size=1, max_size=4).map(np.stack)

INCLUSIVE_ENDS = make_floats(0, 0, 1, 1)
"""Added to a box, it includes column x1 and row y1."""

SWAPPED_AXES_HINT = "Are the axes swapped? An array's row (y) comes first, but a box and a size have x first."
XYWH_HINT = "A box is (x0, y0, x1, y1): its last two numbers are a corner, not a width and a height."


def read_as_xywh(boxes: Array) -> Array:
    """The boxes that result if (x0, y0, x1, y1) is read as (x, y, width, height)."""
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def swap_xy(boxes: Array) -> Array:
    """The boxes with x and y swapped."""
    return boxes[..., [1, 0, 3, 2]]
