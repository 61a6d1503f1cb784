"""`compute_metrics`, on examples with known results and against pycocotools."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mfc_np import read_dataset
from mfc_np.metrics import coco
from mfc_np.metrics.report import compute_metrics
from tests.support.evaluation_cases import (
    BOX,
    OTHER_BOX,
    create_grid_boxes,
    create_noisy_results,
    create_random_dataset,
)
from tests.support.helpers import get_shared_path, import_or_skip
from tests.support.scripted_detector import create_dataset, create_result


@pytest.mark.parametrize(("copy_count", "decimals"), [(3, 7), (14, 1)], ids=["few boxes", "over 100 boxes, ties"])
def test_box_ap_equals_pycocotools_on_the_exported_results(tmp_path, copy_count, decimals):
    path = get_shared_path("data/coco-sample/annotations/instances_val2017.json")
    dataset = read_dataset(path)
    dataset = replace(dataset, samples=dataset.samples[::-1])
    results = create_noisy_results(dataset, copy_count, decimals)
    results = coco.write_results(results, dataset, dataset.classes, tmp_path / "results.json")
    actual = compute_metrics(dataset, dataset.classes, results, [0.75], "coco").mean

    ground_truth = import_or_skip("pycocotools.coco").COCO(path)
    detections = ground_truth.loadRes(json.loads((tmp_path / "results.json").read_text()))
    oracle = import_or_skip("pycocotools.cocoeval").COCOeval(ground_truth, detections, "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert 10 < actual["box"] < 90
    names = ["box@0.5:0.95", "box", "box@0.75", "box@small", "box@medium", "box@large"]
    assert [actual[name] for name in names] == pytest.approx(100 * oracle.stats[:6], abs=1e-6)


def test_the_ap_of_a_size_without_objects_is_null():
    dataset = create_dataset(["a"], [[("a", BOX)]])
    report = compute_metrics(dataset, ["a"], [create_result(["a"], [("a", 0.9, BOX)])], rules="coco")
    actual = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (actual["mean"]["box@small"], actual["classes"]["a"]["box@large"]) == (None, 100)


def test_synonyms_are_scored_as_one_class():
    dataset = create_dataset(["couch", "sofa"], [[("couch", BOX)], [("sofa", BOX)]])
    results = [create_result(["sofa"], [("sofa", 0.9, BOX)]), create_result(["sofa"], [])]
    actual = compute_metrics(dataset, ["sofa"], results)
    assert (actual.classes, actual.mean["box"], actual.true_count.tolist()) == (("sofa",), 50, [2])


@pytest.mark.parametrize(("conf", "expected"), [(0.95, (0, 0, 0, 50)), (0.7, (2, 50, 33, 50)), (0, (4, 50, 67, 50))])
def test_conf_changes_every_metric_except_ap(conf, expected):
    dataset = create_dataset(["a"], [[("a", BOX), ("a", [300, 0, 400, 90]), ("a", [0, 300, 90, 400])]])
    contained_box, background_box = [110, 110, 130, 130], [0, 0, 50, 50]
    detections = [("a", 0.9, BOX), ("a", 0.8, contained_box), ("a", 0.7, background_box), ("a", 0.2, [300, 0, 400, 90])]
    metrics = compute_metrics(dataset, ["a"], [create_result(["a"], detections)], conf=np.array([conf])).to_dict()
    actual = tuple(round(metrics["classes"]["a"][key]) for key in ("count", "precision", "recall", "box"))
    assert actual == expected


def test_count_errors_of_opposite_sign_cancel_in_the_total_but_not_in_count_mae():
    classes = ["a", "b"]
    dataset = create_dataset(classes, [[("a", BOX), ("a", OTHER_BOX)], [("b", BOX)], [], []])
    detections = [[("a", 0.9, BOX)], [("b", 0.9, BOX)], [("a", 0.9, BOX), ("b", 0.4, BOX)], []]
    metrics = compute_metrics(dataset, classes, [create_result(classes, image) for image in detections]).to_dict()
    actual = {name: [row["count"], row["true_count"], row["count_mae"]] for name, row in metrics["classes"].items()}
    assert actual == {"a": [2, 2, 0.5], "b": [1, 1, 0]}


@pytest.mark.parametrize("rules", ["voc", "coco"])
def test_the_count_of_a_crowded_image_is_not_capped(rules):
    boxes = create_grid_boxes(500)
    dataset = create_dataset(["a"], [[("a", box) for box in boxes]])
    actual = compute_metrics(dataset, ["a"], [create_result(["a"], [("a", 0.9, box) for box in boxes])], rules=rules)
    assert (actual.count[0], actual.true_count[0], actual.recall[0]) == (500, 500, 100)


def test_a_box_on_a_difficult_object_is_counted_but_ignored_in_precision():
    dataset = create_dataset(["a"], [[("a", BOX), ("a", OTHER_BOX)]])
    dataset = replace(dataset, samples=[replace(dataset.samples[0], difficult=np.array([False, True]))])
    actual = compute_metrics(dataset, ["a"], [create_result(["a"], [("a", 0.9, BOX), ("a", 0.8, OTHER_BOX)])])
    assert (actual.count[0], actual.true_count[0], actual.ignored_count, actual.precision[0]) == (2, 1, 1, 100)


@pytest.mark.parametrize("conf", [0, 0.1, 0.35, 0.6, 0.9])
def test_the_operating_point_lies_on_the_curve(conf):
    dataset = create_random_dataset()
    report = compute_metrics(dataset, ["a"], create_noisy_results(dataset, 3), conf=np.array([conf]))
    recalls, precisions = report.curves[0].T
    segment = precisions[np.isclose(recalls, report.recall[0])]
    assert segment.min() - 1e-9 <= report.precision[0] <= segment.max() + 1e-9


def test_best_conf_does_not_depend_on_conf():
    dataset = create_random_dataset()
    results = create_noisy_results(dataset, 3)
    actual, expected = (compute_metrics(dataset, ["a"], results, conf=np.array([conf])) for conf in (0, 0.5))
    assert actual.best_conf == expected.best_conf
