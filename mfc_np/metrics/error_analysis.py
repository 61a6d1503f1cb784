"""Error analysis: the type of each false positive, the confusion matrix, and the images with the most errors."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mfc_np.arrays import Array
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.metrics import matching
from mfc_np.metrics.ap import IOU_THRESHOLD
from mfc_np.metrics.ground_truth import GroundTruth, map_class_indices
from mfc_np.result import Result

LOOSE_IOU = 0.1
WORST_IMAGE_COUNT = 24
BACKGROUND = -1
"""The confusion matrix's class index for a detection without an object, or for an object without a detection."""

ERROR_TYPES = {
    "wrong class": f"The box has an IoU of at least {IOU_THRESHOLD} with an object of another class.",
    "loose box": f"The class is correct, but the IoU with the object is only {LOOSE_IOU} to {IOU_THRESHOLD}.",
    "duplicate": "A box with a higher score already matches the object.",
    "background": "Any other false positive. It may also be an object that has no label.",
    "missed": "No box matches the object.",
}


@dataclass(frozen=True)
class ImageAnalysis:
    """One image's objects and reported detections, with the outcome of each."""

    sample: Sample
    objects: GroundTruth
    object_outcomes: list[str]
    """For each object: "correct", "missed" or "ignored"."""
    result: Result
    box_outcomes: list[str]
    """For each detection: "correct", "ignored" or one of `ERROR_TYPES`."""

    def count_outcomes(self) -> Counter[tuple[str, int]]:
        """Return the number of detections and missed objects for each outcome and class index."""
        counts = Counter(zip(self.box_outcomes, self.result.labels.tolist(), strict=True))
        objects = zip(self.object_outcomes, self.objects.labels.tolist(), strict=True)
        return counts + Counter((outcome, label) for outcome, label in objects if outcome == "missed")


def classify_boxes(objects: GroundTruth, result: Result, matched_indices: Array) -> tuple[Array, Array]:
    """Return the (D,) outcomes of the detections, and the (D,) object indices of the correct and wrong-class ones.

    `matched_indices` is the result of `objects.match_detections`.
    """
    outcomes = np.full(len(matched_indices), "background", object)
    pairs = matching.find_candidate_pairs(result.boxes, objects.boxes, objects.crowd, LOOSE_IOU)
    pairs = pairs.select(~objects.crowd[pairs.object_indices])
    is_same_class = result.labels[pairs.detection_indices] == objects.labels[pairs.object_indices]
    is_localized = pairs.ious >= IOU_THRESHOLD
    # If several outcomes apply to a detection, the last assignment takes precedence.
    outcomes[pairs.detection_indices[is_same_class]] = "loose box"
    outcomes[pairs.detection_indices[is_localized & ~is_same_class]] = "wrong class"
    outcomes[pairs.detection_indices[is_localized & is_same_class]] = "duplicate"
    match_outcomes = matching.get_outcomes(matched_indices, objects.difficult)
    outcomes[match_outcomes == matching.TRUE_POSITIVE] = "correct"
    outcomes[match_outcomes == matching.IGNORED] = "ignored"

    confused_pairs = pairs.select(is_localized & (outcomes[pairs.detection_indices] == "wrong class"))
    is_reusable = np.ones(len(objects.labels), bool)  # several detections may have one object
    confused_indices = matching.match_greedily(confused_pairs, len(outcomes), is_reusable, objects.difficult)
    return outcomes, np.where(outcomes == "wrong class", confused_indices, matched_indices)


class ErrorAnalysis:
    """Counts of a detector's errors at (K,) `score_thresholds`. Its memory does not grow with the number of images."""

    def __init__(self, dataset: Dataset, classes: Sequence[str], score_thresholds: Array, rules: str) -> None:
        self.dataset, self.classes, self.score_thresholds, self.rules = dataset, tuple(classes), score_thresholds, rules
        self.counts: Counter[tuple[str, int]] = Counter()
        """The sum of the images' `ImageAnalysis.count_outcomes`."""
        self.confusion: Counter[tuple[int, int]] = Counter()
        """The count for each true class and predicted class. Either may be `BACKGROUND`."""
        self._class_map = map_class_indices(dataset, classes)
        self._worst_images: list[tuple[int, int, ImageAnalysis]] = []

    def analyze_results(self, results: Iterable[Result]) -> Iterator[Result]:
        """Yield `results`, one for each sample, unchanged, and count their errors."""
        for index, (sample, result) in enumerate(zip(self.dataset.samples, results, strict=True)):
            reported = replace(result.apply_thresholds(self.score_thresholds), score_maps=None, image=None)
            analysis = self._analyze_image(sample, reported)
            outcome_counts = analysis.count_outcomes()
            self.counts.update(outcome_counts)
            error_count = sum(count for (outcome, _), count in outcome_counts.items() if outcome in ERROR_TYPES)
            if error_count:
                heapq.heappush(self._worst_images, (error_count, -index, analysis))
            if len(self._worst_images) > WORST_IMAGE_COUNT:
                heapq.heappop(self._worst_images)
            yield result

    def get_worst_images(self) -> list[ImageAnalysis]:
        """Return the images with the most errors, sorted by descending error count."""
        return [analysis for _, _, analysis in sorted(self._worst_images, reverse=True)]

    def _analyze_image(self, sample: Sample, result: Result) -> ImageAnalysis:
        """Return the outcomes in one image, and add them to the confusion matrix."""
        objects = GroundTruth.from_sample(sample, self._class_map)
        matched_indices = objects.match_detections(result, self.rules)
        box_outcomes, object_indices = classify_boxes(objects, result, matched_indices)
        # A detection of a class that the data set does not label may be correct.
        box_outcomes[(box_outcomes == "background") & ~np.isin(result.labels, self._class_map)] = "ignored"

        object_outcomes = np.full(len(objects.labels), "missed", object)
        object_outcomes[matched_indices[matched_indices != matching.UNMATCHED]] = "correct"
        object_outcomes[objects.difficult] = "ignored"

        for outcome, label, index in zip(box_outcomes, result.labels.tolist(), object_indices.tolist(), strict=True):
            if outcome != "ignored":
                true_label = BACKGROUND if index == matching.UNMATCHED else int(objects.labels[index])
                self.confusion[true_label, label] += 1
        is_undetected = ~objects.difficult & ~np.isin(np.arange(len(objects.labels)), object_indices)
        self.confusion.update((label, BACKGROUND) for label in objects.labels[is_undetected].tolist())
        return ImageAnalysis(sample, objects, object_outcomes.tolist(), result, box_outcomes.tolist())
