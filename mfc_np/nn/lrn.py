"""AlexNet's local response normalisation (LRN)."""

from mfc_np.arrays import Array, module_of

LRN_SIZE = 5
LRN_ALPHA = 1e-4


def lrn(x: Array, size: int = LRN_SIZE, alpha: float = LRN_ALPHA) -> Array:
    """(..., C) with each value made smaller where the `size` channels around it are large. `size` is odd."""
    energy = 1 + alpha * _average_neighbors(x * x, size)
    return x / energy**0.75


def lrn_backward(grad: Array, x: Array, size: int = LRN_SIZE, alpha: float = LRN_ALPHA) -> Array:
    """The gradient for `x`. A channel is one output's numerator, and part of its neighbours' denominators."""
    energy = 1 + alpha * _average_neighbors(x * x, size)
    grad_numerator = grad / energy**0.75
    grad_energy = -0.75 * grad_numerator * x / energy
    return grad_numerator + 2 * x * alpha * _average_neighbors(grad_energy, size)


def _average_neighbors(x: Array, size: int) -> Array:
    """The mean of the `size` channels around each channel. Channels past either end count as 0."""
    xp = module_of(x)
    channels = x.shape[-1]
    zeros = xp.zeros((*x.shape[:-1], size // 2), x.dtype)
    padded = xp.concatenate([zeros, x, zeros], axis=-1)
    total = padded[..., :channels]
    for offset in range(1, size):
        total = total + padded[..., offset : offset + channels]
    return total / size
