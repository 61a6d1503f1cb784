"""One run of the training loop on a sampler: the initial weights, the steps, and the resulting model."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from mfc_np.arrays import Arrays, to_device
from mfc_np.data.dataset import Dataset
from mfc_np.errors import MfcError
from mfc_np.multifc.experts import EXPERT_WEIGHT_NAMES
from mfc_np.multifc.mining import hard_negatives
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.refinement import WEIGHT_PREFIX
from mfc_np.multifc.training.context_classifier import train_context
from mfc_np.multifc.training.examples import list_trunk_views
from mfc_np.multifc.training.samplers import ModelGetter, Sampler, WindowSampler
from mfc_np.runtime.parallel import lock_device, parallel_map, single_threaded_blas
from mfc_np.runtime.progress import map_with_progress
from mfc_np.training.checkpoint import Checkpoint, create_checkpoint, mark_finished
from mfc_np.training.initialization import compute_pca_projection, initialize_weights
from mfc_np.training.loop import Schedule, Shard, ShardFunction, ShardResult, TrainingLoop, summarize_training
from mfc_np.training.recipe import count_steps
from mfc_np.training.standardization import Standardization

MIN_STEPS = 200
"""The minimum length of a run by `Recipe.default_epochs`."""

STANDARDIZATION_ITEM_COUNT = 128


class HeadTrainer:
    """The loop's parameters are the weights for standardized inputs. `build_model` converts them for raw inputs."""

    def __init__(self, model_class: type[MultiFC], dataset: Dataset, sampler: Sampler[Any], seed: int) -> None:
        self.model_class, self.classes, self.sampler = model_class, dataset.classes, sampler
        self.recipe, self.trunk = sampler.recipe, sampler.cache.trunk
        # The digest comes first, because a call may change the state of a user's function.
        checkpoint = create_checkpoint(model_class.detector_type, dataset, self.recipe, sampler.digest, seed)
        epoch_indices, batch_size = sampler.epoch_indices, sampler.items_per_step
        min_steps = MIN_STEPS if self.recipe.default_epochs else sampler.choose_default_step_count(dataset)
        step_count = count_steps(self.recipe, len(epoch_indices) / batch_size, min_steps)
        schedule = Schedule(step_count, epoch_indices, batch_size, sampler.shards_per_step, seed)
        with lock_device(self.trunk.xp):
            parameters, standardization = self.initialize_parameters(np.random.default_rng(seed))
            self.standardization = standardization.to_device(self.trunk.xp)
            self.loop = TrainingLoop(to_device(parameters, self.trunk.xp), self.recipe, schedule, checkpoint)

    def initialize_parameters(self, rng: np.random.Generator) -> tuple[Arrays, Standardization]:
        """Random weights with one expert, PCA for the projection, and the standardization of the inputs."""
        sampler, settings = self.sampler, replace(self.recipe.settings, experts=1, context=False)
        shapes = self.model_class.get_weight_shapes(sampler.backbone, settings, sampler.class_count)
        shapes = {name: shape for name, shape in shapes.items() if name not in sampler.frozen_weights}
        parameters = initialize_weights(shapes, rng, output_layers=("fcB", WEIGHT_PREFIX + "fcB"))

        get_model = cache(lambda: self.model_class(self.trunk, self.classes, parameters, settings))
        indices = rng.permutation(sampler.epoch_indices)[:STANDARDIZATION_ITEM_COUNT].tolist()
        samples = [sampled for index in indices if (sampled := sampler.sample_item(index, rng, get_model)) is not None]
        if not samples:
            raise MfcError("data set has too few trainable windows: nearly all lie on difficult objects or crowds")
        inputs = sampler.collect_inputs(samples)
        standardization = sampler.fit_input_standardization(inputs)
        if standardization.layer.endswith("projection"):
            projection = compute_pca_projection(standardization.apply(inputs), settings.projection)
            parameters[f"{standardization.layer}/weight"] = projection
        return parameters, standardization

    def build_model(self, context_weights: Arrays | None = None) -> MultiFC:
        """The current model. It has a whole-image classifier if that is frozen or in `context_weights`."""
        weights = self.sampler.frozen_weights | self.standardization.fold(self.loop.state.parameters)
        weights |= context_weights or {}
        settings = replace(self.recipe.settings, context="context/weight" in weights)
        return self.model_class(self.trunk, self.classes, weights, settings)

    def run(self, stop_step: int | None = None) -> None:
        """Take the remaining steps before `stop_step`, or all of them."""
        self.loop.run(self.begin_step, self.standardization.fold_backward, stop_step)

    def begin_step(self, step: int) -> ShardFunction:
        """The function that computes the gradients of this step's shards."""
        if step >= self.recipe.shared_until * self.loop.schedule.step_count:
            self.separate_experts()
        weights = self.standardization.fold(self.loop.state.parameters)
        return partial(self.compute_shard_gradients, weights, cache(self.build_model))

    def compute_shard_gradients(self, weights: Arrays, get_model: ModelGetter, shard: Shard) -> ShardResult:
        """The loss and the gradients of the examples of one shard's items."""
        samples = parallel_map(lambda job: self.sampler.sample_item(*job, get_model), shard)
        samples = [sampled for sampled in samples if sampled is not None]
        return self.sampler.compute_gradients(samples, weights) if samples else None

    def separate_experts(self) -> None:
        """Replace a single trainable expert, and its optimizer state, by a copy for each shape."""
        state, expert_count = self.loop.state, self.recipe.expert_count
        if "fcA/weight" not in state.parameters or len(state.parameters["fcA/weight"]) == expert_count:
            return
        for name in EXPERT_WEIGHT_NAMES:
            state.parameters[name] = state.xp.concatenate([state.parameters[name]] * expert_count)
        for key, array in state.optimizer.state.items():
            if key.partition("/")[2] in EXPERT_WEIGHT_NAMES:
                state.optimizer.state[key] = state.xp.concatenate([array] * expert_count)

    def mine_hard_negatives(self, sampler: WindowSampler) -> None:
        """Give the sampler its hard negatives. They are stored in the checkpoint."""
        extras = self.loop.state.extras
        if "hard_negatives" not in extras:
            with lock_device(self.trunk.xp):
                mine_item = partial(hard_negatives, self.build_model(), sampler)
            extras["hard_negatives"] = np.stack(list(map_with_progress(mine_item, sampler.items, "mining")))
        sampler.hard_negative_indices = extras["hard_negatives"]


