"""Dense training: its sampled gradient, its crops, its configuration, and its result on drawn discs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageColor

import mfc_np
from benchmarks.seeded import make_seeded_arrays, make_seeded_trunk_weights
from mfc_np import MfcError, backbones, train
from mfc_np.arrays import to_device, to_host
from mfc_np.data.dataset import Sample
from mfc_np.evaluation import evaluate
from mfc_np.features.projection import project, project_backward
from mfc_np.multifc import trainer
from mfc_np.multifc.dense import dense_backward, dense_forward
from mfc_np.multifc.labels import BACKGROUND, Labels
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.training import dense_config, dense_sampler
from mfc_np.multifc.windows import sub_windows
from mfc_np.training.losses import compute_joint_loss
from mfc_np.training.orientations import orient_sample
from tests.support.dense import TINY_DENSE, draw_discs

QUICK = Recipe(projection=8, fc6=24, fc_a=24, dropout=0, orientations=2, steps=2)


@pytest.fixture
def discs(home, tmp_path, monkeypatch):
    monkeypatch.setitem(backbones.ARCHITECTURES, "tiny-dense", TINY_DENSE)
    backbones.save("tiny-dense", make_seeded_trunk_weights(TINY_DENSE), "seeded")
    return mfc_np.read_dataset(draw_discs(tmp_path / "discs", 4))


def make_step(dataset, xp=np, **changes):
    """A sampler, two of its crops, and seeded weights on the host."""
    recipe = dense_config.configure_dense_recipe(replace(QUICK, context=False, **changes), dataset, TINY_DENSE)
    items = trainer.plan_items(dataset.samples, TINY_DENSE, recipe)
    cache = trainer.cache_features(items, backbones.load("tiny-dense", xp), recipe, None)
    sampler = dense_sampler.DenseSampler(items, cache, recipe, 2)
    crops = [sampler.sample_item(index, np.random.default_rng(index), None) for index in range(2)]
    return sampler, crops, make_seeded_arrays(MultiFC.get_weight_shapes(TINY_DENSE, recipe.settings, 2))


def compute_plain_gradients(sampler, crops, weights):
    cells, is_inside = np.stack([crop.cells for crop in crops]), np.stack([crop.is_inside for crop in crops])
    maps, shapes = project(cells, weights) * is_inside, sampler.recipe.shapes
    forward = dense_forward(maps, weights, 5, shapes)
    windows = sub_windows([maps.shape[1:3]] * len(crops), 5, shapes)
    targets, offsets, loss_weights = sampler.build_targets(crops, windows, forward.outputs)
    grad = compute_joint_loss(forward.outputs, targets, offsets)[1] * loss_weights[:, None]
    grad /= sampler.items_per_step * len(sampler.window_boxes)
    grad_maps, grads = dense_backward(grad, maps, forward, weights, 5, shapes)
    return grads | project_backward(grad_maps * is_inside, cells)


def make_dataset(discs, image_size, object_sizes, labels=0, image_count=20):
    """Labels without pixels: each image has square objects of these sizes."""
    sizes = np.array(object_sizes, np.float32)
    boxes, flags = sizes[:, None] * np.array([0, 0, 1, 1], np.float32), np.zeros(len(sizes), bool)
    labels = np.resize(labels, len(sizes))
    samples = [Sample(Path("x"), n, str(n), image_size, boxes, labels, flags, flags) for n in range(image_count)]
    return replace(discs, samples=samples)


@pytest.mark.parametrize("shapes", [None, [(5, 5), (3, 4)]])
def test_gradient_of_all_windows_equals_the_plain_gradient(discs, xp, monkeypatch, shapes):
    monkeypatch.setattr(dense_sampler, "BACKWARD_WINDOWS", 1e30)
    sampler, crops, weights = make_step(discs, xp, shapes=shapes)
    _, actual = sampler.compute_gradients(crops, to_device(weights, xp))
    for name, expected in compute_plain_gradients(sampler, crops, weights).items():
        np.testing.assert_allclose(to_host(actual[name]), expected, atol=1e-4 * abs(expected).max(), err_msg=name)


def test_mean_of_sampled_gradients_is_the_plain_gradient(discs):
    sampler, crops, weights = make_step(discs)
    expected = compute_plain_gradients(sampler, crops, weights)["fc6/weight"]
    actual = np.mean([sampler.compute_gradients(crops, weights)[1]["fc6/weight"] for _ in range(100)], axis=0)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_pooled_crop_is_the_mean_of_the_cells_inside_the_map():
    feature_map = np.array([[1, 3, 5], [3, 5, 9]], np.float16)[..., None]
    cells, is_inside = dense_sampler.read_crop(feature_map, -2, 0, 3, 2)
    assert (cells[0, :, 0].tolist(), is_inside[0, :, 0].tolist()) == ([0, 3, 7], [0, 1, 1])


@given(st.floats(1, 5000), st.integers(1, 6))
def test_every_object_size_is_on_some_level(size, level_count):
    box = np.array([[0, 0, size, size]])
    assert any(dense_config.is_on_level(box, octave, level_count)[0] for octave in range(level_count))


@pytest.mark.parametrize("orientation", range(8))
def test_oriented_boxes_stay_on_their_objects(discs, orientation):
    sample = orient_sample(discs.samples[0], orientation)
    pixels = sample.read().pixels
    actual = [pixels.getpixel(((x0 + x1) / 2, (y0 + y1) / 2)) for x0, y0, x1, y1 in sample.boxes.tolist()]
    assert actual == [ImageColor.getrgb(discs.classes[label]) for label in sample.labels]


@pytest.mark.parametrize(
    ("image_size", "object_sizes", "labels", "expected"),
    [
        ((640, 640), [40] * 9, 0, "resnet18-stride8"),
        ((640, 480), [40, 100] * 5, [0, 1], "resnet18-dinov2"),
        ((4000, 3000), [20, 20], [0, 1], "resnet18-stride8"),
        ((500, 375), [200] * 9, 0, "dinov2"),
        ((500, 375), [20, 30, 60, 90, 150], 0, "dinov2"),
        ((500, 375), [60], 0, "dinov2"),
    ],
)
def test_backbone_follows_the_objects(discs, image_size, object_sizes, labels, expected):
    dataset = make_dataset(discs, image_size, object_sizes, labels)
    assert dense_config.choose_backbone(dataset, Recipe())[0] == expected


def test_option_that_dense_training_lacks_selects_the_transformer(discs):
    assert dense_config.choose_backbone(make_dataset(discs, (640, 640), [40] * 9), Recipe(mine_at=0.5))[0] == "dinov2"


def test_only_a_stride8_backbone_takes_a_large_image_size():
    Recipe(image_size=2000).settings.validate_backbone(backbones.architecture("resnet18-stride8"))
    with pytest.raises(MfcError, match="at most 1400 on dinov2"):
        Recipe(image_size=2000).settings.validate_backbone(backbones.architecture("dinov2"))


def test_tiles_keep_tiny_objects_large_enough(discs):
    recipe = dense_config.configure_dense_recipe(Recipe(), make_dataset(discs, (8000, 6000), [10] * 50), TINY_DENSE)
    assert 10 * recipe.image_size / recipe.tiles == pytest.approx(dense_config.MIN_OBJECT_SIZE, rel=0.02)


def test_elongated_images_are_configured_like_their_tiles(discs):
    """An image of 2,000 x 200 pixels is searched in tiles of 400 pixels. Both data sets have the same area."""
    strips = make_dataset(discs, (2000, 200), [40] * 9 + [200], image_count=100)
    tiles = make_dataset(discs, (400, 200), [40] * 9 + [200], image_count=500)
    actual, expected = (dense_config.configure_dense_recipe(Recipe(), data, TINY_DENSE) for data in (strips, tiles))
    assert (actual.levels, actual.orientations) == (expected.levels, expected.orientations) == (2, 5)


@pytest.mark.parametrize("changes", [{"mine_at": 0.5}, {"refine": True}, {"square": True}, {"scales": 2}])
def test_unsupported_field_is_refused_by_name(discs, changes):
    with pytest.raises(MfcError, match=next(iter(changes))):
        trainer.train(discs, backbones.load("tiny-dense"), replace(QUICK, **changes))


def test_label_function_takes_effect(discs):
    def label_background(windows, objects, ignored):
        return Labels(np.full(len(windows), BACKGROUND), np.zeros(len(windows)), np.zeros(len(windows)))

    sampler, _, _ = make_step(discs)
    sampler.label_function = label_background
    assert (sampler.sample_item(0, np.random.default_rng(0), None).labels == BACKGROUND).all()


def test_loss_function_takes_effect(discs):
    sampler, crops, weights = make_step(discs)
    sampler.loss_function = lambda outputs, targets, offsets: (0.0, np.zeros_like(outputs))
    assert not any(grad.any() for grad in sampler.compute_gradients(crops, weights)[1].values())


def test_model_detects_objects_on_two_levels(discs, tmp_path):
    train_set, test_set = (
        mfc_np.read_dataset(draw_discs(tmp_path / str(seed), 6, (32, 140), (640, 420), seed)) for seed in (1, 2)
    )
    model = trainer.train(train_set, backbones.load("tiny-dense"), replace(QUICK, steps=300, rate=1e-2))
    assert model.settings.levels == 2
    assert evaluate(model, test_set).mean["box"] > 0.9


def test_command_without_validation_images_chooses_thresholds_that_count(discs, tmp_path):
    options = ["--backbone", "tiny-dense", "--steps", "200", "--orientations", "2", "--out", str(tmp_path / "m.h5")]
    train.main(["--data", str(tmp_path / "discs"), *options])
    (sample,) = mfc_np.read_dataset(draw_discs(tmp_path / "new", 1, seed=5)).samples
    actual = mfc_np.load(tmp_path / "m.h5")(sample.path).counts
    assert [actual[name] for name in discs.classes] == np.bincount(sample.labels).tolist()
