"""Max pooling."""

import math

from mfc_np.arrays import Array
from mfc_np.nn.conv import patches, patches_backward
from mfc_np.nn.padding import pad_map


def max_pool(x: Array, size: int, stride: int, pad: int = 0) -> Array:
    """(N, rows, columns, C): each channel's maximum in each size x size patch of (N, H, W, C)."""
    view = patches(pad_map(x, pad, fill=-math.inf), (size, size), stride)
    return view.max(axis=(3, 4))


def max_pool_backward(grad: Array, x: Array, out: Array, size: int, stride: int, pad: int = 0) -> Array:
    """The gradient for `x`. Each patch's gradient goes to the cell that has its maximum. Equal cells share it."""
    view = patches(pad_map(x, pad, fill=-math.inf), (size, size), stride)
    is_maximum = (view == out[:, :, :, None, None]).astype(grad.dtype)
    grad_per_maximum = grad / is_maximum.sum(axis=(3, 4))
    return patches_backward(is_maximum * grad_per_maximum[:, :, :, None, None], x.shape, stride, pad)
