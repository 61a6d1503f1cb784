"""ResNet-18 and ResNet-50 (He, Zhang, Ren and Sun, 2016), with timm's weights."""

from collections.abc import Mapping

import numpy as np

from mfc_np.arrays import Array
from mfc_np.backbones.convolutional import ConvNet
from mfc_np.backbones.layers import Conv, Crop, Layer, Pool, Residual, iter_convolutions
from mfc_np.backbones.pretrained import PretrainedWeights
from mfc_np.backbones.weight_import import BATCH_NORM_EPSILON, IMAGENET_MEAN, WeightPairs, fold_batch_norm


class ResNet(ConvNet):
    def read_weight_pairs(self, tensors: Mapping[str, Array]) -> WeightPairs:
        """Each convolution's weight and bias, from timm's names, with its batch norm folded in."""
        pairs = []
        for conv in iter_convolutions(self.layers):
            weight = tensors[f"{conv.name}.weight"]
            bias = np.zeros(len(weight), np.float32)
            norm = conv.name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            statistics = [tensors[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")]
            pairs.append(fold_batch_norm(weight, bias, statistics, BATCH_NORM_EPSILON))
        return pairs


def _build_block(name: str, in_channels: int, width: int, stride: int, bottleneck: bool) -> Residual:
    branch: tuple[Conv, ...]
    if bottleneck:
        branch = (
            Conv(f"{name}.conv1", in_channels, width, kernel=1),
            Conv(f"{name}.conv2", width, width, kernel=3, stride=stride, pad=1),
            Conv(f"{name}.conv3", width, 4 * width, kernel=1, relu=False),
        )
    else:
        branch = (
            Conv(f"{name}.conv1", in_channels, width, kernel=3, stride=stride, pad=1),
            Conv(f"{name}.conv2", width, width, kernel=3, pad=1, relu=False),
        )
    out_channels = branch[-1].out_channels
    if in_channels == out_channels:
        return Residual(branch)
    shortcut = Conv(f"{name}.downsample.0", in_channels, out_channels, kernel=1, stride=stride, relu=False)
    return Residual(branch, (shortcut,))


def _build_resnet(
    name: str, depths: tuple[int, int, int, int], bottleneck: bool, pretrained: PretrainedWeights
) -> ResNet:
    layers: list[Layer] = [Conv("conv1", 3, 64, kernel=7, stride=2, pad=3), Pool(3, 2, pad=1)]
    channels = 64
    for stage, depth in enumerate(depths):
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            block = _build_block(f"layer{stage + 1}.{index}", channels, 64 * 2**stage, stride, bottleneck)
            layers.append(block)
            channels = 64 * 2**stage * (4 if bottleneck else 1)
    body = tuple(layers[: -depths[-1]])
    top = tuple(layers[-depths[-1] :])
    return ResNet(name, body, top, blob=6, input_size=192, mean=IMAGENET_MEAN, pretrained=pretrained)


RESNET18 = _build_resnet(
    "resnet18",
    depths=(2, 2, 2, 2),
    bottleneck=False,
    pretrained=PretrainedWeights(
        "timm/resnet18.a1_in1k",
        "model.safetensors",
        megabytes=47,
        sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
    ),
)

RESNET18_LAYER3 = ResNet(
    "resnet18-layer3",
    # A padded convolution rounds its output size up, and AlexNet's conv1 rounds it down.
    # Without the last two pixels, the map sizes are equal for every canvas size.
    body=(Crop(0, 2), *RESNET18.body, Crop(1, 1)),
    top=(Pool(3, 2),),
    blob=6,
    input_size=227,
    mean=IMAGENET_MEAN,
    weights_from=("resnet18",),
)
"""ResNet-18 up to `layer3`, cropped, then AlexNet's pool5. Its maps have AlexNet's sizes and 256 channels."""

RESNET50 = _build_resnet(
    "resnet50",
    depths=(3, 4, 6, 3),
    bottleneck=True,
    pretrained=PretrainedWeights(
        "timm/resnet50.a1_in1k",
        "model.safetensors",
        megabytes=102,
        sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        revision="767268603ca0cb0bfe326fa87277f19c419566ef",
    ),
)
