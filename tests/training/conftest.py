"""The data set of the training tests."""

import pytest

import mfc_np
from tests.support.helpers import draw_scenes


@pytest.fixture
def scenes(tiny, tiny_vit, tmp_path):
    """Six drawn images, with both tiny backbones installed."""
    return mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 6))
