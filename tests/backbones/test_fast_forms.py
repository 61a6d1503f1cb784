"""Each backbone's fast form gives the result of its plain form, with the declared shapes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.seeded import make_seeded_arrays, make_seeded_trunk_weights
from mfc_np import MfcError, backbones, nn
from mfc_np.arrays import to_device
from mfc_np.backbones import Trunk, backprop, fast, layers
from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.backbones.dinov2 import DINOV2
from mfc_np.backbones.fast import direct, tiled, transformer
from mfc_np.backbones.layers import LRN, Conv, Crop, Pool, Residual
from mfc_np.backbones.resnet import RESNET18, RESNET18_LAYER3
from mfc_np.nn.fast import panels
from mfc_np.nn.padding import compute_output_size
from tests.support.helpers import assert_close, random_normal
from tests.support.trunks import compute_plain_maps, make_random_canvases

SMALL_VIT = replace(
    DINOV2,
    name="small-vit",
    width=32,
    head_count=2,
    block_count=3,
    intermediate_block=2,
    position_grid_size=5,
    pretrained=None,
)


@pytest.fixture(params=[False, True], ids=["one panel", "small panels"])
def any_blas(request, monkeypatch):
    """Both forms of the packed matmul, on any processor."""
    monkeypatch.setattr(panels, "has_small_matrix_kernels", lambda: request.param)


@pytest.fixture
def small_bands(monkeypatch):
    """Even small maps are split into several bands."""
    for module, name, value in [
        (direct, "BAND_FLOATS", 1),
        (direct, "MIN_BAND_CELLS", 20),
        (tiled, "GROUP_TILES", 6),
        (tiled, "SHARED_TILES", 6),
        (transformer, "MAX_SHARD_TOKENS", 7),
        (transformer, "GELU_CHUNK_TOKENS", 3),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("name", list(backbones.ARCHITECTURES))
def test_the_fast_trunk_equals_the_plain_one(xp, name, small_bands):
    backbone = backbones.architecture(name)
    weights = make_seeded_trunk_weights(backbone)
    stacks = make_random_canvases(backbone, *([(2, 5, 6), (2, 8, 7)] if backbone.dense else [(2, 1, 2), (2, 3, 2)]))
    for stack, actual in zip(stacks, Trunk(backbone, weights, xp=xp)(stacks, with_passthrough=True), strict=True):
        assert_close(actual, compute_plain_maps(backbone, weights, stack))


@pytest.mark.parametrize("name", list(backbones.ARCHITECTURES))
def test_the_maps_have_the_declared_shapes(name):
    backbone = backbones.architecture(name)
    weights = {key: np.zeros(shape, np.float32) for key, shape in backbone.get_weight_shapes(fc=False).items()}
    maps = compute_plain_maps(backbone, weights, *make_random_canvases(backbone, (1, 1, 2)))
    factor = backbone.stride // backbone.fine_stride
    assert maps.shape == (1, 1, 2, backbone.count_channels(passthrough=True))
    assert backbone.to_fine_map(maps).shape == (1, factor, 2 * factor, backbone.fine_channels)


@given(st.integers(227, 1000))
def test_resnet18_layer3_has_alexnets_map_sizes(size):
    def compute_map_size(layer_list, size):
        for layer in layer_list:
            if isinstance(layer, Residual):
                size = compute_map_size(layer.branch, size)
            elif isinstance(layer, Crop):
                size -= layer.before + layer.after
            elif isinstance(layer, Conv | Pool):
                size = compute_output_size(size, layer.kernel, layer.stride, layer.pad)
        return size

    assert compute_map_size(RESNET18_LAYER3.layers, size) == compute_map_size(ALEXNET.layers, size)


stack_shapes = st.tuples(st.integers(1, 3), st.integers(1, 30), st.integers(1, 30))


@st.composite
def layer_lists(draw):
    """A few layers of any type, and the number of channels that they read."""
    input_channels = channels = draw(st.sampled_from([3, 32]))
    layer_list = []
    for name in "abc"[: draw(st.integers(1, 3))]:
        kernel, stride = draw(st.sampled_from([1, 2, 3, 3, 5, 11])), draw(st.sampled_from([1, 1, 2, 4]))
        outputs, relu, layer_type = draw(st.sampled_from([6, 64])), draw(st.booleans()), draw(st.integers(0, 7))
        groups = draw(st.integers(1, 2)) if channels % 2 == 0 else 1
        conv = Conv(name, channels, outputs, kernel, stride, kernel // 2, groups, relu)
        if layer_type == 0:
            layer_list.append(LRN())
        elif layer_type == 6:  # a branch that does not end in a convolution, and a shortcut with a custom layer
            layer_list.append(Residual((Conv(name, channels, channels, 1), LRN()), (Crop(0, 0),)))
        elif layer_type == 7:
            layer_list += [Conv(name, channels, channels, 1, pad=2), Crop(1, 2)]
        elif layer_type == 1:
            layer_list.append(Residual((Conv(name, channels, channels, 3, 1, 1, relu=relu),)))
        else:
            layer_list += [conv, Pool(3, 2, 1)] if layer_type == 2 else [conv]
            channels = outputs
    return layer_list, input_channels


@settings(max_examples=settings.default.max_examples * 2)
@given(
    layer_lists(),
    st.lists(stack_shapes, min_size=1, max_size=2),
)
def test_the_fast_form_of_any_list_of_layers_is_the_plain_one(xp, any_blas, small_bands, layers_and_channels, shapes):
    layer_list, channels = layers_and_channels
    weights = make_seeded_arrays(layers.add_bias_shapes(layers.get_kernel_shapes(layer_list)))
    inputs = [random_normal(seed, *shape, channels) for seed, shape in enumerate(shapes)]
    outputs = fast.forward(
        layer_list, fast.prepare_weights(layer_list, to_device(weights, xp)), [xp.asarray(x) for x in inputs]
    )
    for x, out in zip(inputs, outputs, strict=True):
        assert_close(out, layers.forward(layer_list, weights, x))


@given(st.integers(1, 2), st.integers(1, 6), st.integers(1, 6), st.sampled_from([1, 2000]))
def test_the_fast_transformer_is_the_plain_one_even_with_huge_scores(
    xp, any_blas, small_bands, batch_size, rows, columns, scale
):
    weights = make_seeded_trunk_weights(SMALL_VIT)
    weights["block1.query/weight"] *= scale
    (stack,) = make_random_canvases(SMALL_VIT, (batch_size, rows, columns))
    (maps,) = Trunk(SMALL_VIT, weights, xp=xp)([stack], with_passthrough=True)
    assert_close(maps, compute_plain_maps(SMALL_VIT, weights, stack))


@pytest.mark.parametrize("group_size", [1, 2, 3])
@pytest.mark.parametrize("offset", [-200, 200])
def test_attention_in_groups_equals_the_plain_one_if_one_head_has_huge_scores(monkeypatch, group_size, offset):
    head_count, token_count, head_size = 3, 5, 4
    monkeypatch.setattr(transformer, "MAX_GROUP_SCORES", group_size * token_count**2)
    query, key, value = np.random.default_rng(0).standard_normal((3, head_count, token_count, head_size), np.float32)
    query[1, :, 0], key[1, :, 0] = 2, offset
    actual = transformer._attend(query / head_size**0.5, key.swapaxes(1, 2), value)
    expected = nn.attention(*(np.hstack(x) for x in (query, key, value)), head_count)
    assert_close(actual, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("through_exp", [False, True])
def test_both_fast_forms_of_gelu_are_the_plain_one_even_for_huge_inputs(monkeypatch, through_exp):
    monkeypatch.setattr(transformer, "is_tanh_slow", lambda: through_exp)
    x = np.concatenate([np.linspace(-60, 60, 2001), [-1e6, 1e6]], dtype=np.float32)
    z = transformer.GELU_SCALE * x
    transformer._gelu_in_place(z, np.empty_like(z))
    assert np.allclose(z / (2 * transformer.GELU_SCALE), nn.gelu(x), atol=1e-6)


@pytest.mark.parametrize("backbone", [ALEXNET, RESNET18, SMALL_VIT], ids=lambda backbone: backbone.name)
def test_the_plain_form_calls_exactly_the_operations_that_it_names(backbone):
    called = set()

    class Recorder:
        def __getattr__(self, name):
            called.add(name)
            return lambda *arguments: getattr(nn, name)(*arguments)

    (stack,) = make_random_canvases(backbone, (1, 1, 1))
    backbone.forward(make_seeded_trunk_weights(backbone), stack.astype(np.float32), Recorder())
    assert called == backbone.operation_names


def test_an_unknown_layer_type_is_an_error_in_every_interpreter(xp):
    x, layer_list = xp.asarray(random_normal(0, 1, 4, 4, 3)), ["dropout"]
    for run in (
        lambda: layers.forward(layer_list, {}, x),
        lambda: fast.forward(layer_list, {}, [x]),
        lambda: backprop.backward(layer_list, {}, [x, x], x),
    ):
        with pytest.raises(MfcError, match="'dropout' is not a layer"):
            run()


@pytest.mark.parametrize("name", list(backbones.ARCHITECTURES))
def test_the_memory_estimate_is_one_to_three_times_what_a_gpu_needs(strict, name):
    backbone = backbones.architecture(name)
    trunk = Trunk(backbone, make_seeded_trunk_weights(backbone), xp=strict)
    stacks = make_random_canvases(
        backbone, *([(1, 16, 16) if backbone.dense else (1, 12, 12)] if backbone.one_pass else [(1, 2, 2), (1, 4, 4)])
    )
    trunk(stacks)
    strict.device_memory.peak = before = strict.device_memory.used
    trunk(stacks, with_passthrough=True)
    needed = strict.device_memory.peak - before
    assert needed <= backbone.estimate_peak_bytes(stacks[-1].size // 3, on_gpu=True) <= 3 * needed
