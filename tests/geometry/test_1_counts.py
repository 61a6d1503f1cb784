"""How large is a map, and how many windows does it have?"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.backbones.layers import LRN, Crop, Residual
from mfc_np.backbones.resnet import RESNET18_LAYER3
from mfc_np.multifc.pyramid import plan_pyramid
from mfc_np.multifc.windows import sub_windows, window_shapes, windows_of
from mfc_np.nn.padding import compute_output_size
from tests.geometry.strategies import blob_sizes, blobs_and_shapes, conv_nets, image_sizes, map_sizes

paper_trunks = st.sampled_from([ALEXNET, RESNET18_LAYER3])


def trace_output_size(layers, size):
    """The size of an input along one axis, after each of the layers in turn."""
    for layer in layers:
        if isinstance(layer, Residual):
            size = trace_output_size(layer.branch, size)
        elif isinstance(layer, Crop):
            size -= layer.before + layer.after
        elif not isinstance(layer, LRN):
            size = compute_output_size(size, layer.kernel, layer.stride, layer.pad)
    return size


@given(conv_nets, st.integers(6, 60))
def test_32_more_pixels_give_one_more_cell(backbone, cell_count):
    """The layers' strides multiply to 32, and what unpadded layers trim is the same at any size."""
    canvas_size = 32 * cell_count + backbone.extra
    assert backbone.count_cells(canvas_size) == cell_count
    assert trace_output_size(backbone.layers, canvas_size) == cell_count


@given(st.integers(67, 5000))
def test_resnet18_layer3_has_alexnets_map_size_on_every_canvas(canvas_size):
    """AlexNet's conv1 rounds its output size down, and a padded convolution rounds it up. The crops make up for that.

    So each number of the paper's geometry holds for both trunks, also on a canvas that is not a multiple of the stride.
    """
    expected = trace_output_size(ALEXNET.layers, canvas_size)
    assert trace_output_size(RESNET18_LAYER3.layers, canvas_size) == expected
    assert RESNET18_LAYER3.count_cells(canvas_size) == expected


@given(blob_sizes)
def test_the_paper_has_nine_shapes_from_two_less_than_the_blob_up_to_the_blob(blob):
    """Three heights times three widths; a larger window would not fit fc6."""
    assert window_shapes(blob) == [(blob - i, blob - j) for i in (2, 1, 0) for j in (2, 1, 0)]


@given(st.integers(1, 14), st.integers(1, 14), blobs_and_shapes)
def test_an_axis_of_n_cells_has_n_minus_k_plus_1_positions_for_a_window_of_k(rows, columns, blob_and_shapes):
    """The first cell can be anywhere from 0 to n - k. If k > n there is no position."""
    blob, shapes = blob_and_shapes
    windows = sub_windows([(rows, columns)], blob, shapes)
    for shape, (height, width) in enumerate(shapes):
        shape_windows = windows[windows.shape == shape]
        assert len(shape_windows) == max(rows - height + 1, 0) * max(columns - width + 1, 0)
        assert (shape_windows.height == height).all() and (shape_windows.width == width).all()


@given(st.lists(map_sizes, min_size=1, max_size=3), blobs_and_shapes)
def test_windows_are_unique_in_shape_map_row_column_order(sizes, blob_and_shapes):
    """Sorting by shape first gives each expert one contiguous slice of windows."""
    windows = sub_windows(sizes, *blob_and_shapes)
    keys = list(map(tuple, np.stack([windows.shape, windows.level, windows.row, windows.column], axis=1)))
    assert keys == sorted(set(keys))


@given(image_sizes, paper_trunks)
def test_the_papers_maps_have_6_13_27_cells(size, backbone):
    """Its canvases are squares of 227, 454 and 908 pixels, whatever the image's size is."""
    levels = plan_pyramid(size, backbone, 3, square=True)
    assert [level.map_size(backbone) for level in levels] == [(6, 6), (13, 13), (27, 27)]


@pytest.mark.parametrize(("level_count", "expected"), [(2, 765), (3, 5526)])
@given(image_sizes, paper_trunks)
def test_the_papers_pyramid_has_a_fixed_window_count(level_count, expected, size, backbone):
    """A map of n x n cells has (3 n - 12) ** 2 windows."""
    assert len(windows_of(plan_pyramid(size, backbone, level_count, square=True), backbone)) == expected
