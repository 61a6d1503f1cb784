"""Convolution as a matmul."""

import numpy as np

from mfc_np.arrays import Array, as_strided, module_of
from mfc_np.nn.padding import compute_output_size, crop_padded, pad_map


def patches(x: Array, kernel: tuple[int, int], stride: int = 1) -> Array:
    """A (N, rows, columns, kh, kw, C) view of every position of a (kh, kw) kernel on (N, H, W, C), without a copy."""
    batch_size, height, width, channels = x.shape
    rows = compute_output_size(height, kernel[0], stride)
    columns = compute_output_size(width, kernel[1], stride)
    batch_stride, row_stride, column_stride, channel_stride = x.strides
    strides = (batch_stride, row_stride * stride, column_stride * stride, row_stride, column_stride, channel_stride)
    return as_strided(x, (batch_size, rows, columns, *kernel, channels), strides)


def patches_backward(grad: Array, shape: tuple[int, ...], stride: int, pad: int) -> Array:
    """The gradient for an input of `shape` that was padded and split into patches. Overlaps are summed."""
    _, rows, columns, kh, kw, _ = grad.shape
    batch_size, height, width, channels = shape
    grad_padded = module_of(grad).zeros((batch_size, height + 2 * pad, width + 2 * pad, channels), grad.dtype)
    for y, x in np.ndindex(kh, kw):
        grad_padded[:, y : y + rows * stride : stride, x : x + columns * stride : stride] += grad[:, :, :, y, x]
    return crop_padded(grad_padded, pad, pad, height, width)


def conv2d(x: Array, weight: Array, bias: Array | None = None, stride: int = 1, pad: int = 0, groups: int = 1) -> Array:
    """(N, rows, columns, F): the dot product of each patch of (N, H, W, C) with each filter, plus the filter's bias.

    `weight` is (kh, kw, C / groups, F). Each patch is copied into a row of one matrix ("im2col"), and each filter is a
    column of another. Group g of the filters sees only group g of the channels.
    """
    kh, kw, group_channels, filter_count = weight.shape
    if x.ndim != 4 or x.shape[3] != group_channels * groups:
        raise ValueError(f"expected an input of shape (N, H, W, {group_channels * groups}), got {x.shape}")
    view = patches(pad_map(x, pad), (kh, kw), stride)
    outputs = []
    for group in range(groups):
        patch_rows = _select_group(view, group, groups).reshape(-1, kh * kw * group_channels)
        filter_columns = _select_group(weight, group, groups).reshape(kh * kw * group_channels, -1)
        outputs.append(patch_rows @ filter_columns)
    out = module_of(x).concatenate(outputs, axis=1).reshape(*view.shape[:3], filter_count)
    return out if bias is None else out + bias


def conv2d_backward(
    grad: Array, x: Array, weight: Array, stride: int = 1, pad: int = 0, groups: int = 1
) -> tuple[Array, Array, Array]:
    """The gradients for `x`, the weight and the bias. They are those of `linear`, with a patch as the input."""
    xp = module_of(x)
    kh, kw, group_channels, filter_count = weight.shape
    view = patches(pad_map(x, pad), (kh, kw), stride)
    grad_patches, grad_weights = [], []
    for group in range(groups):
        patch_rows = _select_group(view, group, groups).reshape(-1, kh * kw * group_channels)
        filter_columns = _select_group(weight, group, groups).reshape(kh * kw * group_channels, -1)
        grad_rows = _select_group(grad, group, groups).reshape(-1, filter_count // groups)
        grad_patches.append((grad_rows @ filter_columns.T).reshape(*view.shape[:5], group_channels))
        grad_weights.append((patch_rows.T @ grad_rows).reshape(kh, kw, group_channels, -1))
    grad_x = [patches_backward(grad_group, (*x.shape[:3], group_channels), stride, pad) for grad_group in grad_patches]
    return xp.concatenate(grad_x, axis=3), xp.concatenate(grad_weights, axis=3), grad.sum(axis=(0, 1, 2))


def _select_group(x: Array, group: int, groups: int) -> Array:
    """One of `groups` equal parts of the last axis."""
    size = x.shape[-1] // groups
    return x[..., group * size : (group + 1) * size]
