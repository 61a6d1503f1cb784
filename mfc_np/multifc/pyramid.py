"""The pyramid: of images (paper, section 3.1), or of feature maps for a backbone that runs only once."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.data.images import Size
from mfc_np.features.levels import Level, plan_level, plan_single_pass, render
from mfc_np.features.resampling import Grids, build_grids, resample

DEFAULT_IMAGE_SIZE = 392
"""The default longer side, in pixels, of the image that a one-pass backbone sees."""


def plan_pyramid(size: Size, backbone: Architecture, count: int, square: bool = False) -> list[Level]:
    """`count` levels, each twice as wide and as high as the one before."""
    return [plan_level(size, backbone, 2**index, square) for index in range(count)]


def plan_dense_pyramid(size: Size, backbone: Architecture, count: int, image_size: int | None) -> list[Level]:
    """`count` levels for a stride-8 trunk. The last is the trunk's own map, and each other is half as wide as the next.

    Each canvas has a margin of half a blob, so that every cell of the image is the centre of a window.
    """
    margins = 2 * (backbone.blob // 2) * backbone.stride
    levels = []
    for octave in reversed(range(count)):
        width, height = plan_single_pass(size, backbone, (image_size or DEFAULT_IMAGE_SIZE) // 2**octave).resized
        levels.append(Level(size, (width, height), (width + margins, height + margins)))
    return levels


def trunk_levels(levels: Sequence[Level], backbone: Architecture, image_size: int | None) -> Sequence[Level]:
    """The levels that go through the trunk: all of them or, for a one-pass backbone, one of `image_size` pixels."""
    if not backbone.one_pass:
        return levels
    return [plan_single_pass(levels[0].original, backbone, image_size or DEFAULT_IMAGE_SIZE)]


def pyramid(image: Image.Image, levels: Sequence[Level], backbone: Architecture) -> list[Array]:
    """Each level's canvas, as (H, W, 3) RGB bytes. The padding is the backbone's mean colour."""
    return [render(image, level, backbone.mean_color) for level in levels]


def feature_pyramid(feature_map: Array, levels: Sequence[Level], backbone: Architecture) -> list[Array]:
    """Each level's (N, rows, columns, C) map, resampled from one (N, H, W, C) map that covers the whole image.

    A level's cell is the mean of the part of the map that lies under it. Cells in the level's padding are zero.
    """
    batch_size, height, width, channels = feature_map.shape
    stacked_channels = feature_map.transpose(1, 2, 0, 3).reshape(height, width, batch_size * channels)
    maps = []
    for level in levels:
        resampled = resample(stacked_channels, build_level_grid(level, backbone, (height, width)))
        maps.append(resampled.reshape(*level.map_size(backbone), batch_size, channels).transpose(2, 0, 1, 3))
    return maps


def build_level_grid(level: Level, backbone: Architecture, map_size: tuple[int, ...]) -> Grids:
    """The grid of all the cells of a level, on a map of `map_size` (rows, columns) that covers the whole image."""
    rows, columns = level.map_size(backbone)
    all_cells = level_cells_to_map(np.array([[0, 0, columns, rows]]), level, backbone, map_size)
    return build_grids(all_cells, (rows, columns), map_size)


def level_cells_to_map(cells: Array, level: Level, backbone: Architecture, map_size: tuple[int, ...]) -> Array:
    """(N, 4) boxes in a level's cells, measured in the cells of a (rows, columns) map that covers the whole image."""
    pixels = backbone.stride * cells - np.tile(level.corner, 2)
    fractions = pixels / np.tile(level.resized, 2)
    if level.mirrored:
        fractions[:, ::2] = 1 - fractions[:, ::2]
    return fractions * np.tile(map_size[::-1], 2)
