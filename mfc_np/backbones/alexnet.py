"""AlexNet (Krizhevsky, Sutskever and Hinton, 2012), the paper's backbone, as Caffe trained it."""

from collections.abc import Mapping

from mfc_np.arrays import Array
from mfc_np.backbones.convolutional import ConvNet
from mfc_np.backbones.layers import LRN, Conv, Pool, iter_convolutions
from mfc_np.backbones.pretrained import PretrainedWeights
from mfc_np.backbones.weight_import import WeightPairs


class AlexNet(ConvNet):
    def read_weight_pairs(self, tensors: Mapping[str, Array]) -> WeightPairs:
        """Each layer's weight and bias, from Caffe's names: `conv1_w` and `conv1_b`."""
        names = [conv.name for conv in iter_convolutions(self.layers)]
        if "fc6_w" in tensors:
            names += ["fc6", "fc7", "fc8"]
        return [(tensors[f"{name}_w"], tensors[f"{name}_b"]) for name in names]

    def convert_first_kernel(self, kernel: Array) -> Array:
        """The kernel for RGB images. Caffe's reads BGR values of 0 to 255."""
        return kernel[:, ::-1]


ALEXNET = AlexNet(
    "alexnet",
    body=(
        Conv("conv1", 3, 96, kernel=11, stride=4),
        LRN(),
        Pool(3, 2),
        Conv("conv2", 96, 256, kernel=5, pad=2, groups=2),
        LRN(),
        Pool(3, 2),
        Conv("conv3", 256, 384, kernel=3, pad=1),
        Conv("conv4", 384, 384, kernel=3, pad=1, groups=2),
    ),
    top=(Conv("conv5", 384, 256, kernel=3, pad=1, groups=2), Pool(3, 2)),
    blob=6,
    input_size=227,
    mean=(122.679, 116.669, 104.007),
    fc_widths=(4096, 4096, 1000),
    pretrained=PretrainedWeights(
        "onnxmodelzoo/legacy_models",
        "validated/vision/classification/alexnet/model/bvlcalexnet-12.onnx",
        megabytes=244,
        sha256="6b0da9510f27f234ee96a85dc3809dd210150fdefad87f6850f9788513216945",
        revision="main",
    ),
)
