"""Bicubic resizing of a map, which a transformer needs for its position embeddings."""

import numpy as np

from mfc_np.arrays import Array, module_of, upload

CUBIC_SLOPE = -0.75
"""The slope of the cubic kernel at distance 1. This is PyTorch's value, with which DINOv2 was trained."""


def build_bicubic_matrix(old_size: int, new_size: int) -> Array:
    """The (new_size, old_size) host matrix for one axis: a new cell is a weighted sum of the 4 nearest old ones."""
    centers = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5
    matrix = np.zeros((new_size, old_size))
    for offset in (-1, 0, 1, 2):
        neighbors = np.floor(centers).astype(int) + offset
        distance = abs(centers - neighbors)
        inner_weights = (CUBIC_SLOPE + 2) * distance**3 - (CUBIC_SLOPE + 3) * distance**2 + 1
        outer_weights = CUBIC_SLOPE * (distance**3 - 5 * distance**2 + 8 * distance - 4)
        neighbors = neighbors.clip(0, old_size - 1)  # past the edge, the edge cell is repeated
        matrix[np.arange(new_size), neighbors] += np.where(distance <= 1, inner_weights, outer_weights)
    return matrix


def resize_bicubic(x: Array, rows: int, columns: int) -> Array:
    """An (H, W, C) map resized to (rows, columns, C)."""
    height, width, channels = x.shape
    matrices = [
        build_bicubic_matrix(height, rows).astype(x.dtype),
        build_bicubic_matrix(width, columns).astype(x.dtype),
    ]
    y_weights, x_weights = upload(matrices, module_of(x))
    x = y_weights @ x.reshape(height, width * channels)
    return x_weights @ x.reshape(rows, width, channels)
