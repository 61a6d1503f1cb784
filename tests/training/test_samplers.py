"""Labelling windows, selecting them, and mining hard negatives."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.seeded import make_seeded_model
from mfc_np import backbones, boxes, nn
from mfc_np.arrays import to_device, to_host
from mfc_np.features.cache import FeatureCache
from mfc_np.features.views import View
from mfc_np.multifc import recipes, trainer
from mfc_np.multifc.context import context_logits
from mfc_np.multifc.fast.labels import label_in_blocks
from mfc_np.multifc.labels import BACKGROUND, UNUSED, iou_labels, paper_labels
from mfc_np.multifc.mining import HARD_NEGATIVES_PER_ITEM, hard_negatives
from mfc_np.multifc.training.context_classifier import fit_context, train_context
from mfc_np.multifc.training.examples import sample_weighted
from mfc_np.multifc.training.frozen_neck import Fc7Sampler
from mfc_np.multifc.training.samplers import MapSampler
from mfc_np.multifc.windows import canvas_boxes, sub_windows
from mfc_np.training.standardization import fit_standardization
from tests.support.helpers import SMALL, TINY, random_normal
from tests.support.training import QUICK


def make_crowded_level(cell_count, object_count, seed=0):
    """The windows of a square map, and random objects on its canvas."""
    rng = np.random.default_rng(seed)
    centers, sizes = rng.uniform(0, 32 * cell_count, (object_count, 2)), rng.uniform(20, 260, (object_count, 2))
    objects = boxes.cxcywh_to_xyxy(centers, sizes).astype(np.float32)
    return canvas_boxes(sub_windows([(cell_count, cell_count)], 6), TINY), objects


@pytest.mark.parametrize("label_function", [iou_labels, paper_labels])
@pytest.mark.parametrize("seed", range(3))
def test_labels_in_blocks_equal_the_plain_labels(label_function, seed):
    windows, objects = make_crowded_level(40, 30, seed)
    expected = label_function(windows, objects[5:], objects[:5])
    actual = label_in_blocks(label_function, windows, objects[5:], objects[:5])
    assert {BACKGROUND, UNUSED} < set(expected.match)
    for name, values in vars(expected).items():
        np.testing.assert_array_equal(getattr(actual, name), values)


def test_min_overlap_changes_only_the_overlaps_below_it():
    windows, objects = make_crowded_level(40, 30)
    expected = iou_labels(windows, objects, objects[:0])
    actual = label_in_blocks(iou_labels, windows, objects, objects[:0], min_overlap=0.1)
    assert (actual.max_overlap < expected.max_overlap).any()
    np.testing.assert_array_equal(actual.max_overlap.clip(0.1), expected.max_overlap.clip(0.1))
    np.testing.assert_array_equal(actual.match, expected.match)


def test_compared_pairs_grow_with_the_area_at_equal_density():
    """Four times the windows and four times the objects are sixteen times the pairs for the plain rule."""

    def count_pairs(cell_count, object_count):
        pair_counts = []

        def label_and_count(windows, objects, ignored):
            pair_counts.append(len(windows) * len(objects))
            return iou_labels(windows, objects, ignored)

        windows, objects = make_crowded_level(cell_count, object_count)
        label_in_blocks(label_and_count, windows, objects, objects[:0])
        return sum(pair_counts)

    assert count_pairs(96, 400) < 6 * count_pairs(48, 100)


def test_hard_negatives_are_the_highest_scoring_background_windows(scenes):
    model = make_seeded_model(TINY, SMALL, class_count=2)
    items = trainer.split_items_by_level(trainer.plan_items(scenes.samples[:1], TINY, replace(QUICK, scales=3)))
    sampler = MapSampler(items, trainer.cache_features(items, model.trunk, QUICK, None), QUICK, 2)
    item = max(items, key=lambda item: item.levels[0].canvas)
    (head_outputs,) = model.score_images([sampler.cache.load_map(item.sample, item.levels[0])], item.levels)
    errors = 1 - nn.softmax(head_outputs.outputs[:, :3])[:, 2]
    background = np.flatnonzero(sampler.label_item(item).label == BACKGROUND)
    assert len(background) > 3 * HARD_NEGATIVES_PER_ITEM
    expected = sorted(background, key=lambda index: -errors[index])[:HARD_NEGATIVES_PER_ITEM]
    assert hard_negatives(model, sampler, item).tolist() == expected


def test_context_classifier_treats_a_difficult_object_as_unknown(scenes):
    """A red image's only object is relabelled as blue. As difficult, it counts neither as absent nor as present."""
    items = trainer.plan_items(scenes.samples, TINY, QUICK)
    sampler = MapSampler(items, trainer.cache_features(items, backbones.load("tiny"), QUICK, None), QUICK, 2)
    views = [View(item.sample, item.levels[0]) for item in items]
    red = next(view for view in views if view.sample.labels[0] == 1)

    def train_blue_bias(**changes):
        extra_views = [replace(red, sample=replace(red.sample, **changes))] * 6
        return train_context(sampler, views + extra_views, np.random.default_rng(0))["context/bias"][0]

    difficult, present = (train_blue_bias(labels=np.array([0]), difficult=np.array([flag])) for flag in (True, False))
    assert train_blue_bias() + 0.1 < difficult < present - 0.1


@pytest.mark.parametrize(("label", "expected_fraction", "tolerance"), [(0, 1, 0), (BACKGROUND, 0.1, 0.01)])
def test_paper_recipe_caches_all_positives_but_a_tenth_of_the_background(scenes, label, expected_fraction, tolerance):
    items = trainer.plan_items(scenes.samples, TINY, recipes.PAPER)
    sampler = Fc7Sampler(items, FeatureCache(backbones.load("tiny", fc=True), False), recipes.PAPER, 2)
    selected_count = total_count = 0
    for item in items:
        labeled = sampler.label_item(item)
        selected_count += (labeled.label[sampler.select_cached_windows(item, labeled)] == label).sum()
        total_count += (labeled.label == label).sum()
    assert selected_count / total_count == pytest.approx(expected_fraction, abs=tolerance)


def test_fit_context_learns_a_class_that_one_cell_indicates(xp):
    maps, present = abs(random_normal(0, 400, 6, 6, 4)), (random_normal(1, 400, 1) > 0).astype(np.float32)
    maps[:, 2, 3, 1] += 8 * present[:, 0]
    features = maps.max(axis=(1, 2))
    weights = fit_context(features, present, np.ones_like(present), fit_standardization("context", features))
    assert np.array_equal(to_host(context_logits([xp.asarray(maps)], to_device(weights, xp))) > 0, present)


def test_sample_weighted_follows_its_weights():
    rng = np.random.default_rng(0)
    samples = np.concatenate([sample_weighted(np.arange(3), np.array([1, 2, 7]), 1, rng) for _ in range(2000)])
    np.testing.assert_allclose(np.bincount(samples) / 2000, [0.1, 0.2, 0.7], atol=0.03)
