"""A faster `layers.forward` with the same result. It takes all the levels through each layer together."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from mfc_np.arrays import Array, Arrays, with_gpu_form
from mfc_np.backbones.fast import direct, gpu, tiled
from mfc_np.backbones.fast.bands import NO_BORDER, Border, PaddedMap, wrap_map
from mfc_np.backbones.layers import (
    LRN,
    Conv,
    CustomLayer,
    Layer,
    Pool,
    Residual,
    iter_convolutions,
    make_unknown_layer_error,
)
from mfc_np.backbones.layers import forward as plain_forward
from mfc_np.runtime.parallel import parallel_map


def prepare_weights(layers: Sequence[Layer], weights: Mapping[str, Array]) -> Arrays:
    """The weights, and each convolution's kernel in the form that `forward` uses."""
    prepared_weights = dict(weights)
    for kernel in parallel_map(
        lambda conv: _prepare_kernel(weights[f"{conv.name}/weight"], conv), iter_convolutions(layers)
    ):
        prepared_weights |= kernel
    return prepared_weights


@with_gpu_form(gpu.prepare_kernel)
def _prepare_kernel(weight: Array, layer: Conv) -> Arrays:
    if tiled.choose_tile_size(layer):
        return {f"{layer.name}/winograd": tiled.prepare_kernel(layer, weight)}
    return {f"{layer.name}/panels": direct.prepare_kernel(layer, weight)}


def forward(layers: Sequence[Layer], weights: Arrays, inputs: Sequence[Array]) -> list[Array]:
    """Each (N, H, W, C) input after all the layers. `weights` is the result of `prepare_weights`."""
    return _run_layers(inputs, layers, weights)


@with_gpu_form(gpu.run_layers)
def _run_layers(inputs: Sequence[Array], layers: Sequence[Layer], weights: Arrays) -> list[Array]:
    maps = _forward(layers, weights, [wrap_map(x) for x in inputs], NO_BORDER)
    return [np.ascontiguousarray(x.interior) for x in maps]


def _forward(layers: Sequence[Layer], weights: Arrays, maps: list[PaddedMap], output_border: Border) -> list[PaddedMap]:
    """Each layer writes its outputs with the border that the next layer reads."""

    def get_output_border(remaining_layers: Sequence[Layer]) -> Border:
        return _get_input_border(remaining_layers[0]) if remaining_layers else output_border

    while layers:
        layer, *layers = layers
        match layer:
            case CustomLayer():
                maps = parallel_map(partial(_run_plain_layer, layer, weights), maps)
            case Conv() if layers and type(layers[0]) is Pool and _is_first_convolution(layer):
                pool, layers = layers[0], layers[1:]
                maps = direct.conv_and_pool(layer, pool, weights, maps, get_output_border(layers))
            case Conv():
                maps = _convolve(layer, weights, maps, get_output_border(layers), shortcuts=[])
            case Pool():
                maps = direct.max_pool(layer, maps, get_output_border(layers))
            case LRN():
                maps = direct.lrn(maps, get_output_border(layers))
            case Residual([*branch, Conv() as last_conv], shortcut):  # the sum is fused into the last convolution
                branch_maps = _forward(branch, weights, maps, _get_input_border(last_conv))
                shortcuts = _forward(shortcut, weights, maps, NO_BORDER)
                maps = _convolve(last_conv, weights, branch_maps, get_output_border(layers), shortcuts)
            case Residual():
                maps = parallel_map(partial(_run_plain_layer, layer, weights), maps)
            case _:
                raise make_unknown_layer_error(layer)
        for x in maps:
            x.clear_border()
    return maps


def _run_plain_layer(layer: Layer, weights: Arrays, x: PaddedMap) -> PaddedMap:
    """A layer that has no fast form."""
    return wrap_map(np.ascontiguousarray(plain_forward([layer], weights, x.interior)))


def _convolve(
    layer: Conv, weights: Arrays, maps: list[PaddedMap], border: Border, shortcuts: list[PaddedMap]
) -> list[PaddedMap]:
    method = tiled.conv if tiled.choose_tile_size(layer) else direct.conv
    return method(layer, weights, maps, border, shortcuts)


def _is_first_convolution(layer: Conv) -> bool:
    """Whether this is a direct convolution of a few colour channels."""
    return layer.in_channels <= 4 and layer.groups == 1 and not tiled.choose_tile_size(layer)


def _get_input_border(layer: Layer) -> Border:
    """The zeros that the layer reads around its input."""
    if isinstance(layer, Residual) and layer.branch:
        return _get_input_border(layer.branch[0])
    if isinstance(layer, Conv):
        return tiled.get_input_border(layer) if tiled.choose_tile_size(layer) else Border(layer.pad, layer.pad)
    return NO_BORDER
