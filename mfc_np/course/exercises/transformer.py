"""The exercises of notebook 8: the parts of a transformer."""

import math

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import (
    build_strategy,
    load_notebook_array,
    load_notebook_arrays,
    make_floats,
    make_normal_arrays,
    make_small_arrays,
)
from mfc_np.course.photographs import photo
from mfc_np.course.running import Case
from mfc_np.nn.conv import patches


def _make_patch_case(patch_size: int, rows: int, columns: int, channel_count: int) -> Case:
    shape = patch_size * rows, patch_size * columns, channel_count
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape) / 2, patch_size


def _flatten_patches(view: Array) -> Array:
    """One row for each patch of a (1, rows, columns, size, size, C) `view`."""
    return view.reshape(-1, math.prod(view.shape[3:]))


@register_exercise(
    notebook=8,
    strategy=build_strategy(_make_patch_case, (1, 3), (1, 3), (1, 3), (1, 3)),
    examples=[_make_patch_case(2, 2, 3, 3)],
    notebook_cases=lambda: [(np.asarray(photo("astronaut").resize((392, 392)), np.float32)[:56, :70] - 120.5, 14)],
    mistakes={
        "A reshape alone cuts the image into strips, not into squares. Some axes must be transposed.": (
            lambda image, patch_size: image.reshape(my_patches(image, patch_size).shape)
        ),
        "The patches are right, but not their order: finish each row of patches before the next.": (
            lambda image, size: _flatten_patches(patches(image[None], (size, size), size).swapaxes(1, 2))
        ),
        "The patches do not overlap.": lambda image, size: _flatten_patches(patches(image[None], (size, size))),
    },
    forbidden_functions=[patches],
)
def my_patches(image: Array, patch_size: int) -> Array:
    """(N, patch_size * patch_size * C): an (H, W, C) image cut into N squares that do not overlap, one in each row.

    H and W are multiples of `patch_size`. The squares come row by row, and each is flattened as by `ravel`.
    """
    return _flatten_patches(patches(image[None], (patch_size, patch_size), patch_size))


def _make_norm_case(token_count: int, channel_count: int, seed: int) -> Case:
    return tuple(make_small_arrays(seed, (token_count, channel_count), (channel_count,), (channel_count,)))


@register_exercise(
    notebook=8,
    strategy=build_strategy(_make_norm_case, (1, 3), (2, 4), (0, 9)),
    examples=[
        _make_norm_case(3, 4, 0),
        (np.ones((1, 2), np.float32), *_make_norm_case(1, 2, 0)[1:]),
        (make_floats([0.001, -0.001]), make_floats(1, 1), make_floats(0, 0)),
    ],
    notebook_cases=lambda: [(load_notebook_array("tokens"), *make_normal_arrays((384,), (384,)))],
    mistakes={
        "Standardise each token over its channels, not each channel over the tokens.": (
            lambda x, gain, bias: nn.layer_norm(x.T, gain[:, None], bias[:, None]).T
        ),
        "Each token has a separate mean and variance.": (
            lambda x, gain, bias: (x - x.mean()) / np.sqrt(x.var() + 1e-6) * gain + bias
        ),
        "The gain and the bias are missing.": lambda x, gain, bias: nn.layer_norm(x, np.ones(1), np.zeros(1)),
        "A token whose channels are all equal has variance 0. That is what the 0.000001 is for.": (
            lambda x, gain, bias: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * gain + bias
        ),
        "The 0.000001 is added to the variance, inside the square root.": (
            lambda x, gain, bias: (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-6) * gain + bias
        ),
    },
    forbidden_functions=[nn.layer_norm],
)
def my_layer_norm(x: Array, gain: Array, bias: Array) -> Array:
    """(N, C): each token minus its mean, divided by sqrt(its variance + 0.000001), times `gain`, plus `bias`.

    `x` is (N, C). `gain` and `bias` are (C,).
    """
    return nn.layer_norm(x, gain, bias)


def _make_attention_case(token_count: int, head_width: int, seed: int) -> Case:
    query, key, value = make_small_arrays(seed, *[(token_count, head_width)] * 3)
    return query / 2, key / 2, value


@register_exercise(
    notebook=8,
    strategy=build_strategy(_make_attention_case, (1, 4), (1, 3), (0, 9)),
    examples=[_make_attention_case(4, 3, 0), _make_attention_case(3, 3, 1)],
    notebook_cases=lambda: [load_notebook_arrays("query", "key", "value")],
    mistakes={
        "The dot products are not scaled.": lambda query, *rest: nn.attention(query * query.shape[1] ** 0.5, *rest),
        "Scale by the square root of d, not by d.": (
            lambda query, *rest: nn.attention(query / query.shape[1] ** 0.5, *rest)
        ),
        "d is the number of channels, not the number of tokens.": (
            lambda query, *rest: nn.attention(query * (query.shape[1] / len(query)) ** 0.5, *rest)
        ),
        "The queries and the keys are swapped.": lambda query, key, value: nn.attention(key, query, value),
        "The softmax is over the wrong axis. The weights of each query must sum to 1.": (
            lambda query, key, value: nn.softmax(key @ query.T / query.shape[1] ** 0.5).T @ value
        ),
    },
    forbidden_functions=[nn.attention],
)
def my_attention(query: Array, key: Array, value: Array) -> Array:
    """(N, d): one head of attention. For each query, it is a weighted mean of the values. All arguments are (N, d)."""
    return nn.attention(query, key, value)
