"""Which windows are an object, and which are background?"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfc_np import boxes
from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.multifc.labels import BACKGROUND, POSITIVE_IOU, UNUSED, compute_proxy_boxes, iou_labels, paper_labels
from mfc_np.multifc.windows import canvas_boxes, sub_windows
from tests.geometry.strategies import box_lists, conv_nets, shape_lists
from tests.support.helpers import assert_close

NO_BOXES = np.empty((0, 4), np.float32)
WINDOWS = canvas_boxes(sub_windows([(13, 13)], 6), ALEXNET)


@given(box_lists(max_count=3))
def test_by_the_papers_rule_a_positive_passes_both_overlap_ratios_for_exactly_one_object(objects):
    """The intersection is at least 50% of the window and 65% of the object.

    For background, both ratios are at most 10% for every object. Every other window is unused.
    """
    intersections = boxes.intersection(WINDOWS, objects)
    labels = paper_labels(WINDOWS, objects, NO_BOXES)
    for match, window, areas in zip(labels.match, WINDOWS, intersections, strict=True):
        ratios = list(zip(areas / boxes.area(window), areas / boxes.area(objects), strict=True))
        matches = [index for index, pair in enumerate(ratios) if pair[0] >= 0.5 and pair[1] >= 0.65]
        is_background = all(max(pair) <= 0.1 for pair in ratios)
        assert match == (matches[0] if len(matches) == 1 else BACKGROUND if is_background else UNUSED)


@given(box_lists(1, 1))
def test_a_positive_by_the_papers_rule_has_an_iou_of_at_least_13_in_33(objects):
    """IoU is 1 / (1 / 0.5 + 1 / 0.65 - 1) at worst. That is under 0.5, so a positive may still be a miss in box AP."""
    positive = paper_labels(WINDOWS, objects, NO_BOXES).match == 0
    assert (boxes.iou(WINDOWS[positive], objects) >= 13 / 33 - 1e-6).all()


@given(box_lists(1, 4))
def test_by_the_iou_rule_the_target_probability_rises_with_the_iou(objects):
    """It rises from 0 at an IoU of 0.3 to 1 at 0.6, so the best window learns the highest score."""
    labels, ious = iou_labels(WINDOWS, objects, NO_BOXES), boxes.iou(WINDOWS, objects)
    np.testing.assert_allclose(labels.target_probability, np.interp(ious.max(axis=1), [0.3, 0.6], [0, 1]), atol=1e-6)
    assert np.array_equal(labels.match, np.where(ious.max(axis=1) > 0.3, ious.argmax(axis=1), BACKGROUND))


@pytest.mark.parametrize("rule", [paper_labels, iou_labels])
@given(box_lists(1, 3))
def test_a_window_on_an_ignored_box_is_not_background(rule, ignored):
    """Difficult objects and crowds are real, so a detector must not be told that nothing is there."""
    labels = rule(WINDOWS, NO_BOXES, ignored)
    assert (labels.match[boxes.iou(WINDOWS, ignored).max(axis=1) > 0.3] == UNUSED).all()
    assert (labels.match[boxes.iou(WINDOWS, ignored).max(axis=1) == 0] == BACKGROUND).all()


@given(conv_nets, st.floats(21, 190), st.floats(-3, 3), st.floats(0, 32), st.floats(0, 32))
def test_on_the_finest_level_an_object_of_any_aspect_ratio_from_21_pixels_up_has_a_positive(
    backbone, size, log_ratio, x, y
):
    """Away from the edges, and up to a blob's size: its proxy box has a window's aspect ratio and nearly its size."""
    objects = boxes.cxcywh_to_xyxy(np.array([[200 + x, 200 + y]]), size * np.exp([[log_ratio / 2, -log_ratio / 2]]))
    windows = canvas_boxes(sub_windows([(14, 14)], backbone.blob), backbone)
    proxy_boxes = compute_proxy_boxes(objects, backbone, is_finest_level=True)
    assert iou_labels(windows, proxy_boxes, NO_BOXES).max_overlap.max() >= POSITIVE_IOU


@given(conv_nets, shape_lists(6), box_lists(1))
def test_a_proxy_box_differs_from_its_object_only_in_aspect_ratio(backbone, shapes, objects):
    """The ratio is clipped to those of the window shapes. So a thin shape keeps a thin object thinner."""
    proxy_boxes = compute_proxy_boxes(objects, backbone, False, shapes)
    assert_close(boxes.centers(proxy_boxes), boxes.centers(objects))
    assert_close(boxes.area(proxy_boxes), boxes.area(objects))
    window_ratios = np.divide(*boxes.box_sizes(canvas_boxes(sub_windows([(6, 6)], 6, shapes), backbone)).T)
    expected = np.divide(*boxes.box_sizes(objects).T).clip(window_ratios.min(), window_ratios.max())
    assert_close(np.divide(*boxes.box_sizes(proxy_boxes).T), expected, 1e-3)
