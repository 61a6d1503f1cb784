"""From many scored boxes to one box for each object. On the host."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.neighbors import IouFunction, NmsFunction, blockwise_nms, group_neighbors, take_boxes

MIN_CANDIDATE_SCORE = 0.005
"""A window with a lower score is never a candidate, whatever `conf` is."""

TAIL_SCORE = 0.05
"""The windows with lower scores are the tail. Only the tail is ever limited, and only with `conf=0`."""

MAX_TAIL_DETECTIONS = 300
"""With `conf=0`, a box from the tail is returned only if it is among this many best boxes."""

NMS_IOU_THRESHOLD = 0.35
VOTE_IOU_THRESHOLD = 0.65
HALF_SUPPORT = 2.5
"""A box whose voters' scores add up to this keeps half its score."""

CONTAINMENT_THRESHOLD = 0.9
"""A box is contained in another if their intersection is more than this fraction of its area."""

type Detections = tuple[Array, Array, Array]
"""(D, 4) boxes, their (D,) scores and their (D,) class indices, by decreasing score."""


class ClassDetections(NamedTuple):
    """The D boxes of one class."""

    window_indices: Array
    """(D,): the window that NMS kept."""
    boxes: Array
    scores: Array


def detections(
    boxes: Array,
    scores: Array,
    conf: float | Array = 0,
    vote: bool = True,
    iou_threshold: float = NMS_IOU_THRESHOLD,
    nms: NmsFunction = box_ops.nms,
    iou: IouFunction = box_ops.iou,
) -> Detections:
    """The boxes, scores and class indices that NMS keeps among (N, 4) boxes with (N, K) scores.

    NMS suppresses a box whose IoU with a higher-scoring box of its class is over `iou_threshold`.
    With `vote`, each kept box moves to the mean of the boxes that agree with it, and loses score if few do:
    windows of many shapes regress to the same box only where there is an object.
    Every box with a score of at least `conf` is returned, but `conf=0` limits the tail (see `TAIL_SCORE`).
    `conf` may also be (K,) positive values, one for each class.
    """
    min_scores = np.full(scores.shape[1], conf)
    by_class = [(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int64), np.empty(0, bool))]
    is_reachable = scores.max(axis=0, initial=0) >= min_scores.clip(MIN_CANDIDATE_SCORE).astype(scores.dtype)
    for label in np.flatnonzero(is_reachable):
        kept = detect_class(boxes, scores[:, label], float(min_scores[label]), vote, iou_threshold, nms, iou)
        is_tail = scores[kept.window_indices, label] < TAIL_SCORE
        by_class.append((kept.boxes, kept.scores, np.full(len(is_tail), label), is_tail))
    kept_boxes, kept_scores, labels, is_tail = (np.concatenate(column) for column in zip(*by_class, strict=True))

    order = np.argsort(-kept_scores, kind="stable")
    if not min_scores.any():
        order = order[~is_tail[order] | (np.arange(len(order)) < MAX_TAIL_DETECTIONS)]
    return select_detections((kept_boxes, kept_scores, labels), order)


def select_detections(detections: Detections, selection: Array) -> Detections:
    """The rows that `selection`, a mask or an array of indices, selects."""
    boxes, scores, labels = detections
    return boxes[selection], scores[selection], labels[selection]


def detect_class(
    boxes: Array,
    scores: Array,
    conf: float,
    vote: bool,
    iou_threshold: float,
    nms: NmsFunction = box_ops.nms,
    iou: IouFunction = box_ops.iou,
) -> ClassDetections:
    """`detections` for one class: (N, 4) boxes with (N,) scores."""
    candidates, voter_count = rank_candidates(scores)
    boxes, scores = take_boxes(boxes, candidates), scores[candidates]

    # A candidate that stays under `conf` with the support of all the others matters only as a voter.
    max_scores = weight_by_support(scores, 1.001 * scores.sum()) if vote else scores  # with a margin for rounding
    count = np.count_nonzero(max_scores >= conf) if conf > 0 else min(voter_count, len(scores))
    if count == 0:
        return ClassDetections(candidates[:0], boxes[:0], scores[:0])
    keep_indices = blockwise_nms(boxes[:count], scores[:count], iou_threshold, nms, iou)
    kept_boxes, kept_scores = boxes[keep_indices], scores[keep_indices]
    if vote and len(keep_indices) > 0:
        # A kept box that is not among the voters has all the candidates as voters, so that it has its own vote.
        voter_counts = np.where(keep_indices < voter_count, voter_count, len(candidates))
        kept_boxes, support = average_votes(kept_boxes, boxes, scores, voter_counts, iou)
        kept_scores = penalize_nested_boxes(kept_boxes, weight_by_support(kept_scores, support))
    keep_mask = kept_scores >= conf
    return ClassDetections(candidates[keep_indices[keep_mask]], kept_boxes[keep_mask], kept_scores[keep_mask])


