"""A faster `x @ weight`, for a weight that is used many times.

BLAS normally copies both matrices into a packed layout on each call. When `x` has few rows, that copy takes as long as
the arithmetic. On processors with AVX-512, OpenBLAS multiplies small matrices without any copy. So here the weight is
split once into small panels, and the product is a batch of small products. Elsewhere the weight stays one panel.
"""

import math
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from mfc_np.arrays import Array, module_of, with_gpu_form

MAX_SMALL_PRODUCT = 1_000_000
"""The maximum number of multiplications in a product that OpenBLAS treats as small."""

PANEL_WIDTH = 64
PANEL_DEPTH = 576
"""A panel has `PANEL_WIDTH` columns and at most this many rows."""

KERNEL_ROWS = 6
"""OpenBLAS computes this many rows of a small product at a time."""

ALIGNMENT = 64


@cache
def has_small_matrix_kernels() -> bool:
    """Whether NumPy's BLAS is OpenBLAS, and uses its AVX-512 code."""
    libraries = ThreadpoolController().select(user_api="blas").info()
    kernel_names = {library.get("architecture") for library in libraries}
    return bool(kernel_names) and kernel_names <= {"SkylakeX", "Cooperlake", "SapphireRapids"}


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """`np.empty`, but the array starts at the start of a cache line, which makes vector loads faster."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _pack_as_one_panel(weight: Array) -> Array:
    return weight.reshape(*weight.shape[:-2], 1, 1, *weight.shape[-2:])


@with_gpu_form(_pack_as_one_panel)
def pack_weight(weight: Array) -> Array:
    """A (..., K, N) weight as (..., K / depth, N / width, depth, width) panels for `matmul_packed`."""
    if not has_small_matrix_kernels():
        return _pack_as_one_panel(weight)
    *batch, inputs, outputs = weight.shape
    width = PANEL_WIDTH if outputs % PANEL_WIDTH == 0 else outputs
    depths = [depth for depth in range(PANEL_DEPTH // 4, PANEL_DEPTH + 1) if inputs % depth == 0]
    depth = max(depths, default=inputs)
    view = weight.reshape(*batch, inputs // depth, depth, outputs // width, width).swapaxes(-2, -3)
    panels = aligned_empty(view.shape, weight.dtype)
    panels[...] = view
    return panels


def _matmul_one_panel(x: Array, panels: Array, out: Array) -> Array:
    return module_of(x).matmul(x, panels[..., 0, 0, :, :], out=out)


@with_gpu_form(_matmul_one_panel)
def matmul_packed(x: Array, panels: Array, out: Array) -> Array:
    """`out`, after it is set to the (..., M, N) product of (..., M, K) and the weight that `panels` was packed from."""
    *_, chunk_count, panel_count, depth, width = panels.shape
    max_tile_rows = MAX_SMALL_PRODUCT // (depth * width) // KERNEL_ROWS * KERNEL_ROWS
    if chunk_count == panel_count == 1 and (max_tile_rows < 3 * KERNEL_ROWS or not has_small_matrix_kernels()):
        return _matmul_one_panel(x, panels, out)

    rows = x.shape[-2]
    tile_count = max(1, math.ceil(rows / max(max_tile_rows, KERNEL_ROWS)))
    tile_rows = max(1, math.ceil(rows / tile_count / KERNEL_ROWS)) * KERNEL_ROWS
    full_tile_rows = rows // tile_rows * tile_rows
    partial_product = out if chunk_count == 1 else aligned_empty(out.shape, out.dtype)
    for chunk in range(chunk_count):
        inputs = x[..., chunk * depth : (chunk + 1) * depth]
        weights = panels[..., chunk, :, None, :, :]
        target = out if chunk == 0 else partial_product
        if full_tile_rows > 0:
            _multiply_tiles(inputs[..., :full_tile_rows, :], weights, target[..., :full_tile_rows, :], tile_rows)
        if full_tile_rows < rows:
            _multiply_tiles(
                inputs[..., full_tile_rows:, :], weights, target[..., full_tile_rows:, :], rows - full_tile_rows
            )
        if chunk > 0:
            out += partial_product
    return out


def _multiply_tiles(x: Array, weights: Array, out: Array, tile_rows: int) -> None:
    """Multiply each tile of rows by each panel. The reshapes only split axes, so they never copy."""
    x_tiles = x.reshape(*x.shape[:-2], 1, -1, tile_rows, x.shape[-1])
    out_tiles = out.reshape(*out.shape[:-2], -1, tile_rows, weights.shape[-4], weights.shape[-1])
    np.matmul(x_tiles, weights, out=out_tiles.swapaxes(-2, -3).swapaxes(-3, -4), order="C")


def matmul_wide(matrix: Array, x: Array, out: Array) -> None:
    """Set `out` to `matrix @ x`, for a tiny matrix and a host array with a very long last axis."""
    step = MAX_SMALL_PRODUCT // matrix.size // PANEL_WIDTH * PANEL_WIDTH
    for start in range(0, x.shape[-1], step):
        np.matmul(matrix, x[..., start : start + step], out=out[..., start : start + step])
