"""Faster forms of some layers. Each gives the result of its plain form in `nn`, to rounding."""

from mfc_np.nn.fast.layers import lrn, max_pool, relu_in_place

__all__ = ["lrn", "max_pool", "relu_in_place"]
