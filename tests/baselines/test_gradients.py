"""The baselines' backward passes against finite differences, in float64."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.seeded import make_seeded_arrays, make_seeded_trunk_weights
from mfc_np import read_dataset
from mfc_np.backbones import Trunk
from mfc_np.backbones.layers import Pool
from mfc_np.baselines.fast_rcnn import trainer as fast_rcnn
from mfc_np.baselines.fast_rcnn.model import FastRCNN
from mfc_np.baselines.faster_rcnn import trainer as faster_rcnn
from mfc_np.baselines.faster_rcnn.model import FasterRCNN
from mfc_np.baselines.oquab.trainer import NO_TARGET, compute_max_pooling_loss
from mfc_np.baselines.shared_map.model import Settings
from mfc_np.baselines.shared_map.trainer import compute_view_gradients
from mfc_np.baselines.yolo import trainer as yolo
from mfc_np.baselines.yolo.model import YOLO
from mfc_np.features.levels import plan_level
from mfc_np.features.views import View
from tests.support.gradients import assert_gradients_match
from tests.support.helpers import TINY, draw_scenes, random_normal


@pytest.mark.parametrize(
    ("model_class", "loss_function"),
    [(FastRCNN, fast_rcnn.compute_loss), (FasterRCNN, faster_rcnn.compute_loss), (YOLO, yolo.compute_loss)],
)
@pytest.mark.parametrize("top", [TINY.top, (Pool(2, 2),)], ids=["top with weights", "top without weights"])
def test_view_gradients_match_finite_differences(xp, home, tmp_path, monkeypatch, model_class, loss_function, top):
    """The last block is fine-tuned. The gradient treats the proposals as constants, so here they are fixed."""
    backbone = replace(TINY, top=top)
    trunk = Trunk(backbone, make_seeded_trunk_weights(backbone), "seeded", xp)
    (sample,) = read_dataset(draw_scenes(tmp_path / "scenes", 1)).samples
    view = View(sample, plan_level(sample.size, backbone, 1, mirrored=True))
    proposals = sample.boxes + np.linspace(-30, 30, 7, dtype=np.float32)[:, None]
    monkeypatch.setattr(FastRCNN, "propose", lambda *args, **options: proposals)
    monkeypatch.setattr(FasterRCNN, "select_proposals", lambda *args: proposals)
    settings = Settings(scale=1, projection=3, hidden=8, fine_tuned=True)
    arrays = make_seeded_arrays(model_class.get_weight_shapes(backbone, settings, 2))

    def compute_gradients(weights):
        model = model_class(trunk, ["red", "blue"], weights, settings)
        return compute_view_gradients(model, loss_function, view, np.random.default_rng(0), into_trunk=True)

    assert_gradients_match(compute_gradients, {name: x.astype(np.float64) for name, x in arrays.items()}, xp, step=1e-8)


OQUAB_TARGETS = np.random.default_rng(0).choice([0.0, 1.0, NO_TARGET], (6, 3))
OQUAB_LOGITS = random_normal(0, 6, 3, dtype=np.float64)


def test_oquabs_loss_gradient_matches_finite_differences(xp):
    def compute_gradients(arrays):
        loss, grad = compute_max_pooling_loss(arrays["logits"], xp.asarray(OQUAB_TARGETS), None)
        return loss, {"logits": grad}

    assert_gradients_match(compute_gradients, {"logits": OQUAB_LOGITS}, xp)


def test_oquabs_loss_has_a_gradient_only_for_logits_with_a_target():
    _, grad = compute_max_pooling_loss(OQUAB_LOGITS, OQUAB_TARGETS, None)
    assert np.array_equal(grad != 0, OQUAB_TARGETS != NO_TARGET)
