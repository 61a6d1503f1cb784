"""Samplers: the examples of each step, and their gradients. They hold only a few cached maps at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, upload
from mfc_np.backbones import Architecture
from mfc_np.data.dataset import Dataset
from mfc_np.features.cache import FeatureCache
from mfc_np.features.fast.float16 import as_float32
from mfc_np.multifc.fast.blobs import PADDING, compute_blob_indices, gather_backward
from mfc_np.multifc.labels import LabelFunction
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.training.auto_config import choose_step_count
from mfc_np.multifc.training.backprop import Batch, loss_and_gradients
from mfc_np.multifc.training.examples import (
    LabeledWindows,
    TrainingItem,
    build_class_targets,
    concatenate_columns,
    get_label_function,
    label_windows,
    sample_window_indices,
)
from mfc_np.multifc.windows import Windows
from mfc_np.runtime.fingerprint import compute_fingerprint
from mfc_np.runtime.parallel import lock_device
from mfc_np.training.losses import LossFunction, compute_joint_loss
from mfc_np.training.standardization import Standardization, fit_standardization

type ModelGetter = Callable[[], MultiFC]
"""Returns the model of the current step. It is built only if a sampler calls this."""


@dataclass
class Sampler[Sampled](ABC):
    """What `HeadTrainer` needs: the training items, examples from each, and the gradients of those examples.

    `Sampled` is the type that holds one item's examples. Only the sampler reads it.
    """

    items: Sequence[TrainingItem]
    cache: FeatureCache
    recipe: Recipe
    class_count: int
    _: KW_ONLY
    loss_function: LossFunction = compute_joint_loss
    label_function: LabelFunction | None = None
    """None selects the rule that `recipe.labels` names."""

    items_per_step: ClassVar[int] = 32
    shards_per_step: ClassVar[int] = 2

    def __post_init__(self) -> None:
        self.recipe = self.recipe.fill_defaults()

    @property
    def backbone(self) -> Architecture:
        return self.cache.trunk.architecture

    @property
    def digest(self) -> str:
        """Identifies the inputs of a run that are not in the recipe: the frozen layers and the two functions."""
        functions = self.loss_function, get_label_function(self.recipe, self.label_function)
        return self.cache.trunk_digest + compute_fingerprint((functions, self.frozen_weights))

    @property
    def epoch_indices(self) -> Array:
        """The indices of the items of one epoch."""
        return np.arange(len(self.items))

    @property
    def frozen_weights(self) -> Arrays:
        """The model's arrays that this sampler does not train."""
        return {}

    def choose_default_step_count(self, dataset: Dataset) -> int:
        """The step count for a recipe that does not give the length of training."""
        return choose_step_count(dataset, self.backbone, len({item.sample for item in self.items}))

    def fit_input_standardization(self, inputs: Array) -> Standardization:
        """The standardization of the first trained layer, for the result of `collect_inputs`."""
        return self.fit_cell_standardization("projection", inputs)

    def fit_cell_standardization(self, layer: str, cells: Array, passthrough_gain: float = 1) -> Standardization:
        """The standardization of a `layer` that reads the trunk's (M, C) `cells`."""
        passthrough_weight = passthrough_gain * (self.recipe.passthrough_weight or 1)  # None without a passthrough
        return fit_standardization(layer, cells, self.backbone.count_channels(), passthrough_weight)

    @abstractmethod
    def sample_item(self, index: int, rng: np.random.Generator, get_model: ModelGetter) -> Sampled | None:
        """Examples from `items[index]`, on the host, or None if it has none."""

    @abstractmethod
    def collect_inputs(self, samples: Sequence[Sampled]) -> Array:
        """Some (M, C) inputs of the first trained layer, as float32 on the host."""

    @abstractmethod
    def compute_gradients(self, samples: Sequence[Sampled], weights: Arrays) -> tuple[Array, Arrays]:
        """One shard's terms of the step's mean loss and of its gradients. The loop sums them over the shards."""


@dataclass(frozen=True)
class SampledWindows:
    """The N windows that were sampled from one item, on the host."""

    item: TrainingItem
    inputs: Array
    """The item's (rows, columns, C) map or, with a frozen neck, the windows' (N, K) fc7."""
    windows: Windows
    targets: Array
    offsets: Array
    rng: np.random.Generator
    """The item's generator for this step, so that no random number depends on the shards."""


