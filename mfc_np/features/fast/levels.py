"""A faster `render` for the levels of one image, with exactly the same pixels.

Pillow resizes the rows and then the columns, in scalar integer code. Each pass is a product with a band matrix, which
BLAS computes in blocks. Pillow's weights have 22 fractional bits, so float64 gives the same sums with no rounding.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image

from mfc_np.arrays import Array
from mfc_np.backbones.fast.scratch import get_scratch
from mfc_np.features.levels import REDUCING_GAP, Level, render
from mfc_np.runtime.parallel import parallel_map

WEIGHT_SCALE = 2**22

BLOCK_ROWS = 4
"""The output rows of one block of the band matrix. A larger block has more zeros."""

CHUNK_VALUES = 1 << 15
"""About this many float64 values are computed at a time, so that they stay in the cache."""

TRANSPOSE_ROWS = 64
"""This many rows are transposed at a time, for the same reason."""


def render_canvases(
    image: Image.Image, levels: Sequence[Level], padding_color: tuple[int, ...], use_pillow: bool = False
) -> list[Array]:
    """Each level's (H, W, 3) canvas for an RGB image. The levels are rendered in parallel.

    `use_pillow` is for many threads: Pillow takes longer on one core, but it does not hold the GIL.
    """
    image.load()
    # The levels share the conversion of the image. For one level of under half its width, that is most of the time.
    use_pillow |= len(levels) == 1 and 2 * levels[0].resized[0] < image.width
    is_two_pass = [not use_pillow and _is_resized_in_two_passes(image.size, level.resized) for level in levels]
    columns: Array = np.empty(0)
    if any(is_two_pass):
        columns = _transpose_matrix(np.asarray(image).reshape(image.height, -1)).reshape(image.width, -1)

    def render_level(index: int) -> Array:
        if is_two_pass[index]:
            return _render_columns(columns, levels[index], padding_color)
        return render(image, levels[index], padding_color)

    return parallel_map(render_level, reversed(range(len(levels))))[::-1]  # the largest level starts first


def _is_resized_in_two_passes(size: tuple[int, int], new_size: tuple[int, int]) -> bool:
    """Whether Pillow resizes the rows and then the columns, and does nothing else.

    It first shrinks a much larger image by averaging. It starts with the columns if they shrink much more.
    It only copies an image that has the right size.
    """
    (width, height), (new_width, new_height) = size, new_size
    is_reduced_first = max(width / new_width, height / new_height) >= 2 * REDUCING_GAP
    return size != new_size and not is_reduced_first and height - new_height <= max(0, 2 * (width - new_width))


def _render_columns(columns: Array, level: Level, padding_color: tuple[int, ...]) -> Array:
    """The level's canvas, from the image as (W, 3 * H) bytes."""
    (width, height), (left, top), (canvas_width, canvas_height) = level.resized, level.corner, level.canvas
    resized_columns = np.empty((width, columns.shape[1]), np.uint8)
    _resize_rows(columns, resized_columns[::-1] if level.mirrored else resized_columns)
    rows = _transpose_matrix(resized_columns.reshape(3 * width, -1))

    canvas = np.empty((canvas_height, 3 * canvas_width), np.uint8)
    if level.canvas != level.resized:
        canvas[...] = np.frombuffer(bytes(padding_color) * canvas_width, np.uint8)
    _resize_rows(rows, canvas[top : top + height, 3 * left : 3 * (left + width)])
    return canvas.reshape(canvas_height, canvas_width, 3)


def _transpose_matrix(x: Array) -> Array:
    """A contiguous copy of `x.T`."""
    out = np.empty(x.shape[::-1], x.dtype)
    for start in range(0, len(x), TRANSPOSE_ROWS):
        out[:, start : start + TRANSPOSE_ROWS] = x[start : start + TRANSPOSE_ROWS].T
    return out


def _resize_rows(x: Array, out: Array) -> None:
    """Set the (new rows, N) bytes `out` to the (rows, N) bytes `x`, resized along their first axis."""
    row_indices, weights = _build_blocks(len(x), len(out))
    block_count, _, tap_count = weights.shape
    width = x.shape[1]
    step = min(block_count, math.ceil(CHUNK_VALUES / (max(tap_count, BLOCK_ROWS) * width)))
    inputs = get_scratch("patches", (step, tap_count, width), np.dtype(np.float64))
    products = get_scratch("products", (step, BLOCK_ROWS, width), np.dtype(np.float64))
    inputs[:, -1] = 1
    for start in range(0, block_count, step):
        count = min(step, block_count - start)
        inputs[:count, :-1] = x.take(row_indices[start : start + count], axis=0)
        np.matmul(weights[start : start + count], inputs[:count], out=products[:count])
        out_rows = out[start * BLOCK_ROWS : (start + count) * BLOCK_ROWS]
        out_rows[...] = products.reshape(-1, width)[: len(out_rows)]


@lru_cache(256)
def _build_blocks(size: int, new_size: int) -> tuple[Array, Array]:
    """The (blocks, K) input rows that each block reads, and its (blocks, BLOCK_ROWS, K + 1) triangle-filter weights.

    The last weight is 0.5, and multiplies a row of ones. The conversion to bytes then rounds to the nearest integer.
    """
    scale = size / new_size
    radius = max(scale, 1)
    output_indices = np.minimum(np.arange(math.ceil(new_size / BLOCK_ROWS) * BLOCK_ROWS), new_size - 1)
    centers = ((output_indices + 0.5) * scale).reshape(-1, BLOCK_ROWS, 1)
    starts = np.maximum((centers[:, :1] - radius + 0.5).astype(int), 0)
    stops = np.minimum((centers[:, -1:] + radius + 0.5).astype(int), size)
    indices = starts + np.arange((stops - starts).max())
    weights = np.maximum(1 - abs((indices - centers + 0.5) * (1 / radius)), 0) * (indices < size)
    weights = np.floor(weights / weights.sum(axis=2, keepdims=True) * WEIGHT_SCALE + 0.5) / WEIGHT_SCALE
    return np.minimum(indices[:, 0], size - 1), np.concatenate([weights, np.full(centers.shape, 0.5)], axis=2)
