"""Standardizing the inputs of the first trained layer."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mfc_np import nn
from mfc_np.training.standardization import Standardization, fit_standardization
from tests.support.helpers import assert_close, random_normal

seeds = st.integers(0, 2**16)


@given(seeds, st.floats(0.1, 100), st.floats(0.1, 1))
def test_passthrough_weight_is_independent_of_its_magnitude(seed, gain, weight):
    coarse = random_normal(seed, 20, 3)
    cells = np.concatenate([coarse, gain * (coarse + 1)], axis=1)
    actual = fit_standardization("fc", cells, 3, weight).apply(cells)
    assert_close(actual[:, 3:], weight * actual[:, :3])
    assert_close(fit_standardization("fc", coarse, 3, weight).apply(coarse), actual[:, :3])


@given(seeds)
def test_folded_layer_equals_the_layer_on_standardized_inputs(seed):
    x, mean, std = random_normal(seed, 4, 5), random_normal(seed + 1, 5), abs(random_normal(seed + 2, 5)) + 0.5
    weights = {"fc/weight": random_normal(seed + 3, 5, 2), "fc/bias": random_normal(seed + 4, 2)}
    folded = Standardization("fc", mean, std).fold(weights)
    assert_close(nn.linear(x, *folded.values()), nn.linear((x - mean) / std, *weights.values()))
