"""Training a MultiFC: configure the recipe from the data, cache the features, and train the heads."""

import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from mfc_np.arrays import Arrays
from mfc_np.backbones import Architecture, Trunk
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.errors import MfcError
from mfc_np.features.cache import FeatureCache
from mfc_np.inference.tiles import validate_tile_count
from mfc_np.multifc.labels import LabelFunction
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.pyramid import plan_dense_pyramid, plan_pyramid
from mfc_np.multifc.recipes import DEFAULT, PAPER_NARROW, Recipe
from mfc_np.multifc.scales import training_levels
from mfc_np.multifc.training.auto_config import configure_recipe, describe_recipe
from mfc_np.multifc.training.coverage import describe_coverage
from mfc_np.multifc.training.dense_config import configure_dense_recipe
from mfc_np.multifc.training.dense_sampler import DenseSampler
from mfc_np.multifc.training.examples import TrainingItem, list_trunk_views
from mfc_np.multifc.training.frozen_neck import Fc7Sampler, select_neck_weights
from mfc_np.multifc.training.head_trainer import train_heads
from mfc_np.multifc.training.one_pass import OnePassSampler
from mfc_np.multifc.training.refiner import RefinerSampler
from mfc_np.multifc.training.samplers import MapSampler, Sampler
from mfc_np.runtime import cache_lock
from mfc_np.training.checkpoint import Checkpoint, check_checkpoint_space, mark_finished
from mfc_np.training.losses import LossFunction, compute_joint_loss
from mfc_np.training.matching import require_objects
from mfc_np.training.orientations import sample_orientations
from mfc_np.training.recipe import validate_seed
from mfc_np.training.tiled import get_object_sizes, tile_dataset

logger = logging.getLogger(__name__)

RECIPE = DEFAULT


@cache_lock.lock_cache()
def train(
    dataset: Dataset,
    trunk: Trunk,
    recipe: Recipe = DEFAULT,
    seed: int = 0,
    executor: Executor | None = None,
    *,
    loss_function: LossFunction = compute_joint_loss,
    label_function: LabelFunction | None = None,
) -> MultiFC:
    """A model for the data set's classes. After an interruption, the same call resumes from its checkpoint.

    `loss_function` is called like `training.losses.compute_joint_loss`, for the experts and for the refiner.
    `label_function` is called like `labels.paper_labels`, in place of the rule that `recipe.labels` names.
    """
    backbone = trunk.architecture
    validate_arguments(dataset, trunk, recipe, seed, loss_function, label_function)
    configure = configure_dense_recipe if backbone.dense else configure_recipe
    requested_tiles, recipe = recipe.tiles, configure(recipe, dataset, backbone)
    object_sizes = get_object_sizes(dataset) if recipe.tiles else None
    if requested_tiles and requested_tiles is not True:  # the limit is for a mistyped size, not for a chosen one
        for size in {sample.size for sample in dataset.samples}:
            validate_tile_count(size, requested_tiles, object_sizes)
    check_checkpoint_space(MultiFC.get_weight_shapes(backbone, recipe.settings, len(dataset.classes)))
    logger.info(describe_recipe(recipe, backbone))

    items = plan_items(tile_dataset(dataset, recipe.tiles, object_sizes).samples, backbone, recipe)
    logger.info(describe_coverage(dataset.classes, items, backbone, recipe, label_function))
    if recipe.orientations:
        samples = [copy for item in items for copy in sample_orientations(item.sample, recipe.orientations)]
        items = plan_items(samples, backbone, recipe)
    cache = cache_features(items, trunk, recipe, executor)

    functions = {"loss_function": loss_function, "label_function": label_function}
    model = train_on_items(dataset, items, cache, recipe, seed, executor, functions)
    model.tile_size, model.object_sizes = recipe.tiles or None, object_sizes
    for name, function in functions.items():
        if function not in (None, compute_joint_loss):
            model.training[name] = get_function_name(function)
    return model


def validate_arguments(
    dataset: Dataset, trunk: Trunk, recipe: Recipe, seed: int, loss_function: object, label_function: object
) -> None:
    """Raise an error, before any work, if `train` cannot use these arguments."""
    name = trunk.architecture.name
    recipe.check_backbone(trunk.architecture)
    validate_seed(seed)
    if not callable(loss_function):
        raise MfcError(f"loss_function must be callable, got {loss_function!r}")
    if not (label_function is None or callable(label_function)):
        raise MfcError(f"label_function must be callable or None, got {label_function!r}")
    if recipe.transfer_fc and "fc6/weight" not in trunk.weights:
        raise MfcError(f"transfer_fc needs the trunk's fc6 and fc7: use backbones.load({name!r}, fc=True)")
    require_objects(dataset)


