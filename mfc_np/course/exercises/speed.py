"""The exercises of notebook 9: doing less arithmetic."""

import numpy as np

from mfc_np.arrays import Array
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import build_strategy, make_normal_arrays, make_small_arrays


@register_exercise(
    notebook=9,
    strategy=build_strategy(lambda width, seed: tuple(make_small_arrays(seed, (3, 3, width))), (1, 2), (0, 9)),
    examples=[tuple(make_small_arrays(0, (3, 3, 3)))],
    notebook_cases=lambda: [tuple(make_normal_arrays((3, 3, 512)))],
    mistakes={
        "A window contains the parts of the smaller widths too.": lambda parts: parts.cumsum(axis=0),
        "A window contains the parts of the smaller heights too.": lambda parts: parts.cumsum(axis=1),
        "The parts are added row by row. A window contains only the parts that are no higher and no wider.": (
            lambda parts: parts.reshape(9, -1).cumsum(axis=0).reshape(parts.shape)
        ),
    },
)
def my_nested_sums(parts: Array) -> Array:
    """(3, 3, F): entry [h, w] is the sum of `parts[i, j]` over all i <= h and j <= w. `parts` is (3, 3, F)."""
    lower_triangle = np.tri(3)
    return np.einsum("hi,wj,ijf->hwf", lower_triangle, lower_triangle, parts)


def _count_reads_per_input(tile: int, kernel: int) -> float:
    reads = [(y + u, x + v) for y, x, u, v in np.ndindex(tile, tile, kernel, kernel)]
    return len(reads) / len(set(reads))


@register_exercise(
    notebook=9,
    strategy=build_strategy(lambda *case: case, (1, 8), (2, 5)),
    examples=[(4, 3), (2, 3), (4, 5)],
    notebook_cases=lambda: [(tile, 3) for tile in (2, 4, 6)],
    mistakes={
        "This is the saving in one dimension. The tile and the kernel have two.": (
            lambda *case: _count_reads_per_input(*case) ** 0.5
        ),
        "The ratio is inverted.": lambda tile, kernel: 1 / _count_reads_per_input(tile, kernel),
        "Count the inputs again: how many does a tile of one output need?": (
            lambda tile, kernel: (tile * kernel / (tile + kernel)) ** 2
        ),
    },
)
def my_winograd_saving(tile: int, kernel: int) -> float:
    """The plain convolution's multiplications divided by Winograd's, without the transforms.

    The output is tile x tile cells, and the filter is kernel x kernel. Winograd needs one multiplication for each
    input cell that the tile depends on.
    """
    return _count_reads_per_input(tile, kernel)
