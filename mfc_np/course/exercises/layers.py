"""The exercises of notebook 2: the trunk's layers."""

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import (
    build_strategy,
    load_notebook_array,
    make_floats,
    make_normal_arrays,
    make_small_arrays,
)
from mfc_np.course.photographs import photo
from mfc_np.course.running import Case
from mfc_np.nn.conv import patches
from mfc_np.nn.padding import compute_output_size

SWAPPED_MAP_AXES_HINT = (
    "Are the rows and the columns swapped? The order of the axes is images, rows, columns, channels."
)


@register_exercise(
    notebook=2,
    strategy=build_strategy(
        lambda margin, kernel, *rest: (kernel + margin, kernel, *rest), (0, 30), (1, 5), (1, 4), (0, 2)
    ),
    examples=[(14, 3, 2, 0), (8, 3, 2, 1), (3, 5, 1, 2)],
    notebook_cases=lambda: [(227, 11, 4, 0), (55, 3, 2, 0), (27, 5, 1, 2), (908, 11, 4, 0)],
    mistakes={
        "Count the kernel's first position too.": lambda *case: my_output_side(*case) - 1,
        "The padding makes the input larger.": lambda *case: compute_output_size(*case[:3]),
        "There is padding at both ends.": lambda size, *rest: compute_output_size(size + rest[2], *rest[:2]),
        "A position where the kernel reaches past the edge does not count: round down.": (
            lambda size, kernel, stride, pad: my_output_side(size + stride - 1, kernel, stride, pad)
        ),
    },
    forbidden_functions=[compute_output_size],
)
def my_output_side(input_size: int, kernel: int, stride: int, pad: int) -> int:
    """The integer number of positions for a kernel along `input_size` cells, with `pad` more cells at each end."""
    return len(range(-pad, input_size + pad - kernel + 1, stride))


def _make_conv_case(
    kernel: int,
    rows: int,
    columns: int,
    in_channels: int,
    out_channels: int,
    stride: int,
    pad: int,
    groups: int,
    batch_size: int,
) -> Case:
    """The input is `rows - 1` and `columns - 1` larger than the kernel. The channels are those of one group."""
    shape = batch_size, kernel + rows - 1, kernel + columns - 1, in_channels * groups
    arrays = make_small_arrays(1, shape, (kernel, kernel, in_channels, out_channels * groups), (out_channels * groups,))
    return *arrays, stride, pad, groups


def _list_conv1_cases() -> list[Case]:
    """A corner of the astronaut without its mean colour, for filters with the shape of AlexNet's conv1."""
    pixels = np.asarray(photo("astronaut").resize((227, 227)), np.float32)[None, :31, :35]
    weight, bias = make_normal_arrays((11, 11, 3, 96), (96,))
    return [(pixels - pixels.mean(axis=(0, 1, 2)), weight / 20, bias, 4, 0, 1)]


def _keep_last_kernel_position(weight: Array) -> Array:
    return np.pad(weight[-1:, -1:], [(len(weight) - 1, 0), (len(weight) - 1, 0), (0, 0), (0, 0)])


@register_exercise(
    notebook=2,
    strategy=build_strategy(_make_conv_case, (1, 3), (1, 3), (1, 3), (1, 2), (1, 2), (1, 3), (0, 2), (1, 2), (1, 2)),
    examples=[
        _make_conv_case(3, 3, 4, 2, 2, 2, 1, 2, 2),
        _make_conv_case(3, 6, 6, 48, 16, 1, 1, 2, 1),
        _make_conv_case(2, 2, 1, 2, 1, 1, 0, 3, 1),
    ],
    notebook_cases=_list_conv1_cases,
    mistakes={
        "Add the bias.": lambda x, weight, bias, *rest: nn.conv2d(x, weight, None, *rest),
        "Do not flip the filter. A CNN's convolution uses it as it is.": (
            lambda x, weight, *rest: nn.conv2d(x, weight[::-1, ::-1], *rest)
        ),
        SWAPPED_MAP_AXES_HINT: lambda x, weight, *rest: nn.conv2d(x, weight.swapaxes(0, 1), *rest),
        "The stride is not used.": lambda x, weight, bias, stride, *rest: nn.conv2d(x, weight, bias, 1, *rest),
        "The input is not padded.": lambda x, weight, bias, stride, pad, g: nn.conv2d(x, weight, bias, stride, 0, g),
        "Every group reads the first channels. Group g of the filters reads group g of the channels.": (
            lambda x, weight, bias, stride, pad, _: nn.conv2d(x[..., : weight.shape[2]], weight, bias, stride, pad)
        ),
        "The ReLU is a separate layer. Leave it out.": lambda *case: nn.relu(nn.conv2d(*case)),
        "Only the last position of the kernel counts. Did you write = in place of +=?": (
            lambda x, weight, *rest: nn.conv2d(x, _keep_last_kernel_position(weight), *rest)
        ),
    },
    forbidden_functions=[nn.conv2d],
)
def my_conv2d(x: Array, weight: Array, bias: Array, stride: int, pad: int, groups: int) -> Array:
    """The (N, rows, columns, F) convolution of N inputs, (N, H, W, C), with `pad` zeros on every side.

    `weight` is (kernel, kernel, C / groups, F) and `bias` is (F,).
    The channels and the filters are each cut into `groups` equal parts. Part g of the filters reads only part g of
    the channels.
    """
    return nn.conv2d(x, weight, bias, stride, pad, groups)


