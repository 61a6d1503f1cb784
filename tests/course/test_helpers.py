"""The functions that the notebooks import to get a model, a device, photographs and scenes."""

import html
import re
import sys

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import mfc_np
from mfc_np import backbones, course, models, nn


@pytest.fixture
def empty_cache(home, monkeypatch):
    """No installed backbone, and a `models.load` that returns the model's name."""
    monkeypatch.delenv("MFC_BACKBONES", raising=False)
    monkeypatch.setattr(models, "load", lambda name, device: name)


@pytest.fixture
def refused_download(empty_cache, monkeypatch):
    def refuse_download(*args, **kwargs):
        raise OSError("403 Forbidden")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse_download)


@pytest.fixture
def converted_names(empty_cache, monkeypatch):
    """The arguments of a `backbones.convert` that creates an empty file."""
    names = []

    def convert_backbone(name):
        names.append(name)
        backbones.get_backbone_path(name).parent.mkdir(parents=True, exist_ok=True)
        backbones.get_backbone_path(name).touch()

    monkeypatch.setattr(backbones, "convert", convert_backbone)
    return names


def test_paper_model_uses_alexnet_if_it_downloads(converted_names):
    assert course.paper_model() == "alexnet-paper"


def test_paper_model_downloads_alexnet_once(converted_names):
    course.paper_model()
    course.paper_model()
    assert converted_names == ["alexnet"]


def test_paper_model_uses_resnet18_if_the_download_is_refused(refused_download):
    assert course.paper_model() == "resnet18-paper"


@pytest.mark.parametrize(
    "expected", ["resnet18-paper", "403 Forbidden", "https://", "python -m mfc_np.convert alexnet bvlcalexnet-12.onnx"]
)
def test_paper_model_explains_the_substitute_on_one_line(refused_download, capsys, expected):
    course.paper_model()
    (line,) = capsys.readouterr().out.splitlines()
    assert expected in line


def test_choose_device_returns_gpu_if_cupy_works(strict):
    assert course.choose_device() == "gpu"


def test_choose_device_returns_cpu_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert course.choose_device() == "cpu"


def test_choose_device_says_how_to_install_cupy(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    course.choose_device()
    assert re.search("CuPy is not installed.*pip install", capsys.readouterr().out)


def test_choose_device_prints_the_driver_error(strict, monkeypatch, capsys):
    def raise_driver_error(*args):
        raise RuntimeError("CUDA driver version is insufficient")

    monkeypatch.setattr(strict, "ones", raise_driver_error)
    course.choose_device()
    assert "driver version is insufficient" in capsys.readouterr().out


def test_photo_opens_a_bundled_photograph_by_name():
    assert course.photo("cat").size == (451, 300)


def test_photo_opens_a_path_as_rgb(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    Image.new("L", (5, 3)).save(tmp_path / "grey.jpg")
    assert np.asarray(course.photo("~/grey.jpg")).shape == (3, 5, 3)


def test_photo_lists_the_bundled_names_for_a_missing_file():
    with pytest.raises(mfc_np.MfcError, match=r"dog: no such file.*astronaut, cat, coffee"):
        course.photo("dog")


@pytest.fixture
def listing(monkeypatch):
    """The MIME bundle that `source` displays for two functions."""
    bundles = []
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: bundles.append(bundle))
    course.source(nn.lrn, nn.relu_backward)
    (bundle,) = bundles
    return bundle


def test_source_lists_each_function(listing):
    assert re.findall(r"^def (\w+)", listing["text/plain"], re.MULTILINE) == ["lrn", "relu_backward"]


def test_source_html_has_the_plain_text(listing):
    assert html.unescape(re.sub("<[^>]*>", "", listing["text/html"])) == listing["text/plain"]


def test_source_html_does_not_wrap(listing):
    assert "white-space: pre;" in listing["text/html"]


def test_write_scenes_labels_the_bounds_of_each_shape(tmp_path):
    samples = mfc_np.read_dataset(course.write_scenes(tmp_path / "scenes", 6)).samples
    expected = []
    for sample in samples:
        y, x = np.nonzero(np.asarray(sample.read().pixels).min(axis=2) < 100)  # a faded background is brighter
        expected.append([x.min(), y.min(), x.max() + 1, y.max() + 1])
    np.testing.assert_allclose([sample.boxes[0] for sample in samples], np.reshape(expected, (6, 4)), atol=2)


def test_write_scenes_keeps_shapes_within_heights(tmp_path):
    samples = mfc_np.read_dataset(course.write_scenes(tmp_path, 3, fade=False, heights=(40, 41))).samples
    assert [sample.boxes[0, 3] - sample.boxes[0, 1] for sample in samples] == [41] * 3  # both edges are drawn


@pytest.mark.parametrize("heights", [(0, 50), (50, 50), (100, 300)])
def test_write_scenes_refuses_heights_that_do_not_fit(tmp_path, heights):
    with pytest.raises(mfc_np.MfcError, match="heights"):
        course.write_scenes(tmp_path, 1, heights=heights)


def test_draw_shape_refuses_an_unknown_name():
    with pytest.raises(mfc_np.MfcError, match="square"):
        course.draw_shape(Image.new("RGB", (9, 9)), "square", (1, 1, 5, 5), "red")
