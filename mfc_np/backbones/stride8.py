"""One pass of ResNet-18 at stride 8, alone or beside DINOv2: the trunks for many small objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of
from mfc_np.backbones import backprop, fast, layers
from mfc_np.backbones.base import Architecture, Shapes
from mfc_np.backbones.dinov2 import DINOV2, Transformer
from mfc_np.backbones.layers import Layer, add_bias_shapes, get_kernel_shapes, iter_convolutions
from mfc_np.backbones.resnet import RESNET18
from mfc_np.defaults import IMAGE_SIZE_RANGE

TRANSFORMER_SCALE = 0.5
"""The transformer sees the image at this fraction of its size. It supplies the class, and not the exact box."""


@dataclass(frozen=True)
class Stride8(Architecture):
    """Three stages of a convolutional network, whose maps have strides 4, 8 and 16, joined at stride 8.

    The final map is the third stage's, or the `transformer`'s if there is one. The other maps are the passthrough.
    """

    stages: tuple[tuple[Layer, ...], ...]
    transformer: Transformer | None = None

    one_pass: ClassVar[bool] = True
    dense: ClassVar[bool] = True
    max_image_size: ClassVar[int] = IMAGE_SIZE_RANGE[1]

    @property
    def layers(self) -> tuple[Layer, ...]:
        return sum(self.stages, ())

    @property
    def operation_names(self) -> frozenset[str]:
        names = layers.get_operation_names(self.layers)
        return names | self.transformer.operation_names if self.transformer else names

    def forward(self, weights: Mapping[str, Array], x: Array, operations: Any = nn) -> tuple[Array, Array]:
        maps = [x]
        for stage in self.stages:
            maps.append(layers.forward(stage, weights, maps[-1], operations))
        if self.transformer:
            maps.append(self.transformer.forward(weights, shrink_images(x, self.transformer.stride), operations)[0])
        return join_maps(maps[1:])

    def fast_forward(self, prepared_weights: Arrays, inputs: Sequence[Array]) -> list[tuple[Array, Array]]:
        maps = [list(inputs)]
        for stage in self.stages:
            maps.append(fast.forward(stage, prepared_weights, maps[-1]))
        if self.transformer:
            small_inputs = [shrink_images(x, self.transformer.stride) for x in inputs]
            maps.append([final_map for final_map, _ in self.transformer.fast_forward(prepared_weights, small_inputs)])
        return [join_maps(input_maps) for input_maps in zip(*maps[1:], strict=True)]

    @property
    def has_backward(self) -> bool:
        return self.transformer is None and all(map(backprop.has_backward, self.layers))

    def backward(
        self, weights: Mapping[str, Array], x: Array, grad_map: Array, with_passthrough: bool = False
    ) -> tuple[Array, Arrays]:
        if self.transformer:
            return super().backward(weights, x, grad_map)
        traces = [[x]]
        for stage in self.stages:
            traces.append(backprop.trace_forward(stage, weights, traces[-1][-1]))
        grads: Arrays = {}
        grad, start = module_of(x).zeros_like(traces[-1][-1]), 0
        for stage, trace in zip(self.stages[::-1], traces[:0:-1], strict=True):  # the order of the map's channels
            _, height, width, channels = trace[-1].shape
            if start == 0 or with_passthrough:
                grad = grad + resize_bilinear_backward(grad_map[..., start : start + channels], height, width)
            start += channels
            grad, stage_grads = backprop.backward(stage, weights, trace, grad)
            grads |= stage_grads
        return grad, grads

    def prepare_weights(self, weights: Arrays) -> Arrays:
        prepared_weights = fast.prepare_weights(self.layers, weights)
        return prepared_weights | self.transformer.prepare_weights(weights) if self.transformer else prepared_weights

    def passthrough(self, final_map: Array, intermediate_map: Array) -> Array:
        return module_of(final_map).concatenate([final_map, intermediate_map], axis=3)

    def count_channels(self, passthrough: bool = False) -> int:
        counts = [[*iter_convolutions(stage)][-1].out_channels for stage in self.stages]
        if self.transformer:
            counts.append(self.transformer.count_channels())
        return sum(counts) if passthrough else counts[-1]

    def get_weight_shapes(self, fc: bool) -> Shapes:
        shapes = add_bias_shapes(get_kernel_shapes(self.layers))
        return shapes | self.transformer.get_weight_shapes(fc) if self.transformer else shapes

    def estimate_peak_bytes(self, pixel_count: int, on_gpu: bool) -> int:
        small_pixel_count = round(pixel_count * TRANSFORMER_SCALE**2)
        transformer_bytes = self.transformer.estimate_peak_bytes(small_pixel_count, on_gpu) if self.transformer else 0
        # ResNet-18's estimate includes a third more for the smaller levels, which one pass does not have.
        return RESNET18.estimate_peak_bytes(pixel_count, on_gpu) * 3 // 4 + transformer_bytes


def join_maps(maps: Sequence[Array]) -> tuple[Array, Array]:
    """The last of the (N, H, W, C) `maps`, and the others concatenated, all at the size of the second map."""
    stride4_map, stride8_map, *coarse_maps = maps
    _, rows, columns, _ = stride8_map.shape
    *resized_maps, final_map = [resize_bilinear(x, rows, columns) for x in (stride4_map, *coarse_maps)]
    return final_map, module_of(final_map).concatenate([stride8_map, *resized_maps], axis=3)


def shrink_images(x: Array, patch_size: int) -> Array:
    """(N, H, W, 3) images at `TRANSFORMER_SCALE`, with each side rounded to whole patches."""
    height, width = (max(1, round(TRANSFORMER_SCALE * size / patch_size)) * patch_size for size in x.shape[1:3])
    channels_first = x.transpose(0, 3, 1, 2)  # a matmul is slow along an axis of length 3
    y_matrix, x_matrix = (_build_bilinear_matrix(x, *sizes) for sizes in ((x.shape[1], height), (x.shape[2], width)))
    xp = module_of(x)
    return xp.ascontiguousarray((y_matrix @ xp.ascontiguousarray(channels_first) @ x_matrix.T).transpose(0, 2, 3, 1))


def resize_bilinear(x: Array, rows: int, columns: int) -> Array:
    """An (N, H, W, C) map resized to (N, rows, columns, C). At half size, each cell is the mean of 2 x 2 cells."""
    batch_size, height, width, channels = x.shape
    y = _build_bilinear_matrix(x, height, rows) @ x.reshape(batch_size, height, width * channels)
    return _build_bilinear_matrix(x, width, columns) @ y.reshape(batch_size, rows, width, channels)


def resize_bilinear_backward(grad: Array, height: int, width: int) -> Array:
    """The (N, height, width, C) gradient for the input of `resize_bilinear`: the same matmuls, transposed."""
    batch_size, rows, columns, channels = grad.shape
    grad_y = _build_bilinear_matrix(grad, width, columns).T @ grad
    grad_x = _build_bilinear_matrix(grad, height, rows).T @ grad_y.reshape(batch_size, rows, width * channels)
    return grad_x.reshape(batch_size, height, width, channels)


def _build_bilinear_matrix(like: Array, input_size: int, output_size: int) -> Array:
    """The (output_size, input_size) matrix that resizes one axis, with the device and the dtype of `like`."""
    centers = ((np.arange(output_size) + 0.5) * input_size / output_size - 0.5).clip(0, input_size - 1)
    matrix = (1 - abs(centers[:, None] - np.arange(input_size))).clip(0)
    return module_of(like).asarray(matrix.astype(like.dtype))


def _create_stride8(name: str, transformer: Transformer | None) -> Stride8:
    stages = RESNET18.body[:4], RESNET18.body[4:6], RESNET18.body[6:]  # up to `layer1`, then `layer2`, then `layer3`
    files = ("resnet18", transformer.name) if transformer else ("resnet18",)
    return Stride8(name, stages, transformer, stride=8, blob=5, input_size=40, mean=RESNET18.mean, weights_from=files)


RESNET18_STRIDE8 = _create_stride8("resnet18-stride8", None)
RESNET18_DINOV2 = _create_stride8("resnet18-dinov2", DINOV2)
