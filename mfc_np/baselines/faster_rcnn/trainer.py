"""Training of Faster R-CNN: both networks jointly on a frozen trunk, or in four steps with fine-tuning."""

import logging
from concurrent.futures import Executor

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, module_of, to_host, upload
from mfc_np.backbones import Trunk
from mfc_np.backbones.backprop import backward, trace_forward
from mfc_np.baselines.common.examples import sample_boxes
from mfc_np.baselines.fast_rcnn import trainer as fast_rcnn
from mfc_np.baselines.faster_rcnn.anchors import ANCHORS_PER_CELL, anchor_targets, anchors
from mfc_np.baselines.faster_rcnn.model import FasterRCNN, build_proposal_layers
from mfc_np.baselines.shared_map.model import from_cells, to_cells
from mfc_np.baselines.shared_map.recipe import Recipe
from mfc_np.baselines.shared_map.trainer import Gradient, SharedMapTrainer
from mfc_np.data.dataset import Dataset
from mfc_np.features.views import View
from mfc_np.runtime import cache_lock
from mfc_np.runtime.parallel import single_threaded_blas
from mfc_np.training.matching import match_boxes

logger = logging.getLogger(__name__)

ANCHORS_PER_VIEW = 128
POSITIVE_FRACTION = 1 / 2
BOX_LOSS_WEIGHT = 10
"""The lecture's lambda."""

RECIPE = Recipe()


def compute_anchor_loss(outputs: Array, targets: Array, offsets: Array) -> tuple[Array, Array]:
    """Return the lecture's loss and its gradient, for (N, 5) `outputs`, (N, 1) `targets` p* and (N, 4) `offsets` t*.

    The loss is `sum(log loss) / N + lambda * sum(p* * smooth L1) / (N * k)`, where a cell has k anchors.
    """
    xp = module_of(outputs)
    count = max(len(outputs), 1)
    log_loss, log_grad = nn.binary_cross_entropy(outputs[:, :1], targets, xp.ones(targets.shape, outputs.dtype))
    box_loss, box_grad = nn.smooth_l1(outputs[:, 1:], offsets, BOX_LOSS_WEIGHT / ANCHORS_PER_CELL * targets)
    grad = xp.concatenate([log_grad, box_grad], axis=1)
    return (log_loss + box_loss) / count, grad / count


def compute_proposal_loss(
    model: FasterRCNN, shared_map: Array, view: View, rng: np.random.Generator
) -> tuple[Gradient, Array]:
    """Return `compute_anchor_loss` for a random sample of anchors, and the network's outputs for all the anchors."""
    sample, backbone, xp = view.sample, model.trunk.architecture, model.xp
    all_anchors = anchors(*shared_map.shape[1:3])
    object_boxes = to_cells(sample.boxes[~sample.difficult], view.level, backbone)
    is_positive, is_negative, offsets = anchor_targets(all_anchors, object_boxes)
    sampled_indices = sample_boxes(is_positive, is_negative, ANCHORS_PER_VIEW, POSITIVE_FRACTION, rng)
    ignore_mask = match_boxes(from_cells(all_anchors[sampled_indices], view.level, backbone), sample).ignore_mask
    sampled_indices = sampled_indices[is_positive[sampled_indices] | ~ignore_mask]
    targets, offsets = upload([is_positive[sampled_indices, None].astype(np.float32), offsets[sampled_indices]], xp)
    device_indices = xp.asarray(sampled_indices)

    layers, weights = build_proposal_layers(model.settings), model.weights.on_device
    trace = trace_forward(layers, weights, shared_map)
    outputs = trace[-1]
    loss, sampled_grad = compute_anchor_loss(outputs.reshape(-1, 5)[device_indices], targets, offsets)

    grad = xp.zeros((len(all_anchors), 5), shared_map.dtype)
    grad[device_indices] = sampled_grad
    map_grad, grads = backward(layers, weights, trace, grad.reshape(outputs.shape))
    return (loss, map_grad, grads), outputs


def compute_loss(model: FasterRCNN, shared_map: Array, view: View, rng: np.random.Generator) -> Gradient:
    """Return the sum of the two networks' losses. The gradient treats the proposals' coordinates as constants."""
    (loss, map_grad, grads), outputs = compute_proposal_loss(model, shared_map, view, rng)
    proposals = model.select_proposals(to_host(outputs), view.level, model.proposal_counts[0])
    region_loss, region_map_grad, region_grads = fast_rcnn.compute_region_loss(model, shared_map, view, proposals, rng)
    return loss + region_loss, map_grad + region_map_grad, grads | region_grads


def train_alternating(trainer: SharedMapTrainer[FasterRCNN]) -> FasterRCNN:
    """Train in the lecture's four steps, after which both networks share one fine-tuned trunk."""

    def compute_rpn_loss(model: FasterRCNN, shared_map: Array, view: View, rng: np.random.Generator) -> Gradient:
        gradient, _ = compute_proposal_loss(model, shared_map, view, rng)
        return gradient

    def compute_step_2_loss(model: FasterRCNN, shared_map: Array, view: View, rng: np.random.Generator) -> Gradient:
        step_1_map = step_1_model.convolve(view.sample, view.level)
        proposals = step_1_model.propose(view.sample, step_1_map, view.level, model.proposal_counts[0])
        return fast_rcnn.compute_region_loss(model, shared_map, view, proposals, rng)

    logger.info("step 1 of 4: the proposal network, with the last block")
    parameters = trainer.initialize_parameters()
    trainer.train_parameters(parameters, compute_rpn_loss)
    step_1_model = trainer.build_model(parameters)

    logger.info("step 2 of 4: the region network on those proposals, with the last block reset")
    parameters = trainer.initialize_parameters()
    trainer.train_parameters(parameters, compute_step_2_loss)

    logger.info("step 3 of 4: only the proposal network, on that block")
    trainer.train_parameters(parameters, compute_rpn_loss, only_heads=True)

    logger.info("step 4 of 4: only the region network, on the new proposals")
    trainer.train_parameters(parameters, fast_rcnn.compute_loss, only_heads=True)
    return trainer.finish_training(parameters)


@cache_lock.lock_cache()
@single_threaded_blas()
def train(
    dataset: Dataset, trunk: Trunk, recipe: Recipe = RECIPE, seed: int = 0, executor: Executor | None = None
) -> FasterRCNN:
    """Train a model for the classes of `dataset`. An interrupted run resumes from its checkpoint."""
    trainer = SharedMapTrainer(FasterRCNN, dataset, trunk, recipe, seed, executor)
    return train_alternating(trainer) if recipe.fine_tune else trainer.train_model(compute_loss)
