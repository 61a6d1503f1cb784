"""Configuring the recipe from the data: the objects decide the tiles, the levels, the image size and the steps."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.data.dataset import Dataset
from mfc_np.data.images import Size
from mfc_np.inference.tiles import choose_tile_size
from mfc_np.multifc.pyramid import DEFAULT_IMAGE_SIZE
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.scales import get_scale_groups
from mfc_np.multifc.training.examples import concatenate_columns
from mfc_np.runtime.text import format_count

MIN_LEVELS = 3
MAX_WINDOW_RATIO = 1.75
"""The smallest window may be this many times as large as a small object. Box regression corrects the difference."""

PATCHES_PER_OBJECT = 2.5
IMAGE_SIZE_RANGE = DEFAULT_IMAGE_SIZE, 896
"""The range of the image sizes that are chosen for a one-pass backbone."""

MIN_TILE_SIZE = 128
MIN_CLASS_OBJECTS = 5

MAX_COUNTED_OBJECTS = 32
"""The objects of one image or tile that count for the number of steps. A step samples no more positives from it."""

ONE_PASS_WIDTHS = {"fc6": 256, "fc_a": 128}
"""The default widths on a one-pass backbone, whose features need smaller heads."""

REFINED_PYRAMID_WIDTHS = {"fc6": 224, "fc_a": 128}
"""The default widths on an image pyramid with a refiner. Both heads together cost no more than one of full width."""


def get_max_levels(backbone: Architecture) -> int:
    """The maximum number of levels that is chosen. Smaller objects need tiles. An image pyramid's levels cost more."""
    return 5 if backbone.one_pass else 4


def compute_min_window_fraction(backbone: Architecture, recipe: Recipe, level_count: int) -> float:
    """The size of the smallest window, as a fraction of the image's longer side."""
    window_sizes = backbone.stride * np.array(recipe.window_shapes(backbone)) + backbone.extra
    return float(np.sqrt(window_sizes.prod(axis=1)).min()) / (backbone.input_size * 2 ** (level_count - 1))


@dataclass(frozen=True)
class ObjectSizes:
    """Parallel (N,) arrays over the trainable objects of a data set."""

    pixels: Array
    """The square root of each object's area."""
    image_sizes: Array
    """The longer side of its image or tile."""
    labels: Array

    @property
    def fractions(self) -> Array:
        return self.pixels / self.image_sizes

    @property
    def small_size(self) -> float:
        """The size of a typical small object, in pixels."""
        return self._estimate_small(self.pixels)

    @property
    def small_fraction(self) -> float:
        """That size as a fraction of the longer side of the image or tile."""
        return self._estimate_small(self.fractions)

    def _estimate_small(self, sizes: Array) -> float:
        """The median of a small class, or less if many objects are far smaller.

        That class is the smallest one or, among more than ten classes, the one at the tenth percentile.
        """
        sizes_by_class = [sizes[self.labels == label] for label in np.unique(self.labels)]
        medians = [np.median(class_sizes) for class_sizes in sizes_by_class if len(class_sizes) >= MIN_CLASS_OBJECTS]
        small_class_size = np.quantile(medians or [np.median(sizes)], 0.1, method="lower")
        return float(min(np.median(sizes), small_class_size, 1.5 * np.quantile(sizes, 0.1)))


def get_searched_size(size: Size, tiles: bool | int | None) -> int:
    """The size of the smallest tiles of an image of `size` or, if it is searched whole, its longer side."""
    return choose_tile_size(size, tiles) or max(size)


def measure_object_sizes(dataset: Dataset, tiles: bool | int | None) -> ObjectSizes:
    """The sizes of the trainable objects, for this value of `Recipe.tiles`."""
    rows = []
    for sample in dataset.samples:
        pixels = np.sqrt(box_ops.area(sample.boxes[~sample.difficult]))
        image_size = get_searched_size(sample.size, tiles)
        rows.append((pixels, np.full_like(pixels, image_size), sample.labels[~sample.difficult]))
    return ObjectSizes(*concatenate_columns(rows))


