"""Winograd's convolution on the CPU, without copying any tile.

The transform of a tile is done along one axis at a time. Each is a batch of small matmuls that reads overlapping views
of its input, and writes straight into the layout that the next step needs.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, as_strided
from mfc_np.backbones.fast.bands import (
    Band,
    Border,
    PaddedMap,
    allocate_output,
    flatten_rows,
    get_band_input,
    split_into_bands,
    wrap_map,
)
from mfc_np.backbones.fast.scratch import get_scratch
from mfc_np.backbones.layers import Conv
from mfc_np.nn.conv import patches
from mfc_np.nn.fast import panels
from mfc_np.nn.fast.winograd import POINTS, build_axis_transforms, transform_kernel
from mfc_np.nn.padding import compute_output_size, crop_padded
from mfc_np.runtime.parallel import parallel_map

MIN_CHANNELS = 32
"""With fewer input channels, the transforms cost more than the multiplications that they save."""

MAX_LARGE_TILE_WEIGHTS = 128 * 128
"""Up to this many weights at each point, tiles are 6x6. Beyond it, reading so many weights costs more than it saves."""

MAX_STRIDED_WEIGHTS = 128 * 256
"""The same limit for a convolution of stride 2, whose 4x4 tiles have 81 points."""

GROUP_TILES = 96
"""About this many tiles share each matmul. More would not stay in the cache."""

SHARED_WEIGHTS = 1 << 21
SHARED_TILES = 240
"""A kernel with `SHARED_WEIGHTS` or more is read once for this many tiles.

If the layer has no more tiles than that, the cores divide the points instead.
"""

POINTS_PER_TASK = 3


def choose_tile_size(layer: Conv) -> int:
    """The size of the layer's output tiles, or 0 if Winograd's convolution would not be faster."""
    layer = _fold_layer(layer)
    weights = layer.in_channels // layer.groups * layer.out_channels
    if layer.kernel not in (3, 4, 5) or layer.in_channels < MIN_CHANNELS:
        return 0
    if layer.stride > 1:
        return 4 if layer.stride == 2 and weights <= MAX_STRIDED_WEIGHTS else 0
    return 6 if layer.kernel == 3 and weights <= MAX_LARGE_TILE_WEIGHTS else 4


def prepare_kernel(layer: Conv, weight: Array) -> Array:
    """The (points, groups, ...) panels of the layer's kernel at the points."""
    folded = _fold_layer(layer)
    if folded is not layer:
        by_filter = _space_to_depth(weight.transpose(3, 0, 1, 2), layer.stride, folded.kernel, folded.kernel)
        weight = by_filter.transpose(1, 2, 3, 0)
    grouped = weight.reshape(*weight.shape[:3], layer.groups, -1).swapaxes(2, 3)
    return transform_kernel(panels.pack_weight(grouped), choose_tile_size(layer), folded.stride)


def get_input_border(layer: Conv) -> Border:
    """The border that the layer reads, with which its input needs no copy."""
    return Border(layer.pad, layer.pad + (choose_tile_size(layer) - 1) * layer.stride)


