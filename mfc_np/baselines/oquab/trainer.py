"""Training Oquab's network: for each class, only an image's best window is trained on the class's presence."""

from concurrent.futures import Executor
from dataclasses import MISSING, dataclass, fields, replace
from typing import ClassVar

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, to_host
from mfc_np.backbones import Architecture, Trunk
from mfc_np.baselines.oquab.model import Oquab, check_backbone
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.errors import MfcError
from mfc_np.features.levels import plan_level
from mfc_np.inference.tiles import choose_tile_size
from mfc_np.multifc import recipes
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.scales import training_levels
from mfc_np.multifc.trainer import cache_features, split_items_by_level
from mfc_np.multifc.training.examples import TrainingItem
from mfc_np.multifc.training.head_trainer import train_heads
from mfc_np.multifc.training.samplers import MapSampler, ModelGetter, SampledWindows
from mfc_np.runtime import cache_lock
from mfc_np.runtime.parallel import single_threaded_blas
from mfc_np.training.checkpoint import check_checkpoint_space
from mfc_np.training.matching import get_class_presence, require_objects
from mfc_np.training.recipe import convert_numpy_fields, validate_seed

NO_TARGET = -1
"""The target of a logit that is not its class's maximum, or whose class is not known to be present or absent."""

MAX_ZOOM = 8

SUPPORTED_FIELDS = (
    *("projection", "passthrough", "passthrough_weight", "fc6", "fc7", "fc_a"),
    *("levels", "scales", "largest_scale", "thrifty"),
    *("optimizer", "rate", "weight_decay", "dropout", "epochs", "steps", "default_epochs"),
)
"""The fields of a MultiFC recipe that have an effect on Oquab."""


@dataclass(frozen=True)
class Recipe(recipes.Recipe):
    """A MultiFC recipe in which only the `SUPPORTED_FIELDS` can be changed."""

    projection: int = 96
    fc6: int = 256
    experts: int = 1
    regress: bool = False
    context: bool = False
    passthrough_weight: float = 1
    rate: float = 1e-3
    default_epochs: float = 2

    def __post_init__(self) -> None:
        convert_numpy_fields(self)
        reject_unused_fields(self)
        super().__post_init__()

    def check_backbone(self, backbone: Architecture) -> None:
        check_backbone(backbone)
        super().check_backbone(backbone)


def reject_unused_fields(recipe: recipes.Recipe) -> None:
    """Raise an error if a field that Oquab would ignore differs from its default, before or after `fill_defaults`."""
    for field in fields(Recipe):
        value, defaults = getattr(recipe, field.name), (field.default, recipes.FALLBACK_VALUES.get(field.name, MISSING))
        if field.name not in SUPPORTED_FIELDS and value not in defaults:
            raise MfcError(f"detector 'oquab' does not support {field.name}={value!r}")


RECIPE = Recipe()


def compute_max_pooling_loss(outputs: Array, targets: Array, offsets: Array) -> tuple[Array, Array]:
    """The log loss of each class's highest logit in each image, and its gradient, which is zero for other logits."""
    return nn.binary_cross_entropy(outputs, targets, targets != NO_TARGET)


@dataclass
class BestWindowSampler(MapSampler):
    """Runs the model over an item's whole map, and samples the best window of each class."""

    windows_per_item: ClassVar[int] = 1
    """With this value, the loss is divided by the number of items."""

    def sample_item(self, index: int, rng: np.random.Generator, get_model: ModelGetter) -> SampledWindows:
        item, model = self.items[index], get_model()
        assert isinstance(model, Oquab)
        (level,) = item.levels
        logits = to_host(model.compute_window_logits(self.cache.load_map(item.sample, level)))[0]
        window_indices, rows_by_class = np.unique(logits.argmax(axis=0), return_inverse=True)

        is_present, is_known = get_class_presence(item.sample, self.class_count)
        targets = np.full((len(window_indices), self.class_count), NO_TARGET, np.float32)
        targets[rows_by_class[is_known], np.flatnonzero(is_known)] = is_present[is_known]
        zero_offsets = np.zeros((len(window_indices), 4), np.float32)
        windows = model.windows([level])[window_indices]
        return SampledWindows(item, self.cache.read_map(item.sample, level), windows, targets, zero_offsets, rng)


def plan_item(sample: Sample, backbone: Architecture, recipe: recipes.Recipe) -> TrainingItem:
    """An image without its boxes, and its training levels.

    A long image is searched in tiles, but only boxes could identify the tile that contains a class. So the whole
    image is used for training, enlarged to the resolution that its tiles will have.
    """
    sample = replace(sample, boxes=np.full_like(sample.boxes, np.nan))
    levels = training_levels(sample, backbone, recipe)
    tile_size = choose_tile_size(sample.size, None)
    if tile_size is None:
        return TrainingItem(sample, levels)
    zoom = min(max(sample.size) / tile_size, MAX_ZOOM)
    enlarged_levels = []
    for level in levels:
        scale = zoom * max(level.resized) / backbone.input_size
        enlarged_levels.append(plan_level(sample.size, backbone, scale, mirrored=level.mirrored))
    return TrainingItem(sample, enlarged_levels)


@cache_lock.lock_cache()
@single_threaded_blas()
def train(
    dataset: Dataset,
    trunk: Trunk,
    recipe: recipes.Recipe = RECIPE,
    seed: int = 0,
    executor: Executor | None = None,
    **unsupported: object,
) -> MultiFC:
    """A model trained on the classes of each image. The boxes are never read, not even to choose the scales.

    It has no window labels, and its loss is part of the method, so `label_function` and `loss_function` are refused.
    """
    if unsupported:
        raise MfcError(f"detector 'oquab' does not support {', '.join(unsupported)}")
    backbone, class_count = trunk.architecture, len(dataset.classes)
    reject_unused_fields(recipe)
    recipe.check_backbone(backbone)
    validate_seed(seed)
    require_objects(dataset)
    check_checkpoint_space(Oquab.get_weight_shapes(backbone, recipe.settings, class_count))

    items = [plan_item(sample, backbone, recipe) for sample in dataset.samples]
    cache = cache_features(items, trunk, recipe, executor)
    level_items = split_items_by_level(items)
    sampler = BestWindowSampler(level_items, cache, recipe, class_count, loss_function=compute_max_pooling_loss)
    return train_heads(Oquab, replace(dataset, samples=[item.sample for item in items]), sampler, seed)
