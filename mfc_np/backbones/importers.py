"""A published file as the checked arrays of a backbone file."""

from pathlib import Path

from mfc_np.arrays import Arrays
from mfc_np.backbones.base import Architecture
from mfc_np.backbones.convolutional import ConvNet
from mfc_np.backbones.weight_import import read_onnx_pairs, read_tensors
from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime import storage


def import_weights(architecture: Architecture, path: Path) -> Arrays:
    """The arrays that `architecture.get_weight_shapes` names, read from a .onnx, .safetensors or .npz file."""
    if not path.is_file():
        raise MfcError(f"{path}: no such file")
    suffix = path.suffix.lower()
    suffixes = [".onnx", ".safetensors", ".npz"] if isinstance(architecture, ConvNet) else [".safetensors", ".npz"]
    if suffix not in suffixes:
        raise MfcError(f"{path}: expected a {', '.join(suffixes[:-1])} or {suffixes[-1]} file")

    error_prefix = f"does not contain {architecture.name}"
    try:
        pairs = read_onnx_pairs(path) if suffix == ".onnx" else []
        tensors = {} if suffix == ".onnx" else read_tensors(path)
    except KeyError as error:
        raise MfcError(f"{path}: {error_prefix}: it has no {error.args[0]}") from error
    except Exception as error:  # each of the three libraries raises different exceptions
        raise MfcError(f"{path}: not a readable {path.suffix} file: {describe_error(error)}") from error

    try:
        if suffix == ".onnx" and isinstance(architecture, ConvNet):
            weights = architecture.import_pairs(pairs)
        else:
            weights = architecture.import_weights(tensors)
    except KeyError as error:
        raise MfcError(f"{path}: {error_prefix}: it has no {error.args[0]}") from error
    except (ValueError, IndexError, TypeError) as error:
        raise MfcError(f"{path}: {error_prefix}: {describe_error(error)}") from error
    storage.check_shapes(path, weights, architecture.get_weight_shapes(fc="fc6/weight" in weights), error_prefix)
    return weights
