"""A detector's metrics on a data set, for each class and as means."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfc_np import defaults
from mfc_np.arrays import Array
from mfc_np.data.dataset import Dataset
from mfc_np.metrics import thresholds
from mfc_np.metrics.accumulator import (
    MatchAccumulator,
    MatchCriterion,
    RankedPredictions,
    add_boxes,
    add_classes,
    apply_coco_limit,
)
from mfc_np.metrics.ap import IOU_THRESHOLD, average_precision
from mfc_np.metrics.ground_truth import GroundTruth, get_scored_classes, map_class_indices
from mfc_np.result import Result
from mfc_np.runtime.text import escape_control_characters, format_count
from mfc_np.visualization.tables import format_table

COCO_IOUS = np.linspace(0.5, 0.95, 10).tolist()
COCO_AREA_RANGES = {
    "box@0.5:0.95": (0, np.inf),
    "box@small": (0, 32**2),
    "box@medium": (32**2, 96**2),
    "box@large": (96**2, np.inf),
}
"""COCO's metrics. Each is a mean over `COCO_IOUS`, for the objects in a range of areas in square pixels."""


@dataclass(frozen=True, repr=False)
class EvaluationReport:
    """Metrics of K classes on N images. An array is (K,) unless stated. AP, precision and recall are in percent."""

    classes: tuple[str, ...]
    ap: dict[str, Array]
    """The APs by name, such as "classification", "point", "box" and "box@0.3". NaN means that there is no object."""
    precision: Array
    recall: Array
    conf: Array
    """The thresholds at which `precision`, `recall` and `image_counts` were measured."""
    best_conf: Array
    """The thresholds that `select_thresholds` gives on these images. NaN means that there is no true positive."""
    best_conf_pooled: Array
    """Whether each `best_conf` was selected on several classes together."""
    image_counts: Array
    """(N, K): the number of detections that `localize` reports."""
    true_image_counts: Array
    """(N, K): the number of labelled objects, without difficult objects and crowds."""
    curves: tuple[Array, ...]
    """For each class, the (P, 2) recall and precision at the vertices of its precision-recall curve."""
    ignored_count: int
    """The number of reported detections that match a difficult object or a crowd."""
    trained_on: int = 0
    """The number of images that are known to be training images of the model."""
    notes: tuple[str, ...] = ()
    """Warnings about the validity of the metrics."""

    @property
    def image_count(self) -> int:
        """N."""
        return len(self.image_counts)

    @property
    def count(self) -> Array:
        """The number of reported detections in all the images."""
        return self.image_counts.sum(axis=0)

    @property
    def true_count(self) -> Array:
        """The number of labelled objects in all the images."""
        return self.true_image_counts.sum(axis=0)

    @property
    def count_mae(self) -> Array:
        """The mean absolute error of one image's count."""
        return abs(self.image_counts - self.true_image_counts).mean(axis=0)

    @property
    def mean(self) -> dict[str, float]:
        """Each AP's mean over the classes for which it is defined."""
        return {name: _compute_nan_mean(values) for name, values in self.ap.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics as built-in types, as `evaluate --json` prints them. NaN becomes None."""
        averaged = self.ap | {"precision": self.precision, "recall": self.recall, "count_mae": self.count_mae}
        columns = averaged | {
            key: getattr(self, key) for key in ("count", "true_count", "conf", "best_conf", "best_conf_pooled")
        }
        return {
            "images": self.image_count,
            "trained_on": self.trained_on,
            "mean": {key: _nan_to_none(_compute_nan_mean(values)) for key, values in averaged.items()},
            "classes": {
                name: {key: _nan_to_none(values[index].item()) for key, values in columns.items()}
                for index, name in enumerate(self.classes)
            },
        }

    def format_rows(self) -> list[list[str]]:
        """Return the table's cells: a header, a row for each class, and the means."""
        metrics = self.to_dict()
        keys = [*self.ap, "precision", "recall", "conf", "count", "true_count", "count_mae"]
        rows = [[f"AP, {format_count(self.image_count, 'image')}", *keys]]
        for name, values in [*metrics["classes"].items(), ("mean", metrics["mean"])]:
            rows.append([name, *(_format_cell(key, values.get(key)) for key in keys)])
        return rows

    def __repr__(self) -> str:
        return "\n".join([format_table(self.format_rows()), *map(escape_control_characters, self.notes)])


def compute_metrics(
    dataset: Dataset,
    classes: Sequence[str],
    results: Iterable[Result],
    ious: Sequence[float] = (),
    rules: str = "voc",
    conf: Array | None = None,
    reported_results: Sequence[Result] | None = None,
) -> EvaluationReport:
    """Return the metrics of `results`: one `conf=0` result of the model's `classes` for each sample.

    Box AP is measured at IoU 0.5 and at each of `ious`.
    Precision, recall and the counts are measured at `conf`, which has a threshold for each of `classes`.
    They use `reported_results`, the model's results at `conf`, if given. Otherwise `conf` is applied to `results`.
    """
    class_count = len(classes)
    scored_indices, _ = get_scored_classes(dataset, classes)
    class_map = map_class_indices(dataset, classes)
    conf = np.full(class_count, defaults.CONF) if conf is None else conf
    box_metrics = _get_box_metrics(ious, rules)
    criteria = list(dict.fromkeys(criterion for group in box_metrics.values() for criterion in group))

    class_matches, point_matches = MatchAccumulator(class_count), MatchAccumulator(class_count)
    box_matches = MatchAccumulator(class_count, len(criteria))
    reportable_matches, reported_matches = MatchAccumulator(class_count), MatchAccumulator(class_count)
    counts, true_counts = np.zeros((2, len(dataset.samples), len(scored_indices)), np.int32)
    for index, (sample, result) in enumerate(zip(dataset.samples, results, strict=True)):
        objects = GroundTruth.from_sample(sample, class_map)
        add_classes(class_matches, objects, result, use_points=False)
        add_classes(point_matches, objects, result, use_points=True)
        add_boxes(box_matches, objects, apply_coco_limit(result) if rules == "coco" else result, criteria, rules)
        thresholds.add_reportable_boxes(reportable_matches, objects, result, rules)
        reported_result = reported_results[index] if reported_results else result.apply_thresholds(conf)
        add_boxes(reported_matches, objects, reported_result, [MatchCriterion()], rules)
        counts[index] = np.bincount(reported_result.labels, minlength=class_count)[scored_indices]
        true_counts[index] = np.bincount(objects.labels[~objects.difficult], minlength=class_count)[scored_indices]

    def rank(accumulator: MatchAccumulator) -> list[RankedPredictions]:
        return [ranking for (ranking,) in accumulator.rank_predictions(scored_indices)]

    ap = {
        "classification": [_compute_percent_ap(ranking, "voc") for ranking in rank(class_matches)],
        "point": [_compute_percent_ap(ranking, "voc") for ranking in rank(point_matches)],
    }
    for rankings in box_matches.rank_predictions(scored_indices, _get_image_order(dataset, rules)):
        criterion_aps = dict(zip(criteria, (_compute_percent_ap(ranking, rules) for ranking in rankings), strict=True))
        for name, group in box_metrics.items():
            ap.setdefault(name, []).append(float(np.mean([criterion_aps[criterion] for criterion in group])))

    reportable, reported = rank(reportable_matches), rank(reported_matches)
    true_positive_counts = np.array([ranking.is_true_positive.sum() for ranking in reported])
    matched_counts = np.array([len(ranking.scores) for ranking in reported])  # without the ignored detections
    best_conf, best_conf_pooled = thresholds.select_class_thresholds(reportable)
    # A threshold of 0 also reports the contained boxes, so its ranking is longer than the reportable one.
    curve_rankings = [max(pair, key=lambda item: len(item.scores)) for pair in zip(reportable, reported, strict=True)]
    return EvaluationReport(
        classes=tuple(classes[index] for index in scored_indices),
        ap={name: np.array(values) for name, values in ap.items()},
        precision=100 * true_positive_counts / matched_counts.clip(1),
        recall=100 * true_positive_counts / true_counts.sum(axis=0),
        conf=conf[scored_indices],
        best_conf=best_conf,
        best_conf_pooled=best_conf_pooled,
        image_counts=counts,
        true_image_counts=true_counts,
        curves=tuple(map(_compute_curve, curve_rankings)),
        ignored_count=int(counts.sum() - matched_counts.sum()),
    )


def _get_box_metrics(ious: Sequence[float], rules: str) -> dict[str, list[MatchCriterion]]:
    """Return the name of each box AP, and the criteria over which it is averaged."""
    metrics = {"box": [MatchCriterion(IOU_THRESHOLD)]}
    metrics |= {f"box@{iou:g}": [MatchCriterion(iou)] for iou in ious if iou != IOU_THRESHOLD}
    if rules == "coco":
        metrics |= {name: [MatchCriterion(iou, areas) for iou in COCO_IOUS] for name, areas in COCO_AREA_RANGES.items()}
    return metrics


def _get_image_order(dataset: Dataset, rules: str) -> list[int] | None:
    """Return the image order that breaks ties between equal scores. pycocotools sorts the images by id."""
    if rules != "coco":
        return None
    ids = [sample.image_id for sample in dataset.samples]
    return sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))


