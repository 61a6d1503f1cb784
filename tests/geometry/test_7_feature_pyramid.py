"""When a backbone runs only once, how is each level's map made from its one map?"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mfc_np.arrays import to_host
from mfc_np.backbones import architecture
from mfc_np.features.levels import plan_level, plan_single_pass
from mfc_np.features.resampling import resample
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.pyramid import feature_pyramid, plan_pyramid
from mfc_np.multifc.training.one_pass import compute_window_grids
from mfc_np.multifc.windows import canvas_boxes, image_boxes, windows_of
from tests.geometry.strategies import image_sizes, level_counts, shape_lists
from tests.support.helpers import assert_close, random_normal

DINOV2 = architecture("dinov2")
typical_sizes = st.tuples(st.integers(300, 900), st.integers(300, 900))


@given(image_sizes, st.integers(6, 60))
def test_the_single_pass_resizes_the_image_to_the_nearest_patches_without_padding(size, patch_count):
    """So the map covers exactly the image, and a fraction of the map is the same fraction of the image."""
    level = plan_single_pass(size, DINOV2, 14 * patch_count)
    assert level.canvas == level.resized and max(level.map_size(DINOV2)) == patch_count
    assert all(length % 14 == 0 for length in level.resized)
    assert abs(np.multiply(size, 14 * patch_count / max(size)) - level.resized).max() < 14


@given(image_sizes, level_counts)
def test_each_level_gets_the_map_size_that_its_canvas_would_give(xp, size, level_count):
    """That is why the windows, the blobs and the experts need no change."""
    levels = plan_pyramid(size, DINOV2, level_count)
    maps = feature_pyramid(xp.asarray(random_normal(0, 2, 5, 7, 3)), levels, DINOV2)
    assert [feature_map.shape for feature_map in maps] == [(2, *level.map_size(DINOV2), 3) for level in levels]


@given(st.integers(1, 2000), st.integers(1, 3))
def test_a_cell_is_the_mean_of_the_patches_under_it(xp, size, factor):
    """On a square image the second level has 12 x 12 cells. Here each covers an integer number of patches."""
    patches = random_normal(size, 2, 12 * factor, 12 * factor, 3)
    _, second = feature_pyramid(xp.asarray(patches), plan_pyramid((size, size), DINOV2, 2), DINOV2)
    assert_close(second, patches.reshape(2, 12, factor, 12, factor, 3).mean(axis=(2, 4)))


@given(typical_sizes, st.floats(1, 4))
def test_resampling_preserves_the_sum_over_the_image(size, scale):
    """Each patch is shared among the cells that it touches. So the sum over the image's area stays the same."""
    patches, level = random_normal(0, 1, 30, 30, 2) + 1, plan_level(size, DINOV2, scale)
    (cells,) = feature_pyramid(patches, [level], DINOV2)
    cells_on_image = level.resized[0] * level.resized[1] / 14**2
    assert_close(cells.sum(axis=(1, 2)) / cells_on_image, patches.mean(axis=(1, 2)))


@given(typical_sizes, st.integers(1, 4), st.booleans())
def test_a_cell_reads_the_map_at_the_centre_of_its_box(size, scale, mirrored):
    """Let each patch contain its (x, y). Away from the image's edges, a cell then contains the (x, y) of its centre."""
    rows, columns = plan_single_pass(size, DINOV2, 392).map_size(DINOV2)
    positions = (np.indices((rows, columns))[::-1].transpose(1, 2, 0) + 0.5) * size / (columns, rows)
    level = plan_level(size, DINOV2, scale, mirrored=mirrored)
    (cells,) = feature_pyramid(positions[None], [level], DINOV2)
    cell_windows = windows_of([level], DINOV2, [(1, 1)])
    boxes = image_boxes(cell_windows, [level], canvas_boxes(cell_windows, DINOV2))
    is_inside = ((boxes[:, :2] > 0) & (boxes[:, 2:] < size)).all(axis=1)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    np.testing.assert_allclose(cells.reshape(-1, 2)[is_inside], centers[is_inside], atol=max(size) / 28 / 8)


@given(typical_sizes, st.integers(1, 2), shape_lists(6))
def test_a_blob_can_be_resampled_directly_from_the_one_map(xp, size, level_count, shapes):
    """Training does that for the few windows that it samples, and gets what the search gets from the whole level."""
    patches, levels = random_normal(0, 1, 9, 11, 2), plan_pyramid(size, DINOV2, level_count)
    windows = windows_of(levels, DINOV2, shapes)[::7]
    expected = blobs([cells[0] for cells in feature_pyramid(patches, levels, DINOV2)], windows, 6)
    actual = resample(xp.asarray(patches[0]), compute_window_grids(windows, levels, DINOV2, (9, 11)))
    assert_close(to_host(actual), expected)
