"""The train command: its messages and outputs, its validation before any work, and that it loses no work."""

import errno
import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import mfc_np
from benchmarks.seeded import make_seeded_arrays
from mfc_np import MfcError, backbones, evaluate, models, train
from mfc_np.multifc import recipes
from tests.support.helpers import draw_scenes, get_shared_path, make_voc_xml
from tests.support.training import QUICK

TINY_RECIPE = recipes.Recipe(projection=8, fc6=16, fc_a=16, steps=3, rate=0.01)


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "out/m.h5"


@pytest.fixture
def run_train(tiny, model_path, monkeypatch, capsys):
    """Runs the command with `TINY_RECIPE`, and returns its stdout and stderr."""
    monkeypatch.setitem(recipes.RECIPES, "default", TINY_RECIPE)

    def run_command(data, *args):
        backbone = [] if "hog" in args or "--backbone" in args else ["--backbone", "tiny"]
        assert train.main(["--data", str(data), "--out", str(model_path), *backbone, *map(str, args)]) == 0
        return capsys.readouterr()

    return run_command


@pytest.fixture
def split_data(tmp_path):
    for seed, (split, count) in enumerate({"train": 6, "valid": 4, "test": 5}.items()):
        draw_scenes(tmp_path / "data" / split, count, seed)
    return tmp_path / "data"


@pytest.fixture
def forbid_backbone(monkeypatch):
    monkeypatch.setattr(backbones, "load", lambda *args, **options: pytest.fail("the backbone was loaded"))


