"""The paper's table 7: one expert against one for each window shape, trained behind the same frozen neck."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from experiments.common import (
    add_dataset_arguments,
    drop_score_maps,
    format_markdown_table,
    load_multifc,
    load_or_train,
    parse_positive_integer,
    read_datasets,
)
from mfc_np.arrays import Array, to_host
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.detector import Options
from mfc_np.errors import MfcError
from mfc_np.features.cache import FeatureCache
from mfc_np.metrics.report import compute_metrics
from mfc_np.multifc import trainer
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.plain import HeadOutputs
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.training.frozen_neck import Fc7Sampler, select_neck_weights
from mfc_np.multifc.training.head_trainer import train_heads
from mfc_np.result import Result
from mfc_np.runtime import cache_lock
from mfc_np.runtime.parallel import lock_device
from mfc_np.runtime.progress import map_with_progress
from mfc_np.training.checkpoint import compute_run_key

AGGREGATES = ("mean", "sum")
"""The two readings of Equation 1."""


def create_frozen_sampler(model: MultiFC, recipe: Recipe, train_set: Dataset) -> Fc7Sampler:
    """The windows of the training images, after the model's neck. Their features are cached when it returns."""
    items = trainer.plan_items(train_set.samples, model.trunk.architecture, recipe)
    cache = trainer.cache_features(items, model.trunk, recipe, executor=None)
    sampler = Fc7Sampler(
        items, cache, recipe, len(train_set.classes), learned_neck=select_neck_weights(model.weights.on_device)
    )
    sampler.cache_items()
    return sampler


def train_experts(sampler: Fc7Sampler, recipe: Recipe, train_set: Dataset, seed: int, device: str) -> MultiFC:
    """A model with the sampler's neck and new experts."""
    train = partial(train_heads, MultiFC, train_set, replace(sampler, recipe=recipe), seed)
    model = load_or_train(compute_run_key(train_set, recipe, sampler.digest, seed), train, device)
    model.trunk = sampler.cache.trunk  # one copy in memory
    return model


def predict_with_each_aggregate(models: Sequence[MultiFC], sample: Sample) -> list[list[Result]]:
    """For each model, a result for each of the `AGGREGATES`. The models share one neck, which runs only once."""
    first_model = models[0]
    levels = first_model.plan_levels(sample.size, Options())
    with lock_device(first_model.xp):
        maps = FeatureCache(first_model.trunk, first_model.settings.uses_passthrough).get_maps(sample, levels)
        neck_outputs = first_model.run_neck(maps)
        head_outputs = [HeadOutputs(to_host(model.run_experts(neck_outputs, maps))[0]) for model in models]

    all_options = [Options(conf=1, aggregate=name) for name in AGGREGATES]  # table 7 needs no boxes
    return [
        [drop_score_maps(model.postprocess(heads, levels, options)) for options in all_options]
        for model, heads in zip(models, head_outputs, strict=True)
    ]


def evaluate_models(models: Sequence[MultiFC], validation_set: Dataset) -> Array:
    """(models, 3): each model's classification AP, and its point AP for each of the `AGGREGATES`."""
    results_by_image = map_with_progress(
        partial(predict_with_each_aggregate, models), validation_set.samples, "evaluating"
    )
    metrics = []
    for model, model_results in zip(models, zip(*results_by_image, strict=True), strict=True):
        means = [
            compute_metrics(validation_set, model.classes, results).mean for results in zip(*model_results, strict=True)
        ]
        metrics.append([means[0]["classification"], *(mean["point"] for mean in means)])
    return np.array(metrics)


def format_mean_and_deviation(values: Array) -> str:
    """The mean of the values and, if there are several, their standard deviation."""
    return f"{values.mean():.1f} ± {values.std(ddof=1):.1f}" if len(values) > 1 else f"{values[0]:.1f}"


@cache_lock.lock_cache()
def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.experts", __doc__)
    add_dataset_arguments(parser)
    add = parser.add_argument
    add("--model", default="alexnet-paper", help="alexnet-paper (default), resnet18-paper, or a file like them")
    add("--seeds", type=parse_positive_integer, default=1, metavar="N", help="train each setting with N seeds")
    add("--epochs", type=float, nargs="+", metavar="X", help="the lengths of training to try (default: the model's)")
    arguments.add_device_argument(parser)
    args = parser.parse_args(argv)

    model = load_multifc(args.model, args.device)
    recipe = Recipe(**model.training["recipe"]) if "recipe" in model.training else Recipe()
    if not recipe.frozen_neck or recipe.regress or recipe.context or recipe.uses_projection:
        raise MfcError(f"{args.model}: it was not trained with the recipe paper or paper-narrow")
    length_recipes = [replace(recipe, epochs=epochs, steps=None) for epochs in args.epochs] if args.epochs else [recipe]
    recipes = [replace(length, experts=experts) for length, experts in product(length_recipes, (None, 1))]

    train_set, validation_set = read_datasets(args)
    sampler = create_frozen_sampler(model, recipe, train_set)
    runs = product(recipes, range(args.seeds))
    models = [train_experts(sampler, run_recipe, train_set, seed, args.device) for run_recipe, seed in runs]
    metrics = evaluate_models(models, validation_set).reshape(len(recipes), args.seeds, -1)

    rows = []
    for first_model, metrics_by_seed in zip(models[:: args.seeds], metrics, strict=True):
        cells = map(format_mean_and_deviation, metrics_by_seed.T)
        rows.append([first_model.settings.expert_count, first_model.training["steps"], *cells])
    header = ["experts", "steps", "classification", *(f"point, {name}" for name in AGGREGATES)]
    print(format_markdown_table(header, rows))
    return 0


if __name__ == "__main__":
    run_command(main)
