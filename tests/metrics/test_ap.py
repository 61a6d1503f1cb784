"""Average precision and the matching criteria, on examples with known results."""

import numpy as np
import pytest

from mfc_np import boxes as box_ops
from mfc_np.metrics.accumulator import MatchAccumulator, MatchCriterion, add_boxes, add_classes
from mfc_np.metrics.ap import average_precision, judge_point
from mfc_np.metrics.ground_truth import GroundTruth
from mfc_np.metrics.matching import find_candidate_pairs
from tests.support.evaluation_cases import BOX
from tests.support.scripted_detector import create_result


def create_ground_truth(*boxes, difficult=(), crowd=()):
    indices = np.arange(len(boxes))
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    is_difficult, is_crowd = np.isin(indices, [*difficult, *crowd]), np.isin(indices, crowd)
    return GroundTruth(boxes, np.zeros_like(indices), is_difficult, is_crowd, box_ops.area(boxes))


def get_true_positives(accumulator):
    ((ranking,),) = accumulator.rank_predictions([0])
    return ranking.is_true_positive.tolist()


@pytest.mark.parametrize(
    ("is_true_positive", "object_count", "expected"),
    [([1, 1, 0], 2, 1), ([0, 1], 1, 1 / 2), ([1, 0, 0, 1, 1], 4, (1 + 3 / 5 + 3 / 5) / 4), ([], 3, 0), ([0], 1, 0)],
)
def test_average_precision_is_the_area_under_the_precision_envelope(is_true_positive, object_count, expected):
    actual = average_precision(np.arange(len(is_true_positive)), np.array(is_true_positive[::-1]), object_count)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        (create_ground_truth(BOX, difficult=[0]), []),
        (create_ground_truth(BOX, BOX, difficult=[0]), [True]),
        (create_ground_truth(), [False]),
    ],
)
def test_add_classes_ignores_an_image_whose_objects_are_all_difficult(objects, expected):
    accumulator = MatchAccumulator(1)
    add_classes(accumulator, objects, create_result(["a"], [("a", 0.5, BOX)]), use_points=False)
    assert get_true_positives(accumulator) == expected


@pytest.mark.parametrize(("point", "expected"), [((82, 218), True), ((81.9, 150), False), ((150, 218.1), False)])
def test_judge_point_has_a_tolerance_of_18_pixels(point, expected):
    assert judge_point(np.array(point), np.array([BOX])) == expected


@pytest.mark.parametrize(
    ("objects", "rules", "expected"),
    [
        (create_ground_truth(BOX), "voc", [True, False]),
        (create_ground_truth([100, 100, 200, 149]), "voc", [False, False]),
        (create_ground_truth(BOX, difficult=[0]), "voc", []),
        (create_ground_truth([0, 0, 900, 900], crowd=[0]), "voc", []),
        (create_ground_truth(BOX, [0, 0, 900, 900], crowd=[1]), "voc", [True]),
        (create_ground_truth(BOX, [100, 100, 200, 210]), "voc", [True, False]),
        (create_ground_truth(BOX, [100, 100, 200, 210]), "coco", [True, True]),
    ],
)
def test_add_boxes_applies_the_rules_to_two_equal_boxes(objects, rules, expected):
    accumulator = MatchAccumulator(1)
    add_boxes(accumulator, objects, create_result(["a"], [("a", 0.9, BOX), ("a", 0.8, BOX)]), [MatchCriterion()], rules)
    assert get_true_positives(accumulator) == expected


@pytest.mark.parametrize(("box_count", "object_count"), [(0, 5), (5, 0), (7, 3), (1500, 500)])
def test_find_candidate_pairs_equals_a_comparison_of_all_pairs(box_count, object_count):
    rng = np.random.default_rng(0)
    count = box_count + object_count
    all_boxes = box_ops.cxcywh_to_xyxy(rng.uniform(0, 1000, (count, 2)), rng.lognormal(3.5, 1, (count, 2)))
    boxes, object_boxes = np.split(all_boxes, [box_count])
    crowd = rng.random(object_count) < 0.1
    pairs = find_candidate_pairs(boxes, object_boxes, crowd, 0.1)
    actual = sorted(np.stack([pairs.detection_indices, pairs.object_indices], axis=1).tolist())
    assert actual == np.argwhere(box_ops.crowd_iou(boxes, object_boxes, crowd) >= 0.1).tolist()