def test_trained_model_detects_new_objects(run_train, model_path, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(recipes.RECIPES, "default", replace(QUICK, steps=160, refine=False))
    assert "4 images" in run_train(draw_scenes(tmp_path / "train", 30)).out
    args = ["--data", str(draw_scenes(tmp_path / "new", 10, seed=1)), "--model", str(model_path), "--json"]
    reports = []
    for cache_args in ([], ["--cache"]):
        assert evaluate.main([*args, *cache_args]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert list(reports[0]["classes"]) == ["blue", "red"]
    assert reports[0]["mean"]["point"] > 90
    assert reports[0]["mean"]["box"] > 35
    assert reports[1]["mean"] == pytest.approx(reports[0]["mean"], abs=1)


def test_default_backbone_is_configured_from_the_data(tiny_vit, model_path, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(recipes.RECIPES, "default", recipes.Recipe(projection=8, steps=2))
    monkeypatch.setattr("mfc_np.defaults.TRAINING_BACKBONE", "tiny-vit")
    assert train.main(["--data", str(draw_scenes(tmp_path / "scenes", 6)), "--out", str(model_path)]) == 0
    assert "training on tiny-vit with 3 levels, image size 392 pixels" in capsys.readouterr().err
    settings = mfc_np.load(model_path).settings
    assert (settings.levels, settings.image_size, settings.refine) == (3, 392, True)


def test_validation_split_gives_the_thresholds(run_train, split_data, model_path):
    stdout, stderr = run_train(split_data, "--levels", 1, "--steps", 30)
    assert "6 training images, 4 validation images" in stderr
    assert "only 4 images" in stdout
    model = mfc_np.load(model_path)
    assert (model.training["images"], model.settings.levels, set(model.thresholds)) == (6, 1, {"red", "blue"})


def test_report_option_writes_a_page(run_train, split_data, tmp_path):
    run_train(split_data, "--report", tmp_path / "report", "--levels", 1)
    assert "<html" in (tmp_path / "report/index.html").read_text("utf-8")


def test_successful_command_leaves_no_temporary_files(run_train, split_data, home):
    run_train(split_data / "test")
    assert [*(home / "checkpoints").iterdir(), *(home / "jobs").iterdir()] == []


def test_holdout_is_taken_from_the_given_split(run_train, split_data):
    assert "3 training images, 2 validation images" in run_train(split_data, "--split", "test", "--holdout", 2).err


def test_small_set_is_not_split(run_train, split_data):
    stdout, stderr = run_train(split_data / "test")
    assert stdout == ""
    assert "5 training images; too few" in stderr


def test_epochs_option_decides_the_step_count(run_train, split_data, model_path):
    run_train(split_data / "test", "--epochs", 0.01)
    assert mfc_np.load(model_path).training["steps"] == 1


def test_data_without_a_positive_window_leaves_the_old_model(run_train, split_data, model_path):
    run_train(split_data / "test")
    expected = model_path.read_bytes()
    for path in (split_data / "test").glob("*.xml"):
        path.write_text(make_voc_xml([("speck", (50, 50, 51, 51))]))
    with pytest.raises(MfcError, match="5 objects but no positive window"):
        run_train(split_data / "test", "--levels", 1, "--no-tiles")
    assert model_path.read_bytes() == expected


@pytest.mark.parametrize("name", models.DETECTOR_REGISTRY)
def test_command_finishes_without_training_after_a_full_disk(run_train, tiny, model_path, home, monkeypatch, name):
    spec, trained_models, fsync = models.DETECTOR_REGISTRY[name], [], os.fsync

    def train_seeded_model(dataset, trunk, recipe, *args):
        weights = make_seeded_arrays(spec.model_class.get_weight_shapes(tiny, recipe.settings, 2))
        trained_models.append(spec.model_class(trunk, dataset.classes, weights, recipe.settings))
        return trained_models[-1]

    def fail_in_output_directory(descriptor):
        if any(model_path.parent.iterdir()):  # it holds the temporary file
            raise OSError(errno.ENOSPC, "No space left on device")

    narrow_recipe = spec.recipe if name == "hog" else replace(spec.recipe, projection=8)
    monkeypatch.setattr(type(spec), "train", staticmethod(train_seeded_model))
    monkeypatch.setattr(type(spec), "recipe", narrow_recipe)
    data = draw_scenes(home.parent / "data", 2)
    monkeypatch.setattr(os, "fsync", fail_in_output_directory)
    with pytest.raises(MfcError, match=r"^[^\n]*m\.h5: cannot write: No space left[^\n]*the training is kept$"):
        run_train(data, "--detector", name)
    assert not any(model_path.parent.iterdir())
    monkeypatch.setattr(os, "fsync", fsync)
    run_train(data, "--detector", name)
    (expected,) = trained_models
    for key, array in mfc_np.load(model_path).weights.items():
        np.testing.assert_array_equal(array, expected.weights[key].astype(np.float16))
    assert not any((home / "checkpoints").iterdir())


def test_backup_model_is_used_only_for_the_same_seed(run_train, split_data, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train, "save_model", raise_interrupt)
        run_train(split_data / "test")
    assert "earlier run" not in run_train(split_data / "test", "--seed", 1).err
    assert "earlier run" in run_train(split_data / "test").err


def test_checkpoints_stay_if_no_disk_takes_the_model(run_train, split_data, monkeypatch):
    def fail_to_save(model, path):
        raise MfcError(f"{path}: cannot write")

    with monkeypatch.context() as patch, pytest.raises(MfcError, match=r"m\.h5: cannot write$"):
        patch.setattr(models, "save", fail_to_save)
        run_train(split_data / "test")
    assert run_train(split_data / "test").err.count("resuming at step 3 of 3") == 2  # the experts and the refiner


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--backbone", "resnet18", "--recipe", "paper"], "fc6"),
        (["--backbone", "dinov2", "--scales", "2"], "scales"),
        (["--backbone", "resnet18", "--image-size", "448"], "image_size"),
        (["--background-rate", "0.1"], "--recipe paper"),
        (["--recipe", "paper", "--hard-negatives"], "trainable neck"),
        (["--fine-tune"], "does not support --fine-tune"),
        (["--epochs", "1", "--steps", "1"], "not allowed with"),
    ],
)
def test_invalid_recipe_is_rejected_before_the_data_is_read(run_train, forbid_backbone, capsys, args, message):
    with pytest.raises(SystemExit, match="2"):
        run_train("no such data", *args)
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_recipe_that_no_default_backbone_supports_is_rejected_before_the_data_is_read(capsys):
    with pytest.raises(SystemExit, match="2"):
        train.main(["--data", "no such data", "--out", "m.h5", "--hard-negatives", "--orientations", "2"])
    assert "orientations=2 has no effect on dinov2" in capsys.readouterr().err


def test_report_does_not_overwrite_another_page(run_train, forbid_backbone, split_data, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("user data")
    with pytest.raises(MfcError, match="only an earlier report"):
        run_train(split_data, "--report", tmp_path / "site")


def test_report_needs_validation_images(run_train, forbid_backbone, split_data, tmp_path):
    with pytest.raises(MfcError, match="--report needs validation images"):
        run_train(split_data, "--report", tmp_path / "report", "--holdout", 0)


def test_out_does_not_overwrite_a_backbone(run_train, forbid_backbone, split_data):
    with pytest.raises(MfcError, match="only a model is overwritten"):
        run_train(split_data, "--out", backbones.get_backbone_path("tiny"))


def test_out_does_not_overwrite_a_label_file(run_train, forbid_backbone, split_data):
    with pytest.raises(MfcError, match=r"suffix must be \.h5"):
        run_train(split_data, "--out", split_data / "train/0.xml")


def test_disk_space_is_checked_before_the_backbone_is_loaded(run_train, forbid_backbone, split_data, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=1000))
    with pytest.raises(MfcError, match=r"out: the model .* MB are free"):
        run_train(split_data)


def test_evaluating_on_unknown_classes_names_them(split_data, model_file):
    with pytest.raises(MfcError, match=r"\(blue, red\)"):
        evaluate.main(["--data", str(split_data / "test"), "--model", str(model_file)])


def test_model_trained_on_coco_writes_results_with_cocos_ids(run_train, model_path, tmp_path, monkeypatch):
    # An untrained refiner lowers the scores of 80 classes so much that some images would have no box.
    monkeypatch.setitem(recipes.RECIPES, "default", replace(recipes.RECIPES["default"], refine=False))
    directory, results_path = get_shared_path("data/coco-sample/annotations"), tmp_path / "results.json"
    run_train(directory / "instances_train2017.json", "--holdout", 0, "--levels", 3, "--no-tiles")
    val_path = directory / "instances_val2017.json"
    options = ["--model", str(model_path), "--levels", "1", "--coco-results", str(results_path)]
    evaluate.main(["--data", str(val_path), *options])
    results, annotations = json.loads(results_path.read_text()), json.loads(val_path.read_text())
    assert {entry["image_id"] for entry in results} == {image["id"] for image in annotations["images"]}
    assert {entry["category_id"] for entry in results} <= {category["id"] for category in annotations["categories"]}
