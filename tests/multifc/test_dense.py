"""Dense training: all the windows of a shape are one convolution."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.seeded import make_seeded_arrays
from mfc_np import boxes as box_ops
from mfc_np.arrays import to_device, to_host
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.dense import dense_backward, dense_forward
from mfc_np.multifc.experts import experts
from mfc_np.multifc.labels import BACKGROUND, UNUSED, center_labels
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.neck import neck
from mfc_np.multifc.pyramid import feature_pyramid, plan_dense_pyramid, trunk_levels
from mfc_np.multifc.windows import canvas_boxes, sub_windows, windows_of
from tests.support.dense import SMALL_DENSE, TINY_DENSE

SHAPES = [(5, 5), (3, 4)]
NO_BOXES = np.empty((0, 4), np.float32)
image_sizes = st.tuples(st.integers(40, 400), st.integers(40, 400))


def make_inputs(fc7):
    settings = replace(SMALL_DENSE, shapes=SHAPES, fc7=fc7, context=False)
    shapes = MultiFC.get_weight_shapes(TINY_DENSE, settings, 2)
    weights = {name: x.astype(np.float64) for name, x in make_seeded_arrays(shapes).items() if "projection" not in name}
    return np.random.default_rng(0).standard_normal((2, 6, 7, settings.projection)), weights


def make_window_boxes(size):
    return canvas_boxes(sub_windows([(size, size)], 5, [(5, 5)]), TINY_DENSE)


@pytest.mark.parametrize("fc7", [0, 6])
def test_convolution_equals_the_heads_on_each_blob(xp, fc7):
    maps, weights = make_inputs(fc7)
    windows = sub_windows([maps.shape[1:3]] * len(maps), 5, SHAPES)
    expected, _ = experts(neck(blobs(list(maps), windows, 5), weights), np.bincount(windows.shape).tolist(), weights)
    actual = dense_forward(xp.asarray(maps), to_device(weights, xp), 5, SHAPES).outputs
    np.testing.assert_allclose(to_host(actual), expected, atol=1e-10)


@pytest.mark.parametrize("fc7", [0, 6])
def test_backward_pass_equals_finite_differences(xp, fc7):
    maps, weights = make_inputs(fc7)
    rng, arrays = np.random.default_rng(1), weights | {"maps": maps}
    on_device = to_device(arrays, xp)
    forward = dense_forward(on_device["maps"], on_device, 5, SHAPES)
    grad = rng.standard_normal(forward.outputs.shape)
    grad_maps, grads = dense_backward(xp.asarray(grad), on_device["maps"], forward, on_device, 5, SHAPES)
    for name, actual in (grads | {"maps": grad_maps}).items():
        direction = rng.standard_normal(arrays[name].shape)
        moved = [arrays | {name: arrays[name] + step * direction} for step in (1e-7, -1e-7)]
        upper, lower = ((dense_forward(x["maps"], x, 5, SHAPES).outputs * grad).sum() for x in moved)
        assert (to_host(actual) * direction).sum() == pytest.approx((upper - lower) / 2e-7, rel=1e-4), name
    assert grads.keys() == weights.keys()


@given(image_sizes, st.integers(1, 3))
def test_each_cell_of_a_level_is_the_centre_of_one_window(size, level_count):
    for level in plan_dense_pyramid(size, TINY_DENSE, level_count, 160):
        centers = box_ops.centers(canvas_boxes(windows_of([level], TINY_DENSE, [(5, 5)]), TINY_DENSE)) - level.corner
        expected = [[x, y] for y in range(4, level.resized[1], 8) for x in range(4, level.resized[0], 8)]
        assert centers.tolist() == expected


@given(image_sizes)
def test_finest_level_is_the_trunks_map_with_a_zero_margin(size):
    levels = plan_dense_pyramid(size, TINY_DENSE, 2, 160)
    map_size = trunk_levels(levels, TINY_DENSE, 160)[0].map_size(TINY_DENSE)
    feature_map = np.random.default_rng(0).random((1, *map_size, 2), np.float32)
    expected = np.pad(feature_map, [(0, 0), (2, 2), (2, 2), (0, 0)])
    np.testing.assert_allclose(feature_pyramid(feature_map, levels, TINY_DENSE)[-1], expected, atol=1e-5)


@given(st.floats(20, 100), st.floats(20, 100), st.floats(1, 200), st.floats(1, 200))
def test_an_object_of_any_size_has_a_positive_window(x, y, width, height):
    objects = box_ops.cxcywh_to_xyxy(np.array([[x, y]]), np.array([[width, height]]))
    assert (center_labels(make_window_boxes(15), objects, NO_BOXES).match == 0).any()


def test_window_is_matched_to_the_nearest_centre():
    objects = np.array([[0, 0, 100, 100], [20, 0, 120, 100]], np.float32)
    windows = box_ops.cxcywh_to_xyxy(np.array([[55, 50], [65, 50], [60, 90]]), np.full((3, 2), 40))
    assert center_labels(windows, objects, NO_BOXES).match.tolist() == [0, 1, BACKGROUND]


def test_window_on_an_ignored_box_is_unused():
    windows = box_ops.cxcywh_to_xyxy(np.array([[95, 95], [200, 50]]), np.full((2, 2), 40))
    ignored = np.array([[0, 0, 100, 100]], np.float32)
    assert center_labels(windows, NO_BOXES, ignored).match.tolist() == [UNUSED, BACKGROUND]
