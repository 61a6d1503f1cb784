"""The plain path: the paper's figure 2, from a photograph to a result, with one line for each stage.

`model.plain()` runs it. The model itself gives the same result with faster forms of the same stages.
Each `if` on `settings` or `backbone` is one of our departures from the paper. The paper's settings skip all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array, to_host
from mfc_np.data.images import DecodedImage
from mfc_np.detections import Detections, select_detections
from mfc_np.detector import Options
from mfc_np.features.levels import Level
from mfc_np.multifc.refinement import compute_min_input_scores, get_refiner_weights, locate_maps
from mfc_np.multifc.scores import grid_size
from mfc_np.multifc.stages import Stages
from mfc_np.multifc.windows import Windows, reach_edges
from mfc_np.result import Result

if TYPE_CHECKING:
    from mfc_np.multifc.model import MultiFC


@dataclass(frozen=True)
class HeadOutputs:
    """What the network gives for one image."""

    outputs: Array
    """fcB's (windows, outputs), on the host."""
    context: Array | None = None
    """The whole-image classifier's (K,) logits, on the host."""
    refinement_maps: Sequence[Array] = ()
    """The projected (rows, columns, C) maps that refinement reads, on the device: one for each pass of the trunk."""


def localize(image: DecodedImage, model: "MultiFC", options: Options, stages: Stages) -> Result:
    """The objects that `model` finds in an image. `stages` holds the function of each stage."""
    trunk, settings, weights = model.trunk, model.settings, model.weights.on_device
    backbone = trunk.architecture
    context = None
    refinement_maps = []

    level_count, image_size = options.levels or settings.levels, options.image_size or settings.image_size
    if backbone.dense:
        levels = stages.plan_dense_pyramid(image.size, backbone, level_count, image_size)
    else:
        levels = stages.plan_pyramid(image.size, backbone, level_count, settings.square)
    canvases = stages.pyramid(image.pixels, model.get_trunk_levels(levels, image_size), backbone)
    inputs = [trunk.preprocess(trunk.xp.asarray(canvas[None])) for canvas in canvases]
    trunk_outputs = [backbone.forward(trunk.weights.on_device, x, stages) for x in inputs]  # conv1 to conv5
    maps = [final_map for final_map, _ in trunk_outputs]
    if settings.uses_passthrough:
        maps = [stages.passthrough(final_map, intermediate_map) for final_map, intermediate_map in trunk_outputs]
    if settings.context:
        context = to_host(stages.context_logits(maps, weights))[0]
    if settings.refine and not backbone.one_pass:
        refinement_maps = [stages.project(backbone.to_fine_map(x), get_refiner_weights(weights))[0] for x in maps]
    if settings.uses_projection:
        maps = [stages.project(x, weights) for x in maps]
    if backbone.one_pass:
        refinement_maps = [maps[0][0]] if settings.refine else []
        maps = stages.feature_pyramid(maps[0], levels, backbone)

    windows = stages.sub_windows([x.shape[1:3] for x in maps], backbone.blob, model.window_shapes)
    blobs = stages.blobs([x[0] for x in maps], windows, backbone.blob)
    features = stages.neck(blobs, model.neck_weights.on_device)  # fc6 and fc7
    outputs, _ = stages.experts(features, np.bincount(windows.shape).tolist(), weights)  # fcA and fcB
    return postprocess(HeadOutputs(to_host(outputs), context, refinement_maps), windows, levels, model, options, stages)


def postprocess(
    head: HeadOutputs, windows: Windows, levels: Sequence[Level], model: "MultiFC", options: Options, stages: Stages
) -> Result:
    """One image's boxes, class scores and points, from fcB's outputs. The model calls this too, with fast `stages`."""
    backbone, size = model.trunk.architecture, levels[0].original

    boxes, scores = decode_windows(head.outputs, windows, levels, model, stages)
    detections = detect_objects(boxes, scores, head.refinement_maps, levels, model, options, stages)  # NMS
    if head.context is not None:
        scores = stages.with_context(scores, nn.sigmoid(head.context))
    grid, aggregate = grid_size(levels[-1], backbone), options.aggregate or model.settings.aggregate
    score_maps = stages.score_maps(boxes, scores, size, grid, aggregate)  # Equation 1
    points, point_scores = stages.points(score_maps, size)
    return Result(model.classes, size, stages.class_scores(scores), points, point_scores, *detections, score_maps)


def decode_windows(
    outputs: Array, windows: Windows, levels: Sequence[Level], model: "MultiFC", stages: Stages
) -> tuple[Array, Array]:
    """The (N, 4) boxes on the image and the (N, K) class probabilities of N windows, from fcB's (N, outputs)."""
    backbone, class_count = model.trunk.architecture, len(model.classes)

    scores = stages.softmax(outputs[:, : class_count + 1])[:, :class_count]  # the last column is the background
    boxes = stages.canvas_boxes(windows, backbone)
    if model.settings.regress:
        boxes = stages.decode(boxes, outputs[:, -4:])
    else:
        boxes = reach_edges(boxes, windows, levels, backbone)
    boxes = box_ops.clip(stages.image_boxes(windows, levels, boxes), levels[0].original)
    return boxes, scores * (box_ops.area(boxes) > 0)[:, None]  # a window that holds only padding scores 0


def detect_objects(
    boxes: Array,
    scores: Array,
    refinement_maps: Sequence[Array],
    levels: Sequence[Level],
    model: "MultiFC",
    options: Options,
    stages: Stages,
) -> Detections:
    """NMS and refinement of the windows' `boxes` and `scores`. Boxes that cannot reach their threshold are skipped.

    If no box reaches its threshold, lower ones are tried, so that the result can name the best rejected box.
    """
    settings = model.settings

    def detect(thresholds: Array) -> Detections:
        min_scores = compute_min_input_scores(thresholds) if settings.refine else thresholds
        conf = min_scores if stages.accepts_class_thresholds and min_scores.all() else float(min_scores.min())
        detections = stages.detections(boxes, scores, conf, settings.regress, settings.nms_overlap)
        detections = select_detections(detections, detections[1] >= min_scores[detections[2]])
        if settings.refine:
            maps = locate_maps(refinement_maps, levels, model.trunk.architecture)
            detections = stages.refine(detections, maps, levels[0].original, model.weights.on_device)
        return detections

    score_thresholds = model.get_score_thresholds(model.classes, options).astype(np.float32)
    for thresholds in (score_thresholds, np.full_like(score_thresholds, score_thresholds.min() / 2)):
        _, kept_scores, labels = detections = detect(thresholds)
        is_reported = (kept_scores >= thresholds[labels]) & np.isin(labels, model.get_class_indices(options))
        if is_reported.any() or not thresholds.any():
            return detections
    return detect(np.zeros_like(score_thresholds))
