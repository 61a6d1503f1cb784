"""A user's backbone and layer type: registration, every path that runs them, and their model files."""

from dataclasses import replace

import numpy as np
import pytest

import mfc_np
from benchmarks.seeded import make_seeded_trunk_weights
from mfc_np import MfcError, backbones
from mfc_np.backbones.layers import LRN, Conv, Pool
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.trainer import train
from tests.support.custom_layers import AveragePool
from tests.support.helpers import PHOTOS, TINY, assert_close, assert_same_result, draw_scenes
from tests.support.trunks import compute_plain_maps, make_random_canvases

MINE = replace(TINY, name="mine", top=(TINY.top[0], AveragePool(2, 2)), weights_from="tiny")


@pytest.fixture(autouse=True)
def restore_registry(monkeypatch):
    monkeypatch.setitem(backbones.ARCHITECTURES, "mine", None)
    del backbones.ARCHITECTURES["mine"]
    yield
    backbones.ARCHITECTURES["mine"] = None  # monkeypatch then deletes it


@pytest.fixture
def model(tiny, tmp_path, xp):
    """A model that is trained on the registered backbone."""
    backbones.register_architecture(MINE)
    dataset = mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 2))
    return train(
        dataset, backbones.load("mine", xp), Recipe(projection=8, fc6=16, fc_a=16, levels=1, scales=1, steps=2)
    )


def test_the_model_equals_its_plain_path(model):
    assert_same_result(model(PHOTOS / "cat.jpg", conf=0), model.plain()(PHOTOS / "cat.jpg", conf=0))


def test_the_model_file_loads_only_while_the_backbone_is_registered(model, tmp_path):
    mfc_np.save(model, tmp_path / "model.h5")
    actual = mfc_np.load(tmp_path / "model.h5")(PHOTOS / "cat.jpg")
    assert_close(actual.class_scores, model(PHOTOS / "cat.jpg").class_scores, 0.01)
    del backbones.ARCHITECTURES["mine"]
    with pytest.raises(MfcError, match=r"'mine' is not registered.*register_architecture"):
        mfc_np.load(tmp_path / "model.h5")


def test_the_forward_method_of_a_pool_subclass_is_not_ignored(xp):
    class MeanPool(Pool):
        forward = AveragePool.forward

    weights, stacks = make_seeded_trunk_weights(TINY), make_random_canvases(TINY, (1, 2, 3))
    subclassed, reference = (
        replace(TINY, body=(TINY.body[0], pool, TINY.body[2])) for pool in (MeanPool(2, 2), AveragePool(2, 2))
    )
    (actual,) = backbones.Trunk(subclassed, weights, xp=xp)(stacks, with_passthrough=True)
    assert_close(actual, compute_plain_maps(reference, weights, stacks[0]))


def test_a_layer_that_returns_float64_still_gives_float32_maps(xp):
    class Double:
        def forward(self, x):
            return x.astype(np.float64) * 2

    trunk = backbones.Trunk(replace(TINY, top=(*TINY.top, Double())), make_seeded_trunk_weights(TINY), xp=xp)
    assert trunk(make_random_canvases(TINY, (1, 1, 1)))[0].dtype == np.float32


@pytest.mark.parametrize(("name", "expected"), [("alexnet", "alexnet.h5"), ("resnet18-layer3", "resnet18.h5")])
def test_a_copy_of_a_built_in_backbone_reads_its_file(home, name, expected):
    original = backbones.architecture(name)
    body = tuple(layer for layer in original.body if not isinstance(layer, LRN))
    backbones.register_architecture(replace(original, name="mine", body=body))
    assert backbones.get_backbone_path("mine").name == expected


def test_a_new_backbone_loads_the_weights_that_were_saved_for_it(home):
    backbones.register_architecture(replace(MINE, weights_from=()))
    with pytest.raises(MfcError, match=r"backbones\.save\('mine'"):
        backbones.load("mine")
    expected = make_seeded_trunk_weights(MINE, seed=3)
    backbones.save("mine", expected, "seeded")
    np.testing.assert_equal(dict(backbones.load("mine").weights), expected)


def test_registering_a_name_again_replaces_the_backbone(tiny):
    backbones.register_architecture(MINE)
    backbones.register_architecture(replace(MINE, mean=(1, 2, 3)))
    assert backbones.architecture("mine").mean == (1, 2, 3)


class ReturnsNothing:
    def forward(self, x):
        pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "resnet18"}, "reserved"),
        ({"name": "../mine"}, "name must be"),
        ({"weights_from": "absent"}, "'absent' is not registered"),
        ({"top": (Conv("conv9", 32, 32, 1), Pool(2, 2))}, "needs conv9/weight"),
        ({"top": (Pool(3, 2),)}, r"shape \(1, 5, 7, 32\).*expected \(1, 6, 8, 32\)"),
        ({"body": (*TINY.body, Pool(2, 2)), "top": ()}, "top must halve"),
        ({"top": (*TINY.top, "dropout")}, "'dropout' is not a layer"),
        ({"top": (*TINY.top, ReturnsNothing())}, "ReturnsNothing.forward must return"),
    ],
)
def test_an_invalid_backbone_is_refused(tiny, changes, message):
    with pytest.raises(MfcError, match=message):
        backbones.register_architecture(replace(MINE, **changes))
    assert "mine" not in backbones.ARCHITECTURES
