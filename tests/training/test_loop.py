"""The training loop's batches, and its check of the loss."""

from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from mfc_np import MfcError
from mfc_np.training.checkpoint import Checkpoint
from mfc_np.training.loop import Schedule, TrainingLoop

SCHEDULE = Schedule(step_count=10, epoch_indices=np.arange(5), batch_size=3, shard_count=1, seed=0)


def test_each_epoch_has_every_item_once():
    epochs = np.reshape(list(islice(SCHEDULE.iterate_batches(0), 10)), (6, 5))
    assert np.sort(epochs).tolist() == [[0, 1, 2, 3, 4]] * 6


@pytest.mark.parametrize("start_step", [1, 2, 5])
def test_batches_do_not_depend_on_the_start_step(start_step):
    actual = list(islice(SCHEDULE.iterate_batches(start_step), 4))
    assert actual == list(islice(SCHEDULE.iterate_batches(0), start_step, start_step + 4))


def test_infinite_loss_is_an_error(tmp_path):
    recipe = SimpleNamespace(optimizer="sgd", rate=0.1, weight_decay=0)
    loop = TrainingLoop({"fc/bias": np.zeros(1)}, recipe, SCHEDULE, Checkpoint(tmp_path / "run.h5"))
    with pytest.raises(MfcError, match="training diverged at step 0"):
        loop.run(lambda step: lambda shard: (np.inf, {"fc/bias": np.ones(1)}), dict)
