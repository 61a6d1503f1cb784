"""Resuming an interrupted run, the lifetime of checkpoints, and the keys of cached features."""

import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

import mfc_np
from mfc_np import backbones
from mfc_np.features.cache import FeatureCache
from mfc_np.multifc import recipes, trainer
from mfc_np.multifc.training.frozen_neck import Fc7Sampler
from mfc_np.training.checkpoint import release_finished_checkpoints
from tests.support.helpers import TINY, make_voc_xml
from tests.support.training import QUICK, find_changed_weights, interrupt_after, train_case


@pytest.mark.parametrize(
    ("case", "total_step_count", "resumed_step"),
    [("pyramid", 2, 2), ("pyramid", 5, 5), ("pyramid", 9, 3), ("one pass", 4, 4), ("paper", 6, 6)],
)
def test_resumed_run_equals_an_uninterrupted_run(scenes, monkeypatch, caplog, case, total_step_count, resumed_step):
    expected = train_case(scenes, case)
    with interrupt_after(total_step_count):
        train_case(scenes, case)
    monkeypatch.setattr(FeatureCache, "cache_image", lambda *args: pytest.fail("the features were computed again"))
    actual = train_case(scenes, case)
    assert f"resuming at step {resumed_step} of 6" in caplog.messages
    assert find_changed_weights(actual, expected) == set()


def test_checkpoint_is_not_resumed_with_other_trunk_layers(scenes, caplog):
    trunk, (convolution, pool) = backbones.load("tiny"), TINY.top
    with interrupt_after(2):
        trainer.train(scenes, trunk, QUICK)
    trunk.architecture = replace(TINY, top=(replace(convolution, relu=False), pool))
    with interrupt_after(1):
        trainer.train(scenes, trunk, QUICK)
    assert "resuming" not in caplog.text


def test_repeated_call_trains_again(scenes, caplog):
    for _ in range(2):
        train_case(scenes, "pyramid", steps=2)
    assert "resuming" not in caplog.text


@pytest.mark.parametrize(("delete", "expected_count"), [(True, 0), (False, 2)])
def test_checkpoints_of_both_runs_stay_until_they_are_released(scenes, home, delete, expected_count):
    train_case(scenes, "pyramid", steps=2)
    release_finished_checkpoints(delete)
    assert len(list((home / "checkpoints").iterdir())) == expected_count


@pytest.mark.parametrize(("last_statement", "expected_exists"), [("pass", False), ("raise OSError", True)])
def test_finished_checkpoint_outlives_only_a_failed_script(tmp_path, last_statement, expected_exists):
    path = tmp_path / "run.h5"
    path.touch()
    script = (
        "import pathlib, sys; from mfc_np.training import checkpoint; "
        f"checkpoint.mark_finished([checkpoint.Checkpoint(pathlib.Path(sys.argv[1]))]); {last_statement}"
    )
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=False)
    assert process.stderr.endswith("OSError\n") == expected_exists
    assert path.exists() == expected_exists


@pytest.mark.parametrize(
    ("change", "expected_changed"),
    [
        ("nothing", []),
        ("conv3/bias", ["map", "fc7"]),
        ("fc7/bias", ["fc7"]),
        ("box", ["fc7"]),
        ("pixels", ["map", "fc7"]),
    ],
)
def test_cache_path_changes_only_with_its_inputs(scenes, change, expected_changed):
    sample = scenes.samples[0]

    def get_cache_paths():
        item = trainer.plan_items(mfc_np.read_dataset(sample.path.parent).samples, TINY, recipes.PAPER)[0]
        sampler = Fc7Sampler([], FeatureCache(backbones.load("tiny", fc=True), False), recipes.PAPER, 2)
        return {"map": sampler.cache.get_path(item.sample, item.levels[3]), "fc7": sampler.get_cache_path(item)}

    old_paths, weights = get_cache_paths(), backbones.load("tiny", fc=True).weights
    if change in weights:
        backbones.save("tiny", {**weights, change: weights[change] + 1}, "changed")
    elif change == "box":
        sample.path.with_suffix(".xml").write_text(make_voc_xml([("red", (1, 1, 80, 80))]))
    elif change == "pixels":
        Image.new("RGB", sample.size).save(sample.path)
    assert [name for name, path in get_cache_paths().items() if path != old_paths[name]] == expected_changed


@pytest.mark.parametrize("case", ["pyramid", "paper"])
@pytest.mark.parametrize(
    "corrupt", [lambda x: x[:200], lambda x: x[:200] + bytes(len(x) - 200)], ids=["truncated", "zeroed"]
)
def test_corrupt_cache_file_is_computed_again(scenes, home, case, corrupt):
    expected = train_case(scenes, case, steps=2)
    for path in (home / "features").rglob("*.npy"):
        path.write_bytes(corrupt(path.read_bytes()))
    assert find_changed_weights(train_case(scenes, case, steps=2), expected) == set()