def rank_candidates(scores: Array) -> tuple[Array, int]:
    """The indices of the candidates among (N,) scores, by decreasing score, and how many of the first ones vote.

    Every window above the tail votes. The tail only fills the list up to a tenth of the windows, from 300 to 3,000.
    """
    candidates = np.flatnonzero(scores >= MIN_CANDIDATE_SCORE)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    tail_limit = min(max(300, len(scores) // 10), 3000)
    return candidates, max(tail_limit, int(np.count_nonzero(scores >= TAIL_SCORE)))


def average_votes(
    kept_boxes: Array, boxes: Array, scores: Array, voter_counts: Array, iou: IouFunction = box_ops.iou
) -> tuple[Array, Array]:
    """For each of (D, 4) `kept_boxes`: the mean of its voters' boxes, weighted by their scores, and the scores' sum.

    The voters of box `i` are those of the first `voter_counts[i]` of the (N, 4) `boxes` that agree with it.
    """
    boxes = boxes[: voter_counts.max()]
    means = np.empty(kept_boxes.shape, np.result_type(boxes, scores))
    support = np.empty(len(kept_boxes), scores.dtype)
    for rows, columns in group_neighbors(kept_boxes, boxes):
        neighbors = take_boxes(boxes, columns)
        is_voter = (iou(kept_boxes[rows], neighbors) >= VOTE_IOU_THRESHOLD) & (columns < voter_counts[rows, None])
        votes = is_voter * scores[columns]
        support[rows] = votes.sum(axis=1)
        means[rows] = votes @ neighbors / support[rows, None].clip(1e-20)
    return means.clip(boxes.min(axis=0), boxes.max(axis=0)), support  # rounding must not move a box out of the image


def weight_by_support(scores: Array, support: Array) -> Array:
    """The scores after voting. `support` is the sum of the scores of each box's voters."""
    return scores * support / (support + HALF_SUPPORT)


def penalize_nested_boxes(boxes: Array, scores: Array) -> Array:
    """One class's (D,) scores, lowered by up to half for a box that is inside or around a higher-scoring one.

    NMS keeps both boxes of such a pair, as their IoU is small. But the lower-scoring one is usually a part of the
    object, or a group of objects.
    """
    areas = box_ops.area(boxes)
    penalties = np.zeros_like(scores)
    for rows, columns in group_neighbors(boxes, boxes):
        smaller_areas = np.minimum(areas[rows, None], areas[columns]).clip(1e-20)
        containment = box_ops.intersection(boxes[rows], boxes[columns]) / smaller_areas
        is_higher = scores[columns] > scores[rows, None]
        penalties[rows] = ((containment - 0.5).clip(0) * scores[columns] * is_higher).max(axis=1, initial=0)
    return scores * (1 - penalties)


def iter_contained_pairs(boxes: Array) -> Iterator[tuple[Array, Array]]:
    """Groups of (inner, outer) indices into (D, 4) `boxes`: `inner[i]` is contained in `outer[i]`, or is that box."""
    areas = box_ops.area(boxes)
    for rows, columns in group_neighbors(boxes, boxes):
        is_inside = box_ops.intersection(boxes[rows], boxes[columns]) > CONTAINMENT_THRESHOLD * areas[rows, None]
        inner, outer = np.nonzero(is_inside)
        yield rows[inner], columns[outer]


def find_contained_boxes(boxes: Array) -> Array:
    """(D,) mask of the boxes that are contained in a higher-scoring box that is not itself masked.

    The (D, 4) boxes are of one class, sorted by decreasing score.
    """
    pairs: list[tuple[int, int]] = []
    for inner, outer in iter_contained_pairs(boxes):
        pairs += zip(inner[outer < inner].tolist(), outer[outer < inner].tolist(), strict=True)

    is_contained = np.zeros(len(boxes), bool)
    for inner_index, outer_index in sorted(pairs):
        is_contained[inner_index] |= not is_contained[outer_index]
    return is_contained
