"""Training of YOLO: a weighted sum of squared errors between the grid and its targets."""

from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array, upload
from mfc_np.backbones import Trunk
from mfc_np.backbones.backprop import backward, trace_forward
from mfc_np.baselines.shared_map.model import to_cells
from mfc_np.baselines.shared_map.recipe import Recipe as SharedMapRecipe
from mfc_np.baselines.shared_map.trainer import Gradient, SharedMapTrainer
from mfc_np.baselines.yolo.model import GRID_STRIDE, YOLO, get_cell_origins
from mfc_np.data.dataset import Dataset
from mfc_np.features.views import View
from mfc_np.nn.padding import crop_padded
from mfc_np.runtime import cache_lock
from mfc_np.runtime.parallel import single_threaded_blas

BOX_LOSS_WEIGHT = 5
NO_OBJECT_WEIGHT = 0.5
"""Most cells are empty. So the confidence of an empty cell has a lower weight in the loss, and a box a higher one."""


@dataclass(frozen=True)
class Recipe(SharedMapRecipe):
    """YOLO has a smaller image and narrower layers than the other two detectors with a shared map."""

    scale: float = 2.0
    hidden: int = 256
    default_epochs: float = 3


RECIPE = Recipe()


def grid_targets(boxes: Array, labels: Array, grid_size: int, class_count: int) -> Array:
    """Encode (N, 4) `boxes`, in grid cells, as the (S, S, 5 + K) grid that `grid_boxes` decodes.

    Because of the square roots, an error in the size has a larger loss for a small box than for a large one.
    If a cell contains several centres, its target is the largest of those objects.
    """
    targets = np.zeros((grid_size, grid_size, 5 + class_count), np.float32)
    for index in np.argsort(box_ops.area(boxes), kind="stable"):
        (column, row), center_offset = np.divmod(box_ops.centers(boxes[index]), 1)
        sqrt_size = np.sqrt(box_ops.box_sizes(boxes[index]) / grid_size)
        one_hot = np.arange(class_count) == labels[index]
        targets[int(row), int(column)] = 1, *center_offset, *sqrt_size, *one_hot
    return targets


def compute_grid_weights(targets: Array, ignore_mask: Array) -> Array:
    """Return the (S, S, 5 + K) weights of the squared errors.

    An empty cell has a weight only for its confidence. An empty cell in the (S, S) `ignore_mask` has no weight.
    """
    has_object = targets[:, :, 0] > 0
    weights = np.zeros_like(targets)
    weights[has_object] = 1
    weights[has_object, 1:5] = BOX_LOSS_WEIGHT
    weights[~has_object & ~ignore_mask, 0] = NO_OBJECT_WEIGHT
    return weights


def compute_grid_loss(logits: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """Return the lecture's sum of squares and its gradient. The targets are in [0, 1], so it applies a sigmoid."""
    predictions = nn.sigmoid(logits)
    loss, grad = nn.squared_error(predictions, targets, weights)
    return loss, nn.sigmoid_backward(grad, predictions)


def sample_grid_offset(map_length: int, grid_length: int, rng: np.random.Generator) -> int:
    """Return the grid's offset on one axis of the map, in map cells. The longer contains the shorter, to one cell."""
    difference = map_length - grid_length
    return int(rng.integers(min(difference, 0) - 1, max(difference, 0) + 2))


def compute_loss(model: YOLO, shared_map: Array, view: View, rng: np.random.Generator) -> Gradient:
    """Return `compute_grid_loss` for a grid at a random offset. Its targets are the objects over half inside it."""
    sample, grid_size, class_count = view.sample, model.side, len(model.classes)
    _, row_count, column_count, _ = shared_map.shape
    grid_length = GRID_STRIDE * grid_size
    top = sample_grid_offset(row_count, grid_length, rng)
    left = sample_grid_offset(column_count, grid_length, rng)

    map_boxes = to_cells(sample.boxes, view.level, model.trunk.architecture)
    boxes = (map_boxes - [left, top, left, top]) / GRID_STRIDE
    clipped_boxes = box_ops.clip(boxes, (grid_size, grid_size))
    is_target = ~sample.difficult & (box_ops.area(clipped_boxes) > box_ops.area(boxes) / 2)
    targets = grid_targets(clipped_boxes[is_target], sample.labels[is_target], grid_size, class_count)
    cell_boxes = box_ops.cxcywh_to_xyxy(get_cell_origins(grid_size) + 0.5, np.ones(2))
    ignore_mask = (box_ops.intersection(cell_boxes, clipped_boxes[~is_target]) > 0).any(axis=1)
    error_weights = compute_grid_weights(targets, ignore_mask.reshape(grid_size, grid_size))
    targets, error_weights = upload([targets, error_weights], model.xp)

    layers, weights = model.build_layers(model.settings, class_count), model.weights.on_device
    trace = trace_forward(layers, weights, crop_padded(shared_map, top, left, grid_length, grid_length))
    loss, grad = compute_grid_loss(trace[-1][0], targets, error_weights)

    grad, grads = backward(layers, weights, trace, grad[None])
    return loss, crop_padded(grad, -top, -left, row_count, column_count), grads


@cache_lock.lock_cache()
@single_threaded_blas()
def train(
    dataset: Dataset, trunk: Trunk, recipe: SharedMapRecipe = RECIPE, seed: int = 0, executor: Executor | None = None
) -> YOLO:
    """Train a model for the classes of `dataset`. An interrupted run resumes from its checkpoint."""
    return SharedMapTrainer(YOLO, dataset, trunk, recipe, seed, executor).train_model(compute_loss)
