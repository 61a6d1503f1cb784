"""The gradient of a list of layers: each layer's backward rule, from the last layer to the first."""

from collections.abc import Mapping, Sequence

from mfc_np import nn
from mfc_np.arrays import Array, Arrays
from mfc_np.backbones.layers import LRN, Conv, CustomLayer, Layer, Pool, Residual, forward, make_unknown_layer_error
from mfc_np.errors import MfcError


def trace_forward(layers: Sequence[Layer], weights: Mapping[str, Array], x: Array) -> list[Array]:
    """`x` and each layer's output. The last one is the result of `forward`."""
    trace = [x]
    for layer in layers:
        trace.append(forward([layer], weights, trace[-1]))
    return trace


def has_backward(layer: Layer) -> bool:
    """Whether `backward` has a rule for this layer."""
    if isinstance(layer, CustomLayer):
        return hasattr(layer, "backward")
    return not isinstance(layer, Residual) or all(map(has_backward, (*layer.branch, *layer.shortcut)))


def backward(
    layers: Sequence[Layer], weights: Mapping[str, Array], trace: Sequence[Array], grad: Array
) -> tuple[Array, Arrays]:
    """The gradients for the first input and for the layers' weights, given the gradient for the last output."""
    grads: Arrays = {}
    steps = list(zip(layers, trace[:-1], trace[1:], strict=True))
    for layer, x, out in reversed(steps):
        match layer:
            case CustomLayer():
                if not hasattr(layer, "backward"):
                    raise MfcError(f"the layer {type(layer).__name__} needs a backward(grad, x) method for gradients")
                grad = layer.backward(grad, x)
            case Conv(name):
                if layer.relu:
                    grad = nn.relu_backward(grad, out)
                grad, grads[f"{name}/weight"], grads[f"{name}/bias"] = nn.conv2d_backward(
                    grad, x, weights[f"{name}/weight"], layer.stride, layer.pad, layer.groups
                )
            case Pool(kernel, stride, pad):
                grad = nn.max_pool_backward(grad, x, out, kernel, stride, pad)
            case LRN():
                grad = nn.lrn_backward(grad, x)
            case Residual(branch, shortcut):  # both terms of a sum get the sum's gradient
                grad = nn.relu_backward(grad, out)
                grad_branch, branch_grads = backward(branch, weights, trace_forward(branch, weights, x), grad)
                grad_shortcut, shortcut_grads = backward(shortcut, weights, trace_forward(shortcut, weights, x), grad)
                grad = grad_branch + grad_shortcut
                grads |= branch_grads | shortcut_grads
            case _:
                raise make_unknown_layer_error(layer)
    return grad, grads
