"""Reading published weights (.onnx, .safetensors, .npz), and the changes that every importer makes to them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mfc_np.arrays import Array

IMAGENET_MEAN = (255 * 0.485, 255 * 0.456, 255 * 0.406)
IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)
BATCH_NORM_EPSILON = 1e-5

type WeightPairs = list[tuple[Array, Array]]
"""A weight, with its outputs first, and a bias for each layer in order: the convolutions, then any fc layers."""


def read_tensors(path: Path) -> Mapping[str, Array]:
    """The named arrays of a .npz or .safetensors file."""
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    from safetensors.numpy import load_file

    return load_file(path)


def read_onnx_pairs(path: Path) -> WeightPairs:
    """The layers of a convolutional network. Exporters use different names, so this follows the nodes in order."""
    import onnx

    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    initializers = {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for tensor in graph.initializer
        if tensor.data_location != onnx.TensorProto.EXTERNAL
    }
    pairs: WeightPairs = []
    for node in graph.node:
        options = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type in ("Conv", "Gemm"):
            weight = initializers[node.input[1]]
            if node.op_type == "Gemm" and not options.get("transB"):
                weight = weight.T
            bias = initializers[node.input[2]] if node.input[2:] else np.zeros(len(weight), np.float32)
            pairs.append((weight, bias))
        elif node.op_type == "BatchNormalization":
            statistics = [initializers[name] for name in node.input[1:]]
            pairs[-1] = fold_batch_norm(*pairs[-1], statistics, options.get("epsilon", BATCH_NORM_EPSILON))
    return pairs


def fold_batch_norm(weight: Array, bias: Array, statistics: Sequence[Array], epsilon: float) -> tuple[Array, Array]:
    """The (out, in, kh, kw) kernel and the bias of one convolution that equals a convolution and its batch norm.

    This is possible because a frozen batch norm only scales and shifts each output channel.
    """
    gain, shift, mean, variance = (np.asarray(part, np.float32) for part in statistics)
    scale = gain / np.sqrt(variance + epsilon)
    return weight * scale[:, None, None, None], (bias - mean) * scale + shift


def from_channels_first(weight: Array) -> Array:
    """A published (out, in, kh, kw) kernel as (kh, kw, in, out), or an (out, in) weight as (in, out), in float32."""
    weight = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
    return np.ascontiguousarray(weight, np.float32)
