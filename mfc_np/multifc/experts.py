"""The expert units, fcA and fcB: one pair of layers for each window shape (paper, section 3.1).

Each stored array has a first axis with one entry for each expert. A single expert serves all the shapes. The rows of
the input are sorted by shape, and `counts` says how many rows each shape has.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of

EXPERT_WEIGHT_NAMES = ("fcA/weight", "fcA/bias", "fcB/weight", "fcB/bias")


def expert(
    x: Array,
    weights: Mapping[str, Array],
    mask: Array | None = None,
    linear: Callable[..., Array] = nn.linear,
    relu: Callable[..., Array] = nn.relu,
) -> tuple[Array, Array]:
    """One expert's (N, outputs) for the neck's (N, neck width), and fcA's (N, width) activations.

    The outputs are a logit for each class, one for the background and, with box regression, four offsets.
    `weights` are this expert's four arrays. In training, `mask` is a dropout mask for fcA.
    """
    hidden = relu(linear(x, weights["fcA/weight"], weights["fcA/bias"]))
    if mask is not None:
        hidden = nn.dropout(hidden, mask)
    return linear(hidden, weights["fcB/weight"], weights["fcB/bias"]), hidden


def expert_backward(
    grad: Array, x: Array, hidden: Array, weights: Mapping[str, Array], mask: Array | None = None
) -> tuple[Array, Arrays]:
    """The gradients for `x` and for the expert's four arrays, given the gradient for its outputs."""
    grads = {}
    grad, grads["fcB/weight"], grads["fcB/bias"] = nn.linear_backward(grad, hidden, weights["fcB/weight"])
    if mask is not None:
        grad = nn.dropout_backward(grad, mask)
    grad = nn.relu_backward(grad, hidden)
    grad, grads["fcA/weight"], grads["fcA/bias"] = nn.linear_backward(grad, x, weights["fcA/weight"])
    return grad, grads


def split_by_expert(counts: Sequence[int], weights: Mapping[str, Array]) -> list[tuple[slice, Arrays]]:
    """For each expert, its rows of the input and its four arrays."""
    expert_count = len(weights["fcA/weight"])
    if expert_count == 1:
        counts = [sum(counts)]
    if len(counts) != expert_count:
        raise ValueError(f"there are {expert_count} experts, but counts has {len(counts)} shapes")
    rows = [slice(stop - count, stop) for count, stop in zip(counts, accumulate(counts), strict=True)]
    return [
        (rows[index], {name: weights[name][index] for name in EXPERT_WEIGHT_NAMES}) for index in range(expert_count)
    ]


def experts(
    x: Array,
    counts: Sequence[int],
    weights: Mapping[str, Array],
    mask: Array | None = None,
    expert: Callable[..., tuple[Array, Array]] = expert,
) -> tuple[Array, Array]:
    """The outputs and the fcA activations of all N rows of `x`. Each row goes through the expert of its shape."""
    xp = module_of(x)
    outputs, hidden = [], []
    for rows, arrays in split_by_expert(counts, weights):
        if mask is None:
            expert_outputs, expert_hidden = expert(x[rows], arrays)
        else:
            expert_outputs, expert_hidden = expert(x[rows], arrays, mask[rows])
        outputs.append(expert_outputs)
        hidden.append(expert_hidden)
    return xp.concatenate(outputs), xp.concatenate(hidden)


def experts_backward(
    grad: Array, x: Array, hidden: Array, counts: Sequence[int], weights: Mapping[str, Array], mask: Array | None = None
) -> tuple[Array, Arrays]:
    """The gradients for `x` and for the four stored arrays. An expert learns only from windows of its shape."""
    xp = module_of(x)
    grad_x, grads = [], []
    for rows, arrays in split_by_expert(counts, weights):
        expert_mask = None if mask is None else mask[rows]
        expert_grad_x, expert_grads = expert_backward(grad[rows], x[rows], hidden[rows], arrays, expert_mask)
        grad_x.append(expert_grad_x)
        grads.append(expert_grads)
    return xp.concatenate(grad_x), {
        name: xp.stack([by_name[name] for by_name in grads]) for name in EXPERT_WEIGHT_NAMES
    }
