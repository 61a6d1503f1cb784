"""Properties of the stages that each generation of detector adds."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from skimage.feature import hog as skimage_hog

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.backbones import ARCHITECTURES
from mfc_np.baselines.common import selective_search
from mfc_np.baselines.common.crops import warp
from mfc_np.baselines.common.svm import compute_target_signs, fit_svms
from mfc_np.baselines.faster_rcnn import anchors
from mfc_np.baselines.faster_rcnn.trainer import compute_anchor_loss
from mfc_np.baselines.hog import model as hog
from mfc_np.baselines.rcnn.trainer import fit_ridge
from mfc_np.baselines.shared_map.model import from_cells, to_cells
from mfc_np.baselines.yolo.model import grid_boxes
from mfc_np.baselines.yolo.trainer import compute_grid_weights, grid_targets
from mfc_np.data.dataset import Sample
from mfc_np.data.images import read_photo
from mfc_np.features.levels import plan_level
from mfc_np.nn.fast import roi
from mfc_np.training.matching import match_boxes
from tests.support.helpers import PHOTOS, TINY, assert_close, random_normal

seeds = st.integers(0, 2**16)


def make_random_boxes(seed, count, width, height):
    boxes = np.sort(np.random.default_rng(seed).uniform(0, [width, height], (count, 2, 2)), axis=1)
    return boxes.reshape(count, 4).astype(np.float32)


@given(seeds, st.integers(1, 9), st.integers(1, 9), st.integers(1, 5))
def test_roi_pooling_equals_a_plain_loop(xp, seed, rows, columns, size):
    feature_map, regions = random_normal(seed, rows, columns, 3), make_random_boxes(seed, 5, columns, rows)
    expected = np.empty((5, size, size, 3))
    for index, y, x in np.ndindex(5, size, size):
        left, top, right, bottom = regions[index].tolist()
        bin_width, bin_height = (right - left) / size, (bottom - top) / size
        in_rows = slice(math.floor(top + y * bin_height), math.ceil(top + (y + 1) * bin_height))
        in_columns = slice(math.floor(left + x * bin_width), math.ceil(left + (x + 1) * bin_width))
        expected[index, y, x] = feature_map[in_rows, in_columns].max(axis=(0, 1))
    device_map = xp.asarray(feature_map)
    assert_close(roi.roi_pool(device_map, roi.compute_roi_bins(regions, device_map, size)), expected)


def test_an_empty_or_outside_region_pools_the_nearest_cell():
    feature_map = np.arange(12.0).reshape(3, 4, 1)
    bins = roi.compute_roi_bins(np.array([[-5, -5, -2, -2], [9, 9, 12, 12], [1, 2, 1, 2]]), feature_map, 1)
    assert roi.roi_pool(feature_map, bins).ravel().tolist() == [0, 11, 9]


@given(seeds, st.integers(1, 4), st.integers(1, 4))
def test_the_fine_map_concatenates_the_upsampled_coarse_map_with_the_intermediate_map(seed, rows, columns):
    coarse, fine = random_normal(seed, 1, rows, columns, 32), random_normal(seed + 1, 1, 2 * rows, 2 * columns, 32)
    expected = np.concatenate([coarse.repeat(2, axis=1).repeat(2, axis=2), fine], axis=3)
    assert np.array_equal(TINY.to_fine_map(TINY.passthrough(coarse, fine)), expected)


@given(seeds, st.sampled_from(list(ARCHITECTURES.values())), st.booleans())
def test_from_cells_inverts_to_cells(seed, backbone, mirrored):
    level, expected = plan_level((500, 333), backbone, 2.4, mirrored=mirrored), make_random_boxes(seed, 4, 500, 333)
    assert_close(from_cells(to_cells(expected, level, backbone), level, backbone), expected)


@given(st.sampled_from(list(ARCHITECTURES.values())), st.booleans())
def test_to_cells_maps_the_images_centre_to_the_maps_centre(backbone, mirrored):
    level = plan_level((500, 333), backbone, 2.4, mirrored=mirrored)
    (actual,) = box_ops.centers(to_cells(np.array([[0, 0, 500, 333]]), level, backbone))
    expected = np.array(level.map_size(backbone)) * backbone.stride / backbone.fine_stride / 2
    assert actual[::-1] == pytest.approx(expected, abs=0.04)


@given(st.integers(1, 5), st.integers(1, 5))
def test_each_cell_has_the_same_anchors_around_its_centre(rows, columns):
    all_anchors = anchors.anchors(rows, columns).reshape(rows, columns, anchors.ANCHORS_PER_CELL, 4)
    for y, x in np.ndindex(rows, columns):
        assert_close(box_ops.centers(all_anchors[y, x]), [[x + 0.5, y + 0.5]] * anchors.ANCHORS_PER_CELL)
        assert_close(box_ops.area(all_anchors[y, x]), np.repeat(anchors.SIZES, len(anchors.RATIOS)) ** 2)


@st.composite
def draw_anchor_case(draw):
    """A map's anchors, and up to four disjoint objects on it."""
    seed, count = draw(seeds), draw(st.integers(1, 4))
    object_boxes = make_random_boxes(seed, count, 10, 10) + np.outer(np.arange(count), [20, 0, 20, 0]) + [0, 0, 2, 2]
    return anchors.anchors(12, 20 * count), object_boxes


