"""Dense training: a step scores every window of a few crops, so its time does not depend on the object count.

Nearly all windows are easy background, whose gradient is almost zero. So the backward pass takes a sample of the
windows, each with a probability proportional to its gradient, and divides by that probability. The expected result is
`dense.dense_backward`, for a fraction of its cost.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array, Arrays, to_host, upload
from mfc_np.data.dataset import Dataset
from mfc_np.features.fast.float16 import as_float32
from mfc_np.features.levels import Level
from mfc_np.features.projection import project, project_backward
from mfc_np.multifc.dense import dense_forward
from mfc_np.multifc.fast.blobs import compute_blob_indices, gather, gather_backward
from mfc_np.multifc.fast.stages import get_windows
from mfc_np.multifc.labels import UNUSED
from mfc_np.multifc.pyramid import trunk_levels
from mfc_np.multifc.training.backprop import Batch, compute_head_gradients
from mfc_np.multifc.training.dense_config import is_on_level
from mfc_np.multifc.training.examples import (
    apply_label_function,
    build_class_targets,
    concatenate_columns,
    get_label_function,
)
from mfc_np.multifc.training.samplers import ModelGetter, Sampler, sample_masks, subsample_cells
from mfc_np.multifc.windows import Windows, canvas_boxes
from mfc_np.training.losses import call_loss_function

CROP_CELLS = 24
"""A crop has this many window positions along each axis. Its map is larger by a blob's margin."""

OBJECT_CROP_FRACTION = 0.7
"""The fraction of the crops that is placed on an object. The others are placed uniformly."""

CLASS_BALANCE = 0.5
"""An object is sampled with the weight `its class's object count ** -CLASS_BALANCE`."""

BACKWARD_WINDOWS = 96
"""The expected number of a crop's windows in the backward pass, at most."""

WINDOWS_PER_OBJECT = 12
"""An object with more positive windows than this gives each a lower weight, and one with fewer a higher weight."""

MIN_QUALITY = 0.1
"""The minimum IoU factor of a positive. Its box loss is proportional to its target, so that must not be zero."""

MIN_STEPS = 2000
EPOCHS = 3


@dataclass(frozen=True)
class Crop:
    """A square part of one level, with the targets of its N windows, on the host."""

    cells: Array
    """(size, size, C) float32."""
    is_inside: Array
    """(size, size, 1) float32: 0 for a cell outside the image, and else 1."""
    labels: Array
    probabilities: Array
    object_boxes: Array
    """(N, 4): each window's object, or the window itself if it has none."""
    loss_weights: Array
    rng: np.random.Generator


