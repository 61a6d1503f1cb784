"""VGG16 (Simonyan and Zisserman, 2015), with torchvision's weights as timm publishes them."""

from collections.abc import Mapping

from mfc_np.arrays import Array
from mfc_np.backbones.convolutional import ConvNet
from mfc_np.backbones.layers import Conv, Layer, Pool
from mfc_np.backbones.pretrained import PretrainedWeights
from mfc_np.backbones.weight_import import IMAGENET_MEAN, WeightPairs


class VGG(ConvNet):
    def read_weight_pairs(self, tensors: Mapping[str, Array]) -> WeightPairs:
        """Each layer's weight and bias. timm numbers the convolutions, their ReLUs and the pools in one sequence."""
        names = []
        module_index = 0
        for layer in self.layers:
            if isinstance(layer, Conv):
                names.append(f"features.{module_index}")
            module_index += 2 if isinstance(layer, Conv) else 1
        names += ["pre_logits.fc1", "pre_logits.fc2", "head.fc"]
        return [(tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in names]


def _build_layers() -> tuple[Layer, ...]:
    layers: list[Layer] = []
    channels = 3
    for stage, (width, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], start=1):
        for index in range(1, depth + 1):
            layers.append(Conv(f"conv{stage}_{index}", channels, width, kernel=3, pad=1))
            channels = width
        layers.append(Pool(2, 2))
    return tuple(layers)


VGG16 = VGG(
    "vgg16",
    body=_build_layers()[:-1],
    top=_build_layers()[-1:],
    blob=7,
    input_size=224,
    mean=IMAGENET_MEAN,
    fc_widths=(4096, 4096, 1000),
    pretrained=PretrainedWeights(
        "timm/vgg16.tv_in1k",
        "model.safetensors",
        megabytes=553,
        sha256="57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
        revision="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    ),
)