@given(draw_anchor_case())
def test_the_positive_anchors_decode_to_exactly_the_objects(case):
    all_anchors, object_boxes = case
    is_positive, _, offsets = anchors.anchor_targets(all_anchors, object_boxes)
    is_match = box_ops.iou(box_ops.decode(all_anchors[is_positive], offsets[is_positive]), object_boxes) > 0.999
    assert is_match.any(axis=1).all() and is_match.any(axis=0).all()


@given(draw_anchor_case())
def test_anchor_labels_follow_the_iou_thresholds(case):
    all_anchors, object_boxes = case
    is_positive, is_negative, _ = anchors.anchor_targets(all_anchors, object_boxes)
    ious = box_ops.iou(all_anchors, object_boxes).max(axis=1)
    assert is_positive[ious > 0.7].all() and (ious[is_positive] <= 0.7).sum() <= len(object_boxes)
    assert np.array_equal(is_negative, (ious < 0.3) & ~is_positive)


def test_the_anchor_loss_is_the_lectures():
    outputs, targets = np.array([[0, 2, 0, 0, 0], [0, 9, 9, 9, 9.0]]), np.array([[1], [0.0]])
    expected = 2 * math.log(2) / 2 + 10 * 1.5 / (2 * anchors.ANCHORS_PER_CELL)
    assert compute_anchor_loss(outputs, targets, np.zeros((2, 4)))[0] == pytest.approx(expected)


@given(seeds, st.integers(1, 9), st.integers(0, 6))
def test_the_grid_decodes_to_the_largest_object_of_each_cell(seed, size, count):
    boxes, labels = make_random_boxes(seed, count, size, size), np.arange(count)
    actual, scores = grid_boxes(grid_targets(boxes, labels, size, class_count=6))
    cells = (box_ops.centers(boxes).astype(int) * [1, size]).sum(axis=1)
    assert scores.sum() == len(set(cells))
    for cell in cells:
        largest = max(np.flatnonzero(cells == cell), key=lambda index: box_ops.area(boxes[index]))
        assert actual[cell] == pytest.approx(boxes[largest], abs=1e-4) and scores[cell, largest] == 1


@pytest.mark.parametrize(
    ("cell", "expected"),
    [((0, 0), [1, 5, 5, 5, 5, 1, 1]), ((0, 1), [0.5, 0, 0, 0, 0, 0, 0]), ((1, 0), [0] * 7)],
    ids=["object", "empty", "ignored"],
)
def test_a_grid_cells_weights_depend_on_its_content(cell, expected):
    targets = grid_targets(np.array([[0, 0, 1, 1.0]]), np.array([1]), 2, class_count=2)
    assert compute_grid_weights(targets, np.array([[True, False], [True, False]]))[cell].tolist() == expected


def test_hog_map_equals_scikit_image():
    canvas = np.asarray(Image.open(PHOTOS / "cat.jpg").resize((96, 72)))
    expected = skimage_hog(canvas, 9, (8, 8), (2, 2), "L2-Hys", feature_vector=False, channel_axis=2)
    assert_close(hog.hog_map(canvas), expected.reshape(8, 11, 36), 1e-3)


def test_hog_map_of_a_uniform_image_is_zero():
    assert not hog.hog_map(np.zeros((16, 16, 3), np.uint8)).any()


@given(seeds, st.integers(1, 4), st.integers(1, 4))
def test_apply_template_equals_conv2d(xp, seed, height, width):
    feature_map, template, bias = (
        random_normal(seed, 5, 6, 3),
        random_normal(seed + 1, height, width, 3, 2),
        random_normal(seed + 2, 2),
    )
    expected = nn.conv2d(feature_map[None], template, bias).reshape(-1, 2)
    assert_close(hog.apply_template(*map(xp.asarray, (feature_map, template, bias))), expected)


@given(seeds)
def test_a_sliding_window_matches_every_typical_object(seed):
    rng, levels = np.random.default_rng(seed), hog.plan_levels((500, 400), hog.Settings())
    box_size = rng.uniform(60, 240) * np.exp(rng.uniform(-0.45, 0.45) * np.array([1, -1]))
    object_boxes = box_ops.cxcywh_to_xyxy(rng.uniform(box_size / 2, [500, 400] - box_size / 2), box_size)[None]
    assert (
        max(box_ops.iou(hog.compute_window_boxes(level, s), object_boxes).max() for level in levels for s in hog.SHAPES)
        > 0.6
    )


