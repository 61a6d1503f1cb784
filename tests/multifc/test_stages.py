"""The stages after the trunk, each against its definition."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.seeded import make_seeded_arrays, make_seeded_model
from mfc_np import nn
from mfc_np.arrays import to_device, to_host
from mfc_np.features.projection import project
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.context import with_context
from mfc_np.multifc.experts import experts
from mfc_np.multifc.fast import blobs as fast_blobs
from mfc_np.multifc.fast import scores as fast_scores
from mfc_np.multifc.fast import stages as fast_stages
from mfc_np.multifc.fast.heads import project_fine_map
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.neck import neck
from mfc_np.multifc.nested import nested_fc6, split_kernel
from mfc_np.multifc.pyramid import plan_pyramid
from mfc_np.multifc.scores import class_scores, points, score_maps
from mfc_np.multifc.windows import canvas_boxes, image_boxes, sub_windows, windows_of
from tests.geometry.strategies import blob_sizes, blobs_and_shapes, box_lists, shape_lists
from tests.support.helpers import SMALL, TINY, assert_close, random_normal

seeds = st.integers(0, 2**16)
margin_lists = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=3)


@given(seeds, blob_sizes, margin_lists, st.integers(1, 2))
def test_nested_fc6_equals_fc6_on_the_blobs(xp, seed, blob, margins, batch_size):
    maps = [random_normal(seed + i, batch_size, blob + dy, blob + dx, 3) for i, (dy, dx) in enumerate(margins)]
    weight, bias = random_normal(seed, blob * blob * 3, 4), random_normal(seed, 4)
    actual = nested_fc6([xp.asarray(x) for x in maps], split_kernel(xp.asarray(weight), blob), xp.asarray(bias))
    windows = sub_windows([x.shape[1:3] for x in maps], blob)
    for index in range(batch_size):
        rows = blobs([x[index] for x in maps], windows, blob).reshape(len(windows), -1)
        assert_close(actual[:, index], nn.linear(rows, weight, bias))


@given(st.lists(st.integers(0, 3), min_size=9, max_size=9), st.sampled_from([1, 9]))
def test_experts_apply_only_the_expert_of_each_windows_shape(xp, counts, expert_count):
    weights = make_seeded_arrays(MultiFC.get_weight_shapes(TINY, replace(SMALL, experts=expert_count), 3))
    x = random_normal(0, sum(counts), SMALL.fc6)
    actual = to_host(experts(xp.asarray(x), counts, to_device(weights, xp))[0])
    for row, index in enumerate(np.repeat(range(9), counts) % expert_count):
        hidden = np.maximum(x[row] @ weights["fcA/weight"][index] + weights["fcA/bias"][index], 0)
        assert_close(actual[row], hidden @ weights["fcB/weight"][index] + weights["fcB/bias"][index])


@given(blobs_and_shapes, margin_lists)
def test_fast_blobs_equal_plain_blobs(xp, blob_and_shapes, margins):
    blob, shapes = blob_and_shapes
    maps = [random_normal(dy, blob + dy, blob + dx, 2) for dy, dx in margins]
    windows = sub_windows([x.shape[:2] for x in maps], blob, shapes)
    actual = fast_blobs.blobs([xp.asarray(x) for x in maps], windows, blob)
    assert np.array_equal(to_host(actual), blobs(maps, windows, blob))


@pytest.mark.parametrize("settings", [SMALL, replace(SMALL, transfer_fc=True)], ids=["learned", "transferred"])
@given(margin_lists, shape_lists(6) | st.just([(6, 6), (4, 5)]))
def test_fast_heads_equal_plain_heads_for_any_shapes(xp, settings, margins, shapes):
    model = make_seeded_model(TINY, replace(settings, shapes=shapes), xp)
    maps = [random_normal(dy, 2, 6 + dy, 6 + dx, 32 if settings.transfer_fc else 16) for dy, dx in margins]
    windows = sub_windows([x.shape[1:3] for x in maps], 6, shapes)
    features = neck(blobs([x[1] for x in maps], windows, 6), model.neck_weights)
    expected, _ = experts(features, np.bincount(windows.shape).tolist(), model.weights)
    maps = [xp.asarray(x) for x in maps]
    assert_close(model.run_experts(model.run_neck(maps), maps)[1], expected)


@given(st.integers(1, 2), st.integers(1, 4), st.integers(1, 4))
def test_project_fine_map_equals_the_projection_of_the_fine_map(xp, batch_size, rows, columns):
    trunk_map = random_normal(0, batch_size, rows, columns, TINY.count_channels(passthrough=True))
    weights = make_seeded_arrays({"projection/weight": (TINY.fine_channels, 5), "projection/bias": (5,)})
    actual = project_fine_map(xp.asarray(trunk_map), to_device(weights, xp))
    assert_close(actual, project(TINY.to_fine_map(trunk_map), weights))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 1))
def test_passthrough_appends_the_four_fine_cells_under_each_coarse_cell(xp, rows, columns, extra):
    coarse, fine = random_normal(0, 1, rows, columns, 3), random_normal(1, 1, 2 * rows + extra, 2 * columns + extra, 2)
    actual = to_host(TINY.passthrough(xp.asarray(coarse), xp.asarray(fine)))
    for y, x in np.ndindex(rows, columns):
        assert actual[0, y, x].tolist() == [*coarse[0, y, x], *fine[0, 2 * y : 2 * y + 2, 2 * x : 2 * x + 2].ravel()]


@given(st.tuples(st.integers(1, 5000), st.integers(1, 5000)), st.integers(1, 3), st.booleans())
def test_fast_image_boxes_equal_plain_image_boxes(size, level_count, square):
    levels = plan_pyramid(size, TINY, level_count, square)
    windows = windows_of(levels, TINY)
    on_canvas = canvas_boxes(windows, TINY) + random_normal(0, len(windows), 4)
    assert np.array_equal(fast_stages.image_boxes(windows, levels, on_canvas), image_boxes(windows, levels, on_canvas))


@given(seeds, st.integers(2, 30))
def test_fast_softmax_rounds_exactly_like_plain_softmax(seed, class_count):
    logits = 10 * random_normal(seed, 200, class_count)
    assert np.array_equal(fast_stages.softmax(np.asfortranarray(logits)), nn.softmax(logits))


@given(seeds, st.integers(1, 20))
def test_class_score_is_the_maximum_over_the_windows(seed, window_count):
    scores = nn.softmax(random_normal(seed, window_count, 3))
    assert class_scores(scores).tolist() == [max(column) for column in scores.T]


@pytest.mark.parametrize("aggregate", ["sum", "mean"])
@pytest.mark.parametrize("score_maps", [score_maps, fast_scores.score_maps], ids=["plain", "fast"])
@given(box_lists(1), seeds)
def test_score_map_is_equation_1_at_each_pixel_centre(score_maps, aggregate, boxes, seed):
    scores = np.random.default_rng(seed).random((len(boxes), 2), np.float32)
    actual = score_maps(boxes, scores, (403, 299), (31, 23), aggregate)
    expected = np.zeros((2, 23, 31))
    for row, column in np.ndindex(23, 31):
        pixel = np.array([column + 0.5, row + 0.5]) * 13
        if (contains_pixel := ((boxes[:, :2] <= pixel) & (pixel < boxes[:, 2:])).all(axis=1)).any():
            expected[:, row, column] = getattr(np, aggregate)(scores[contains_pixel] ** 5, axis=0)
    assert_close(actual, expected)


@given(box_lists(1, 40), seeds)
def test_fast_score_maps_are_accurate_for_each_class_whatever_its_scale(boxes, seed):
    scores = np.random.default_rng(seed).random((len(boxes), 3), np.float32) ** 3 * np.float32([1, 1e-2, 1e-5])
    arguments = boxes, scores, (550, 550), (40, 40)
    for actual, expected in zip(fast_scores.score_maps(*arguments), score_maps(*arguments), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * expected.max() + 1e-44)


@given(seeds, st.integers(1, 9), st.integers(1, 9), st.integers(1, 4))
def test_fast_points_equal_plain_points(seed, rows, columns, value_count):
    maps = np.random.default_rng(seed).integers(value_count, size=(3, rows, columns)).astype(np.float32)  # many ties
    for actual, expected in zip(fast_scores.points(maps, (50, 70)), points(maps, (50, 70)), strict=True):
        assert actual.tolist() == expected.tolist()


@given(box_lists(1, 1), st.floats(0.01, 1))
def test_point_of_a_single_box_is_its_centre(boxes, score):
    actual, _ = points(score_maps(boxes, np.array([[score]]), (560, 600), (560, 600)), (560, 600))
    np.testing.assert_allclose(actual, (boxes[:, :2] + boxes[:, 2:]) / 2, atol=0.5)


def test_point_score_is_the_maximum_of_the_map():
    _, actual = points(np.array([[[1, 3], [2, 0]], [[0, 0], [0, 0.5]]], np.float32), (10, 10))
    assert actual.tolist() == [3, 0.5]


def test_point_is_not_between_two_equal_peaks():
    boxes = np.array([[0, 0, 20, 20], [80, 0, 100, 20]], np.float32)
    ((x, _),), _ = points(score_maps(boxes, np.ones((2, 1)), (100, 20), (100, 20)), (100, 20))
    assert x < 20 or x > 80


@given(seeds)
def test_with_context_lies_between_its_two_inputs(seed):
    window_scores, image_scores = nn.sigmoid(random_normal(seed, 5, 3)), nn.sigmoid(random_normal(seed + 1, 3))
    actual = with_context(window_scores, image_scores)
    assert (actual >= np.minimum(window_scores, image_scores) - 1e-6).all()
    assert (actual <= np.maximum(window_scores, image_scores) + 1e-6).all()
