"""The labelled windows of one training image, and balanced sampling among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.data.dataset import Sample
from mfc_np.errors import MfcError
from mfc_np.features.levels import Level
from mfc_np.features.views import View
from mfc_np.multifc.fast.labels import label_in_blocks
from mfc_np.multifc.labels import BACKGROUND, LABEL_FUNCTIONS, UNUSED, LabelFunction, Labels, compute_proxy_boxes
from mfc_np.multifc.pyramid import trunk_levels
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.settings import Settings
from mfc_np.multifc.windows import Windows, canvas_boxes, windows_of

POSITIVE_PROBABILITY = 0.5
NEAR_MISS_OVERLAP = 0.1
NO_WINDOW = -1


@dataclass(frozen=True)
class TrainingItem:
    """A training image and some of its levels. A step samples windows from a few items."""

    sample: Sample
    levels: Sequence[Level]


def list_trunk_views(items: Sequence[TrainingItem], backbone: Architecture, recipe: Recipe) -> list[View]:
    """The views that the trunk must process for these items."""
    return [
        View(item.sample, level) for item in items for level in trunk_levels(item.levels, backbone, recipe.image_size)
    ]


@dataclass(frozen=True)
class LabeledWindows:
    """Parallel arrays over an item's windows. `label` is a class index, `BACKGROUND` or `UNUSED`."""

    windows: Windows
    label: Array
    target_probability: Array
    offsets: Array
    match: Array
    """The window's object, as an index into the sample's objects. It is undefined where `label` is negative."""
    max_overlap: Array

    @property
    def is_positive(self) -> Array:
        return (self.label >= 0) & (self.target_probability >= POSITIVE_PROBABILITY)


def get_label_function(recipe: Recipe, label_function: LabelFunction | None) -> LabelFunction:
    """The user's `label_function`, or else the rule of a recipe that `fill_defaults` has returned."""
    assert recipe.labels is not None
    return label_function or LABEL_FUNCTIONS[recipe.labels]


def label_windows(
    item: TrainingItem, backbone: Architecture, recipe: Recipe, label_function: LabelFunction | None
) -> LabeledWindows:
    """Every window of the item's levels, labelled by `label_function`, or else by the recipe's rule."""
    sample, label_function = item.sample, get_label_function(recipe, label_function)
    windows = windows_of(item.levels, backbone, recipe.shapes)
    boxes = canvas_boxes(windows, backbone)
    trainable_indices = np.flatnonzero(~sample.difficult)
    label, match = np.empty((2, len(windows)), np.int64)
    probabilities, overlaps = np.empty((2, len(windows)), np.float32)
    offsets = np.zeros_like(boxes)
    for level_index, level in enumerate(item.levels):
        indices = np.flatnonzero(windows.level == level_index)
        objects = level.to_canvas(sample.boxes)
        rule_boxes = _get_proxy_boxes(objects, sample, level, backbone, recipe) if recipe.labels == "iou" else objects
        labels = apply_label_function(
            label_function, boxes[indices], rule_boxes[~sample.difficult], rule_boxes[sample.difficult]
        )
        label[indices] = match[indices] = labels.match
        probabilities[indices], overlaps[indices] = labels.target_probability, labels.max_overlap
        matched = indices[label[indices] >= 0]
        match[matched] = trainable_indices[match[matched]]
        label[matched] = sample.labels[match[matched]]
        offsets[matched] = box_ops.encode(boxes[matched], objects[match[matched]])
    return LabeledWindows(windows, label, probabilities * (label >= 0), offsets, match, overlaps)


def _get_proxy_boxes(objects: Array, sample: Sample, level: Level, backbone: Architecture, recipe: Recipe) -> Array:
    """`compute_proxy_boxes` for the sample's `objects` on one level. A crowd keeps its true box."""
    finest_size = backbone.input_size * 2 ** ((recipe.levels or Settings.levels) - 1)
    proxy_boxes = compute_proxy_boxes(objects, backbone, max(level.resized) > 0.75 * finest_size, recipe.shapes)
    proxy_boxes[sample.crowd] = objects[sample.crowd]
    return proxy_boxes


