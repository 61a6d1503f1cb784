"""IoU, box regression and NMS."""

from functools import partial

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mfc_np import boxes as box_ops
from mfc_np import neighbors
from mfc_np.nn.fast import nms as fast_nms
from tests.geometry.strategies import box_lists

seeds = st.integers(0, 2**16)


def make_crowd(seed, count, image_size=100):
    """Boxes that often overlap, and scores with ties."""
    rng = np.random.default_rng(seed)
    boxes = box_ops.cxcywh_to_xyxy(rng.uniform(0, image_size, (count, 2)), rng.uniform(0, 50, (count, 2)))
    return boxes, rng.random(count).round(2)


@given(box_lists(2, 2))
def test_iou_is_shared_pixels_over_covered_pixels(pair):
    masks = np.zeros((2, 550, 550), bool)
    for mask, (x0, y0, x1, y1) in zip(masks, pair.astype(int), strict=True):
        mask[y0:y1, x0:x1] = True
    expected = masks.all(axis=0).sum() / masks.any(axis=0).sum()
    np.testing.assert_allclose(box_ops.iou(pair, pair), [[1, expected], [expected, 1]], atol=1e-6)


@given(box_lists(4, 4), box_lists(4, 4))
def test_decode_inverts_encode(sources, targets):
    is_reachable = (box_ops.box_sizes(targets) <= box_ops.MAX_SCALE_FACTOR * box_ops.box_sizes(sources)).all(axis=1)
    actual = box_ops.decode(sources, box_ops.encode(sources, targets))
    np.testing.assert_allclose(actual[is_reachable], targets[is_reachable], atol=0.01)


@given(seeds, st.integers(0, 200), st.floats(0.05, 0.9))
def test_nms_keeps_no_overlapping_pair(seed, count, threshold):
    boxes, scores = make_crowd(seed, count)
    kept_boxes = boxes[box_ops.nms(boxes, scores, threshold)]
    assert not np.triu(box_ops.iou(kept_boxes, kept_boxes) > threshold, 1).any()


@given(seeds, st.integers(0, 200), st.floats(0.05, 0.9))
def test_nms_suppresses_a_box_only_for_a_kept_box_with_no_lower_score(seed, count, threshold):
    boxes, scores = make_crowd(seed, count)
    keep_indices = box_ops.nms(boxes, scores, threshold)
    suppresses = (box_ops.iou(boxes[keep_indices], boxes) > threshold) & (scores[keep_indices, None] >= scores)
    assert np.delete(suppresses.any(axis=0), keep_indices).all()


@given(seeds, st.integers(0, 200), st.floats(0.05, 0.9))
def test_nms_is_idempotent(seed, count, threshold):
    boxes, scores = make_crowd(seed, count)
    keep_indices = box_ops.nms(boxes, scores, threshold)
    assert box_ops.nms(boxes[keep_indices], scores[keep_indices], threshold).tolist() == list(range(len(keep_indices)))


def test_nms_uses_the_given_iou():
    boxes, scores = make_crowd(0, 30)
    actual = box_ops.nms(boxes, scores, 0.5, iou=lambda a, b: np.ones((len(a), len(b))))
    assert actual.tolist() == [scores.argmax()]


@pytest.mark.parametrize("nms", [box_ops.nms, fast_nms.nms], ids=["plain", "fast"])
@pytest.mark.parametrize("max_count", [0, 10, 60, fast_nms.MAX_DENSE_BOXES + 1])
def test_max_count_truncates_the_result_of_nms(nms, max_count):
    boxes, scores = make_crowd(0, 1300, image_size=3000)
    assert nms(boxes, scores, 0.3, max_count).tolist() == nms(boxes, scores, 0.3)[:max_count].tolist()


@pytest.mark.parametrize(
    "nms", [fast_nms.nms, partial(neighbors.blockwise_nms, block_size=16)], ids=["fast", "blockwise"]
)
@given(seeds, st.integers(0, 6 * fast_nms.BLOCK_SIZE), st.floats(0, 1), st.just(100))
@example(0, 3 * fast_nms.MAX_DENSE_BOXES, 0.3, 600)
def test_other_forms_of_nms_equal_the_plain_form(nms, seed, count, threshold, image_size):
    boxes, scores = make_crowd(seed, count, image_size)
    assert nms(boxes, scores, threshold).tolist() == box_ops.nms(boxes, scores, threshold).tolist()


@given(seeds, st.integers(0, 600), st.integers(0, 600), st.sampled_from([1, 100, 2000]))
def test_group_neighbors_covers_each_intersecting_pair_once(seed, row_count, column_count, image_size):
    (a, _), (b, _) = make_crowd(seed, row_count, image_size), make_crowd(seed + 1, column_count, image_size)
    a[::50, 2:] += image_size  # a few large boxes
    actual = np.zeros((row_count, column_count))
    for rows, columns in neighbors.group_neighbors(a, b):
        actual[np.ix_(rows, columns)] += box_ops.intersection(a[rows], b[columns])
    assert np.array_equal(actual, box_ops.intersection(a, b))
