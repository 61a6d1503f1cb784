"""The whole-image classifier: a second estimate of which classes an image holds.

Among thousands of windows, some window always looks a little like a sheep. A linear classifier on the pooled maps
makes other errors than the windows do, so together they rank images better than either does alone.
"""

from collections.abc import Callable, Mapping, Sequence

from mfc_np import nn
from mfc_np.arrays import Array

CONTEXT_LEVEL_COUNT = 2
"""Only the coarse levels are pooled: on finer ones a cell sees parts, not objects."""

CONTEXT_WEIGHT = 0.2


def global_max_pool(maps: Array) -> Array:
    """(N, C): each channel's highest value anywhere in (N, rows, columns, C) maps."""
    return maps.max(axis=(1, 2))


def context_logits(
    maps: Sequence[Array], weights: Mapping[str, Array], linear: Callable[..., Array] = nn.linear
) -> Array:
    """(N, K) logits for the presence of each class, from the trunk's maps of the coarse levels."""
    pooled = [global_max_pool(feature_map) for feature_map in maps[:CONTEXT_LEVEL_COUNT]]
    mean = sum(pooled[1:], pooled[0]) / len(pooled)
    return linear(mean, weights["context/weight"], weights["context/bias"])


def with_context(window_scores: Array, image_scores: Array) -> Array:
    """The weighted geometric mean of (N, K) window scores and the image's (K,) probabilities."""
    return window_scores ** (1 - CONTEXT_WEIGHT) * image_scores**CONTEXT_WEIGHT
