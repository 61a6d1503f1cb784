"""Faster forms of the backbones, with the same results to rounding. Read the plain forms first."""

from mfc_np.backbones.fast.convolutional import forward, prepare_weights

__all__ = ["forward", "prepare_weights"]
