"""What is a level, and how do two levels' windows correspond?"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mfc_np.backbones.resnet import RESNET18
from mfc_np.features.levels import plan_level, render
from mfc_np.multifc.pyramid import plan_pyramid
from mfc_np.multifc.windows import Windows, canvas_boxes, image_boxes
from tests.geometry.strategies import backbones, box_lists, image_sizes


@given(image_sizes, backbones, st.integers(1, 6), st.booleans())
def test_each_level_doubles_the_image_size(size, backbone, level_count, square):
    """On the first level, the larger of the width and the height is the backbone's input size."""
    for index, level in enumerate(plan_pyramid(size, backbone, level_count, square)):
        assert max(level.resized) == backbone.input_size * 2**index


@given(image_sizes, backbones, st.integers(1, 6), st.booleans())
def test_each_level_keeps_the_aspect_ratio_to_within_a_pixel(size, backbone, level_count, square):
    """The experts learn shapes, so the image must not be stretched."""
    for level in plan_pyramid(size, backbone, level_count, square):
        assert abs(np.multiply(size, max(level.resized) / max(size)) - level.resized).max() <= 1


@given(image_sizes, backbones, st.floats(1, 4))
def test_the_canvas_has_the_minimum_cell_count_for_the_image_or_a_blob(size, backbone, scale):
    """Any more would be padding that costs time. The image lies in the middle."""
    level = plan_level(size, backbone, scale)
    for canvas, resized, corner in zip(level.canvas, level.resized, level.corner, strict=True):
        assert (canvas - backbone.extra) % backbone.stride == 0
        assert 0 <= canvas - max(resized, backbone.input_size) < backbone.stride
        assert canvas - resized - 2 * corner in (0, 1)


@given(image_sizes, backbones, st.booleans(), box_lists())
def test_to_image_inverts_to_canvas(size, backbone, mirrored, boxes):
    """Each is a scaling, a shift and perhaps a flip, and each undoes the other."""
    level = plan_level(size, backbone, 2, mirrored=mirrored)
    np.testing.assert_allclose(level.to_image(level.to_canvas(boxes)), boxes, atol=0.01)


@given(st.tuples(st.integers(60, 400), st.integers(60, 400)), st.booleans(), st.booleans())
def test_an_objects_pixels_are_transformed_like_its_box(size, square, mirrored):
    """Otherwise the network would learn from the wrong pixels."""
    image, box = Image.new("RGB", size), (5, 20, 30, 55)
    image.paste("white", box)
    level = plan_level(size, RESNET18, 2, square, mirrored)
    y, x = np.nonzero(render(image, level, RESNET18.mean_color)[..., 0] > 127)
    actual = [x.min(), y.min(), x.max() + 1, y.max() + 1]
    np.testing.assert_allclose(actual, level.to_canvas(np.array([box]))[0], atol=1)


@given(st.integers(1, 5000), st.integers(0, 3), st.integers(0, 3), st.integers(2, 3), st.integers(2, 3))
def test_a_window_covers_what_one_of_half_its_size_would_on_the_level_below(size, row, column, height, width):
    """So 4x4 to 6x6 on the next level stand for 2x2 to 3x3 here. It is exact without padding or `extra` pixels."""
    levels = plan_pyramid((size, size), RESNET18, 2)
    pair = Windows(np.array([0, 1]), np.zeros(2), *(np.array([n, 2 * n]) for n in (row, column, height, width)))
    coarse_box, fine_box = image_boxes(pair, levels, canvas_boxes(pair, RESNET18))
    np.testing.assert_allclose(fine_box, coarse_box, rtol=1e-6)
