"""The loss of a head that predicts a class and a box."""

from collections.abc import Callable

from mfc_np import nn
from mfc_np.arrays import Array, module_of
from mfc_np.errors import MfcError

BOX_LOSS_WEIGHT = 0.5

type LossFunction = Callable[[Array, Array, Array], tuple[Array, Array]]
"""A function with the arguments and the results of `compute_joint_loss`."""


def compute_joint_loss(outputs: Array, targets: Array, offsets: Array) -> tuple[Array, Array]:
    """The cross-entropy plus the box loss, summed over N rows, and its gradient for `outputs`.

    `targets` are (N, K + 1) probabilities, with the background last. `offsets` are the (N, 4) target box offsets.
    `outputs` has K + 1 logits a row and, with box regression, four predicted offsets after them.
    """
    logit_count = targets.shape[1]
    loss, grad = nn.cross_entropy(outputs[:, :logit_count], targets)
    if outputs.shape[1] == logit_count:
        return loss, grad
    box_loss, box_grad = compute_box_loss(outputs[:, logit_count:], targets, offsets)
    return loss + box_loss, module_of(outputs).concatenate([grad, box_grad], axis=1)


def compute_box_loss(predicted_offsets: Array, targets: Array, offsets: Array) -> tuple[Array, Array]:
    """The smooth L1 loss of (N, 4) `predicted_offsets`, and its gradient. Each row's weight is its objectness."""
    objectness = 1 - targets[:, -1:]
    return nn.smooth_l1(predicted_offsets, offsets, BOX_LOSS_WEIGHT * objectness)


def call_loss_function(
    loss_function: LossFunction, outputs: Array, targets: Array, offsets: Array
) -> tuple[Array, Array]:
    """The validated results of `loss_function`. It gets a copy of `outputs`, so it may work in place."""
    result = loss_function(outputs.copy(), targets, offsets)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise MfcError(f"loss_function must return the tuple (loss, grad), got {type(result).__name__}")
    loss, grad = result
    if (loss_shape := getattr(loss, "shape", ())) != ():
        raise MfcError(f"loss_function must return a scalar loss, the sum over the rows, got shape {loss_shape}")
    if (grad_shape := getattr(grad, "shape", None)) != outputs.shape:
        raise MfcError(f"loss_function must return a grad with the shape of outputs, {outputs.shape}, got {grad_shape}")
    return loss, grad.astype(outputs.dtype)