@dataclass
class DenseSampler(Sampler[Crop]):
    """For a stride-8 trunk. Each item has one cached map, and each level is an average pooling of it."""

    items_per_step: ClassVar[int] = 6

    @cached_property
    def input_levels(self) -> list[Level]:
        """Each item's level that went through the trunk."""
        return [trunk_levels(item.levels, self.backbone, self.recipe.image_size)[0] for item in self.items]

    @cached_property
    def object_weights(self) -> list[Array]:
        """For each item, the probability of each of its objects in a random choice over all the items."""
        samples = [item.sample for item in self.items]
        labels = np.concatenate([sample.labels[~sample.difficult] for sample in samples])
        class_weights = np.bincount(labels, minlength=self.class_count).clip(1) ** -CLASS_BALANCE
        class_weights /= class_weights[labels].sum()
        return [class_weights[sample.labels] * ~sample.difficult for sample in samples]

    @cached_property
    def crop_counts(self) -> Array:
        """(items, 2): each item's crops on objects, and its uniform crops, in an epoch. An epoch covers all cells."""
        areas = np.array([math.prod(level.map_size(self.backbone)) for level in self.input_levels]) / CROP_CELLS**2
        on_objects = areas.sum() * np.array([weights.sum() for weights in self.object_weights])
        return np.stack([OBJECT_CROP_FRACTION * on_objects, (1 - OBJECT_CROP_FRACTION) * areas], axis=1)

    @property
    def epoch_indices(self) -> Array:
        return np.repeat(np.arange(len(self.items)), np.rint(self.crop_counts.sum(axis=1)).clip(1).astype(np.int64))

    @property
    def crop_size(self) -> int:
        return CROP_CELLS + self.backbone.blob - 1

    @cached_property
    def window_boxes(self) -> Array:
        """The (N, 4) boxes of a crop's windows, in its pixels."""
        return canvas_boxes(self.get_crop_windows(1), self.backbone)

    def get_crop_windows(self, crop_count: int) -> Windows:
        """The windows of this many crops, each as a level. They are computed once for each count."""
        shapes = tuple(self.recipe.window_shapes(self.backbone))
        return get_windows(((self.crop_size, self.crop_size),) * crop_count, self.backbone.blob, shapes)

    def choose_default_step_count(self, dataset: Dataset) -> int:
        return max(MIN_STEPS, round(EPOCHS * len(self.epoch_indices) / self.items_per_step))

    def sample_item(self, index: int, rng: np.random.Generator, get_model: ModelGetter) -> Crop:
        sample, trunk_level, stride = self.items[index].sample, self.input_levels[index], self.backbone.stride
        feature_map, objects = self.cache.read_map(sample, trunk_level), trunk_level.to_canvas(sample.boxes)
        octave, center = self.sample_location(index, objects, rng)

        # The crop reaches past an edge of the map by the margin of the level's canvas, or more if the map is small.
        pool_size, margin = 2**octave, self.backbone.blob // 2
        max_start = np.maximum(np.array(feature_map.shape[1::-1]) - pool_size * CROP_CELLS, 0)
        start = (center / stride - pool_size * CROP_CELLS / 2).clip(0, max_start).astype(int) - pool_size * margin
        cells, is_inside = read_crop(feature_map, int(start[0]), int(start[1]), self.crop_size, pool_size)

        is_trained = is_on_level(objects, octave, len(self.items[index].levels)) | sample.difficult
        boxes = ((objects - np.tile(stride * start, 2)) / pool_size).astype(np.float32)
        is_used = is_trained & (box_ops.area(box_ops.clip(boxes, (stride * self.crop_size,) * 2)) > 0)
        is_object = is_used & ~sample.difficult
        targets = self.label_crop(boxes[is_object], sample.labels[is_object], boxes[is_used & sample.difficult])
        return Crop(cells, is_inside, *targets, rng)

    def sample_location(self, index: int, objects: Array, rng: np.random.Generator) -> tuple[int, Array]:
        """A crop's level, in octaves above the finest, and its centre (x, y) in pixels of the trunk's input."""
        level_count, (on_objects, uniform) = len(self.items[index].levels), self.crop_counts[index]
        if rng.random() * (on_objects + uniform) >= on_objects:
            areas = 0.25 ** np.arange(level_count)
            return int(rng.choice(level_count, p=areas / areas.sum())), rng.random(2) * self.input_levels[index].resized
        weights = self.object_weights[index]
        box = objects[[rng.choice(len(weights), p=weights / weights.sum())]]
        octave = int(rng.choice([octave for octave in range(level_count) if is_on_level(box, octave, level_count)[0]]))
        jitter = rng.uniform(-0.4, 0.4, 2) * CROP_CELLS * self.backbone.stride * 2**octave
        return octave, box_ops.centers(box)[0] + jitter

    def label_crop(self, objects: Array, object_labels: Array, ignored: Array) -> tuple[Array, Array, Array, Array]:
        """The last four arrays of a `Crop`, for the boxes in its pixels."""
        boxes = np.copy(self.window_boxes)
        labels = apply_label_function(get_label_function(self.recipe, self.label_function), boxes, objects, ignored)
        match = np.asarray(labels.match)
        is_matched = match >= 0
        object_indices = match[is_matched]
        class_indices, loss_weights = match.astype(np.int64), (match != UNUSED).astype(np.float32)
        class_indices[is_matched], boxes[is_matched] = object_labels[object_indices], objects[object_indices]
        window_counts = np.bincount(object_indices)[object_indices] / self.recipe.shape_count
        loss_weights[is_matched] = np.sqrt(np.minimum(2, WINDOWS_PER_OBJECT / window_counts))
        return class_indices.clip(-1), labels.target_probability * is_matched, boxes, loss_weights

    def collect_inputs(self, samples: Sequence[Crop]) -> Array:
        return subsample_cells([crop.cells[None, crop.is_inside[..., 0] > 0] for crop in samples])

    def compute_gradients(self, samples: Sequence[Crop], weights: Arrays) -> tuple[Array, Arrays]:
        xp, blob, shapes = self.cache.trunk.xp, self.backbone.blob, self.recipe.window_shapes(self.backbone)
        cells, is_inside = upload(concatenate_columns((crop.cells[None], crop.is_inside[None]) for crop in samples), xp)
        maps = project(cells, weights) * is_inside
        outputs = dense_forward(maps, weights, blob, shapes).outputs

        windows = self.get_crop_windows(len(samples))
        targets, offsets, loss_weights = self.build_targets(samples, windows, to_host(outputs))
        normalizer = self.items_per_step * len(self.window_boxes)
        loss, grad = call_loss_function(self.loss_function, outputs, *upload([targets, offsets], xp))
        magnitudes = abs(to_host(grad)).sum(axis=1) * loss_weights

        indices, probabilities, masks = self.sample_windows(samples, windows, magnitudes, weights)
        row_weights = (loss_weights[indices] / probabilities).astype(np.float32)
        targets, offsets, masks, row_weights = upload([targets[indices], offsets[indices], masks, row_weights], xp)
        counts = np.bincount(windows.shape[indices], minlength=len(shapes)).tolist()
        cell_indices = xp.asarray(compute_blob_indices(windows[indices], [maps.shape[1:3]] * len(samples), blob))
        blobs = gather(maps.reshape(-1, maps.shape[3]), cell_indices)
        batch = Batch(counts, targets, offsets, masks, normalizer, row_weights)
        head = compute_head_gradients(blobs, batch, weights, self.loss_function)
        assert head.grad is not None
        grad_maps = gather_backward(head.grad, cell_indices, is_inside.size).reshape(maps.shape)
        return loss / normalizer, head.grads | project_backward(grad_maps * is_inside, cells)

    def build_targets(self, crops: Sequence[Crop], windows: Windows, outputs: Array) -> tuple[Array, Array, Array]:
        """The class targets, the offset targets and the loss weights of all the crops' `windows`.

        A positive's target is multiplied by the IoU of its predicted box, so that the most exact box scores highest.
        """
        order = np.argsort(np.tile(self.get_crop_windows(1).shape, len(crops)), kind="stable")
        rows = [(crop.labels, crop.probabilities, crop.object_boxes, crop.loss_weights) for crop in crops]
        labels, probabilities, objects, loss_weights = (column[order] for column in concatenate_columns(rows))
        positives, offsets = np.flatnonzero(labels >= 0), np.zeros_like(objects)
        boxes, objects = canvas_boxes(windows[positives], self.backbone), objects[positives]
        offsets[positives] = box_ops.encode(boxes, objects)
        if self.recipe.regress:
            boxes = box_ops.decode(boxes, outputs[positives, -4:])
        probabilities[positives] *= compute_paired_iou(boxes, objects).clip(MIN_QUALITY)
        return build_class_targets(labels, probabilities, self.class_count), offsets, loss_weights

    def sample_windows(
        self, crops: Sequence[Crop], windows: Windows, magnitudes: Array, weights: Arrays
    ) -> tuple[Array, Array, Array]:
        """The sorted indices of the windows for the backward pass, their probabilities and their dropout masks."""
        rows = []
        for crop_index, crop in enumerate(crops):
            indices = np.flatnonzero(windows.level == crop_index)
            crop_magnitudes = magnitudes[indices] + 1e-9
            probabilities = np.minimum(1, BACKWARD_WINDOWS * crop_magnitudes / crop_magnitudes.sum())
            is_sampled = crop.rng.random(len(indices)) < probabilities
            masks = sample_masks(int(is_sampled.sum()), weights, self.recipe, crop.rng)
            rows.append((indices[is_sampled], probabilities[is_sampled], masks))
        indices, probabilities, masks = concatenate_columns(rows)
        order = np.argsort(indices)
        return indices[order], probabilities[order], masks[order]


def read_crop(feature_map: Array, left: int, top: int, size: int, pool_size: int) -> tuple[Array, Array]:
    """`Crop.cells` and `Crop.is_inside`: `size` x `size` cells of the map after average pooling by `pool_size`."""
    rows, columns, channels = feature_map.shape
    extent = size * pool_size
    y0, y1, x0, x1 = max(top, 0), min(top + extent, rows), max(left, 0), min(left + extent, columns)
    cells, counts = np.zeros((extent, extent, channels), np.float32), np.zeros((extent, extent, 1), np.float32)
    region = slice(y0 - top, y1 - top), slice(x0 - left, x1 - left)
    cells[region], counts[region] = as_float32(feature_map[y0:y1, x0:x1]), 1
    if pool_size > 1:
        cells, counts = (x.reshape(size, pool_size, size, pool_size, -1).sum(1).sum(2) for x in (cells, counts))
        cells /= counts.clip(1)
    return cells, counts.clip(0, 1)


def compute_paired_iou(a: Array, b: Array) -> Array:
    """(N,): the IoU of each of (N, 4) boxes with the box in the same row of the other array."""
    intersections = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0).prod(axis=1)
    return intersections / (box_ops.area(a) + box_ops.area(b) - intersections)
