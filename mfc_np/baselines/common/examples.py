"""Selection of a baseline's training images and boxes."""

import logging

import numpy as np

from mfc_np.arrays import Array
from mfc_np.data.dataset import Dataset
from mfc_np.training.matching import require_objects
from mfc_np.training.tiled import tile_dataset

logger = logging.getLogger(__name__)


def limit_image_count(dataset: Dataset, max_count: int) -> Dataset:
    """Return a random subset of at most `max_count` images, for a trainer that keeps all its examples in memory."""
    if len(dataset.samples) > max_count:
        logger.info("this detector trains on a random %d of the %d images", max_count, len(dataset.samples))
    return dataset.subset(max_count)


def tile_training_images(dataset: Dataset) -> Dataset:
    """Split each elongated image into tiles, as inference does. Raise `MfcError` if there is no trainable object."""
    tiled_dataset = tile_dataset(dataset, None)
    require_objects(tiled_dataset)
    return tiled_dataset


def sample_boxes(
    is_positive: Array, is_negative: Array, count: int, positive_fraction: float, rng: np.random.Generator
) -> Array:
    """Return the indices of at most `count` random boxes from two (N,) masks.

    Positives come first, and are at most `positive_fraction` of `count`. The remainder are negatives.
    """
    positive_indices = rng.permutation(np.flatnonzero(is_positive))[: round(positive_fraction * count)]
    negative_indices = rng.permutation(np.flatnonzero(is_negative))[: count - len(positive_indices)]
    return np.concatenate([positive_indices, negative_indices])