def _compute_curve(ranking: RankedPredictions) -> Array:
    """Return the (P, 2) recall and precision, in percent, after each detection. It is empty without a true positive.

    Within a run of false positives the curve is a vertical line, so only the run's last point is kept.
    """
    is_true_positive = ranking.is_true_positive
    if not is_true_positive.any():
        return np.empty((0, 2))
    indices = np.flatnonzero(is_true_positive | np.append(is_true_positive[1:], True))
    true_positive_counts = np.cumsum(is_true_positive)[indices]
    return 100 * np.stack([true_positive_counts / ranking.ground_truth_count, true_positive_counts / (indices + 1)], 1)


def _compute_percent_ap(ranking: RankedPredictions, rules: str) -> float:
    return 100 * average_precision(ranking.scores, ranking.is_true_positive, ranking.ground_truth_count, rules)


def _compute_nan_mean(values: Array) -> float:
    """Return the mean of the values that are not NaN, or NaN if there is none."""
    defined_values = values[~np.isnan(values)]
    return float(defined_values.mean()) if len(defined_values) else math.nan


def _nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def _format_cell(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    if key == "conf":
        return format_threshold(value)
    return format(value, {"count": "d", "true_count": "d", "count_mae": ".2f"}.get(key, ".1f"))


def format_threshold(threshold: float) -> str:
    """Format a threshold with two decimals, or with more if it has more."""
    return f"{threshold:.2f}" if round(threshold, 2) == threshold else f"{threshold:.6g}"
