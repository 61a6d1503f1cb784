"""A change to a trunk takes effect, changes its digest, and is never lost in a file or on a worker."""

import copy
import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest

import mfc_np
from mfc_np import MfcError, backbones
from mfc_np.arrays import to_host
from mfc_np.backbones.layers import LRN, Pool
from mfc_np.features.cache import FeatureCache
from mfc_np.features.levels import plan_level
from tests.support.custom_layers import AveragePool
from tests.support.helpers import assert_close, draw_scenes
from tests.support.trunks import compute_plain_maps, make_random_canvases


def replace_one_array(trunk):
    trunk.weights["conv3/weight"] = -trunk.weights["conv3/weight"]


def replace_all_arrays(trunk):
    trunk.weights = {name: -array for name, array in trunk.weights.items()}


def edit_architecture(**changes):
    def edit(trunk):
        fields = {name: change(getattr(trunk.architecture, name)) for name, change in changes.items()}
        trunk.architecture = replace(trunk.architecture, **fields)

    return edit


EDITS = {
    "one array": replace_one_array,
    "all arrays": replace_all_arrays,
    "mean": edit_architecture(mean=lambda mean: (0, 0, 0)),
    "added layer": edit_architecture(body=lambda body: (*body, LRN())),
    "removed layer": edit_architecture(top=lambda top: top[1:]),
    "pooling size": edit_architecture(top=lambda top: (top[0], Pool(3, 2, pad=1))),
    "pooling type": edit_architecture(top=lambda top: (top[0], AveragePool(2, 2))),
    "no ReLU": edit_architecture(top=lambda top: (replace(top[0], relu=False), top[1])),
}
each_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


@each_edit
def test_an_edit_takes_effect(tiny, xp, edit):
    trunk, stacks = backbones.load("tiny", xp), make_random_canvases(tiny, (1, 2, 2))
    trunk(stacks)  # prepares the weights
    edit(trunk)
    assert_close(
        trunk(stacks, with_passthrough=True)[0], compute_plain_maps(trunk.architecture, trunk.weights, stacks[0])
    )


@each_edit
def test_an_edit_does_not_reuse_cached_features(tiny, tmp_path, edit):
    trunk, (sample,) = backbones.load("tiny"), mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 1)).samples
    levels = [plan_level(sample.size, tiny, scale=1)]
    (stale_map,) = FeatureCache(trunk, passthrough=False).get_maps(sample, levels)
    edit(trunk)
    (actual,) = FeatureCache(trunk, passthrough=False).get_maps(sample, levels)
    assert not np.array_equal(actual, stale_map)


@each_edit
def test_an_edit_does_not_change_a_copy(tiny, edit):
    trunk, stacks = backbones.load("tiny"), make_random_canvases(tiny, (1, 2, 2))
    trunk_copy, (expected,) = copy.deepcopy(trunk), trunk(stacks)
    edit(trunk)
    assert_close(trunk_copy(stacks)[0], to_host(expected), 0)


@each_edit
def test_an_edited_trunk_is_not_reloadable(tiny, edit):
    trunk = backbones.load("tiny")
    trunk.require_reloadable()
    edit(trunk)
    with pytest.raises(MfcError, match="model file"):
        trunk.require_reloadable()


def test_the_digest_is_the_same_for_each_load_on_any_device(tiny, xp):
    assert backbones.load("tiny", xp, fc=True).digest == backbones.load("tiny").digest


def test_the_digest_follows_a_variable_that_a_layer_reads(tiny):
    class Scale:
        def forward(self, x):
            return x * factor

    trunk, factor = backbones.load("tiny"), 2
    trunk.architecture = replace(tiny, body=(*tiny.body, Scale()))
    original = trunk.digest
    factor = 3
    assert trunk.digest != original


def test_the_digest_follows_the_source_of_a_built_in_layer(tiny, monkeypatch):
    trunk = backbones.load("tiny")
    trunk.architecture = replace(tiny, body=(*tiny.body, LRN()))
    original = trunk.digest
    monkeypatch.setattr(mfc_np.nn.lrn, "__defaults__", (5, 1e-2))  # what an edit of LRN_ALPHA does
    assert trunk.digest != original


def test_the_digest_follows_an_edit_of_the_backbone_file(tiny):
    original = backbones.load("tiny").digest
    with h5py.File(backbones.get_backbone_path("tiny"), "r+") as file:
        file["conv1/bias"][0] = 1
    assert backbones.load("tiny").digest != original


def test_incomplete_weights_are_refused(tiny):
    with pytest.raises(MfcError, match="have no conv"):
        backbones.load("tiny").weights = {}


def test_an_architecture_that_needs_other_weights_is_refused(tiny):
    with pytest.raises(MfcError, match="alexnet needs conv1/weight of shape"):
        backbones.load("tiny").architecture = backbones.architecture("alexnet")


def test_a_worker_gets_the_edited_architecture(tiny):
    trunk = backbones.load("tiny")
    pickle.loads(pickle.dumps(trunk))  # the worker now holds the unedited trunk
    EDITS["pooling type"](trunk)
    assert pickle.loads(pickle.dumps(trunk)).digest == trunk.digest


def test_edited_weights_are_not_sent_to_a_worker(tiny):
    trunk = backbones.load("tiny")
    replace_one_array(trunk)
    with pytest.raises(MfcError, match="edited weights"):
        pickle.dumps(trunk)


def test_a_worker_with_another_weight_file_raises_an_error(tiny):
    weights = {name: array + 1 for name, array in backbones.load("tiny").weights.items()}
    with pytest.raises(MfcError, match="a worker has other tiny weights"):
        pickle.loads(pickle.dumps(backbones.Trunk(tiny, weights)))
