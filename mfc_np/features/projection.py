"""The projection: a learned 1x1 convolution that gives each cell of a feature map fewer channels."""

from collections.abc import Callable, Mapping

from mfc_np import nn
from mfc_np.arrays import Array, Arrays
from mfc_np.nn.linear import linear_weight_backward


def project(feature_map: Array, weights: Mapping[str, Array], linear: Callable[..., Array] = nn.linear) -> Array:
    """(..., P) projected cells for (..., C) cells: the same fully connected layer is applied to each."""
    cells = feature_map.reshape(-1, feature_map.shape[-1])
    projected = linear(cells, weights["projection/weight"], weights["projection/bias"])
    return projected.reshape(*feature_map.shape[:-1], projected.shape[1])


def project_backward(grad: Array, feature_map: Array) -> Arrays:
    """The gradients for the projection's weight and bias. A frozen trunk needs none for the map."""
    cells = feature_map.reshape(-1, feature_map.shape[-1])
    grad_weight, grad_bias = linear_weight_backward(grad.reshape(-1, grad.shape[-1]), cells)
    return {"projection/weight": grad_weight, "projection/bias": grad_bias}
