"""Which cells and pixels do the windows reach?"""

import numpy as np
from hypothesis import given

from mfc_np.multifc.pyramid import plan_pyramid
from mfc_np.multifc.windows import canvas_boxes, image_boxes, reach_edges, sub_windows, windows_of
from tests.geometry.strategies import backbones, blobs_and_shapes, image_sizes, level_counts, map_sizes, shape_lists


@given(map_sizes, blobs_and_shapes)
def test_the_windows_of_each_shape_cover_exactly_the_map(size, blob_and_shapes):
    """They step by one cell from the first corner to the last."""
    blob, shapes = blob_and_shapes
    windows = sub_windows([size], blob, shapes)
    for shape in range(len(shapes)):
        is_covered = np.zeros(np.add(size, 1), bool)
        for index in np.flatnonzero(windows.shape == shape):
            window = windows[index]
            is_covered[window.row : window.row + window.height, window.column : window.column + window.width] = True
        assert is_covered[:-1, :-1].all() and not is_covered[-1].any() and not is_covered[:, -1].any()


@given(backbones)
def test_the_full_blob_on_the_first_level_is_the_whole_canvas(backbone):
    """That is what the backbone was trained on: one image, one blob."""
    windows = sub_windows([(backbone.blob, backbone.blob)], backbone.blob)
    assert canvas_boxes(windows, backbone)[-1].tolist() == [0, 0, backbone.input_size, backbone.input_size]


@given(map_sizes, backbones, shape_lists(6))
def test_a_windows_box_spans_its_cells_plus_the_extra(size, backbone, shapes):
    """A cell is one stride wide: 32 pixels for the convolutional trunks. x goes with columns and y with rows."""
    windows, stride = sub_windows([size], backbone.blob, shapes), backbone.stride
    x0, y0, x1, y1 = canvas_boxes(windows, backbone).T
    assert (x0 == stride * windows.column).all() and (x1 - x0 == stride * windows.width + backbone.extra).all()
    assert (y0 == stride * windows.row).all() and (y1 - y0 == stride * windows.height + backbone.extra).all()


@given(image_sizes, backbones, level_counts, shape_lists(6))
def test_on_whole_cells_each_levels_boxes_reach_every_edge_of_the_image(size, backbone, level_count, shapes):
    """The canvas is rounded up, never down, so no strip of the image is lost."""
    levels = plan_pyramid(size, backbone, level_count)
    windows = windows_of(levels, backbone, shapes)
    boxes = image_boxes(windows, levels, canvas_boxes(windows, backbone))
    for index in range(level_count):
        level_boxes = boxes[windows.level == index]
        assert (level_boxes[:, :2].min(axis=0) <= 0).all()
        assert (level_boxes[:, 2:].max(axis=0) >= np.subtract(size, 0.01)).all()


@given(backbones, level_counts, shape_lists(6))
def test_on_a_square_canvas_the_last_windows_take_the_pixels_after_the_last_cell(backbone, level_count, shapes):
    """Then every level covers the canvas's last pixel once for each shape, as it covers the first."""
    levels = plan_pyramid((100, 100), backbone, level_count, square=True)
    windows = windows_of(levels, backbone, shapes)
    before = canvas_boxes(windows, backbone)
    after = reach_edges(before, windows, levels, backbone)
    assert (after[:, :2] == before[:, :2]).all() and ((after - before) < backbone.stride).all()
    for index, level in enumerate(levels):
        assert (after[windows.level == index, 2:] == level.canvas).all(axis=1).sum() == len(shapes)
