"""The gradients of MultiFC's whole heads against finite differences, in float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.seeded import make_seeded_model
from mfc_np import backbones, nn, read_dataset
from mfc_np.arrays import to_host
from mfc_np.features.fast import resampling
from mfc_np.features.resampling import build_grids, resample, resample_backward
from mfc_np.multifc import trainer
from mfc_np.multifc.blobs import scatter_add
from mfc_np.multifc.fast.blobs import compute_blob_indices, gather_backward
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.recipes import PAPER, Recipe
from mfc_np.multifc.settings import Settings
from mfc_np.multifc.training import refiner
from mfc_np.multifc.training.backprop import Batch, compute_head_gradients, loss_and_gradients
from mfc_np.multifc.training.frozen_neck import Fc7Sampler
from mfc_np.multifc.training.one_pass import OnePassSampler
from mfc_np.multifc.windows import sub_windows
from tests.geometry.strategies import box_lists
from tests.support.gradients import assert_gradients_match
from tests.support.helpers import TINY, assert_close, draw_scenes, random_normal

TRAINABLE_NECK = Settings(projection=3, fc6=7, fc_a=5, context=False)


def random_float64(seed, *shape):
    return random_normal(seed, *shape, dtype=np.float64)


def make_random_weights(backbone, settings):
    shapes = MultiFC.get_weight_shapes(backbone, settings, class_count=2)
    return {name: 0.2 * random_float64(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize(
    "settings",
    [
        TRAINABLE_NECK,
        replace(TRAINABLE_NECK, experts=1),
        replace(TRAINABLE_NECK, projection=0, passthrough=False, fc7=6, regress=False),
        replace(TRAINABLE_NECK, transfer_fc=True, regress=False),
    ],
    ids=["trainable neck", "one expert", "fc6 and fc7", "frozen neck"],
)
def test_pyramid_gradients_match_finite_differences(xp, settings):
    windows = sub_windows([(7, 6)], 6)
    windows = windows[windows.shape != 4]  # one expert gets no window at all
    host_weights, count = make_random_weights(TINY, settings), len(windows)
    masks = nn.sample_dropout_mask(
        (count, sum(host_weights["fcA/weight"].shape[1:])), 0.3, np.random.default_rng(0), xp
    )
    targets, offsets = xp.asarray(nn.softmax(random_float64(0, count, 3))), xp.asarray(random_float64(2, count, 4))
    batch = Batch(np.bincount(windows.shape).tolist(), targets, offsets, masks, count)

    def compute_gradients(weights):
        if settings.transfer_fc:
            head = compute_head_gradients(xp.asarray(random_float64(1, count, 64)), batch, weights)
            return head.loss, head.grads
        cells = xp.asarray(random_float64(1, 42, TINY.count_channels(settings.passthrough)))
        return loss_and_gradients(cells, xp.asarray(compute_blob_indices(windows, [(7, 6)], 6)), batch, weights)

    assert_gradients_match(compute_gradients, host_weights, xp)


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=4, unique=True), st.integers(0, 99)
)
def test_gather_backward_equals_scatter_add(xp, shapes, seed):
    map_sizes = [(7, 6), (6, 8)]
    indices = compute_blob_indices(sub_windows(map_sizes, 6, shapes), map_sizes, 6)
    grad = random_float64(seed, *indices.shape, 3)
    assert_close(gather_backward(xp.asarray(grad), xp.asarray(indices), 90), scatter_add(grad, indices, 90))


def compute_sampler_gradients(sampler, weights):
    """The loss and the gradients of the same examples of the first two items, on every call."""
    samples = [sampler.sample_item(index, np.random.default_rng(index), None) for index in (0, 1)]
    return sampler.compute_gradients(samples, weights)


def test_one_pass_gradients_match_finite_differences(tiny_vit, tmp_path, xp, monkeypatch):
    recipe = Recipe(projection=3, fc6=7, fc_a=5, context=False, refine=True, image_size=112, levels=2)
    items = trainer.plan_items(read_dataset(draw_scenes(tmp_path / "scenes", 2)).samples, tiny_vit, recipe)
    cache = trainer.cache_features(items, backbones.load("tiny-vit", xp), recipe, None)
    sampler = OnePassSampler(items, cache, recipe, 2)
    # No gradient flows through the proposals' coordinates, so they are constant here.
    monkeypatch.setattr(sampler, "propose_boxes", lambda sampled, _: sampled.item.sample.boxes + np.float32([[3], [8]]))
    weights = make_random_weights(tiny_vit, recipe.settings)
    assert_gradients_match(partial(compute_sampler_gradients, sampler), weights, xp, step=1e-7)


def test_pyramid_refiner_gradients_match_finite_differences(tiny, tmp_path, xp, monkeypatch):
    monkeypatch.setattr(refiner, "as_float32", lambda x, xp: xp.asarray(x.astype(np.float64)))
    recipe = Recipe(projection=3, fc6=7, fc_a=5, context=False, refine=True, scales=2)
    items = trainer.plan_items(read_dataset(draw_scenes(tmp_path / "scenes", 1)).samples, tiny, recipe)
    model = make_seeded_model(tiny, replace(recipe.settings, refine=False), xp, class_count=2)
    cache = trainer.cache_features(items, model.trunk, recipe, None)
    sampler = refiner.RefinerSampler(trainer.split_items_by_level(items), cache, recipe, 2, model=model)
    weights = {name: x for name, x in make_random_weights(tiny, recipe.settings).items() if name not in model.weights}
    assert_gradients_match(partial(compute_sampler_gradients, sampler), weights, xp, step=1e-7)


@given(box_lists(1), st.integers(0, 99))
def test_resample_backward_is_the_transpose_of_resample(xp, boxes, seed):
    grids = build_grids(boxes / 50, (3, 4), (5, 7))
    feature_map, grad = random_normal(seed, 5, 7, 2), random_normal(seed + 1, len(boxes), 3, 4, 2)
    forward = (to_host(resample(xp.asarray(feature_map), grids)) * grad).sum()
    backward = (to_host(resample_backward(xp.asarray(grad), grids)) * feature_map).sum()
    assert forward == pytest.approx(backward, abs=1e-3)


def make_random_grids(count, seed):
    """Grids on a 15 x 20 map. Some lie partly or wholly outside it."""
    rng = np.random.default_rng(seed)
    starts = rng.uniform(-6, 22, (count, 2))
    return build_grids(np.hstack([starts, starts + rng.exponential(4, (count, 2))]), (3, 4), (15, 20))


@given(st.integers(0, 40), st.integers(0, 99))
def test_fast_resample_equals_the_plain_form(count, seed):
    arguments = random_normal(seed, 15, 20, 2), make_random_grids(count, seed)
    np.testing.assert_allclose(resampling.resample(*arguments), resample(*arguments), rtol=1e-5, atol=1e-5)


@given(st.integers(0, 40), st.integers(0, 99))
def test_fast_resample_backward_equals_the_plain_form(count, seed):
    arguments = random_normal(seed, count, 3, 4, 2), make_random_grids(count, seed)
    actual, expected = resampling.resample_backward(*arguments), resample_backward(*arguments)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_each_expert_on_a_frozen_neck_gets_the_gradient_of_separate_training(tiny, tmp_path):
    recipe = replace(PAPER, fc_a=5, scales=2, dropout=0)
    items = trainer.plan_items(read_dataset(draw_scenes(tmp_path / "scenes", 4)).samples, tiny, recipe)
    sampler = Fc7Sampler(items, trainer.cache_features(items, backbones.load("tiny", fc=True), recipe, None), recipe, 2)
    sampler.cache_items()
    samples = [sampler.sample_item(i % 4, np.random.default_rng(i), None) for i in range(sampler.items_per_step)]
    weights = make_random_weights(tiny, recipe.settings)
    _, actual = sampler.compute_gradients(samples, weights)

    shapes = np.concatenate([sampled.windows.shape for sampled in samples])
    all_fc7, all_targets = sampler.collect_inputs(samples), np.concatenate([sampled.targets for sampled in samples])
    for shape in range(9):
        fc7, targets = all_fc7[shapes == shape], all_targets[shapes == shape]
        batch = Batch([len(fc7)], targets, targets[:, :0], np.ones((len(fc7), 64 + 5)), len(fc7))
        expected = compute_head_gradients(fc7, batch, {name: x[shape, None] for name, x in weights.items()}).grads
        for name, grad in expected.items():
            assert_close(actual[name][shape], grad[0])
