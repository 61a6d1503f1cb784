"""Thresholding, filtering and printing a result."""

import re

import numpy as np
import pytest

from mfc_np import MfcError
from tests.support.scripted_detector import create_result

OUTER, INNER, SEPARATE = [100, 100, 300, 300], [120, 120, 180, 180], [350, 350, 450, 450]
PETS = create_result(["cat", "dog", "sofa"], [("dog", 0.9, OUTER), ("cat", 0.7, INNER), ("dog", 0.3, SEPARATE)])


def test_apply_thresholds_uses_the_threshold_of_each_class():
    assert PETS.apply_thresholds(np.array([0.8, 0.3, 0.5])).names == ["dog", "dog"]


@pytest.mark.parametrize(
    ("detections", "threshold", "expected_count"),
    [
        ([("a", 0.9, OUTER), ("a", 0.8, INNER)], 0.5, 1),
        ([("a", 0.9, OUTER), ("a", 0.8, INNER)], 0, 2),
        ([("a", 0.9, INNER), ("a", 0.8, OUTER)], 0.5, 2),
        ([("a", 0.9, OUTER), ("b", 0.8, INNER)], 0.5, 2),
    ],
    ids=["inside a better box", "threshold 0", "inside a worse box", "another class"],
)
def test_apply_thresholds_removes_only_a_box_inside_a_better_one_of_its_class(detections, threshold, expected_count):
    assert len(create_result("ab", detections).apply_thresholds(np.full(2, threshold)).boxes) == expected_count


@pytest.mark.parametrize("score", [0.4999, 0.29, 0.07, 0.0042, 0.00001234])
def test_empty_result_suggests_a_conf_that_shows_the_best_box(score):
    result = create_result(["cat", "dog"], [("dog", score, OUTER), ("cat", score / 3, SEPARATE)])
    text = repr(result.apply_thresholds(np.full(2, 0.5)))
    conf = float(re.fullmatch(r"no detections \(the best box is dog, [\d.]+; conf=([\d.]+) would show it\)", text)[1])
    assert result.apply_thresholds(np.full(2, conf)).names == ["dog"]


def test_repr_has_a_row_for_each_box():
    actual = [line.split()[:6] for line in repr(PETS.filter(conf=0.5)).splitlines()[1:]]
    assert actual == [["dog", "0.90", *map(str, OUTER)], ["cat", "0.70", *map(str, INNER)]]


def test_counts_are_zero_for_a_class_without_boxes():
    assert [PETS.counts[name] for name in PETS.classes] == [1, 2, 0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"conf": 0.7}, [OUTER, INNER]),
        ({"conf": 1}, []),
        ({"classes": "Dog", "conf": 0.5}, [OUTER]),
        ({"classes": np.array(["cat", "couch"])}, [INNER]),
        ({"keep": [False, True, True], "classes": ["dog"]}, [SEPARATE]),
    ],
)
def test_filter_keeps_the_boxes_that_meet_every_condition(arguments, expected):
    assert PETS.filter(**arguments).boxes.tolist() == expected


@pytest.mark.parametrize(
    "arguments", [{"classes": ["cow"]}, {"classes": [1]}, {"conf": "0.5"}, {"keep": [True]}, {"keep": [0, 1, 2]}]
)
def test_filter_rejects_an_invalid_argument_by_name(arguments):
    with pytest.raises(MfcError, match=next(iter(arguments))):
        PETS.filter(**arguments)
