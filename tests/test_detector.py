"""Calling a model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import mfc_np
from benchmarks.seeded import make_seeded_model
from mfc_np import MfcError
from mfc_np.features import resampling
from mfc_np.multifc import pyramid
from mfc_np.runtime import parallel
from tests.support.helpers import PHOTOS, SMALL_VIT, TINY_VIT, assert_close
from tests.support.scripted_detector import WhiteBoxDetector

CAT = PHOTOS / "cat.jpg"


@pytest.mark.parametrize("convert_path", [str, Image.open, lambda path: np.asarray(Image.open(path))])
def test_every_image_type_gives_the_same_result_on_any_device(model_file, device, convert_path):
    expected = mfc_np.load(model_file)(CAT, conf=0)
    actual = mfc_np.load(model_file, device)(convert_path(CAT), conf=0)
    assert type(actual.boxes) is np.ndarray
    assert_close(actual.class_scores, expected.class_scores)
    assert_close(actual.score_maps, expected.score_maps, 0.02)
    assert_close(actual.boxes[0], expected.boxes[0], 1e-3)


@pytest.mark.parametrize("size", [(1, 1), (4000, 3), (3, 4000), (37, 61)])
@pytest.mark.parametrize("levels", [1, 4])
def test_outputs_are_in_range_for_any_image_size(model_file, size, levels):
    result = mfc_np.load(model_file)(Image.new("RGB", size, "red"), levels=levels, conf=0)
    assert (result.size, result.points.shape) == (size, (3, 2))
    for values, limit in (
        (result.class_scores, 1),
        (result.scores, 1),
        (result.points, size),
        (result.boxes, size * 2),
    ):
        assert ((values >= 0) & (values <= limit)).all()


def test_classes_option_does_not_change_the_outputs_of_those_classes(model_file):
    model = mfc_np.load(model_file)
    expected, actual = model(CAT, conf=0).to_dict(), model(CAT, conf=0, classes=["CLASS 2"]).to_dict()
    assert {box["class"] for box in actual["detections"]} == {"class 2"}
    assert actual["classes"] == {"class 2": expected["classes"]["class 2"]}


@pytest.mark.parametrize(
    "create_names", [list, set, np.array, iter, dict.fromkeys, lambda names: np.array(names, object)]
)
def test_classes_option_accepts_synonyms_in_any_iterable(model_file, create_names):
    model = mfc_np.load(model_file)
    model.classes = ("cat", "dog", "sofa")
    assert model(CAT, levels=1, classes=create_names(["couch", "cat"])).classes == ("cat", "sofa")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("levels", value) for value in (0, 7, 2.5, 2.0, True, "2")),
        *(("conf", value) for value in (50, "0.5", float("nan"))),
        *(("classes", value) for value in (["yeti"], [1], [], 3, np.array([]), np.arange(2), np.array("yeti"))),
        *(("tiles", value) for value in ("yes", 1, 64.0)),
        *(("image_size", value) for value in (10, 280.0)),
        ("aggregate", "max"),
    ],
)
def test_invalid_option_is_rejected_by_name(model_file, name, value):
    with pytest.raises(MfcError, match=name):
        mfc_np.load(model_file)(CAT, **{name: value})


def test_image_size_is_rejected_on_a_convolutional_backbone(model_file):
    with pytest.raises(MfcError, match=r"image_size needs a one-pass backbone.*tiny"):
        mfc_np.load(model_file)(CAT, image_size=280)


@pytest.mark.parametrize(
    ("name", "value"), {"levels": 2, "aggregate": "sum", "proposals": 9, "image_size": 280}.items()
)
def test_unsupported_option_is_rejected(name, value):
    with pytest.raises(MfcError, match=f"detector 'white-boxes' does not support {name}"):
        WhiteBoxDetector()(CAT, **{name: value})


def test_each_class_has_its_threshold(model_file):
    model = mfc_np.load(model_file)
    model.thresholds = {"class 0": 0.001, "class 1": 1, "class 2": 1}
    assert set(model(CAT).names) == {"class 0"}


def test_threshold_of_an_unknown_class_is_rejected(model_file):
    model = mfc_np.load(model_file)
    model.thresholds["class 3"] = 0.5
    with pytest.raises(MfcError, match="class in thresholds"):
        model(CAT)


def test_repr_uses_the_singular_for_one_class():
    assert repr(WhiteBoxDetector()) == "<WhiteBoxDetector, 1 class, in numpy>"


def test_threads_can_share_a_model(model_file):
    model, paths = mfc_np.load(model_file), sorted(PHOTOS.glob("*.jpg")) * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, paths))
    for actual, expected in zip(results, map(model, paths), strict=True):
        assert_close(actual.class_scores, expected.class_scores, 1e-5)
        assert_close(actual.score_maps, expected.score_maps, 1e-4)


@pytest.mark.parametrize("copy_count", [0, 2])
def test_list_of_images_gives_their_results_in_order(model_file, device, copy_count):
    model, paths = mfc_np.load(model_file, device), sorted(PHOTOS.glob("*.jpg")) * copy_count
    for path, actual in zip(paths, model(paths, levels=1), strict=True):
        assert actual.image is not None
        assert_close(actual.class_scores, model(path, levels=1).class_scores)


@pytest.mark.parametrize("module", [pyramid, resampling], ids=["feature pyramid", "refinement"])
def test_matmuls_between_parallel_steps_use_one_blas_thread(monkeypatch, module):
    thread_counts, resample = set(), resampling.resample

    def record_thread_counts(*args):
        thread_counts.update(library["num_threads"] for library in parallel._get_blas_controller().info())
        return resample(*args)

    monkeypatch.setattr(module, "resample", record_thread_counts)
    make_seeded_model(TINY_VIT, SMALL_VIT, class_count=3)(CAT)
    assert thread_counts == {1}
