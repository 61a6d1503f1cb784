"""The backbones' layers in PyTorch, as a competent user would write them."""

import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mfc_np.arrays import to_host
from mfc_np.backbones.layers import LRN, Conv, Crop, Pool, Residual, make_unknown_layer_error
from mfc_np.nn.norms import LAYER_NORM_EPSILON


def to_tensor(array):
    """A tensor that shares the array's memory if it can. No peer writes to it, so a read-only array is fine."""
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(np.ascontiguousarray(to_host(array)))


def build_linear(weight, bias):
    """An `nn.Linear` for our (inputs, outputs) weight."""
    layer = nn.Linear(*weight.shape, device="meta")
    layer.weight = nn.Parameter(to_tensor(weight).T.contiguous())
    layer.bias = nn.Parameter(to_tensor(bias))
    return layer


def build_convolution(layer: Conv, weights):
    conv = nn.Conv2d(
        layer.in_channels, layer.out_channels, layer.kernel, layer.stride, layer.pad, 1, layer.groups, device="meta"
    )
    conv.weight = nn.Parameter(to_tensor(weights[f"{layer.name}/weight"].transpose(3, 2, 0, 1)))
    conv.bias = nn.Parameter(to_tensor(weights[f"{layer.name}/bias"]))
    return conv


class ResidualBlock(nn.Module):
    def __init__(self, branch, shortcut):
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x)).relu_()


class Normalization(nn.Module):
    """LRN. PyTorch's own is several times slower than this 1x1 convolution, and it exports to ONNX as its parts."""

    def __init__(self, channels):
        super().__init__()
        is_neighbor = (torch.arange(channels)[:, None] - torch.arange(channels)).abs() <= 2
        self.register_buffer("band", (is_neighbor * 1e-4 / 5)[:, :, None, None])
        self.register_buffer("one", torch.ones(channels))

    def forward(self, x):
        root = functional.conv2d(x * x, self.band, self.one).sqrt()
        return x / (root * root.sqrt())


def build_sequential(layers, weights):
    modules, channels = [], 3
    for layer in layers:
        match layer:
            case Conv(out_channels=channels):
                modules.append(build_convolution(layer, weights))
                if layer.relu:
                    modules.append(nn.ReLU(inplace=True))
            case Pool(kernel, stride, pad):
                modules.append(nn.MaxPool2d(kernel, stride, pad))
            case LRN():
                modules.append(Normalization(channels))
            case Crop(before, after):
                modules.append(nn.ZeroPad2d((-before, -after, -before, -after)))  # a negative padding crops
            case Residual(branch, shortcut):
                modules.append(ResidualBlock(build_sequential(branch, weights), build_sequential(shortcut, weights)))
            case _:
                raise make_unknown_layer_error(layer)
    return nn.Sequential(*modules)


class ConvTrunk(nn.Module):
    """From (N, 3, H, W) images to (N, cells, C)."""

    def __init__(self, backbone, weights, passthrough: bool):
        super().__init__()
        self.body, self.top = build_sequential(backbone.body, weights), build_sequential(backbone.top, weights)
        self.passthrough = passthrough

    def forward(self, x):
        intermediate_map = self.body(x)
        maps = self.top(intermediate_map)
        if self.passthrough:
            rows, columns = maps.shape[2:]
            phases = (intermediate_map[:, :, y : 2 * rows : 2, x : 2 * columns : 2] for y in (0, 1) for x in (0, 1))
            maps = torch.cat([maps, *phases], 1)
        return maps.permute(0, 2, 3, 1).flatten(1, 2)


def build_layer_norm(name: str, weights):
    norm = nn.LayerNorm(len(weights[f"{name}/gain"]), LAYER_NORM_EPSILON)
    norm.weight, norm.bias = (nn.Parameter(to_tensor(weights[f"{name}/{part}"])) for part in ("gain", "bias"))
    return norm


def attention(qkv, head_count: int):
    """PyTorch's fused attention of (N, T, 3 * width) queries, keys and values."""
    batch_size, token_count, _ = qkv.shape
    query, key, value = qkv.reshape(batch_size, token_count, 3, head_count, -1).permute(2, 0, 3, 1, 4).unbind()
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class RuntimeAttention(torch.autograd.Function):
    """`attention`, exported as ONNX Runtime's own fused operator."""

    @staticmethod
    def forward(context, qkv, head_count):
        return attention(qkv, head_count)

    @staticmethod
    def symbolic(graph, qkv, head_count):
        query, key, value = graph.op("Split", qkv, axis_i=2, num_outputs_i=3, outputs=3)
        out = graph.op("com.microsoft::MultiHeadAttention", query, key, value, num_heads_i=head_count)
        batch_size, token_count, qkv_width = qkv.type().sizes()
        return out.setType(qkv.type().with_sizes([batch_size, token_count, qkv_width // 3]))


class TransformerBlock(nn.Module):
    def __init__(self, name: str, weights, head_count: int):
        super().__init__()
        names = [f"{name}.{layer}" for layer in ("query", "key", "value")]
        self.qkv = build_linear(*(np.hstack([weights[f"{n}/{part}"] for n in names]) for part in ("weight", "bias")))
        self.output, self.fc1, self.fc2 = (
            build_linear(weights[f"{name}.{layer}/weight"], weights[f"{name}.{layer}/bias"])
            for layer in ("output", "fc1", "fc2")
        )
        self.norm1, self.norm2 = build_layer_norm(f"{name}.norm1", weights), build_layer_norm(f"{name}.norm2", weights)
        self.head_count, self.attention = head_count, attention

    def forward(self, x):
        x = x + self.output(self.attention(self.qkv(self.norm1(x)), self.head_count))
        return x + self.fc2(functional.gelu(self.fc1(self.norm2(x))))


class TransformerTrunk(nn.Module):
    """From (N, 3, H, W) images to (N, cells, C). The position embeddings are resized once, before any timing."""

    def __init__(self, backbone, weights, passthrough: bool, map_size):
        super().__init__()
        self.patches = build_convolution(Conv("patches", 3, backbone.width, backbone.stride, backbone.stride), weights)
        blocks = [TransformerBlock(f"block{n + 1}", weights, backbone.head_count) for n in range(backbone.block_count)]
        self.body = nn.Sequential(*blocks[: backbone.intermediate_block])
        self.top = nn.Sequential(*blocks[backbone.intermediate_block :])
        self.norm, self.passthrough = build_layer_norm("norm", weights), passthrough
        grid = to_tensor(weights["positions"]).permute(2, 0, 1)[None]
        resized = functional.interpolate(grid, map_size, mode="bicubic")
        self.register_buffer("positions", resized.flatten(2).transpose(1, 2).contiguous())
        self.register_buffer("class_token", to_tensor(weights["class_token"]))

    def forward(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        intermediate_map = self.body(torch.cat([self.class_token.expand(len(x), 1, -1), patches], 1))
        final_map = self.norm(self.top(intermediate_map)[:, 1:])
        return torch.cat([final_map, self.norm(intermediate_map[:, 1:])], 2) if self.passthrough else final_map
