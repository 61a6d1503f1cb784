"""What is a cell's receptive field, and what happens when the image moves?

These laws are measured on AlexNet's layers.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.seeded import make_seeded_trunk_weights
from mfc_np.backbones import Trunk
from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.backbones.layers import forward
from tests.support.helpers import assert_close

CELL_COUNT = 14
WIDTH = 32 * CELL_COUNT + ALEXNET.extra


@pytest.fixture(scope="module")
def find_affected_cells():
    """With positive weights and no biases, a cell is nonzero exactly if a nonzero pixel is in its receptive field."""
    weights = {name: abs(x) * name.endswith("weight") for name, x in make_seeded_trunk_weights(ALEXNET).items()}

    def find_cells(x):
        image = np.zeros((1, 67, WIDTH, 3), np.float32)
        image[:, :, x] = 1
        return np.flatnonzero(forward(ALEXNET.layers, weights, image)[0, 0].any(axis=1)).tolist()

    return find_cells


@given(st.integers(0, WIDTH - 1))
def test_the_receptive_field_of_cell_c_is_the_195_pixels_from_32_c_minus_64(find_affected_cells, x):
    """So the field moves 32 pixels a cell, and its centre, 32 c + 33.5, is the centre of the cell's 67-pixel box."""
    assert find_affected_cells(x) == [cell for cell in range(CELL_COUNT) if 32 * cell - 64 <= x < 32 * cell + 131]


@settings(max_examples=5)
@given(st.integers(0, 2**16), st.integers(1, 3))
def test_away_from_the_padding_a_shift_of_32_pixels_is_a_shift_of_one_cell(seed, cell_shift):
    """Every layer treats all positions alike, but the first and last two cells also read the zeros beyond the edge."""
    trunk = Trunk(ALEXNET, make_seeded_trunk_weights(ALEXNET), "seeded")
    image = np.random.default_rng(seed).integers(0, 256, (1, 67, WIDTH, 3), np.uint8)
    original, shifted = trunk([image, image[:, :, 32 * cell_shift :]])
    assert_close(shifted[:, :, 2:], original[:, :, cell_shift + 2 :], 1e-3)
    assert not np.allclose(shifted[:, :, 0], original[:, :, cell_shift], rtol=0.01)