@dataclass
class WindowSampler(Sampler[SampledWindows]):
    """A sampler of a fixed number of windows for each item."""

    hard_negative_indices: Array | None = None
    """(items, H) indices of each item's hard negatives, after mining."""

    windows_per_item: ClassVar[int] = 16

    def label_item(self, item: TrainingItem) -> LabeledWindows:
        """The item's labelled windows."""
        return label_windows(item, self.backbone, self.recipe, self.label_function)

    def sample_balanced(
        self, item: TrainingItem, feature_map: Array, hard_indices: Array | None, rng: np.random.Generator
    ) -> SampledWindows | None:
        """A balanced sample of the item's labelled windows, or None if all are unused."""
        labeled = self.label_item(item)
        hard_indices = np.empty(0) if hard_indices is None else hard_indices
        indices = sample_window_indices(labeled, self.windows_per_item, hard_indices.astype(np.int64), rng)
        if len(indices) == 0:
            return None
        targets = build_class_targets(labeled.label[indices], labeled.target_probability[indices], self.class_count)
        return SampledWindows(item, feature_map, labeled.windows[indices], targets, labeled.offsets[indices], rng)

    def build_batch(self, samples: Sequence[SampledWindows], weights: Arrays) -> tuple[Batch, Array]:
        """The samples' windows as one batch on the device, and the permutation that sorted them by shape."""
        shapes = np.concatenate([sampled.windows.shape for sampled in samples])
        order = np.argsort(shapes, kind="stable")
        rows = [
            (sampled.targets, sampled.offsets, sample_masks(len(sampled.windows), weights, self.recipe, sampled.rng))
            for sampled in samples
        ]
        targets, offsets, masks = upload([column[order] for column in concatenate_columns(rows)], self.cache.trunk.xp)
        counts = np.bincount(shapes, minlength=self.recipe.shape_count).tolist()
        return Batch(counts, targets, offsets, masks, self.items_per_step * self.windows_per_item), order


@dataclass
class MapSampler(WindowSampler):
    """For a trainable neck on a convolutional trunk. Each item has one level, whose map is in the cache."""

    def sample_item(self, index: int, rng: np.random.Generator, get_model: ModelGetter) -> SampledWindows | None:
        item = self.items[index]
        hard_indices = None if self.hard_negative_indices is None else self.hard_negative_indices[index]
        return self.sample_balanced(item, self.cache.read_map(item.sample, item.levels[0]), hard_indices, rng)

    def collect_inputs(self, samples: Sequence[SampledWindows]) -> Array:
        return pack_cells(samples, self.backbone.blob)[0].astype(np.float32)

    def fit_input_standardization(self, inputs: Array) -> Standardization:
        cell_standardization = super().fit_input_standardization(inputs)
        if self.recipe.uses_projection:
            return cell_standardization
        # fc6 reads the cells directly. They are only scaled, because the padding of a blob must stay zero.
        std = np.tile(cell_standardization.std, self.backbone.blob**2)
        return Standardization("fc6", np.zeros_like(std), std)

    def compute_gradients(self, samples: Sequence[SampledWindows], weights: Arrays) -> tuple[Array, Arrays]:
        xp = self.cache.trunk.xp
        batch, order = self.build_batch(samples, weights)
        cells, cell_indices = pack_cells(samples, self.backbone.blob)
        cells, cell_indices = as_float32(cells, xp), xp.asarray(cell_indices[order])
        return loss_and_gradients(cells, cell_indices, batch, weights, self.loss_function, gather_backward)


def sample_masks(row_count: int, weights: Arrays, recipe: Recipe, rng: np.random.Generator) -> Array:
    """The dropout masks of `row_count` rows of a `Batch`, on the host."""
    return nn.sample_dropout_mask((row_count, sum(weights["fcA/weight"].shape[1:])), recipe.dropout, rng)


def pack_cells(samples: Sequence[SampledWindows], blob: int) -> tuple[Array, Array]:
    """The (M, C) cells that the sampled windows cover, and each window's (blob, blob) indices into them."""
    cells, packed_indices, cell_count = [], [], 0
    for sampled in samples:
        indices = compute_blob_indices(sampled.windows, [sampled.inputs.shape[:2]], blob)
        used_indices = np.unique(indices[indices != PADDING])
        cells.append(sampled.inputs.reshape(-1, sampled.inputs.shape[2])[used_indices])
        packed_indices.append(np.where(indices == PADDING, PADDING, cell_count + used_indices.searchsorted(indices)))
        cell_count += len(used_indices)
    return np.concatenate(cells), np.concatenate(packed_indices)


def subsample_cells(maps: Sequence[Array]) -> Array:
    """(M, C) float32: at most 128 evenly spaced cells of each (rows, columns, C) map."""
    cells = [feature_map.reshape(-1, feature_map.shape[2]) for feature_map in maps]
    return np.concatenate([map_cells[:: 1 + len(map_cells) // 128] for map_cells in cells]).astype(np.float32)


def score_item(model: MultiFC, cache: FeatureCache, item: TrainingItem) -> Array:
    """fcB's (windows, outputs) for all the item's windows, on the host."""
    with lock_device(model.xp):
        maps = [cache.load_map(item.sample, level) for level in model.get_trunk_levels(item.levels)]
        return model.score_images(maps, item.levels)[0].outputs
