"""The plain path: it equals the model, and it runs the reader's stages."""

import re
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mfc_np
from benchmarks.seeded import make_seeded_model
from mfc_np import MfcError, nn
from mfc_np.detector import Options
from mfc_np.features import disk
from mfc_np.multifc.plain_detector import get_used_stages
from mfc_np.multifc.settings import Settings
from mfc_np.multifc.stages import STAGES
from mfc_np.runtime import parallel
from tests.geometry.strategies import shape_lists
from tests.support.helpers import ROOT, TINY, TINY_VIT, assert_close, assert_same_result
from tests.support.multifc_models import CAT, VARIANTS, make_model, make_noise_image

PAPER_PAGE = ROOT / "docs" / "paper.md"


@st.composite
def backbones_with_settings(draw):
    """Any valid combination of a backbone and the fields of `Settings`."""
    backbone = draw(st.sampled_from([TINY, TINY_VIT]))
    flags = {name: draw(st.booleans()) for name in ("regress", "context", "square", "passthrough")}
    settings = Settings(
        transfer_fc=not backbone.one_pass and draw(st.booleans()),
        projection=draw(st.sampled_from([8] if backbone.one_pass else [8, 0])),
        fc6=16,
        fc7=draw(st.sampled_from([0, 12])),
        fc_a=8,
        experts=draw(st.sampled_from([None, 1])),
        shapes=draw(shape_lists(6) | st.just([(6, 4), (4, 5)])),
        aggregate=draw(st.sampled_from(["sum", "mean"])),
        levels=draw(st.integers(1, 2)),
        image_size=draw(st.integers(84, 200)) if backbone.one_pass else None,
        **flags,
    )
    if draw(st.booleans()):
        settings = replace(settings, refine=True, regress=True, transfer_fc=False, projection=8)
        settings = replace(settings, passthrough=settings.passthrough or not backbone.one_pass)
    return backbone, settings


@given(backbones_with_settings(), st.tuples(st.integers(90, 270), st.integers(90, 270)), st.integers(0, 2**16))
def test_model_equals_the_plain_path_for_any_image_with_any_settings(backbone_with_settings, size, seed):
    model, image = make_seeded_model(*backbone_with_settings, np, 3), make_noise_image(size, seed)
    assert_same_result(model(image, conf=0), model.plain()(image, conf=0))


@pytest.mark.parametrize("variant", VARIANTS)
def test_model_equals_the_plain_path_on_each_device(xp, variant):
    model = make_model(variant, xp)
    assert_same_result(model(CAT, conf=0), model.plain()(CAT, conf=0))


@pytest.mark.parametrize("variant", VARIANTS)
def test_table_in_the_docs_rebuilds_the_models_result(variant):
    page, model = PAPER_PAGE.read_text(), make_model(variant)
    names = {"model": model, "image": Image.open(CAT)}
    exec(page.split("```python")[1].split("```")[0], names)
    for condition, code in re.findall(r"\|(?: `([\w. ]+)`)? \| `([^`]* = [^`]*)` \|", page):
        if eval(condition or "True", names):
            exec(code, names)
    arrays = *(names[name] for name in ("class_scores", "points", "point_scores")), *names["kept"], names["score_maps"]
    assert_same_result(mfc_np.Result(model.classes, names["size"], *arrays), model(CAT, conf=0))


