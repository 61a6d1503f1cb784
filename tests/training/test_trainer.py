"""MultiFC's `train`, on drawn scenes and tiny trunks."""

from dataclasses import replace

import numpy as np
import pytest

import mfc_np
from mfc_np import MfcError, backbones, evaluation
from mfc_np.boxes import box_sizes
from mfc_np.detector import Options
from mfc_np.multifc import recipes, trainer
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.training import head_trainer
from tests.support.helpers import TINY, assert_close, draw_scenes, make_voc_xml
from tests.support.threads import use_thread_count
from tests.support.training import CASES, find_changed_weights, replace_objects, train_case


@pytest.mark.parametrize(
    ("case", "changes", "min_box_ap"),
    [
        ("pyramid", {"shapes": [(3, 6), (6, 3), (6, 6)], "refine": False}, 35),
        ("pyramid", {}, 70),
        ("one pass", {"image_size": 196}, 70),
    ],
    ids=["three shapes", "refined pyramid", "one pass"],
)
def test_saved_model_detects_new_objects(scenes, tmp_path, case, changes, min_box_ap):
    train_set = mfc_np.read_dataset(draw_scenes(tmp_path / "train", 24))
    test_set = mfc_np.read_dataset(draw_scenes(tmp_path / "new", 10, seed=1))
    mfc_np.save(train_case(train_set, case, steps=100, mine_at=None, **changes), tmp_path / "m.h5")
    actual = evaluation.evaluate(mfc_np.load(tmp_path / "m.h5"), test_set).mean
    assert actual["point"] > 90
    assert actual["box"] > min_box_ap


def test_each_window_shape_gets_an_expert(scenes):
    assert len(train_case(scenes, "pyramid", shapes=[(3, 6), (6, 3)], steps=2).weights["fcA/weight"]) == 2


def test_learned_neck_is_frozen_while_the_experts_train(scenes):
    short, long = (train_case(scenes, "paper narrow", steps=steps) for steps in (2, 6))
    assert short.weights["fc6/weight"].shape == (6 * 6 * 32, 16)
    assert find_changed_weights(short, long) == {"fcA/weight", "fcA/bias", "fcB/weight", "fcB/bias"}


def test_refiner_run_leaves_the_other_weights_unchanged(scenes):
    plain, refined = (train_case(scenes, "pyramid", refine=refine, steps=2) for refine in (False, True))
    assert "refine/projection/weight" in refined.weights
    assert find_changed_weights(plain, refined) == set()


@pytest.mark.parametrize("case", ["pyramid", "paper", "one pass"])
def test_every_device_trains_the_same_model(scenes, device, case):
    actual, expected = (train_case(scenes, case, name, optimizer="sgd", steps=3) for name in (device, "cpu"))
    assert actual.training["losses"] == pytest.approx(expected.training["losses"], rel=0.02)
    for name in {"fcB/weight", "refine/fcB/weight"} & set(expected.weights):
        assert_close(actual.weights[name], expected.weights[name], 0.05)


@pytest.mark.parametrize("case", ["pyramid", "paper", "one pass"])
def test_thread_count_does_not_change_the_model(scenes, tmp_path, monkeypatch, case):
    models = []
    monkeypatch.setenv("MFC_BACKBONES", str(backbones.get_backbone_path("tiny").parent))
    for thread_count in (1, 3, 8):
        monkeypatch.setenv("MFC_HOME", str(tmp_path / f"home{thread_count}"))  # so that features are computed again
        widths = {} if case == "paper" else {"fc6": 200}  # a narrow layer is never split between threads
        with use_thread_count(thread_count):
            models.append(train_case(scenes, case, steps=4, **widths))
    assert [find_changed_weights(models[0], model) for model in models[1:]] == [set(), set()]


def test_passthrough_weight_takes_effect_without_a_projection(scenes):
    changes = {"projection": 0, "context": False, "steps": 1}
    first, second = (train_case(scenes, "pyramid", passthrough_weight=weight, **changes) for weight in (0.4, 1))
    assert "fc6/weight" in find_changed_weights(first, second)


def test_seed_changes_the_model(scenes):
    first, second = (train_case(scenes, "pyramid", seed=seed, steps=2) for seed in (0, 1))
    assert {"fcA/weight", "refine/fcA/weight"} <= find_changed_weights(first, second)


@pytest.mark.parametrize(("shared_until", "expected_count"), [(0.5, 9), (1, 1)])
def test_experts_differ_only_after_the_shared_steps(scenes, shared_until, expected_count):
    weight = train_case(scenes, "pyramid", shared_until=shared_until, refine=False).weights["fcA/weight"]
    assert len(weight) == 9
    assert len(np.unique(weight, axis=0)) == expected_count


@pytest.mark.parametrize(("epochs", "expected_steps"), [(0.01, 1), (4, 3), (8, 6)])
def test_epochs_decide_the_step_count_on_a_small_set(scenes, epochs, expected_steps):
    """An epoch is six images, and a step takes eight."""
    assert train_case(scenes, "one pass", steps=None, epochs=epochs).training["steps"] == expected_steps


