"""A data set's objects, labelled with the class indices of the evaluated model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mfc_np.arrays import Array
from mfc_np.data.annotations import match_classes
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.errors import MfcError
from mfc_np.metrics import matching
from mfc_np.metrics.ap import IOU_THRESHOLD
from mfc_np.result import Result

UNKNOWN = -1


def map_class_indices(dataset: Dataset, model_classes: Sequence[str]) -> Array:
    """Return the index in `model_classes` of each class of `dataset`, or `UNKNOWN`."""
    class_map = np.full(len(dataset.classes), UNKNOWN)
    for _ in range(2):  # a merged data set can have both VOC's and COCO's name for one class
        unmapped_labels = np.flatnonzero(class_map == UNKNOWN)
        matches = match_classes([dataset.classes[label] for label in unmapped_labels], model_classes)
        class_map[unmapped_labels] = [UNKNOWN if index is None else index for index in matches]
    return class_map


def get_scored_classes(dataset: Dataset, model_classes: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the indices of the `model_classes` that have objects in `dataset`, and the names of unknown classes."""
    class_map = map_class_indices(dataset, model_classes).tolist()
    labels = sorted({label for sample in dataset.samples for label in sample.labels[~sample.difficult].tolist()})
    scored_indices = list(dict.fromkeys(class_map[label] for label in labels if class_map[label] != UNKNOWN))
    unknown_names = [dataset.classes[label] for label in labels if class_map[label] == UNKNOWN]
    if not labels:
        raise MfcError("cannot evaluate: the data set has no objects other than difficult ones and crowds")
    if not scored_indices:
        raise MfcError(f"cannot evaluate: the model has none of the data set's classes ({', '.join(unknown_names)})")
    return scored_indices, unknown_names


@dataclass(frozen=True)
class GroundTruth:
    """The M labelled objects of one image, as parallel arrays. `labels` are indices into the model's classes."""

    boxes: Array
    labels: Array
    difficult: Array
    crowd: Array
    areas: Array

    @classmethod
    def from_sample(cls, sample: Sample, class_map: Array) -> "GroundTruth":
        """Select the objects of the model's classes. `class_map` is the result of `map_class_indices`."""
        labels = class_map[sample.labels]
        mask = labels != UNKNOWN
        return cls(sample.boxes[mask], labels[mask], sample.difficult[mask], sample.crowd[mask], sample.areas[mask])

    def find_candidates(self, result: Result, min_iou: float, rules: str) -> matching.CandidatePairs:
        """Return the pairs of a detection and an object of its class that may match at `min_iou`.

        By VOC's rules, a box can match only the object with which it has the highest IoU.
        By COCO's rules, it can match any unmatched object.
        """
        pairs = matching.find_candidate_pairs(result.boxes, self.boxes, self.crowd, min_iou)
        pairs = pairs.select(result.labels[pairs.detection_indices] == self.labels[pairs.object_indices])
        return matching.keep_best_pairs(pairs, len(result.boxes), self.crowd) if rules == "voc" else pairs

    def match_detections(self, result: Result, rules: str = "voc") -> Array:
        """Return the object index of each detection of `result` at `IOU_THRESHOLD`, or `matching.UNMATCHED`."""
        pairs = self.find_candidates(result, IOU_THRESHOLD, rules)
        return matching.match_greedily(pairs, len(result.boxes), self.difficult, ignore_mask=self.difficult)
