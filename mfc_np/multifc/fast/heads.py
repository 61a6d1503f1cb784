"""The projection, the neck and the experts for every window of a batch of images, on all the cores."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, get_backend, module_of
from mfc_np.multifc.experts import split_by_expert
from mfc_np.multifc.fast.blobs import compute_blob_indices, gather
from mfc_np.multifc.neck import get_neck_layers
from mfc_np.multifc.nested import nested_fc6, pack_parts, split_kernel
from mfc_np.multifc.windows import Shape, sub_windows, window_shapes
from mfc_np.nn.fast import panels, relu_in_place
from mfc_np.nn.weights import Weights
from mfc_np.runtime.parallel import get_thread_count, parallel_map

MAX_BLOB_FLOATS = 1 << 22
"""Where blobs have to be built, each thread holds at most this many of their values at a time."""

MAX_EXPERT_ROWS = 512
"""On the CPU an expert takes at most this many windows at a time, so that fcA's activations stay in the cache."""


def linear(x: Array, weights: Mapping[str, Array], layer: str, relu: bool = False) -> Array:
    """`nn.linear` for the named layer, then `nn.relu` if `relu` is set. Each core computes some of the outputs."""
    xp = module_of(x)
    weight, bias = weights[f"{layer}/weight"], weights[f"{layer}/bias"]
    width = len(bias)
    out = xp.empty((len(x), width), x.dtype)

    def compute_columns(columns: slice) -> None:
        shard = xp.matmul(x, weight[:, columns], out=out[:, columns])
        shard += bias[columns]
        if relu:
            relu_in_place(shard)

    step = 64 * math.ceil(width / get_backend(xp).count_shards(get_thread_count()) / 64)
    parallel_map(compute_columns, [slice(start, start + step) for start in range(0, width, step)])
    return out


def project(feature_map: Array, weights: Mapping[str, Array]) -> Array:
    """A faster `features.projection.project` with the same result."""
    cells = feature_map.reshape(-1, feature_map.shape[-1])
    return linear(cells, weights, "projection").reshape(*feature_map.shape[:-1], -1)


