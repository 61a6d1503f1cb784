"""Training the projection and the heads of a shared map together. Each detector supplies its loss."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from mfc_np.arrays import Array, Arrays, to_device
from mfc_np.backbones import Architecture, Trunk
from mfc_np.backbones.layers import add_bias_shapes, get_kernel_shapes
from mfc_np.baselines.common.examples import tile_training_images
from mfc_np.baselines.shared_map.fine_tuning import compute_tunable_map
from mfc_np.baselines.shared_map.model import IMAGE_SIZE, Settings, SharedMap
from mfc_np.baselines.shared_map.recipe import Recipe
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.features.cache import FeatureCache, render_levels
from mfc_np.features.levels import plan_level, plan_single_pass
from mfc_np.features.projection import project, project_backward
from mfc_np.features.views import View
from mfc_np.runtime.parallel import lock_device
from mfc_np.training.checkpoint import check_checkpoint_space, create_checkpoint, mark_finished
from mfc_np.training.initialization import compute_pca_projection, initialize_weights
from mfc_np.training.loop import Schedule, Shard, TrainingLoop, sum_gradients, summarize_training
from mfc_np.training.recipe import count_steps, validate_seed
from mfc_np.training.standardization import fit_standardization

SCALES = ((1.6, 2, 2.4), (2.4, 2.8, 3.2))
"""On a convolutional backbone, an image's smaller and larger view each get one of these scales."""

SIZE_FRACTIONS = ((0.625, 0.75), (1,))
"""On a one-pass backbone, they get one of these fractions of the image size."""

VIEWS_PER_STEP = 8
MIN_STEPS = 300
"""The minimum length of a run by `Recipe.default_epochs`."""

STANDARDIZATION_VIEW_COUNT = 32
"""The standardization and the initial projection are fitted on about this many views."""


type Gradient = tuple[Array, Array, Arrays]
"""A head's loss, its gradient for the shared map, and its gradients for the head's weights."""

type Loss[Model: SharedMap] = Callable[[Model, Array, View, np.random.Generator], Gradient]
"""From the model, the shared map of a view, that view and a random generator to a `Gradient`."""


def plan_views(sample: Sample, backbone: Architecture, settings: Settings) -> list[View]:
    """An image at a smaller and at a larger scale. One of the two views is mirrored.

    The random numbers depend only on the image, so runs with other seeds use the same cached features.
    """
    rng = np.random.default_rng(sample.seed)
    views = []
    for index, mirrored in enumerate(rng.permutation([False, True]).tolist()):
        if backbone.one_pass:
            image_size = round(rng.choice(SIZE_FRACTIONS[index]) * (settings.image_size or IMAGE_SIZE))
            level = plan_single_pass(sample.size, backbone, image_size)
        else:
            level = plan_level(sample.size, backbone, float(rng.choice(SCALES[index])))
        views.append(View(sample, replace(level, mirrored=mirrored)))
    return views


def compute_view_gradients[Model: SharedMap](
    model: Model,
    loss: Loss[Model],
    view: View,
    rng: np.random.Generator,
    into_trunk: bool = False,
    cache: FeatureCache | None = None,
) -> tuple[Array, Arrays]:
    """One view's loss, and the gradients for the projection and for the heads that the loss uses.

    With `into_trunk`, a fine-tuned model also gets the gradients for its last block. Passing the trunk's `cache`
    avoids computing the trunk's digest again.
    """
    trunk, weights = model.trunk, model.weights.on_device
    trunk_backward = None
    if model.settings.fine_tuned:
        (canvas,) = render_levels(view.sample, [view.level], trunk.architecture.mean_color)
        fine_map, trunk_backward = compute_tunable_map(trunk, weights, canvas)
    else:
        maps = (cache or FeatureCache(trunk, passthrough=True)).load_map(view.sample, view.level)
        fine_map = trunk.architecture.to_fine_map(maps)

    loss_value, grad, grads = loss(model, project(fine_map, weights), view, rng)

    grads |= project_backward(grad, fine_map)
    if into_trunk and trunk_backward is not None:
        grad_cells = grad.reshape(-1, grad.shape[3]) @ weights["projection/weight"].T
        grads |= trunk_backward(grad_cells.reshape(fine_map.shape))
    return loss_value, grads


