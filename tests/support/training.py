"""Short MultiFC runs on the tiny trunks."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from mfc_np import backbones
from mfc_np.arrays import get_device_module
from mfc_np.multifc import recipes, trainer
from mfc_np.multifc.recipes import Recipe
from mfc_np.training import loop
from mfc_np.training.checkpoint import Checkpoint

QUICK = Recipe(projection=8, fc6=32, fc_a=32, rate=1e-2, steps=6, scales=2, mine_at=0.5)
NARROW = replace(recipes.PAPER_NARROW, fc6=16, fc7=12, fc_a=8, scales=2, neck_epochs=5, steps=6)
CASES = {
    "pyramid": ("tiny", QUICK),
    "paper": ("tiny", replace(recipes.PAPER, fc_a=8, steps=6, scales=2)),
    "paper narrow": ("tiny", NARROW),
    "one pass": ("tiny-vit", replace(QUICK, scales=None, image_size=112, levels=2)),
}


def train_case(dataset, case, device="cpu", **changes):
    """Train one of `CASES`. A keyword goes to `train` if that has such a parameter, and otherwise to the recipe."""
    backbone, recipe = CASES[case]
    arguments = {name: changes.pop(name) for name in ("seed", "loss_function", "label_function") if name in changes}
    trunk = backbones.load(backbone, get_device_module(device), recipe.transfer_fc)
    return trainer.train(dataset, trunk, replace(recipe, **changes), **arguments)


def find_changed_weights(first, second):
    """The names of the arrays that differ between two models."""
    return {name for name, array in first.weights.items() if not np.array_equal(array, second.weights[name])}


@contextmanager
def interrupt_after(total_step_count):
    """Interrupt the training in this block after this many steps of all its runs. Each step is checkpointed."""
    save, saved_steps = Checkpoint.save, []

    def save_then_interrupt(checkpoint, state):
        save(checkpoint, state)
        saved_steps.append(state.optimizer.step_count)
        if len(saved_steps) == total_step_count:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", -1)
        patch.setattr(Checkpoint, "save", save_then_interrupt)
        yield


def replace_objects(dataset, image_size, object_size, object_count=10):
    """The data set with images of `image_size` that each have `object_count` equal squares."""
    objects = {
        "boxes": np.array([[10, 10, 10 + object_size, 10 + object_size]] * object_count, np.float32),
        "labels": np.zeros(object_count, int),
        "difficult": np.zeros(object_count, bool),
        "crowd": np.zeros(object_count, bool),
    }
    return replace(dataset, samples=[replace(sample, size=image_size, **objects) for sample in dataset.samples])