def _make_pool_case(size: int, rows: int, columns: int, channel_count: int, stride: int, batch_size: int) -> Case:
    (x,) = make_small_arrays(2, (batch_size, size + rows - 1, size + columns - 1, channel_count))
    return x - 2, size, stride


@register_exercise(
    notebook=2,
    strategy=build_strategy(_make_pool_case, (1, 3), (1, 4), (1, 4), (1, 2), (1, 3), (1, 2)),
    examples=[
        _make_pool_case(3, 4, 5, 2, 2, 2),
        _make_pool_case(2, 4, 3, 3, 1, 1),
        (make_floats(-20000.5, -30000, -40000, -50000).reshape(1, 2, 2, 1), 2, 1),
    ],
    notebook_cases=lambda: [(load_notebook_array("conv1_output"), 3, 2)],
    mistakes={
        "The patches may overlap: the step is the stride, not the size.": lambda x, size, _: nn.max_pool(x, size, size),
        "The stride is not used.": lambda x, size, stride: nn.max_pool(x, size, 1),
        "A maximum can be negative. Do you start from 0?": lambda *case: nn.relu(nn.max_pool(*case)),
        "This is the mean, not the maximum.": lambda x, size, stride: patches(x, (size, size), stride).mean((3, 4)),
        "Each channel has a separate maximum.": (
            lambda x, *rest: nn.max_pool(np.broadcast_to(x.max(axis=3, keepdims=True), x.shape), *rest)
        ),
        SWAPPED_MAP_AXES_HINT: lambda *case: nn.max_pool(*case).swapaxes(1, 2),
    },
    forbidden_functions=[nn.max_pool],
)
def my_max_pool(x: Array, size: int, stride: int) -> Array:
    """(N, rows, columns, C): each channel's maximum in each size x size patch of (N, H, W, C). There is no padding."""
    return nn.max_pool(x, size, stride)


def _make_lrn_case(channel_count: int, columns: int, rows: int, batch_size: int) -> Case:
    (x,) = make_small_arrays(4, (batch_size, rows, columns, channel_count))
    return (25 * x,)  # LRN hardly changes small values


def _apply_lrn_with_short_means(x: Array) -> Array:
    means = [(x[..., max(0, index - 2) : index + 3] ** 2).mean(axis=3) for index in range(x.shape[3])]
    return x / (1 + 1e-4 * np.stack(means, axis=3)) ** 0.75


@register_exercise(
    notebook=2,
    strategy=build_strategy(_make_lrn_case, (1, 8), (1, 2), (1, 2), (1, 2)),
    examples=[_make_lrn_case(9, 3, 2, 2)],
    notebook_cases=lambda: [(load_notebook_array("conv1_output")[:, :5, :6],)],
    mistakes={
        "Take the mean of the five squares, not their sum.": lambda x: nn.lrn(x, alpha=5e-4),
        "The neighbouring channels count too.": lambda x: nn.lrn(x, size=1),
        "There are two neighbours on each side.": lambda x: nn.lrn(x, size=3, alpha=0.6e-4),
        "The first and the last channels are not neighbours. Channels past either end count as 0.": (
            lambda x: nn.lrn(np.tile(x, 5)).reshape(*x.shape[:3], 5, -1)[..., 2, :]
        ),
        "The neighbours are along the last axis, the channels.": lambda x: nn.lrn(x.swapaxes(2, 3)).swapaxes(2, 3),
        "At the ends, .mean() divides by 3 or 4. The missing channels count as 0, so always divide by 5.": (
            _apply_lrn_with_short_means
        ),
    },
    forbidden_functions=[nn.lrn],
)
def my_lrn(x: Array) -> Array:
    """(N, H, W, C): each value divided by (1 + 0.0001 * m) ** 0.75.

    m is the mean of five squares: those of the value's channel and of the two channels on each side of it.
    Channels past either end count as 0.
    """
    return nn.lrn(x)
