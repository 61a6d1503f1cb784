"""Worked solutions for notebook 4, Blobs and experts."""

import numpy as np


def my_blob(feature_map, row, column, height, width):
    cells = feature_map[row : row + height, column : column + width]
    # Half of the rows of zeros go above the window. For a height of 5, // rounds that down to 0, so the one row of
    # zeros comes last.
    top = (6 - height) // 2
    left = (6 - width) // 2
    blob = np.zeros((6, 6, feature_map.shape[2]), feature_map.dtype)
    blob[top : top + height, left : left + width] = cells
    return blob


def my_expert(x, weight_a, bias_a, weight_b, bias_b):
    # Each row of x is a window, so one matrix product handles all of them.
    # Without the ReLU, the two layers together would be just one linear layer.
    hidden = np.maximum(x @ weight_a + bias_a, 0)
    # There is no ReLU after fcB: a negative logit is how the expert says that a class is unlikely.
    return hidden @ weight_b + bias_b


def my_softmax(logits):
    # Subtracting a number from a row multiplies all of its exponentials by one factor, which the division removes.
    # With the row's maximum subtracted, the largest exponential is 1: nothing overflows, and the sum is never 0.
    shifted = logits - logits.max(axis=1, keepdims=True)
    exponentials = np.exp(shifted)
    # keepdims makes the sums (N, 1), so that each row is divided by the sum of that row.
    return exponentials / exponentials.sum(axis=1, keepdims=True)
