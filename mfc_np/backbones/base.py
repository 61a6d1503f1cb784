"""The interface of a backbone: its geometry, its weights' shapes, its forward pass and its weight import."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mfc_np import nn
from mfc_np.arrays import Array, Arrays
from mfc_np.backbones.pretrained import PretrainedWeights
from mfc_np.errors import MfcError

type Shapes = dict[str, tuple[int, ...]]

SIGNATURE_WIDTH = 64


@dataclass(frozen=True)
class Architecture(ABC):
    """A backbone without its weights. A new one is a `ConvNet` or a subclass: see `register_architecture`."""

    name: str
    stride: int = field(kw_only=True)
    """Pixels from one cell of the final map to the next."""
    blob: int = field(kw_only=True)
    """The height and width, in cells, of the map of an image of `input_size` x `input_size` pixels."""
    input_size: int = field(kw_only=True)
    mean: tuple[float, float, float] = field(kw_only=True)
    """What is subtracted from RGB values of 0 to 255. Any scaling is folded into the first layer's weights."""
    fc_widths: tuple[int, ...] = field(default=(), kw_only=True)
    """The widths of the pretrained fc6, fc7 and fc8, if it has them."""
    pretrained: PretrainedWeights | None = field(default=None, kw_only=True, repr=False)
    """Where the pretrained weights are published."""
    weights_from: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of other backbones, whose files contain this one's arrays. If empty, it has a separate file."""

    one_pass: ClassVar[bool] = False
    """True if the backbone runs once for an image, and not once for each level of an image pyramid."""
    dense: ClassVar[bool] = False
    """True if its heads are trained on every window of a map, and not on a sample of windows."""
    max_image_size: ClassVar[int] = 1400
    """The maximum `image_size` of a one-pass backbone. A transformer's time grows with the square of the pixels."""

    def validate_image_size(self, image_size: int | None) -> None:
        """Raise an `MfcError` if `image_size` is above this backbone's maximum."""
        if image_size is not None and image_size > self.max_image_size:
            raise MfcError(f"image_size must be at most {self.max_image_size} on {self.name}, got {image_size}")

    @property
    def file_names(self) -> tuple[str, ...]:
        """The names of the backbone files that hold the weights, without `.h5`."""
        return self.weights_from or (self.name,)

    @property
    def has_transformer(self) -> bool:
        """Whether a transformer computes the final map."""
        return "attention" in self.operation_names

    @property
    def extra(self) -> int:
        """The pixels that unpadded layers remove: a map of n cells needs `stride * n + extra` pixels."""
        return self.input_size - self.stride * self.blob

    @property
    def mean_color(self) -> tuple[int, ...]:
        """The colour of padding. Preprocessing turns it into zero."""
        return tuple(round(value) for value in self.mean)

    def count_cells(self, canvas_size: int) -> int:
        """The final map's cells along an axis on which the canvas has `canvas_size` pixels."""
        return (canvas_size - self.extra) // self.stride

    @abstractmethod
    def count_channels(self, passthrough: bool = False) -> int:
        """The number of channels of the final map, or of the result of `passthrough`."""

    @abstractmethod
    def get_weight_shapes(self, fc: bool) -> Shapes:
        """The name and shape of each array in the backbone's file, with or without the fc layers."""

    @property
    @abstractmethod
    def operation_names(self) -> frozenset[str]:
        """The names of the `nn` functions that `forward` calls."""

    @abstractmethod
    def forward(self, weights: Mapping[str, Array], x: Array, operations: Any = nn) -> tuple[Array, Array]:
        """The final map and an intermediate one for preprocessed (N, H, W, 3) images. This is the plain form.

        `operations` is `nn`, or any object that has functions with the same names and arguments.
        """

    @abstractmethod
    def passthrough(self, final_map: Array, intermediate_map: Array) -> Array:
        """The (N, rows, columns, C) map that has the final map's channels, and then the intermediate map's.

        The final map classifies an object. The intermediate map locates its edges more exactly.
        """

    @property
    def has_backward(self) -> bool:
        """Whether `backward` is available."""
        return False

    def backward(
        self, weights: Mapping[str, Array], x: Array, grad_map: Array, with_passthrough: bool = False
    ) -> tuple[Array, Arrays]:
        """The gradients for the preprocessed (N, H, W, 3) images `x` and for the weights.

        `grad_map` is the gradient for the final map or, `with_passthrough`, for the result of `passthrough`.
        Preprocessing only subtracts the mean, so the gradient for `x` is also the gradient for the pixels.
        """
        raise MfcError(f"{self.name} has no backward pass; use a convolutional backbone such as resnet18")

    def import_weights(self, tensors: Mapping[str, Array]) -> Arrays:
        """The arrays of the backbone's file, from those of a published file. By default they need no change."""
        return dict(tensors)

    @property
    def fine_stride(self) -> int:
        """Pixels from one cell of `to_fine_map` to the next."""
        return self.stride

    @property
    def fine_channels(self) -> int:
        """The number of channels of `to_fine_map`."""
        return self.count_channels(passthrough=True)

    def to_fine_map(self, maps: Array) -> Array:
        """The result of `passthrough`, rearranged to the resolution of the intermediate map."""
        return maps

    def estimate_peak_bytes(self, pixel_count: int, on_gpu: bool) -> int:
        """An upper estimate of the memory that `fast_forward` needs for one image.

        `pixel_count` is the size of the image's largest canvas. Any smaller levels are included.
        """
        return 600 * pixel_count

    def prepare_weights(self, weights: Arrays) -> Arrays:
        """The weights in the form that `fast_forward` uses."""
        return weights

    def fast_forward(self, prepared_weights: Arrays, inputs: Sequence[Array]) -> list[tuple[Array, Array]]:
        """The result of `forward` for each input. A backbone may replace this with a faster form."""
        return [self.forward(prepared_weights, x) for x in inputs]

    def get_signature_names(self) -> list[str]:
        """The arrays whose first values a model file stores, to recognise the weights that it was trained on."""
        shapes = self.get_weight_shapes(fc=False)
        return [name for name in shapes if name.endswith("/weight") and math.prod(shapes[name]) >= SIGNATURE_WIDTH]