def test_docs_name_every_stage():
    page = PAPER_PAGE.read_text()
    assert [name for name in STAGES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("variant", ["refined", "paper", "one pass"])
def test_each_used_stage_runs_its_replacement_on_the_calling_thread(variant):
    model = make_model(variant, levels=1)
    backbone, expected = model.trunk.architecture, model(CAT, conf=0)
    for name in get_used_stages(backbone, model.settings):
        threads = set()

        def replacement(*args, name=name, threads=threads):
            threads.add(threading.current_thread())
            return (STAGES | {"passthrough": backbone.passthrough})[name](*args)

        assert_same_result(model.plain(**{name: replacement})(CAT, conf=0), expected)
        assert threads == {threading.current_thread()}, name


@pytest.mark.parametrize("variant", ["default", "paper", "one pass"])
def test_replacement_of_an_unused_stage_is_refused(variant):
    model = make_model(variant)
    for name in STAGES.keys() - get_used_stages(model.trunk.architecture, model.settings):
        with pytest.raises(MfcError, match=f"your {name} would never run"):
            model.plain(**{name: STAGES[name]})


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"conv": nn.conv2d}, r"unknown stage 'conv'.*conv2d.*score_maps"),
        ({"conv2d": 3}, "must be a function"),
        ({"experts": STAGES["experts"], "expert": STAGES["expert"]}, "also replaced the stages that call it"),
    ],
)
def test_invalid_replacement_is_refused(replacements, message):
    with pytest.raises(MfcError, match=message):
        make_model("paper").plain(**replacements)


def test_replacement_with_wrong_parameters_is_told_the_expected_call():
    detector = make_model("default").plain(decode=lambda offsets: offsets)
    with pytest.raises(MfcError, match=r"called as decode\(boxes, offsets\).*has the parameters \(offsets\)"):
        detector(CAT)


def test_type_error_inside_a_replacement_propagates():
    with pytest.raises(TypeError, match="has no len"):
        make_model("default").plain(relu=lambda x: len(3))(CAT)


def test_a_replacement_for_detections_gets_one_number_as_conf():
    model, actual = make_model("refined"), []
    model.thresholds = {name: 0.01 * (1 + index) for index, name in enumerate(model.classes)}

    def record_conf(boxes, scores, conf, *arguments):
        actual.append(type(conf))
        return STAGES["detections"](boxes, scores, conf, *arguments)

    model.plain(detections=record_conf)(np.zeros((60, 80, 3), np.uint8))
    assert set(actual) == {float}


def test_single_head_attention_runs_once_for_each_head():
    model, depths = make_model("one pass"), []

    def my_attention(query, key, value):
        depths.append(query.shape[1])
        return nn.softmax(query @ key.T / query.shape[1] ** 0.5) @ value

    assert_same_result(model.plain(attention=my_attention)(CAT, conf=0), model(CAT, conf=0))
    assert depths == [TINY_VIT.width // TINY_VIT.head_count] * (TINY_VIT.head_count * TINY_VIT.block_count)


def test_plain_path_starts_no_parallel_work(monkeypatch):
    model = make_model("refined", levels=1)
    monkeypatch.setattr(parallel, "single_threaded_blas", lambda: pytest.fail("a stage used threads"))
    assert len(model.plain()(CAT, conf=0).boxes) > 0


def test_plain_path_does_not_read_the_feature_cache(home):
    model, options = make_model("default", levels=1), Options(conf=0)
    images = [model.read_image(make_noise_image((90, 90), seed), options) for seed in (0, 1)]
    first, second = model.detect(images, options, cache=True)
    assert not np.allclose(first.class_scores, second.class_scores, rtol=1e-3)

    constant_detector = model.plain(conv2d=lambda *args: 0 * nn.conv2d(*args))
    with pytest.warns(UserWarning, match="does not use the feature cache"):
        first, second = constant_detector.detect(images, options, cache=True)
    assert_close(first.class_scores, second.class_scores)


def test_plain_path_does_not_write_the_feature_cache(home):
    detector, options = make_model("default", levels=1).plain(), Options()
    with pytest.warns(UserWarning, match="does not use the feature cache"):
        detector.detect([detector.read_image(CAT, options)], options, cache=True)
    assert list(disk.get_features_directory().rglob("*.npy")) == []


def test_plain_detector_with_replacements_cannot_be_saved(tmp_path):
    with pytest.raises(MfcError, match="stage functions"):
        mfc_np.save(make_model("default").plain(relu=abs), tmp_path / "model.h5")
