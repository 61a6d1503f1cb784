"""The error types, the confusion matrix and the worst images."""

import numpy as np
import pytest

from mfc_np.metrics import error_analysis
from mfc_np.metrics.error_analysis import BACKGROUND, ErrorAnalysis
from mfc_np.visualization.html_report import page
from tests.support.evaluation_cases import BOX, OTHER_BOX
from tests.support.scripted_detector import create_dataset, create_result

CLASSES = ["a", "b", "unlabelled"]

CASES = [
    ([("a", 0.9, BOX)], ["correct"], [(0, 0)]),
    ([("a", 0.4, BOX)], ["missed"], [(0, BACKGROUND)]),
    ([("b", 0.9, BOX)], ["wrong class", "missed"], [(0, 1)]),
    ([("a", 0.9, [160, 100, 260, 200])], ["loose box", "missed"], [(0, BACKGROUND), (BACKGROUND, 0)]),
    ([("a", 0.9, BOX), ("a", 0.8, [120, 100, 220, 200])], ["correct", "duplicate"], [(0, 0), (BACKGROUND, 0)]),
    ([("a", 0.9, BOX), ("b", 0.8, OTHER_BOX)], ["correct", "background"], [(0, 0), (BACKGROUND, 1)]),
    ([("a", 0.9, BOX), ("unlabelled", 0.8, OTHER_BOX)], ["correct", "ignored"], [(0, 0)]),
]
"""The detections in an image with one object of class "a", their outcomes, and their confusion matrix entries."""


def analyze_errors(objects, detections):
    analysis = ErrorAnalysis(create_dataset(["a", "b"], objects), CLASSES, np.full(len(CLASSES), 0.5), "voc")
    list(analysis.analyze_results(create_result(CLASSES, image) for image in detections))
    return analysis


@pytest.mark.parametrize(("detections", "expected"), [(case[0], case[1]) for case in CASES])
def test_each_detection_has_one_outcome(detections, expected):
    actual = [outcome for outcome, _ in analyze_errors([[("a", BOX)]], [detections]).counts.elements()]
    assert actual == expected


@pytest.mark.parametrize(("detections", "expected"), [(case[0], case[2]) for case in CASES])
def test_the_confusion_matrix_is_indexed_by_true_then_predicted_class(detections, expected):
    assert sorted(analyze_errors([[("a", BOX)]], [detections]).confusion.elements()) == sorted(expected)


def test_only_the_worst_images_are_kept(monkeypatch):
    monkeypatch.setattr(error_analysis, "WORST_IMAGE_COUNT", 2)
    analysis = analyze_errors([[("a", BOX)] * count for count in (1, 4, 0, 2, 5, 3)], [[]] * 6)
    assert [image.sample.image_id for image in analysis.get_worst_images()] == [4, 1]


def test_rare_classes_share_a_row_of_a_large_confusion_matrix(monkeypatch):
    monkeypatch.setattr(page, "MAX_CONFUSION_CLASSES", 1)
    analysis = analyze_errors([[("b", BOX)]] * 3, [[("a", 0.9, BOX)], [("unlabelled", 0.9, BOX)], []])
    actual = page._build_confusion_matrix(analysis)
    assert (actual["names"], actual["counts"]) == (["b", "2 others"], [[0, 2, 1], [0, 0, 0], [0, 0, 0]])