def needs_tiles(dataset: Dataset, recipe: Recipe, backbone: Architecture) -> bool:
    """Whether the small objects are too small for the finest level that is chosen for a whole image."""
    min_fraction = compute_min_window_fraction(backbone, recipe, get_max_levels(backbone)) / MAX_WINDOW_RATIO
    return measure_object_sizes(dataset, None).small_fraction < min_fraction


def configure_recipe(recipe: Recipe, dataset: Dataset, backbone: Architecture) -> Recipe:
    """The recipe with its None fields filled in, except the steps. `tiles` becomes a size, None or False."""
    has_fine_map = backbone.fine_stride < backbone.stride and recipe.uses_passthrough
    can_refine = backbone.one_pass or (has_fine_map and recipe.uses_projection and not recipe.frozen_neck)
    values: dict[str, Any] = {"refine": recipe.regress and can_refine}
    if backbone.one_pass:
        values |= ONE_PASS_WIDTHS
    elif values["refine"] if recipe.refine is None else recipe.refine:
        values |= REFINED_PYRAMID_WIDTHS

    if recipe.tiles is True or (recipe.tiles is None and needs_tiles(dataset, recipe, backbone)):
        object_size = measure_object_sizes(dataset, None).small_size
        # In a tile of this size, a small object is 1.3 times the minimum that four levels detect.
        tile_size = round(object_size / (compute_min_window_fraction(backbone, recipe, 4) / MAX_WINDOW_RATIO) / 1.3)
        longer_side = int(np.median([max(sample.size) for sample in dataset.samples]))
        recipe = replace(recipe, tiles=max(32, min(max(MIN_TILE_SIZE, tile_size), math.ceil(2 / 3 * longer_side))))
    object_fraction = measure_object_sizes(dataset, recipe.tiles).small_fraction

    level_count = MIN_LEVELS
    while (
        level_count < get_max_levels(backbone)
        and compute_min_window_fraction(backbone, recipe, level_count) > MAX_WINDOW_RATIO * object_fraction
    ):
        level_count += 1
    values["levels"] = level_count
    if backbone.one_pass:
        patch_count = np.clip(PATCHES_PER_OBJECT / object_fraction, *np.divide(IMAGE_SIZE_RANGE, backbone.stride))
        values["image_size"] = round(patch_count) * backbone.stride
        if level_count > MIN_LEVELS:
            values["passthrough_weight"] = 1  # the intermediate map resolves small objects better
    return recipe.fill_defaults(**values)


def choose_step_count(dataset: Dataset, backbone: Architecture, tile_count: int) -> int:
    """The default length of training on `tile_count` tiles or whole images: steps for each object, with a minimum."""
    object_count = sum(int((~sample.difficult).sum()) for sample in dataset.samples)
    object_count = min(object_count, MAX_COUNTED_OBJECTS * tile_count)
    return max(300, round(0.4 * object_count)) if backbone.one_pass else max(200, round(0.2 * object_count))


def describe_recipe(recipe: Recipe, backbone: Architecture) -> str:
    """A message with the levels, the image size, the scales and the tiles of a configured recipe."""
    settings = recipe.settings
    image_size = settings.image_size or backbone.input_size * 2 ** (settings.levels - 1)
    parts = [format_count(settings.levels, "level"), f"image size {image_size} pixels"]
    if not backbone.one_pass:
        groups = get_scale_groups(recipe)
        parts.append(f"scales from {groups[0][0]:g} to {groups[-1][-1]:g}")
    if recipe.orientations:
        parts.append(format_count(recipe.orientations, "orientation"))
    if recipe.tiles:
        parts.append(f"tiles of {recipe.tiles} pixels")
    return f"training on {backbone.name} with {', '.join(parts)}"
