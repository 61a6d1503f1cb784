"""The MultiFC detector: its options, its thresholds and edits to its weights."""

import numpy as np
import pytest

import mfc_np
from mfc_np import MfcError
from mfc_np.detector import Options
from tests.support.helpers import assert_close, assert_same_result
from tests.support.multifc_models import CAT, make_model


def predict_unfiltered(model):
    """The result before any threshold."""
    options = Options(conf=0)
    return model.predict([model.read_image(CAT, options)], options)[0]


@pytest.mark.parametrize("variant", ["default", "refined", "paper", "one pass"])
@pytest.mark.parametrize("rank", [0, 5])
def test_skipping_boxes_under_the_thresholds_does_not_change_the_result(variant, rank):
    model = make_model(variant)
    unfiltered = predict_unfiltered(model)
    thresholds = 0.9999 * unfiltered.scores[rank] * np.array([1, 0.9, 0.8])
    model.thresholds = dict(zip(model.classes, thresholds.tolist(), strict=True))
    actual, expected = model(CAT), unfiltered.apply_thresholds(thresholds)
    assert actual.labels.tolist() == expected.labels.tolist() != []
    assert_close(actual.scores, expected.scores)
    assert_close(actual.boxes, expected.boxes)


@pytest.mark.parametrize("variant", ["default", "one pass"])
def test_empty_result_names_the_best_rejected_box(variant):
    model = make_model(variant)
    unfiltered = predict_unfiltered(model)
    assert model(CAT, conf=1).best_rejected == (unfiltered.names[0], pytest.approx(unfiltered.scores[0]))


def test_empty_result_names_the_best_rejected_box_of_the_selected_class():
    model = make_model("default")
    unfiltered = predict_unfiltered(model)
    other_index = np.argmax(unfiltered.labels != unfiltered.labels[0])
    name, score = unfiltered.names[other_index], unfiltered.scores[other_index]
    actual = model(CAT, conf=0.9999 * float(unfiltered.scores[0]), classes=[name]).best_rejected
    assert actual == (name, pytest.approx(score))


@pytest.mark.parametrize("path", ["fast", "plain", "cached"])
def test_image_size_option_equals_the_setting(home, path):
    def detect(model, **options):
        detector, options = model.plain() if path == "plain" else model, Options(conf=0, **options)
        return detector.detect([detector.read_image(CAT, options)], options, cache=path == "cached")[0]

    model = make_model("one pass")
    at_default_size, actual = detect(model), detect(model, image_size=112)
    assert_same_result(actual, detect(make_model("one pass", image_size=112)))
    assert not np.allclose(actual.class_scores, at_default_size.class_scores, rtol=1e-3)


@pytest.mark.parametrize("is_plain", [False, True])
def test_image_size_is_refused_on_an_image_pyramid(is_plain):
    model = make_model("default")
    with pytest.raises(MfcError, match="image_size"):
        (model.plain() if is_plain else model)(CAT, image_size=280)


def get_weights_with(model, name):
    return model.neck_weights if name == "fc6/weight" else model.trunk.weights


@pytest.mark.parametrize("variant", ["default", "paper"])
@pytest.mark.parametrize("name", ["fc6/weight", "conv3/weight"])
def test_weight_edit_after_a_call_takes_effect(xp, variant, name):
    model, unused_model = make_model(variant, xp, levels=1), make_model(variant, xp, levels=1)
    plain_detector, before = model.plain(), model(CAT).class_scores
    for weights in (get_weights_with(model, name), get_weights_with(unused_model, name)):
        weights[name] = -weights[name]
    expected = unused_model(CAT).class_scores
    assert not np.allclose(expected, before, rtol=1e-3)
    assert_close(model(CAT).class_scores, expected)
    assert_close(plain_detector(CAT).class_scores, expected)


@pytest.mark.parametrize("name", ["fc6/weight", "conv3/weight"])
def test_weight_edit_in_place_is_refused(xp, name):
    with pytest.raises(ValueError, match="read-only"):
        get_weights_with(make_model("default", xp), name)[name][...] = 0


@pytest.mark.parametrize(("name", "message"), [("fc6", "no weights named"), ("fc6/bias", "must have the shape")])
def test_weight_with_a_wrong_name_or_shape_is_refused(name, message):
    with pytest.raises(MfcError, match=message):
        make_model("default").weights[name] = np.zeros(3)


def test_model_with_an_edited_trunk_cannot_be_saved(tmp_path):
    model = make_model("default")
    model.trunk.weights["conv3/bias"] = model.trunk.weights["conv3/bias"] + 1
    with pytest.raises(MfcError, match="edits to the trunk would be lost"):
        mfc_np.save(model, tmp_path / "model.h5")
