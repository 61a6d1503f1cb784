"""Training images cut into tiles."""

import numpy as np
import pytest

import mfc_np
from mfc_np import boxes
from mfc_np.training.tiled import get_object_sizes, tile_dataset
from tests.support.helpers import make_voc_xml
from tests.support.scripted_detector import draw_white_boxes


def write_dataset(directory, size, squares):
    draw_white_boxes(size, squares).save(directory / "image.png")
    objects = [("square", (x0 + 1, y0 + 1, x1, y1)) for x0, y0, x1, y1 in squares]
    (directory / "image.xml").write_text(make_voc_xml(objects))
    return mfc_np.read_dataset(directory)


@pytest.fixture
def strip(tmp_path):
    return write_dataset(tmp_path, (2400, 200), [(x, 40, x + 110, 150) for x in range(30, 1500, 230)])


@pytest.fixture
def grid(tmp_path):
    starts = range(5, 980, 37)
    return write_dataset(tmp_path, (1000, 1000), [(x, y, x + 12, y + 12) for x in starts for y in starts])


def test_each_tile_has_a_distinct_digest(strip):
    tiles = tile_dataset(strip, None).samples
    assert len({tile.digest for tile in tiles}) == len(tiles) > 5


def test_tiles_false_keeps_a_long_image_whole(strip):
    assert tile_dataset(strip, False).samples == list(strip.samples)


def test_tile_boxes_match_its_pixels(strip):
    for tile in tile_dataset(strip, None).samples:
        np.testing.assert_array_equal(tile.read().pixels, draw_white_boxes(tile.size, tile.boxes.astype(int).tolist()))


def test_truncated_object_is_difficult(strip):
    tiles = tile_dataset(strip, None).samples
    widths = np.concatenate([boxes.box_sizes(tile.boxes)[:, 0] for tile in tiles])
    assert widths.min() < 88
    np.testing.assert_array_equal(np.concatenate([tile.difficult for tile in tiles]), widths < 88)


def test_small_objects_get_one_tile_size_with_little_overlap(grid):
    assert [tile.size for tile in tile_dataset(grid, 200, get_object_sizes(grid)).samples] == [(200, 200)] * 36


def test_every_object_is_whole_in_some_tile(grid):
    actual = set()
    for tile in tile_dataset(grid, 200, get_object_sizes(grid)).samples:
        actual |= set(map(tuple, (tile.boxes + np.tile(tile.region[:2], 2)).tolist()))
    assert actual >= set(map(tuple, grid.samples[0].boxes.tolist()))
