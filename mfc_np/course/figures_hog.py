"""Drawing histograms of oriented gradients (HOG)."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from mfc_np.arrays import Array
from mfc_np.baselines.hog.model import ORIENTATIONS


def show_hog(axis: Axes, blocks: Array, title: str = "") -> None:
    """Draw (rows, columns, 36) HOG blocks, or a template's weights, as white strokes on black.

    Each block has a stroke for each orientation. It runs along the edge, which is at a right angle to the gradient.
    The further its value is above the mean of its block, the brighter it is.
    """
    row_count, column_count, _ = blocks.shape
    values = blocks.reshape(row_count, column_count, -1, ORIENTATIONS).sum(axis=2)
    values = (values - values.mean(axis=2, keepdims=True)).clip(0)
    y, x, orientation = np.indices(values.shape).reshape(3, -1)
    angle = (orientation + 0.5) * np.pi / ORIENTATIONS
    centers = np.stack([x, y], axis=1) + 0.5
    half_strokes = np.stack([-np.sin(angle), np.cos(angle)], axis=1) / 2
    strokes = np.stack([centers - half_strokes, centers + half_strokes], axis=1)
    brightness = (values.ravel() / np.quantile(values, 0.99)).clip(0, 1) ** 2
    axis.add_collection(LineCollection(list(strokes), color="white", alpha=brightness, linewidth=1.2))
    axis.set(xlim=(0, column_count), ylim=(row_count, 0), xticks=[], yticks=[])
    axis.set(aspect=1, facecolor="black", title=title)
