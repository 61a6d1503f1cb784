"""Layers, losses and optimisers, written once for NumPy and CuPy.

Feature maps are channels-last, (N, H, W, C). Each backward rule stands under its forward rule and takes `grad`,
the loss's gradient with respect to the forward rule's output. These are the plain forms, written as the definitions.
`nn.fast` has faster forms of some.
"""

from mfc_np.nn import fast
from mfc_np.nn.activations import (
    dropout,
    dropout_backward,
    gelu,
    relu,
    relu_backward,
    sample_dropout_mask,
    sigmoid,
    sigmoid_backward,
    softmax,
)
from mfc_np.nn.attention import attention
from mfc_np.nn.conv import conv2d, conv2d_backward
from mfc_np.nn.linear import linear, linear_backward
from mfc_np.nn.losses import binary_cross_entropy, cross_entropy, hinge, smooth_l1, squared_error
from mfc_np.nn.lrn import lrn, lrn_backward
from mfc_np.nn.norms import layer_norm
from mfc_np.nn.optim import SGD, AdamW, one_cycle_schedule
from mfc_np.nn.pool import max_pool, max_pool_backward
from mfc_np.nn.resize import resize_bicubic
from mfc_np.nn.roi import roi_pool, roi_pool_backward

__all__ = [
    "SGD",
    "AdamW",
    "attention",
    "binary_cross_entropy",
    "conv2d",
    "conv2d_backward",
    "cross_entropy",
    "dropout",
    "dropout_backward",
    "fast",
    "gelu",
    "hinge",
    "layer_norm",
    "linear",
    "linear_backward",
    "lrn",
    "lrn_backward",
    "max_pool",
    "max_pool_backward",
    "one_cycle_schedule",
    "relu",
    "relu_backward",
    "resize_bicubic",
    "roi_pool",
    "roi_pool_backward",
    "sample_dropout_mask",
    "sigmoid",
    "sigmoid_backward",
    "smooth_l1",
    "softmax",
    "squared_error",
]
