"""One linear SVM for each class, and the sigmoid that converts margins to scores. Both are fitted on the host."""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.detector import Detector
from mfc_np.evaluation import predict_dataset
from mfc_np.metrics import matching
from mfc_np.metrics.ground_truth import GroundTruth
from mfc_np.training import holdout
from mfc_np.training.linear import fit_linear
from mfc_np.training.matching import NEGATIVE_IOU_THRESHOLD

MAX_ITERATIONS = 100
CALIBRATION_IMAGE_COUNT = 40
INITIAL_CALIBRATION = np.array([3, 0], np.float32)
"""The slope and the offset of the sigmoid before they are fitted."""


def compute_target_signs(boxes: Array, sample: Sample, class_count: int, positive_iou: float) -> Array:
    """Return the SVMs' (N, K) targets for (N, 4) `boxes`.

    A target is 1 if the box's IoU with an object of the class is at least `positive_iou`.
    It is -1 if the IoU with every object of the class is under `NEGATIVE_IOU_THRESHOLD`.
    Otherwise it is 0, and the SVM of that class ignores the box.
    """
    signs = np.full((len(boxes), class_count), -1, np.float32)
    ious = box_ops.crowd_iou(boxes, sample.boxes, sample.crowd)
    box_indices, object_indices = np.nonzero(ious >= NEGATIVE_IOU_THRESHOLD)
    signs[box_indices, sample.labels[object_indices]] = 0
    box_indices, object_indices = np.nonzero((ious >= positive_iou) & ~sample.difficult)
    signs[box_indices, sample.labels[object_indices]] = 1
    return signs


def fit_svms(features: Array, signs: Array, penalty: float, positive_weight: float = 2) -> tuple[Array, Array]:
    """Return the (C, K) weight and (K,) bias for (N, C) `features`, which it centres, and (N, K) `signs`."""
    mean = features.mean(axis=0)
    features -= mean
    example_weights = np.float32(positive_weight) * (signs > 0) + (signs < 0)
    loss_function = partial(nn.hinge, signs=signs, weights=example_weights)
    initial_bias = np.full(signs.shape[1], -1)
    weight, bias = fit_linear(features, loss_function, penalty, initial_bias, MAX_ITERATIONS)
    return weight, bias - mean @ weight


def split_for_calibration(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Return a training set and a calibration set. An SVM's margins are too large on its training images."""
    return holdout.split_holdout(dataset, min(CALIBRATION_IMAGE_COUNT, len(dataset.samples) // 5))


def calibrate_scores(model: Detector, dataset: Dataset, executor: Executor | None = None) -> None:
    """Fit the model's calibration so that a score is the probability of a true positive (Platt scaling).

    The calibration is unchanged unless `dataset` gives both true and false positives.
    """
    scores, is_true_positive = _match_detections(model, dataset, executor)
    true_count = sum(is_true_positive)
    false_count = len(is_true_positive) - true_count
    if true_count == 0 or false_count == 0:
        return
    probabilities = np.clip(scores, 1e-6, 1 - 1e-6)[:, None]
    logits = np.log(probabilities / (1 - probabilities))
    # Smoothed targets keep the slope finite if the true and false positives are separable.
    targets = np.where(is_true_positive, 1 - 1 / (true_count + 2), 1 / (false_count + 2))[:, None]
    loss_function = partial(nn.binary_cross_entropy, targets=targets, weights=np.ones_like(targets))
    weight, bias = fit_linear(logits, loss_function, 0, np.zeros(1), MAX_ITERATIONS)
    slope, offset = weight.item(), bias.item()
    if slope > 0:
        model.weights["calibration"] = slope * model.weights["calibration"] + [0, offset]


def _match_detections(model: Detector, dataset: Dataset, executor: Executor | None) -> tuple[list[float], list[bool]]:
    """Return the score of each detection in `dataset`, and whether it is a true positive."""
    scores: list[float] = []
    is_true_positive: list[bool] = []
    results = predict_dataset(model, dataset, cached=True, executor=executor)
    for sample, result in zip(dataset.samples, results, strict=True):
        objects = GroundTruth.from_sample(sample, np.arange(len(dataset.classes)))
        outcomes = matching.get_outcomes(objects.match_detections(result), objects.difficult)
        indices = np.argsort(result.labels, kind="stable")
        indices = indices[outcomes[indices] != matching.IGNORED]
        scores += result.scores[indices].tolist()
        is_true_positive += (outcomes[indices] == matching.TRUE_POSITIVE).tolist()
    return scores, is_true_positive
