"""`model.explain`: it runs the stages again for one class, and keeps what led to one box."""

from typing import TYPE_CHECKING

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array, to_host
from mfc_np.data.images import DecodedImage, ImageLike
from mfc_np.detections import VOTE_IOU_THRESHOLD, detect_class, rank_candidates, weight_by_support
from mfc_np.detector import Options
from mfc_np.errors import MfcError
from mfc_np.features.levels import Level
from mfc_np.features.projection import project
from mfc_np.inference.tiles import Region, Tile
from mfc_np.multifc import refinement
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.explanation import Explanation, ShapeMap
from mfc_np.multifc.plain import decode_windows
from mfc_np.multifc.pyramid import feature_pyramid, pyramid
from mfc_np.multifc.saliency import compute_canvas_gradient, compute_saliency
from mfc_np.multifc.stages import Stages
from mfc_np.multifc.windows import Shape, Windows, canvas_boxes, image_boxes
from mfc_np.runtime.parallel import lock_device
from mfc_np.runtime.validation import validate_integer

if TYPE_CHECKING:
    from mfc_np.multifc.model import MultiFC

MAX_ROUNDING_ERROR = 1e-3
"""A box of the second run is the explained box if its score and its relative coordinates differ by less."""


def explain(model: "MultiFC", image: ImageLike, index: int, options: Options) -> Explanation:
    """The `Explanation` of the box at `index` in the result that `model` gives for `image` with `options`."""
    model.validate_options(options)
    decoded = model.read_image(image, options)
    (result,) = model.detect([decoded], options)
    if len(result.boxes) == 0:
        raise MfcError("the result has no box to explain; pass a lower conf, such as conf=0")
    validate_integer("index", index, 0, len(result.boxes) - 1)
    box, score, label = result.boxes[index], float(result.scores[index]), model.classes.index(result.names[index])

    regions = model.plan_tiles(decoded.size, options) or [(0, 0, *decoded.size)]
    with lock_device(model.xp):
        for region in regions:
            if (box[:2] + 1 >= region[:2]).all() and (box[2:] - 1 <= region[2:]).all():
                explanation = explain_in_region(model, decoded, region, box, score, label, options)
                if explanation is not None:
                    return explanation
    raise MfcError(f"cannot explain box {index}: a second run of the network rounds differently and does not give it")


def explain_in_region(
    model: "MultiFC", image: DecodedImage, region: Region, box: Array, score: float, label: int, options: Options
) -> Explanation | None:
    """The `Explanation` of a box of the class `label`, or None if the tile `region` of `image` does not give it."""
    settings, weights, backbone = model.settings, model.weights.on_device, model.trunk.architecture
    tile, origin = Tile(image, region).read(), np.tile(np.float32(region[:2]), 2)

    levels = model.plan_levels(tile.size, options)
    input_levels = model.get_trunk_levels(levels, options.image_size)
    canvases = pyramid(tile.pixels, input_levels, backbone)
    maps = model.trunk([canvas[None] for canvas in canvases], settings.uses_passthrough)
    (head,) = model.score_images(maps, levels)
    windows = model.windows(levels)
    window_boxes, all_scores = decode_windows(head.outputs, windows, levels, model, Stages(backbone))
    window_scores = all_scores[:, label]

    conf = model.get_score_thresholds(model.classes, options)[label]
    conf = 0.99 * float(refinement.compute_min_input_scores(conf) if settings.refine else conf)
    kept = detect_class(window_boxes, window_scores, conf, settings.regress, settings.nms_overlap)
    final_boxes, final_scores, probabilities = kept.boxes, kept.scores, None
    if settings.refine:
        refinement_maps = refinement.locate_maps(head.refinement_maps, levels, backbone)
        final_boxes, probabilities = refinement.run_refiner(kept.boxes, refinement_maps, tile.size, weights)
        final_scores = refinement.combine_scores(kept.scores, probabilities[:, label])
    errors = abs(final_boxes + origin - box).max(axis=1) / max(tile.size) + abs(final_scores - score)
    if errors.min(initial=np.inf) > MAX_ROUNDING_ERROR:
        return None
    match = errors.argmin()

    best = kept.window_indices[match]
    voters = find_voters(best, window_boxes, window_scores) if settings.regress else np.array([best])
    steps = {"best window": float(window_scores[best])}
    if settings.regress:
        steps["voting"] = float(weight_by_support(window_scores[best], window_scores[voters].sum()))
        steps["nested-box penalty"] = float(kept.scores[match])
    if settings.refine:
        steps["refinement"] = float(final_scores[match])

    if settings.uses_projection:
        maps = [project(x, weights) for x in maps]
    if backbone.one_pass:
        maps = feature_pyramid(maps[0], levels, backbone)
    best_window, level_index, saliency = windows[voters[:1]], windows.level[best], None
    if backbone.has_backward:
        input_index = 0 if backbone.one_pass else level_index
        grad_canvas = compute_canvas_gradient(model, canvases[input_index], levels[level_index], best_window, label)
        x0, y0, x1, y1 = region
        saliency = np.zeros(image.size[::-1], np.float32)
        saliency[y0:y1, x0:x1] = compute_saliency(grad_canvas, input_levels[input_index])
    on_level = windows.level == level_index
    return Explanation(
        name=model.classes[label],
        box=box,
        score=score,
        windows=windows[voters],
        experts=windows.shape[voters] % settings.expert_count,
        window_boxes=window_boxes[voters] + origin,
        window_scores=window_scores[voters],
        steps=steps,
        refiner_probability=None if probabilities is None else float(probabilities[match, label]),
        blob=to_host(blobs([x[0] for x in maps], best_window, backbone.blob)[0]),
        saliency=saliency,
        shape_maps=build_shape_maps(model, windows[on_level], window_scores[on_level], levels, origin),
        region=region,
        image=tile.pixels,
    )


def find_voters(best: int, boxes: Array, scores: Array) -> Array:
    """The indices of the windows that vote for the window `best`: itself, and then the others by decreasing score."""
    candidates, voter_count = rank_candidates(scores)
    if best in candidates[:voter_count]:
        candidates = candidates[:voter_count]
    agrees = box_ops.iou(boxes[[best]], boxes[candidates])[0] >= VOTE_IOU_THRESHOLD
    return np.array([best, *candidates[agrees & (candidates != best)]])


def build_shape_maps(
    model: "MultiFC", windows: Windows, scores: Array, levels: list[Level], origin: Array
) -> dict[Shape, ShapeMap]:
    """A `ShapeMap` for each window shape, from the N `windows` of one level and their (N,) `scores`."""
    backbone, level = model.trunk.architecture, levels[windows.level[0]]
    boxes = image_boxes(windows, levels, canvas_boxes(windows, backbone)) + origin
    half_step = backbone.stride / 2 * np.divide(level.original, level.resized)
    shape_maps = {}
    for shape_index, shape in enumerate(model.window_shapes):
        mask = windows.shape == shape_index
        centers = box_ops.centers(boxes[mask])
        extent = np.concatenate([centers[0] - half_step, centers[-1] + half_step])
        grid = scores[mask].reshape(windows.row[mask][-1] + 1, -1)
        shape_maps[shape] = ShapeMap(grid, extent, boxes[mask][grid.argmax()])
    return shape_maps
