"""Scoring of an image's proposals. Their number grows with the number of objects, so it does not cap the count."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mfc_np.arrays import Array
from mfc_np.baselines.common.base import Candidates
from mfc_np.data.images import Size
from mfc_np.detections import NMS_IOU_THRESHOLD
from mfc_np.nn.fast.nms import nms

MIN_PROPOSALS_PER_OBJECT = 8

ALL_PROPOSALS = 10**9
"""A count that is more than any method can propose."""

MAX_BATCH_SIZE = 500
"""The maximum number of proposals that are classified together. It bounds the memory."""


def score_proposals(
    propose: Callable[[int], Array],
    classify: Callable[[Array], Candidates],
    counts: Sequence[int],
    size: Size,
    min_score: float,
) -> Candidates:
    """Classify the proposals of an image of `size`. `propose(count)` returns at most `count` boxes.

    The count is the first of `counts` that gives `MIN_PROPOSALS_PER_OBJECT` proposals for each object that scores at
    least `min_score`, or else the last of `counts`.
    """
    for count in counts[:-1]:
        candidates = classify_in_batches(classify, propose(count))
        if len(candidates.corners) >= MIN_PROPOSALS_PER_OBJECT * count_objects(candidates, size, min_score):
            return candidates
    return classify_in_batches(classify, propose(counts[-1]))


def classify_in_batches(classify: Callable[[Array], Candidates], boxes: Array) -> Candidates:
    """Return `classify(boxes)`, from calls on at most `MAX_BATCH_SIZE` of the (N, 4) `boxes`."""
    batches = [classify(batch) for batch in np.array_split(boxes, math.ceil(len(boxes) / MAX_BATCH_SIZE))]
    scores = np.concatenate([batch.scores for batch in batches])
    offsets = np.concatenate([batch.offsets for batch in batches if batch.offsets is not None])
    return Candidates(boxes, scores, offsets)


def count_objects(candidates: Candidates, size: Size, min_score: float) -> int:
    """Return the number of boxes of any class that score at least `min_score` and that NMS keeps."""
    scores = candidates.scores.max(axis=1)
    score_mask = scores >= min_score
    return len(nms(candidates.decode_boxes(size)[score_mask], scores[score_mask], NMS_IOU_THRESHOLD))
