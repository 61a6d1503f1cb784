"""Accumulation of prediction outcomes over the images of a data set, and their ranking by class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.metrics import matching
from mfc_np.metrics.ap import IOU_THRESHOLD, judge_point
from mfc_np.metrics.ground_truth import GroundTruth
from mfc_np.metrics.matching import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE
from mfc_np.result import Result

COCO_MAX_DETECTIONS = 100
"""COCO's AP uses only this many detections of each class in each image."""


@dataclass(frozen=True)
class RankedPredictions:
    """One class's N predictions in all the images, sorted by descending score."""

    scores: Array
    is_true_positive: Array
    ground_truth_count: int


class MatchAccumulator:
    """Scored predictions. Each has one outcome for each of `criterion_count` criteria."""

    def __init__(self, class_count: int, criterion_count: int = 1) -> None:
        self._images: list[tuple[Array, Array, Array]] = []
        self._ground_truth_counts = np.zeros((criterion_count, class_count), np.int64)

    def add_image(self, labels: Array, scores: Array, outcomes: Array, object_labels: Sequence[Array]) -> None:
        """Add N predictions and their (criterion_count, N) `outcomes`. `object_labels` has an array per criterion."""
        self._images.append((labels.astype(np.int16), scores, outcomes.astype(np.int8)))
        for counts, criterion_labels in zip(self._ground_truth_counts, object_labels, strict=True):
            np.add.at(counts, criterion_labels, 1)

    def rank_predictions(
        self, class_indices: Sequence[int], image_order: Sequence[int] | None = None
    ) -> Iterator[list[RankedPredictions]]:
        """Yield, for each of `class_indices`, a ranking for each criterion. Ties are broken by `image_order`."""
        images = self._images if image_order is None else [self._images[index] for index in image_order]
        labels, scores, outcomes = (np.concatenate(column, axis=-1) for column in zip(*images, strict=True))
        order = np.lexsort([-scores, labels])
        offsets = np.searchsorted(labels[order], np.arange(self._ground_truth_counts.shape[1] + 1))
        for label in class_indices:
            indices = order[offsets[label] : offsets[label + 1]]
            yield [
                RankedPredictions(scores[indices][row != IGNORED], row[row != IGNORED] == TRUE_POSITIVE, int(count))
                for row, count in zip(outcomes[:, indices], self._ground_truth_counts[:, label], strict=True)
            ]


def add_classes(accumulator: MatchAccumulator, objects: GroundTruth, result: Result, use_points: bool) -> None:
    """Add the outcome of each class's score, or of each class's point if `use_points` is true.

    A score is a true positive if the image contains the class. A point must also pass `judge_point`.
    Both are ignored if all the image's objects of the class are difficult.
    """
    scores = result.point_scores if use_points else result.class_scores
    outcomes = np.full(len(scores), FALSE_POSITIVE)
    outcomes[objects.labels] = IGNORED
    present_labels = np.unique(objects.labels[~objects.difficult])
    for label in present_labels:
        is_correct = not use_points or judge_point(result.points[label], objects.boxes[objects.labels == label])
        outcomes[label] = TRUE_POSITIVE if is_correct else FALSE_POSITIVE
    accumulator.add_image(np.arange(len(scores)), scores, outcomes[None], [present_labels])


@dataclass(frozen=True)
class MatchCriterion:
    """The minimum IoU of a true positive, and the range of areas outside which objects are ignored."""

    iou_threshold: float = IOU_THRESHOLD
    area_range: tuple[float, float] = (0, np.inf)

    def is_out_of_range(self, areas: Array) -> Array:
        """Return the mask of the `areas` that are outside `area_range`."""
        return (areas < self.area_range[0]) | (areas > self.area_range[1])


def add_boxes(
    accumulator: MatchAccumulator, objects: GroundTruth, result: Result, criteria: Sequence[MatchCriterion], rules: str
) -> None:
    """Add the outcome of each detection of `result` under each of `criteria`."""
    candidates = objects.find_candidates(result, min(criterion.iou_threshold for criterion in criteria), rules)
    box_areas = box_ops.area(result.boxes)
    rows, object_labels = [], []
    for criterion in criteria:
        ignore_mask = objects.difficult | criterion.is_out_of_range(objects.areas)
        pairs = candidates.select(candidates.ious >= criterion.iou_threshold)
        matched_indices = matching.match_greedily(pairs, len(box_areas), objects.difficult, ignore_mask)
        outcomes = matching.get_outcomes(matched_indices, ignore_mask)
        outcomes[(outcomes == FALSE_POSITIVE) & criterion.is_out_of_range(box_areas)] = IGNORED
        rows.append(outcomes)
        object_labels.append(objects.labels[~ignore_mask])
    accumulator.add_image(result.labels, result.scores, np.stack(rows), object_labels)


def apply_coco_limit(result: Result) -> Result:
    """Return `result` with only the `COCO_MAX_DETECTIONS` highest-scoring detections of each class."""
    keep_mask = np.ones(len(result.labels), bool)
    for label in np.flatnonzero(np.bincount(result.labels) > COCO_MAX_DETECTIONS):
        keep_mask[np.flatnonzero(result.labels == label)[COCO_MAX_DETECTIONS:]] = False
    return result.filter(keep_mask)
