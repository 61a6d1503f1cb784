"""Backbone files. Pretrained weights are converted once into HDF5 in the cache, and are always loaded from there."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mfc_np.arrays import Array, Arrays, to_host
from mfc_np.backbones import pretrained
from mfc_np.backbones.architectures import architecture
from mfc_np.backbones.base import Architecture
from mfc_np.backbones.importers import import_weights
from mfc_np.errors import MfcError, describe_error
from mfc_np.nn.weights import freeze_array
from mfc_np.runtime import storage


def compute_weights_digest(backbone: Architecture, weights: Mapping[str, Array]) -> str:
    """The SHA-256 of the host arrays that the feature maps depend on, which are all except the fc layers."""
    digest = hashlib.sha256()
    for name in backbone.get_weight_shapes(fc=False):
        digest.update(np.ascontiguousarray(weights[name]).data)
    return digest.hexdigest()


def get_backbone_path(name: str) -> Path:
    """The backbone's weight file, or the first if it has several. The file may not exist yet."""
    return _find_file(architecture(name).file_names[0])


def _find_file(name: str) -> Path:
    """`name.h5` in the directory `MFC_BACKBONES` if it exists there, and else in the cache."""
    if setting := os.environ.get("MFC_BACKBONES"):
        directory = Path(setting).expanduser()
        try:
            shared_paths = list(directory.iterdir())
        except OSError as error:
            raise MfcError(f"{directory}: cannot read the MFC_BACKBONES directory: {describe_error(error)}") from error
        if directory / f"{name}.h5" in shared_paths:
            return directory / f"{name}.h5"
    return storage.get_cache_directory() / "backbones" / f"{name}.h5"


def _get_output_path(name: str) -> Path:
    """The backbone's file in the cache. It is an error if a shared file, which is never replaced, would shadow it."""
    path = _find_file(name)
    if path.parent.resolve() != (storage.get_cache_directory() / "backbones").resolve():
        raise MfcError(f"{path}: this shared file has priority; unset MFC_BACKBONES to convert and use another file")
    return path


def save(name: str, weights: Mapping[str, Array], source: str) -> Path:
    """Write the backbone's file in the cache, and return its path. `source` says where the weights came from."""
    backbone = architecture(name)
    if backbone.weights_from:
        raise MfcError(
            f"{name} reads the weights of {' and '.join(backbone.weights_from)}; "
            "to give it a separate file, register it with pretrained=None and weights_from=()"
        )
    path = _get_output_path(name)
    arrays = {key: np.asarray(to_host(array), np.float32) for key, array in weights.items()}
    storage.check_shapes(path, arrays, backbone.get_weight_shapes(fc="fc6/weight" in arrays), "not written")
    metadata = {"backbone": name, "source": source, "digest": compute_weights_digest(backbone, arrays)}
    storage.write_hdf5(path, "backbone", metadata, arrays)
    return path


def convert(name: str, file: str | os.PathLike[str] | None = None) -> Path:
    """Write the backbone's file from a .onnx, .safetensors or .npz file, or else from its download. Return its path."""
    backbone = architecture(name)
    if file is not None and len(backbone.weights_from) > 1:
        raise MfcError(f"{name} reads several files; convert {' and '.join(backbone.weights_from)} separately")
    if backbone.weights_from:
        paths = [convert(file_name, file) for file_name in backbone.weights_from]
        return paths[0]
    directory = _get_output_path(name).parent
    if file is not None:
        return save(name, import_weights(backbone, Path(file)), Path(file).name)
    if backbone.pretrained is None:
        raise MfcError(
            f"{name} has no weight file and no download; "
            f"call backbones.convert({name!r}, file) or backbones.save({name!r}, weights, source)"
        )
    with pretrained.download_weights(name, backbone.pretrained, directory) as downloaded_path:
        return save(name, import_weights(backbone, downloaded_path), backbone.pretrained.url)


def read_weights(backbone: Architecture, fc: bool) -> Arrays:
    """The backbone's read-only arrays, with or without its fc layers. A missing file is downloaded and converted."""
    paths = [_find_file(name) for name in backbone.file_names]
    for name, path in zip(backbone.file_names, paths, strict=True):
        if not path.exists():
            convert(name)
    shapes = backbone.get_weight_shapes(fc)
    weights: dict[str, Array] = {}
    try:
        for path in paths:
            metadata, arrays = storage.read_hdf5(path, "backbone", skip=() if fc else ("fc",))
            weights |= {name: freeze_array(array) for name, array in arrays.items() if name in shapes}
        if fc and "fc6/weight" not in weights:
            raise MfcError(f"{path}: converted from {metadata.get('source')}, which has no fc6 and fc7 to transfer")
        storage.check_shapes(path, weights, shapes, "damaged backbone file")
    except MfcError as error:
        raise MfcError(f"{error}\nTo replace it, run: python -m mfc_np.convert {path.stem}") from error
    return weights
