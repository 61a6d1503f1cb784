"""The experiments run on small inputs, and agree with the package."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import mfc_np
from benchmarks import seeded
from experiments import experts, ladder, notebook_arrays, oquab_proposals, published, score_maps, tables, trunk_noise
from experiments.common import METRIC_NAMES, format_markdown_table
from mfc_np import backbones
from mfc_np.course.exercises.cases import load_notebook_array
from mfc_np.evaluation import UNFILTERED_OPTIONS, evaluate
from mfc_np.multifc import recipes
from mfc_np.multifc.trainer import train
from mfc_np.result import Result
from tests.support.helpers import PHOTOS, ROOT, TINY, draw_scenes

QUICK_RECIPE = recipes.Recipe(projection=8, fc6=16, fc_a=16, rate=1e-2, steps=4, scales=2)
LADDER_PATH = ROOT / "mfc_np" / "course" / "ladder.json"


def parse_table(text):
    """Each row of the Markdown tables in `text`, by its first cell."""
    return {row[0]: row[1:] for line in text.splitlines() if (row := line.strip("| ").split(" | "))}


def test_ladder_leads_from_the_papers_recipe_to_the_default_one():
    steps = {step.name: step for step in ladder.build_ladder()}
    assert steps["paper"].recipe == replace(recipes.PAPER_NARROW, refine=False)
    assert steps["resnet18"].recipe == replace(recipes.DEFAULT, levels=3, tiles=False, refine=False)


@pytest.mark.parametrize("backbone", ladder.PAPER_TRUNKS)
def test_ladder_steps_are_distinct(backbone):
    steps = ladder.build_ladder(backbone)
    assert len({(step.backbone, step.recipe) for step in steps}) == len(steps)


def test_ladder_may_start_on_resnet18_layer3():
    actual = [step.backbone for step in ladder.build_ladder("resnet18-layer3")]
    assert actual == ["resnet18-layer3"] * 8 + ["resnet18", "dinov2"]


def test_shipped_ladder_results_are_for_the_ladders_steps():
    actual = [(row["name"], row["change"]) for row in json.loads(LADDER_PATH.read_text())["steps"]]
    assert actual == [(step.name, step.change) for step in ladder.build_ladder()]


def test_docs_have_the_shipped_ladder_results():
    rows = [row.values() for row in json.loads(LADDER_PATH.read_text())["steps"]]
    expected = format_markdown_table(["step", "change", *METRIC_NAMES], rows)
    assert expected in (ROOT / "docs" / "results.md").read_text(encoding="utf-8")


def test_ladder_reports_the_metrics_of_its_cached_model(tiny, home, tmp_path, monkeypatch, capsys):
    steps = [ladder.Step(name, "a change", "tiny", replace(QUICK_RECIPE, aggregate=name)) for name in ("mean", "sum")]
    monkeypatch.setattr(ladder, "build_ladder", lambda backbone: steps)
    data = str(draw_scenes(tmp_path / "scenes", 4))
    ladder.main(["--train", data, "--val", data, "--val-images", "3", "--out", str(tmp_path / "ladder.json")])
    table = parse_table(capsys.readouterr().out)
    results = json.loads((tmp_path / "ladder.json").read_text())
    (model_path,) = (home / "experiments").iterdir()
    assert (results["train_images"], results["val_images"], len(results["steps"])) == (4, 3, 2)
    for row in results["steps"]:
        expected = evaluate(mfc_np.load(model_path), data, subset=3, aggregate=row["name"], cache=True).mean
        assert [row[name] for name in expected] == pytest.approx(list(expected.values()), abs=0.06)
        assert table[row["name"]][1:] == [str(row[name]) for name in expected]


def test_tables_agree_with_evaluate(tiny, tmp_path, capsys):
    data = draw_scenes(tmp_path / "scenes", 4)
    mfc_np.save(train(mfc_np.read_dataset(data), backbones.load("tiny"), QUICK_RECIPE), tmp_path / "model.h5")
    tables.main(["--data", str(data), "--model", str(tmp_path / "model.h5")])
    actual = parse_table(capsys.readouterr().out)["two levels"]
    expected = evaluate(mfc_np.load(tmp_path / "model.h5"), data, levels=2, cache=True).mean
    assert list(map(float, actual)) == pytest.approx(list(expected.values()), abs=0.06)


def make_reports(aps):
    """For 2 and 3 levels, a report in which each metric has these APs, given by class."""
    values, names = np.array(list(aps.values()), float), [*METRIC_NAMES, *published.BOX_METRIC_NAMES]
    mean = dict.fromkeys(names, float(np.nanmean(values)))
    return dict.fromkeys((2, 3), SimpleNamespace(classes=tuple(aps), ap=dict.fromkeys(names, values), mean=mean))


ALL_CLASSES = dict.fromkeys(published.CLASSES.split(), 50)


@pytest.mark.parametrize(
    ("aps", "row_name", "expected"),
    [
        (ALL_CLASSES, "mean", "50.0 (75.0)"),
        ({"cat": 40, "cow": np.nan, "bus": 60}, "mean of these 2 classes", "50.0 (86.6)"),  # (88.5 + 84.7) / 2
        ({"cat": 40, "larva": 60}, "mean of these 2 classes", "50.0 (-)"),
    ],
)
def test_class_table_averages_the_same_classes_for_both_sides(aps, row_name, expected):
    assert parse_table(tables.format_class_table(make_reports(aps)))[row_name][0] == expected


@pytest.mark.parametrize(("aps", "expected"), [(ALL_CLASSES, True), (ALL_CLASSES | {"cow": np.nan}, False)])
def test_box_table_has_the_papers_rows_only_for_its_classes(aps, expected):
    assert ("the paper, 3 levels" in parse_table(tables.format_box_table("ours", make_reports(aps)))) == expected


def test_table_7_retrains_the_experts_behind_the_models_neck(tiny, home, tmp_path, capsys):
    data = str(draw_scenes(tmp_path / "scenes", 2))
    recipe = replace(recipes.PAPER_NARROW, fc6=16, fc7=16, fc_a=8, scales=2, levels=2, neck_epochs=1, steps=3)
    mfc_np.save(train(mfc_np.read_dataset(data), backbones.load("tiny"), recipe), tmp_path / "model.h5")
    experts.main(["--train", data, "--val", data, "--model", str(tmp_path / "model.h5")])
    assert {"9", "1"} < set(parse_table(capsys.readouterr().out))

    expected = mfc_np.load(tmp_path / "model.h5").weights
    actual = {model.settings.expert_count: model for model in map(mfc_np.load, (home / "experiments").iterdir())}
    assert all(np.array_equal(actual[9].weights[name], expected[name]) for name in expected)
    assert np.array_equal(actual[1].weights["fc6/weight"], expected["fc6/weight"])


def test_table_7_rejects_a_model_whose_neck_was_not_frozen(model_file):
    with pytest.raises(mfc_np.MfcError, match="paper-narrow"):
        experts.main(["--train", "unread", "--val", "unread", "--model", str(model_file)])


def test_score_map_figure_has_a_row_for_each_image(model_file, tmp_path):
    score_maps.main([str(PHOTOS / "cat.jpg")] * 2 + ["--model", str(model_file), "--out", str(tmp_path / "maps.png")])
    assert Image.open(tmp_path / "maps.png").size == (990, 432)


def test_models_that_share_a_neck_give_their_separate_results(tiny, tmp_path):
    (sample,) = mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 1)).samples
    models = [seeded.make_seeded_model(TINY, replace(seeded.PAPER, fc_a=8, experts=count)) for count in (9, 1)]
    for model, results in zip(models, experts.predict_with_each_aggregate(models, sample), strict=True):
        for aggregate, actual in zip(experts.AGGREGATES, results, strict=True):
            (expected,) = model.predict([sample], replace(UNFILTERED_OPTIONS, aggregate=aggregate), cache=True)
            assert np.array_equal(actual.class_scores, expected.class_scores)
            assert np.array_equal(actual.points, expected.points)
            assert actual.point_scores == pytest.approx(expected.point_scores, rel=1e-5)


def test_score_map_selects_the_proposal_that_matches_it():
    score_map = np.zeros((1, 10, 20))
    score_map[0, 2:6, 10:18] = 0.4
    result = Result(("a",), (200, 100), np.array([0.9]), *[None] * 5, score_maps=score_map)
    proposals = np.array([[0, 0, 200, 100], [120, 30, 140, 40], [95, 20, 180, 65], [0, 0, 50, 50]], np.float32)
    assert oquab_proposals.select_best_proposals(result, proposals).boxes.tolist() == [[95, 20, 180, 65]]


def test_recorded_detections_are_those_of_the_shipped_model(shipped):
    """If this fails after a retraining, run `python -m experiments.notebook_arrays`."""
    expected = notebook_arrays.record_detections()["detection_boxes"]
    np.testing.assert_allclose(load_notebook_array("detection_boxes")[:2], expected[:2], atol=0.5)


def test_trunk_noise_has_the_requested_magnitude(tiny):
    trunk = backbones.load("tiny")
    before, after = trunk.weights["conv3/weight"], trunk_noise.add_weight_noise(trunk, 0.05).weights["conv3/weight"]
    assert np.linalg.norm(after - before) / np.linalg.norm(before) == pytest.approx(0.05, rel=0.05)
