"""Experts on a frozen neck, as in the paper: the windows are selected once, and their fc7 is cached."""

import copy
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np

from mfc_np.arrays import Array, Arrays, to_host
from mfc_np.features import disk
from mfc_np.features.fast.float16 import as_float32
from mfc_np.features.projection import project
from mfc_np.multifc.experts import EXPERT_WEIGHT_NAMES
from mfc_np.multifc.fast.blobs import blobs
from mfc_np.multifc.labels import BACKGROUND
from mfc_np.multifc.neck import get_neck_layers, neck
from mfc_np.multifc.training.backprop import compute_head_gradients
from mfc_np.multifc.training.examples import LabeledWindows, TrainingItem, build_class_targets, get_label_function
from mfc_np.multifc.training.samplers import ModelGetter, SampledWindows, WindowSampler
from mfc_np.multifc.windows import Windows
from mfc_np.runtime import storage
from mfc_np.runtime.fingerprint import compute_fingerprint
from mfc_np.runtime.parallel import lock_device
from mfc_np.runtime.progress import map_with_progress
from mfc_np.training.losses import compute_joint_loss
from mfc_np.training.standardization import Standardization, fit_standardization

NECK_PREFIXES = ("projection/", "fc6/", "fc7/")
TARGET_COLUMN_COUNT = 7
"""Each cached row has a window's shape, label, target probability and four offsets, and then its fc7."""

WINDOW_BATCH_SIZE = 256


def select_neck_weights(weights: Arrays) -> Arrays:
    """The weights of the layers between the trunk and the experts."""
    return {name: array for name, array in weights.items() if name.startswith(NECK_PREFIXES)}


