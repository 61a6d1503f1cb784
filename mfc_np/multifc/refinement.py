"""Refinement: a second head that scores and corrects each detected box.

A window has whole cells, so it never fits its object exactly, and neither do its features. Here a projected map is
resampled over the detected box itself. Another neck and expert then score that box and correct it.

A one-pass backbone has one map. On an image pyramid, the refiner has its own projection of each level's fine map.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of, to_host
from mfc_np.backbones import Architecture
from mfc_np.data.images import Size
from mfc_np.detections import Detections, select_detections
from mfc_np.features.levels import Level
from mfc_np.features.resampling import Grids, build_grids, resample
from mfc_np.multifc.experts import experts
from mfc_np.multifc.neck import neck
from mfc_np.neighbors import IouFunction, NmsFunction, blockwise_nms

WEIGHT_PREFIX = "refine/"
BLOB_SIZE = 8
"""A box fills the middle 6 x 6 cells of its blob, and the outer cells show what surrounds it."""

TARGET_CELL_COUNT = 8
"""On an image pyramid, a box is read from the fine map on which the root of its area is nearest to this many cells."""

MIN_SCORE = 0.002
"""A box with a lower score is dropped before refinement."""

ITERATION_COUNT = 2
"""A corrected box is refined again, because its blob now fits the object better."""

WINDOW_SCORE_WEIGHT = 0.3
"""The new score is a weighted geometric mean. This is the weight of the score before refinement."""

IOU_THRESHOLD_BEFORE = 0.55
IOU_THRESHOLD_AFTER = 0.45
"""NMS's thresholds. Before refinement it keeps more boxes, since close neighbours may be different objects."""

BATCH_SIZE = 512
"""The blobs of at most this many boxes are in memory at a time."""


class LevelMap(NamedTuple):
    """One level's projected fine map, and where it lies on the image."""

    features: Array
    """(rows, columns, C), on the device."""
    extent: Array
    """(4,): the box on the image that the cells cover. It includes the level's padding."""


type RefinementMaps = Array | Sequence[LevelMap]
"""A one-pass backbone's projected (rows, columns, C) map, which covers exactly the image, or the map of each level."""


def refine(
    detections: Detections,
    maps: RefinementMaps,
    size: Size,
    weights: Mapping[str, Array],
    neck: Callable[..., Array] = neck,
    experts: Callable[..., tuple[Array, Array]] = experts,
    nms: NmsFunction = box_ops.nms,
    iou: IouFunction = box_ops.iou,
    resample: Callable[[Array, Grids], Array] = resample,
) -> Detections:
    """The (boxes, scores, labels) on an image of `size` after refinement and a second NMS, by decreasing score."""
    boxes, scores, labels = select_detections(detections, detections[1] >= MIN_SCORE)
    if len(boxes) == 0:
        return boxes, scores, labels
    boxes, probabilities = run_refiner(boxes, maps, size, weights, neck, experts, resample)
    scores = combine_scores(scores, probabilities[np.arange(len(labels)), labels])

    # Two boxes may now have moved onto the same object.
    keep_mask = np.zeros(len(labels), bool)
    for label in np.flatnonzero(np.bincount(labels)):
        indices = np.flatnonzero(labels == label)
        keep_mask[indices[blockwise_nms(boxes[indices], scores[indices], IOU_THRESHOLD_AFTER, nms, iou)]] = True
    keep_mask &= box_ops.area(boxes) > 0
    order = np.argsort(-scores, kind="stable")
    return select_detections((boxes, scores, labels), order[keep_mask[order]])


def run_refiner(
    boxes: Array,
    maps: RefinementMaps,
    size: Size,
    weights: Mapping[str, Array],
    neck: Callable[..., Array] = neck,
    experts: Callable[..., tuple[Array, Array]] = experts,
    resample: Callable[[Array, Grids], Array] = resample,
) -> tuple[Array, Array]:
    """The corrected (N, 4) boxes, and the refiner's (N, K + 1) probabilities in the last iteration."""
    level_maps = maps if isinstance(maps, Sequence) else [LevelMap(maps, np.array([0, 0, *size]))]
    weights = get_refiner_weights(weights)
    outputs = np.empty((len(boxes), weights["fcB/bias"].shape[1]), np.float32)
    for _ in range(ITERATION_COUNT):
        level_indices = assign_levels(boxes, level_maps)
        order = np.argsort(level_indices, kind="stable")
        for start in range(0, len(order), BATCH_SIZE):
            batch = order[start : start + BATCH_SIZE]
            blobs = resample_boxes(boxes[batch], level_indices[batch], level_maps, resample)
            outputs[batch] = to_host(experts(neck(blobs, weights), [len(blobs)], weights)[0])
        boxes = box_ops.clip(box_ops.decode(boxes, outputs[:, -4:]), size)
    return boxes, nn.softmax(outputs[:, :-4])


