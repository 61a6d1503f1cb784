"""The registry of backbones, and the validation of a user's backbone."""

import re
from dataclasses import replace

import numpy as np

from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.backbones.base import Architecture
from mfc_np.backbones.convolutional import ConvNet
from mfc_np.backbones.dinov2 import DINOV2
from mfc_np.backbones.resnet import RESNET18, RESNET18_LAYER3, RESNET50
from mfc_np.backbones.stride8 import RESNET18_DINOV2, RESNET18_STRIDE8
from mfc_np.backbones.vgg import VGG16
from mfc_np.errors import MfcError

BUILT_IN = (ALEXNET, RESNET18, RESNET18_LAYER3, RESNET18_STRIDE8, RESNET18_DINOV2, RESNET50, VGG16, DINOV2)
ARCHITECTURES: dict[str, Architecture] = {backbone.name: backbone for backbone in BUILT_IN}

NAME_PATTERN = re.compile(r"\w[\w.+-]{0,63}")
"""A backbone's name is also the name of its file and of its directory of cached features."""


def architecture(name: str) -> Architecture:
    """The registered backbone with this name."""
    if name not in ARCHITECTURES:
        raise MfcError(
            f"backbone {name!r} is not registered; the registered backbones are {', '.join(ARCHITECTURES)}. "
            "To use your own, first call mfc_np.backbones.register_architecture(...): see docs/backbones.md"
        )
    return ARCHITECTURES[name]


def register_architecture(backbone: Architecture) -> None:
    """Make `backbone` available under its name, to `backbones.load`, to training and to model files.

    A modified copy of a built-in backbone reads that backbone's weight file. Registering a name again replaces it.
    """
    if not isinstance(backbone, Architecture):
        raise MfcError(f"backbone must be an Architecture, such as a ConvNet, got {backbone!r}")
    if not NAME_PATTERN.fullmatch(backbone.name):
        raise MfcError(
            f"a backbone's name must be at most 64 letters, digits, '_', '.', '+' or '-', got {backbone.name!r}"
        )
    if backbone.name.lower() in ("none", *(built_in.name for built_in in BUILT_IN)):
        raise MfcError(f"the backbone name {backbone.name!r} is reserved; use replace(backbone, name='my-name')")

    names = (backbone.weights_from,) if isinstance(backbone.weights_from, str) else backbone.weights_from
    sources = [architecture(name) for name in names]
    sources = sources or [other for other in BUILT_IN if other.pretrained and other.pretrained == backbone.pretrained]
    backbone = replace(backbone, weights_from=tuple(name for source in sources for name in source.file_names))
    if sources:
        _validate_weight_shapes(backbone, sources)
    _validate_geometry(backbone)
    ARCHITECTURES[backbone.name] = backbone


def _validate_weight_shapes(backbone: Architecture, sources: list[Architecture]) -> None:
    """Refuse a backbone that needs an array which the `sources` do not have."""
    available_shapes = {name: shape for source in sources for name, shape in source.get_weight_shapes(False).items()}
    for name, shape in backbone.get_weight_shapes(fc=False).items():
        if available_shapes.get(name) != shape:
            raise MfcError(
                f"{backbone.name} needs {name} of shape {shape}, which {' and '.join(backbone.weights_from)} does not "
                "have; register it with pretrained=None and weights_from=(), and write its weights with backbones.save"
            )


def _validate_geometry(backbone: Architecture) -> None:
    """Run the plain forward pass on zeros, and refuse maps whose shapes are not the declared ones.

    With another stride or border than the declared one, every box would be misplaced without any error.
    """
    weights = {name: np.zeros(shape, np.float32) for name, shape in backbone.get_weight_shapes(fc=False).items()}
    height, width = backbone.input_size, backbone.input_size + 2 * backbone.stride
    final_map, intermediate_map = backbone.forward(weights, np.zeros((1, height, width, 3), np.float32))
    expected_shape = (1, backbone.blob, backbone.blob + 2, backbone.count_channels())
    if final_map.shape != expected_shape:
        raise MfcError(
            f"{backbone.name} gives a map of shape {final_map.shape} for {width} x {height} pixels, expected "
            f"{expected_shape} from its channels, stride={backbone.stride}, blob={backbone.blob}, input_size={height}"
        )
    extra_rows = intermediate_map.shape[1] - 2 * backbone.blob
    if isinstance(backbone, ConvNet) and not 0 <= extra_rows <= 2:
        raise MfcError(
            f"{backbone.name}'s top must halve the rows and columns, but it turns a map of shape "
            f"{intermediate_map.shape} into one of shape {final_map.shape}"
        )
