"""Faster R-CNN (Ren et al., 2015): Fast R-CNN whose proposals come from a small network on the same map."""

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array, to_host
from mfc_np.backbones.layers import Conv, forward
from mfc_np.baselines.common.proposal_scoring import ALL_PROPOSALS
from mfc_np.baselines.fast_rcnn.model import FastRCNN, build_region_layers
from mfc_np.baselines.faster_rcnn.anchors import ANCHORS_PER_CELL, anchors
from mfc_np.baselines.shared_map.model import Settings, from_cells
from mfc_np.data.images import ImageSource
from mfc_np.features.levels import Level
from mfc_np.nn.fast.nms import nms
from mfc_np.runtime.parallel import lock_device

PROPOSAL_NMS_IOU = 0.7
PRE_NMS_FACTOR = 10
"""The input of NMS has this many top-scoring anchors for each requested proposal."""


def build_proposal_layers(settings: Settings) -> tuple[Conv, ...]:
    """Return the layers from a cell's 3x3 neighbourhood to five outputs for each of its anchors.

    The first output is the objectness logit. The other four are offsets.
    """
    return (
        Conv("proposal/conv", settings.projection, settings.projection, kernel=3, pad=1),
        Conv("proposal/out", settings.projection, ANCHORS_PER_CELL * 5, kernel=1, relu=False),
    )


class FasterRCNN(FastRCNN):
    """The proposal network and the region network read the same shared map."""

    detector_type = "faster-rcnn"
    proposal_counts = (150, 600, 2400, 9600, ALL_PROPOSALS)

    @classmethod
    def build_layers(cls, settings: Settings, class_count: int) -> tuple[Conv, ...]:
        return build_proposal_layers(settings) + build_region_layers(settings, class_count)

    def propose(self, image: ImageSource, shared_map: Array, level: Level, count: int, cache: bool = False) -> Array:
        with lock_device(self.xp):
            outputs = to_host(forward(build_proposal_layers(self.settings), self.weights.on_device, shared_map))
        return self.select_proposals(outputs, level, count)

    def select_proposals(self, outputs: Array, level: Level, count: int) -> Array:
        """Return at most `count` boxes in image pixels: the anchors with the highest logits, after regression and NMS.

        `outputs` is the proposal network's (1, rows, columns, ANCHORS_PER_CELL * 5) array, on the host.
        """
        all_anchors = anchors(*outputs.shape[1:3])
        outputs = outputs.reshape(-1, 5)
        top_indices = np.argsort(-outputs[:, 0])[: PRE_NMS_FACTOR * count]
        logits, offsets = outputs[top_indices, 0], outputs[top_indices, 1:]

        cell_boxes = box_ops.decode(all_anchors[top_indices], offsets)
        boxes = box_ops.clip(from_cells(cell_boxes, level, self.trunk.architecture), level.original)
        size_mask = box_ops.box_sizes(boxes).min(axis=1) > max(level.original) / 1000
        if not size_mask.any():
            return np.array([[0, 0, *level.original]], np.float32)
        boxes, logits = boxes[size_mask], logits[size_mask]
        return boxes[nms(boxes, logits, PROPOSAL_NMS_IOU, count)]
