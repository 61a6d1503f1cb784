"""Inputs and plain results for the tests of trunks."""

import numpy as np


def make_random_canvases(backbone, *shapes):
    """Stacks of (images, rows, columns) cells."""
    rng = np.random.default_rng(0)
    sizes = [
        (batch_size, *(backbone.stride * size + backbone.extra for size in sizes_in_cells), 3)
        for batch_size, *sizes_in_cells in shapes
    ]
    return [rng.integers(0, 256, size, np.uint8) for size in sizes]


def compute_plain_maps(backbone, weights, canvases):
    return backbone.passthrough(*backbone.forward(weights, canvases - np.float32(backbone.mean)))