def project_fine_map(trunk_map: Array, weights: Mapping[str, Array]) -> Array:
    """`project(backbone.to_fine_map(trunk_map), weights)` for a convolutional trunk, from half the multiplications.

    `trunk_map` is (..., rows, columns, C + 4 F), with the passthrough. The result is (..., 2 rows, 2 columns, width).
    The four fine cells under a cell share its C channels, so those are projected only once.
    """
    weight, bias = weights["projection/weight"], weights["projection/bias"]
    *batch_shape, rows, columns, channels = trunk_map.shape
    fine_channels = (channels - len(weight)) // 3
    coarse_channels = len(weight) - fine_channels
    cells = trunk_map.reshape(-1, channels)
    out = module_of(cells).empty((len(cells) // columns, 2, columns, 2, len(bias)), cells.dtype)
    coarse = nn.linear(cells[:, :coarse_channels], weight[:coarse_channels], bias)

    def project_quadrant(index: int) -> None:
        start = coarse_channels + index * fine_channels
        projected = cells[:, start : start + fine_channels] @ weight[coarse_channels:]
        projected += coarse
        out[:, index // 2, :, index % 2] = projected.reshape(-1, columns, len(bias))

    parallel_map(project_quadrant, range(4))
    return out.reshape(*batch_shape, 2 * rows, 2 * columns, len(bias))


def neck(maps: Sequence[Array], weights: Weights, blob: int, shapes: Sequence[Shape]) -> Array:
    """`neck.neck` for all the `sub_windows` of (N, rows, columns, C) maps: (windows * N, width), window by window."""
    arrays = weights.on_device
    if set(shapes) <= set(window_shapes(blob)) and len(shapes) > 1:
        parts = split_kernel(arrays["fc6/weight"], blob)
        packed = weights.get_derived("fc6 panels", lambda: pack_parts(parts))
        fc6 = _select_shapes(nested_fc6(maps, parts, arrays["fc6/bias"], packed), maps, blob, shapes)
    else:
        fc6 = _compute_fc6_on_blobs(maps, arrays, blob, shapes)
    x = relu_in_place(fc6.reshape(-1, fc6.shape[2]))
    if "fc7/weight" in arrays:
        x = linear(x, arrays, "fc7", relu=True)
    return x


def neck_on_blobs(blobs: Array, weights: Mapping[str, Array]) -> Array:
    """A faster `neck.neck` with the same result."""
    x = blobs.reshape(len(blobs), -1)
    for layer in get_neck_layers(weights):
        x = linear(x, weights, layer, relu=True)
    return x


def count_windows_by_shape(maps: Sequence[Array], shapes: Sequence[Shape]) -> list[int]:
    """How many windows of each shape one image has on these (N, rows, columns, C) maps."""
    return [sum((x.shape[1] - height + 1) * (x.shape[2] - width + 1) for x in maps) for height, width in shapes]


def _select_shapes(fc6: Array, maps: Sequence[Array], blob: int, shapes: Sequence[Shape]) -> Array:
    """The rows for the windows of `shapes`, from the rows of `fc6` for the windows of all nine shapes."""
    all_shapes = window_shapes(blob)
    if list(shapes) == all_shapes:
        return fc6
    offsets = np.cumsum([0, *count_windows_by_shape(maps, all_shapes)]).tolist()
    indices = [all_shapes.index(shape) for shape in shapes]
    return module_of(fc6).concatenate([fc6[offsets[index] : offsets[index + 1]] for index in indices])


def _compute_fc6_on_blobs(maps: Sequence[Array], weights: Arrays, blob: int, shapes: Sequence[Shape]) -> Array:
    """fc6's (windows, N, width) output before its ReLU, for shapes that the nested form does not cover."""
    xp, batch_size, channels = module_of(maps[0]), len(maps[0]), maps[0].shape[3]
    map_sizes = [feature_map.shape[1:3] for feature_map in maps]
    indices = xp.asarray(compute_blob_indices(sub_windows(map_sizes, blob, shapes), map_sizes, blob))
    cells = xp.concatenate([x.transpose(1, 2, 0, 3).reshape(-1, batch_size * channels) for x in maps])
    step = max(1, MAX_BLOB_FLOATS // (blob * blob * channels))

    def compute_rows(start: int) -> Array:
        blobs = gather(cells, indices[start : start + step]).reshape(-1, blob * blob, batch_size, channels)
        rows = blobs.transpose(0, 2, 1, 3).reshape(-1, blob * blob * channels)
        return nn.linear(rows, weights["fc6/weight"], weights["fc6/bias"])

    fc6 = xp.concatenate(parallel_map(compute_rows, range(0, len(indices), step)))
    return fc6.reshape(len(indices), batch_size, -1)


def experts(x: Array, counts: Sequence[int], weights: Weights) -> Array:
    """The outputs of `experts.experts`. The experts run in parallel, and fcA's activations are not kept."""
    xp = module_of(x)
    arrays = weights.on_device
    fc_a = weights.get_derived("fcA panels", lambda: parallel_map(panels.pack_weight, arrays["fcA/weight"]))
    out = xp.empty((len(x), arrays["fcB/bias"].shape[1]), x.dtype)

    def run_expert(job: tuple[int, slice]) -> None:
        index, rows = job
        hidden = xp.empty((rows.stop - rows.start, arrays["fcA/bias"].shape[1]), x.dtype)
        panels.matmul_packed(x[rows], fc_a[index], hidden)
        hidden += arrays["fcA/bias"][index]
        shard = xp.matmul(relu_in_place(hidden), arrays["fcB/weight"][index], out=out[rows])
        shard += arrays["fcB/bias"][index]

    jobs: list[tuple[int, slice]] = []
    for index, (rows, _) in enumerate(split_by_expert(counts, arrays)):
        shard_count = math.ceil((rows.stop - rows.start) / MAX_EXPERT_ROWS)
        if index == len(fc_a) - 1 and (len(jobs) + shard_count) % 2 == 1:
            shard_count += 1  # two cores finish an even number of jobs at about the same time
        edges = np.linspace(rows.start, rows.stop, 1 + get_backend(xp).count_shards(shard_count)).astype(int).tolist()
        jobs += [(index, slice(start, stop)) for start, stop in pairwise(edges)]
    parallel_map(run_expert, jobs)
    return out