@single_threaded_blas()  # with more threads, BLAS sums in another order, and training amplifies the difference
def train_heads(
    model_class: type[MultiFC],
    dataset: Dataset,
    sampler: Sampler[Any],
    seed: int,
    checkpoints: list[Checkpoint] | None = None,
) -> MultiFC:
    """A model of `model_class`, trained on the sampler's examples by the sampler's recipe.

    If this is one of several runs of a model, pass the list `checkpoints`, and call `mark_finished` after the last run.
    """
    trainer = HeadTrainer(model_class, dataset, sampler, seed)
    recipe = trainer.recipe
    if recipe.mine_at is not None and isinstance(sampler, WindowSampler):
        trainer.run(stop_step=int(recipe.mine_at * trainer.loop.schedule.step_count))
        trainer.mine_hard_negatives(sampler)
    trainer.run()

    context_weights: Arrays = {}
    if recipe.context and "context/weight" not in sampler.frozen_weights:
        views = list_trunk_views(sampler.items, sampler.backbone, recipe)
        context_weights = train_context(sampler, views, np.random.default_rng(seed))
    with lock_device(trainer.trunk.xp):
        trainer.separate_experts()
        model = trainer.build_model(context_weights)
    model.training = summarize_training(dataset, recipe, seed, trainer.loop.state.losses)
    if checkpoints is None:
        mark_finished([trainer.loop.checkpoint])
    else:
        checkpoints.append(trainer.loop.checkpoint)
    return model
