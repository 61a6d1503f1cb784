import json

import ipywidgets
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

from mfc_np import MfcError, backbones
from mfc_np.course import figures, figures_geometry, figures_ladder
from mfc_np.multifc.pyramid import plan_pyramid

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_show_photo_leaves_a_margin_around_the_image():
    (axis,) = figures.panels(1)
    figures.show_photo(axis, Image.new("RGB", (40, 30)))
    (left, right), (bottom, top) = axis.get_xlim(), axis.get_ylim()
    assert left < 0 and top < 0 and right > 40 and bottom > 30


@pytest.mark.parametrize(("limits", "expected"), [(None, (0, 1e-9)), ((0, 5), (0, 5))])
def test_show_map_colorbar_covers_the_limits(limits, expected):
    (axis,) = figures.panels(1)
    figures.show_map(axis, np.full((3, 4), 1e-9), over=Image.new("RGB", (40, 30)), limits=limits)
    scale = axis.images[-1].colorbar
    assert (scale.vmin, scale.vmax) == expected


@pytest.fixture
def sliders(monkeypatch):
    """The sliders of `window_sliders` by name, and under "drawn" the (level, row, column) of each figure."""
    sliders = {"drawn": []}

    class RecordedSlider(ipywidgets.IntSlider):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            sliders[self.description] = self

    def record_window(photo, levels, backbone, level, row, column, height, width):
        sliders["drawn"].append((level, row, column))

    monkeypatch.setattr(ipywidgets, "IntSlider", RecordedSlider)
    monkeypatch.setattr(figures_geometry, "show_window", record_window)
    backbone = backbones.architecture("alexnet")
    figures_geometry.window_sliders(None, plan_pyramid((40, 30), backbone, 3, square=True), backbone)
    sliders["level"].value = 2
    sliders["row"].value = sliders["column"].value = 100
    return sliders


def test_sliders_stop_at_the_edge_of_the_map(sliders):
    assert sliders["drawn"][-1] == (2, 27 - 4, 27 - 6)


def test_sliders_move_the_window_inside_a_smaller_map(sliders):
    sliders["level"].value = 0
    assert sliders["drawn"][-1] == (0, 6 - 4, 6 - 6)


def test_show_trunk_inputs_draws_one_canvas_for_a_one_pass_backbone():
    figures_geometry.show_trunk_inputs(Image.new("RGB", (40, 30)), ["resnet18", "dinov2"])
    assert [len(axis.images) for axis in plt.gcf().axes] == [3, 1]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ((51.9, 48.1, 50), "gives no clear gain."),
        ((52, 60, 50), "raises classification and point AP."),
        ((50, 47, 55), "raises box AP, and lowers point AP."),
        ((40, 40, 40), "gives no clear gain, and lowers classification, point and box AP."),
    ],
)
def test_gain_names_the_metrics_that_changed(after, expected, tmp_path, monkeypatch):
    rows = {"first": (50, 50, 50), "second": after}
    steps = [{"name": name, **dict(zip(figures_ladder.METRICS, aps, strict=True))} for name, aps in rows.items()]
    monkeypatch.setattr(figures_ladder, "LADDER_FILE", tmp_path / "ladder.json")
    figures_ladder.LADDER_FILE.write_text(json.dumps({"steps": steps}))
    assert figures_ladder.gain("second").data.endswith(f"the step {expected}**")


def test_gain_refuses_the_first_step():
    with pytest.raises(MfcError, match="unknown ladder step 'paper'"):
        figures_ladder.gain("paper")
