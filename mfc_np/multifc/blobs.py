"""Windows of any shape, centred in the fixed-size blobs that fc6 reads (paper, section 3.1)."""

from collections.abc import Sequence

from mfc_np.arrays import Array, module_of
from mfc_np.multifc.windows import Windows


def blobs(maps: Sequence[Array], windows: Windows, blob: int) -> Array:
    """The (N, blob, blob, C) blobs of N windows on (rows, columns, C) maps: each window, with zeros around it.

    The pretrained fc6 expects its object in the middle. An odd margin puts the extra cell last.
    """
    xp = module_of(maps[0])
    out = xp.zeros((len(windows), blob, blob, maps[0].shape[2]), maps[0].dtype)
    for index in range(len(windows)):
        row, column = int(windows.row[index]), int(windows.column[index])
        height, width = int(windows.height[index]), int(windows.width[index])
        cells = maps[windows.level[index]][row : row + height, column : column + width]
        top, left = (blob - height) // 2, (blob - width) // 2
        out[index, top : top + height, left : left + width] = cells
    return out


def scatter_add(grad: Array, cell_indices: Array, cell_count: int) -> Array:
    """The (cell_count, C) gradient for the cells, given the blobs': each cell sums the gradients of its copies."""
    xp, channel_count = module_of(grad), grad.shape[-1]
    grad_cells = xp.zeros((cell_count + 1, channel_count), grad.dtype)  # the last row collects the padding's
    xp.add.at(grad_cells, cell_indices.ravel() % (cell_count + 1), grad.reshape(-1, channel_count))
    return grad_cells[:cell_count]
