"""A faster `layers.forward` for CuPy. A kernel launch takes time, so it uses few and large operations.

The cells of all the levels are in one array, and one index gathers the Winograd tiles of all of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from types import ModuleType

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of, upload
from mfc_np.backbones.fast.tiled import MIN_CHANNELS
from mfc_np.backbones.layers import (
    LRN,
    Conv,
    CustomLayer,
    Layer,
    Pool,
    Residual,
    apply_custom_layer,
    make_unknown_layer_error,
)
from mfc_np.nn.conv import patches
from mfc_np.nn.fast.winograd import TILE_SIZE, build_transforms, transform_kernel
from mfc_np.nn.padding import compute_output_size, crop_padded, pad_map

type Sizes = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class PackedLevels:
    """Several maps as one (cells + 1, N, C) array. The last cell is zero, and represents all the padding."""

    cells: Array
    sizes: Sizes
    """Each map's (rows, columns)."""

    @property
    def maps(self) -> list[Array]:
        """Each map as an (N, rows, columns, C) view."""
        return [view.transpose(2, 0, 1, 3) for view in _split_cells(self.cells, self.sizes)]


def prepare_kernel(weight: Array, layer: Conv) -> Arrays:
    """The layer's (points, groups, C / groups, K / groups) Winograd kernel, if it gains from one."""
    if layer.kernel not in (3, 4, 5) or layer.stride > 1 or layer.in_channels < MIN_CHANNELS:
        return {}
    grouped = weight.reshape(*weight.shape[:3], layer.groups, -1).transpose(0, 1, 3, 2, 4)
    return {f"{layer.name}/winograd": transform_kernel(grouped)}


def run_layers(inputs: Sequence[Array], layers: Sequence[Layer], weights: Arrays) -> list[Array]:
    """Each (N, H, W, C) input after all the layers."""
    if len({len(x) for x in inputs}) > 1:
        return [run_layers([x], layers, weights)[0] for x in inputs]
    return _forward(layers, weights, _pack_levels(inputs)).maps


def _forward(layers: Sequence[Layer], weights: Arrays, x: PackedLevels) -> PackedLevels:
    for layer in layers:
        match layer:
            case CustomLayer():
                x = _pack_levels([apply_custom_layer(layer, level) for level in x.maps])
            case Conv():
                x = _convolve(layer, weights, x)
            case Pool(kernel, stride, pad):
                x = _pack_levels([nn.max_pool(level, kernel, stride, pad) for level in x.maps])
            case LRN():
                x = PackedLevels(nn.fast.lrn(x.cells), x.sizes)
            case Residual(branch, shortcut):
                out = _forward(branch, weights, x)
                total = out.cells + _forward(shortcut, weights, x).cells
                x = PackedLevels(nn.fast.relu_in_place(total), out.sizes)
            case _:
                raise make_unknown_layer_error(layer)
    return x


def _convolve(layer: Conv, weights: Arrays, x: PackedLevels) -> PackedLevels:
    sizes = _compute_output_sizes(x.sizes, layer.kernel, layer.stride, layer.pad)
    weight = weights[f"{layer.name}/weight"]
    if f"{layer.name}/winograd" in weights:
        cells = _convolve_winograd(layer, weights[f"{layer.name}/winograd"], x)
    elif layer.groups == 1:
        rows = x.cells if (layer.kernel, layer.stride, layer.pad) == (1, 1, 0) else _extract_patch_rows(layer, x, sizes)
        products = rows.reshape(-1, rows.shape[2]) @ weight.reshape(-1, layer.out_channels)
        cells = products.reshape(*rows.shape[:2], layer.out_channels)
    else:
        cells = _pack_levels(
            [nn.conv2d(level, weight, None, layer.stride, layer.pad, layer.groups) for level in x.maps]
        ).cells
    cells += weights[f"{layer.name}/bias"]
    if layer.relu:
        nn.fast.relu_in_place(cells)
    cells[-1] = 0
    return PackedLevels(cells, sizes)


