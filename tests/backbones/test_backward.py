"""Each convolutional backbone's backward pass against finite differences, in float64."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.seeded import make_seeded_trunk_weights
from mfc_np import MfcError, backbones
from mfc_np.arrays import to_device, to_host
from mfc_np.backbones import ConvNet
from mfc_np.nn.conv import patches_backward
from tests.support.custom_layers import AveragePool
from tests.support.helpers import TINY, TINY_VIT, random_normal


class DifferentiableAveragePool(AveragePool):
    def backward(self, grad, x):
        shares = grad[:, :, :, None, None] / self.kernel**2
        return patches_backward(np.tile(shares, (self.kernel, self.kernel, 1)), x.shape, self.stride, pad=0)


def assert_gradients_match_finite_differences(backbone, xp, with_passthrough, step=1e-9):
    """Check the gradients for the pixels and for the first layer's weight, each along a random direction.

    The step is tiny, because a difference across the kink of any ReLU or maximum is not the derivative.
    """
    arrays = {name: array.astype(np.float64) for name, array in make_seeded_trunk_weights(backbone).items()}
    weight_name = next(iter(arrays))
    size = backbone.stride + backbone.extra
    arrays["x"] = 60 * random_normal(0, 1, size, size + backbone.stride, 3, dtype=np.float64)
    grad_map = random_normal(1, 1, 1, 2, backbone.count_channels(with_passthrough), dtype=np.float64)

    def compute_loss(changed_arrays):
        values = arrays | changed_arrays
        map_pair = backbone.forward(values, values["x"])
        return ((backbone.passthrough(*map_pair) if with_passthrough else map_pair[0]) * grad_map).sum()

    device_arrays = to_device(arrays, xp)
    grad_x, grads = backbone.backward(device_arrays, device_arrays["x"], xp.asarray(grad_map), with_passthrough)
    for name, grad in {"x": grad_x, weight_name: grads[weight_name]}.items():
        direction = arrays[name].std() * random_normal(2, *grad.shape, dtype=np.float64)
        ahead, behind = (compute_loss({name: arrays[name] + sign * step * direction}) for sign in (1, -1))
        assert (to_host(grad) * direction).sum() == pytest.approx((ahead - behind) / (2 * step), rel=1e-4)


@pytest.mark.parametrize("name", [name for name, item in backbones.ARCHITECTURES.items() if isinstance(item, ConvNet)])
def test_each_convolutional_backbone(name):
    assert_gradients_match_finite_differences(backbones.architecture(name), np, with_passthrough=True)


@pytest.mark.parametrize("with_passthrough", [False, True])
@pytest.mark.parametrize("name", ["alexnet", "resnet18-layer3"])
def test_every_layer_type_on_every_device(xp, name, with_passthrough):
    assert_gradients_match_finite_differences(backbones.architecture(name), xp, with_passthrough)


def test_a_custom_layer_with_a_backward_method():
    backbone = replace(TINY, top=(TINY.top[0], DifferentiableAveragePool(2, 2)))
    assert backbone.has_backward
    assert_gradients_match_finite_differences(backbone, np, with_passthrough=True)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [(replace(TINY, top=(AveragePool(2, 2),)), "AveragePool needs a backward"), (TINY_VIT, "has no backward pass")],
)
def test_a_missing_backward_pass_is_an_error(backbone, message):
    assert not backbone.has_backward
    with pytest.raises(MfcError, match=message):
        backbone.backward(make_seeded_trunk_weights(backbone), np.zeros((1, 32, 32, 3)), np.zeros((1, 1, 1, 32)))
