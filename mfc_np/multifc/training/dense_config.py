"""Configuring dense training from the data: when to use it, and its image size, tiles, levels and orientations."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import defaults
from mfc_np.arrays import Array
from mfc_np.backbones import Architecture, architecture
from mfc_np.backbones.stride8 import RESNET18_DINOV2, RESNET18_STRIDE8
from mfc_np.data.dataset import Dataset
from mfc_np.errors import MfcError
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.training.auto_config import get_searched_size, measure_object_sizes, needs_tiles
from mfc_np.training.matching import require_objects
from mfc_np.training.orientations import ORIENTATION_COUNT

DENSE_DEFAULTS = {
    "projection": 32,
    "fc6": 96,
    "fc_a": 96,
    "refine": False,
    "labels": "center",
    "passthrough_weight": 1,
    "nms_iou_threshold": 0.45,
    "rate": 3e-3,
    "weight_decay": 1.0,
}

MIN_OBJECT_SIZE, UPSCALED_OBJECT_SIZE, MAX_OBJECT_SIZE = 24, 32, 56
"""A small object's size in the trunk's input, in pixels. A smaller one is enlarged to the second value, and a larger
one is reduced to the third. To stay in `PIXEL_BUDGET`, it may be reduced to the first."""

LEVEL_SIZE_RANGE = 48, 128
"""The sizes of the objects that a level trains on, in its own pixels. Adjacent levels share some objects."""

MAX_LEVELS = 4
TILE_IMAGE_SIZE = 1024
"""The size at which the trunk sees a tile. Larger tiles would overlap more in an image that holds only a few."""

PIXEL_BUDGET = 200e6
"""How many pixels go through ResNet-18, unless the data has more. That takes about a minute on two laptop cores."""

TRANSFORMER_COST = 2.4
"""The time of a pixel with DINOv2 beside ResNet-18, relative to its time without."""

MAX_SIZE_FRACTION = 0.2
MAX_SIZE_SPREAD = 3
MIN_OBJECTS_PER_IMAGE = 4
"""Dense training is chosen for many small objects, if the sizes within a class differ by at most `MAX_SIZE_SPREAD`."""


def list_candidate_backbones(recipe: Recipe) -> list[Architecture]:
    """Those of the default and the dense backbone that support `recipe`. If neither does, it is the default."""
    default, candidates = architecture(defaults.TRAINING_BACKBONE), []
    for backbone in default, RESNET18_STRIDE8:
        with suppress(MfcError):
            recipe.check_backbone(backbone)
            candidates.append(backbone)
    return candidates or [default]


def choose_backbone(dataset: Dataset, recipe: Recipe) -> tuple[str, str]:
    """The name of the backbone for this data and this unconfigured recipe, and the reason for it."""
    require_objects(dataset)
    default, candidates = architecture(defaults.TRAINING_BACKBONE), list_candidate_backbones(recipe)
    if RESNET18_STRIDE8 not in candidates or (default in candidates and recipe.labels in ("iou", "paper")):
        return default.name, "the options need it"

    objects = measure_object_sizes(dataset, False)
    fractions_by_class = [objects.fractions[objects.labels == label] for label in np.unique(objects.labels)]
    if default in candidates and not needs_tiles(dataset, Recipe(), default):
        relative_sizes = np.concatenate([fractions / np.median(fractions) for fractions in fractions_by_class])
        image_count = sum(sample.has_trainable_objects for sample in dataset.samples)
        low, high = np.quantile(relative_sizes, [0.1, 0.9])
        if np.median(objects.fractions) > MAX_SIZE_FRACTION:
            return default.name, "the objects are large"
        if high > MAX_SIZE_SPREAD * low:
            return default.name, "the objects of a class have many sizes"
        if len(objects.labels) < MIN_OBJECTS_PER_IMAGE * image_count:
            return default.name, "an image has few objects"
    pixel_count = count_pixels(dataset) * get_preferred_zoom(objects.small_size) ** 2
    if len(fractions_by_class) > 1 and TRANSFORMER_COST * pixel_count <= 1.25 * PIXEL_BUDGET:
        return RESNET18_DINOV2.name, "the objects are small, and of several classes"
    return RESNET18_STRIDE8.name, "the objects are small"


def count_pixels(dataset: Dataset) -> int:
    """The total area of the images."""
    return sum(math.prod(sample.size) for sample in dataset.samples)


def get_preferred_zoom(object_size: float) -> float:
    """The factor by which images are resized, if their small objects have `object_size` pixels and time allows."""
    return float(np.clip(object_size, UPSCALED_OBJECT_SIZE, MAX_OBJECT_SIZE)) / object_size


def configure_dense_recipe(recipe: Recipe, dataset: Dataset, backbone: Architecture) -> Recipe:
    """The recipe with its None fields filled in, except the steps. `tiles` becomes a size, None or False."""
    pixel_budget = PIXEL_BUDGET / (TRANSFORMER_COST if backbone.has_transformer else 1)
    objects = measure_object_sizes(dataset, False)
    object_size = objects.small_size
    affordable_zoom = math.sqrt(pixel_budget / count_pixels(dataset))
    zoom = min(get_preferred_zoom(object_size), max(affordable_zoom, MIN_OBJECT_SIZE / object_size))

    min_size, max_size = defaults.IMAGE_SIZE_RANGE
    whole_size = zoom * object_size / objects.small_fraction
    if recipe.tiles is True or (recipe.tiles is None and whole_size > max_size):
        input_size = recipe.image_size or min(TILE_IMAGE_SIZE, 2 / 3 * whole_size)
        recipe = replace(recipe, tiles=max(defaults.TILE_SIZE_RANGE[0], round(input_size / zoom)))
    objects = measure_object_sizes(dataset, recipe.tiles)
    cell_count = round(np.clip(zoom * object_size / objects.small_fraction, 2 * min_size, max_size) / backbone.stride)
    image_size = recipe.image_size or cell_count * backbone.stride

    large_size = np.quantile(image_size / objects.image_sizes * objects.pixels, 0.99)  # in the trunk's input
    sizes = [sample.size for sample in dataset.samples]
    pixel_count = sum((image_size / get_searched_size(size, recipe.tiles)) ** 2 * math.prod(size) for size in sizes)
    values: dict[str, Any] = DENSE_DEFAULTS | {
        "image_size": image_size,
        "shapes": ((backbone.blob, backbone.blob),),
        "levels": int(np.clip(1 + np.ceil(np.log2(large_size / LEVEL_SIZE_RANGE[1])), 1, MAX_LEVELS)),
        "orientations": int(np.clip(pixel_budget // pixel_count, 1, ORIENTATION_COUNT)),
    }
    if recipe.experts not in (None, 1):  # several experts need the paper's nine shapes
        del values["shapes"]
    return recipe.fill_defaults(**values)


def is_on_level(boxes: Array, octave: int, level_count: int) -> Array:
    """(N,) mask of the boxes, in pixels of the finest level, that the level `octave` octaves above it trains on."""
    sizes, (min_size, max_size) = np.sqrt(box_ops.area(boxes)) / 2**octave, LEVEL_SIZE_RANGE
    return ((sizes >= min_size) | (octave == 0)) & ((sizes <= max_size) | (octave == level_count - 1))
