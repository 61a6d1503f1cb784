"""Checkpoints: the state of a run on disk, in a file named by everything that the run depends on."""

import atexit
import hashlib
import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import numpy as np

from mfc_np.arrays import Arrays, module_of, to_device
from mfc_np.data.dataset import Dataset
from mfc_np.errors import MfcError
from mfc_np.features import disk
from mfc_np.nn.optim import Optimizer
from mfc_np.runtime import storage

_finished_paths: set[Path] = set()
"""The checkpoints of this process whose models exist in memory, but may not be saved yet."""


@dataclass
class TrainingState:
    """Everything that changes during a run."""

    parameters: Arrays
    optimizer: Optimizer
    losses: list[float] = field(default_factory=list)
    extras: Arrays = field(default_factory=dict)
    """Host arrays that a trainer needs again after an interruption, such as its hard negatives."""

    @property
    def xp(self) -> ModuleType:
        return module_of(next(iter(self.parameters.values())))


@dataclass(frozen=True)
class Checkpoint:
    """The checkpoint file of one run."""

    path: Path

    def save(self, state: TrainingState) -> None:
        """Write `state`."""
        groups = {"weights": state.parameters, "optimizer": state.optimizer.state, "extras": state.extras}
        arrays = {f"{prefix}/{name}": array for prefix, group in groups.items() for name, array in group.items()}
        arrays["losses"] = np.array(state.losses, np.float32)
        storage.write_hdf5(self.path, "checkpoint", {"step": state.optimizer.step_count}, arrays)

    def restore(self, state: TrainingState) -> bool:
        """Load the file into `state`, if it is valid and its run was interrupted. Returns whether it was loaded."""
        if self.path in _finished_paths:  # this process has returned that model, so the caller asks for a new run
            _finished_paths.discard(self.path)
            self.path.unlink(missing_ok=True)
        try:
            metadata, arrays = storage.read_hdf5(self.path, "checkpoint")
        except MfcError:
            return False

        def select_group(prefix: str) -> Arrays:
            return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

        state.parameters.update(to_device(select_group("weights/"), state.xp))
        state.optimizer.state = to_device(select_group("optimizer/"), state.xp)
        state.optimizer.step_count = metadata["step"]
        state.extras = select_group("extras/")
        state.losses = arrays["losses"].tolist()
        return True


def get_checkpoint_directory() -> Path:
    """The directory of the checkpoint files."""
    return storage.get_cache_directory() / "checkpoints"


def compute_run_key(dataset: Dataset, recipe: object, input_digest: str, seed: int) -> str:
    """A key that changes with anything that a run's result depends on.

    `input_digest` identifies the inputs that the recipe does not hold: the trunk, any frozen layers, and the loss
    and label functions.
    """
    digest = hashlib.sha256(repr((recipe, int(seed), dataset.classes, input_digest, disk.VERSION)).encode())
    for sample in dataset.samples:
        digest.update(sample.digest.encode())
        for array in (sample.boxes, sample.labels, sample.difficult, sample.crowd):
            digest.update(array.tobytes())
    return digest.hexdigest()[:32]


def create_checkpoint(name: str, dataset: Dataset, recipe: object, input_digest: str, seed: int) -> Checkpoint:
    """The checkpoint of the run with this `name` and `compute_run_key`."""
    return Checkpoint(get_checkpoint_directory() / f"{name}-{compute_run_key(dataset, recipe, input_digest, seed)}.h5")


def check_checkpoint_space(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise an error unless the checkpoints of weights with these shapes fit on the disk."""
    value_count = sum(math.prod(shape) for shape in shapes.values())
    # A checkpoint has each float32 weight and two arrays of optimizer state. A new file is written beside the old one.
    storage.check_disk_space(get_checkpoint_directory(), 2 * 3 * 4 * value_count, "the checkpoints")


def mark_finished(checkpoints: Iterable[Checkpoint]) -> None:
    """Schedule the deletion of all the checkpoints of a trained model for a normal exit of the process.

    A script that fails before it has saved the model leaves them. Its next run then resumes after the last step.
    """
    _finished_paths.update(checkpoint.path for checkpoint in checkpoints)


def release_finished_checkpoints(delete: bool = True) -> None:
    """Delete the checkpoints of the trained models now or, with `delete=False`, leave them for a later run."""
    while _finished_paths:
        path = _finished_paths.pop()
        if delete:
            with suppress(OSError):
                path.unlink()


# Python sets `sys.last_exc` when it prints the traceback of an unhandled exception.
atexit.register(lambda: release_finished_checkpoints(delete=not hasattr(sys, "last_exc")))
