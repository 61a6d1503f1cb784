"""The target of each training window (paper, section 3.2). All boxes here are on a level's canvas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.multifc.windows import Shape, window_shapes
from mfc_np.training.matching import find_best_matches

BACKGROUND = -1
UNUSED = -2

BACKGROUND_IOU = 0.3
POSITIVE_IOU = 0.45
PERFECT_IOU = 0.6
"""The IoUs at which the default rule's target probability is 0, 0.5 and 1."""

CENTER_RADIUS = 0.3
MIN_CENTER_RADIUS = 6
"""The radius of `center_labels`, as a fraction of the object's width and height, and its minimum in pixels.

At stride 8, every point is within the minimum radius of a window's centre.
"""

MIN_OBJECT_CELLS = 0.625
"""An object that is smaller than this many cells of the finest level has too few pixels to train on."""


@dataclass(frozen=True)
class Labels:
    """Parallel (N,) arrays over the windows."""

    match: Array
    """The index of the window's object, or `BACKGROUND` or `UNUSED`."""
    target_probability: Array
    """The target for that object's class; the background gets the remainder. From 0.5, the window is a positive."""
    max_overlap: Array
    """The window's highest overlap with an object, by the rule's measure. Above 0.1, a negative is sampled more."""


type LabelFunction = Callable[[Array, Array, Array], Labels]
"""A function with the arguments and the result of `paper_labels`."""


def paper_labels(windows: Array, objects: Array, ignored: Array) -> Labels:
    """The labels of (N, 4) windows by the paper's rule.

    A positive window is at least half covered by exactly one object, and contains at least 65% of that object.
    For a background window both fractions are at most 0.1, for every object, `ignored` or not.
    """
    all_objects = np.concatenate([objects, ignored])
    intersections = box_ops.intersection(windows, all_objects)
    window_fractions = intersections / box_ops.area(windows)[:, None]
    object_fractions = intersections / box_ops.area(all_objects)
    is_positive = ((window_fractions >= 0.5) & (object_fractions >= 0.65))[:, : len(objects)]
    is_background = ((window_fractions <= 0.1) & (object_fractions <= 0.1)).all(axis=1)
    match = np.where(is_background, BACKGROUND, UNUSED)
    match = np.where(is_positive.sum(axis=1) == 1, is_positive @ np.arange(len(objects)), match)
    return Labels(match, (match >= 0).astype(np.float32), window_fractions.max(axis=1, initial=0))


def iou_labels(windows: Array, objects: Array, ignored: Array) -> Labels:
    """The labels of (N, 4) windows by the default rule: each is matched to the object with the highest IoU.

    The target probability rises from 0 at an IoU of 0.3 to 1 at 0.6. So, unlike the paper's rule, this one trains a
    loose window to score lower than a tight one. A window on an `ignored` box is never background.
    """
    object_indices, ious = find_best_matches(windows, objects)
    match = np.where(ious > BACKGROUND_IOU, object_indices, BACKGROUND)
    ignored_fractions = box_ops.intersection(windows, ignored) / box_ops.area(windows)[:, None]
    is_ignored = ((box_ops.iou(windows, ignored) > BACKGROUND_IOU) | (ignored_fractions > 0.5)).any(axis=1)
    match[is_ignored & (ious < POSITIVE_IOU)] = UNUSED
    probabilities = ((ious - BACKGROUND_IOU) / (PERFECT_IOU - BACKGROUND_IOU)).clip(0, 1)
    return Labels(match, probabilities * (match >= 0), ious)


def center_labels(windows: Array, objects: Array, ignored: Array) -> Labels:
    """The labels of (N, 4) windows by dense training's rule: a window is positive if it is centred on an object.

    The window's size does not matter, since box regression gives the object's size. The distance between two centres
    is measured in radii, and the nearest object within one radius is the match.
    """
    all_objects = np.concatenate([objects, ignored])
    if len(all_objects) == 0:
        return Labels(np.full(len(windows), BACKGROUND), *np.zeros((2, len(windows)), np.float32))
    radii = np.maximum(CENTER_RADIUS * box_ops.box_sizes(all_objects), MIN_CENTER_RADIUS)
    radii[len(objects) :] *= 0.5 / CENTER_RADIUS  # no window inside an ignored box is background
    (window_x, window_y), (object_x, object_y) = box_ops.centers(windows).T, box_ops.centers(all_objects).T
    distances = np.hypot((window_x[:, None] - object_x) / radii[:, 0], (window_y[:, None] - object_y) / radii[:, 1])
    is_ignored = (distances[:, len(objects) :] < np.sqrt(2)).any(axis=1)
    distances[:, len(objects) :] = np.inf
    closeness = (1 - distances.min(axis=1)).clip(0)
    match = np.where(closeness > 0, distances.argmin(axis=1), np.where(is_ignored, UNUSED, BACKGROUND))
    return Labels(match, (match >= 0).astype(np.float32), closeness)


LABEL_FUNCTIONS: dict[str, LabelFunction] = {"iou": iou_labels, "paper": paper_labels, "center": center_labels}
"""The function for each value of `Recipe.labels`."""


def compute_proxy_boxes(
    objects: Array, backbone: Architecture, is_finest_level: bool, shapes: Sequence[Shape] | None = None
) -> Array:
    """For each object, a box with the same centre and area, and an aspect ratio that the windows have.

    No window has a high IoU with a thin object such as a bottle. On the finest level, small objects are also enlarged
    to nearly the smallest window, as no other level can detect them. Box regression still learns the true box.
    """
    window_sizes = backbone.stride * np.array(shapes or window_shapes(backbone.blob)) + backbone.extra
    window_ratios = window_sizes[:, 1] / window_sizes[:, 0]
    widths, heights = box_ops.box_sizes(objects).T
    sizes = np.sqrt(widths * heights)
    root_ratios = np.sqrt((widths / heights).clip(float(window_ratios.min()), float(window_ratios.max())))
    if is_finest_level:
        min_window_size = float(np.sqrt(window_sizes.prod(axis=1)).min())
        sizes = np.where(sizes >= MIN_OBJECT_CELLS * backbone.stride, np.maximum(sizes, 0.8 * min_window_size), sizes)
    extents = np.stack([sizes * root_ratios, sizes / root_ratios], axis=1)
    return box_ops.cxcywh_to_xyxy(box_ops.centers(objects), extents)
