"""Planning tiles, and merging their results."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfc_np import MfcError
from mfc_np.inference import tiles
from tests.support.scripted_detector import WhiteBoxDetector, create_result, draw_white_boxes

IMAGE_SIZES = st.tuples(st.integers(1, 3000), st.integers(1, 3000))


def get_enclosing_tile_sizes(box, regions, size):
    """The longer side of each of the `regions` that holds `box` without truncating it."""
    return [
        max(x1 - x0, y1 - y0)
        for x0, y0, x1, y1 in regions
        if x0 <= box[0] and y0 <= box[1] and box[2] <= x1 and box[3] <= y1
        if not tiles.touches_inner_edge(np.array([box]), (x0, y0, x1, y1), size)[0]
    ]


def count_tiles_by_width(regions):
    return Counter(x1 - x0 for x0, _, x1, _ in regions)


@given(IMAGE_SIZES, st.integers(100, 1000), st.data())
def test_any_box_is_whole_in_a_tile_of_at_most_seven_times_its_size(size, tile_size, data):
    x0, x1 = sorted(data.draw(st.tuples(*[st.integers(0, size[0])] * 2)))
    y0, y1 = sorted(data.draw(st.tuples(*[st.integers(0, size[1])] * 2)))
    actual = min(get_enclosing_tile_sizes((x0, y0, x1, y1), tiles.plan_tiles(size, tile_size), size))
    assert actual <= max(tile_size, 7 * max(x1 - x0, y1 - y0))


@given(IMAGE_SIZES, st.integers(100, 1000), st.lists(st.integers(1, 600), min_size=1, max_size=4), st.integers(0, 99))
def test_box_a_quarter_larger_than_any_training_object_is_whole_in_a_tile(size, tile_size, lengths, seed):
    object_sizes = tiles.summarize_object_sizes(np.array([[0, 0, length, 1] for length in lengths]))
    regions = tiles.plan_tiles(size, tile_size, object_sizes)
    for length in lengths:
        box_size = np.minimum(1.25 * length, size)
        for origin in np.random.default_rng(seed).random((20, 2)) * (size - box_size):
            assert get_enclosing_tile_sizes([*origin, *np.minimum(origin + box_size, size)], regions, size)


@pytest.mark.parametrize(
    ("object_sizes", "expected"),
    [
        (None, {500: 12 * 12, 1000: 6 * 6, 2000: 3 * 3, 4000: 1}),
        ((10,), {500: 9 * 9}),
        ((100,), {500: 11 * 11}),
        ((10, 300), {500: 9 * 9, 2000: 3 * 3}),
        ((10, 3000), {500: 9 * 9, 4000: 1}),
        ((200,), {500: 12 * 12, 1000: 6 * 6}),
    ],
)
def test_plan_has_only_the_tiles_that_the_objects_need(object_sizes, expected):
    assert count_tiles_by_width(tiles.plan_tiles((4000, 4000), 500, object_sizes)) == expected


@pytest.mark.parametrize(("lengths", "expected"), [([10, 11, 9.5, 300, 16, 17, 18], (11, 18, 300)), ([], ())])
def test_summarize_object_sizes_keeps_the_largest_of_each_quarter_octave(lengths, expected):
    boxes = np.array([[5, 5, 6, 5 + length] for length in lengths]).reshape(-1, 4)
    assert tiles.summarize_object_sizes(boxes) == expected


@pytest.mark.parametrize(
    ("size", "option", "trained_tile_size", "expected"),
    [
        ((5000, 4000), None, None, None),
        ((4000, 333), None, None, 666),
        ((200, 20), None, None, None),
        ((4000, 333), False, None, None),
        ((4000, 333), True, None, 666),
        ((4000, 333), 100, None, 100),
        ((5000, 4000), True, None, 800),
        ((600, 400), True, None, 400),
        ((900, 600), None, 300, 300),
        ((900, 600), False, 300, None),
    ],
)
def test_choose_tile_size_follows_the_documented_table(size, option, trained_tile_size, expected):
    assert tiles.choose_tile_size(size, option, trained_tile_size) == expected


@pytest.mark.parametrize(
    ("size", "option", "expected"),
    [
        *(((1000, 1000), option, {500}) for option in (None, True, 500)),
        ((1000, 1000), 400, {400, 800, 1000}),
        ((1000, 1000), False, {1000}),
        ((1000, 100), None, {500}),
    ],
)
def test_object_sizes_apply_only_at_the_trained_tile_size(size, option, expected):
    model = WhiteBoxDetector()
    model.tile_size, model.object_sizes = 500, (10,)
    model(draw_white_boxes(size, []), tiles=option)
    assert {width for width, _ in model.searched_sizes} == expected


def test_tile_limit_rejects_a_size_from_the_user():
    with pytest.raises(MfcError, match="choose a larger tile size"):
        tiles.plan_search((10_000, 10_000), 40, None, None)


def test_tile_limit_does_not_apply_to_the_trained_size():
    assert len(tiles.plan_search((8000, 6000), None, 128, None)) > tiles.MAX_TILES


@pytest.mark.parametrize(("size", "option"), [((2400, 200), None), ((2400, 1600), True)])
def test_each_object_is_detected_once_wherever_a_tile_truncates_it(tmp_path, size, option):
    expected = [(x, 40, x + 110, 150) for x in range(30, 2300, 230)] + [(300, 400, 1500, 1300)] * bool(option)
    draw_white_boxes(size, expected).save(tmp_path / "scene.jpg", quality=95)
    actual = WhiteBoxDetector(min_fraction=0.1)(tmp_path / "scene.jpg", tiles=option).boxes
    np.testing.assert_allclose(sorted(actual.tolist()), sorted(expected), atol=1)


@pytest.mark.parametrize(("object_sizes", "conf"), [(None, None), ((6,), 0)])
def test_tiled_count_is_not_capped(object_sizes, conf):
    expected = [[x, y, x + 6, y + 6] for x in range(2, 600, 10) for y in range(2, 600, 10)]
    model = WhiteBoxDetector()
    model.tile_size, model.object_sizes = 256, object_sizes
    assert sorted(model(draw_white_boxes((600, 600), expected), conf=conf).boxes.tolist()) == expected


def test_merged_point_lies_on_the_merged_score_map():
    result = WhiteBoxDetector()(draw_white_boxes((2400, 200), [(1500, 40, 1610, 150)]))
    (x, y), (score_map,) = result.points[0] * result.score_maps.shape[:0:-1] / result.size, result.score_maps
    assert (score_map[int(y), int(x)], score_map[-1, -1], result.class_scores[0]) == (1, 0, 1)


def test_merge_drops_the_boxes_under_the_threshold_except_the_best():
    detections = [("a", score, [40 * index, 9, 40 * index + 9, 18]) for index, score in enumerate([0.75, 0.25, 0.125])]
    actual = tiles.merge_tile_results([((0, 0, 500, 500), create_result("a", detections))], (500, 500), np.full(1, 0.5))
    assert actual.scores.tolist() == [0.75, 0.25]


@pytest.mark.parametrize(("inner_count", "expected"), [(1, [0.875, 0.75]), (2, [0.875, 0.875])])
def test_merge_drops_a_box_only_around_several_higher_scoring_boxes(inner_count, expected):
    detections = [("a", 0.875, [x, 10, x + 20, 30]) for x in (10, 50)[:inner_count]] + [("a", 0.75, [0, 0, 90, 90])]
    actual = tiles.merge_tile_results([((0, 0, 500, 500), create_result("a", detections))], (500, 500), np.full(1, 0.5))
    assert actual.scores.tolist() == expected


def test_tiled_result_names_its_best_rejected_box():
    result = WhiteBoxDetector(score=0.25)(draw_white_boxes((2400, 200), [(1500, 40, 1610, 150)]))
    assert (len(result.boxes), result.best_rejected) == (0, ("box", 0.25))