@pytest.mark.parametrize(("epochs", "expected_steps"), [(None, 50), (0.001, 1)])
def test_minimum_step_count_applies_only_to_the_default_length(scenes, monkeypatch, epochs, expected_steps):
    monkeypatch.setattr(head_trainer, "MIN_STEPS", 50)
    model = train_case(scenes, "paper", steps=None, default_epochs=0.001, epochs=epochs)
    assert model.training["steps"] == expected_steps


def test_numpy_scalars_give_the_same_saved_model(scenes, tmp_path):
    fields = {"seed": np.int64(1), "steps": np.int32(2), "dropout": np.float32(0.25), "context": np.False_}
    mfc_np.save(train_case(scenes, "pyramid", **fields), tmp_path / "numpy.h5")
    mfc_np.save(train_case(scenes, "pyramid", **{name: x.item() for name, x in fields.items()}), tmp_path / "python.h5")
    actual, expected = mfc_np.load(tmp_path / "numpy.h5"), mfc_np.load(tmp_path / "python.h5")
    assert actual.training == expected.training
    assert find_changed_weights(actual, expected) == set()


@pytest.mark.parametrize("seed", [-1, 0.5, None, "1"])
def test_invalid_seed_is_rejected(scenes, seed):
    with pytest.raises(MfcError, match="seed must be an integer"):
        train_case(scenes, "pyramid", seed=seed)


def test_model_trained_on_tiles_searches_tiles(scenes, caplog):
    model = train_case(scenes, "one pass", tiles=120, mine_at=None)
    assert "training on tiny-vit with 2 levels, image size 112 pixels, tiles of 120 pixels" in caplog.messages
    max_object_size = max(box_sizes(sample.boxes).max() for sample in scenes.samples)
    assert (model.tile_size, max(model.object_sizes)) == (120, max_object_size)
    whole, tiled = (model.detect(scenes.samples[:1], Options(conf=0, tiles=tiles))[0] for tiles in (False, None))
    assert whole.score_maps.shape != tiled.score_maps.shape


def test_chosen_tile_size_is_not_rejected_by_the_tile_limit(scenes, monkeypatch):
    def stop_before_caching(*args):
        raise InterruptedError

    monkeypatch.setattr(trainer, "cache_features", stop_before_caching)
    monkeypatch.setattr("mfc_np.inference.tiles.MAX_TILES", 100)
    dataset = replace_objects(scenes.subset(1), (2000, 1500), 10)
    with pytest.raises(InterruptedError):
        train_case(dataset, "pyramid")
    with pytest.raises(MfcError, match="choose a larger tile size"):
        train_case(dataset, "pyramid", tiles=160)


@pytest.mark.parametrize(
    ("backbone", "recipe", "message"),
    [
        ("tiny", recipes.PAPER, "fc=True"),
        ("tiny-vit", recipes.PAPER, "tiny-vit has none"),
        ("tiny", Recipe(shapes=[(3, 7)]), "must fit"),
        ("tiny", Recipe(projection=8, scales=3, largest_scale=1.3), "scales must be at most 2"),
        ("tiny", Recipe(image_size=400), "one-pass"),
        ("tiny", Recipe(refine=True, regress=False), "regress=True"),
        ("tiny-vit", Recipe(projection=8, scales=2), "scales=2 has no effect"),
    ],
)
def test_recipe_that_the_trunk_cannot_run_is_rejected_before_caching(scenes, home, backbone, recipe, message):
    with pytest.raises(MfcError, match=message):
        trainer.train(scenes, backbones.load(backbone), recipe)
    assert not (home / "features").exists()


def test_coverage_message_counts_a_tiny_object_but_not_a_thin_one(scenes, caplog):
    objects = [("speck", (50, 50, 51, 51)), ("pole", (150, 10, 156, 140))]
    scenes.samples[0].path.with_suffix(".xml").write_text(make_voc_xml(objects))
    train_case(mfc_np.read_dataset(scenes.samples[0].path.parent), "pyramid", steps=1, scales=3, refine=False)
    assert "crowded): 1 (speck 1)\nclasses without a positive window: speck\n" in caplog.text


def test_data_set_of_difficult_objects_is_rejected(scenes):
    dataset = replace(scenes, samples=[replace(sample, difficult=~sample.difficult) for sample in scenes.samples])
    with pytest.raises(MfcError, match=r"no trainable objects: every object is difficult or iscrowd \(count: 6\)"):
        train_case(dataset, "pyramid")


@pytest.mark.parametrize("case", CASES)
def test_one_labelled_image_is_enough_to_train(scenes, case):
    model = train_case(scenes.subset(1), case, steps=2)
    assert model.training["images"] == 1
    assert np.isfinite(model.training["losses"]).all()


def test_edited_trunk_layers_change_the_model(scenes):
    trunk, recipe = backbones.load("tiny"), replace(CASES["pyramid"][1], steps=1, refine=False)
    original = trainer.train(scenes, trunk, recipe)
    convolution, pool = TINY.top
    trunk.architecture = replace(TINY, top=(replace(convolution, relu=False), pool))
    assert "projection/weight" in find_changed_weights(original, trainer.train(scenes, trunk, recipe))
