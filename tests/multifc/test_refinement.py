"""Refinement: which map a box is read from, where on that map, and that no box is lost."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mfc_np
from mfc_np import MfcError
from mfc_np import boxes as box_ops
from mfc_np.features.resampling import resample
from mfc_np.multifc import refinement
from mfc_np.multifc.pyramid import plan_pyramid
from tests.support.helpers import TINY, assert_close, assert_same_result, random_normal
from tests.support.multifc_models import CAT, make_model

SIZE = 500, 333


def make_coordinate_maps(levels):
    """For each level, a fine map whose two channels are the (x, y) of each cell's centre on the image."""
    maps = []
    for level in levels:
        y, x = TINY.fine_stride * np.indices(2 * np.array(level.map_size(TINY))).astype(np.float32)
        centers = level.to_image(np.stack([x, y, x, y], axis=-1).reshape(-1, 4))[:, :2]
        maps.append(centers.reshape(*x.shape, 2))
    return maps


@given(st.floats(200, 300), st.floats(150, 180), st.floats(40, 150))
def test_blob_on_an_image_pyramid_is_centred_on_its_box(x, y, box_size):
    levels, weights = plan_pyramid(SIZE, TINY, 4), make_model("refined").weights
    maps = refinement.locate_maps(make_coordinate_maps(levels), levels, TINY)
    box, blobs = box_ops.cxcywh_to_xyxy(np.float32([[x, y]]), np.float32(box_size)), []

    def record_blob(blob, weights):
        blobs.append(blob)
        return np.zeros((1, weights["fcA/weight"].shape[1]), np.float32)

    refinement.run_refiner(box, maps, SIZE, weights, neck=record_blob)
    np.testing.assert_allclose(blobs[0].mean(axis=(0, 1, 2)), [x, y], atol=0.01 * box_size)


def test_canvas_grids_have_a_margin_of_one_cell_around_the_box():
    (level,) = plan_pyramid((192, 192), TINY, 1)
    (coordinates,) = make_coordinate_maps([level])
    grids = refinement.compute_canvas_grids(np.float32([[40, 56, 136, 152]]), TINY, coordinates.shape[:2])
    (actual,) = resample(coordinates, grids)
    assert_close(actual[0, :, 0], 32 + 16 * np.arange(8))
    assert_close(actual[:, 0, 1], 48 + 16 * np.arange(8))


def test_assign_levels_reads_a_box_of_half_the_size_from_the_next_level():
    levels = plan_pyramid(SIZE, TINY, 3)
    maps = refinement.locate_maps(make_coordinate_maps(levels), levels, TINY)
    first_level_size = refinement.TARGET_CELL_COUNT * TINY.fine_stride * 500 / 192
    boxes = first_level_size * np.array([4, 1, 1 / 2, 1 / 4, 1 / 64, 0])[:, None] * [0, 0, 1, 1]
    assert refinement.assign_levels(boxes, maps).tolist() == [0, 0, 1, 2, 2, 2]


def test_refine_keeps_every_box_of_a_crowd():
    count = 2 * refinement.BATCH_SIZE + 1
    origins = 30.0 * np.stack(np.divmod(np.arange(count), 33), axis=1) + 5
    detections = np.hstack([origins, origins + 12], dtype=np.float32), np.full(count, 0.9), np.zeros(count, int)
    weights = make_model("one pass").weights
    actual, _, _ = refinement.refine(detections, 0.1 * random_normal(0, 20, 20, 16), (1000, 1000), weights)
    assert len(actual) == count


def test_run_refiner_does_not_depend_on_the_batch_size(monkeypatch):
    boxes = box_ops.cxcywh_to_xyxy(100 + 20 * random_normal(0, 7, 2), np.float32(40))
    arguments = boxes, random_normal(1, 9, 9, 16), (200, 200), make_model("one pass").weights
    expected = refinement.run_refiner(*arguments)
    monkeypatch.setattr(refinement, "BATCH_SIZE", 3)
    for actual_array, expected_array in zip(refinement.run_refiner(*arguments), expected, strict=True):
        assert_close(actual_array, expected_array)


@pytest.mark.parametrize("settings", [{"regress": False}, {"projection": 0}, {"passthrough": False}])
def test_refine_is_refused_without_the_layers_that_it_needs(settings):
    with pytest.raises(MfcError, match=f"refine=True needs.*{next(iter(settings))}"):
        make_model("refined", **settings)


def test_refine_is_refused_on_an_image_pyramid_without_a_fine_map(monkeypatch):
    monkeypatch.setattr(type(TINY), "fine_stride", TINY.stride)
    with pytest.raises(MfcError, match="needs a one-pass backbone or a ConvNet"):
        make_model("refined")


def test_refined_model_on_an_image_pyramid_survives_saving(tiny, tmp_path):
    model = make_model("refined")
    model.weights = {name: array.astype(np.float16).astype(np.float32) for name, array in model.weights.items()}
    model.trunk = mfc_np.backbones.load("tiny")
    mfc_np.save(model, tmp_path / "model.h5")
    assert_same_result(mfc_np.load(tmp_path / "model.h5")(CAT, conf=0), model(CAT, conf=0))
