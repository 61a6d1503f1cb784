"""Worked solutions for notebook 8, One pass of a transformer."""

import numpy as np


def my_patches(image, patch_size):
    height, width, channel_count = image.shape
    # Split each axis in two: which patch, and where inside the patch.
    split = image.reshape(height // patch_size, patch_size, width // patch_size, patch_size, channel_count)
    # Bring the two "which patch" axes to the front. Without this step, each row of the result would be a strip.
    by_patch = split.transpose(0, 2, 1, 3, 4)
    return by_patch.reshape(-1, patch_size * patch_size * channel_count)


def my_layer_norm(x, gain, bias):
    # Axis 1 is the channels, so each token gets a separate mean and variance. keepdims makes them (N, 1).
    mean = x.mean(axis=1, keepdims=True)
    variance = x.var(axis=1, keepdims=True)
    # The small constant prevents a division by 0 for a token whose channels are all equal.
    standardized = (x - mean) / np.sqrt(variance + 0.000001)
    return standardized * gain + bias


def my_attention(query, key, value):
    head_width = query.shape[1]
    # Entry [n, m] says how well token m's key fits token n's query. A sum of d products is about sqrt(d) times as
    # large as one product, and the division undoes that.
    similarities = query @ key.T / np.sqrt(head_width)
    # A softmax along each row gives each query weights that sum to 1.
    exponentials = np.exp(similarities - similarities.max(axis=1, keepdims=True))
    attention = exponentials / exponentials.sum(axis=1, keepdims=True)
    # (N, N) @ (N, d): row n is the mean of the values with query n's weights.
    return attention @ value