@pytest.mark.parametrize(
    ("region", "expected"),
    [
        (np.s_[6:24, 6:34], (255, 0, 0)),
        (np.s_[:, 36:], (0, 0, 255)),
        (np.s_[:4, 6:], (0, 0, 255)),
        (np.s_[:, :4], (1, 2, 3)),
    ],
    ids=["box", "right margin", "top margin", "padding"],
)
def test_warp_puts_the_box_inside_its_margin(region, expected):
    image = Image.new("RGB", (200, 100), "blue")
    ImageDraw.Draw(image).rectangle((0, 20, 119, 59), "red")
    (crop,) = warp(read_photo(image), np.array([[0, 20, 120, 60.0]]), (40, 30), 5, (1, 2, 3))
    assert (crop[region] == expected).all()


def make_matching_case():
    """Five candidate boxes, and an image with an ordinary object, a difficult one and a crowd."""
    boxes = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 90, 50]], np.float32)
    sample = Sample(None, 0, "", (99, 99), boxes, np.arange(3), np.arange(3) > 0, np.arange(3) == 2)
    candidates = np.array([[0, 0, 10, 9], [0, 0, 10, 5], [20, 0, 30, 10], [50, 10, 55, 15], [0, 60, 9, 70]], np.float32)
    return candidates, sample


def test_a_box_is_not_a_negative_for_a_class_that_it_may_contain():
    expected = [[1, -1, -1], [0, -1, -1], [-1, 0, -1], [-1, -1, 0], [-1, -1, -1]]
    assert compute_target_signs(*make_matching_case(), 3, positive_iou=0.7).tolist() == expected


def test_match_boxes_ignores_a_box_on_a_difficult_object_or_a_crowd():
    assert match_boxes(*make_matching_case()).ignore_mask.tolist() == [False, False, True, True, False]


def test_an_svm_maximizes_the_margin_between_the_nonzero_signs():
    features = np.random.default_rng(0).uniform(-3, 7, (600, 2)).astype(np.float32)
    signs = np.sign(features[:, :1] - 2) * (abs(features[:, :1] - 2) >= 1)
    weight, bias = fit_svms(features, signs, penalty=0.1)
    assert [*weight[:, 0], *bias] == pytest.approx([1.1, 0, -2.2], abs=0.15)


def test_ridge_regression_recovers_a_linear_map():
    features, expected = random_normal(0, 50, 3) + 5, random_normal(1, 3, 4)
    weight, bias = fit_ridge(features, features @ expected + 2, 1e-6)
    assert_close(weight, expected, 1e-3)
    assert_close(bias, np.full(4, 2), 1e-3)


def test_ridge_regression_with_a_large_penalty_predicts_the_mean():
    features = random_normal(0, 50, 3) + 5
    targets = features @ random_normal(1, 3, 4)
    assert_close(fit_ridge(features, targets, 1e12)[1], targets.mean(axis=0))


STRIPES = np.repeat(np.arange(4), [2, 2, 6, 10])[None].repeat(8, axis=0)


def describe_stripes(*colors):
    return selective_search.describe_regions(np.array(colors, np.float32)[STRIPES], STRIPES)


def test_similarities_has_the_expected_values_for_stripes():
    regions = describe_stripes((1, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 1))
    color, texture, size, fill = selective_search.similarities(regions, np.array([0, 0, 0]), np.array([1, 2, 3]))
    assert color == pytest.approx([1, 2 / 3, 0]) and ((texture > 0) & (texture < 1)).all()
    assert size == pytest.approx([0.8, 0.6, 0.4]) and fill == pytest.approx([1, 0.9, 0.6])


def test_find_adjacent_pairs_lists_each_border_once():
    assert selective_search.find_adjacent_pairs(STRIPES).tolist() == [[0, 1], [1, 2], [2, 3]]


def merge_stripes(strategy):
    regions = describe_stripes((1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 1))
    return selective_search.merge_regions(regions, selective_search.find_adjacent_pairs(STRIPES), strategy)


@pytest.mark.parametrize(("strategy", "expected"), [((1, 0, 0, 0), [0.2, 0, 1, 1]), ((0, 0, 1, 0), [0, 0, 0.2, 1])])
def test_the_most_similar_adjacent_regions_merge_first(strategy, expected):
    assert merge_stripes(strategy)[4].tolist() == expected


def test_the_last_merged_region_is_the_image():
    assert merge_stripes((1, 1, 1, 1))[6:].tolist() == [[0, 0, 1, 1]]


@pytest.fixture(scope="module")
def astronaut_proposals():
    image = read_photo(PHOTOS / "astronaut.jpg")
    return {count: selective_search.selective_search(image, count) for count in (50, 300, 2000)}


def test_selective_search_proposes_the_astronaut(astronaut_proposals):
    assert box_ops.iou(astronaut_proposals[300], np.array([[20, 15, 365, 512]])).max() > 0.6


def test_a_short_list_of_proposals_is_a_prefix_of_a_longer_one(astronaut_proposals):
    assert np.array_equal(astronaut_proposals[50], astronaut_proposals[300][:50])


def test_selective_search_returns_nearly_the_requested_count(astronaut_proposals):
    assert len(astronaut_proposals[300]) == 300 and 1500 < len(astronaut_proposals[2000]) <= 2000