def resample_boxes(
    boxes: Array, level_indices: Array, level_maps: Sequence[LevelMap], resample: Callable[[Array, Grids], Array]
) -> Array:
    """The (N, 8, 8, C) blobs of (N, 4) boxes, each from the map of its level. `level_indices` must be sorted."""
    blobs = []
    for level_index in np.flatnonzero(np.bincount(level_indices)).tolist():
        features, extent = level_maps[level_index]
        grids = _compute_grids(boxes[level_indices == level_index], extent, features.shape[:2])
        blobs.append(resample(features, grids))
    return blobs[0] if len(blobs) == 1 else module_of(blobs[0]).concatenate(blobs)


def combine_scores(scores: Array, probabilities: Array) -> Array:
    """The weighted geometric mean of the (N,) scores before refinement and the refiner's (N,) probabilities."""
    return scores**WINDOW_SCORE_WEIGHT * probabilities ** (1 - WINDOW_SCORE_WEIGHT)


def compute_min_input_scores(score_thresholds: Array) -> Array:
    """The scores that boxes need before refinement to reach `score_thresholds` after it, with a probability of 1."""
    return 0.999 * score_thresholds ** (1 / WINDOW_SCORE_WEIGHT)  # with a margin for rounding


def get_refiner_weights(weights: Mapping[str, Array]) -> Arrays:
    """The second neck's and the second expert's arrays, under the names that `neck` and `experts` use."""
    return {name.removeprefix(WEIGHT_PREFIX): weights[name] for name in weights if name.startswith(WEIGHT_PREFIX)}


def locate_maps(maps: Sequence[Array], levels: Sequence[Level], backbone: Architecture) -> RefinementMaps:
    """What `refine` takes, from one image's projected (rows, columns, C) maps: one for each pass of the trunk."""
    if backbone.one_pass:
        return maps[0]
    return [
        LevelMap(fine_map, level.to_image(compute_canvas_extent(backbone, fine_map.shape[:2])[None])[0])
        for fine_map, level in zip(maps, levels, strict=True)
    ]


def compute_canvas_extent(backbone: Architecture, map_size: tuple[int, ...]) -> Array:
    """(4,): the box on a canvas that a fine map of `map_size` (rows, columns) covers.

    The receptive field of cell `i` has its centre at pixel `fine_stride * i + extra / 2`.
    """
    rows, columns = map_size
    return backbone.fine_stride * (np.array([0, 0, columns, rows]) - 0.5) + backbone.extra / 2


def assign_levels(boxes: Array, level_maps: Sequence[LevelMap]) -> Array:
    """(N,): for each of (N, 4) boxes, the index of the map on which it is nearest to `TARGET_CELL_COUNT` cells wide."""
    cell_areas = [box_ops.area(extent) / (features.shape[0] * features.shape[1]) for features, extent in level_maps]
    area_ratios = box_ops.area(boxes).clip(1e-6)[:, None] / cell_areas / TARGET_CELL_COUNT**2
    return abs(np.log(area_ratios)).argmin(axis=1)


def compute_box_grids(boxes: Array, size: Size, map_size: tuple[int, ...]) -> Grids:
    """The blob's grid for each of (N, 4) boxes on an image of `size`, whose map has `map_size` (rows, columns)."""
    return _compute_grids(boxes, np.array([0, 0, *size]), map_size)


def compute_canvas_grids(boxes: Array, backbone: Architecture, map_size: tuple[int, ...]) -> Grids:
    """The blob's grid for each of (N, 4) boxes on a canvas, whose fine map has `map_size` (rows, columns)."""
    return _compute_grids(boxes, compute_canvas_extent(backbone, map_size), map_size)


def _compute_grids(boxes: Array, extent: Array, map_size: tuple[int, ...]) -> Grids:
    """The blob's grid for each of (N, 4) boxes, on a map of `map_size` that covers the (4,) box `extent`."""
    sizes_with_margin = box_ops.box_sizes(boxes) * BLOB_SIZE / (BLOB_SIZE - 2)
    in_pixels = box_ops.cxcywh_to_xyxy(box_ops.centers(boxes), sizes_with_margin) - extent[[0, 1, 0, 1]]
    in_cells = in_pixels * np.divide(map_size[::-1], box_ops.box_sizes(extent))[[0, 1, 0, 1]]
    return build_grids(in_cells, (BLOB_SIZE, BLOB_SIZE), map_size)
