"""`model.explain`: its numbers rebuild the box and the score, and its saliency is the true gradient."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mfc_np import MfcError, nn
from mfc_np.arrays import to_host
from mfc_np.detections import HALF_SUPPORT
from mfc_np.detector import Options
from mfc_np.features.levels import plan_level
from mfc_np.features.projection import project
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.experts import experts
from mfc_np.multifc.neck import neck
from mfc_np.multifc.pyramid import feature_pyramid, pyramid
from mfc_np.multifc.saliency import compute_canvas_gradient, render_backward
from tests.support.helpers import TINY, assert_close, random_normal
from tests.support.multifc_models import VARIANTS, make_model, make_noise_image

IMAGE = make_noise_image((200, 150))


def compute_blob_scores(model, blob, shape_index):
    """The (K + 1,) probabilities of one window's (1, blob, blob, C) blob, by the plain stages."""
    counts = np.bincount([shape_index], minlength=len(model.window_shapes)).tolist()
    outputs, _ = experts(neck(blob, model.neck_weights), counts, model.weights)
    return nn.softmax(outputs[0, : len(model.classes) + 1])


def compute_window_score(model, canvas, level, window, label):
    backbone = model.trunk.architecture
    feature_map, intermediate_map = backbone.forward(model.trunk.weights, model.trunk.preprocess(canvas[None]))
    if model.settings.uses_passthrough:
        feature_map = backbone.passthrough(feature_map, intermediate_map)
    if model.settings.uses_projection:
        feature_map = project(feature_map, model.weights)
    if backbone.one_pass:
        (feature_map,) = feature_pyramid(feature_map, [level], backbone)
    blob = blobs([feature_map[0]], replace(window, level=np.array([0])), backbone.blob)
    return compute_blob_scores(model, blob, window.shape[0])[label]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("options", [{}, {"tiles": 120, "levels": 1}], ids=["whole", "tiled"])
def test_last_step_gives_the_score_of_the_result(variant, options):
    model = make_model(variant)
    result = model(IMAGE, conf=0, **options)
    index = min(3, len(result.scores) - 1)
    *_, actual = model.explain(IMAGE, index, conf=0, **options).steps.values()
    assert actual == pytest.approx(result.scores[index], rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"tiles": 100, "levels": 1}], ids=["whole", "tiled"])
@pytest.mark.parametrize("index", [0, 7])
def test_box_is_the_weighted_mean_of_the_voters(options, index):
    model = make_model("default")
    explanation = model.explain(IMAGE, index, conf=0, **options)
    actual = np.average(explanation.window_boxes, axis=0, weights=explanation.window_scores)
    assert_close(actual, model(IMAGE, conf=0, **options).boxes[index])


def test_voting_step_follows_from_the_voters_scores():
    explanation = make_model("default").explain(IMAGE, conf=0)
    support = explanation.window_scores.sum()
    assert len(explanation.windows) > 1
    assert explanation.score == pytest.approx(explanation.window_scores[0] * support / (support + HALF_SUPPORT))


@pytest.mark.parametrize("variant", VARIANTS)
def test_blob_gives_the_best_windows_score(variant):
    model = make_model(variant)
    explanation = model.explain(IMAGE, conf=0)
    actual = compute_blob_scores(model, explanation.blob[None], explanation.windows.shape[0])
    assert actual[model.classes.index(explanation.name)] == pytest.approx(explanation.window_scores[0], rel=1e-3)


def test_shape_map_holds_the_best_windows_score_at_its_position():
    explanation = make_model("default").explain(IMAGE, conf=0)
    window = explanation.windows[:1]
    scores = explanation.shape_maps[window.height[0], window.width[0]].scores
    assert scores[window.row[0], window.column[0]] == explanation.window_scores[0]


def test_index_refers_to_the_result_of_the_selected_classes():
    model = make_model("default")
    for name in model.classes:
        assert model.explain(IMAGE, conf=0, classes=[name], levels=1).name == name


