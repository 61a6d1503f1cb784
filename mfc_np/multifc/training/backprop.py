"""The loss of a batch of windows, and its gradient for every trained array, by hand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of
from mfc_np.features.projection import project, project_backward
from mfc_np.multifc.blobs import scatter_add
from mfc_np.multifc.experts import experts, experts_backward
from mfc_np.multifc.neck import get_neck_layers
from mfc_np.nn.linear import linear_weight_backward
from mfc_np.training.losses import LossFunction, call_loss_function, compute_joint_loss


@dataclass(frozen=True)
class Batch:
    """The targets of N windows, sorted by shape, with `counts` windows of each shape."""

    counts: list[int]
    targets: Array
    """(N, K + 1) probabilities, with the background last."""
    offsets: Array
    """(N, 4) targets for box regression."""
    masks: Array
    """(N, neck width + fcA width): the dropout mask for the neck's outputs, and then the mask for fcA."""
    normalizer: int
    """The divisor of the loss: the window count of the whole step, of which this batch may be a shard."""
    row_weights: Array | None = None
    """(N,) factors for the rows' gradients. The returned loss does not include them."""


@dataclass(frozen=True)
class BackwardResult:
    """The result of one forward and one backward pass."""

    loss: Array
    outputs: Array
    """fcB's outputs."""
    grad: Array | None
    """The gradient for the input, if it was requested."""
    grads: Arrays
    """The gradients for the weights."""


def compute_head_gradients(
    x: Array,
    batch: Batch,
    weights: Mapping[str, Array],
    loss_function: LossFunction = compute_joint_loss,
    input_grad: bool = True,
) -> BackwardResult:
    """The forward and backward pass through the neck's layers that are in `weights`, and through the experts.

    `x` is the (N, blob, blob, C) blobs or, with a frozen neck, that neck's (N, K) outputs.
    """
    layers = get_neck_layers(weights)
    activations = [x.reshape(len(x), -1)]
    for layer in layers:
        activations.append(nn.relu(nn.linear(activations[-1], weights[f"{layer}/weight"], weights[f"{layer}/bias"])))
    neck_width = activations[-1].shape[1]
    neck_mask, expert_mask = batch.masks[:, :neck_width], batch.masks[:, neck_width:]
    neck_outputs = nn.dropout(activations[-1], neck_mask)
    outputs, hidden = experts(neck_outputs, batch.counts, weights, expert_mask)

    loss, grad = call_loss_function(loss_function, outputs, batch.targets, batch.offsets)
    loss, grad = loss / batch.normalizer, grad / batch.normalizer
    if batch.row_weights is not None:
        grad *= batch.row_weights[:, None]

    grad, grads = experts_backward(grad, neck_outputs, hidden, batch.counts, weights, expert_mask)
    grad = nn.dropout_backward(grad, neck_mask)
    for index, layer in reversed(list(enumerate(layers))):
        grad = nn.relu_backward(grad, activations[index + 1])
        grads[f"{layer}/weight"], grads[f"{layer}/bias"] = linear_weight_backward(grad, activations[index])
        if index > 0 or input_grad:
            grad = grad @ weights[f"{layer}/weight"].T
    return BackwardResult(loss, outputs, grad.reshape(x.shape) if input_grad else None, grads)


def loss_and_gradients(
    cells: Array,
    cell_indices: Array,
    batch: Batch,
    weights: Mapping[str, Array],
    loss_function: LossFunction = compute_joint_loss,
    scatter_add: Callable[[Array, Array, int], Array] = scatter_add,
) -> tuple[Array, Arrays]:
    """The loss of windows on a trunk's maps, and the gradients for the projection, the neck and the experts.

    `cells` are the (M, C) cells that the windows cover. `cell_indices` are (N, blob, blob) indices into them, with
    -1 for a blob's zero padding.
    """
    xp, has_projection = module_of(cells), "projection/weight" in weights
    projected = project(cells, weights) if has_projection else cells
    blobs = xp.concatenate([projected, xp.zeros_like(projected[:1])])[cell_indices]
    head = compute_head_gradients(blobs, batch, weights, loss_function, input_grad=has_projection)
    if head.grad is None:
        return head.loss, head.grads
    grad_cells = scatter_add(head.grad, cell_indices, len(cells))
    return head.loss, head.grads | project_backward(grad_cells, cells)
