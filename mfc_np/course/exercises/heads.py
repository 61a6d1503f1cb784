"""The exercises of notebook 4: from a window's cells to its probabilities."""

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import (
    build_strategy,
    load_notebook_array,
    load_notebook_arrays,
    make_floats,
    make_small_arrays,
    make_window,
)
from mfc_np.course.running import Case
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.experts import EXPERT_WEIGHT_NAMES, expert
from mfc_np.nn.activations import log_softmax


def _make_blob_case(height: int, width: int, row: int, column: int, channel_count: int, margin: int) -> Case:
    shape = row + height + margin, column + width + margin, channel_count
    feature_map = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 0.5  # no cell looks like padding
    return feature_map, row, column, height, width


def _move_window(case: Case, top: int, left: int) -> Array:
    """The blob with the window's first cell at (top, left)."""
    blob = my_blob(*case)
    return np.roll(blob, np.subtract((top, left), np.argwhere(blob)[0, :2]), axis=(0, 1))


@register_exercise(
    notebook=4,
    strategy=build_strategy(_make_blob_case, (4, 6), (4, 6), (0, 2), (0, 2), (1, 2), (0, 1)),
    examples=[
        _make_blob_case(5, 4, 1, 2, 2, 2),
        _make_blob_case(6, 5, 2, 0, 3, 2),
        (-_make_blob_case(4, 6, 0, 0, 1, 0)[0], 0, 0, 4, 6),
    ],
    notebook_cases=lambda: [(load_notebook_array("feature_map"), *cells) for cells in [(1, 3, 5, 4), (2, 2, 6, 6)]],
    mistakes={
        "The window belongs in the middle of the blob, not in its corner.": lambda *case: _move_window(case, 0, 0),
        "With a size of 5, the zeros come after the window, not before it.": (
            lambda *case: _move_window(case, case[3] < ALEXNET.blob, case[4] < ALEXNET.blob)
        ),
        "Are the axes swapped? The row comes first, and then the column.": (
            lambda feature_map, row, column, *size: my_blob(feature_map, column, row, *size)
        ),
        "The window starts at (row, column) on the map.": lambda cells, row, column, *size: my_blob(cells, 0, 0, *size),
    },
    forbidden_functions=[blobs],
)
def my_blob(feature_map: Array, row: int, column: int, height: int, width: int) -> Array:
    """The (6, 6, C) blob of a window on an (H, W, C) map: the window's cells in the middle, with zeros around them.

    If there is only one row or column of zeros, it is the last one.
    """
    return blobs([feature_map], make_window(row, column, height, width), ALEXNET.blob)[0]


def _make_expert_case(window_count: int, input_width: int, hidden_width: int, output_width: int, seed: int) -> Case:
    fc_a_shapes = (input_width, hidden_width), (hidden_width,)
    fc_b_shapes = (hidden_width, output_width), (output_width,)
    return tuple(make_small_arrays(seed, (window_count, input_width), *fc_a_shapes, *fc_b_shapes))


@register_exercise(
    notebook=4,
    strategy=build_strategy(_make_expert_case, (1, 3), (1, 3), (1, 3), (1, 3), (0, 9)),
    examples=[_make_expert_case(2, 3, 4, 5, 0), _make_expert_case(3, 3, 3, 3, 1)],
    notebook_cases=lambda: [load_notebook_arrays("neck_outputs", *EXPERT_WEIGHT_NAMES)],
    mistakes={
        "The ReLU between the two layers is missing.": (
            lambda x, *arrays: expert(x, dict(zip(EXPERT_WEIGHT_NAMES, arrays, strict=True)), relu=lambda z: z)[0]
        ),
        "Logits can be negative: there is no ReLU after fcB.": lambda *case: nn.relu(my_expert(*case)),
        "Return the logits. Softmax is a later stage.": lambda *case: nn.softmax(my_expert(*case)),
        "fcA's bias is missing.": lambda x, weight_a, bias_a, *rest: my_expert(x, weight_a, 0 * bias_a, *rest),
        "fcB's bias is missing.": lambda *case: my_expert(*case) - case[4],
    },
    forbidden_functions=[expert],
)
def my_expert(x: Array, weight_a: Array, bias_a: Array, weight_b: Array, bias_b: Array) -> Array:
    """The (N, K + 1) logits that fcA, a ReLU and fcB give for the neck's (N, inputs) output.

    Each weight is (its layer's inputs, its layer's outputs), and each bias is (its layer's outputs,).
    """
    return expert(x, dict(zip(EXPERT_WEIGHT_NAMES, (weight_a, bias_a, weight_b, bias_b), strict=True)))[0]


def _apply_shifted_softmax(logits: Array, shift: Array | float) -> Array:
    """Softmax after subtracting `shift`. It overflows or underflows unless `shift` is near each row's maximum."""
    exponentials = np.exp(logits - shift)
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@register_exercise(
    notebook=4,
    strategy=build_strategy(
        lambda rows, columns, seed: tuple(make_small_arrays(seed, (rows, columns))), (1, 3), (2, 4), (0, 9)
    ),
    examples=[
        (make_floats([1, 2, 4], [0, -1, 3]),),
        (make_floats([1000, 999], [-1000, -1001]),),
        (make_floats([1000, 0, 0], [1000, -1000, -1000]),),
    ],
    notebook_cases=lambda: [load_notebook_arrays("logits")],
    mistakes={
        "Each window's row must sum to 1, not each column.": lambda logits: nn.softmax(logits.T).T,
        "Each row has a separate sum.": lambda logits: nn.softmax(logits.ravel()).reshape(logits.shape),
        "exp of a large logit overflows. What can you subtract from a row without changing the result?": (
            lambda logits: _apply_shifted_softmax(logits, 0)
        ),
        "exp of a very negative number is 0. Treat each row separately, also when you subtract.": (
            lambda logits: _apply_shifted_softmax(logits, logits.max())
        ),
        "A logit can be far above its row's mean or minimum, and then exp overflows. Subtract the row's maximum.": (
            lambda logits: _apply_shifted_softmax(logits, logits.mean(axis=1, keepdims=True))
        ),
    },
    forbidden_functions=[nn.softmax, log_softmax],
)
def my_softmax(logits: Array) -> Array:
    """The (N, K + 1) probabilities for (N, K + 1) logits. It must also work for logits as large as 1000."""
    return nn.softmax(logits)
