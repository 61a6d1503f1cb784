"""YOLO (Redmon et al., 2016): no proposals. Each cell of an S x S grid predicts the object whose centre it contains."""

import math

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array, Arrays, to_host
from mfc_np.backbones.layers import Conv, forward
from mfc_np.baselines.common.base import Candidates
from mfc_np.baselines.shared_map.model import Settings, SharedMap, from_cells
from mfc_np.data.images import ImageSource
from mfc_np.detector import Options
from mfc_np.features.levels import Level
from mfc_np.nn.padding import crop_padded
from mfc_np.runtime.parallel import lock_device

GRID_STRIDE = 2
"""A cell of the grid is 2 x 2 cells of the shared map."""


def get_cell_origins(grid_size: int) -> Array:
    """Return the (S * S, 2) top left (x, y) corners of the grid's cells, in row-major order."""
    y, x = np.indices((grid_size, grid_size), np.float32).reshape(2, -1)
    return np.stack([x, y], axis=1)


def grid_boxes(grid: Array) -> tuple[Array, Array]:
    """Decode an (S, S, 5 + K) `grid` to (S * S, 4) boxes in grid cells, and their (S * S, K) scores.

    A cell has, in order:
    - a confidence;
    - the offset of the box's centre within the cell;
    - the square roots of the box's width and height, as fractions of the grid's;
    - a probability for each class.
    """
    grid_size = len(grid)
    cells = grid.reshape(grid_size * grid_size, -1)
    confidence, center_offsets, sqrt_sizes, probabilities = np.split(cells, [1, 3, 5], axis=1)
    boxes = box_ops.cxcywh_to_xyxy(get_cell_origins(grid_size) + center_offsets, grid_size * sqrt_sizes**2)
    return boxes, confidence * probabilities


class YOLO(SharedMap):
    """Three convolutions compute the grid from the shared map."""

    detector_type = "yolo"

    @classmethod
    def build_layers(cls, settings: Settings, class_count: int) -> tuple[Conv, ...]:
        return (
            Conv("grid/conv1", settings.projection, settings.hidden, kernel=4, stride=GRID_STRIDE, pad=1),
            Conv("grid/conv2", settings.hidden, settings.hidden, kernel=3, pad=1),
            Conv("grid/out", settings.hidden, 5 + class_count, kernel=1, relu=False),
        )

    @classmethod
    def get_initial_biases(cls, class_count: int) -> Arrays:
        """Initially, a cell predicts that it is empty and that all classes are equally likely."""
        return {"grid/out/bias": np.array([-3, 0, 0, 0, 0, *[-np.log(class_count)] * class_count], np.float32)}

    @property
    def side(self) -> int:
        """S: the number of grid cells that cover the image's longer side."""
        backbone = self.trunk.architecture
        row_count, _ = self.plan((1, 1)).map_size(backbone)
        shared_row_count = row_count * backbone.stride // backbone.fine_stride
        return math.ceil(shared_row_count / GRID_STRIDE)

    def classify(self, shared_map: Array, level: Level) -> Candidates:
        """Return the box and the scores of each cell. The shared map is aligned with the grid's top left corner."""
        layers = self.build_layers(self.settings, len(self.classes))
        with lock_device(self.xp):
            square_map = crop_padded(shared_map, 0, 0, GRID_STRIDE * self.side, GRID_STRIDE * self.side)
            logits = to_host(forward(layers, self.weights.on_device, square_map))[0]
        boxes, scores = grid_boxes(nn.sigmoid(logits))
        return Candidates(from_cells(GRID_STRIDE * boxes, level, self.trunk.architecture), scores)

    def candidates(self, image: ImageSource, options: Options, cache: bool = False) -> Candidates:
        level = self.plan(image.size)
        shared_map = self.convolve(image, level, cache)
        return self.classify(shared_map, level)
