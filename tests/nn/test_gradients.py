"""Every backward rule against finite differences, in float64."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfc_np import nn
from mfc_np.arrays import to_device, to_host
from mfc_np.backbones.backprop import backward, trace_forward
from mfc_np.backbones.layers import LRN, Conv, Pool, Residual, add_bias_shapes, forward, get_kernel_shapes
from mfc_np.multifc.fast.blobs import compute_blob_indices, gather, gather_backward
from mfc_np.multifc.windows import sub_windows
from mfc_np.training.linear import compute_penalized_loss
from mfc_np.training.standardization import Standardization
from tests.support.helpers import random_normal

seeds = st.integers(0, 2**16)
sizes = st.integers(1, 5)


def random_float64(seed, *shape):
    return random_normal(seed, *shape, dtype=np.float64)


def assert_gradient(compute_loss, x, grad, xp, step=1e-6):
    """The directional derivatives from `grad` equal central differences, along three random directions."""
    for direction in random_float64(99, 3, *x.shape):
        ahead, behind = (float(compute_loss(xp.asarray(x + sign * step * direction))) for sign in (1, -1))
        assert (to_host(grad) * direction).sum() == pytest.approx((ahead - behind) / (2 * step), rel=1e-4, abs=1e-6)


@given(seeds, sizes, sizes, sizes)
def test_linear(xp, seed, rows, inputs, outputs):
    host_arrays = [
        random_float64(seed, rows, inputs),
        random_float64(seed + 1, inputs, outputs),
        random_float64(seed + 2, outputs),
    ]
    args, upstream = [xp.asarray(x) for x in host_arrays], xp.asarray(random_float64(seed + 3, rows, outputs))
    for i, grad in enumerate(nn.linear_backward(upstream, *args[:2])):
        assert_gradient(
            lambda x, i=i: (nn.linear(*args[:i], x, *args[i + 1 :]) * upstream).sum(), host_arrays[i], grad, xp
        )


@given(seeds, sizes)
def test_relu(xp, seed, rows):
    x, upstream = random_float64(seed, rows, 7), xp.asarray(random_float64(seed + 1, rows, 7))
    assert_gradient(lambda x: (nn.relu(x) * upstream).sum(), x, nn.relu_backward(upstream, nn.relu(xp.asarray(x))), xp)


@given(seeds, sizes)
def test_dropout(xp, seed, rows):
    x, upstream = random_float64(seed, rows, 7), xp.asarray(random_float64(seed + 1, rows, 7))
    mask = nn.sample_dropout_mask(x.shape, 0.4, np.random.default_rng(seed), xp)
    assert_gradient(lambda x: (nn.dropout(x, mask) * upstream).sum(), x, nn.dropout_backward(upstream, mask), xp)


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.binary_cross_entropy, nn.smooth_l1, nn.squared_error, nn.hinge])
@given(seeds, sizes, sizes)
def test_losses(xp, loss, seed, rows, columns):
    x, other_arguments = (
        2 * random_float64(seed, rows, columns),
        [xp.asarray(nn.softmax(random_float64(seed + 1, rows, columns)))],
    )
    other_arguments += [] if loss is nn.cross_entropy else [xp.asarray(abs(random_float64(seed + 2, rows, columns)))]
    assert_gradient(lambda x: loss(x, *other_arguments)[0], x, loss(xp.asarray(x), *other_arguments)[1], xp)


@given(seeds, st.integers(4, 8), st.integers(4, 8))
def test_gathering_blobs(xp, seed, rows, columns):
    index = xp.asarray(compute_blob_indices(sub_windows([(rows, columns)], 6), [(rows, columns)], 6))
    cells, upstream = random_float64(seed, rows * columns, 2), xp.asarray(random_float64(seed + 1, *index.shape, 2))
    assert_gradient(
        lambda x: (gather(x, index) * upstream).sum(), cells, gather_backward(upstream, index, len(cells)), xp
    )


@given(seeds)
def test_a_penalised_linear_layer(seed):
    features, signs, start = (
        random_float64(seed, 9, 4),
        np.sign(random_float64(seed + 1, 9, 3)),
        random_float64(seed + 2, 15),
    )
    compute_loss_and_gradient = partial(
        compute_penalized_loss, features=features, loss=partial(nn.hinge, signs=signs, weights=1), penalty=3
    )
    assert_gradient(lambda x: compute_loss_and_gradient(x)[0], start, compute_loss_and_gradient(start)[1], np)


@given(seeds, st.integers(1, 3), st.integers(1, 3), st.integers(0, 1), st.integers(1, 2))
def test_convolution(xp, seed, kernel, stride, pad, groups):
    host_arrays = [
        random_float64(seed, 2, 5, 6, 4),
        random_float64(seed + 1, kernel, kernel, 4 // groups, 6),
        random_float64(seed + 2, 6),
    ]
    args, conv = [xp.asarray(x) for x in host_arrays], partial(nn.conv2d, stride=stride, pad=pad, groups=groups)
    upstream = xp.asarray(random_float64(seed + 3, *conv(*args).shape))
    for i, grad in enumerate(nn.conv2d_backward(upstream, *args[:2], stride, pad, groups)):
        assert_gradient(lambda x, i=i: (conv(*args[:i], x, *args[i + 1 :]) * upstream).sum(), host_arrays[i], grad, xp)


@given(seeds, st.integers(2, 3), st.integers(1, 3), st.integers(0, 1))
def test_max_pooling(xp, seed, size, stride, pad):
    x = random_float64(seed, 2, 5, 6, 3)
    out = nn.max_pool(xp.asarray(x), size, stride, pad)
    upstream = xp.asarray(random_float64(seed + 1, *out.shape))
    grad = nn.max_pool_backward(upstream, xp.asarray(x), out, size, stride, pad)
    assert_gradient(lambda x: (nn.max_pool(x, size, stride, pad) * upstream).sum(), x, grad, xp)


@given(seeds, st.integers(1, 9))
def test_lrn(xp, seed, channels):
    x, upstream = 100 * random_float64(seed, 2, 3, channels), xp.asarray(random_float64(seed + 1, 2, 3, channels))
    assert_gradient(lambda x: (nn.lrn(x) * upstream).sum(), x, nn.lrn_backward(upstream, xp.asarray(x)), xp)


@given(seeds, sizes)
def test_roi_pooling(xp, seed, output_size):
    x, upstream = random_float64(seed, 6, 9, 3), xp.asarray(random_float64(seed + 1, 4, output_size, output_size, 3))
    regions = np.sort(4 + 3 * random_float64(seed + 2, 4, 2, 2), axis=1).reshape(4, 4)
    grad = nn.roi_pool_backward(upstream, xp.asarray(x), regions)
    assert_gradient(lambda x: (nn.roi_pool(x, regions, output_size) * upstream).sum(), x, grad, xp)


def test_a_list_of_every_layer_type(xp):
    halving = Residual((Conv("b", 4, 6, 3, 2, 1), Conv("c", 6, 6, 3, 1, 1, relu=False)), (Conv("d", 4, 6, 1, 2),))
    layers = Conv("a", 2, 4, 3, groups=2), LRN(), Pool(3, 2), halving, Residual((Conv("e", 6, 6, 1, relu=False),))
    shapes = add_bias_shapes(get_kernel_shapes(layers)) | {"x": (2, 11, 13, 2)}
    host_arrays = {
        name: random_float64(seed, *shape) * (30 if name == "x" else 0.5)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    arrays, upstream = to_device(host_arrays, xp), xp.asarray(random_float64(50, 2, 2, 3, 6))
    grad, grads = backward(layers, arrays, trace_forward(layers, arrays, arrays["x"]), upstream)

    def loss(changed):
        return (forward(layers, arrays | changed, (arrays | changed)["x"]) * upstream).sum()

    for name in host_arrays:
        assert_gradient(lambda x, name=name: loss({name: x}), host_arrays[name], (grads | {"x": grad})[name], xp)


@given(seeds)
def test_folding_the_standardisation(seed):
    host_arrays = {"a/weight": random_float64(seed, 4, 3), "a/bias": random_float64(seed + 1, 3)}
    upstream = {name: random_float64(seed + 2, *x.shape) for name, x in host_arrays.items()}
    standardization = Standardization("a", random_float64(seed + 3, 4), 1 + abs(random_float64(seed + 4, 4)))

    def loss(weights):
        return sum((x * upstream[name]).sum() for name, x in standardization.fold(weights).items())

    for name, grad in standardization.fold_backward(upstream).items():
        assert_gradient(lambda x, name=name: loss(host_arrays | {name: x}), host_arrays[name], grad, np)
