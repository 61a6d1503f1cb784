"""The types of layer that a convolutional backbone is a list of, and the plain way to run such a list."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.errors import MfcError
from mfc_np.nn.padding import crop_padded


@dataclass(frozen=True)
class Conv:
    """A convolution whose arrays are `name/weight` and `name/bias`."""

    name: str
    in_channels: int
    out_channels: int
    kernel: int
    stride: int = 1
    pad: int = 0
    groups: int = 1
    relu: bool = True

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.kernel, self.kernel, self.in_channels // self.groups, self.out_channels


@dataclass(frozen=True)
class Pool:
    """Max pooling."""

    kernel: int
    stride: int
    pad: int = 0


@dataclass(frozen=True)
class LRN:
    """Local response normalisation with AlexNet's constants."""


@runtime_checkable
class CustomLayer(Protocol):
    """Any object with a `forward` method is a layer. It has no arrays in the backbone's file.

    For saliency and fine-tuning it also needs `backward(grad, x)`, which returns the gradient for `x`.
    """

    def forward(self, x: Array) -> Array:
        """The (N, rows, columns, C) output for an (N, H, W, C) input, which it must not modify."""


@dataclass(frozen=True)
class Crop:
    """Removes the first `before` and the last `after` rows and columns."""

    before: int
    after: int

    def forward(self, x: Array) -> Array:
        """A view of the (N, H, W, C) input without its border."""
        _, height, width, _ = x.shape
        return x[:, self.before : height - self.after, self.before : width - self.after]

    def backward(self, grad: Array, x: Array) -> Array:
        """The gradient for `x`. It is 0 in the removed border."""
        return crop_padded(grad, -self.before, -self.before, x.shape[1], x.shape[2])


@dataclass(frozen=True)
class Residual:
    """`relu(branch(x) + shortcut(x))`. An empty shortcut passes `x` on unchanged."""

    branch: tuple["Layer", ...]
    shortcut: tuple["Layer", ...] = ()


type Layer = Conv | Pool | LRN | Residual | CustomLayer


def forward(layers: Sequence[Layer], weights: Mapping[str, Array], x: Array, operations: Any = nn) -> Array:
    """The (N, H, W, C) input after all the layers. `fast.forward` is a faster form with the same result.

    `operations` is `nn`, or any object that has the functions `conv2d`, `relu`, `max_pool` and `lrn`.
    """
    for layer in layers:
        match layer:
            case CustomLayer():
                x = apply_custom_layer(layer, x)
            case Conv(name):
                weight, bias = weights[f"{name}/weight"], weights[f"{name}/bias"]
                x = operations.conv2d(x, weight, bias, layer.stride, layer.pad, layer.groups)
                if layer.relu:
                    x = operations.relu(x)
            case Pool(kernel, stride, pad):
                x = operations.max_pool(x, kernel, stride, pad)
            case LRN():
                x = operations.lrn(x)
            case Residual(branch, shortcut):
                total = forward(branch, weights, x, operations) + forward(shortcut, weights, x, operations)
                x = operations.relu(total)
            case _:
                raise make_unknown_layer_error(layer)
    return x


def apply_custom_layer(layer: CustomLayer, x: Array) -> Array:
    """`layer.forward(x)` in the dtype of `x`."""
    out = layer.forward(x)
    if getattr(out, "ndim", None) != 4:
        actual = getattr(out, "shape", type(out).__name__)
        raise MfcError(f"{type(layer).__name__}.forward must return an (N, rows, columns, C) array, got {actual}")
    return out if out.dtype == x.dtype else out.astype(x.dtype)


def make_unknown_layer_error(layer: object) -> MfcError:
    """The error for an item in a list of layers that is not a layer."""
    return MfcError(f"{layer!r} is not a layer; expected a Conv, Pool, LRN or Residual, or an object with forward(x)")


def get_operation_names(layers: Sequence[Layer]) -> frozenset[str]:
    """The names of the functions that `forward` calls for these layers."""
    names: set[str] = set()
    for layer in layers:
        match layer:
            case CustomLayer():
                pass
            case Conv():
                names |= {"conv2d", "relu"} if layer.relu else {"conv2d"}
            case Pool():
                names.add("max_pool")
            case LRN():
                names.add("lrn")
            case Residual(branch, shortcut):
                names |= {"relu"} | get_operation_names((*branch, *shortcut))
            case _:
                raise make_unknown_layer_error(layer)
    return frozenset(names)


def iter_convolutions(layers: Sequence[Layer]) -> Iterator[Conv]:
    """Every convolution, in the order in which they run."""
    for layer in layers:
        if isinstance(layer, Conv):
            yield layer
        elif isinstance(layer, Residual):
            yield from iter_convolutions((*layer.branch, *layer.shortcut))


def get_kernel_shapes(layers: Sequence[Layer]) -> dict[str, tuple[int, ...]]:
    """The shape of each convolution's kernel, by the layer's name."""
    return {conv.name: conv.weight_shape for conv in iter_convolutions(layers)}


def add_bias_shapes(kernels: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """From layers' names and their weights' shapes, the name and shape of each array."""
    biases = {f"{name}/bias": shape[-1:] for name, shape in kernels.items()}
    return {f"{name}/weight": shape for name, shape in kernels.items()} | biases