def _extract_patch_rows(layer: Conv, x: PackedLevels, sizes: Sizes) -> Array:
    """(output cells + 1, N, k * k * C): the patch of each output cell."""
    batch_size = x.cells.shape[1]
    shape = (_count_cells(sizes) + 1, batch_size, layer.kernel, layer.kernel, layer.in_channels)
    rows = module_of(x.cells).empty(shape, x.cells.dtype)
    for level, view in zip(x.maps, _split_cells(rows, sizes), strict=True):
        level_patches = patches(pad_map(level, layer.pad), (layer.kernel, layer.kernel), layer.stride)
        view[...] = level_patches.transpose(1, 2, 0, 3, 4, 5)
    return rows.reshape(len(rows), batch_size, -1)


def _convolve_winograd(layer: Conv, kernel: Array, x: PackedLevels) -> Array:
    """(output cells + 1, N, K). One name is used for every step, so that each step's input is freed after it."""
    xp = module_of(kernel)
    points, groups, depth, _ = kernel.shape
    batch_size = x.cells.shape[1]
    from_tile, _, to_tile = build_transforms(layer.kernel, TILE_SIZE, 1, xp, x.cells.dtype)
    to_tiles, to_cells = _build_tile_indices(x.sizes, layer.kernel, layer.pad, xp)
    y = x.cells[to_tiles]
    y = from_tile @ y.reshape(points, -1)
    y = y.reshape(points, -1, groups, depth).transpose(0, 2, 1, 3) @ kernel
    y = to_tile @ y.transpose(0, 2, 1, 3).reshape(points, -1)
    return y.reshape(-1, batch_size, layer.out_channels)[to_cells]


@lru_cache(256)
def _build_tile_indices(sizes: Sizes, kernel: int, pad: int, xp: ModuleType) -> list[Array]:
    """Two device indices: the (span * span, tiles) cells of the input tiles, and each output cell's position."""
    span = TILE_SIZE + kernel - 1
    cell_indices = _split_cells(np.arange(_count_cells(sizes)), sizes)
    output_sizes = _compute_output_sizes(sizes, kernel, 1, pad)
    grids = tuple((math.ceil(rows / TILE_SIZE), math.ceil(columns / TILE_SIZE)) for rows, columns in output_sizes)
    output_indices = (
        np.arange(TILE_SIZE * TILE_SIZE * _count_cells(grids)).reshape(TILE_SIZE, TILE_SIZE, -1).transpose(2, 0, 1)
    )

    to_tiles, to_cells = [], []
    for level, (rows, columns), level_output_indices in zip(
        cell_indices, output_sizes, _split_cells(output_indices, grids), strict=True
    ):
        tile_rows, tile_columns = level_output_indices.shape[:2]
        height, width = tile_rows * TILE_SIZE + kernel - 1, tile_columns * TILE_SIZE + kernel - 1
        padded = crop_padded(level[None, :, :, None], -pad, -pad, height, width, fill=_count_cells(sizes))
        to_tiles.append(patches(padded, (span, span), TILE_SIZE).reshape(-1, span * span))
        as_map = level_output_indices.transpose(0, 2, 1, 3).reshape(tile_rows * TILE_SIZE, tile_columns * TILE_SIZE)
        to_cells.append(as_map[:rows, :columns].ravel())
    indices = [np.concatenate(to_tiles).T, np.concatenate([*to_cells, np.zeros(1)])]
    return upload([index.astype(np.int32) for index in indices], xp)


def _pack_levels(maps: Sequence[Array]) -> PackedLevels:
    batch_size, _, _, channels = maps[0].shape
    sizes = tuple((x.shape[1], x.shape[2]) for x in maps)
    levels = PackedLevels(
        module_of(maps[0]).zeros((_count_cells(sizes) + 1, batch_size, channels), maps[0].dtype), sizes
    )
    for view, x in zip(levels.maps, maps, strict=True):
        view[...] = x
    return levels


def _split_cells(cells: Array, sizes: Sizes) -> list[Array]:
    """A (rows, columns, ...) view of each map's cells."""
    starts = [0, *accumulate(rows * columns for rows, columns in sizes)]
    return [cells[starts[i] : starts[i + 1]].reshape(*size, *cells.shape[1:]) for i, size in enumerate(sizes)]


def _count_cells(sizes: Sizes) -> int:
    return sum(rows * columns for rows, columns in sizes)


def _compute_output_sizes(sizes: Sizes, kernel: int, stride: int, pad: int) -> Sizes:
    return tuple(
        (compute_output_size(rows, kernel, stride, pad), compute_output_size(columns, kernel, stride, pad))
        for rows, columns in sizes
    )
