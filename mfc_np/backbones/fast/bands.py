"""Feature maps with a border of zeros, and their division into bands of rows for the cache and for the cores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mfc_np.arrays import Array
from mfc_np.backbones.layers import Conv, Pool
from mfc_np.nn.fast.panels import aligned_empty
from mfc_np.nn.padding import compute_output_size, crop_padded


class Border(NamedTuple):
    """The zeros that a layer reads around its input: some rows and columns before it, and some after it."""

    before: int = 0
    after: int = 0


NO_BORDER = Border()


@dataclass(frozen=True)
class PaddedMap:
    """(N, rows, columns, C) features inside a larger `buffer`, so that the next layer needs no padded copy."""

    buffer: Array
    before: int
    rows: int
    columns: int

    @property
    def interior(self) -> Array:
        """The features without their border."""
        return self.buffer[:, self.before : self.before + self.rows, self.before : self.before + self.columns]

    def crop(self, images: slice, top: int, left: int, height: int, width: int) -> Array:
        """Part of the features, with zeros outside them. It is a copy only where the border is too narrow."""
        return crop_padded(self.buffer[images], self.before + top, self.before + left, height, width)

    def clear_border(self) -> None:
        """Set everything around the features to zero."""
        self.buffer[:, : self.before] = 0
        self.buffer[:, self.before + self.rows :] = 0
        self.buffer[:, :, : self.before] = 0
        self.buffer[:, :, self.before + self.columns :] = 0


def wrap_map(x: Array) -> PaddedMap:
    """An (N, rows, columns, C) array as a `PaddedMap`."""
    return PaddedMap(x, 0, x.shape[1], x.shape[2])


def allocate_output(x: PaddedMap, layers: Sequence[Conv | Pool], border: Border, tile_size: int = 1) -> PaddedMap:
    """An uninitialised map for the output of these layers, with space for whole tiles."""
    batch_size, _, _, channels = x.buffer.shape
    rows, columns = x.rows, x.columns
    for layer in layers:
        rows = compute_output_size(rows, layer.kernel, layer.stride, layer.pad)
        columns = compute_output_size(columns, layer.kernel, layer.stride, layer.pad)
        channels = layer.out_channels if isinstance(layer, Conv) else channels
    height = border.before + max(rows + border.after, math.ceil(rows / tile_size) * tile_size)
    width = border.before + max(columns + border.after, math.ceil(columns / tile_size) * tile_size)
    return PaddedMap(aligned_empty((batch_size, height, width, channels), x.buffer.dtype), border.before, rows, columns)


class Band(NamedTuple):
    """Some rows of some images of the map with this index. A row is a row of tiles if the layer uses tiles."""

    level_index: int
    images: slice
    rows: slice
    columns: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.images.stop - self.images.start, self.rows.stop - self.rows.start, self.columns

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def split_into_bands(maps: Sequence[PaddedMap], size: int, tile_size: int = 1) -> list[Band]:
    """Bands of about `size` cells, or tiles, that cover the maps. The largest maps come first."""
    bands = []
    for level_index in sorted(range(len(maps)), key=lambda level_index: -maps[level_index].rows):
        batch_size = len(maps[level_index].buffer)
        rows, columns = math.ceil(maps[level_index].rows / tile_size), math.ceil(maps[level_index].columns / tile_size)
        image_step = max(1, size // (rows * columns))
        row_step = math.ceil(rows / math.ceil(rows * columns / size))
        for image_block, row_block in np.ndindex(math.ceil(batch_size / image_step), math.ceil(rows / row_step)):
            image_slice = slice(image_block * image_step, min((image_block + 1) * image_step, batch_size))
            row_slice = slice(row_block * row_step, min((row_block + 1) * row_step, rows))
            bands.append(Band(level_index, image_slice, row_slice, columns))
    return bands


def get_band_input(band: Band, x: PaddedMap, layer: Conv, tile_size: int = 1) -> Array:
    """The padded part of the input that a band of the layer's output depends on."""
    _, rows, columns = band.shape
    height = (rows * tile_size - 1) * layer.stride + layer.kernel
    width = (columns * tile_size - 1) * layer.stride + layer.kernel
    return x.crop(band.images, band.rows.start * tile_size * layer.stride - layer.pad, -layer.pad, height, width)


def flatten_rows(x: Array) -> Array:
    """An (N, rows, columns * C) view of a band. NumPy is faster along a long last axis."""
    return x.reshape(*x.shape[:2], -1)
