"""The training loop of every detector that learns by gradient descent.

A step's random numbers depend only on the seed and the step, and its shards do not depend on the thread count.
So a resumed run, or a run on more cores, gives the same model.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import batched, chain, count, islice
from typing import Any

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, get_backend
from mfc_np.data.dataset import Dataset
from mfc_np.errors import MfcError
from mfc_np.metrics import training_digests
from mfc_np.runtime.parallel import lock_device, parallel_map
from mfc_np.runtime.progress import track_progress
from mfc_np.runtime.text import format_count
from mfc_np.training.checkpoint import Checkpoint, TrainingState

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 30
OPTIMIZERS = {"sgd": nn.SGD, "adamw": nn.AdamW}

type Shard = Sequence[tuple[int, np.random.Generator]]
"""A part of a batch: the index of each item, and that item's random generator for this step."""

type ShardResult = tuple[Array, Arrays] | None
"""A shard's terms of the batch's loss and weight gradients, or None if the shard has no examples."""

type ShardFunction = Callable[[Shard], ShardResult]


@dataclass(frozen=True)
class Schedule:
    """The batches of a run."""

    step_count: int
    epoch_indices: Array
    """The indices of the items of one epoch."""
    batch_size: int
    shard_count: int
    """On a CPU, a batch is split into this many shards, which run in parallel. A GPU takes it whole."""
    seed: int

    def iterate_batches(self, start_step: int) -> Iterator[tuple[int, ...]]:
        """The items' indices for each step from `start_step`. Each epoch has a new random order."""
        start_epoch, start_position = divmod(start_step * self.batch_size, len(self.epoch_indices))
        rngs = (np.random.default_rng([self.seed, epoch, 1]) for epoch in count(start_epoch))
        indices = chain.from_iterable(rng.permutation(self.epoch_indices).tolist() for rng in rngs)
        return batched(islice(indices, start_position, None), self.batch_size)


class TrainingLoop:
    """One run. It trains `parameters` in place, and resumes from `checkpoint` if that file exists.

    The recipe gives the `optimizer`, the peak learning `rate` and the `weight_decay`.
    """

    def __init__(self, parameters: Arrays, recipe: Any, schedule: Schedule, checkpoint: Checkpoint) -> None:
        self.state = TrainingState(parameters, OPTIMIZERS[recipe.optimizer](recipe.weight_decay))
        self.peak_learning_rate, self.schedule, self.checkpoint = recipe.rate, schedule, checkpoint
        logger.info("taking %s", format_count(schedule.step_count, "step"))
        with lock_device(self.state.xp):
            if checkpoint.restore(self.state):
                logger.info("resuming at step %d of %d", self.state.optimizer.step_count, schedule.step_count)

    def run(
        self,
        begin_step: Callable[[int], ShardFunction],
        convert_gradients: Callable[[Arrays], Arrays],
        stop_step: int | None = None,
    ) -> None:
        """Take the remaining steps before `stop_step`, or all of them. The last step is always saved.

        `begin_step(step)` computes the model's weights from the parameters, and returns the step's `ShardFunction`.
        `convert_gradients` maps the gradients for those weights to the gradients for the parameters.
        """
        state, schedule = self.state, self.schedule
        shard_count = get_backend(state.xp).count_shards(schedule.shard_count)
        start_step, last_save_time = state.optimizer.step_count, time.monotonic()
        batches = schedule.iterate_batches(start_step)
        steps = range(start_step, schedule.step_count if stop_step is None else stop_step)
        for step in track_progress(steps, "training", schedule.step_count, start_step):
            item_rngs = np.random.default_rng([schedule.seed, step]).spawn(schedule.batch_size)
            batch = list(zip(next(batches), item_rngs, strict=True))
            with lock_device(state.xp):
                shards = [batch[start::shard_count] for start in range(shard_count)]
                results = [result for result in parallel_map(begin_step(step), shards) if result is not None]
                loss, grads = sum_gradients(results) if results else (np.zeros(()), {})
                state.losses.append(float(loss))
                if not np.isfinite(state.losses[-1]):
                    raise MfcError(f"training diverged at step {step}: the loss is {loss}; lower the learning rate")
                learning_rate = nn.one_cycle_schedule(step, schedule.step_count, self.peak_learning_rate)
                state.optimizer.step(state.parameters, grads and convert_gradients(grads), learning_rate, parallel_map)
            if time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS or step + 1 == schedule.step_count:
                self.checkpoint.save(state)
                last_save_time = time.monotonic()


def sum_gradients(shards: Sequence[tuple[Array, Arrays]]) -> tuple[Array, Arrays]:
    """The sum of the shards' losses, and of their gradients. The first shard's gradients are overwritten."""
    (loss, grads), *other_shards = shards

    def accumulate_gradient(name: str) -> None:
        for _, other_grads in other_shards:
            grads[name] += other_grads[name]

    if other_shards:
        parallel_map(accumulate_gradient, sorted(grads, key=lambda name: -grads[name].size))
    return sum((other_loss for other_loss, _ in other_shards), loss), grads


def summarize_training(dataset: Dataset, recipe: Any, seed: int, losses: Sequence[float] = ()) -> dict[str, Any]:
    """The `training` metadata of a model file. The loss curve is averaged down to at most 100 points."""
    segments = np.array_split(losses, min(len(losses), 100)) if losses else []
    return {
        "recipe": asdict(recipe),
        "seed": int(seed),
        "images": len(dataset.samples),
        "steps": len(losses),
        "losses": [round(float(segment.mean()), 4) for segment in segments],
        "seen": training_digests.encode_digests([sample.digest for sample in dataset.samples]),
    }
