"""Optimisers. They change the weights in place. All their state is in `state`, so that a run can resume."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mfc_np.arrays import Array, Arrays, get_backend, module_of

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

CHUNK_SIZE = 1 << 16
"""On a CPU, an update handles this many weights at a time, so that its arrays stay in the processor's cache."""


@dataclass
class Optimizer(ABC):
    """The optimisers' base class. Weight decay is not applied to arrays whose names end in "bias"."""

    weight_decay: float = 0.0
    momentum: float = 0.9
    step_count: int = 0
    state: Arrays = field(default_factory=dict)

    state_names: ClassVar[tuple[str, ...]]
    """The arrays that the optimiser keeps for each array of weights."""

    @abstractmethod
    def update(self, learning_rate: float, decay: float, weight: Array, grad: Array, *state: Array) -> None:
        """Change one array of weights, and its state, in place."""

    def step(self, weights: Arrays, grads: Arrays, learning_rate: float, map_function: MapFunction = map) -> None:
        """Update each array that has a gradient. A parallel `map_function` spreads the work over several cores."""
        self.step_count += 1
        chunks = []
        for name, grad in grads.items():
            decay = 0.0 if name.endswith("bias") else self.weight_decay
            arrays = [weights[name], grad, *self._get_state(name, weights[name])]
            chunks += [(decay, *chunk) for chunk in _split_into_chunks(arrays)]
        list(map_function(lambda chunk: self.update(learning_rate, *chunk), chunks))

    def _get_state(self, name: str, weight: Array) -> list[Array]:
        """The state of one array of weights. It starts as zeros."""
        keys = [f"{state_name}/{name}" for state_name in self.state_names]
        for key in keys:
            if key not in self.state:
                self.state[key] = module_of(weight).zeros_like(weight)
        return [self.state[key] for key in keys]


class SGD(Optimizer):
    """Stochastic gradient descent with momentum."""

    state_names = ("velocity",)

    def update(self, learning_rate: float, decay: float, weight: Array, grad: Array, *state: Array) -> None:
        (velocity,) = state
        velocity *= self.momentum
        velocity += grad + decay * weight
        weight -= learning_rate * velocity


@dataclass
class AdamW(Optimizer):
    """Adam with separate weight decay: a weight moves by its mean gradient divided by its root mean square gradient."""

    square_momentum: float = 0.999
    epsilon: float = 1e-8

    state_names = ("mean", "square")

    def update(self, learning_rate: float, decay: float, weight: Array, grad: Array, *state: Array) -> None:
        mean, square = state
        mean *= self.momentum
        mean += (1 - self.momentum) * grad
        square *= self.square_momentum
        square += (1 - self.square_momentum) * grad * grad

        # Both averages start from zero, so after t steps they are too small by the factor 1 - momentum ** t.
        mean_correction = 1 - self.momentum**self.step_count
        root_correction = math.sqrt(1 - self.square_momentum**self.step_count)
        root = module_of(weight).sqrt(square)
        root += self.epsilon * root_correction
        delta = mean / root
        delta *= learning_rate * root_correction / mean_correction

        weight *= 1 - learning_rate * decay
        weight -= delta


def one_cycle_schedule(step: int, steps: int, peak: float) -> float:
    """The learning rate of a step. It rises linearly to `peak` in the first tenth, then falls to 0 as half a cosine."""
    warmup_steps = max(1, steps // 10)
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (steps - warmup_steps)
    return peak * (1 + math.cos(math.pi * progress)) / 2


def _split_into_chunks(arrays: list[Array]) -> list[list[Array]]:
    """Arrays of one shape, split at the same indices into views of about `CHUNK_SIZE` values. A GPU gets one chunk."""
    reference = arrays[0]
    if get_backend(reference).count_shards(math.ceil(reference.size / CHUNK_SIZE)) <= 1:
        return [arrays]
    if reference[0].size > CHUNK_SIZE:
        return [chunk for row in zip(*arrays, strict=True) for chunk in _split_into_chunks(list(row))]
    chunk_rows = CHUNK_SIZE // reference[0].size
    return [[array[start : start + chunk_rows] for array in arrays] for start in range(0, len(reference), chunk_rows)]
