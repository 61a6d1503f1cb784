"""The neck: fc6 and, if there is one, fc7. All the windows share these layers (paper, section 3.1)."""

from collections.abc import Callable, Mapping

from mfc_np import nn
from mfc_np.arrays import Array


def get_neck_layers(weights: Mapping[str, Array]) -> list[str]:
    """The names of the neck's layers, in order."""
    return [layer for layer in ("fc6", "fc7") if f"{layer}/weight" in weights]


def neck(
    blobs: Array,
    weights: Mapping[str, Array],
    linear: Callable[..., Array] = nn.linear,
    relu: Callable[..., Array] = nn.relu,
) -> Array:
    """The neck's (N, width) output for (N, blob, blob, C) blobs."""
    x = blobs.reshape(len(blobs), -1)
    for layer in get_neck_layers(weights):
        x = relu(linear(x, weights[f"{layer}/weight"], weights[f"{layer}/bias"]))
    return x
