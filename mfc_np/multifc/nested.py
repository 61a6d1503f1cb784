"""fc6 of every window without building any blob, from about an eighth of the multiplications.

Centred in a blob of 6 x 6 cells, a window fills rows 1-4, 0-4 or 0-5, and likewise columns. So fc6's kernel is split
into 3x3 parts: along each axis the middle, the first cell and the last cell. A larger window's fc6 is that of the
smaller window inside it, plus the parts that it adds.
"""

import math
from collections.abc import Sequence
from itertools import product

from mfc_np.arrays import Array, module_of
from mfc_np.nn.conv import patches
from mfc_np.nn.fast import panels
from mfc_np.runtime.parallel import parallel_map

EXTENDABLE_WINDOWS = {1: slice(1, None), 2: slice(None, -1)}
"""Along one axis, the smaller windows that can add a first cell (size 1) or a last cell (size 2)."""


def split_kernel(weight: Array, blob: int) -> list[Array]:
    """fc6's (blob * blob * C, width) weight as nine (rows, columns, C, width) views, ordered as `window_shapes`."""
    kernel = weight.reshape(blob, blob, -1, weight.shape[1])
    spans = slice(1, blob - 1), slice(0, 1), slice(blob - 1, blob)
    return [kernel[rows, columns] for rows, columns in product(spans, repeat=2)]


def pack_parts(parts: Sequence[Array]) -> list[Array]:
    """The parts as matrices in the form that `panels.matmul_packed` uses."""
    return parallel_map(lambda part: panels.pack_weight(part.reshape(-1, part.shape[3])), parts)


def nested_fc6(
    maps: Sequence[Array], parts: Sequence[Array], bias: Array, packed: Sequence[Array] | None = None
) -> Array:
    """(windows, N, width): `linear` on the blob of each of the `sub_windows` of (N, rows, columns, C) maps.

    A caller that uses the same parts again can save time by passing their `pack_parts`.
    """
    xp = module_of(bias)
    matrices = packed or pack_parts(parts)
    core_size, batch_size = len(parts[0]), len(maps[0])

    # Shape (i, j) has core_size + i rows and core_size + j columns. Its windows on one map form a grid.
    shapes = list(product(range(3), range(3)))
    grids = {
        (i, j): [(x.shape[1] - core_size - i + 1, x.shape[2] - core_size - j + 1) for x in maps] for i, j in shapes
    }
    counts = {shape: sum(rows * columns for rows, columns in grids[shape]) for shape in shapes}
    out = xp.empty((sum(counts.values()), batch_size, len(bias)), bias.dtype)
    by_shape = dict(zip(shapes, _split_into_grids(out, [(counts[shape],) for shape in shapes]), strict=True))
    by_map = {shape: _split_into_grids(by_shape[shape], grids[shape]) for shape in shapes}

    def multiply_part(index: int) -> None:
        """The product of each window with the part that its shape adds. All the maps share one matmul."""
        i, j = shapes[index]
        height, width, channels, _ = parts[index].shape
        top = core_size + 1 if i == 2 else 0
        left = core_size + 1 if j == 2 else 0
        inputs = xp.empty((counts[i, j], batch_size, height, width, channels), bias.dtype)
        for feature_map, map_inputs in zip(maps, _split_into_grids(inputs, grids[i, j]), strict=True):
            view = patches(feature_map[:, top:, left:], (height, width))
            map_inputs[...] = view[:, : map_inputs.shape[0], : map_inputs.shape[1]].transpose(1, 2, 0, 3, 4, 5)
        rows = inputs.reshape(-1, height * width * channels)
        panels.matmul_packed(rows, matrices[index], by_shape[i, j].reshape(-1, len(bias)))

    def add_narrower_windows(i: int) -> None:
        for level, j in product(range(len(maps)), (1, 2)):
            by_map[i, j][level] += by_map[i, j - 1][level][:, EXTENDABLE_WINDOWS[j]]

    def add_shorter_windows(j: int) -> None:
        for level, i in product(range(len(maps)), (1, 2)):
            by_map[i, j][level] += by_map[i - 1, j][level][EXTENDABLE_WINDOWS[i]]

    parallel_map(multiply_part, range(9))
    by_shape[0, 0] += bias
    parallel_map(add_narrower_windows, range(3))
    parallel_map(add_shorter_windows, range(3))
    return out


def _split_into_grids(array: Array, grids: Sequence[tuple[int, ...]]) -> list[Array]:
    """Consecutive parts of the first axis, as views whose first axes are these grids."""
    views = []
    start = 0
    for grid in grids:
        stop = start + math.prod(grid)
        views.append(array[start:stop].reshape(*grid, *array.shape[1:]))
        start = stop
    return views
