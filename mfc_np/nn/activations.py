"""ReLU, GELU, dropout, softmax and the sigmoid."""

from types import ModuleType

import numpy as np

from mfc_np.arrays import Array, module_of

GELU_COEFFICIENTS = (0.79750747, 0.037006001, -0.00035157184)
"""Of x, x ** 3 and x ** 5 in `gelu`. They were fitted to make its maximum error as small as possible."""

GELU_MAX_SQUARE = 50
"""Beyond this value of x * x the probability in `gelu` is 0 or 1, and its polynomial would stop being monotonic."""


def relu(x: Array) -> Array:
    """`x` where it is positive, and 0 elsewhere."""
    return x.clip(0, np.inf)


def relu_backward(grad: Array, out: Array) -> Array:
    """The gradient for the input: `grad` where the output was positive, and 0 elsewhere."""
    return grad * (out > 0)


def gelu(x: Array) -> Array:
    """`x` times the probability that a standard normal number is below `x`: a smooth ReLU.

    NumPy has no function for that probability, so it is the tanh of a polynomial, as in Hendrycks and Gimpel (2016).
    With one more term than theirs, the result is within 0.00003 of the exact one.
    """
    xp = module_of(x)
    a, b, c = GELU_COEFFICIENTS
    square = xp.minimum(x * x, GELU_MAX_SQUARE)
    probability = (1 + xp.tanh(x * (a + b * square + c * square * square))) / 2
    return x * probability


def sample_dropout_mask(shape: tuple[int, ...], rate: float, rng: np.random.Generator, xp: ModuleType = np) -> Array:
    """An array that is 0 with probability `rate` and else `1 / (1 - rate)`, so that test time needs no scaling.

    It is drawn on the host, so a seed gives the same mask on any device.
    """
    keep_mask = rng.random(shape, np.float32) >= rate
    return xp.asarray(keep_mask * np.float32(1 / (1 - rate)))


def dropout(x: Array, mask: Array) -> Array:
    """`x` with 0 for the units that a `sample_dropout_mask` drops, and the others scaled up."""
    return x * mask


def dropout_backward(grad: Array, mask: Array) -> Array:
    """The gradient for the input. A dropped unit had no effect, so its gradient is 0."""
    return grad * mask


def log_softmax(logits: Array) -> Array:
    """The logarithm of `softmax`. Subtracting the maximum changes nothing and keeps `exp` finite."""
    xp = module_of(logits)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))


def softmax(logits: Array) -> Array:
    """Probabilities that are proportional to `exp(logits)` and sum to 1 along the last axis."""
    return module_of(logits).exp(log_softmax(logits))


def sigmoid(logits: Array) -> Array:
    """`1 / (1 + exp(-logits))`, in a form that cannot overflow."""
    xp = module_of(logits)
    return xp.exp(-xp.logaddexp(0, -logits))


def sigmoid_backward(grad: Array, out: Array) -> Array:
    """The gradient for the logits. The sigmoid's slope is `out * (1 - out)`."""
    return grad * out * (1 - out)
