"""The paper's table 4, for its baseline: Oquab's score maps rank the boxes of selective search."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import mfc_np
from experiments import published
from experiments.common import add_evaluation_arguments, drop_score_maps, format_markdown_table, load_multifc
from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.baselines.common.selective_search import QUICK_PROPOSAL_COUNT, get_proposals
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.data.dataset import Sample
from mfc_np.detections import detections
from mfc_np.evaluation import UNFILTERED_OPTIONS
from mfc_np.metrics.report import compute_metrics
from mfc_np.result import Result
from mfc_np.runtime import cache_lock
from mfc_np.runtime.progress import map_with_progress


def compute_covered_fractions(starts: Array, stops: Array, pixel_count: int) -> Array:
    """(N, pixel_count): along one axis, the fraction of each pixel that lies between each of N starts and stops."""
    edges = np.arange(pixel_count)
    return (stops[:, None] - edges).clip(0, 1) - (starts[:, None] - edges).clip(0, 1)


def select_best_proposals(result: Result, proposals: Array) -> Result:
    """The result with one box for each class: the best of the (N, 4) proposals, with the class's score.

    The paper says only that the scores inside a box are collected. Their mean would favour the smallest box, and their
    sum the largest. So we treat the score map as a soft mask, and choose the box that has the highest IoU with it.
    """
    assert result.score_maps is not None
    peaks = result.score_maps.max(axis=(1, 2), keepdims=True)
    masks = result.score_maps / peaks.clip(1e-30)
    _, rows, columns = masks.shape
    x0, y0, x1, y1 = (proposals * np.tile(np.divide((columns, rows), result.size), 2)).T
    y_weights = compute_covered_fractions(y0, y1, rows)
    x_weights = compute_covered_fractions(x0, x1, columns)

    intersection = ((y_weights @ masks) * x_weights).sum(axis=2)
    box_areas = y_weights.sum(axis=1) * x_weights.sum(axis=1)
    union = box_areas + masks.sum(axis=(1, 2))[:, None] - intersection
    class_boxes = box_ops.clip(proposals[(intersection / union).argmax(axis=1)], result.size)
    best_boxes, scores, labels = detections(class_boxes, np.diag(result.class_scores), vote=False)
    return replace(result, boxes=best_boxes, scores=scores, labels=labels)


@cache_lock.lock_cache()
def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.oquab_proposals", __doc__)
    add_evaluation_arguments(parser, default_model="oquab")
    args = parser.parse_args(argv)
    model = load_multifc(args.model)
    dataset = mfc_np.read_dataset(args.data).subset(args.subset)

    def predict_both_ways(sample: Sample) -> tuple[Result, Result]:
        (window_result,) = model.predict([sample], UNFILTERED_OPTIONS, cache=True)
        proposal_result = select_best_proposals(window_result, get_proposals(sample, QUICK_PROPOSAL_COUNT, cache=True))
        return drop_score_maps(window_result), drop_score_maps(proposal_result)

    results_by_method = zip(*map_with_progress(predict_both_ways, dataset.samples, "evaluating"), strict=True)
    rows: list[list[object]] = []
    for name, results in zip(("its best window", "its best proposal"), results_by_method, strict=True):
        report = compute_metrics(dataset, model.classes, results, published.IOUS)
        rows.append([f"{args.model}, {name}", *(report.mean[key] for key in published.BOX_METRIC_NAMES)])
    if published.has_papers_classes(report):
        rows.append(["the paper's Oquab with selective search", *published.OQUAB_WITH_PROPOSALS])
    print(format_markdown_table(["box AP at IoU", *map(str, published.IOUS)], rows))
    if not published.has_papers_classes(report):
        print(published.INCOMPARABLE_NOTE)
    return 0


if __name__ == "__main__":
    run_command(main)
