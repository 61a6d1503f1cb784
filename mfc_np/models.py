"""The registry of detector types, and loading and saving detectors."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from mfc_np import backbones, defaults
from mfc_np.arrays import Array, Arrays, get_device_module
from mfc_np.backbones.architectures import BUILT_IN
from mfc_np.detector import Detector, Options, validate_thresholds
from mfc_np.errors import MfcError, describe_error
from mfc_np.inference.tiles import validate_tile_settings
from mfc_np.runtime import storage


@dataclass(frozen=True)
class DetectorSpec:
    """Where a detector type is defined. Each part is imported on first use, so inference imports no trainer."""

    package: str
    """Has the modules `model`, which defines `class_name`, and `trainer`, which defines `train` and `RECIPE`."""
    class_name: str
    options: tuple[str, ...] = ()
    """The fields of the recipe that the `train` command can change."""
    backbone: str | None = defaults.MODEL
    """The default backbone. A detector that has none is given the array module in place of a trunk."""

    @property
    def model_class(self) -> type[Detector]:
        return resolve_name(f"{self.package}.model:{self.class_name}")

    @property
    def train(self) -> Callable[..., Detector]:
        """Called as `train(dataset, trunk, recipe, seed, executor)`."""
        return resolve_name(f"{self.package}.trainer:train")

    @property
    def recipe(self) -> Any:
        """The default recipe. If the detector has a backbone, `recipe.check_backbone(backbone)` validates the pair."""
        return resolve_name(f"{self.package}.trainer:RECIPE")

    @property
    def needs_backbone(self) -> bool:
        return self.backbone is not None


SCHEDULE_OPTIONS = ("epochs", "steps")
PYRAMID_OPTIONS = (*SCHEDULE_OPTIONS, "levels", "scales")
MULTIFC_OPTIONS = (
    *PYRAMID_OPTIONS,
    *("image_size", "tiles", "experts", "labels", "background_rate", "mine_at", "orientations"),
)
SHARED_MAP_OPTIONS = (*SCHEDULE_OPTIONS, "image_size", "fine_tune")

DETECTOR_REGISTRY: dict[str, DetectorSpec] = {
    "multifc": DetectorSpec("mfc_np.multifc", "MultiFC", MULTIFC_OPTIONS, backbone=defaults.TRAINING_BACKBONE),
    "oquab": DetectorSpec("mfc_np.baselines.oquab", "Oquab", PYRAMID_OPTIONS),
    "hog": DetectorSpec("mfc_np.baselines.hog", "HOG", backbone=None),
    "rcnn": DetectorSpec("mfc_np.baselines.rcnn", "RCNN"),
    "fast-rcnn": DetectorSpec("mfc_np.baselines.fast_rcnn", "FastRCNN", SHARED_MAP_OPTIONS),
    "faster-rcnn": DetectorSpec("mfc_np.baselines.faster_rcnn", "FasterRCNN", SHARED_MAP_OPTIONS),
    "yolo": DetectorSpec("mfc_np.baselines.yolo", "YOLO", SHARED_MAP_OPTIONS),
}
"""By `Detector.detector_type`, which is also the `detector` in a model file."""

NO_BACKBONE = "none"
"""The `backbone` in the file of a detector that has none."""

MODEL_SUFFIXES = (".h5", ".hdf5", "")

SIGNATURE_TOLERANCE = 0.25
"""Rounding a trunk to 8 bits moves its signature by a few percent; other weights move it by about 140%."""

PROBE_VALUE_COUNT = 256
PROBE_TOLERANCE = 1e-3
"""Rounding moves the values of `_probe_layers` by about 1e-6; a small change to the layers, by 1e-2."""


def list_pretrained_models() -> dict[str, Path]:
    """The model files that come with the package: inside it in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    directory = package / "weights" if (package / "weights").is_dir() else package.parent / "weights"
    return {path.stem: path for path in sorted(directory.glob("*.h5"))}


def load(model: "str | os.PathLike[str]" = defaults.MODEL, device: str = "cpu") -> Detector:
    """A pretrained model by name, or a model file, on the "cpu" or the "gpu". First use downloads its backbone."""
    xp = get_device_module(device)
    path = list_pretrained_models().get(model, Path(model)) if isinstance(model, str) else Path(model)
    if not path.exists():
        names = ", ".join(list_pretrained_models())
        raise MfcError(f"{path}: no such file, and not one of the pretrained models ({names})")
    metadata, weights = storage.read_hdf5(path, "model")
    model_class, settings, signature = _parse_model_file(path, metadata, weights)

    trunk = None
    if signature is not None:
        backbone = metadata["backbone"]
        trunk = backbones.load(backbone, xp, fc=getattr(settings, "transfer_fc", False))
        if not _is_close(trunk.get_signature(), signature, SIGNATURE_TOLERANCE):
            raise MfcError(
                f"{path}: trained on other {backbone} weights than those in {backbones.get_backbone_path(backbone)}; "
                f"install the right ones with: python -m mfc_np.convert {backbone} [FILE]"
            )
    detector = model_class(trunk or xp, metadata["classes"], weights, settings)
    detector.training = metadata.get("training", {})
    detector.thresholds = metadata.get("thresholds", {})
    detector.tile_size = metadata.get("tile_side")
    detector.object_sizes = tuple(metadata.get("object_sizes") or ()) or None
    return detector


