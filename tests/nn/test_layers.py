"""Every layer, loss and optimiser against PyTorch, and each fast form against its plain one, on every device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfc_np import nn
from mfc_np.arrays import to_device, to_host
from mfc_np.features.fast.float16 import as_float32
from mfc_np.nn.fast import panels, roi
from mfc_np.nn.fast.winograd import winograd_conv2d
from tests.support.helpers import assert_close, get_shared_path, import_or_skip, random_normal

seeds = st.integers(0, 2**16)
small_counts = st.integers(1, 3)
size_margins = st.integers(0, 9)


@pytest.fixture(scope="module")
def torch():
    return import_or_skip("torch")


def run_channels_first(torch, function, x, *args, **options):
    return function(torch.from_numpy(x).permute(0, 3, 1, 2), *args, **options).permute(0, 2, 3, 1).numpy()


@given(
    seeds,
    st.integers(1, 5),
    st.integers(1, 5),
    size_margins,
    size_margins,
    small_counts,
    st.integers(0, 2),
    small_counts,
    small_counts,
    small_counts,
    small_counts,
)
def test_convolution_agrees_with_pytorch(
    xp, torch, seed, kh, kw, dh, dw, stride, pad, groups, depth, filters, batch_size
):
    x = random_normal(seed, batch_size, kh + dh, kw + dw, groups * depth)
    weight, bias = random_normal(seed + 1, kh, kw, depth, groups * filters), random_normal(seed + 2, groups * filters)
    torch_arguments = torch.from_numpy(weight).permute(3, 2, 0, 1), torch.from_numpy(bias)
    expected = run_channels_first(torch, torch.nn.functional.conv2d, x, *torch_arguments, stride, pad, groups=groups)
    assert_close(nn.conv2d(*map(xp.asarray, (x, weight, bias)), stride, pad, groups), expected)


@given(
    seeds,
    st.sampled_from([(3, 4), (3, 6), (5, 4), (3, 2)]),
    size_margins,
    size_margins,
    st.integers(1, 2),
    small_counts,
    small_counts,
)
def test_winograd_gives_the_plain_convolution(xp, seed, sizes, dh, dw, stride, pad, depth):
    kernel, tile = sizes
    x, weight = (
        random_normal(seed, 2, kernel + dh, kernel + dw, depth),
        random_normal(seed + 1, kernel, kernel, depth, 2),
    )
    expected = nn.conv2d(x, weight, None, stride, pad - 1)
    assert_close(winograd_conv2d(xp.asarray(x), xp.asarray(weight), stride, pad - 1, tile), expected, 2e-4)


@given(seeds, st.integers(0, 100), st.sampled_from([3, 385, 1024, 1301]), st.sampled_from([5, 64, 192]), st.booleans())
def test_the_packed_matmul_equals_the_plain_one(monkeypatch, seed, rows, inputs, outputs, small_products):
    monkeypatch.setattr(panels, "has_small_matrix_kernels", lambda: small_products)
    x, weight = random_normal(seed, 2, rows, inputs), random_normal(seed + 1, 2, inputs, outputs)
    out = np.full((rows, 2, outputs), np.nan, np.float32).swapaxes(0, 1)
    panels.matmul_packed(x, panels.pack_weight(weight), out)
    assert_close(out, x @ weight)


@given(seeds, st.integers(1, 4), small_counts, st.integers(0, 1), size_margins, size_margins)
def test_the_fast_max_pooling_equals_the_plain_one(xp, seed, size, stride, pad, dh, dw):
    x, pad = random_normal(seed, 2, size + dh, size + dw, 3), min(pad, size // 2)
    assert_close(nn.fast.max_pool(xp.asarray(x), size, stride, pad), nn.max_pool(x, size, stride, pad), 0)


@given(seeds, small_counts, st.integers(1, 9))
def test_the_fast_lrn_equals_the_plain_one(xp, seed, size, channels):
    x = 100 * random_normal(seed, 2, size, 3, channels)
    assert_close(nn.fast.lrn(xp.asarray(x)), nn.lrn(x), 1e-6)


def test_the_in_place_relu_equals_the_plain_one(xp):
    x = random_normal(0, 5, 7)
    assert_close(nn.fast.relu_in_place(xp.asarray(x.copy())), nn.relu(x), 0)


@st.composite
def roi_inputs(draw):
    """A feature map that has equal values, some regions, and an output size."""
    seed, rows, columns, count = draw(st.tuples(seeds, st.integers(1, 9), st.integers(1, 9), st.integers(0, 4)))
    regions = np.sort(4 + 4 * random_normal(seed + 1, count, 2, 2), axis=1).reshape(count, 4)
    return random_normal(seed, rows, columns, 3).round(), regions, draw(small_counts)


@given(roi_inputs())
def test_the_fast_roi_pooling_equals_the_plain_one(xp, inputs):
    x, regions, size = inputs
    actual = roi.roi_pool(xp.asarray(x), roi.compute_roi_bins(regions, xp.asarray(x), size))
    assert_close(actual, nn.roi_pool(x, regions, size), 0)


@given(roi_inputs())
def test_the_fast_roi_gradient_equals_the_plain_one(xp, inputs):
    x, regions, size = inputs
    grad, bins = random_normal(0, len(regions), size, size, 3), roi.compute_roi_bins(regions, xp.asarray(x), size)
    actual = roi.roi_pool_backward(xp.asarray(grad), xp.asarray(x), bins, roi.roi_pool(xp.asarray(x), bins))
    assert_close(actual, nn.roi_pool_backward(grad, x, regions))


@given(seeds, st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 2, 4]))
def test_roi_pooling_of_whole_cells_agrees_with_pytorch(xp, torch, seed, rows, columns, size):
    x = random_normal(seed, 12, 12, 3)
    region = x[None, 1 : 1 + rows, 2 : 2 + columns]
    expected = run_channels_first(torch, torch.nn.functional.adaptive_max_pool2d, region, size)
    assert_close(nn.roi_pool(xp.asarray(x), np.array([[2, 1, 2 + columns, 1 + rows]]), size), expected, 0)


@given(seeds, st.integers(1, 9), small_counts, small_counts, st.sampled_from([1, 30]))
def test_attention_agrees_with_pytorch(xp, torch, seed, tokens, heads, depth, scale):
    inputs = random_normal(seed, 3, tokens, heads * depth) * np.float32([scale, 1, 1])[:, None, None]
    by_head = torch.from_numpy(inputs).reshape(3, tokens, heads, depth).transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(0, 1).reshape(tokens, -1)
    assert_close(nn.attention(*map(xp.asarray, inputs), heads), expected)


@given(seeds, st.integers(1, 9), st.sampled_from([1, 30]))
def test_layer_norm_agrees_with_pytorch(xp, torch, seed, tokens, scale):
    x, (gain, bias) = random_normal(seed, tokens, 8) * scale + 1, random_normal(seed + 1, 2, 8)
    expected = torch.nn.functional.layer_norm(torch.from_numpy(x), (8,), *map(torch.from_numpy, (gain, bias)), 1e-6)
    assert_close(nn.layer_norm(*map(xp.asarray, (x, gain, bias))), expected)


def test_gelu_is_within_its_stated_error_of_the_exact_one(xp, torch):
    x = np.concatenate([np.linspace(-15, 15, 3001), [-1e4, 1e4]]).astype(np.float32)
    expected = torch.nn.functional.gelu(torch.from_numpy(x)).numpy()
    assert abs(to_host(nn.gelu(xp.asarray(x))) - expected).max() < 3e-5


@given(seeds, st.tuples(*[st.integers(1, 12)] * 4))
def test_bicubic_resizing_agrees_with_pytorch(xp, torch, seed, sizes):
    x = random_normal(seed, 1, *sizes[:2], 3)
    expected = run_channels_first(torch, torch.nn.functional.interpolate, x, sizes[2:], mode="bicubic")
    assert_close(nn.resize_bicubic(xp.asarray(x[0]), *sizes[2:]), expected[0])


def test_convolution_names_the_shape_it_expected():
    with pytest.raises(ValueError, match=r"\(N, H, W, 3\), got \(1, 3, 8, 8\)"):
        nn.conv2d(random_normal(0, 1, 3, 8, 8), random_normal(0, 3, 3, 3, 4))


@given(seeds, st.integers(1, 4), small_counts, st.integers(0, 1), size_margins, size_margins, small_counts)
def test_max_pooling_agrees_with_pytorch(xp, torch, seed, size, stride, pad, dh, dw, channels):
    x, pad = random_normal(seed, 2, size + dh, size + dw, channels) - 1, min(pad, size // 2)
    expected = run_channels_first(torch, torch.nn.functional.max_pool2d, x, size, stride, pad)
    assert_close(nn.max_pool(xp.asarray(x), size, stride, pad), expected, 0)


@given(seeds, st.sampled_from([1, 3, 5]), st.integers(1, 12), small_counts)
def test_lrn_agrees_with_pytorch(xp, torch, seed, size, channels, height):
    x = 100 * random_normal(seed, 2, height, 2, channels)
    expected = run_channels_first(torch, torch.nn.functional.local_response_norm, x, size)
    assert_close(nn.lrn(xp.asarray(x), size), expected)


@given(seeds, small_counts, st.integers(1, 9), st.integers(1, 9))
def test_linear_agrees_with_pytorch(xp, torch, seed, rows, inputs, outputs):
    x, weight = random_normal(seed, rows, inputs), random_normal(seed + 1, inputs, outputs)
    bias = random_normal(seed + 2, outputs)
    expected = torch.nn.functional.linear(*map(torch.from_numpy, (x, weight.T, bias)))
    assert_close(nn.linear(*map(xp.asarray, (x, weight, bias))), expected)


@pytest.mark.parametrize(("name", "torch_arguments"), [("relu", ()), ("sigmoid", ()), ("softmax", (-1,))])
@given(seeds, st.integers(1, 9), st.sampled_from([1, 300]))
def test_each_activation_agrees_with_pytorch(xp, torch, name, torch_arguments, seed, columns, scale):
    x = scale * random_normal(seed, 3, columns)
    assert_close(getattr(nn, name)(xp.asarray(x)), getattr(torch.from_numpy(x), name)(*torch_arguments))


@given(seeds, small_counts, st.integers(2, 6))
def test_the_losses_agree_with_pytorch(xp, torch, seed, rows, classes):
    logits, targets = 3 * random_normal(seed, rows, classes), nn.softmax(random_normal(seed + 1, rows, classes))
    arguments, torch_arguments = (
        (xp.asarray(logits), xp.asarray(targets)),
        (torch.from_numpy(logits), torch.from_numpy(targets)),
    )
    ones, losses = xp.ones(logits.shape, np.float32), torch.nn.functional
    assert_close(nn.cross_entropy(*arguments)[0], losses.cross_entropy(*torch_arguments, reduction="sum"))
    assert_close(nn.smooth_l1(*arguments, ones)[0], losses.smooth_l1_loss(*torch_arguments, reduction="sum"))
    assert_close(
        nn.binary_cross_entropy(*arguments, ones)[0],
        losses.binary_cross_entropy_with_logits(*torch_arguments, reduction="sum"),
    )


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_optimisers_agree_with_pytorch_without_decay_of_biases(xp, torch, name):
    initial_weights = {"fc/weight": random_normal(0, 2, 400, 300), "fc/bias": random_normal(1, 3)}
    torch_arguments = {key: torch.tensor(value, requires_grad=True) for key, value in initial_weights.items()}
    groups = [
        {"params": [torch_arguments["fc/weight"]], "weight_decay": 0.1},
        {"params": [torch_arguments["fc/bias"]], "weight_decay": 0},
    ]
    reference = getattr(torch.optim, name)(groups, lr=0.05, **({"momentum": 0.9} if name == "SGD" else {}))
    arguments, optimizer = to_device(initial_weights, xp), getattr(nn, name)(weight_decay=0.1)
    for step in range(6):
        grads = {key: random_normal(step + 2, *value.shape) for key, value in initial_weights.items()}
        for key, grad in grads.items():
            torch_arguments[key].grad = torch.tensor(grad)
        reference.step()
        optimizer.step(arguments, to_device(grads, xp), 0.05)
    for key, value in torch_arguments.items():
        assert_close(arguments[key], value.detach())


def apply_dropout_to_ones(rate, xp):
    mask = nn.sample_dropout_mask((200, 200), rate, np.random.default_rng(0), xp)
    return to_host(nn.dropout(xp.ones((200, 200), np.float32), mask))


@pytest.mark.parametrize("rate", [0, 0.2, 0.5])
def test_dropout_zeroes_the_fraction_given_by_its_rate(xp, rate):
    assert (apply_dropout_to_ones(rate, xp) == 0).mean() == pytest.approx(rate, abs=0.01)


@pytest.mark.parametrize("rate", [0, 0.2, 0.5])
def test_dropout_keeps_the_mean(xp, rate):
    assert apply_dropout_to_ones(rate, xp).mean() == pytest.approx(1, abs=0.02)


@given(st.integers(20, 500))
def test_the_one_cycle_schedule_has_a_single_peak_at_the_given_rate(step_count):
    rates = np.array([nn.one_cycle_schedule(step, step_count, 2.0) for step in range(step_count)])
    peak_index = rates.argmax()
    assert rates[peak_index] == 2
    assert (np.diff(rates[: peak_index + 1]) > 0).all()
    assert (np.diff(rates[peak_index:]) <= 0).all()


@given(st.integers(20, 500))
def test_the_one_cycle_schedule_ends_just_above_zero(step_count):
    assert 0 < nn.one_cycle_schedule(step_count - 1, step_count, 2.0) < 0.02


def test_two_caffenet_layers_give_the_activations_that_another_implementation_recorded(xp):
    file = np.load(get_shared_path("alexnet/caffenet_conv12_float.npz"))

    def conv(x, name, **options):
        weight, bias = xp.asarray(file[f"{name}_w"].transpose(2, 3, 1, 0)), xp.asarray(file[f"{name}_b"])
        return nn.relu(nn.conv2d(x, weight, bias, **options))

    pool1 = nn.max_pool(conv(xp.asarray(file["ref_input"].transpose(1, 2, 0)[None]), "conv1", stride=4), 3, 2)
    relu2 = conv(nn.lrn(pool1), "conv2", pad=2, groups=2)
    pool2 = nn.max_pool(relu2, 3, 2)
    actual = {"pool1": pool1, "norm1": nn.lrn(pool1), "relu2": relu2, "pool2": pool2, "norm2": nn.lrn(pool2)}
    for name, x in actual.items():
        assert_close(x[0].transpose(2, 0, 1), file[f"ref_{name}"], 1e-5)


@pytest.mark.parametrize("select", [np.isfinite, np.isinf, np.isnan], ids=["finite", "infinite", "not a number"])
def test_the_fast_conversion_is_exact_for_every_float16(xp, select):
    all_values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = all_values[select(all_values)]
    converted = to_host(as_float32(values, xp))
    assert converted.dtype == np.float32 and np.array_equal(converted, values, equal_nan=True)
