"""Training on a one-pass backbone: each image has one cached map, from which any level can be resampled."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array, Arrays, to_host
from mfc_np.backbones import Architecture
from mfc_np.features.fast.float16 import as_float32
from mfc_np.features.levels import Level
from mfc_np.features.projection import project, project_backward
from mfc_np.features.resampling import Grids, build_grids
from mfc_np.multifc.fast.blobs import compute_blob_offsets
from mfc_np.multifc.pyramid import level_cells_to_map, trunk_levels
from mfc_np.multifc.refinement import compute_box_grids
from mfc_np.multifc.scales import sample_random_pyramid
from mfc_np.multifc.training import refiner
from mfc_np.multifc.training.backprop import compute_head_gradients
from mfc_np.multifc.training.examples import TrainingItem
from mfc_np.multifc.training.samplers import ModelGetter, SampledWindows, WindowSampler, subsample_cells
from mfc_np.multifc.windows import Windows, canvas_boxes, image_boxes

HARD_NEGATIVE_FRACTION = 1 / 3
"""Hard negatives are windows of the inference pyramid. After mining, this fraction of the samples uses that pyramid."""

PROPOSALS_PER_ITEM = 32


def compute_window_grids(
    windows: Windows, levels: Sequence[Level], backbone: Architecture, map_size: tuple[int, ...]
) -> Grids:
    """The grids that resample the windows' blobs directly from the one-pass map, without building the levels' maps."""
    blob = backbone.blob
    row_offsets, is_row_inside = compute_blob_offsets(windows.height, blob)
    column_offsets, is_column_inside = compute_blob_offsets(windows.width, blob)
    left, top = windows.column + column_offsets[:, 0], windows.row + row_offsets[:, 0]
    boxes = np.stack([left, top, left + blob, top + blob], axis=1).astype(np.float64)
    for level_index, level in enumerate(levels):
        level_mask = windows.level == level_index
        boxes[level_mask] = level_cells_to_map(boxes[level_mask], level, backbone, map_size)
    grids = build_grids(boxes, (blob, blob), map_size)
    return Grids(grids.y_weights * is_row_inside[:, :, None], grids.x_weights * is_column_inside[:, :, None])


@dataclass
class OnePassSampler(WindowSampler):
    """Each item is an image with its inference levels. A sample uses a random pyramid instead.

    The refiner shares the projection, so it trains in the same run.
    """

    items_per_step: ClassVar[int] = 8
    windows_per_item: ClassVar[int] = 64
    shards_per_step: ClassVar[int] = 4

    def sample_item(self, index: int, rng: np.random.Generator, get_model: ModelGetter) -> SampledWindows | None:
        item = self.items[index]
        sample = item.sample
        (trunk_level,) = trunk_levels(item.levels, self.backbone, self.recipe.image_size)
        feature_map = self.cache.read_map(sample, trunk_level)
        if self.hard_negative_indices is not None and rng.random() < HARD_NEGATIVE_FRACTION:
            return self.sample_balanced(item, feature_map, self.hard_negative_indices[index], rng)
        if rng.random() < 1 / 2:  # the flipped map approximates the map of the flipped image
            sample = replace(sample, boxes=box_ops.flip_boxes(sample.boxes, sample.size[0]))
            feature_map = feature_map[:, ::-1]
        levels = sample_random_pyramid(sample.size, self.backbone, len(item.levels), rng)
        return self.sample_balanced(TrainingItem(sample, levels), feature_map, None, rng)

    def collect_inputs(self, samples: Sequence[SampledWindows]) -> Array:
        return subsample_cells([sampled.inputs for sampled in samples])

    def compute_gradients(self, samples: Sequence[SampledWindows], weights: Arrays) -> tuple[Array, Arrays]:
        xp, map_sizes = self.cache.trunk.xp, [sampled.inputs.shape[:2] for sampled in samples]
        cells = np.concatenate([sampled.inputs.reshape(-1, sampled.inputs.shape[2]) for sampled in samples])
        cells = as_float32(cells, xp)
        projected = refiner.split_rows(project(cells, weights), [rows * columns for rows, columns in map_sizes])
        maps = [map_cells.reshape(*map_size, -1) for map_cells, map_size in zip(projected, map_sizes, strict=True)]

        batch, order = self.build_batch(samples, weights)
        grids = [
            compute_window_grids(sampled.windows, sampled.item.levels, self.backbone, map_size)
            for sampled, map_size in zip(samples, map_sizes, strict=True)
        ]
        blobs = refiner.resample_maps(maps, grids)[xp.asarray(order)]
        head = compute_head_gradients(blobs, batch, weights, self.loss_function)
        assert head.grad is not None
        inverse_order = np.argsort(order)
        loss, grads = head.loss, head.grads
        map_grads = refiner.resample_maps_backward(head.grad[xp.asarray(inverse_order)], grids)

        if self.recipe.refine:
            window_counts = [len(sampled.windows) for sampled in samples]
            outputs = refiner.split_rows(to_host(head.outputs)[inverse_order], window_counts)
            labeled = list(map(self.label_proposals, samples, outputs))
            refiner_loss, refiner_map_grads, refiner_grads = refiner.compute_refiner_gradients(
                maps, labeled, weights, self, self.items_per_step * PROPOSALS_PER_ITEM
            )
            loss, grads = loss + refiner_loss, grads | refiner_grads
            map_grads = list(map(operator.add, map_grads, refiner_map_grads))
        grad_cells = xp.concatenate([grad.reshape(-1, grad.shape[2]) for grad in map_grads])
        return loss, grads | project_backward(grad_cells, cells)

    def label_proposals(self, sampled: SampledWindows, outputs: Array) -> refiner.LabeledBoxes:
        """The refiner's training boxes for one sample. No gradient flows into their coordinates."""
        sample = sampled.item.sample
        boxes, targets, objects = refiner.label_boxes(self.propose_boxes(sampled, outputs), sample, self.class_count)
        grids = compute_box_grids(boxes, sample.size, sampled.inputs.shape[:2])
        return refiner.LabeledBoxes(grids, targets, box_ops.encode(boxes, objects), sampled.rng)

    def propose_boxes(self, sampled: SampledWindows, outputs: Array) -> Array:
        """The regressed (N, 4) boxes, on the image, of the sampled windows with the highest objectness."""
        indices = np.argsort(nn.softmax(outputs[:, :-4])[:, -1], kind="stable")[:PROPOSALS_PER_ITEM]
        windows = sampled.windows[indices]
        noise = refiner.PROPOSAL_NOISE * sampled.rng.standard_normal((len(indices), 4), np.float32)
        boxes = box_ops.decode(canvas_boxes(windows, self.backbone), outputs[indices, -4:] + noise)
        return refiner.clip_boxes(image_boxes(windows, sampled.item.levels, boxes), sampled.item.sample)
