"""Training the refiner: its targets, and its separate run on a convolutional trunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of, upload
from mfc_np.data.dataset import Sample
from mfc_np.features.cache import FeatureCache
from mfc_np.features.fast.float16 import as_float32
from mfc_np.features.fast.resampling import resample, resample_backward
from mfc_np.features.resampling import Grids
from mfc_np.multifc.fast.heads import project_fine_map
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.refinement import WEIGHT_PREFIX, compute_canvas_grids, get_refiner_weights
from mfc_np.multifc.training.backprop import Batch, compute_head_gradients
from mfc_np.multifc.training.examples import TrainingItem, build_class_targets, concatenate_columns, sample_weighted
from mfc_np.multifc.training.samplers import ModelGetter, Sampler, sample_masks, score_item, subsample_cells
from mfc_np.multifc.windows import canvas_boxes
from mfc_np.nn.fast.nms import nms
from mfc_np.runtime.progress import map_with_progress
from mfc_np.training.matching import match_boxes
from mfc_np.training.standardization import Standardization

TARGET_IOU_RANGE = 0.35, 0.7
"""The target probability of a box rises from 0 to 1 between these IoUs."""

PROPOSAL_NOISE = 0.6
"""The standard deviation of the noise on a proposal's offsets. Boxes are less exact on new images than in training."""

CANDIDATE_COUNT = 256
PROPOSAL_COUNT = 32
PROPOSAL_IOU_THRESHOLD = 0.6
"""A level's proposals are the best boxes after NMS among the candidates, which are its best windows."""

OBJECT_NOISE = 1.5
OBJECT_SIZE_RANGE = 32, 400
"""Objects of these sizes on the canvas, with this noise on their offsets, are added to the proposals."""


@dataclass(frozen=True)
class LabeledBoxes:
    """N training boxes of the refiner on one feature map, on the host."""

    grids: Grids
    targets: Array
    offsets: Array
    rng: np.random.Generator


def label_boxes(boxes: Array, sample: Sample, class_count: int) -> tuple[Array, Array, Array]:
    """Those of (N, 4) boxes on the image that are not ignored, their class targets, and their objects' boxes."""
    matches = match_boxes(boxes, sample)
    probabilities = np.interp(matches.iou, TARGET_IOU_RANGE, (0, 1)).astype(np.float32)
    is_used = ~matches.ignore_mask | (matches.iou >= 0.5)
    return boxes[is_used], build_class_targets(matches.label, probabilities, class_count)[is_used], matches.box[is_used]


def clip_boxes(boxes: Array, sample: Sample) -> Array:
    """The (N, 4) boxes clipped to the image, without those that are then under one pixel wide or high."""
    boxes = box_ops.clip(boxes, sample.size)
    return boxes[box_ops.box_sizes(boxes).min(axis=1) >= 1]


def compute_refiner_gradients(
    maps: Sequence[Array], labeled: Sequence[LabeledBoxes], weights: Arrays, sampler: Sampler[Any], normalizer: int
) -> tuple[Array, list[Array], Arrays]:
    """The refiner's loss on projected (rows, columns, C) `maps`, and the gradients for the maps and its head."""
    weights, xp = get_refiner_weights(weights), module_of(maps[0])
    rows = [
        (boxes.targets, boxes.offsets, sample_masks(len(boxes.targets), weights, sampler.recipe, boxes.rng))
        for boxes in labeled
    ]
    targets, offsets, masks = upload([column.astype(np.float32) for column in concatenate_columns(rows)], xp)
    grids = [boxes.grids for boxes in labeled]
    batch = Batch([len(targets)], targets, offsets, masks, normalizer)
    head = compute_head_gradients(resample_maps(maps, grids), batch, weights, sampler.loss_function)
    assert head.grad is not None
    grads = {WEIGHT_PREFIX + name: grad for name, grad in head.grads.items()}
    return head.loss, resample_maps_backward(head.grad, grids), grads