class SharedMapTrainer[Model: SharedMap]:
    """The training loop changes `parameters`: the weights, in units that suit a single learning rate.

    The projection's parameters are for standardized inputs. The last block's parameters are its difference from the
    pretrained weights, divided by their standard deviation. So that block changes slowly, and weight decay moves it
    back towards the pretrained weights.
    """

    def __init__(
        self,
        model_class: type[Model],
        dataset: Dataset,
        trunk: Trunk,
        recipe: Recipe,
        seed: int,
        executor: Executor | None,
    ) -> None:
        """Validate the recipe, cache the features and fit their standardization."""
        backbone = trunk.architecture
        recipe.check_backbone(backbone)
        validate_seed(seed)
        if backbone.one_pass:
            recipe = replace(recipe, image_size=recipe.image_size or IMAGE_SIZE)
        self.model_class, self.dataset, self.trunk, self.recipe, self.seed = model_class, dataset, trunk, recipe, seed
        self.loops: list[TrainingLoop] = []

        self.samples = tile_training_images(dataset).samples
        self.views = [view for sample in self.samples for view in plan_views(sample, backbone, recipe.settings)]
        self.shapes = model_class.get_weight_shapes(backbone, recipe.settings, len(dataset.classes))
        check_checkpoint_space(self.shapes)
        self.block_stds = {name: float(trunk.weights[name].std()) for name in self.shapes if name in trunk.weights}

        self.cache = cache = FeatureCache(trunk, passthrough=True)
        sampled_views = self.views[:: math.ceil(len(self.views) / STANDARDIZATION_VIEW_COUNT)]
        cache.cache_views(sampled_views if recipe.fine_tune else self.views, executor)
        maps = [backbone.to_fine_map(cache.read_map(view.sample, view.level)[None]) for view in sampled_views]
        cells = np.concatenate([x.reshape(-1, x.shape[3]) for x in maps], dtype=np.float32)
        standardization = fit_standardization("projection", cells)
        self.initial_projection = compute_pca_projection(standardization.apply(cells), recipe.projection)
        with lock_device(trunk.xp):
            self.standardization = standardization.to_device(trunk.xp)

    def initialize_parameters(self) -> Arrays:
        """Random weights for the heads, PCA for the projection, and zero difference for the trunk."""
        class_count = len(self.dataset.classes)
        layers = self.model_class.build_layers(self.recipe.settings, class_count)
        head_shapes = add_bias_shapes(get_kernel_shapes(layers))
        output_layers = [layer.name for layer in layers if not layer.relu]
        parameters = {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}
        parameters |= initialize_weights(head_shapes, np.random.default_rng(self.seed), output_layers)
        parameters |= self.model_class.get_initial_biases(class_count)
        parameters["projection/weight"] = self.initial_projection.copy()
        with lock_device(self.trunk.xp):
            return to_device(parameters, self.trunk.xp)

    def build_model(self, parameters: Arrays) -> Model:
        """The model with the weights that `parameters` represent."""
        with lock_device(self.trunk.xp):
            weights = self.standardization.fold(parameters)
            for name, std in self.block_stds.items():
                weights[name] = self.trunk.weights.on_device[name] + std * parameters[name]
            return self.model_class(self.trunk, self.dataset.classes, weights, self.recipe.settings)

    def train_parameters(self, parameters: Arrays, loss: Loss[Model], only_heads: bool = False) -> None:
        """Train `parameters` on one loss, in place. After an interruption, it resumes from its checkpoint."""

        def compute_shard_gradients(model: Model, shard: Shard) -> tuple[Array, Arrays]:
            compute_gradients = partial(
                compute_view_gradients, model, loss, into_trunk=not only_heads, cache=self.cache
            )
            loss_sum, grads = sum_gradients([compute_gradients(self.views[index], rng) for index, rng in shard])
            return loss_sum / VIEWS_PER_STEP, grads

        def convert_gradients(grads: Arrays) -> Arrays:
            for name, grad in grads.items():
                grad *= self.block_stds.get(name, 1) / VIEWS_PER_STEP
            if only_heads:
                return {name: grad for name, grad in grads.items() if not name.startswith("projection/")}
            return self.standardization.fold_backward(grads)

        step_count = count_steps(self.recipe, len(self.views) / VIEWS_PER_STEP, MIN_STEPS)
        schedule = Schedule(step_count, np.arange(len(self.views)), VIEWS_PER_STEP, VIEWS_PER_STEP, self.seed)
        name = f"{self.model_class.detector_type}-{len(self.loops)}"
        checkpoint = create_checkpoint(name, self.dataset, self.recipe, self.cache.trunk_digest, self.seed)
        loop = TrainingLoop(parameters, self.recipe, schedule, checkpoint)
        loop.run(lambda step: partial(compute_shard_gradients, self.build_model(parameters)), convert_gradients)
        self.loops.append(loop)

    def finish_training(self, parameters: Arrays) -> Model:
        """The trained model, after the last of its runs."""
        model = self.build_model(parameters)
        losses = [loss for loop in self.loops for loss in loop.state.losses]
        model.training = summarize_training(self.dataset, self.recipe, self.seed, losses)
        mark_finished(loop.checkpoint for loop in self.loops)
        return model

    def train_model(self, loss: Loss[Model]) -> Model:
        """The model after one run on this loss."""
        parameters = self.initialize_parameters()
        self.train_parameters(parameters, loss)
        return self.finish_training(parameters)
