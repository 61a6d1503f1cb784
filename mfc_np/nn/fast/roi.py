"""A faster `nn.roi_pool` with the same result. All the bins read their first cell at once, then their second, ..."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mfc_np.arrays import Array, module_of, upload
from mfc_np.nn.roi import compute_bin_edges


@dataclass(frozen=True)
class RoIBins:
    """The cells of each of B bins. The bins are sorted by size, so those that have a k-th cell come first."""

    cells: Array
    """(cells of the largest bin, B): row k has the index of each bin's k-th cell in the flattened map."""
    counts: list[int]
    """For each k, the number of bins that have a k-th cell."""
    sorted_indices: Array
    """(R, output_size, output_size): the position of each bin of each region in the sorted order."""

    def __iter__(self) -> Iterator[Array]:
        """For each k, the k-th cell of the bins that have one."""
        return (self.cells[k, :count] for k, count in enumerate(self.counts))


def compute_roi_bins(regions: Array, feature_map: Array, output_size: int) -> RoIBins:
    """The bins of (R, 4) host boxes, which are measured in cells of a (rows, columns, C) map."""
    rows, columns, _ = feature_map.shape
    left, right = compute_bin_edges(regions[:, 0], regions[:, 2], output_size, columns)
    top, bottom = compute_bin_edges(regions[:, 1], regions[:, 3], output_size, rows)
    widths = np.tile(right - left, output_size).ravel()
    sizes = np.repeat(bottom - top, output_size) * widths
    start_cells = (top[:, :, None] * columns + left[:, None]).ravel()

    order = np.argsort(-sizes, kind="stable")
    k = np.arange(sizes.max(initial=1), dtype=np.int32)[:, None]
    row_offsets, column_offsets = np.divmod(k, widths[order])
    cells = start_cells[order] + row_offsets * columns + column_offsets
    sorted_indices = np.argsort(order).astype(np.int32).reshape(-1, output_size, output_size)
    cells, sorted_indices = upload([cells, sorted_indices], module_of(feature_map))
    return RoIBins(cells, (k < sizes).sum(axis=1).tolist(), sorted_indices)


def roi_pool(feature_map: Array, bins: RoIBins) -> Array:
    """(R, output_size, output_size, C): each channel's maximum in each bin."""
    xp = module_of(feature_map)
    cells = feature_map.reshape(-1, feature_map.shape[2])
    first_indices, *later_indices = bins
    maxima = cells[first_indices]
    for index in later_indices:
        active = maxima[: len(index)]
        xp.maximum(active, cells[index], out=active)
    return maxima[bins.sorted_indices]


def roi_pool_backward(grad: Array, feature_map: Array, bins: RoIBins, out: Array) -> Array:
    """The gradient for the map, given the result `out` of `roi_pool`."""
    xp = module_of(grad)
    channels = grad.shape[3]
    cells = feature_map.reshape(-1, channels)
    maxima = xp.empty((bins.counts[0], channels), out.dtype)
    maxima[bins.sorted_indices] = out

    argmax_indices = xp.zeros(maxima.shape, np.int32)
    for index in bins:
        is_maximum = cells[index] == maxima[: len(index)]
        active = argmax_indices[: len(index)]
        xp.maximum(active, is_maximum * index[:, None], out=active)

    grad_map = xp.zeros(cells.size, grad.dtype)
    targets = argmax_indices[bins.sorted_indices] * channels + xp.arange(channels)
    xp.add.at(grad_map, targets.ravel(), grad.ravel())
    return grad_map.reshape(feature_map.shape)
