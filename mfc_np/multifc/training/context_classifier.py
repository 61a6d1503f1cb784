"""Training the whole-image classifier, separately from the other layers: logistic regression on the pooled maps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays
from mfc_np.features.fast.float16 import as_float32
from mfc_np.features.views import View
from mfc_np.multifc.context import global_max_pool
from mfc_np.multifc.scales import FINE_SCALE
from mfc_np.multifc.training.samplers import Sampler
from mfc_np.runtime.progress import map_with_progress
from mfc_np.training.linear import fit_linear
from mfc_np.training.matching import get_class_presence
from mfc_np.training.standardization import Standardization

MAX_VIEWS = 20_000
L2_PENALTY = 30.0
MAX_ITERATIONS = 80


def train_context(sampler: Sampler[Any], views: Sequence[View], rng: np.random.Generator) -> Arrays:
    """The classifier's weights, trained on the views at the scales that it pools in inference."""
    backbone = sampler.backbone
    if not backbone.one_pass:
        views = [view for view in views if max(view.level.resized) < FINE_SCALE * backbone.input_size] or views
    views = [views[index] for index in rng.permutation(len(views))[:MAX_VIEWS].tolist()]

    def pool_view(view: View) -> Array:
        return global_max_pool(as_float32(sampler.cache.read_map(view.sample, view.level)[None]))[0]

    features = np.stack(list(map_with_progress(pool_view, views, "pooling")))
    presence = [get_class_presence(view.sample, sampler.class_count) for view in views]
    is_present, is_known = np.stack(presence, axis=1, dtype=np.float32)
    return fit_context(features, is_present, is_known, sampler.fit_cell_standardization("context", features))


def fit_context(features: Array, is_present: Array, is_known: Array, standardization: Standardization) -> Arrays:
    """The weights that predict (N, K) `is_present`, where `is_known` is 1, from (N, C) features. On the host."""
    frequencies = (is_present.sum(axis=0) + 1) / (is_known.sum(axis=0) + 2)
    initial_bias = np.log(frequencies / (1 - frequencies))
    loss = partial(nn.binary_cross_entropy, targets=is_present, weights=is_known)
    weight, bias = fit_linear(standardization.apply(features), loss, L2_PENALTY, initial_bias, MAX_ITERATIONS)
    return standardization.fold({"context/weight": weight, "context/bias": bias})
