"""The heads on every window at once. On all the windows of one shape, fc6 is a convolution.

A blob is zero outside its window, so that convolution's kernel is the part of fc6's weight under the window.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of
from mfc_np.multifc.experts import experts, experts_backward
from mfc_np.multifc.windows import Shape


@dataclass(frozen=True)
class DenseActivations:
    """The forward pass for M windows, in the order of `sub_windows` with each of the N maps as a level."""

    counts: list[int]
    """The number of windows of each shape."""
    fc6: Array
    """(M, width), after the ReLU."""
    features: Array
    """The neck's output: fc7's if there is an fc7, and else `fc6`."""
    hidden: Array
    """fcA's output."""
    outputs: Array
    """fcB's output."""


def get_window_kernel(weight: Array, blob: int, shape: Shape) -> Array:
    """The (height, width, C, K) view of fc6's (blob * blob * C, K) `weight` that a centred window reads."""
    height, width = shape
    top, left = (blob - height) // 2, (blob - width) // 2
    return weight.reshape(blob, blob, -1, weight.shape[1])[top : top + height, left : left + width]


def dense_forward(maps: Array, weights: Mapping[str, Array], blob: int, shapes: Sequence[Shape]) -> DenseActivations:
    """The neck and the experts for every window of (N, rows, columns, C) projected `maps`."""
    weight, bias = weights["fc6/weight"], weights["fc6/bias"]
    by_shape = [nn.conv2d(maps, get_window_kernel(weight, blob, shape), bias) for shape in shapes]
    by_shape = [x.reshape(-1, len(bias)) for x in by_shape]
    features = fc6 = nn.relu(module_of(maps).concatenate(by_shape))
    if "fc7/weight" in weights:
        features = nn.relu(nn.linear(fc6, weights["fc7/weight"], weights["fc7/bias"]))
    counts = [len(x) for x in by_shape]
    outputs, hidden = experts(features, counts, weights)
    return DenseActivations(counts, fc6, features, hidden, outputs)


def dense_backward(
    grad: Array,
    maps: Array,
    forward: DenseActivations,
    weights: Mapping[str, Array],
    blob: int,
    shapes: Sequence[Shape],
) -> tuple[Array, Arrays]:
    """The gradients for `maps` and for the weights, given the gradient for `forward.outputs`.

    This is the definition. Training computes the same gradient, in expectation, from a sample of the windows.
    """
    xp, (batch_size, rows, columns, _) = module_of(maps), maps.shape
    grad, grads = experts_backward(grad, forward.features, forward.hidden, forward.counts, weights)
    if "fc7/weight" in weights:
        grad = nn.relu_backward(grad, forward.features)
        grad, grads["fc7/weight"], grads["fc7/bias"] = nn.linear_backward(grad, forward.fc6, weights["fc7/weight"])
    grad = nn.relu_backward(grad, forward.fc6)

    grad_maps, grad_weight, start = xp.zeros_like(maps), xp.zeros_like(weights["fc6/weight"]), 0
    for (height, width), count in zip(shapes, forward.counts, strict=True):
        grad_shape = grad[start : start + count].reshape(batch_size, rows - height + 1, columns - width + 1, -1)
        kernel = get_window_kernel(weights["fc6/weight"], blob, (height, width))
        grad_input, grad_kernel, _ = nn.conv2d_backward(grad_shape, maps, kernel)
        grad_maps += grad_input
        get_window_kernel(grad_weight, blob, (height, width))[...] += grad_kernel
        start += count
    return grad_maps, grads | {"fc6/weight": grad_weight, "fc6/bias": grad.sum(axis=0)}