def _probe_layers(backbone: backbones.Architecture) -> Array:
    """Evenly spaced values of the backbone's map, for fixed test weights and a fixed test image.

    They depend only on the layers. A fingerprint of the code would also change with the Python version.
    """
    noise = np.random.RandomState(0).standard_normal(10_007).astype(np.float32)  # NumPy never changes this stream
    shapes = backbone.get_weight_shapes(fc=False)
    weights = {name: np.resize(noise, shape) / math.sqrt(math.prod(shape[:-1])) for name, shape in shapes.items()}
    image = 100 * np.resize(noise, (1, backbone.input_size, backbone.input_size, 3)) - np.array(
        backbone.mean, np.float32
    )
    values = backbone.passthrough(*backbone.forward(weights, image)).ravel()
    return values[np.linspace(0, len(values) - 1, PROBE_VALUE_COUNT).astype(int)]


def _is_close(actual: Array, expected: Array, tolerance: float) -> bool:
    max_distance = tolerance * np.linalg.norm(actual)
    return actual.shape == expected.shape and bool(np.linalg.norm(actual - expected) <= max_distance)


def _parse_model_file(
    path: Path, metadata: dict[str, Any], weights: Arrays
) -> tuple[type[Detector], Any, Array | None]:
    """Validate a file's content. Return its class, its settings, and the trunk signature, popped from `weights`."""
    detector_type, backbone = metadata.get("detector"), metadata.get("backbone")
    if isinstance(detector_type, str) and detector_type not in DETECTOR_REGISTRY:
        raise MfcError(f"{path}: written by a newer mfc_np, which has the detector {detector_type!r}; upgrade mfc_np")
    if isinstance(backbone, str) and backbone != NO_BACKBONE:
        try:
            backbones.architecture(backbone)
        except MfcError as error:  # it says how to register the backbone
            raise MfcError(f"{path}: {error}") from error
    try:
        spec, classes = DETECTOR_REGISTRY[metadata["detector"]], metadata["classes"]
        settings = spec.model_class.settings_type(**metadata["settings"])
        if not (isinstance(classes, list) and classes and all(isinstance(name, str) for name in classes)):
            raise ValueError("its classes are not a list of names")
        validate_thresholds(metadata.get("thresholds", {}), classes)
        validate_tile_settings(metadata.get("tile_side"), metadata.get("object_sizes"))
        architecture: Any = backbones.architecture(metadata["backbone"]) if spec.needs_backbone else None
        probe = np.array(metadata.get("layer_probe", []), np.float32)
        signature = weights.pop("trunk_signature").reshape(-1, 64) if spec.needs_backbone else None
        shapes = spec.model_class.get_weight_shapes(architecture, settings, len(classes))
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, MfcError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else describe_error(error)
        raise MfcError(f"{path}: damaged model file: {cause}") from error
    if architecture and probe.size and not _is_close(_probe_layers(architecture), probe, PROBE_TOLERANCE):
        raise MfcError(f"{path}: trained on other layers than those that are now registered as {backbone!r}")
    storage.check_shapes(path, weights, shapes, "damaged model file")
    return spec.model_class, settings, signature


def check_model_path(path: Path) -> None:
    """Raise `MfcError` unless `save` may write `path`: it has no other format's suffix, and is new or a model."""
    if path.suffix.lower() not in MODEL_SUFFIXES and not path.is_dir():
        raise MfcError(f"{path}: a model file is HDF5, so its suffix must be .h5, got {path.suffix}")
    storage.check_output(path, "a model", lambda path: storage.has_file_type(path, "model"))


def save(model: Detector, path: "str | os.PathLike[str]") -> None:
    """Write the trained arrays as float16, with all that is needed to use them except the backbone."""
    path = Path(path)
    model.validate_options(Options())
    if getattr(model, "replacements", None):
        raise MfcError(f"{path}: a model file cannot hold your own stage functions; save the model itself")
    trunk = model.trunk
    if trunk is not None:
        try:
            trunk.require_reloadable()
        except MfcError as error:
            raise MfcError(f"{path}: {error}") from error
    check_model_path(path)
    metadata: dict[str, Any] = {
        "detector": model.detector_type,
        "backbone": NO_BACKBONE if trunk is None else trunk.architecture.name,
        "classes": model.classes,
        "settings": asdict(model.settings),
        "thresholds": model.thresholds,
        "tile_side": model.tile_size,
        "object_sizes": model.object_sizes,
        "training": model.training,
    }
    arrays = {name: _to_storage_dtype(array) for name, array in model.weights.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    storage.check_shapes(path, arrays, shapes, "not written")  # NaN and infinity would not load again
    if trunk is not None:
        arrays["trunk_signature"] = trunk.get_signature()
        if trunk.architecture not in BUILT_IN:  # any other name can be registered again, with other layers
            metadata["layer_probe"] = _probe_layers(trunk.architecture)
    storage.write_hdf5(path, "model", metadata, arrays)


def _to_storage_dtype(array: Array) -> Array:
    """`array` as float16, or as float32 if float16 would overflow."""
    return array.astype(np.float16 if abs(array).max() <= np.finfo(np.float16).max else np.float32)
