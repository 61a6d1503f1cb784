"""Helpers that several test files use."""

import importlib
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.seeded import SMALL as SMALL
from benchmarks.seeded import SMALL_VIT as SMALL_VIT
from benchmarks.seeded import TINY as TINY
from benchmarks.seeded import TINY_VIT as TINY_VIT
from benchmarks.seeded import make_seeded_detector
from mfc_np import models
from mfc_np.arrays import to_host

ROOT = Path(__file__).parents[2]
PHOTOS = ROOT / "tutorials" / "photos"


def make_small_settings(name):
    """A baseline's settings for the tiny trunk."""
    widths = {"hog": {"side": 200}, "rcnn": {"projection": 8, "proposals": 40}}
    return models.DETECTOR_REGISTRY[name].model_class.settings_type(
        **widths.get(name, {"projection": 8, "hidden": 32, "scale": 2})
    )


def make_seeded_baseline(name):
    """A baseline of three classes with seeded weights. Saving it needs the `tiny` fixture."""
    model = make_seeded_detector(name, TINY, settings=make_small_settings(name), class_count=3)
    model.classes = ("a", "b", "c")
    return model


def skip_or_fail(reason):
    """Skip a test whose data or oracle is missing. In CI that is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def import_or_skip(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        skip_or_fail(f"the oracle {name} is not installed")


def get_shared_path(path):
    """Reference data that may not be distributed, in a directory `shared` beside the checkout."""
    if not (shared_path := ROOT.parent / "shared" / path).exists():
        skip_or_fail(f"the reference data ../shared/{path} is not there")
    return shared_path


def random_normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-4):
    """The same shape, and equal to within `tolerance` of the largest expected value."""
    actual, expected = to_host(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * max(abs(expected).max(initial=0), 1e-6), equal_nan=False
    )


def make_voc_xml(objects, size=(0, 0), extra=""):
    """An annotation for (name, (xmin, ymin, xmax, ymax)) pairs, with an optional third item of more XML."""
    body = "".join(
        "<object><name>{}</name>{}<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>\n".format(
            name, "".join(extra_xml), *box
        )
        for name, box, *extra_xml in objects
    )
    return (
        f"<annotation>\n{extra}<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{body}</annotation>\n"
    )


def draw_scenes(directory, count, seed=0):
    """Synthetic labelled images: a red or a blue rectangle on grey noise."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        image = Image.fromarray(rng.integers(100, 140, (150, 200, 3), np.uint8))
        width, height = rng.integers(55, 90, 2)
        x, y = rng.integers(200 - width), rng.integers(150 - height)
        name = ("red", "blue")[index % 2]
        ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), name)
        image.save(directory / f"{index}.png")
        (directory / f"{index}.xml").write_text(
            make_voc_xml([(name, (x + 1, y + 1, x + width, y + height))], image.size)
        )
    return directory


def assert_same_result(actual, expected):
    """Two results agree to rounding. Only the best boxes are compared: rounding can reorder the many weak ones."""
    assert actual.classes == expected.classes and actual.size == expected.size
    assert_close(actual.class_scores, expected.class_scores)
    assert_close(actual.point_scores, expected.point_scores, 1e-3)
    assert_close(actual.score_maps, expected.score_maps, 0.02)
    assert_close(actual.points, expected.points, 0.02)
    assert len(expected.boxes) > 0 and np.array_equal(actual.labels[:5], expected.labels[:5])
    assert_close(actual.scores[:5], expected.scores[:5], 1e-3)
    assert_close(actual.boxes[:5], expected.boxes[:5], 1e-3)