@dataclass
class Fc7Sampler(WindowSampler):
    """Each item is an image with all its training levels. Call `cache_items` before sampling."""

    learned_neck: Arrays = field(default_factory=dict)
    """The frozen layers, if they belong to the model and not to the trunk."""
    window_counts: Array = field(default_factory=lambda: np.empty(0, np.int64))
    cache_paths: Sequence[Path] = ()
    """For each item, the number of its cached windows, and their file."""

    shards_per_step: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        inputs = get_label_function(self.recipe, self.label_function), *sorted(self.neck_weights.items())
        self._rows_digest = self.cache.trunk_digest + compute_fingerprint(inputs)

    @property
    def neck_weights(self) -> Arrays:
        return select_neck_weights(self.learned_neck or self.cache.trunk.weights.on_device)

    @property
    def neck_width(self) -> int:
        """The number of the neck's outputs."""
        return len(self.neck_weights[f"{get_neck_layers(self.neck_weights)[-1]}/bias"])

    @property
    def digest(self) -> str:
        return self._rows_digest + compute_fingerprint(self.loss_function)

    @property
    def epoch_indices(self) -> Array:
        """Each item is repeated, so that each of its windows is sampled about once in an epoch."""
        return np.repeat(np.arange(len(self.items)), -(-self.window_counts // self.windows_per_item))

    @property
    def frozen_weights(self) -> Arrays:
        return self.learned_neck

    def select_cached_windows(self, item: TrainingItem, labeled: LabeledWindows) -> Array:
        """The indices of every matched window, and of each background window with probability r."""
        is_sampled = np.random.default_rng(item.sample.seed).random(len(labeled.label)) < self.recipe.background_rate
        return np.flatnonzero((labeled.label >= 0) | ((labeled.label == BACKGROUND) & is_sampled))

    def get_cache_path(self, item: TrainingItem) -> Path:
        """The item's file. Its key covers the weights, the label function, the image, the objects and the windows."""
        sample, recipe = item.sample, self.recipe
        objects = [array.tobytes() for array in (sample.boxes, sample.labels, sample.difficult, sample.crowd)]
        selection = recipe.labels, recipe.background_rate, recipe.shapes, recipe.levels, self.cache.passthrough
        levels = [astuple(level) for level in item.levels]
        key = self._rows_digest, sample.digest, objects, selection, levels
        return disk.get_cache_path("fc7", key, self.cache.root)

    def count_windows(self, item: TrainingItem) -> tuple[int, bool]:
        """The number of the item's selected windows, and whether they are already in the cache."""
        path = self.get_cache_path(item)
        if disk.has_valid_checksum(path):
            return len(disk.read_array(path)), True
        return len(self.select_cached_windows(item, self.label_item(item))), False

    def cache_item(self, item: TrainingItem) -> None:
        """Store the targets and the fc7 of the item's selected windows."""
        labeled, weights = self.label_item(item), self.neck_weights
        indices = self.select_cached_windows(item, labeled)
        rows = np.empty((len(indices), TARGET_COLUMN_COUNT + self.neck_width), np.float16)
        targets = [labeled.windows.shape, labeled.label, labeled.target_probability, labeled.offsets]
        rows[:, :TARGET_COLUMN_COUNT] = np.column_stack([column[indices] for column in targets])
        with lock_device(self.cache.trunk.xp):
            maps = [self.cache.load_map(item.sample, level)[0] for level in item.levels]
            if "projection/weight" in weights:
                maps = [project(feature_map, weights) for feature_map in maps]
            for start in range(0, len(indices), WINDOW_BATCH_SIZE):
                batch = slice(start, start + WINDOW_BATCH_SIZE)
                fc7 = neck(blobs(maps, labeled.windows[indices[batch]], self.backbone.blob), weights)
                rows[batch, TARGET_COLUMN_COUNT:] = to_host(fc7)
        disk.write_array(self.get_cache_path(item), rows)

    def cache_items(self, executor: Executor | None = None) -> None:
        """Compute the missing files, after checking that they fit on the disk."""
        counts, is_cached = np.array(list(map_with_progress(self.count_windows, self.items, "selecting windows"))).T
        missing_items = [self.items[index] for index in np.flatnonzero(is_cached == 0).tolist()]
        byte_count = 2 * int(counts[is_cached == 0].sum()) * (TARGET_COLUMN_COUNT + self.neck_width)
        storage.check_disk_space(self.cache.root, byte_count, "the cached fc7 features")
        worker = copy.copy(self)  # a cluster's workers get only what `cache_item` reads
        worker.items, worker.loss_function = (), compute_joint_loss
        list(map_with_progress(worker.cache_item, missing_items, "caching fc7", executor))
        self.window_counts, self.cache_paths = counts, list(map(self.get_cache_path, self.items))

    def sample_item(self, index: int, rng: np.random.Generator, get_model: ModelGetter) -> SampledWindows:
        cached_rows = disk.read_array(self.cache_paths[index])
        rows = as_float32(cached_rows[rng.integers(len(cached_rows), size=self.windows_per_item)])
        shapes, labels = rows[:, :2].T.astype(np.int64)
        zeros = np.zeros_like(shapes)  # only a window's shape is needed after the neck
        windows = Windows(zeros, shapes, zeros, zeros, zeros, zeros)
        targets, offsets = build_class_targets(labels, rows[:, 2], self.class_count), rows[:, 3:TARGET_COLUMN_COUNT]
        return SampledWindows(self.items[index], rows[:, TARGET_COLUMN_COUNT:], windows, targets, offsets, rng)

    def collect_inputs(self, samples: Sequence[SampledWindows]) -> Array:
        return np.concatenate([sampled.inputs for sampled in samples])

    def fit_input_standardization(self, inputs: Array) -> Standardization:
        return fit_standardization("fcA", inputs)

    def compute_gradients(self, samples: Sequence[SampledWindows], weights: Arrays) -> tuple[Array, Arrays]:
        """Each expert gets the gradient of the mean loss of its windows, as if it were trained alone."""
        xp = self.cache.trunk.xp
        batch, order = self.build_batch(samples, weights)
        fc7 = xp.asarray(self.collect_inputs(samples)[order])
        head = compute_head_gradients(fc7, batch, weights, self.loss_function, input_grad=False)
        if len(weights["fcA/weight"]) > 1:
            factors = xp.asarray((batch.normalizer / np.maximum(batch.counts, 1)).astype(np.float32))
            for name in EXPERT_WEIGHT_NAMES:
                head.grads[name] *= factors.reshape(-1, *[1] * (head.grads[name].ndim - 1))
        return head.loss, head.grads