def get_function_name(function: object) -> str:
    """The name of a function, of a partial's function, or of a callable object's class."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def plan_items(samples: Sequence[Sample], backbone: Architecture, recipe: Recipe) -> list[TrainingItem]:
    """Each image with its training levels."""
    level_count = recipe.settings.levels
    if backbone.dense:
        pyramids = [plan_dense_pyramid(sample.size, backbone, level_count, recipe.image_size) for sample in samples]
    elif backbone.one_pass:
        pyramids = [plan_pyramid(sample.size, backbone, level_count, recipe.square) for sample in samples]
    else:
        pyramids = [training_levels(sample, backbone, recipe) for sample in samples]
    return list(map(TrainingItem, samples, pyramids))


def split_items_by_level(items: Sequence[TrainingItem]) -> list[TrainingItem]:
    """A separate item for each level of each item."""
    return [TrainingItem(item.sample, [level]) for item in items for level in item.levels]


def cache_features(
    items: Sequence[TrainingItem], trunk: Trunk, recipe: Recipe, executor: Executor | None
) -> FeatureCache:
    """The feature cache, after adding the trunk's maps for all the items."""
    cache = FeatureCache(trunk, recipe.uses_passthrough)
    cache.cache_views(list_trunk_views(items, trunk.architecture, recipe), executor)
    return cache


def train_on_items(
    dataset: Dataset,
    items: Sequence[TrainingItem],
    cache: FeatureCache,
    recipe: Recipe,
    seed: int,
    executor: Executor | None,
    functions: dict[str, Any],
) -> MultiFC:
    """The model after all its runs: a neck that is then frozen, the experts, and an image pyramid's refiner."""
    class_count, level_items = len(dataset.classes), split_items_by_level(items)
    checkpoints: list[Checkpoint] = []

    def run_sampler(sampler: Sampler[Any]) -> MultiFC:
        return train_heads(MultiFC, dataset, sampler, seed, checkpoints)

    one_pass = cache.trunk.architecture.one_pass
    expert_recipe = recipe if one_pass else replace(recipe, refine=False)
    if cache.trunk.architecture.dense:
        model = run_sampler(DenseSampler(items, cache, recipe, class_count, **functions))
    elif one_pass:
        model = run_sampler(OnePassSampler(items, cache, recipe, class_count, **functions))
    elif not recipe.frozen_neck:
        model = run_sampler(MapSampler(level_items, cache, expert_recipe, class_count, **functions))
    else:
        neck: Arrays = {}
        if recipe.neck_epochs:
            logger.info("training fc6 and fc7 first")
            model = run_sampler(MapSampler(level_items, cache, get_neck_recipe(recipe), class_count, **functions))
            # A model file stores float16. After this rounding, the experts train on exactly the neck that is saved.
            neck = select_neck_weights(model.weights.on_device)
            neck = {name: array.astype("float16").astype("float32") for name, array in neck.items()}
        fc7_sampler = Fc7Sampler(items, cache, expert_recipe, class_count, learned_neck=neck, **functions)
        fc7_sampler.cache_items(executor)
        model = run_sampler(fc7_sampler)

    if recipe.refine and not one_pass:
        logger.info("training the refiner")
        expert_losses = model.training["losses"]
        model = run_sampler(RefinerSampler(level_items, cache, recipe, class_count, model=model, **functions))
        model.training |= {"losses": expert_losses, "refiner_losses": model.training["losses"]}
    mark_finished(checkpoints)
    return model


def get_neck_recipe(recipe: Recipe) -> Recipe:
    """The recipe that trains fc6 and fc7 with one expert, in place of pretrained ones. That expert is discarded."""
    names = "optimizer", "rate", "weight_decay", "dropout", "background_rate", "epochs", "steps"
    changes = {name: getattr(DEFAULT, name) for name in names}
    # The named recipe's length gets a minimum on small data. Any other length is the user's, and is exact.
    changes["default_epochs" if recipe.neck_epochs == PAPER_NARROW.neck_epochs else "epochs"] = recipe.neck_epochs
    return replace(recipe, neck_epochs=0, experts=1, context=False, refine=False, **changes)
