"""Selection of each class's score threshold, for a high F1 and a correct count.

F1 is the harmonic mean of precision and recall: 2 * true positives / (reported detections + objects).
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from mfc_np.arrays import Array
from mfc_np.data.dataset import Dataset
from mfc_np.metrics.accumulator import MatchAccumulator, MatchCriterion, RankedPredictions, add_boxes
from mfc_np.metrics.ground_truth import GroundTruth, map_class_indices
from mfc_np.result import Result

MIN_OBJECT_COUNT = 10
"""A class with fewer objects gets a pooled threshold."""

MIN_F1_FRACTION = 0.9
"""A threshold's F1 is at least this fraction of the maximum F1."""

MIN_SCORE_FRACTION = 0.5
"""A threshold accepts no detection that scores under this fraction of the lowest true positive that it accepts."""

MIN_THRESHOLD = 1e-12
"""At this threshold, `Result.apply_thresholds` removes the contained boxes, and no box for its score."""


def select_thresholds(
    dataset: Dataset, classes: Sequence[str], results: Iterable[Result], rules: str = "voc"
) -> dict[str, float]:
    """Return a threshold for each of the model's `classes`, or an empty dictionary if there is no true positive.

    `results` has one `conf=0` result for each sample. The samples must not be training images of the model.
    """
    class_map = map_class_indices(dataset, classes)
    accumulator = MatchAccumulator(len(classes))
    for sample, result in zip(dataset.samples, results, strict=True):
        add_reportable_boxes(accumulator, GroundTruth.from_sample(sample, class_map), result, rules)
    rankings = [ranking for (ranking,) in accumulator.rank_predictions(range(len(classes)))]
    thresholds, _ = select_class_thresholds(rankings)
    return {name: value for name, value in zip(classes, thresholds.tolist(), strict=True) if not math.isnan(value)}


def add_reportable_boxes(accumulator: MatchAccumulator, objects: GroundTruth, result: Result, rules: str) -> None:
    """Add the outcomes of the detections of a `conf=0` result that some positive threshold reports.

    Only a detection with a higher score can remove a contained box. So any threshold reports a prefix of the ranking.
    """
    reportable = result.apply_thresholds(np.full(len(result.classes), MIN_THRESHOLD))
    add_boxes(accumulator, objects, reportable, [MatchCriterion()], rules)


def select_class_thresholds(rankings: Sequence[RankedPredictions]) -> tuple[Array, Array]:
    """Return (K,) thresholds for the rankings of K classes, NaN without any true positive, and (K,) pooled flags.

    A class that is rare or has no true positive gets a pooled threshold, selected on several classes together.
    Rare classes usually have lower scores than frequent ones.
    So the pool is the rare classes if they have `MIN_OBJECT_COUNT` objects in total, and otherwise all the classes.
    """
    labelled_rankings = [ranking for ranking in rankings if ranking.ground_truth_count]
    rare_rankings = [ranking for ranking in labelled_rankings if ranking.ground_truth_count < MIN_OBJECT_COUNT]
    pooled_value = None
    if sum(ranking.ground_truth_count for ranking in rare_rankings) >= MIN_OBJECT_COUNT:
        pooled_value = select_threshold(_merge_rankings(rare_rankings))
    if pooled_value is None and labelled_rankings:
        pooled_value = select_threshold(_merge_rankings(labelled_rankings))
    values = [select_threshold(item) if item.ground_truth_count >= MIN_OBJECT_COUNT else None for item in rankings]
    thresholds = np.array([pooled_value if value is None else value for value in values], float)  # None becomes NaN
    has_pool = pooled_value is not None and len(labelled_rankings) > 1
    return thresholds, np.array([has_pool and value is None for value in values])


def select_threshold(ranking: RankedPredictions) -> float | None:
    """Return, among the thresholds whose F1 is near the maximum, the one with the smallest error in the total count.

    F1 is nearly constant around its maximum, so the position of the maximum varies greatly between small samples.
    The count changes monotonically with the threshold, and so determines it more precisely.
    The result is None if `ranking` has no true positive.
    """
    scores, is_true_positive = ranking.scores, ranking.is_true_positive
    if not is_true_positive.any():
        return None
    # Entry i of each array is for a threshold that accepts the detections 0 to i.
    counts = np.arange(1, len(scores) + 1)
    f1 = 2 * np.cumsum(is_true_positive) / (counts + ranking.ground_truth_count)
    next_scores = np.append(scores[1:], np.zeros(1))
    is_candidate = scores > next_scores  # no threshold separates equal scores
    # Undetected objects must not be offset by false positives that score far below all the accepted true positives.
    is_candidate &= scores >= MIN_SCORE_FRACTION * np.minimum.accumulate(np.where(is_true_positive, scores, np.inf))
    is_candidate &= f1 >= MIN_F1_FRACTION * f1.max(where=is_candidate, initial=0)

    indices = np.flatnonzero(is_candidate)
    if len(indices) == 0:  # all the true positives have a score of 0
        return None
    count_errors = abs(counts[indices] - ranking.ground_truth_count)
    index = indices[np.lexsort([-f1[indices], count_errors])[0]]
    return _round_midpoint(float(next_scores[index]), float(scores[index]))


def _merge_rankings(rankings: Sequence[RankedPredictions]) -> RankedPredictions:
    """Return one ranking of the detections of several classes."""
    scores = np.concatenate([ranking.scores for ranking in rankings])
    is_true_positive = np.concatenate([ranking.is_true_positive for ranking in rankings])
    order = np.argsort(-scores, kind="stable")
    ground_truth_count = sum(ranking.ground_truth_count for ranking in rankings)
    return RankedPredictions(scores[order], is_true_positive[order], ground_truth_count)


def _round_midpoint(low: float, high: float) -> float:
    """Return the midpoint, rounded to the fewest decimals (at least two) that keep it in (low, high] in float32."""
    for decimals in range(2, 7):
        midpoint = round((low + high) / 2, decimals)
        if np.float32(low) < np.float32(midpoint) <= np.float32(high):
            return midpoint
    return high
