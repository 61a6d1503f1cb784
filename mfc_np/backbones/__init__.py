"""Pretrained trunks: their architectures, their weight files, and `Trunk`, which runs them."""

from mfc_np.backbones.architectures import ARCHITECTURES, architecture, register_architecture
from mfc_np.backbones.base import Architecture
from mfc_np.backbones.convolutional import ConvNet
from mfc_np.backbones.files import convert, get_backbone_path, save
from mfc_np.backbones.trunk import Trunk, load

__all__ = [
    "ARCHITECTURES",
    "Architecture",
    "ConvNet",
    "Trunk",
    "architecture",
    "convert",
    "get_backbone_path",
    "load",
    "register_architecture",
    "save",
]
