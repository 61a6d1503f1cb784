"""Faster forms of ReLU, max pooling and LRN."""

from functools import reduce

import numpy as np

from mfc_np.arrays import Array, module_of
from mfc_np.nn.lrn import LRN_ALPHA, LRN_SIZE
from mfc_np.nn.padding import compute_output_size, pad_map


def relu_in_place(x: Array) -> Array:
    """`x` itself, after its negative values are set to 0. NumPy's `clip` is three times as fast as its `maximum`."""
    return x.clip(0, np.inf, out=x)


def max_pool(x: Array, size: int, stride: int, pad: int = 0) -> Array:
    """`nn.max_pool` from `2 * size` slices: a patch's maximum is the maximum of its columns' maxima."""
    maximum = module_of(x).maximum
    x = pad_map(x, pad, fill=-np.inf)
    height, width = ((compute_output_size(length, size, stride) - 1) * stride + 1 for length in x.shape[1:3])
    x = reduce(maximum, (x[:, offset : offset + height : stride] for offset in range(size)))
    return reduce(maximum, (x[:, :, offset : offset + width : stride] for offset in range(size)))


def lrn(x: Array) -> Array:
    """`nn.lrn` with AlexNet's constants. The power of 0.75 is two square roots.

    The squares are stored with zeros between the cells. The sum of five neighbours is then three additions of one long
    array to itself.
    """
    xp = module_of(x)
    channels = x.shape[-1]
    cells = x.reshape(-1, channels)
    size = len(cells) * (channels + 2)
    squares = xp.zeros(size + 4, x.dtype)
    xp.multiply(cells, cells, out=squares[2:-2].reshape(len(cells), -1)[:, :channels])
    pairs = squares[:-1] + squares[1:]
    energy = pairs[:size] + pairs[2 : size + 2]
    energy += squares[4:]
    energy *= LRN_ALPHA / LRN_SIZE
    energy += 1
    root = xp.sqrt(energy, out=energy)
    root *= xp.sqrt(root)
    return (cells / root.reshape(len(cells), -1)[:, :channels]).reshape(x.shape)
