"""A finite-difference check of backward passes."""

import numpy as np
import pytest

from mfc_np.arrays import to_device, to_host
from tests.support.helpers import random_normal


def assert_gradients_match(compute_gradients, host_weights, xp, step=1e-6):
    """Along a random direction in each array, the loss changes at the rate that the gradient predicts."""
    grads = compute_gradients(to_device(host_weights, xp))[1]
    assert grads.keys() == host_weights.keys()
    for name, grad in grads.items():
        direction = random_normal(99, *host_weights[name].shape, dtype=np.float64)
        loss_after, loss_before = (
            float(compute_gradients(to_device(host_weights | {name: host_weights[name] + s * direction}, xp))[0])
            for s in (step, -step)
        )
        assert abs(to_host(grad)).max() > 1e-5
        assert (to_host(grad) * direction).sum() == pytest.approx(
            (loss_after - loss_before) / (2 * step), rel=1e-4, abs=1e-6
        )