def conv(
    layer: Conv, weights: Arrays, maps: Sequence[PaddedMap], border: Border, shortcuts: Sequence[PaddedMap]
) -> list[PaddedMap]:
    """The layer's outputs. If there are shortcuts, they are added, and a ReLU follows."""
    tile = choose_tile_size(layer)
    if _fold_layer(layer) is not layer:
        maps = parallel_map(lambda x: _fold_input(layer, x), maps)
        layer = _fold_layer(layer)
    outputs = [allocate_output(x, [layer], border, tile) for x in maps]
    dtype = outputs[0].buffer.dtype
    from_tile, _, to_tile = build_axis_transforms(layer.kernel, tile, layer.stride, dtype)
    point_count = len(from_tile)
    kernel = weights[f"{layer.name}/winograd"]

    def run_bands(
        bands: Sequence[Band], map_function: Callable[[Any, Iterable[Any]], Iterable[Any]], step: int
    ) -> None:
        """Compute bands that share one matmul for each point."""
        starts = [0, *accumulate(band.size for band in bands)]
        values = get_scratch("values", (point_count, point_count, starts[-1], layer.in_channels), dtype)
        products = get_scratch("products", (point_count, point_count, starts[-1], layer.out_channels), dtype)

        def evaluate_band(index: int) -> None:
            band = bands[index]
            x = get_band_input(band, maps[band.level_index], layer, tile)
            _to_points(x, from_tile, tile * layer.stride, values[:, :, starts[index] : starts[index + 1]])

        def multiply_points(start: int) -> None:
            x, out = (
                a.reshape(point_count * point_count, starts[-1], layer.groups, -1).swapaxes(1, 2)
                for a in (values, products)
            )
            points = slice(start, start + step)
            panels.matmul_packed(x[points], kernel[points], out[points])

        def interpolate_band(index: int) -> None:
            band = bands[index]
            band_products = products[:, :, starts[index] : starts[index + 1]]
            unit_index = POINTS.index(1)
            band_products[unit_index, unit_index] += weights[
                f"{layer.name}/bias"
            ]  # every output has this point's value once
            output = outputs[band.level_index]
            rows = slice(band.rows.start * tile, band.rows.stop * tile)
            whole_tiles = output.buffer[band.images, output.before :, output.before :][:, rows, : band.columns * tile]
            _from_points(band_products, to_tile, whole_tiles)
            out = flatten_rows(output.interior[band.images, rows])
            if layer.relu:
                nn.fast.relu_in_place(out)
            if shortcuts:
                out += flatten_rows(shortcuts[band.level_index].interior[band.images, rows])
                nn.fast.relu_in_place(out)

        list(map_function(evaluate_band, range(len(bands))))
        list(map_function(multiply_points, range(0, point_count * point_count, step)))
        list(map_function(interpolate_band, range(len(bands))))

    bands = split_into_bands(outputs, GROUP_TILES // 2, tile)
    tiles = sum(band.size for band in bands)
    if kernel.size >= SHARED_WEIGHTS and tiles <= SHARED_TILES:
        run_bands(bands, parallel_map, POINTS_PER_TASK)
    else:
        size = SHARED_TILES if kernel.size >= SHARED_WEIGHTS else GROUP_TILES
        step = POINTS_PER_TASK if kernel.size >= SHARED_WEIGHTS else point_count * point_count
        group_count = 2 * math.ceil(tiles / size / 2)  # even, so that two cores finish together
        parallel_map(lambda group: run_bands(group, map, step), _group_bands(bands, group_count))
    return outputs


def _to_points(x: Array, from_tile: Array, step: int, out: Array) -> None:
    """Evaluate the tiles of (N, H, W, C), which start every `step` cells, into (points, points, tiles, C)."""
    point_count, span = from_tile.shape
    batch_size, height, width, channels = x.shape
    tile_rows, tile_columns = compute_output_size(height, span, step), compute_output_size(width, span, step)

    x = flatten_rows(x)
    batch_stride, row_stride, item_size = x.strides
    row_windows = as_strided(
        x, (batch_size, tile_rows, span, width * channels), (batch_stride, step * row_stride, row_stride, item_size)
    )
    half_transformed = get_scratch("half", (batch_size, tile_rows, point_count, width * channels), x.dtype)
    panels.matmul_wide(from_tile, row_windows, half_transformed)

    strides = (*half_transformed.strides[:3], step * channels * item_size, channels * item_size, item_size)
    tiles = np.ndarray(
        (batch_size, tile_rows, point_count, tile_columns, span, channels), x.dtype, half_transformed, strides=strides
    )
    target = out.reshape(point_count, point_count, batch_size, tile_rows, tile_columns, channels).transpose(
        2, 3, 0, 4, 1, 5
    )
    np.matmul(from_tile, tiles, out=target)


def _from_points(products: Array, to_tile: Array, out: Array) -> None:
    """Interpolate (points, points, tiles, K) products into the whole tiles of (N, rows, columns, K)."""
    tile, point_count = to_tile.shape
    batch_size, rows, columns, filter_count = out.shape
    tile_rows, tile_columns = rows // tile, columns // tile

    half_transformed = get_scratch(
        "half", (point_count, tile, batch_size * tile_rows * tile_columns * filter_count), out.dtype
    )
    panels.matmul_wide(to_tile, products.reshape(point_count, point_count, -1).swapaxes(0, 1), half_transformed)

    tiles = half_transformed.reshape(point_count, tile, batch_size, tile_rows, tile_columns, filter_count).transpose(
        2, 3, 1, 4, 0, 5
    )
    np.matmul(to_tile, tiles, out=out.reshape(batch_size, tile_rows, tile, tile_columns, tile, filter_count))


def _group_bands(bands: Sequence[Band], group_count: int) -> list[list[Band]]:
    """Neighbouring bands in at most `group_count` lists that have about the same number of tiles."""
    total = sum(band.size for band in bands)
    groups: list[list[Band]] = [[] for _ in range(group_count)]
    start = 0
    for band in bands:
        groups[(start + band.size // 2) * group_count // total].append(band)
        start += band.size
    return [group for group in groups if group]


def _fold_layer(layer: Conv) -> Conv:
    """For a strided layer with few channels, the layer of stride 1 that does the same after `_space_to_depth`."""
    if layer.stride == 1 or layer.in_channels >= MIN_CHANNELS or layer.groups > 1:
        return layer
    kernel = math.ceil(layer.kernel / layer.stride)
    return replace(layer, in_channels=layer.in_channels * layer.stride**2, kernel=kernel, stride=1, pad=0)


def _fold_input(layer: Conv, x: PaddedMap) -> PaddedMap:
    """The input for `_folded(layer)`."""
    extra = _fold_layer(layer).kernel - 1
    rows, columns = (
        compute_output_size(length, layer.kernel, layer.stride, layer.pad) + extra for length in (x.rows, x.columns)
    )
    padded = x.crop(slice(None), -layer.pad, -layer.pad, rows * layer.stride, columns * layer.stride)
    return wrap_map(_space_to_depth(padded, layer.stride, rows, columns))


def _space_to_depth(x: Array, block: int, rows: int, columns: int) -> Array:
    """(N, rows, columns, block * block * C): each block of (N, H, W, C) as one cell, with zeros past the edge."""
    blocks = patches(crop_padded(x, 0, 0, rows * block, columns * block), (block, block), block)
    return blocks.reshape(len(x), rows, columns, -1)
