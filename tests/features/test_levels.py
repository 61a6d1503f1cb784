"""The fast rendering of a pyramid gives exactly the plain form's pixels."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks.seeded import TINY
from mfc_np.data.images import read_photo
from mfc_np.features.cache import render_levels
from mfc_np.features.fast import levels as fast_levels
from mfc_np.features.levels import Level, render
from mfc_np.multifc.pyramid import plan_pyramid

sizes = st.tuples(st.integers(1, 150), st.integers(1, 150))
level_specs = st.tuples(sizes, st.tuples(st.integers(0, 5), st.integers(0, 5)), st.booleans())


@settings(max_examples=settings.default.max_examples * 10)
@given(sizes, st.lists(level_specs, min_size=1, max_size=3))
@example((500, 375), [((192, 144), (0, 48), False), ((908, 681), (0, 227), True)])
@example((2, 900), [((3, 600), (0, 0), False), ((1, 1000), (0, 0), False)])
def test_the_canvases_equal_pillows(monkeypatch, size, specs):
    monkeypatch.setattr(fast_levels, "CHUNK_VALUES", 5000)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    levels = [
        Level(size, (width, height), (width + margins[0], height + margins[1]), mirrored)
        for (width, height), margins, mirrored in specs
    ]
    for level, actual in zip(levels, fast_levels.render_canvases(image, levels, (1, 2, 3)), strict=True):
        np.testing.assert_array_equal(actual, render(image, level, (1, 2, 3)), strict=True)


def test_use_pillow_changes_no_canvas():
    rng = np.random.default_rng(0)
    for height in (50, 70):
        image = read_photo(rng.integers(0, 256, (height, 90, 3), np.uint8))
        levels = plan_pyramid(image.size, TINY, 2)
        expected = render_levels(image, levels, (1, 2, 3))
        np.testing.assert_equal(render_levels(image, levels, (1, 2, 3), use_pillow=True), expected)
