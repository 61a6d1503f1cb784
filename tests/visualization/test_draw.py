"""A result as a drawing."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mfc_np import boxes as box_ops
from mfc_np.visualization import draw
from tests.support.scripted_detector import create_result

BOX = [100, 100, 300, 300]
RAMP = np.linspace(0, 1, 64, dtype=np.float32).reshape(1, 8, 8)
CELLS = [[x, y, x + 38, y + 38] for x in range(20, 460, 40) for y in range(20, 420, 40)]


def draw_on_grey(result, maps=0):
    return np.asarray(replace(result, image=Image.new("RGB", result.size, "grey")).draw(maps))


def test_jupyter_shows_the_drawing_with_its_score_map():
    result = replace(create_result("a", [("a", 0.9, BOX)]), image=Image.new("RGB", (500, 500)), score_maps=RAMP)
    assert (Image.open(io.BytesIO(result._repr_jpeg_())).size, result.draw(maps=0).size) == ((1000, 500), (500, 500))


def test_empty_result_shows_the_best_rejected_score():
    first, second = (create_result("a", [("a", score, BOX)]).apply_thresholds(np.ones(1)) for score in (0.2, 0.3))
    assert (draw_on_grey(first) != draw_on_grey(second)).any()


@pytest.mark.parametrize("names", [("猫", "犬"), ("개", "소"), ("ż", "ł")])
def test_names_in_other_scripts_have_distinct_glyphs(names):
    first, second = (draw_on_grey(create_result([name], [(name, 0.9, BOX)])) for name in names)
    assert (first != second).any()


def test_crowded_drawing_covers_no_object():
    pixels = draw_on_grey(create_result(["platelet"], [("platelet", 0.9, cell) for cell in CELLS]))
    assert all((pixels[y0 + 3 : y1 - 3, x0 + 3 : x1 - 3] == 128).all() for x0, y0, x1, y1 in CELLS)


def test_crowded_drawing_has_a_legend():
    pixels = draw_on_grey(create_result(["platelet"], [("platelet", 0.9, cell) for cell in CELLS]))
    assert (pixels[-10:, :40] == draw.get_class_color(0)).all(axis=-1).any()


def test_labels_overlap_no_label_or_point(monkeypatch):
    label_boxes = []

    def record_caption(context, origin, text, color, font_size):
        label_boxes.append([*origin, *(origin + draw._measure_caption(text, font_size))])

    monkeypatch.setattr(draw, "_draw_caption", record_caption)
    result = create_result("abc", [(name, 0.9, BOX) for name in "abc"])
    draw_on_grey(replace(result, points=np.array([[105.0, 93.0]] * 3)))
    occupied = np.array([*label_boxes, [102, 90, 108, 96]], float)
    assert len(label_boxes) == 3 and not np.triu(box_ops.intersection(occupied, occupied), 1).any()


def test_scaling_a_score_map_changes_only_its_colour_bar():
    result = create_result("a", [("a", 0.9, BOX)])
    low, high = (draw_on_grey(replace(result, score_maps=peak * RAMP), maps=1) for peak in (2, 4))
    assert np.nonzero(low != high)[0].min() > 480


@pytest.mark.parametrize("threshold", [0, 1])
@pytest.mark.parametrize(
    ("size", "expected"), [((1, 1), (480, 960, 3)), ((4000, 3), (1, 2560, 3)), ((3, 4000), (1280, 2, 3))]
)
def test_image_of_any_shape_is_drawn(size, expected, threshold):
    result = replace(create_result("a", [("a", 0.4, [0, 0, *size])], size), score_maps=np.zeros((1, 1, 1)))
    assert draw_on_grey(result.apply_thresholds(np.full(1, threshold)), 3).shape == expected
