"""Hard negatives: the background windows that a partly trained model scores as objects. The paper's future work."""

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.multifc.labels import BACKGROUND
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.training.examples import NO_WINDOW, TrainingItem
from mfc_np.multifc.training.samplers import WindowSampler, score_item

HARD_NEGATIVES_PER_ITEM = 12
MIN_ERROR = 0.2


def hard_negatives(model: MultiFC, sampler: WindowSampler, item: TrainingItem) -> Array:
    """The indices of the item's `HARD_NEGATIVES_PER_ITEM` background windows with the highest error, highest first.

    If fewer windows have an error of at least `MIN_ERROR`, the array is padded with `NO_WINDOW`.
    """
    probabilities = nn.softmax(score_item(model, sampler.cache, item)[:, : len(model.classes) + 1])
    is_background = sampler.label_item(item).label == BACKGROUND
    errors = (1 - probabilities[:, BACKGROUND]) * is_background
    indices = np.argsort(-errors, kind="stable")[:HARD_NEGATIVES_PER_ITEM]
    indices = indices[errors[indices] >= MIN_ERROR]
    return np.pad(indices, (0, HARD_NEGATIVES_PER_ITEM - len(indices)), constant_values=NO_WINDOW)
