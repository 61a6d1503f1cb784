"""Blobs by indexing: all the windows are copied in one operation, and that operation has a simple gradient."""

from collections.abc import Sequence

import numpy as np

from mfc_np.arrays import Array, module_of, with_gpu_form
from mfc_np.multifc.blobs import scatter_add
from mfc_np.multifc.windows import Windows

PADDING = -1


def compute_blob_offsets(lengths: Array, blob: int) -> tuple[Array, Array]:
    """Each blob cell's offset from its window's start, and whether it is inside the window: two (N, blob) arrays.

    `lengths` are the (N,) heights or widths of the windows.
    """
    margins = (blob - lengths[:, None]) // 2
    offsets = np.arange(blob) - margins
    return offsets, (offsets >= 0) & (offsets < lengths[:, None])


def compute_blob_indices(windows: Windows, map_sizes: Sequence[tuple[int, ...]], blob: int) -> Array:
    """(N, blob, blob): the index of the map cell in each blob cell, or `PADDING`. Cells are numbered map after map."""
    rows, columns = np.array(map_sizes).T
    map_starts = np.cumsum(rows * columns) - rows * columns
    y_offsets, is_row_inside = compute_blob_offsets(windows.height, blob)
    x_offsets, is_column_inside = compute_blob_offsets(windows.width, blob)
    row_starts = map_starts[windows.level, None] + (windows.row[:, None] + y_offsets) * columns[windows.level, None]
    indices = row_starts[:, :, None] + (windows.column[:, None] + x_offsets)[:, None]
    return np.where(is_row_inside[:, :, None] & is_column_inside[:, None], indices, PADDING)


def append_padding_row(cells: Array) -> Array:
    """(M + 1, C): the (M, C) cells and then a row of zeros. The index `PADDING` selects that last row."""
    xp = module_of(cells)
    return xp.concatenate([cells, xp.zeros_like(cells[:1])])


def gather(cells: Array, indices: Array) -> Array:
    """The rows of (M, C) `cells` at `indices`, with zeros for `PADDING`."""
    return append_padding_row(cells)[indices]


@with_gpu_form(scatter_add)
def gather_backward(grad: Array, cell_indices: Array, cell_count: int) -> Array:
    """A faster `blobs.scatter_add` with the same result: the (cell_count, C) gradient for the cells.

    NumPy's `add.at` is slow. A sparse matrix with a single 1 in each column gives the same sums.
    """
    from scipy.sparse import csc_array  # imported here, because only training needs it

    row_indices = cell_indices.ravel() % (cell_count + 1)  # `PADDING` becomes the row after the last cell
    ones = np.ones(len(row_indices), grad.dtype)
    matrix = csc_array((ones, row_indices, np.arange(len(ones) + 1)), shape=(cell_count + 1, len(ones)))
    return (matrix @ grad.reshape(-1, grad.shape[-1]))[:cell_count]


def blobs(maps: Sequence[Array], windows: Windows, blob: int) -> Array:
    """A faster `multifc.blobs.blobs` with the same result."""
    xp = module_of(maps[0])
    cells = xp.concatenate([feature_map.reshape(-1, feature_map.shape[2]) for feature_map in maps])
    indices = compute_blob_indices(windows, [feature_map.shape[:2] for feature_map in maps], blob)
    return gather(cells, xp.asarray(indices))
