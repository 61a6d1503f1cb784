"""COCO-trained DETR (Carion et al., 2020) as a peer detector, in PyTorch and in ONNX Runtime."""

import hashlib
import io
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

from mfc_np.arrays import Array
from mfc_np.errors import MfcError
from mfc_np.runtime.parallel import get_thread_count

REPOSITORY = "facebook/detr-resnet-50"

type Runner = Callable[[Array], Sequence[Array]]
"""From a normalised (H, W, 3) image to the (100, 92) logits and the (100, 4) boxes of DETR's queries."""


def get_key_mapping() -> dict[str, str]:
    """Return patterns that rename the checkpoint's timm ResNet to transformers' ResNet, so that timm is not needed."""
    mapping = {}
    for index, (old_name, new_name) in enumerate((("conv", "convolution"), ("bn", "normalization"))):
        mapping[rf"model\.{old_name}1\."] = f"model.embedder.embedder.{new_name}."
        for stage in range(4):
            old_block, new_block = rf"model\.layer{stage + 1}\.(\d+)\.", rf"model.encoder.stages.{stage}.layers.\1."
            mapping[rf"{old_block}downsample\.{index}\."] = f"{new_block}shortcut.{new_name}."
            for layer in range(3):
                mapping[rf"{old_block}{old_name}{layer + 1}\."] = f"{new_block}layer.{layer}.{new_name}."
    return mapping


def fold_batch_norms(network: torch.nn.Module) -> None:
    """Fold each frozen batch normalisation into its convolution, as our backbones do."""
    for layer in list(network.modules()):
        if hasattr(layer, "normalization"):
            convolution, norm = layer.convolution, layer.normalization
            convolution.weight, convolution.bias = torch.nn.utils.fuse_conv_bn_weights(
                convolution.weight, None, norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
            )
            layer.normalization = torch.nn.Identity()


class Network(torch.nn.Module):
    """The pretrained network, from a (1, 3, H, W) image to its queries' logits and boxes."""

    def __init__(self) -> None:
        super().__init__()
        config = DetrConfig.from_pretrained(REPOSITORY, backbone_config=ResNetConfig(out_features=["stage4"]))
        self.detr, loading_info = DetrForObjectDetection.from_pretrained(
            REPOSITORY, config=config, key_mapping=get_key_mapping(), output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise MfcError(f"{REPOSITORY} has no weights for {sorted(loading_info['missing_keys'])}")
        fold_batch_norms(self.detr)
        self.eval().requires_grad_(False).to(memory_format=torch.channels_last)
        self.classes = [config.id2label[index] for index in range(config.num_labels)]
        with Path(hf_hub_download(REPOSITORY, "model.safetensors")).open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        torch.set_num_threads(get_thread_count())

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.detr(image)
        return outputs.logits[0], outputs.pred_boxes[0]


def create_runners(network: Network) -> dict[str, Runner]:
    """Return a runner for each framework. ONNX Runtime gets a static graph for each input shape, on first use."""

    @torch.inference_mode()
    def run_torch(pixels: Array) -> list[Array]:
        return [output.numpy() for output in network(torch.from_numpy(pixels)[None].permute(0, 3, 1, 2))]

    @cache
    def create_session(shape: tuple[int, ...]) -> onnxruntime.InferenceSession:
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network, (torch.zeros(shape),), file, input_names=["image"], opset_version=20, dynamo=False
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = get_thread_count(), 3
        return onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])

    def run_onnx(pixels: Array) -> list[Array]:
        image = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])
        return create_session(image.shape).run(None, {"image": image})

    return {"PyTorch": run_torch, "ONNX Runtime": run_onnx}
