"""From scored windows to one box for each object, for any number of objects."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfc_np import boxes as box_ops
from mfc_np import neighbors
from mfc_np.detections import (
    CONTAINMENT_THRESHOLD,
    MAX_TAIL_DETECTIONS,
    TAIL_SCORE,
    average_votes,
    detect_class,
    detections,
    find_contained_boxes,
    penalize_nested_boxes,
    select_detections,
)
from mfc_np.nn.fast.nms import nms as fast_nms
from tests.geometry.strategies import box_lists

seeds = st.integers(0, 2**16)


def make_disjoint_objects(object_count, windows_per_object=1, score=0.99):
    """(N, 4) boxes and (N, 1) scores of windows that agree exactly on each object of a square lattice."""
    origins = 26 * np.stack(np.divmod(np.arange(object_count), int(object_count**0.5)), axis=1)
    boxes = np.tile(np.hstack([origins, origins + 19]), (windows_per_object, 1)).astype(np.float32)
    return boxes, np.full((len(boxes), 1), score, np.float32)


def make_random_boxes(seed, count):
    rng = np.random.default_rng(seed)
    return box_ops.cxcywh_to_xyxy(rng.uniform(0, 400, (count, 2)), rng.uniform(2, 60, (count, 2))).astype(np.float32)


def assert_same_detections(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("vote", [True, False])
@pytest.mark.parametrize("conf", [0, 0.5])
@pytest.mark.parametrize(("object_count", "nms"), [(500, box_ops.nms), (5000, fast_nms)])
def test_detections_report_every_object(object_count, nms, conf, vote):
    actual, _, _ = detections(*make_disjoint_objects(object_count, 9), conf, vote, nms=nms)
    assert len(actual) == object_count


@pytest.mark.parametrize("vote", [True, False])
def test_conf_under_the_tail_score_reports_every_object(vote):
    actual, _, _ = detections(*make_disjoint_objects(1000, 4, TAIL_SCORE / 2), conf=1e-4, vote=vote)
    assert len(actual) == 1000


def test_conf_0_limits_the_tail():
    boxes, scores = make_disjoint_objects(1000, score=TAIL_SCORE / 2)
    actual, _, _ = detections(boxes, np.tile(scores, 3), conf=0, vote=False)
    assert len(actual) == MAX_TAIL_DETECTIONS


def test_tail_does_not_change_the_scores_of_other_boxes():
    boxes, scores = make_disjoint_objects(1, 1000, TAIL_SCORE / 2)
    scores[0] = 0.9
    assert_same_detections(detections(boxes, scores, conf=0.01), detections(boxes, scores, conf=0))


def test_number_of_box_comparisons_grows_linearly(monkeypatch):
    pair_counts, intersection = [], box_ops.intersection

    def count_pairs(a, b):
        pair_counts[-1] += len(a) * len(b)
        return intersection(a, b)

    monkeypatch.setattr(box_ops, "intersection", count_pairs)
    for object_count in (2500, 20_000):
        pair_counts.append(0)
        find_contained_boxes(detections(*make_disjoint_objects(object_count, 2), nms=fast_nms)[0])
    assert pair_counts[1] < 12 * pair_counts[0]  # all pairs would be 64 times as many


def test_memory_is_far_below_one_byte_for_each_pair_of_boxes():
    boxes, scores = make_disjoint_objects(10_000, 2)
    tracemalloc.start()
    find_contained_boxes(detections(boxes, scores, nms=fast_nms)[0])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10_000**2 / 10


def test_detections_do_not_depend_on_the_size_of_the_groups(monkeypatch):
    boxes = np.repeat(make_random_boxes(0, 150), 4, axis=0) + np.random.default_rng(1).normal(0, 0.3, (600, 4))
    scores = np.random.default_rng(2).random((600, 2))
    monkeypatch.setattr(neighbors, "MAX_GROUP_PAIRS", 10**9)
    expected = detections(boxes, scores)
    monkeypatch.setattr(neighbors, "MAX_GROUP_PAIRS", 1)
    assert_same_detections(detections(boxes, scores), expected)


@pytest.mark.parametrize("vote", [True, False])
def test_classes_are_independent(vote):
    boxes, scores = make_random_boxes(0, 200), np.random.default_rng(1).uniform(0.1, 1, (200, 3))
    all_classes = detections(boxes, scores, vote=vote)
    for label in range(3):
        actual = select_detections(all_classes, all_classes[2] == label)
        assert_same_detections(actual[:2], detections(boxes, scores[:, [label]], vote=vote)[:2])


@given(box_lists(0, 20), seeds)
def test_detections_are_sorted_by_decreasing_score(boxes, seed):
    _, actual, _ = detections(boxes, np.random.default_rng(seed).random((len(boxes), 3), np.float32))
    assert actual.tolist() == sorted(actual.tolist(), reverse=True)


@given(box_lists(0, 20), seeds, st.floats(0, 1))
def test_conf_only_truncates_the_detections(boxes, seed, conf):
    scores = np.random.default_rng(seed).random((len(boxes), 3), np.float32)
    unfiltered = detections(boxes, scores)
    assert_same_detections(detections(boxes, scores, conf), select_detections(unfiltered, unfiltered[1] >= conf))


@given(box_lists(0, 20), seeds, st.booleans())
def test_a_conf_for_each_class_only_truncates_the_detections(boxes, seed, vote):
    rng = np.random.default_rng(seed)
    scores, min_scores = rng.random((len(boxes), 3), np.float32), rng.uniform(0.01, 0.6, 3).astype(np.float32)
    unfiltered = detections(boxes, scores, vote=vote)
    expected = select_detections(unfiltered, unfiltered[1] >= min_scores[unfiltered[2]])
    assert_same_detections(detections(boxes, scores, min_scores, vote), expected)


def test_detect_class_without_candidates_returns_no_boxes():
    boxes, scores = make_disjoint_objects(4, score=0)
    assert detect_class(boxes, scores[:, 0], 0, True, 0.5).boxes.shape == (0, 4)


def test_detections_accept_an_nms_that_keeps_no_box():
    actual, _, _ = detections(*make_disjoint_objects(4), nms=lambda boxes, scores, threshold: np.empty(0, int))
    assert actual.shape == (0, 4)


def test_detections_use_the_given_nms():
    actual, _, _ = detections(*make_disjoint_objects(4), nms=lambda boxes, scores, threshold: np.array([0]))
    assert len(actual) == 1


def test_voting_uses_the_given_iou():
    boxes, scores = np.float32([[0, 0, 10, 10], [40, 40, 50, 50]]), np.float32([[0.9], [0.3]])
    actual, _, _ = detections(boxes, scores, iou=lambda a, b: np.ones((len(a), len(b))))
    np.testing.assert_allclose(actual, [[10, 10, 20, 20]] * 2, rtol=1e-5)


@pytest.mark.parametrize(("vote", "expected_order"), [(True, [1, 0]), (False, [0, 1])])
def test_voting_ranks_a_box_with_many_voters_above_a_single_window(vote, expected_order):
    boxes, scores = np.float32([[50, 50, 60, 60]] + [[0, 0, 10, 10]] * 5), np.float32([[0.9]] + [[0.8]] * 5)
    assert detections(boxes, scores, vote=vote)[0].tolist() == boxes[expected_order].tolist()


def test_average_votes_weights_the_agreeing_boxes_by_their_scores():
    boxes = np.float32([[0, 0, 10, 10], [2, 0, 12, 10], [50, 50, 60, 60]])
    means, support = average_votes(boxes[:1], boxes, np.float32([3, 1, 9]), np.array([3]))
    assert (means.tolist(), support.tolist()) == ([[0.5, 0, 10.5, 10]], [4])


def test_only_a_box_inside_or_around_a_higher_scoring_one_is_penalized():
    whole, part, group, neighbor = [10, 10, 50, 50], [20, 20, 30, 30], [0, 0, 55, 99], [48, 100, 90, 140]
    actual = penalize_nested_boxes(np.float32([whole, part, group, neighbor]), np.array([1, 0.8, 0.6, 0.4]))
    np.testing.assert_allclose(actual, [1, 0.4, 0.3, 0.4])


def test_find_contained_boxes_equals_a_loop_over_all_pairs():
    boxes = make_random_boxes(0, 700)
    is_inside = box_ops.intersection(boxes, boxes) > CONTAINMENT_THRESHOLD * box_ops.area(boxes)[:, None]
    expected = []
    for index in range(len(boxes)):
        if not is_inside[index, expected].any():
            expected.append(index)
    assert len(expected) < len(boxes)
    assert np.flatnonzero(~find_contained_boxes(boxes)).tolist() == expected


def test_a_contained_box_does_not_mask_the_boxes_inside_it():
    chain = np.float32([[0, 0, 100, 100], [50, 0, 104, 50], [98, 0, 104, 10]])
    assert find_contained_boxes(chain).tolist() == [False, True, False]