def split_rows(rows: Array, counts: Sequence[int]) -> list[Array]:
    """Consecutive slices of `rows` with these lengths."""
    return [rows[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


def resample_maps(maps: Sequence[Array], grids: Sequence[Grids]) -> Array:
    """The blobs of each map's grids, concatenated."""
    return module_of(maps[0]).concatenate(list(map(resample, maps, grids)))


def resample_maps_backward(grad: Array, grids: Sequence[Grids]) -> list[Array]:
    """The (rows, columns, C) gradient for each map."""
    return list(map(resample_backward, split_rows(grad, [len(map_grids.y_weights) for map_grids in grids]), grids))


def project_fine_map_backward(grad: Array, trunk_map: Array, final_channel_count: int) -> tuple[Array, Array]:
    """The gradients for the weight and the bias of `project_fine_map`, given its (2 rows, 2 columns, P) gradient.

    A cell of the final map contributes to 2 x 2 fine cells, so it gets the sum of their gradients.
    """
    xp, (rows, columns, _) = module_of(grad), trunk_map.shape
    cells = trunk_map.reshape(rows * columns, -1)
    final_cells, passthrough = cells[:, :final_channel_count], cells[:, final_channel_count:]
    corner_grads = grad.reshape(rows, 2, columns, 2, -1).transpose(1, 3, 0, 2, 4).reshape(4, rows * columns, -1)
    cell_grads = corner_grads.sum(axis=0)
    corner_cells = passthrough.reshape(rows * columns, 4, -1).transpose(1, 2, 0)
    grad_weight = xp.concatenate([final_cells.T @ cell_grads, (corner_cells @ corner_grads).sum(axis=0)])
    return grad_weight, cell_grads.sum(axis=0)


def find_proposals(model: MultiFC, cache: FeatureCache, item: TrainingItem) -> Array:
    """(at most `PROPOSAL_COUNT`, 5): the model's best boxes on the item's one canvas, each with its objectness."""
    outputs = score_item(model, cache, item)
    objectness = 1 - nn.softmax(outputs[:, :-4])[:, -1]
    indices = np.argsort(-objectness, kind="stable")[:CANDIDATE_COUNT]
    windows = canvas_boxes(model.windows(item.levels)[indices], model.trunk.architecture)
    boxes, objectness = box_ops.decode(windows, outputs[indices, -4:]), objectness[indices]
    keep_indices = nms(boxes, objectness, PROPOSAL_IOU_THRESHOLD, PROPOSAL_COUNT)
    return np.column_stack([boxes, objectness])[keep_indices]


type RefinerSample = tuple[Array, LabeledBoxes]
"""One level's (rows, columns, C) trunk map, and the boxes on it."""


@dataclass(kw_only=True)
class RefinerSampler(Sampler[RefinerSample]):
    """Trains the refiner on the boxes of a frozen model. Each item has one level."""

    model: MultiFC
    """The trained model without a refiner."""

    boxes_per_item: ClassVar[int] = 16
    objects_per_item: ClassVar[int] = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        propose = partial(find_proposals, self.model, self.cache)
        self.proposals = list(map_with_progress(propose, self.items, "proposing"))

    @property
    def frozen_weights(self) -> Arrays:
        return self.model.weights.on_device

    def sample_item(self, index: int, rng: np.random.Generator, get_model: ModelGetter) -> RefinerSample | None:
        sample, (level,) = self.items[index].sample, self.items[index].levels
        objects = level.to_canvas(sample.boxes[~sample.difficult])
        sizes = np.sqrt(box_ops.area(objects))
        objects = objects[(sizes > OBJECT_SIZE_RANGE[0]) & (sizes < OBJECT_SIZE_RANGE[1])]
        objects = objects[rng.integers(max(1, len(objects)), size=min(self.objects_per_item, 2 * len(objects)))]
        proposals = self.proposals[index]
        weights = np.sqrt(proposals[:, 4].clip(1e-9))
        proposals = sample_weighted(proposals[:, :4], weights, self.boxes_per_item - len(objects), rng)
        noisy_boxes = [
            box_ops.decode(boxes, noise * rng.standard_normal(boxes.shape, np.float32))
            for boxes, noise in ((proposals, PROPOSAL_NOISE), (objects, OBJECT_NOISE))
        ]
        boxes = clip_boxes(level.to_image(np.concatenate(noisy_boxes)), sample)
        boxes, targets, object_boxes = label_boxes(boxes, sample, self.class_count)
        if len(boxes) == 0:
            return None
        trunk_map, boxes = self.cache.read_map(sample, level), level.to_canvas(boxes)
        grids = compute_canvas_grids(boxes, self.backbone, (2 * trunk_map.shape[0], 2 * trunk_map.shape[1]))
        return trunk_map, LabeledBoxes(grids, targets, box_ops.encode(boxes, level.to_canvas(object_boxes)), rng)

    def collect_inputs(self, samples: Sequence[RefinerSample]) -> Array:
        return np.concatenate([subsample_cells([*self.backbone.to_fine_map(x[None])]) for x, _ in samples])

    def fit_input_standardization(self, inputs: Array) -> Standardization:
        # A fine cell has a quarter of the passthrough's channels, so twice the weight gives them the same variance.
        return self.fit_cell_standardization(WEIGHT_PREFIX + "projection", inputs, passthrough_gain=2)

    def compute_gradients(self, samples: Sequence[RefinerSample], weights: Arrays) -> tuple[Array, Arrays]:
        trunk_maps = [as_float32(trunk_map, self.cache.trunk.xp) for trunk_map, _ in samples]
        maps = [project_fine_map(trunk_map, get_refiner_weights(weights)) for trunk_map in trunk_maps]
        labeled, normalizer = [boxes for _, boxes in samples], self.items_per_step * self.boxes_per_item
        loss, map_grads, grads = compute_refiner_gradients(maps, labeled, weights, self, normalizer)
        backward = partial(project_fine_map_backward, final_channel_count=self.backbone.count_channels())
        weight_grads, bias_grads = zip(*map(backward, map_grads, trunk_maps), strict=True)
        grads[WEIGHT_PREFIX + "projection/weight"] = sum(weight_grads[1:], weight_grads[0])
        grads[WEIGHT_PREFIX + "projection/bias"] = sum(bias_grads[1:], bias_grads[0])
        return loss, grads
