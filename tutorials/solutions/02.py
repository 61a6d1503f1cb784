"""Worked solutions for notebook 2, Layers by hand."""

import numpy as np


def my_output_side(input_size, kernel, stride, pad):
    # At its first position, the kernel covers `kernel` cells of the padded input. It can move over the other cells.
    remaining_size = input_size + 2 * pad - kernel
    # Each move takes `stride` cells, and a move that does not fit is not made. The + 1 is the first position.
    return remaining_size // stride + 1


def my_conv2d(x, weight, bias, stride, pad, groups):
    batch_size, height, width, _ = x.shape
    kernel, _, in_channels, filter_count = weight.shape
    rows = my_output_side(height, kernel, stride, pad)
    columns = my_output_side(width, kernel, stride, pad)
    # Only the rows and the columns get zeros, not the images or the channels.
    x = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])

    out = np.zeros((batch_size, rows, columns, filter_count), x.dtype)
    for group in range(groups):
        # Each group is a separate convolution, with a part of the channels and a part of the filters.
        group_channels = slice(group * in_channels, (group + 1) * in_channels)
        group_filters = slice(group * filter_count // groups, (group + 1) * filter_count // groups)
        # We loop over the kernel's few positions, and leave the output's many positions to NumPy.
        for u in range(kernel):
            for v in range(kernel):
                # Output cell (i, j) reads input cell (i * stride + u, j * stride + v). This slice has them all.
                cells = x[:, u : u + rows * stride : stride, v : v + columns * stride : stride, group_channels]
                # (N, rows, columns, C / groups) @ (C / groups, F / groups) adds up over the group's channels.
                out[..., group_filters] += cells @ weight[u, v, :, group_filters]
    return out + bias


def my_max_pool(x, size, stride):
    batch_size, height, width, channel_count = x.shape
    rows = my_output_side(height, size, stride, 0)
    columns = my_output_side(width, size, stride, 0)
    out = np.empty((batch_size, rows, columns, channel_count), x.dtype)
    for i in range(rows):
        for j in range(columns):
            # The patches start `stride` apart. They overlap if the size is larger than that, as in AlexNet.
            patch = x[:, i * stride : i * stride + size, j * stride : j * stride + size]
            # The maximum is over the patch's rows and columns. Images and channels stay separate.
            out[:, i, j] = patch.max(axis=(1, 2))
    return out


def my_lrn(x):
    channel_count = x.shape[3]
    # With two channels of zeros at each end, every real channel has two neighbours on each side.
    squares = np.pad(x * x, [(0, 0), (0, 0), (0, 0), (2, 2)])
    # Five shifted copies put each channel's five squares on top of each other.
    total = sum(squares[..., shift : shift + channel_count] for shift in range(5))
    # We divide by 5 at the ends too, because the missing channels count as 0.
    mean = total / 5
    return x / (1 + 0.0001 * mean) ** 0.75
