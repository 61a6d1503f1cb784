"""Fixtures for the tests of evaluation."""

import pytest

from mfc_np import read_dataset
from tests.support.evaluation_cases import LabelDetector
from tests.support.helpers import draw_scenes


@pytest.fixture
def scenes(tmp_path):
    """Six images, each with one red or blue object."""
    return read_dataset(draw_scenes(tmp_path / "scenes", 6))


@pytest.fixture
def label_detector(scenes):
    return LabelDetector(scenes.classes)
