"""The exercise of notebook 13: a loss function for `train`."""

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, module_of
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import build_strategy, load_notebook_array, make_floats, make_small_arrays
from mfc_np.course.running import Case
from mfc_np.nn.activations import log_softmax
from mfc_np.training.losses import compute_box_loss


def _make_loss_case(window_count: int, logit_count: int, seed: int) -> Case:
    """Each window's target is divided between one class and the background."""
    outputs, offsets = make_small_arrays(seed, (window_count, logit_count + 4), (window_count, 4))
    rng = np.random.default_rng(seed)
    targets = np.zeros((window_count, logit_count), np.float32)
    targets[np.arange(window_count), rng.integers(logit_count - 1, size=window_count)] = 1
    targets *= rng.choice(make_floats(1, 0.75, 0), (window_count, 1))
    targets[:, -1] = 1 - targets.sum(axis=1)
    return outputs, targets, offsets


def _list_window_cases() -> list[Case]:
    logits = load_notebook_array("logits")
    outputs, targets, offsets = _make_loss_case(len(logits), logits.shape[1], seed=0)
    return [(np.concatenate([logits, outputs[:, -4:]], axis=1), targets, offsets)]


def _compute_loss(case: Case, gamma: int = 2, weight_slope: int = 1, box_weight: int = 1) -> tuple[Array, Array]:
    """The focal loss. With `weight_slope=0`, the gradient treats (1 - p) ** gamma as a constant."""
    outputs, targets, offsets = case
    xp, logit_count = module_of(outputs), targets.shape[1]
    log_p = log_softmax(outputs[:, :logit_count])
    p = xp.exp(log_p)
    weights = (1 - p) ** gamma
    grad_log_p = targets * (weight_slope * gamma * (1 - p) ** max(gamma - 1, 0) * p * log_p - weights)
    grad_logits = grad_log_p - p * grad_log_p.sum(axis=1, keepdims=True)
    box_loss, box_grad = compute_box_loss(outputs[:, logit_count:], targets, offsets)
    loss = box_weight * box_loss - (targets * weights * log_p).sum()
    return loss, xp.concatenate([grad_logits, box_weight * box_grad], axis=1)


def _scale_cross_entropy_gradient(outputs: Array, targets: Array, offsets: Array) -> tuple[Array, Array]:
    loss, grad = my_focal_loss(outputs, targets, offsets)
    p = nn.softmax(outputs[:, :-4])
    grad[:, :-4] = (1 - p) ** 2 * (p - targets)
    return loss, grad


PRODUCT_RULE_HINT = "The factor (1 - p) ** 2 depends on the logits too. Use the product rule."


@register_exercise(
    notebook=13,
    strategy=build_strategy(_make_loss_case, (1, 3), (2, 4), (0, 9)),
    examples=[_make_loss_case(4, 3, 0), (make_floats([200, 0, 0, 0, 0, 0]), make_floats([0, 1]), np.zeros((1, 4)))],
    notebook_cases=_list_window_cases,
    mistakes={
        "This is the cross-entropy. The factor (1 - p) ** 2 is missing.": lambda *case: _compute_loss(case, gamma=0),
        "The factor 1 - p is squared.": lambda *case: _compute_loss(case, gamma=1),
        PRODUCT_RULE_HINT: lambda *case: _compute_loss(case, weight_slope=0),
        f"{PRODUCT_RULE_HINT} Each p depends on all the logits of its row.": _scale_cross_entropy_gradient,
        "The box loss and its gradient are missing.": lambda *case: _compute_loss(case, box_weight=0),
        "Return the sum over the N windows. The trainer divides it.": (
            lambda *case: [part / len(case[0]) for part in my_focal_loss(*case)]
        ),
    },
    output_names=("loss", "grad"),
)
def my_focal_loss(outputs: Array, targets: Array, offsets: Array) -> tuple[Array, Array]:
    """(loss, grad): the focal loss plus the box loss, summed over N windows, and the gradient for `outputs`.

    `outputs` is (N, K + 1 + 4): K + 1 logits, then four box offsets. `targets` is (N, K + 1), and each row sums to 1.
    With p = softmax(logits), the focal loss is the sum of -targets * (1 - p) ** 2 * log(p).
    p can round to 0, so take log(p) from the logits: subtract the row's maximum, then the log of the row's sum of exp.
    `mfc_np.training.losses.compute_box_loss(outputs[:, -4:], targets, offsets)` gives the box loss and its gradient.
    """
    return _compute_loss((outputs, targets, offsets))
