"""Standardized inputs: a first layer trains faster when each channel has mean 0 and standard deviation about 1."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from mfc_np.arrays import Array, Arrays


@dataclass(frozen=True)
class Standardization:
    """The (C,) `mean` and standard deviation `std` of the inputs of the layer named `layer`."""

    layer: str
    mean: Array
    std: Array

    def to_device(self, xp: ModuleType) -> "Standardization":
        """A copy on the device of `xp`."""
        return Standardization(self.layer, xp.asarray(self.mean), xp.asarray(self.std))

    def apply(self, inputs: Array) -> Array:
        """The standardized (..., C) inputs."""
        return (inputs - self.mean) / self.std

    def fold(self, weights: Arrays) -> Arrays:
        """Weights whose output on raw inputs equals the output of `weights` on standardized inputs."""
        weight = weights[f"{self.layer}/weight"] / self.std[:, None]
        bias = weights[f"{self.layer}/bias"] - self.mean @ weight
        return weights | {f"{self.layer}/weight": weight, f"{self.layer}/bias": bias}

    def fold_backward(self, grads: Arrays) -> Arrays:
        """The gradients for the argument of `fold`, given the gradients for its result."""
        grad_bias = grads[f"{self.layer}/bias"][..., None, :]  # the experts' arrays have one more leading axis
        centered = grads[f"{self.layer}/weight"] - self.mean[:, None] * grad_bias
        return grads | {f"{self.layer}/weight": centered / self.std[:, None]}


def fit_standardization(
    layer: str, inputs: Array, final_channel_count: int | None = None, passthrough_weight: float = 1
) -> Standardization:
    """The standardization of a sample of (M, C) inputs on the host.

    The channels after the first `final_channel_count` are the passthrough. They are standardized separately, and
    scaled by `passthrough_weight`. Otherwise their larger values would dominate the final map's.
    """
    std = inputs.std(axis=0)
    final_std, passthrough_std = np.split(std, [final_channel_count or len(std)])
    if len(passthrough_std):
        passthrough_std = _regularize_std(passthrough_std) / passthrough_weight
    return Standardization(layer, inputs.mean(axis=0), np.concatenate([_regularize_std(final_std), passthrough_std]))


def _regularize_std(std: Array) -> Array:
    """Each standard deviation plus half of their mean, so that a nearly constant channel is not amplified."""
    return std + 0.5 * std.mean() + 1e-6
