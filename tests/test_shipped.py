"""The pretrained models on real photographs."""

import json
import re

import numpy as np
import pytest
from PIL import Image

import mfc_np
from mfc_np import backbones, localize, models, nn
from mfc_np import boxes as box_ops
from mfc_np.evaluation import evaluate
from mfc_np.multifc.neck import neck
from mfc_np.runtime import storage
from tests.support.helpers import PHOTOS, ROOT, assert_same_result, get_shared_path, skip_or_fail

CAT, ASTRONAUT = PHOTOS / "cat.jpg", PHOTOS / "astronaut.jpg"
BASELINES = ("hog", "rcnn", "fast-rcnn", "faster-rcnn", "yolo")


@pytest.fixture
def load_pretrained(request):
    """A function that loads a pretrained model, and skips the test if its backbone is unavailable."""

    def load_model(name):
        if name.startswith("alexnet"):
            request.getfixturevalue("home")
            backbones.convert("alexnet", get_shared_path("alexnet/bvlc_alexnet_conv.npz"))
        if name == "resnet50":
            require_installed_backbone(name)
        try:
            return mfc_np.load(name)
        except mfc_np.MfcError as error:
            skip_or_fail(str(error))

    return load_model


def require_installed_backbone(name):
    if not backbones.get_backbone_path(name).exists():
        skip_or_fail(f"{name} is a large download; to test it, run python -m mfc_np.convert {name}")


@pytest.mark.parametrize(
    ("path", "name", "object_box"), [(CAT, "cat", (0, 0, 400, 300)), (ASTRONAUT, "person", (20, 15, 365, 512))]
)
def test_default_model_points_at_the_object(shipped, capsys, path, name, object_box):
    assert localize.main([str(path), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    (x, y), (x0, y0, x1, y1) = record["classes"][name]["point"], object_box
    assert (record["detections"][0]["class"], len(record["classes"])) == (name, 20) and x0 < x < x1 and y0 < y < y1


def test_default_model_detects_each_cat_in_a_long_image(shipped):
    cat = Image.open(CAT).resize((300, 200))
    strip = Image.new("RGB", (1600, 200), "gray")
    for index in range(4):
        strip.paste(cat, (50 + 400 * index, 0))
    assert sorted(box_ops.centers(shipped(strip, classes=["cat"]).boxes)[:, 0] // 400) == [0, 1, 2, 3]


def test_readme_command_detects_only_the_astronaut(load_pretrained, tmp_path, monkeypatch, capsys):
    load_pretrained("dinov2")
    monkeypatch.chdir(ROOT)
    arguments = re.search(r"python -m mfc_np.localize (.*) --save drawn", (ROOT / "README.md").read_text())[1]
    assert localize.main([*arguments.split(), "--save", str(tmp_path), "--json"]) == 0
    assert [box["class"] for box in json.loads(capsys.readouterr().out)["detections"]] == ["person"]


@pytest.mark.parametrize(
    ("name", "image_count", "min_metrics"),
    [
        ("resnet18", None, {"classification": 91, "point": 87.5, "box": 62}),
        ("dinov2", 40, {"point": 95, "box": 78}),
        ("resnet50", 12, {"point": 88, "box": 56}),
        ("hog", 160, {"box": 4}),
        ("rcnn", 8, {"box": 35}),
        ("fast-rcnn", 40, {"box": 40}),
        ("faster-rcnn", 40, {"box": 50}),
        ("yolo", 40, {"box": 35}),
    ],
)
def test_model_keeps_its_accuracy(load_pretrained, name, image_count, min_metrics):
    dataset = mfc_np.read_dataset(get_shared_path("data/voc-sample/ImageSets/Main/val.txt"), subset=image_count)
    actual = evaluate(load_pretrained(name), dataset).mean
    assert {metric: actual[metric] for metric, minimum in min_metrics.items() if not actual[metric] >= minimum} == {}


@pytest.mark.parametrize("name", ["resnet18", "dinov2", "alexnet", "alexnet-paper"])
def test_plain_path_gives_the_result_of_the_model(load_pretrained, name):
    model = load_pretrained(name)
    assert_same_result(model.plain()(CAT, conf=0, levels=2), model(CAT, conf=0, levels=2))


def test_oquab_classifies_the_photographs(load_pretrained):
    results = load_pretrained("oquab")([CAT, ASTRONAUT])
    assert [result.classes[result.class_scores.argmax()] for result in results] == ["cat", "person"]


def test_alexnet_detects_the_object_of_each_photograph(load_pretrained):
    assert [result.names[0] for result in load_pretrained("alexnet")([CAT, ASTRONAUT], conf=0.2)] == ["cat", "person"]


def test_vgg16_classifies_the_cat_with_its_fc8():
    require_installed_backbone("vgg16")
    trunk = backbones.load("vgg16", fc=True)
    fc7 = neck(trunk([np.asarray(Image.open(CAT).resize((224, 224)))[None]])[0], trunk.weights)
    (probabilities,) = nn.softmax(nn.linear(fc7, trunk.weights["fc8/weight"], trunk.weights["fc8/bias"]))
    assert probabilities[281:286].sum() == pytest.approx(1, abs=0.1)  # ImageNet's five house cats


@pytest.mark.parametrize("name", models.list_pretrained_models())
def test_model_has_a_threshold_for_each_class(name):
    metadata, _ = storage.read_hdf5(models.list_pretrained_models()[name], "model")
    assert list(metadata["thresholds"]) == metadata["classes"]


@pytest.mark.parametrize("name", models.list_pretrained_models())
def test_model_file_is_small(name):
    max_bytes = {"resnet18": 8e6, "dinov2": 8e6, "alexnet-paper": 7e6, "resnet18-paper": 6e6}.get(name, 10e6)
    assert models.list_pretrained_models()[name].stat().st_size <= max_bytes


def test_baseline_files_are_small_in_total():
    assert sum(models.list_pretrained_models()[name].stat().st_size for name in BASELINES) <= 20e6
