"""The fast forms of the stages that `plain.postprocess` calls."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from mfc_np.arrays import Array, module_of
from mfc_np.data.images import Size
from mfc_np.detections import Detections
from mfc_np.features.fast.resampling import resample
from mfc_np.features.levels import Level
from mfc_np.multifc import refinement
from mfc_np.multifc.fast.heads import neck_on_blobs
from mfc_np.multifc.fast.scores import points, score_maps
from mfc_np.multifc.stages import Stage
from mfc_np.multifc.windows import Shape, Windows, sub_windows
from mfc_np.nn.fast.nms import nms
from mfc_np.runtime.parallel import lock_device


@lru_cache(maxsize=8)
def get_windows(map_sizes: tuple[tuple[int, int], ...], blob: int, shapes: tuple[Shape, ...]) -> Windows:
    """`sub_windows`, cached because most images have one of a few sizes. The arrays are read-only."""
    windows = sub_windows(map_sizes, blob, shapes)
    for array in vars(windows).values():
        array.flags.writeable = False
    return windows


def image_boxes(windows: Windows, levels: Sequence[Level], on_canvas: Array) -> Array:
    """A faster `windows.image_boxes` with the same result, for levels that are not mirrored."""
    corners = np.tile([level.corner for level in levels], 2).astype(np.float64).T
    scale_factors = np.tile([np.divide(level.original, level.resized) for level in levels], 2).T
    on_image = (on_canvas.T - corners.take(windows.level, axis=1)) * scale_factors.take(windows.level, axis=1)
    return on_image.astype(np.float32).T


def softmax(logits: Array) -> Array:
    """`nn.softmax` of (N, K) logits in column-major order, with exactly the rounding that row-major order gives.

    Many windows can have a probability within rounding of 1. The rounding then decides which of them NMS keeps.
    """
    shifted = logits - logits.max(axis=1, keepdims=True)
    sums = np.ascontiguousarray(np.exp(shifted)).sum(axis=1, keepdims=True)
    return np.exp(shifted - np.log(sums))


def refine(
    detections: Detections, maps: refinement.RefinementMaps, size: Size, weights: Mapping[str, Array]
) -> Detections:
    """A faster `refinement.refine` with the same result. It holds the GPU lock while it runs."""
    with lock_device(module_of(weights["fcB/bias"])):
        return refinement.refine(detections, maps, size, weights, neck=neck_on_blobs, nms=nms, resample=resample)


FAST_STAGES: dict[str, Stage] = {
    "softmax": softmax,
    "image_boxes": image_boxes,
    "nms": nms,
    "refine": refine,
    "score_maps": score_maps,
    "points": points,
}
