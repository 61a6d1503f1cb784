"""DINOv2-small (Oquab et al., 2024), a vision transformer (Dosovitskiy et al., 2021).

Each patch of 14x14 pixels becomes one token: a vector of 384 numbers. Each block first lets every token read from all
the others (attention), and then changes each token by itself (two fc layers).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of
from mfc_np.backbones.base import Architecture, Shapes
from mfc_np.backbones.fast import transformer
from mfc_np.backbones.layers import add_bias_shapes
from mfc_np.backbones.pretrained import PretrainedWeights
from mfc_np.backbones.weight_import import IMAGENET_MEAN, IMAGENET_STD, from_channels_first


@dataclass(frozen=True)
class Transformer(Architecture):
    """A vision transformer whose patches have `stride` x `stride` pixels."""

    width: int
    """The number of channels of a token."""
    head_count: int
    block_count: int
    intermediate_block: int
    """The intermediate map is the output of this block, counted from 1."""
    position_grid_size: int
    """The position embeddings were learned for this many rows and columns of patches."""

    one_pass: ClassVar[bool] = True

    @property
    def operation_names(self) -> frozenset[str]:
        return frozenset({"conv2d", "linear", "attention", "layer_norm", "gelu"})

    def forward(self, weights: Mapping[str, Array], x: Array, operations: Any = nn) -> tuple[Array, Array]:
        patches = operations.conv2d(x, weights["patches/weight"], weights["patches/bias"], self.stride, 0, 1)
        _, rows, columns, _ = patches.shape
        patches = patches + nn.resize_bicubic(weights["positions"], rows, columns)

        def to_feature_map(tokens: Array) -> Array:
            normalized = operations.layer_norm(tokens, weights["norm/gain"], weights["norm/bias"])
            return normalized[1:].reshape(rows, columns, self.width)  # without the class token

        xp = module_of(x)
        final_maps, intermediate_maps = [], []
        for image in patches:
            tokens = xp.concatenate([weights["class_token"], image.reshape(rows * columns, self.width)])
            for block_number in range(1, self.block_count + 1):
                tokens = self.run_block(f"block{block_number}", weights, tokens, operations)
                if block_number == self.intermediate_block:
                    intermediate_maps.append(to_feature_map(tokens))
            final_maps.append(to_feature_map(tokens))
        return xp.stack(final_maps), xp.stack(intermediate_maps)

    def run_block(self, name: str, weights: Mapping[str, Array], tokens: Array, operations: Any = nn) -> Array:
        """The (T, width) tokens after the block with this name, such as "block1"."""

        def linear(layer: str, x: Array) -> Array:
            return operations.linear(x, weights[f"{name}.{layer}/weight"], weights[f"{name}.{layer}/bias"])

        def layer_norm(layer: str, x: Array) -> Array:
            return operations.layer_norm(x, weights[f"{name}.{layer}/gain"], weights[f"{name}.{layer}/bias"])

        x = layer_norm("norm1", tokens)
        x = operations.attention(linear("query", x), linear("key", x), linear("value", x), self.head_count)
        tokens = tokens + linear("output", x)

        x = layer_norm("norm2", tokens)
        x = operations.gelu(linear("fc1", x))
        return tokens + linear("fc2", x)

    def passthrough(self, final_map: Array, intermediate_map: Array) -> Array:
        return module_of(final_map).concatenate([final_map, intermediate_map], axis=3)

    def count_channels(self, passthrough: bool = False) -> int:
        return 2 * self.width if passthrough else self.width

    def get_weight_shapes(self, fc: bool) -> Shapes:
        width = self.width
        matrices: Shapes = {"patches": (self.stride, self.stride, 3, width)}
        norms = ["norm"]
        for block_number in range(1, self.block_count + 1):
            for layer in ("query", "key", "value", "output"):
                matrices[f"block{block_number}.{layer}"] = (width, width)
            matrices[f"block{block_number}.fc1"] = (width, 4 * width)
            matrices[f"block{block_number}.fc2"] = (4 * width, width)
            norms += [f"block{block_number}.norm1", f"block{block_number}.norm2"]
        shapes = add_bias_shapes(matrices)
        shapes |= {f"{norm}/{part}": (width,) for norm in norms for part in ("gain", "bias")}
        return shapes | {
            "class_token": (1, width),
            "positions": (self.position_grid_size, self.position_grid_size, width),
        }

    def estimate_peak_bytes(self, pixel_count: int, on_gpu: bool) -> int:
        """A GPU holds the attention scores of all pairs of tokens at once. A CPU holds only some."""
        tokens = 1 + pixel_count // self.stride**2
        scores = 2 * self.head_count * tokens if on_gpu else 2 * transformer.MAX_SHARD_TOKENS
        return 4 * tokens * (32 * self.width + scores)

    def prepare_weights(self, weights: Arrays) -> Arrays:
        return transformer.prepare_weights(weights, self.block_count, self.head_count)

    def fast_forward(self, prepared_weights: Arrays, inputs: Sequence[Array]) -> list[tuple[Array, Array]]:
        return transformer.forward(prepared_weights, inputs, self.block_count, self.head_count, self.intermediate_block)

    def import_weights(self, tensors: Mapping[str, Array]) -> Arrays:
        """The arrays of the backbone's file, from the names of Hugging Face's `Dinov2Model`.

        DINOv2 multiplies the output of each half of a block by a learned "layer scale". That is folded into the
        weights of the layer before it. The class token's position embedding is added to the class token.
        """
        tensors = {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}
        weights: Arrays = {}

        def add_linear(name: str, published_name: str, scale: Array | float = 1.0) -> None:
            weights[f"{name}/weight"] = from_channels_first(tensors[f"{published_name}.weight"]) * scale
            weights[f"{name}/bias"] = tensors[f"{published_name}.bias"] * scale

        def add_norm(name: str, published_name: str) -> None:
            weights[f"{name}/gain"] = tensors[f"{published_name}.weight"]
            weights[f"{name}/bias"] = tensors[f"{published_name}.bias"]

        add_linear("patches", "embeddings.patch_embeddings.projection")
        weights["patches/weight"] /= IMAGENET_STD[:, None]
        positions = tensors["embeddings.position_embeddings"][0]
        grid_size = math.isqrt(len(positions) - 1)
        weights["positions"] = positions[1:].reshape(grid_size, grid_size, -1)
        weights["class_token"] = tensors["embeddings.cls_token"][0] + positions[:1]
        for index in range(self.block_count):
            block_name, published_name = f"block{index + 1}", f"encoder.layer.{index}"
            add_norm(f"{block_name}.norm1", f"{published_name}.norm1")
            for layer in ("query", "key", "value"):
                add_linear(f"{block_name}.{layer}", f"{published_name}.attention.attention.{layer}")
            add_linear(
                f"{block_name}.output",
                f"{published_name}.attention.output.dense",
                tensors[f"{published_name}.layer_scale1.lambda1"],
            )
            add_norm(f"{block_name}.norm2", f"{published_name}.norm2")
            add_linear(f"{block_name}.fc1", f"{published_name}.mlp.fc1")
            add_linear(
                f"{block_name}.fc2", f"{published_name}.mlp.fc2", tensors[f"{published_name}.layer_scale2.lambda1"]
            )
        add_norm("norm", "layernorm")
        return weights


DINOV2 = Transformer(
    "dinov2",
    width=384,
    head_count=6,
    block_count=12,
    intermediate_block=8,
    position_grid_size=37,
    stride=14,
    blob=6,
    input_size=84,
    mean=IMAGENET_MEAN,
    pretrained=PretrainedWeights(
        "facebook/dinov2-small",
        "model.safetensors",
        megabytes=88,
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    ),
)
