"""Training of Fast R-CNN: one joint loss for the class and the box of each region."""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array, upload
from mfc_np.backbones import Trunk
from mfc_np.backbones.backprop import backward, trace_forward
from mfc_np.backbones.layers import add_bias_shapes, get_kernel_shapes
from mfc_np.baselines.common import selective_search
from mfc_np.baselines.common.examples import sample_boxes
from mfc_np.baselines.fast_rcnn.model import POOLED_SIZE, FastRCNN, build_region_layers
from mfc_np.baselines.shared_map.model import to_cells
from mfc_np.baselines.shared_map.recipe import Recipe
from mfc_np.baselines.shared_map.trainer import Gradient, SharedMapTrainer
from mfc_np.data.dataset import Dataset
from mfc_np.features.views import View
from mfc_np.nn.fast import roi
from mfc_np.runtime import cache_lock
from mfc_np.runtime.parallel import single_threaded_blas
from mfc_np.runtime.progress import map_with_progress
from mfc_np.training.losses import compute_joint_loss
from mfc_np.training.matching import match_boxes

REGIONS_PER_VIEW = 48
POSITIVE_IOU = 0.5
POSITIVE_FRACTION = 1 / 3

RECIPE = Recipe(default_epochs=3)


def compute_region_loss(
    model: FastRCNN, shared_map: Array, view: View, proposals: Array, rng: np.random.Generator
) -> Gradient:
    """Return the region network's mean loss on a random sample of the `proposals` and the ground-truth boxes."""
    sample, class_count, weights = view.sample, len(model.classes), model.weights.on_device
    layers = build_region_layers(model.settings, class_count)
    boxes = np.concatenate([proposals, sample.boxes[~sample.difficult]])
    matches = match_boxes(boxes, sample)
    is_positive = matches.iou >= POSITIVE_IOU
    is_negative = ~is_positive & ~matches.ignore_mask
    sampled_indices = sample_boxes(is_positive, is_negative, REGIONS_PER_VIEW, POSITIVE_FRACTION, rng)
    region_count = len(sampled_indices)
    if region_count == 0:  # a crowd covers the whole image
        zeros = {name: model.xp.zeros_like(weights[name]) for name in add_bias_shapes(get_kernel_shapes(layers))}
        return model.xp.zeros(()), model.xp.zeros_like(shared_map), zeros

    regions = to_cells(boxes[sampled_indices], view.level, model.trunk.architecture)
    object_boxes = to_cells(matches.box[sampled_indices], view.level, model.trunk.architecture)
    labels = np.where(is_positive, matches.label, class_count)[sampled_indices]  # the background is the last class
    one_hot = (labels[:, None] == np.arange(class_count + 1)).astype(np.float32)
    targets, offsets = upload([one_hot, box_ops.encode(regions, object_boxes)], model.xp)

    bins = roi.compute_roi_bins(regions, shared_map[0], POOLED_SIZE)
    pooled = roi.roi_pool(shared_map[0], bins)
    trace = trace_forward(layers, weights, pooled)
    loss, grad = compute_joint_loss(trace[-1][:, 0, 0], targets, offsets)

    grad, grads = backward(layers, weights, trace, grad[:, None, None] / region_count)
    map_grad = roi.roi_pool_backward(grad, shared_map[0], bins, pooled)
    return loss / region_count, map_grad[None], grads


def compute_loss(model: FastRCNN, shared_map: Array, view: View, rng: np.random.Generator) -> Gradient:
    """Return `compute_region_loss` for the proposals of `model`."""
    proposals = model.propose(view.sample, shared_map, view.level, model.proposal_counts[0], cache=True)
    return compute_region_loss(model, shared_map, view, proposals, rng)


@cache_lock.lock_cache()
@single_threaded_blas()
def train(
    dataset: Dataset, trunk: Trunk, recipe: Recipe = RECIPE, seed: int = 0, executor: Executor | None = None
) -> FastRCNN:
    """Train a model for the classes of `dataset`. An interrupted run resumes from its checkpoint."""
    trainer = SharedMapTrainer(FastRCNN, dataset, trunk, recipe, seed, executor)
    fill_cache = partial(selective_search.get_proposals, count=1, cache=True)
    list(map_with_progress(fill_cache, trainer.samples, "selective search", executor, selective_search.PEAK_BYTES))
    return trainer.train_model(compute_loss)