def apply_label_function(label_function: LabelFunction, windows: Array, objects: Array, ignored: Array) -> Labels:
    """The labels of one level. A user's function gets the whole level in one call, and its result is validated."""
    if label_function in LABEL_FUNCTIONS.values():
        # By the IoU rule, a lower overlap changes neither a window's label nor its sampling weight.
        min_overlap = NEAR_MISS_OVERLAP if label_function is LABEL_FUNCTIONS["iou"] else 0
        return label_in_blocks(label_function, windows, objects, ignored, min_overlap)
    labels = label_function(windows, objects, ignored)
    if not isinstance(labels, Labels):
        raise MfcError(f"label_function must return a multifc.labels.Labels, got {type(labels).__name__}")
    for name, values in vars(labels).items():
        if np.shape(values) != (len(windows),):
            raise MfcError(f"label_function must return {name} with shape ({len(windows)},), got {np.shape(values)}")
    match, probabilities = np.asarray(labels.match), np.asarray(labels.target_probability)
    if match.dtype.kind not in "iu" or not ((match >= UNUSED) & (match < len(objects))).all():
        raise MfcError(f"label_function must return match as BACKGROUND, UNUSED or an integer in [0, {len(objects)})")
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise MfcError("label_function must return target_probability in [0, 1]")
    return labels


def sample_window_indices(labeled: LabeledWindows, count: int, hard_indices: Array, rng: np.random.Generator) -> Array:
    """The indices of at most `count` windows: up to half positives, up to a quarter hard negatives, then negatives.

    Small objects and coarse levels have fewer windows, so each of theirs has a higher weight. So have near misses.
    """
    is_positive = labeled.is_positive
    positives = np.flatnonzero(is_positive)
    counts_on_object = np.bincount(labeled.match[positives])[labeled.match[positives]]
    positives = sample_weighted(positives, labeled.target_probability[positives] / counts_on_object, count // 2, rng)

    hard_indices = rng.permutation(hard_indices[hard_indices != NO_WINDOW])[: count // 4]

    is_negative = (labeled.label != UNUSED) & ~is_positive
    is_negative[hard_indices] = False
    negatives = np.flatnonzero(is_negative)
    is_near_miss = labeled.max_overlap[negatives] > NEAR_MISS_OVERLAP
    weights = np.where(labeled.label[negatives] != BACKGROUND, 3, np.where(is_near_miss, 2, 1))
    counts_on_level = np.bincount(labeled.windows.level)[labeled.windows.level[negatives]]
    negative_count = count - len(positives) - len(hard_indices)
    negatives = sample_weighted(negatives, weights / np.sqrt(counts_on_level), negative_count, rng)
    return np.concatenate([positives, hard_indices, negatives])


def sample_weighted(items: Array, weights: Array, count: int, rng: np.random.Generator) -> Array:
    """`count` of the `items`, or all, sampled without replacement with probabilities proportional to `weights`."""
    if len(items) <= count:
        return items
    keys = rng.exponential(size=len(items)) / weights  # the items with the smallest keys are a weighted sample
    return items[np.sort(np.argpartition(keys, count)[:count])]


def build_class_targets(labels: Array, probabilities: Array, class_count: int) -> Array:
    """(N, class_count + 1) targets: each row's probability for its class, and the remainder for the background."""
    targets = np.zeros((len(labels), class_count + 1), np.float32)
    targets[np.arange(len(labels)), labels] = probabilities
    targets[:, BACKGROUND] = 1 - probabilities
    return targets


def concatenate_columns(rows: Iterable[Sequence[Array]]) -> list[Array]:
    """The first arrays of all the `rows` concatenated, then their second arrays, and so on."""
    return [np.concatenate(column) for column in zip(*rows, strict=True)]
