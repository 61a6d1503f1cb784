"""The initial weights of a run."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import scipy.linalg

from mfc_np.arrays import Array, Arrays

OUTPUT_GAIN = 0.1


def initialize_weights(
    shapes: Mapping[str, tuple[int, ...]], rng: np.random.Generator, output_layers: Collection[str]
) -> Arrays:
    """Zero biases and normally distributed weights. The last axis of each weight is its outputs.

    Hidden layers get He initialization, which preserves the variance of the activations through a ReLU.
    The `output_layers` start near zero.
    """
    weights = {}
    for name, shape in shapes.items():
        layer, _, suffix = name.rpartition("/")
        if suffix == "weight":
            gain = OUTPUT_GAIN if layer in output_layers else math.sqrt(2)
            fan_in = math.prod(shape[:-1])
            weights[name] = rng.standard_normal(shape, np.float32) * (gain / math.sqrt(fan_in))
        else:
            weights[name] = np.zeros(shape, np.float32)
    return weights


def compute_pca_projection(cells: Array, component_count: int) -> Array:
    """A (C, component_count) projection onto the principal components of centred (M, C) `cells`.

    The components are partly whitened, and scaled so that the outputs have a standard deviation of about 1.
    """
    channel_count = cells.shape[1]
    covariance = cells.T @ cells / len(cells)
    index_range = channel_count - component_count, channel_count - 1
    variances, components = scipy.linalg.eigh(covariance, subset_by_index=index_range)
    variances = variances.clip(0) + 0.01 * variances.mean() + 1e-6
    root_std = variances**0.25
    components = components / (root_std * np.sqrt((root_std**2).mean()))
    return np.ascontiguousarray(components, np.float32)
