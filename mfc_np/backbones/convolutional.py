"""A convolutional backbone: a list of layers that gives a map of stride 16, and then a map of stride 32."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of
from mfc_np.backbones import backprop, fast, layers
from mfc_np.backbones.base import Architecture, Shapes
from mfc_np.backbones.layers import Conv, Layer, Pool, Residual, add_bias_shapes, get_kernel_shapes, iter_convolutions
from mfc_np.backbones.weight_import import IMAGENET_STD, WeightPairs, from_channels_first
from mfc_np.nn.padding import crop_padded


@dataclass(frozen=True)
class ConvNet(Architecture):
    """`body` gives the intermediate map. `top` turns that into the final map, with half the rows and columns."""

    body: tuple[Layer, ...]
    top: tuple[Layer, ...]
    stride: int = field(default=32, kw_only=True)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (*self.body, *self.top)

    @property
    def operation_names(self) -> frozenset[str]:
        return layers.get_operation_names(self.layers)

    def forward(self, weights: Mapping[str, Array], x: Array, operations: Any = nn) -> tuple[Array, Array]:
        intermediate_map = layers.forward(self.body, weights, x, operations)
        final_map = layers.forward(self.top, weights, intermediate_map, operations)
        return final_map, intermediate_map

    def passthrough(self, final_map: Array, intermediate_map: Array) -> Array:
        """(N, H, W, C + 4 F): each cell of the final map, then the 2x2 cells of the intermediate map under it."""
        _, rows, columns, _ = final_map.shape
        phases = [intermediate_map[:, y : 2 * rows : 2, x : 2 * columns : 2] for y in (0, 1) for x in (0, 1)]
        return module_of(final_map).concatenate([final_map, *phases], axis=3)

    def passthrough_backward(self, grad: Array, intermediate_map: Array) -> tuple[Array, Array]:
        """The gradients for the final map and the intermediate map. A cell that `passthrough` omits gets 0."""
        batch_size, rows, columns, _ = grad.shape
        channels = self.count_channels()
        phases = grad[..., channels:].reshape(batch_size, rows, columns, 2, 2, -1)
        grad_intermediate = phases.transpose(0, 1, 3, 2, 4, 5).reshape(batch_size, 2 * rows, 2 * columns, -1)
        return grad[..., :channels], crop_padded(grad_intermediate, 0, 0, *intermediate_map.shape[1:3])

    @property
    def has_backward(self) -> bool:
        return all(map(backprop.has_backward, self.layers))

    def backward(
        self, weights: Mapping[str, Array], x: Array, grad_map: Array, with_passthrough: bool = False
    ) -> tuple[Array, Arrays]:
        body_trace = backprop.trace_forward(self.body, weights, x)
        top_trace = backprop.trace_forward(self.top, weights, body_trace[-1])
        grad_final, grad_passthrough = grad_map, module_of(x).zeros_like(body_trace[-1])
        if with_passthrough:
            grad_final, grad_passthrough = self.passthrough_backward(grad_map, body_trace[-1])
        grad_intermediate, top_grads = backprop.backward(self.top, weights, top_trace, grad_final)
        grad_x, body_grads = backprop.backward(self.body, weights, body_trace, grad_intermediate + grad_passthrough)
        return grad_x, body_grads | top_grads

    def count_channels(self, passthrough: bool = False) -> int:
        channels = _count_output_channels(self.layers)
        return channels + 4 * _count_output_channels(self.body) if passthrough else channels

    @property
    def fine_stride(self) -> int:
        return self.stride // 2

    @property
    def fine_channels(self) -> int:
        return _count_output_channels(self.layers) + _count_output_channels(self.body)

    def to_fine_map(self, maps: Array) -> Array:
        """(N, 2 H, 2 W, C + F): each cell of the intermediate map, after a copy of the final map's cell above it."""
        batch_size, rows, columns, _ = maps.shape
        channels = self.count_channels()
        intermediate_map = maps[..., channels:].reshape(batch_size, rows, columns, 2, 2, -1)
        out = module_of(maps).empty((batch_size, rows, 2, columns, 2, self.fine_channels), maps.dtype)
        out[..., :channels] = maps[:, :, None, :, None, :channels]
        out[..., channels:] = intermediate_map.transpose(0, 1, 3, 2, 4, 5)
        return out.reshape(batch_size, 2 * rows, 2 * columns, -1)

    def get_weight_shapes(self, fc: bool) -> Shapes:
        kernels = get_kernel_shapes(self.layers)
        if fc:
            inputs = self.blob**2 * self.count_channels()
            for layer_number, outputs in enumerate(self.fc_widths, start=6):
                kernels[f"fc{layer_number}"] = (inputs, outputs)
                inputs = outputs
        return add_bias_shapes(kernels)

    def estimate_peak_bytes(self, pixel_count: int, on_gpu: bool) -> int:
        """A CPU holds about four maps at a time. A GPU also holds all the patches or tiles of a layer."""
        map_count = 8 if on_gpu else 5
        floats_per_pixel = 6 + map_count * _count_max_activations(self.layers)
        return math.ceil(4 * floats_per_pixel * pixel_count * 4 / 3)  # the smaller levels add a third

    def prepare_weights(self, weights: Arrays) -> Arrays:
        return fast.prepare_weights(self.layers, weights)

    def fast_forward(self, prepared_weights: Arrays, inputs: Sequence[Array]) -> list[tuple[Array, Array]]:
        intermediate_map = fast.forward(self.body, prepared_weights, list(inputs))
        final_map = fast.forward(self.top, prepared_weights, intermediate_map)
        return list(zip(final_map, intermediate_map, strict=True))

    def import_weights(self, tensors: Mapping[str, Array]) -> Arrays:
        return self.import_pairs(self.read_weight_pairs(tensors))

    def read_weight_pairs(self, tensors: Mapping[str, Array]) -> WeightPairs:
        """Each layer's weight and bias, in order. By default they are named as in PyTorch: `conv1.weight`."""
        return [
            (tensors[f"{conv.name}.weight"], tensors[f"{conv.name}.bias"]) for conv in iter_convolutions(self.layers)
        ]

    def convert_first_kernel(self, kernel: Array) -> Array:
        """The published first (out, in, kh, kw) kernel, changed to read RGB values of 0 to 255 minus their mean."""
        return kernel / IMAGENET_STD[:, None, None]

    def import_pairs(self, pairs: WeightPairs) -> Arrays:
        """The arrays of the backbone's file, from each layer's published weight and bias."""
        names = [conv.name for conv in iter_convolutions(self.layers)]
        convolution_count = sum(weight.ndim == 4 for weight, _ in pairs[: len(names) + 1])
        if convolution_count < len(names):
            raise ValueError(f"it has {convolution_count} convolutions, expected {len(names)}")
        names += [f"fc{6 + index}" for index in range(len(self.fc_widths))]
        weights = {}
        for name, (weight, bias) in zip(names, pairs, strict=False):
            if name == names[0]:
                weight = self.convert_first_kernel(weight)
            if name == "fc6":  # published networks flatten the blob with its channels first
                weight = weight.reshape(len(weight), -1, self.blob, self.blob)
            weight = from_channels_first(weight)
            if name.startswith("fc"):  # timm stores VGG16's fc7 as a 1x1 convolution
                weight = weight.reshape(-1, weight.shape[-1])
            weights[f"{name}/weight"] = weight
            weights[f"{name}/bias"] = np.asarray(bias, np.float32).ravel()
        return weights


def _count_max_activations(sequence: Sequence[Layer]) -> float:
    """The maximum number of values that a convolution's output has for each pixel of the image."""
    max_count, stride = 0.0, 1
    for layer in sequence:
        for inner_layer in layer.branch if isinstance(layer, Residual) else [layer]:
            if isinstance(inner_layer, Conv | Pool):
                stride *= inner_layer.stride
            if isinstance(inner_layer, Conv):
                max_count = max(max_count, inner_layer.out_channels / stride**2)
    return max_count


def _count_output_channels(sequence: Sequence[Layer]) -> int:
    *_, conv = iter_convolutions(sequence)
    return conv.out_channels
