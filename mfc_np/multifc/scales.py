"""The scales of the training images (paper, section 3.2)."""

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.backbones import Architecture
from mfc_np.data.dataset import Sample
from mfc_np.data.images import Size
from mfc_np.features.levels import Level, compute_canvas_size, plan_level
from mfc_np.multifc.recipes import SCALES, Recipe

MAX_SCALE_BY_LEVEL_COUNT = {1: 1.3, 2: 2.4}
"""The largest of `SCALES` that a model with fewer levels needs."""

FINE_SCALE = 3
SMALL_OBJECT_FRACTION = 1 / 4
"""An object under this fraction of the image's longer side matches a window only above `FINE_SCALE`."""

ZOOM_OCTAVES = 0.4
STRETCH_OCTAVES = 0.15


def get_scale_groups(recipe: Recipe) -> list[list[float]]:
    """Groups of adjacent scales, in ascending order. Each training image gets one scale from each group.

    The scales that the levels need are split into `recipe.scales` groups; if they are too few, all nine are split.
    Each level after the third adds one more group.
    """
    level_count = recipe.settings.levels
    max_scale = recipe.largest_scale or MAX_SCALE_BY_LEVEL_COUNT.get(level_count, SCALES[-1])
    scales = [scale for scale in SCALES if scale <= max_scale]
    group_count = recipe.scales or min(3, len(scales))
    groups = [group.tolist() for group in np.array_split(scales if group_count <= len(scales) else SCALES, group_count)]
    return groups + [[scale * 2**octave for scale in SCALES[-4:]] for octave in range(1, level_count - 2)]


def training_levels(sample: Sample, backbone: Architecture, recipe: Recipe) -> list[Level]:
    """The levels of one training image on a convolutional trunk. The paper uses all nine scales.

    The cost of a scale is its square. So with `recipe.thrifty`, an image gets a mirrored copy below scale 2, is
    mirrored at random on the other scales, and keeps a scale above 3 with probability 1/4 if it has no small object.
    The random numbers depend only on the image, so runs with other seeds use the same cached features.
    """
    rng = np.random.default_rng(sample.seed)
    object_sizes = np.sqrt(box_ops.area(sample.boxes[~sample.difficult]))
    has_small_object = (object_sizes < SMALL_OBJECT_FRACTION * max(sample.size)).any()
    groups = get_scale_groups(recipe)
    levels = []
    for group in groups:
        scale, copy_scale = rng.choice(group, 2).tolist()
        mirrored = bool(rng.random() < 1 / 2) and recipe.thrifty
        is_sampled = rng.random() < 1 / 4
        if not recipe.thrifty or scale < FINE_SCALE or has_small_object or is_sampled or len(groups) == 1:
            levels.append(plan_level(sample.size, backbone, scale, recipe.square, mirrored))
        if recipe.thrifty and scale < 2:
            levels.append(plan_level(sample.size, backbone, copy_scale, recipe.square, not mirrored))
    return levels


def sample_random_pyramid(
    size: Size, backbone: Architecture, level_count: int, rng: np.random.Generator
) -> list[Level]:
    """`level_count` levels, each with a small random zoom and stretch. On a feature pyramid they need no trunk pass."""
    levels = []
    for index in range(level_count):
        octaves = index + rng.uniform(-ZOOM_OCTAVES, ZOOM_OCTAVES) + rng.uniform(-STRETCH_OCTAVES, STRETCH_OCTAVES, 2)
        width, height = np.rint(backbone.input_size * 2**octaves * size / max(size)).clip(1).astype(int).tolist()
        levels.append(Level(size, (width, height), compute_canvas_size((width, height), backbone)))
    return levels
