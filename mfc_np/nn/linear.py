"""The fully connected (fc) layer."""

from mfc_np.arrays import Array


def linear(x: Array, weight: Array, bias: Array) -> Array:
    """(N, outputs) for (N, inputs), an (inputs, outputs) weight and an (outputs,) bias."""
    return x @ weight + bias


def linear_backward(grad: Array, x: Array, weight: Array) -> tuple[Array, Array, Array]:
    """The gradients for `x`, the weight and the bias."""
    grad_x = grad @ weight.T
    grad_weight, grad_bias = linear_weight_backward(grad, x)
    return grad_x, grad_weight, grad_bias


def linear_weight_backward(grad: Array, x: Array) -> tuple[Array, Array]:
    """The gradients for the weight and the bias only. The first trained layer needs no gradient for its input."""
    return x.T @ grad, grad.sum(axis=0)
