"""Assignment of one image's detections to its ground-truth objects."""

from dataclasses import dataclass

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.neighbors import group_neighbors

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
"""The outcomes of a prediction. An ignored prediction changes neither precision nor recall."""

UNMATCHED = -1


@dataclass(frozen=True)
class CandidatePairs:
    """P pairs of a detection and an object that overlap, as parallel (P,) arrays."""

    detection_indices: Array
    object_indices: Array
    ious: Array

    def select(self, index: Array) -> "CandidatePairs":
        """Return the pairs at `index`, a mask or an array of indices."""
        return CandidatePairs(self.detection_indices[index], self.object_indices[index], self.ious[index])


def find_candidate_pairs(boxes: Array, object_boxes: Array, crowd: Array, min_iou: float) -> CandidatePairs:
    """Return the pairs of (N, 4) `boxes` and (M, 4) `object_boxes` whose `crowd_iou` is at least `min_iou`.

    Only nearby boxes are compared, so `min_iou` must be positive.
    """
    boxes, object_boxes = boxes.astype(np.float64), object_boxes.astype(np.float64)
    blocks = []
    for box_indices, object_indices in group_neighbors(boxes, object_boxes):
        ious = box_ops.crowd_iou(boxes[box_indices], object_boxes[object_indices], crowd[object_indices])
        rows, columns = np.nonzero(ious >= min_iou)
        blocks.append((box_indices[rows], object_indices[columns], ious[rows, columns]))
    return CandidatePairs(*(np.concatenate(column) for column in zip(*blocks, strict=True)))


def keep_best_pairs(pairs: CandidatePairs, detection_count: int, crowd: Array) -> CandidatePairs:
    """Return the pairs that VOC's rules allow: each detection with its object of highest IoU, and with crowds."""
    is_crowd = crowd[pairs.object_indices]
    max_ious = np.zeros(detection_count)
    np.maximum.at(max_ious, pairs.detection_indices[~is_crowd], pairs.ious[~is_crowd])
    return pairs.select(is_crowd | (pairs.ious == max_ious[pairs.detection_indices]))


def match_greedily(pairs: CandidatePairs, detection_count: int, difficult: Array, ignore_mask: Array) -> Array:
    """Return each detection's object index, or `UNMATCHED`. The detections are sorted by descending score.

    Each detection in turn matches the unmatched object with the highest IoU.
    It matches an object in `ignore_mask` only if it has no other candidate.
    A `difficult` object can match any number of detections.
    """
    sort_keys = [-pairs.object_indices, -pairs.ious, ignore_mask[pairs.object_indices], pairs.detection_indices]
    pairs = pairs.select(np.lexsort(sort_keys))
    matches: dict[int, int] = {}
    matched_objects = set()
    for detection, object_index in zip(pairs.detection_indices.tolist(), pairs.object_indices.tolist(), strict=True):
        if detection not in matches and object_index not in matched_objects:
            matches[detection] = object_index
            if not difficult[object_index]:
                matched_objects.add(object_index)
    matched_indices = np.full(detection_count, UNMATCHED)
    matched_indices[list(matches)] = list(matches.values())
    return matched_indices


def get_outcomes(matched_indices: Array, ignore_mask: Array) -> Array:
    """Return `TRUE_POSITIVE`, `FALSE_POSITIVE` or `IGNORED` for each detection, from `match_greedily`'s result."""
    outcomes = np.full(len(matched_indices), FALSE_POSITIVE, np.int8)
    is_matched = matched_indices != UNMATCHED
    outcomes[is_matched] = np.where(ignore_mask[matched_indices[is_matched]], IGNORED, TRUE_POSITIVE)
    return outcomes
