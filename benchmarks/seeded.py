"""Networks with seeded random weights. They detect nothing; they serve to time code and to compare devices."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from mfc_np import backbones, models
from mfc_np.arrays import Array, Arrays
from mfc_np.backbones import Architecture, ConvNet, Trunk
from mfc_np.backbones.layers import Conv, Pool
from mfc_np.backbones.weight_import import IMAGENET_MEAN
from mfc_np.data.images import read_photo
from mfc_np.detector import Detector, Options
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.pyramid import pyramid
from mfc_np.multifc.settings import Settings
from mfc_np.runtime.parallel import lock_device

PHOTO = Path(__file__).parent.parent / "tutorials" / "photos" / "coffee.jpg"

PAPER = Settings(transfer_fc=True, fc_a=2048, regress=False, context=False, square=True, aggregate="mean", levels=2)
CASES = {
    "paper": (backbones.architecture("alexnet"), PAPER),
    "resnet18": (backbones.architecture("resnet18"), Settings()),
    "dinov2": (backbones.architecture("dinov2"), Settings(fc6=256, fc_a=128, image_size=392, refine=True)),
}

TINY = ConvNet(
    "tiny",
    body=(Conv("conv1", 3, 8, kernel=4, stride=4), Pool(2, 2), Conv("conv2", 8, 32, kernel=2, stride=2)),
    top=(Conv("conv3", 32, 32, kernel=3, pad=1), Pool(2, 2)),
    blob=6,
    input_size=192,
    mean=IMAGENET_MEAN,
    fc_widths=(96, 64, 10),
)
TINY_VIT = replace(
    backbones.architecture("dinov2"),
    name="tiny-vit",
    width=16,
    head_count=2,
    block_count=2,
    intermediate_block=1,
    position_grid_size=5,
    pretrained=None,
)
SMALL = Settings(projection=16, fc6=32, fc_a=16)
SMALL_VIT = replace(SMALL, image_size=196, refine=True)
SMALL_CASES = {
    "frozen neck": (TINY, replace(PAPER, fc_a=8)),
    "learned neck": (TINY, SMALL),
    "transformer": (TINY_VIT, SMALL_VIT),
}
"""The code paths of `CASES` on tiny networks, for tests."""


def make_seeded_arrays(shapes: dict[str, tuple[int, ...]], seed: int = 0) -> Arrays:
    """Weights at a scale that keeps activations near 1."""
    rng, arrays = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        fan_in = math.prod(shape[:-1]) if len(shape) == 4 else shape[-2] if name.endswith("weight") else 100
        arrays[name] = (rng.random(shape, np.float32) - 0.5) * np.float32(4 / math.sqrt(fan_in))
    return arrays


def make_seeded_trunk_weights(architecture: Architecture, fc: bool = False, seed: int = 0) -> Arrays:
    weights = make_seeded_arrays(architecture.get_weight_shapes(fc), seed)
    next(iter(weights.values()))[...] /= 64  # the first layer reads pixels of 0 to 255
    return weights


def make_seeded_trunk(architecture: Architecture, xp=np, fc: bool = False) -> Trunk:
    return Trunk(architecture, make_seeded_trunk_weights(architecture, fc), xp=xp)


def make_seeded_model(architecture: Architecture, settings: Settings, xp=np, class_count: int = 20) -> MultiFC:
    return make_seeded_detector("multifc", architecture, xp, settings, class_count)


def make_seeded_detector(
    detector_type: str, architecture: Architecture, xp=np, settings=None, class_count: int = 20
) -> Detector:
    """A detector of any type. `settings` defaults to those of the type's recipe."""
    spec = models.DETECTOR_REGISTRY[detector_type]
    settings = settings or spec.recipe.settings
    trunk = make_seeded_trunk(architecture, xp, getattr(settings, "transfer_fc", False)) if spec.needs_backbone else xp
    weights = make_seeded_arrays(spec.model_class.get_weight_shapes(architecture, settings, class_count), seed=1)
    return spec.model_class(trunk, [f"class {index}" for index in range(class_count)], weights, settings)


def render_canvases(model: MultiFC, image, batch_size: int = 1) -> list[Array]:
    """Each level's (batch_size, H, W, 3) bytes."""
    photo = read_photo(image)
    levels = model.get_trunk_levels(model.plan_levels(photo.size, Options()))
    return [np.stack([canvas] * batch_size) for canvas in pyramid(photo.pixels, levels, model.trunk.architecture)]


def compute_window_scores(model: MultiFC, canvases: list[Array]) -> Array:
    """The compared and timed step: from the pyramid's bytes on the host to fcB's outputs on the host."""
    height, width = canvases[0].shape[1:3]
    levels = model.plan_levels((width, height), Options())  # only a one-pass backbone needs them, to resample its map
    with lock_device(model.xp):
        head_outputs = model.score_images(model.trunk(canvases, model.settings.uses_passthrough), levels)
    return np.stack([image.outputs for image in head_outputs])


def compute_relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, divided by the largest expected magnitude."""
    return float(abs(actual - expected).max() / abs(expected).max())
