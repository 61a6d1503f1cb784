"""Training of the baselines, on drawn scenes with a tiny trunk."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from threadpoolctl import threadpool_limits

import mfc_np
from mfc_np import MfcError, backbones, evaluate, evaluation, models, train
from mfc_np.arrays import get_device_module
from mfc_np.baselines.faster_rcnn.model import FasterRCNN
from mfc_np.baselines.oquab import trainer as oquab
from mfc_np.features.cache import FeatureCache
from mfc_np.multifc.training.examples import TrainingItem
from mfc_np.training import checkpoint, loop
from tests.support.helpers import assert_close, draw_scenes, make_voc_xml
from tests.support.threads import use_thread_count

SHARED_MAP_DETECTORS = ("fast-rcnn", "faster-rcnn", "yolo")
DETECTORS = ("hog", "rcnn", *SHARED_MAP_DETECTORS, "oquab")

SMALL_RECIPE_FIELDS = {
    "hog": {"side": 240, "negative_images": 4, "negatives": 40, "rounds": 2, "penalty": 1},
    "rcnn": {"projection": 8, "proposals": 40, "svm_penalty": 1, "ridge_penalty": 100},
    "oquab": {"projection": 8, "fc6": 16, "fc_a": 16, "levels": 2, "steps": 2, "rate": 1e-2},
    **{name: {"projection": 8, "hidden": 32, "scale": 2, "steps": 2, "rate": 1e-2} for name in SHARED_MAP_DETECTORS},
}


def make_small_recipe(name, **changes):
    return replace(models.DETECTOR_REGISTRY[name].recipe, **SMALL_RECIPE_FIELDS[name] | changes)


def train_small_model(name, dataset, xp=np, **changes):
    spec = models.DETECTOR_REGISTRY[name]
    trunk = backbones.load("tiny", xp) if spec.needs_backbone else xp
    return spec.train(dataset, trunk, make_small_recipe(name, **changes))


def run_train(name, data, output_path, monkeypatch, *arguments):
    """Run the command with the small recipe, and return the model."""
    monkeypatch.setattr(f"mfc_np.baselines.{name.replace('-', '_')}.trainer.RECIPE", make_small_recipe(name))
    backbone = [] if name == "hog" else ["--backbone", "tiny"]
    assert train.main(["--data", str(data), "--out", str(output_path), "--detector", name, *backbone, *arguments]) == 0
    return mfc_np.load(output_path)


def read_scenes(directory, count, seed=0):
    return mfc_np.read_dataset(draw_scenes(directory, count, seed))


def assert_same_weights(actual, expected):
    np.testing.assert_equal(dict(actual.weights), dict(expected.weights))


@pytest.fixture
def scenes(tiny, tmp_path):
    return read_scenes(tmp_path / "scenes", 3)


@pytest.mark.parametrize("name", [*SHARED_MAP_DETECTORS, "oquab"])
def test_the_steps_option_takes_effect(scenes, tmp_path, monkeypatch, name):
    model = run_train(name, tmp_path / "scenes", tmp_path / "m.h5", monkeypatch, "--steps", "3")
    assert (model.detector_type, model.training["steps"]) == (name, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "min_ap"),
    [
        ("hog", [], 55),  # the two classes differ only in colour, which HOG hardly encodes
        ("rcnn", [], 85),
        ("fast-rcnn", ["--steps", "80"], 85),
        ("faster-rcnn", ["--steps", "80"], 85),
        ("faster-rcnn", ["--steps", "35", "--fine-tune"], 70),
        ("yolo", ["--steps", "80"], 75),
    ],
)
def test_a_trained_model_detects_objects_in_new_images(tiny, tmp_path, monkeypatch, capsys, name, arguments, min_ap):
    model_path, data = tmp_path / "m.h5", draw_scenes(tmp_path / "train", 24)
    model = run_train(name, data, model_path, monkeypatch, "--holdout", "0", *arguments)
    assert ("conv3/weight" in model.weights) == ("--fine-tune" in arguments)
    evaluate.main(["--data", str(draw_scenes(tmp_path / "new", 12, seed=1)), "--model", str(model_path), "--json"])
    assert json.loads(capsys.readouterr().out)["mean"]["box"] > min_ap


@pytest.mark.parametrize("name", ["faster-rcnn", "yolo"])  # Faster R-CNN has all the layers of Fast R-CNN
def test_a_shared_map_detector_learns_on_a_transformer(tiny_vit, tmp_path, name):
    spec = models.DETECTOR_REGISTRY[name]
    recipe = make_small_recipe(name, scale=spec.recipe.scale, projection=16, image_size=210, steps=80)
    mfc_np.save(spec.train(read_scenes(tmp_path / "train", 24), backbones.load("tiny-vit"), recipe), tmp_path / "m.h5")
    model = mfc_np.load(tmp_path / "m.h5")
    assert model.plan((200, 100)).resized == (210, 112)
    assert evaluation.evaluate(model, read_scenes(tmp_path / "new", 12, seed=1)).mean["box"] > 75


def test_oquab_learns_locations_from_image_labels(tiny, tmp_path):
    model = train_small_model("oquab", read_scenes(tmp_path / "train", 16), steps=25)
    actual = evaluation.evaluate(model, read_scenes(tmp_path / "new", 12, seed=1)).mean
    assert actual["classification"] > 95 and actual["point"] > 90


def test_oquab_trains_without_a_passthrough(scenes, tiny):
    model = train_small_model("oquab", scenes, passthrough=False)
    assert len(model.weights["projection/weight"]) == tiny.count_channels()


def test_oquab_does_not_read_the_boxes(scenes):
    samples = [replace(sample, boxes=sample.boxes / 10) for sample in scenes.samples]
    actual = train_small_model("oquab", replace(scenes, samples=samples))
    assert_same_weights(actual, train_small_model("oquab", scenes))


@pytest.mark.parametrize(("is_difficult", "expected"), [(False, [1, 0]), (True, [oquab.NO_TARGET, 0])])
def test_oquab_has_no_target_for_a_class_whose_objects_are_all_difficult(scenes, is_difficult, expected):
    model, sample = train_small_model("oquab", scenes), replace(scenes.samples[0], difficult=np.array([is_difficult]))
    level = oquab.plan_item(sample, model.trunk.architecture, make_small_recipe("oquab")).levels[0]
    sampler = oquab.BestWindowSampler([TrainingItem(sample, [level])], FeatureCache(model.trunk, True), oquab.RECIPE, 2)
    targets = sampler.sample_item(0, np.random.default_rng(0), lambda: model).targets.max(axis=0)
    assert targets[[sample.labels[0], 1 - sample.labels[0]]].tolist() == expected


@pytest.mark.parametrize("name", DETECTORS)
def test_training_gives_the_cpus_model_on_every_device(scenes, device, monkeypatch, name):
    # On a uniform colour many anchors have equal logits, and rounding would determine the proposals.
    proposals = np.concatenate([sample.boxes + shift for sample in scenes.samples for shift in (-30, -5, 5, 30)])
    monkeypatch.setattr(FasterRCNN, "select_proposals", lambda *args: proposals)
    changes = {"hog": {"rounds": 1}, "faster-rcnn": {"fine_tune": True}}.get(name, {})
    actual = train_small_model(name, scenes, get_device_module(device), **changes)
    expected = train_small_model(name, scenes, np, **changes)
    if name in ("hog", "rcnn"):  # they record no losses
        layer = "svm2/weight" if name == "hog" else "svm/weight"
        assert expected.weights[layer].any()
        assert_close(actual.weights[layer], expected.weights[layer], 0.05)
    else:
        assert len(expected.training["losses"]) >= 2
        assert actual.training["losses"] == pytest.approx(expected.training["losses"], rel=0.02)
    assert_close(*(model(scenes.samples[0].path).class_scores for model in (actual, expected)), 0.05)


@pytest.mark.parametrize("name", DETECTORS)
def test_the_thread_count_does_not_change_the_model(scenes, name):
    dataset = replace(scenes, classes=(*scenes.classes, *"cdefgh"))  # BLAS uses threads only for large matrices
    trained_models = []
    for thread_count in (1, 3):
        with use_thread_count(thread_count), threadpool_limits(thread_count, "blas"):
            trained_models.append(train_small_model(name, dataset, **({"rounds": 1} if name == "hog" else {})))
    assert_same_weights(*trained_models)


def test_alternating_training_resumes_exactly_in_each_of_its_steps(scenes, home, monkeypatch):
    expected, save = train_small_model("faster-rcnn", scenes, fine_tune=True), checkpoint.Checkpoint.save
    checkpoint.release_finished_checkpoints()

    def save_then_interrupt(self, state):
        save(self, state)
        if state.optimizer.step_count == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(checkpoint.Checkpoint, "save", save_then_interrupt)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            train_small_model("faster-rcnn", scenes, fine_tune=True)
    assert_same_weights(train_small_model("faster-rcnn", scenes, fine_tune=True), expected)
    checkpoint.release_finished_checkpoints()
    assert not any((home / "checkpoints").iterdir())


def test_fine_tuning_changes_the_last_block(scenes):
    model = train_small_model("faster-rcnn", scenes, fine_tune=True)
    assert not np.array_equal(model.weights["conv3/weight"], model.trunk.weights["conv3/weight"])


def test_an_edit_to_a_fine_tuned_block_takes_effect_after_the_first_call(scenes):
    model, image = train_small_model("yolo", scenes, fine_tune=True), scenes.samples[0].read()
    level = model.plan(image.size)
    unedited_map = model.convolve(image, level)
    model.weights["conv3/weight"] = -model.weights["conv3/weight"]
    expected = type(model)(model.trunk, model.classes, dict(model.weights), model.settings).convolve(image, level)
    assert abs(expected - unedited_map).max() > 0.1
    assert_close(model.convolve(image, level), expected)


@pytest.fixture
def samples_without_targets(scenes):
    """An image without objects, and an image that a crowd covers."""
    _, second, third = scenes.samples
    no_objects = {field: getattr(second, field)[:0] for field in ("boxes", "labels", "difficult", "crowd")}
    boxes, mask = np.array([[0, 0, *third.size]], np.float32), np.ones(1, bool)
    return [replace(second, **no_objects), replace(third, boxes=boxes, difficult=mask, crowd=mask)]


@pytest.mark.parametrize("name", DETECTORS)
def test_images_without_targets_leave_the_weights_finite(scenes, samples_without_targets, name):
    model = train_small_model(name, replace(scenes, samples=[scenes.samples[0], *samples_without_targets]))
    assert all(np.isfinite(array).all() for array in model.weights.values())


@pytest.mark.parametrize("name", DETECTORS)
def test_a_data_set_without_targets_is_refused(scenes, samples_without_targets, name):
    with pytest.raises(MfcError, match="no trainable objects"):
        train_small_model(name, replace(scenes, samples=samples_without_targets))


@pytest.fixture
def panorama(tiny, tmp_path):
    """A data set of one image: twelve scenes, concatenated horizontally."""
    scenes = read_scenes(tmp_path / "parts", 12)
    pixels, objects = [], []
    for index, sample in enumerate(scenes.samples):
        pixels.append(np.asarray(sample.read().pixels))
        box = sample.boxes[0] + [200 * index + 1, 1, 200 * index, 0]
        objects.append((scenes.classes[sample.labels[0]], box.astype(int).tolist()))
    (tmp_path / "panorama").mkdir()
    Image.fromarray(np.hstack(pixels)).save(tmp_path / "panorama" / "image.png")
    (tmp_path / "panorama" / "image.xml").write_text(make_voc_xml(objects, (2400, 150)))
    return mfc_np.read_dataset(tmp_path / "panorama")


@pytest.mark.parametrize(("name", "changes"), [("hog", {}), ("rcnn", {}), ("yolo", {"steps": 60})])
def test_an_elongated_image_is_learned_in_tiles(panorama, name, changes):
    assert evaluation.evaluate(train_small_model(name, panorama, **changes), panorama).mean["box"] > 60


def test_oquab_trains_on_an_elongated_image_at_the_resolution_of_its_tiles(panorama, tiny):
    levels = oquab.plan_item(panorama.samples[0], tiny, make_small_recipe("oquab")).levels
    assert min(level.resized[1] for level in levels) >= tiny.input_size / 3
    assert train_small_model("oquab", panorama).training["steps"] == 2


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [("__call__", {"aggregate": "mean"}, "aggregate"), ("plain", {}, "plain"), ("explain", {}, "explain")],
)
def test_oquab_refuses_the_features_of_multifc(scenes, method, options, message):
    arguments = [] if method == "plain" else [scenes.samples[0].path]
    with pytest.raises(MfcError, match=f"'oquab' does not support {message}"):
        getattr(train_small_model("oquab", scenes), method)(*arguments, **options)


def test_hog_refuses_a_trunk(scenes):
    with pytest.raises(MfcError, match="hog has no backbone"):
        models.DETECTOR_REGISTRY["hog"].train(scenes, backbones.load("tiny"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("hog --backbone alexnet --fine-tune", "--backbone, --fine-tune"),
        ("rcnn --backbone dinov2", "use a convolutional backbone"),
        ("oquab --backbone dinov2", "use a convolutional backbone"),
        ("yolo --backbone dinov2 --fine-tune", "dinov2 has no backward pass"),
        ("yolo --backbone resnet18-stride8", "supports only the detector 'multifc'"),
        ("rcnn --backbone resnet18-stride8", "supports only the detector 'multifc'"),
        ("oquab --backbone resnet18-stride8", "supports only the detector 'multifc'"),
        ("fast-rcnn --image-size 448", "has no effect on resnet18"),
    ],
)
def test_the_command_refuses_unsupported_options_before_it_reads_the_data(capsys, options, message):
    with pytest.raises(SystemExit):
        train.main(["--data", "missing", "--out", "m.h5", "--detector", *options.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("hog", "rounds", 0),
        ("hog", "side", 480.0),
        ("rcnn", "crops", "28"),
        ("rcnn", "cells", 0),
        ("fast-rcnn", "optimizer", "SGD"),
        ("faster-rcnn", "fine_tune", "no"),
        ("yolo", "hidden", -1),
        ("oquab", "aggregate", "mean"),
        ("oquab", "regress", True),
        ("oquab", "labels", "paper"),
        ("oquab", "mine_at", 0.5),
        ("oquab", "shapes", [(3, 3)]),
        ("oquab", "dropout", 2),
    ],
)
def test_an_invalid_or_unused_recipe_field_is_refused_by_name(name, field, value):
    with pytest.raises(MfcError, match=field):
        replace(models.DETECTOR_REGISTRY[name].recipe, **{field: value})


def test_scale_is_refused_on_a_one_pass_backbone(tiny_vit):
    with pytest.raises(MfcError, match="scale=4 has no effect on tiny-vit"):
        make_small_recipe("yolo", scale=4).check_backbone(tiny_vit)


@pytest.mark.parametrize("name", ["rcnn", "yolo", "oquab"])
def test_a_projection_wider_than_the_backbone_is_refused(tiny, name):
    with pytest.raises(MfcError, match="projection must be"):
        make_small_recipe(name, projection=1000).check_backbone(tiny)
