"""Inference with the baselines, on seeded weights."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import mfc_np
from benchmarks.seeded import make_seeded_arrays
from mfc_np import MfcError, backbones, localize, models
from mfc_np import boxes as box_ops
from mfc_np.baselines.common import proposal_scoring, selective_search
from mfc_np.baselines.common.base import Candidates
from mfc_np.baselines.rcnn import model as rcnn
from mfc_np.baselines.shared_map.model import Settings
from mfc_np.detector import Options
from tests.support.evaluation_cases import create_grid_boxes
from tests.support.helpers import PHOTOS, assert_close, draw_scenes, make_seeded_baseline

PROPOSAL_DETECTORS = ("rcnn", "fast-rcnn", "faster-rcnn")
DETECTORS = ("hog", *PROPOSAL_DETECTORS, "yolo")


@pytest.fixture
def sample(tiny, tmp_path):
    return mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 1)).samples[0]


def limit_proposals(name):
    """Seeded weights detect objects everywhere, which would start the slow search for crowded images."""
    return {"proposals": 40} if name in PROPOSAL_DETECTORS else {}


def make_transformer_model(name, image_size):
    trunk, settings = backbones.load("tiny-vit"), Settings(projection=8, hidden=16, image_size=image_size)
    model_class = models.DETECTOR_REGISTRY[name].model_class
    weights = make_seeded_arrays(model_class.get_weight_shapes(trunk.architecture, settings, 2))
    return model_class(trunk, ["a", "b"], weights, settings)


@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.parametrize("size", [(1, 1), (700, 3), (2, 90), (333, 500)])
def test_any_image_size_gives_a_valid_result(tiny, name, size):
    image = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    result = make_seeded_baseline(name)(image, conf=0, tiles=False, **limit_proposals(name))
    assert len(result.boxes) and ((result.scores >= 0) & (result.scores <= 1)).all()
    assert (result.boxes >= 0).all() and (result.boxes <= 2 * size).all() and (box_ops.area(result.boxes) > 0).all()
    assert result.draw().mode == "RGB"


@pytest.mark.parametrize("name", ["faster-rcnn", "yolo"])
def test_a_transformer_accepts_an_image_of_three_rows(tiny_vit, name):
    assert len(make_transformer_model(name, 210)(np.zeros((3, 700, 3), np.uint8), tiles=False).class_scores) == 2


def test_the_image_size_option_equals_the_setting(tiny_vit):
    actual = make_transformer_model("faster-rcnn", 280)(PHOTOS / "cat.jpg", conf=0, image_size=210)
    expected = make_transformer_model("faster-rcnn", 210)(PHOTOS / "cat.jpg", conf=0)
    assert_close(actual.boxes, expected.boxes)


@pytest.mark.parametrize("name", DETECTORS[1:])
def test_only_the_cache_argument_enables_the_disk_cache(sample, home, name):
    model = make_seeded_baseline(name)
    (expected,) = model.predict([sample], Options(**limit_proposals(name)))
    assert not (home / "features").exists()
    (actual,) = model.predict([sample.read()], Options(**limit_proposals(name)), cache=True)
    assert any((home / "features").rglob("*.npy"))
    assert_close(actual.class_scores, expected.class_scores, 0.02)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MIN_SIZE_FRACTION", 0.3),
        ("QUICK", replace(selective_search.QUICK, image_size=100)),
        ("similarities", lambda regions, a, b: np.ones((4, 1)) * (regions.sizes[a] + regions.sizes[b])),
    ],
)
def test_cached_proposals_follow_a_change_to_the_search(sample, monkeypatch, name, value):
    stale = selective_search.get_proposals(sample, 50, cache=True)
    monkeypatch.setattr(selective_search, name, value)
    actual, expected = (selective_search.get_proposals(sample, 50, cache) for cache in (True, False))
    assert np.array_equal(actual, expected) and not np.array_equal(actual, stale)


def test_cached_crop_maps_follow_a_change_to_the_margin(sample, monkeypatch):
    model = make_seeded_baseline("rcnn")
    stale = model.convolve(sample, sample.boxes, cache=True)
    monkeypatch.setattr(rcnn, "CONTEXT_FRACTION", 0.3)
    actual, expected = (model.convolve(sample, sample.boxes, cache) for cache in (True, False))
    assert_close(actual, expected, 1e-3)
    assert not np.array_equal(actual, stale)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_pickled_model_gives_the_same_boxes(tiny, tmp_path, name):
    mfc_np.save(make_seeded_baseline(name), tmp_path / "m.h5")
    model = mfc_np.load(tmp_path / "m.h5")
    expected = model(PHOTOS / "cat.jpg", conf=0, **limit_proposals(name))
    assert len(expected.boxes)
    assert_close(
        pickle.loads(pickle.dumps(model))(PHOTOS / "cat.jpg", conf=0, **limit_proposals(name)).boxes, expected.boxes
    )


@pytest.fixture
def located_result(tiny):
    """Two boxes, with no score for the second of three classes."""
    candidates = Candidates(np.array([[0, 0, 20, 10], [50, 20, 70, 60.0]]), np.array([[0.2, 0, 0.4], [0.3, 0, 0.1]]))
    return make_seeded_baseline("yolo").locate(candidates, (100, 80))


def test_the_point_of_a_class_is_the_centre_of_its_top_box_or_of_the_image(located_result):
    assert located_result.points.tolist() == [[60, 40], [50, 40], [10, 5]]


def test_the_score_of_a_class_is_that_of_its_top_box(located_result):
    assert located_result.class_scores.tolist() == located_result.point_scores.tolist() == [0.3, 0, 0.4]


def test_detections_are_sorted_by_score(located_result):
    assert located_result.labels.tolist() == [2, 0, 0, 2]


@pytest.mark.parametrize(("score", "conf"), [(0.9, None), (0.02, 0.01)])
@pytest.mark.parametrize("name", PROPOSAL_DETECTORS)
def test_the_proposal_count_does_not_cap_the_object_count(tiny, monkeypatch, name, score, conf):
    model, boxes = make_seeded_baseline(name), np.repeat(create_grid_boxes(500), 3, axis=0)

    def classify(*arguments):
        count = len(arguments[-1])
        outputs = np.tile(np.float32([score, 0, 0]), (count, 1)), np.zeros((count, 4), np.float32)
        return outputs if name == "rcnn" else Candidates(arguments[-1], *outputs)

    monkeypatch.setattr(model, "propose", lambda *arguments, cache: boxes[: arguments[-1]])
    monkeypatch.setattr(model, "convolve", lambda image, boxes_or_level, cache: boxes_or_level)
    monkeypatch.setattr(model, "classify", classify)
    assert len(model(np.zeros((500, 500, 3), np.uint8), conf=conf).boxes) == 500


def test_an_image_with_few_objects_gets_only_the_initial_proposals():
    boxes = np.tile(create_grid_boxes(5), (200, 1))

    def classify(batch):
        return Candidates(batch, np.ones((len(batch), 1)), np.zeros_like(batch))

    actual = proposal_scoring.score_proposals(lambda count: boxes[:count], classify, [150, 600], (500, 500), 0.05)
    assert len(actual.corners) == 150


@pytest.mark.parametrize("name", PROPOSAL_DETECTORS)
def test_the_proposals_option_fixes_the_number_of_boxes(tiny, tmp_path, capsys, name):
    mfc_np.save(make_seeded_baseline(name), tmp_path / "m.h5")
    options = ["--model", str(tmp_path / "m.h5"), "--proposals", "1", "--conf", "0", "--json"]
    localize.main([str(PHOTOS / "cat.jpg"), *options])
    assert len({tuple(detection["box"]) for detection in json.loads(capsys.readouterr().out)["detections"]}) == 1


@pytest.mark.parametrize("option", [{"levels": 2}, {"proposals": 9}, {"image_size": 280}])
def test_yolo_refuses_the_options_of_other_detectors(tiny_vit, option):
    with pytest.raises(MfcError, match=f"'yolo' does not support {next(iter(option))}"):
        make_transformer_model("yolo", 210)(PHOTOS / "cat.jpg", **option)


def test_multifc_refuses_the_proposals_option(model_file):
    with pytest.raises(MfcError, match="'multifc' does not support proposals"):
        localize.main([str(PHOTOS / "cat.jpg"), "--model", str(model_file), "--proposals", "9"])
