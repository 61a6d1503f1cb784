"""Losses. Each returns its sum over the rows, and the gradient of that sum. The caller divides by the batch size."""

from mfc_np.arrays import Array, module_of
from mfc_np.nn.activations import log_softmax, sigmoid


def cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    """The log loss of the softmax of (N, K) logits against (N, K) target probabilities, and its gradient.

    The gradient is the predicted probabilities minus the targets.
    """
    log_probabilities = log_softmax(logits)
    loss = -(targets * log_probabilities).sum()
    return loss, module_of(logits).exp(log_probabilities) - targets


def binary_cross_entropy(logits: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted log loss of each logit's sigmoid against its own target probability, and its gradient."""
    losses = module_of(logits).logaddexp(0, logits) - targets * logits
    return (weights * losses).sum(), weights * (sigmoid(logits) - targets)


def smooth_l1(predictions: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted smooth L1 loss, and its gradient.

    It is half the squared error for errors up to 1, and linear beyond. So an outlier's gradient is at most 1.
    """
    error = predictions - targets
    slope = module_of(error).clip(error, -1, 1)
    losses = slope * (error - slope / 2)
    return (weights * losses).sum(), weights * slope


def squared_error(predictions: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted sum of the squared errors, and its gradient."""
    error = predictions - targets
    return (weights * error * error).sum(), 2 * weights * error


def hinge(margins: Array, signs: Array, weights: Array, smoothing: float = 0.2) -> tuple[Array, Array]:
    """An SVM's weighted loss, `max(0, 1 - sign * margin)`, and its gradient.

    The corner of the `max` is rounded over a width of `smoothing`, because L-BFGS needs a continuous gradient.
    """
    violation = 1 + smoothing / 2 - signs * margins
    slope = (violation / smoothing).clip(0, 1)
    losses = slope * (violation - slope * smoothing / 2)
    return (weights * losses).sum(), -weights * slope * signs
