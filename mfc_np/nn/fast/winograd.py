"""Winograd's convolution: the result of `conv2d` from about a quarter of the multiplications.

A convolution is a product of polynomials, and that product is determined by its values at a few points. So a 4x4 tile
of a 3x3 convolution needs 36 multiplications for each pair of channels, not 144 (Lavin and Gray, 2016).
"""

import math
from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mfc_np.arrays import Array, module_of
from mfc_np.nn.conv import patches
from mfc_np.nn.padding import compute_output_size, crop_padded

TILE_SIZE = 4
POINTS = (0, 1, -1, 1 / 2, -2, 2, -1 / 2)
"""Where the polynomials are evaluated, besides infinity. Small values that are well spread keep rounding errors low."""


class Transforms(NamedTuple):
    """The three matrices of Winograd's convolution. An output tile is `to_tile @ (from_tile @ x * from_kernel @ w)`."""

    from_tile: Array
    from_kernel: Array
    to_tile: Array


@cache
def build_axis_transforms(kernel: int, tile: int, stride: int, dtype: np.dtype) -> Transforms:
    """The host matrices along one axis, for `tile` outputs.

    With a stride of 2, the even weights meet only the even inputs, and the odd weights the odd inputs. Each of these
    phases is a convolution of stride 1 with its own points.
    """
    span = (tile - 1) * stride + kernel
    from_tile, from_kernel, to_tile = [], [], []
    for phase in range(min(stride, kernel)):
        inputs = np.eye(span)[phase::stride]
        weights = np.eye(kernel)[phase::stride]
        point_count = tile + len(weights) - 1
        interpolation = np.linalg.inv(_build_evaluation_matrix(point_count, point_count)).T.round(12)
        from_tile.append(interpolation @ inputs[:point_count])
        from_kernel.append(_build_evaluation_matrix(point_count, len(weights)) @ weights)
        to_tile.append(_build_evaluation_matrix(point_count, tile).T)
    matrices = np.vstack(from_tile), np.vstack(from_kernel), np.hstack(to_tile)
    return Transforms(*(np.ascontiguousarray(matrix, dtype) for matrix in matrices))


def _build_evaluation_matrix(point_count: int, term_count: int) -> Array:
    """The matrix from a polynomial's coefficients to its values. The value at infinity is the last coefficient."""
    return np.vstack([np.vander(POINTS[: point_count - 1], term_count, increasing=True), np.eye(term_count)[-1]])


@cache
def build_transforms(kernel: int, tile: int, stride: int, xp: ModuleType, dtype: np.dtype) -> Transforms:
    """The matrices for both axes at once, for flattened tiles and kernels, on the device of `xp`."""
    axis_transforms = build_axis_transforms(kernel, tile, stride, np.dtype(np.float64))
    return Transforms(*(xp.asarray(np.kron(matrix, matrix).astype(dtype)) for matrix in axis_transforms))


def transform_kernel(weight: Array, tile: int = TILE_SIZE, stride: int = 1) -> Array:
    """A (k, k, ...) kernel at the points: (points, ...). `tile + k - 1` may be at most 8."""
    kernel = len(weight)
    from_kernel = build_transforms(kernel, tile, stride, module_of(weight), weight.dtype).from_kernel
    values = from_kernel @ weight.reshape(kernel * kernel, -1)
    return values.reshape(-1, *weight.shape[2:])


def winograd_conv2d(x: Array, weight: Array, stride: int = 1, pad: int = 0, tile: int = TILE_SIZE) -> Array:
    """The result of `conv2d` without a bias or groups. `backbones.fast` does the same with fewer copies."""
    batch_size, height, width, channels = x.shape
    kernel, _, _, filter_count = weight.shape
    from_tile, _, to_tile = build_transforms(kernel, tile, stride, module_of(x), x.dtype)
    rows, columns = compute_output_size(height, kernel, stride, pad), compute_output_size(width, kernel, stride, pad)
    tile_rows, tile_columns = math.ceil(rows / tile), math.ceil(columns / tile)

    # Split the input into overlapping tiles, and evaluate them at the points.
    span, step = (tile - 1) * stride + kernel, tile * stride
    x = crop_padded(x, -pad, -pad, (tile_rows - 1) * step + span, (tile_columns - 1) * step + span)
    tiles = patches(x, (span, span), step).transpose(3, 4, 0, 1, 2, 5)
    values = from_tile @ tiles.reshape(span * span, -1)

    # At each point, one matmul multiplies all the tiles by all the filters.
    products = values.reshape(len(values), -1, channels) @ transform_kernel(weight, tile, stride)

    # Interpolate the output tiles, and arrange them as a map.
    out = to_tile @ products.reshape(len(products), -1)
    out = out.reshape(tile, tile, batch_size, tile_rows, tile_columns, filter_count).transpose(2, 3, 0, 4, 1, 5)
    return out.reshape(batch_size, tile_rows * tile, tile_columns * tile, filter_count)[:, :rows, :columns]
