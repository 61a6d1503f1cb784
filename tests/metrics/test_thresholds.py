"""The selection of score thresholds."""

import numpy as np
import pytest

from mfc_np.metrics import thresholds
from mfc_np.metrics.accumulator import RankedPredictions
from mfc_np.metrics.report import compute_metrics
from tests.support.evaluation_cases import create_noisy_results, create_random_dataset


def create_ranking(scores, is_true_positive, object_count):
    return RankedPredictions(np.array(scores, np.float32), np.array(is_true_positive, bool), object_count)


def simulate_ranking(rng, object_count, detected_fraction):
    """Return a ranking in which the scores of true and false positives overlap, so that F1 has a flat maximum."""
    true_logits = rng.normal(1, 1.2, rng.binomial(object_count, detected_fraction))
    logits = np.concatenate([true_logits, rng.normal(-1.5, 1.2, rng.poisson(2 * object_count))])
    order = np.argsort(-logits)
    return create_ranking(1 / (1 + np.exp(-logits[order])), order < len(true_logits), object_count)


@pytest.mark.parametrize(
    ("scores", "is_true_positive", "expected"),
    [
        ([0.9, 0.8, 0.3, 0.2, 0.15, 0.1], [1, 1, 0, 0, 0, 1], 0.55),
        ([0.9, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5], [1, 1, 0, 0, 0, 0, 0], 0.7),
        ([0.304, 0.302], [1, 0], 0.303),
        ([0.008], [1], 0.004),
        ([0.9], [0], None),
        ([0.9, 0], [0, 1], None),
    ],
)
def test_a_threshold_is_the_rounded_midpoint_of_two_scores(scores, is_true_positive, expected):
    assert thresholds.select_threshold(create_ranking(scores, is_true_positive, 3)) == expected


@pytest.mark.parametrize(("false_score", "expected"), [(0.7, 0.45), (0.3, 0.55)], ids=["near", "far below"])
def test_only_false_positives_near_the_true_positives_offset_undetected_objects(false_score, expected):
    ranking = create_ranking([0.8] * 18 + [false_score] * 2 + [0.2] * 9, [1] * 18 + [0] * 11, 20)
    assert thresholds.select_threshold(ranking) == expected


def test_the_count_does_not_justify_a_low_f1():
    ranking = create_ranking(np.linspace(0.9, 0.6, 100), [1] * 50 + [0] * 50, 100)
    actual = (ranking.scores >= thresholds.select_threshold(ranking)).sum()
    assert actual == 66  # 2 * 50 / (66 + 100) is the last F1 that is at least 90% of 2 / 3


@pytest.mark.parametrize("detected_fraction", [0.7, 0.95])
def test_thresholds_from_small_holdouts_count_a_large_set_within_10_percent(detected_fraction):
    rng = np.random.default_rng(0)
    test_scores = simulate_ranking(rng, 50_000, detected_fraction).scores
    values = [thresholds.select_threshold(simulate_ranking(rng, 200, detected_fraction)) for _ in range(40)]
    relative_errors = np.array([(test_scores >= value).sum() / 50_000 - 1 for value in values])
    assert np.sqrt(np.mean(relative_errors**2)) < 0.07
    assert np.mean(abs(relative_errors) < 0.1) >= 0.9


def test_selected_thresholds_give_the_true_count_when_they_are_applied():
    dataset = create_random_dataset()
    results = create_noisy_results(dataset, 2)
    conf = np.array([thresholds.select_thresholds(dataset, ["a"], results)["a"]])
    actual = sum(len(result.apply_thresholds(conf).boxes) for result in results)
    assert actual == compute_metrics(dataset, ["a"], results, conf=conf).count[0] == 60


FREQUENT = create_ranking([0.9] * 40 + [0.7] * 90, [1] * 40 + [0] * 90, 40)
RARE = create_ranking([0.3] * 6 + [0.1] * 9, [1] * 6 + [0] * 9, 6)
OTHER_RARE = create_ranking([0.4] * 5, [1] * 5, 5)
ABSENT = create_ranking([0.5], [0], 0)


@pytest.mark.parametrize(
    ("rankings", "expected"),
    [
        ([FREQUENT, RARE, OTHER_RARE, ABSENT], [(0.8, False), (0.2, True), (0.2, True), (0.2, True)]),
        ([FREQUENT, RARE, ABSENT], [(0.8, False), (0.8, True), (0.8, True)]),
        ([RARE], [(0.2, False)]),
        ([ABSENT], [(np.nan, False)]),
    ],
)
def test_rare_classes_get_a_pooled_threshold(rankings, expected):
    np.testing.assert_array_equal(np.column_stack(thresholds.select_class_thresholds(rankings)), expected)