@pytest.mark.parametrize("variant", ["default", "paper", "narrow paper", "one expert", "other shapes", "dense"])
def test_canvas_gradient_matches_finite_differences(variant):
    model = make_model(variant)
    levels = model.plan_levels(IMAGE.size, Options())
    canvas = pyramid(IMAGE, model.get_trunk_levels(levels), model.trunk.architecture)[-1].astype(np.float64)
    canvas += 0.3 * random_normal(1, *canvas.shape, dtype=np.float64)  # no ties in max pooling
    window, direction = model.windows(levels)[-20:-19], random_normal(2, *canvas.shape, dtype=np.float64)
    actual = (compute_canvas_gradient(model, canvas, levels[1], window, 1) * direction).sum()
    higher, lower = (
        compute_window_score(model, canvas + step * direction, levels[1], window, 1) for step in (1e-6, -1e-6)
    )
    assert actual == pytest.approx((higher - lower) / 2e-6, rel=1e-4, abs=0)


@given(st.tuples(st.integers(5, 500), st.integers(5, 500)), st.booleans())
def test_render_backward_is_the_transpose_of_pillows_resize(size, square):
    level = plan_level(size, TINY, 1, square)
    channel, grad_canvas = random_normal(0, *size[::-1]), random_normal(1, *level.canvas[::-1])
    canvas = Image.new("F", level.canvas)
    canvas.paste(Image.fromarray(channel).resize(level.resized, Image.Resampling.BILINEAR), level.corner)
    actual = (render_backward(grad_canvas, level) * channel).sum()
    assert actual == pytest.approx((grad_canvas * np.asarray(canvas)).sum(), abs=0.01)


def test_saliency_of_an_unresized_image_is_the_norm_of_the_canvas_gradient(xp):
    image, model = make_noise_image((192, 192)), make_model("default", xp, levels=1)
    explanation = model.explain(image, conf=0)
    label = model.classes.index(explanation.name)
    level, window = plan_level(image.size, TINY, 1), explanation.windows[:1]
    gradient = compute_canvas_gradient(make_model("default"), np.asarray(image), level, window, label)
    assert_close(explanation.saliency, np.linalg.norm(to_host(gradient), axis=2), 1e-3)


def test_saliency_of_a_tile_is_zero_outside_the_tile():
    model = make_model("default", levels=1)
    explanations = (model.explain(IMAGE, index, conf=0, tiles=100) for index in range(20))
    explanation = next(explanation for explanation in explanations if explanation.image.size == (100, 100))
    x0, y0, x1, y1 = explanation.region
    assert explanation.saliency.shape == (150, 200)
    assert np.count_nonzero(explanation.saliency) == np.count_nonzero(explanation.saliency[y0:y1, x0:x1]) > 0


def test_stride_8_trunk_has_a_saliency(xp):
    assert make_model("dense", xp).explain(IMAGE, conf=0).saliency.shape == (150, 200)


def test_transformer_has_no_saliency():
    assert make_model("one pass").explain(IMAGE, conf=0).saliency is None


def test_table_has_a_row_for_each_step():
    explanation = make_model("refined").explain(IMAGE, conf=0)
    actual = [line[:25].split() for line in str(explanation).splitlines()[-4:]]
    assert actual == [[*step.split(), f"{score:.3f}"] for step, score in explanation.steps.items()]


@pytest.mark.parametrize("variant", ["other shapes", "one pass"])
def test_jupyter_gets_a_jpeg(variant):
    jpeg = make_model(variant).explain(IMAGE, conf=0)._repr_jpeg_()
    assert Image.open(io.BytesIO(jpeg)).format == "JPEG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"conf": 1}, "no box to explain"),
        ({"conf": 0, "index": 10**6}, "index must be"),
        ({"proposals": 3}, "proposals"),
    ],
)
def test_invalid_call_is_refused(arguments, message):
    with pytest.raises(MfcError, match=message):
        make_model("default", levels=1).explain(IMAGE, **arguments)


def test_plain_detector_refuses_to_explain():
    with pytest.raises(MfcError, match="call it on the model"):
        make_model("default").plain(relu=abs).explain(IMAGE)
