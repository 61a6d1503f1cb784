"""Training of R-CNN in stages with separate losses: the SVMs, the box regression and the calibration."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.linalg

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array, Arrays
from mfc_np.backbones import Trunk
from mfc_np.baselines.common import svm
from mfc_np.baselines.common.examples import limit_image_count, sample_boxes, tile_training_images
from mfc_np.baselines.common.selective_search import PEAK_BYTES, get_proposals
from mfc_np.baselines.rcnn.model import RCNN, Settings, compute_crop_features, load_crop_maps
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.features import disk
from mfc_np.runtime import cache_lock, storage, validation
from mfc_np.runtime.parallel import single_threaded_blas
from mfc_np.runtime.progress import map_with_progress
from mfc_np.training import standardization
from mfc_np.training.initialization import compute_pca_projection
from mfc_np.training.loop import summarize_training
from mfc_np.training.matching import match_boxes
from mfc_np.training.recipe import convert_numpy_fields, extract_settings, validate_seed

POSITIVE_IOU = 0.6
REGRESSION_IOU = 0.45
"""The regression is fitted on the boxes whose IoU with an object is at least this."""

PROJECTION_IMAGE_COUNT = 60


@dataclass(frozen=True)
class Recipe(Settings):
    """The model's settings and its training hyperparameters. At most `images` images supply `crops` crops each."""

    images: int = 1500
    crops: int = 28
    svm_penalty: float = 300.0
    ridge_penalty: float = 3000.0

    def __post_init__(self) -> None:
        convert_numpy_fields(self)
        super().__post_init__()
        validation.validate_integer("images", self.images, 1, 10**6)
        validation.validate_integer("crops", self.crops, 3, 5000)
        validation.validate_float("svm_penalty", self.svm_penalty, 0, 1e9)
        validation.validate_float("ridge_penalty", self.ridge_penalty, 0.001, 1e12)

    @property
    def settings(self) -> Settings:
        """The fields that the model stores."""
        return extract_settings(self, Settings)


RECIPE = Recipe()


def sample_training_crops(trunk: Trunk, recipe: Recipe, sample: Sample) -> tuple[Array, Array]:
    """Return the boxes and the maps of random objects, of proposals on objects, and of other proposals.

    The seed depends only on the image, so that every run uses the same cached maps.
    """
    rng = np.random.default_rng(sample.seed)
    object_boxes = rng.permutation(sample.boxes[~sample.difficult])[: recipe.crops // 3]
    proposals = get_proposals(sample, recipe.proposals, cache=True)
    is_on_object = match_boxes(proposals, sample).iou >= REGRESSION_IOU
    sampled_indices = sample_boxes(is_on_object, ~is_on_object, recipe.crops - len(object_boxes), 1 / 4, rng)
    boxes = np.concatenate([object_boxes, proposals[sampled_indices]])
    return boxes, load_crop_maps(trunk, sample, boxes, recipe.cells)


def extract_examples(
    trunk: Trunk, recipe: Recipe, projection: Arrays, class_count: int, sample: Sample
) -> tuple[Array, ...]:
    """Return the (N, D) features, (N, K) signs, (N, 4) offsets and (N,) regression mask of an image's crops."""
    boxes, maps = sample_training_crops(trunk, recipe, sample)
    matches = match_boxes(boxes, sample)
    features = compute_crop_features(maps, projection)
    signs = svm.compute_target_signs(boxes, sample, class_count, POSITIVE_IOU)
    offsets = box_ops.encode(boxes, matches.box)
    return features, signs, offsets, matches.iou >= REGRESSION_IOU


def fit_projection(cells: Array, channel_count: int) -> Arrays:
    """Return the layer that projects (M, C) `cells` onto their first `channel_count` principal components."""
    statistics = standardization.fit_standardization("projection", cells)
    components = compute_pca_projection(statistics.apply(cells), channel_count)
    return statistics.fold({"projection/weight": components, "projection/bias": np.zeros(channel_count, np.float32)})


def fit_ridge(features: Array, targets: Array, penalty: float) -> tuple[Array, Array]:
    """Return the weight and the bias that minimise `squared error + penalty * |weight| ** 2`.

    Setting the gradient to zero gives a system of linear equations.
    """
    mean = features.mean(axis=0)
    centered = features - mean
    gram = centered.T @ centered + penalty * np.eye(len(mean))
    weight = scipy.linalg.solve(gram, centered.T @ targets, assume_a="pos").astype(np.float32)
    return weight, targets.mean(axis=0) - mean @ weight


def check_cache_space(
    trunk: Trunk, recipe: Recipe, train_samples: Sequence[Sample], calibration_samples: Sequence[Sample]
) -> None:
    """Raise `MfcError` if the disk has no space for the crops' maps.

    The run's crops are not known yet, so all the cached crops are assumed to be among them.
    """
    crop_count = recipe.crops * len(train_samples) + recipe.proposals * len(calibration_samples)
    required_bytes = 2 * crop_count * recipe.cells**2 * trunk.architecture.count_channels(passthrough=True)
    directory = disk.get_features_directory()
    cached_bytes = sum(path.stat().st_size for path in (directory / "crops").glob("*/*.npy"))
    storage.check_disk_space(directory, max(0, required_bytes - cached_bytes), "the cached features")


@cache_lock.lock_cache()
@single_threaded_blas()
def train(
    dataset: Dataset, trunk: Trunk, recipe: Recipe = RECIPE, seed: int = 0, executor: Executor | None = None
) -> RCNN:
    """Train a model for the classes of `dataset`. The crops' maps are cached, so an interrupted run repeats little."""
    recipe.check_backbone(trunk.architecture)
    validate_seed(seed)
    dataset = limit_image_count(dataset, recipe.images)
    train_set, calibration_set = svm.split_for_calibration(dataset)
    samples = tile_training_images(train_set).samples
    check_cache_space(trunk, recipe, samples, calibration_set.samples)

    crop_image = partial(sample_training_crops, trunk, recipe)
    crops = map_with_progress(crop_image, samples[:PROJECTION_IMAGE_COUNT], "projecting", executor, PEAK_BYTES)
    cells = np.concatenate([maps.reshape(-1, maps.shape[3]) for _, maps in crops])
    weights = fit_projection(cells, recipe.projection)

    extract_image_examples = partial(extract_examples, trunk, recipe, weights, len(dataset.classes))
    examples = map_with_progress(extract_image_examples, samples, "cropping", executor, PEAK_BYTES)
    features, signs, offsets, regression_mask = map(np.concatenate, zip(*examples, strict=True))
    ridge = fit_ridge(features[regression_mask], offsets[regression_mask], recipe.ridge_penalty)
    weights["ridge/weight"], weights["ridge/bias"] = ridge
    weights["svm/weight"], weights["svm/bias"] = svm.fit_svms(features, signs, recipe.svm_penalty)
    weights["calibration"] = svm.INITIAL_CALIBRATION

    model = RCNN(trunk, dataset.classes, weights, recipe.settings)
    svm.calibrate_scores(model, calibration_set, executor)
    model.training = summarize_training(dataset, recipe, seed)
    return model
