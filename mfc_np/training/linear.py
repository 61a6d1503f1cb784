"""Fitting one linear layer, on the host. The problem is convex, so SciPy's L-BFGS solves it."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.nn.linear import linear_weight_backward

type Loss = Callable[[Array], tuple[Array, Array]]
"""From the layer's (N, K) outputs to the loss and its gradient."""


def compute_penalized_loss(parameters: Array, features: Array, loss: Loss, penalty: float) -> tuple[float, Array]:
    """`loss + penalty * |weight| ** 2` for flat (C + 1) x K parameters, the bias last, and its gradient."""
    layer = parameters.reshape(features.shape[1] + 1, -1).astype(features.dtype)
    weight, bias = layer[:-1], layer[-1]
    loss_value, grad = loss(nn.linear(features, weight, bias))
    grad_weight, grad_bias = linear_weight_backward(grad, features)
    gradient = np.vstack([grad_weight + 2 * penalty * weight, grad_bias])
    return float(loss_value + penalty * (weight**2).sum()), gradient.ravel().astype(np.float64)


def fit_linear(features: Array, loss: Loss, penalty: float, bias: Array, iterations: int) -> tuple[Array, Array]:
    """The (C, K) weight and (K,) bias that minimize `compute_penalized_loss` on (N, C) features, from this `bias`."""
    initial = np.vstack([np.zeros((features.shape[1], len(bias))), bias])
    arguments, options = (features, loss, penalty), {"maxiter": iterations}
    solution = minimize(compute_penalized_loss, initial.ravel(), arguments, "L-BFGS-B", jac=True, options=options)
    layer = solution.x.reshape(initial.shape).astype(np.float32)
    return layer[:-1], layer[-1]
