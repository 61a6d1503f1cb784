"""Convolution as a matmul, pooling and LRN on the CPU, one band at a time."""

from collections.abc import Sequence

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
)
from mfc_np.backbones.fast.scratch import get_scratch
from mfc_np.backbones.layers import Conv, Pool
from mfc_np.nn.conv import patches
from mfc_np.nn.fast import panels
from mfc_np.nn.padding import compute_output_size, crop_padded
from mfc_np.runtime.parallel import parallel_map

BAND_FLOATS = 1 << 18
"""The size of a band: small enough for its temporary arrays to stay in the cache."""

MIN_BAND_CELLS = 240
"""A convolution's band has at least this many cells, because each band reads all the layer's weights again."""


def prepare_kernel(layer: Conv, weight: Array) -> Array:
    """The (groups, ...) panels of the layer's kernel."""
    grouped = weight.reshape(-1, layer.groups, layer.out_channels // layer.groups).transpose(1, 0, 2)
    return panels.pack_weight(grouped)


def conv(
    layer: Conv, weights: Arrays, maps: Sequence[PaddedMap], border: Border, shortcuts: Sequence[PaddedMap]
) -> list[PaddedMap]:
    """The layer's outputs. If there are shortcuts, they are added, and a ReLU follows."""
    outputs = [allocate_output(x, [layer], border) for x in maps]
    biases = [np.tile(weights[f"{layer.name}/bias"], out.columns) for out in outputs]
    groups = layer.groups

    def run_band(band: Band) -> None:
        view = patches(get_band_input(band, maps[band.level_index], layer), (layer.kernel, layer.kernel), layer.stride)
        view = view.reshape(*view.shape[:5], groups, -1).transpose(5, 0, 1, 2, 3, 4, 6)
        if not view.flags.c_contiguous:
            copy = get_scratch("patches", view.shape, view.dtype)
            copy[...] = view
            view = copy
        products = get_scratch("products", (*band.shape, layer.out_channels), view.dtype)
        grouped = products.reshape(band.size, groups, -1).transpose(1, 0, 2)
        panels.matmul_packed(view.reshape(groups, band.size, -1), weights[f"{layer.name}/panels"], grouped)

        products = flatten_rows(products)
        products += biases[band.level_index]
        if shortcuts and layer.relu:
            nn.fast.relu_in_place(products)
        if shortcuts:
            products += flatten_rows(shortcuts[band.level_index].interior[band.images, band.rows])
        out = flatten_rows(outputs[band.level_index].interior[band.images, band.rows])
        if layer.relu or shortcuts:
            products.clip(0, np.inf, out=out)
        else:
            out[...] = products

    floats_per_cell = max(layer.out_channels, layer.in_channels * layer.kernel**2)
    parallel_map(run_band, split_into_bands(outputs, max(BAND_FLOATS // floats_per_cell, MIN_BAND_CELLS)))
    return outputs


def conv_and_pool(
    layer: Conv, pool: Pool, weights: Arrays, maps: Sequence[PaddedMap], border: Border
) -> list[PaddedMap]:
    """The outputs of a first convolution and the pooling after it. The large map between them is never stored.

    The bias and the ReLU do not change which value is the largest, so they are applied after the pooling.
    """
    outputs = [allocate_output(x, [layer, pool], border) for x in maps]
    biases = [np.tile(weights[f"{layer.name}/bias"], out.columns) for out in outputs]

    def run_band(band: Band) -> None:
        x = maps[band.level_index]
        rows, columns = (
            compute_output_size(length, layer.kernel, layer.stride, layer.pad) for length in (x.rows, x.columns)
        )
        top = band.rows.start * pool.stride - pool.pad
        bottom = (band.rows.stop - 1) * pool.stride - pool.pad + pool.kernel
        conv_band = Band(band.level_index, band.images, slice(max(top, 0), min(bottom, rows)), columns)

        shape = (band.shape[0], bottom - top, columns + 2 * pool.pad, layer.out_channels)
        padded = get_scratch("products", shape, x.buffer.dtype)
        start, stop = conv_band.rows.start - top, conv_band.rows.stop - top
        padded[:, :start] = padded[:, stop:] = -np.inf
        padded[:, :, : pool.pad] = padded[:, :, pool.pad + columns :] = -np.inf
        products = padded[:, start:stop, pool.pad : pool.pad + columns]
        panels.matmul_packed(
            _extract_patch_rows(get_band_input(conv_band, x, layer), layer),
            weights[f"{layer.name}/panels"][0],
            products,
        )

        pooled = flatten_rows(nn.fast.max_pool(padded, pool.kernel, pool.stride)) + biases[band.level_index]
        out = flatten_rows(outputs[band.level_index].interior[band.images, band.rows])
        pooled.clip(0 if layer.relu else -np.inf, np.inf, out=out)

    parallel_map(run_band, split_into_bands(outputs, max(BAND_FLOATS // 2 // layer.out_channels, 1)))
    return outputs


def _extract_patch_rows(x: Array, layer: Conv) -> Array:
    """(N, rows, columns, k * k * C): the flattened patches of a padded input, from a copy that is smaller than that.

    Each column of patches is copied once as a whole. Patches above one another then overlap in that copy.
    """
    batch_size, height, width, channels = x.shape
    rows, columns = (
        compute_output_size(height, layer.kernel, layer.stride),
        compute_output_size(width, layer.kernel, layer.stride),
    )
    row_length = layer.kernel * channels
    x = np.ascontiguousarray(x)
    # NumPy copies one opaque item much faster than it copies a short axis.
    item = np.dtype((np.void, row_length * x.itemsize))
    strides = (x.strides[0], x.strides[2] * layer.stride, x.strides[1])
    copy = get_scratch("patches", (batch_size, columns, height), item)
    copy[...] = np.ndarray(copy.shape, item, x, strides=strides)
    patch_strides = (copy.strides[0], layer.stride * item.itemsize, copy.strides[1], x.itemsize)
    return as_strided(copy.view(x.dtype), (batch_size, rows, columns, layer.kernel * row_length), patch_strides)


def max_pool(layer: Pool, maps: Sequence[PaddedMap], border: Border) -> list[PaddedMap]:
    """The layer's outputs."""
    outputs = [allocate_output(x, [layer], border) for x in maps]

    def run_band(band: Band) -> None:
        height, width = ((length - 1) * layer.stride + layer.kernel for length in band.shape[1:])
        top = band.rows.start * layer.stride - layer.pad
        x = crop_padded(maps[band.level_index].interior[band.images], top, -layer.pad, height, width, fill=-np.inf)
        outputs[band.level_index].interior[band.images, band.rows] = nn.fast.max_pool(x, layer.kernel, layer.stride)

    parallel_map(run_band, split_into_bands(outputs, max(BAND_FLOATS // 4 // maps[0].buffer.shape[3], 1)))
    return outputs


def lrn(maps: Sequence[PaddedMap], border: Border) -> list[PaddedMap]:
    """The LRN of each map."""
    outputs = [allocate_output(x, [], border) for x in maps]

    def run_band(band: Band) -> None:
        x = np.ascontiguousarray(maps[band.level_index].interior[band.images, band.rows])
        outputs[band.level_index].interior[band.images, band.rows] = nn.fast.lrn(x)

    parallel_map(run_band, split_into_bands(outputs, max(BAND_FLOATS // 8 // maps[0].buffer.shape[3], 1)))
    return outputs
