"""The examples of docs/backbones.md run, in order, on seeded weights."""

import re
from dataclasses import dataclass

import numpy as np

import mfc_np
from benchmarks.seeded import make_seeded_trunk_weights
from mfc_np import backbones, nn
from mfc_np.backbones import Architecture, architectures
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.trainer import train
from tests.support.helpers import PHOTOS, ROOT, assert_same_result, draw_scenes

RECIPE = Recipe(projection=8, fc6=16, fc_a=16, levels=1, scales=1, steps=2)


def test_the_examples_run(home, tmp_path, monkeypatch):
    monkeypatch.setattr(architectures, "ARCHITECTURES", dict(backbones.ARCHITECTURES))
    monkeypatch.chdir(tmp_path)
    backbones.save("resnet18", make_seeded_trunk_weights(backbones.architecture("resnet18")), "seeded")
    namespace = {
        "__name__": "__main__",
        "dataset": mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 2)),
        "recipe": RECIPE,
        "pixels": np.random.default_rng(0).integers(0, 256, (192, 192, 3), np.uint8),
    }
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/backbones.md").read_text(), re.DOTALL):
        exec(example, namespace)
    assert namespace["model"].trunk.architecture.name == "resnet18-average"
    assert namespace["grad_pixels"].shape == (1, 192, 192, 3)


@dataclass(frozen=True)
class PatchEmbedding(Architecture):
    """An architecture with only the members that the page lists as required."""

    def forward(self, weights, x, operations=nn):
        cells = operations.conv2d(x, weights["patches/weight"], None, self.stride, 0, 1)
        return cells, cells * cells

    def passthrough(self, final_map, intermediate_map):
        return np.concatenate([final_map, intermediate_map], axis=3)

    def count_channels(self, passthrough=False):
        return 32 if passthrough else 16

    def get_weight_shapes(self, fc):
        return {"patches/weight": (self.stride, self.stride, 3, 16)}

    @property
    def operation_names(self):
        return frozenset({"conv2d"})


def test_the_required_members_suffice_to_train_a_model(home, tmp_path, monkeypatch):
    monkeypatch.setattr(architectures, "ARCHITECTURES", dict(backbones.ARCHITECTURES))
    backbone = PatchEmbedding("patches", stride=32, blob=6, input_size=192, mean=(120, 120, 120))
    backbones.register_architecture(backbone)
    backbones.save("patches", make_seeded_trunk_weights(backbone), "seeded")
    model = train(mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 2)), backbones.load("patches"), RECIPE)
    mfc_np.save(model, tmp_path / "model.h5")
    model = mfc_np.load(tmp_path / "model.h5")
    assert_same_result(model(PHOTOS / "cat.jpg", conf=0), model.plain()(PHOTOS / "cat.jpg", conf=0))
