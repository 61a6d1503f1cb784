"""The exercises of notebook 6: gradients."""

from collections.abc import Sequence

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.course.exercise import register_exercise
from mfc_np.course.exercises.cases import build_strategy, load_notebook_array, load_notebook_arrays, make_small_arrays
from mfc_np.course.running import Case
from mfc_np.multifc.experts import EXPERT_WEIGHT_NAMES, expert_backward


def _make_loss_case(window_count: int, class_count: int, seed: int) -> Case:
    labels = np.random.default_rng(seed).integers(class_count, size=window_count)
    return *make_small_arrays(seed, (window_count, class_count)), labels


def _load_logits_and_labels() -> Case:
    """Each window's label is its second most probable class, so that the gradient is not tiny."""
    logits = load_notebook_array("logits")
    return logits, logits.argsort(axis=1)[:, -2]


def _load_expert_case() -> Case:
    x, weight_a, bias_a, weight_b, _ = load_notebook_arrays("neck_outputs", *EXPERT_WEIGHT_NAMES)
    return my_loss_gradient(*_load_logits_and_labels())[: len(x)], x, weight_a, bias_a, weight_b


def _list_fc_b_cases() -> list[Case]:
    grad, x, weight_a, bias_a, weight_b = _load_expert_case()
    return [(grad, nn.relu(nn.linear(x, weight_a, bias_a)), weight_b)]


@register_exercise(
    notebook=6,
    strategy=build_strategy(_make_loss_case, (1, 3), (2, 4), (0, 9)),
    examples=[_make_loss_case(3, 4, 0)],
    notebook_cases=lambda: [_load_logits_and_labels()],
    mistakes={
        "The loss is a mean over the N windows, not a sum.": lambda *case: my_loss_gradient(*case) * len(case[0]),
        "The sign is wrong. The gradient points to where the loss grows.": lambda *case: -my_loss_gradient(*case),
        "The mean is over the windows only, not over the classes.": (
            lambda logits, labels: my_loss_gradient(logits, labels) / logits.shape[1]
        ),
        "The logits are not probabilities yet.": (
            lambda logits, labels: my_loss_gradient(logits, labels) + (logits - nn.softmax(logits)) / len(logits)
        ),
    },
    forbidden_functions=[nn.cross_entropy],
)
def my_loss_gradient(logits: Array, labels: Array) -> Array:
    """The (N, K + 1) gradient of the loss for (N, K + 1) logits.

    The loss is the mean cross-entropy of the N windows. `labels` is (N,): the index of each window's true class.
    """
    return nn.cross_entropy(logits, np.eye(logits.shape[1])[labels])[1] / len(logits)


def _make_linear_case(window_count: int, input_width: int, output_width: int, seed: int) -> Case:
    shapes = (window_count, output_width), (window_count, input_width), (input_width, output_width)
    return tuple(make_small_arrays(seed, *shapes))


def _scale_arrays(arrays: Sequence[Array], *factors: float) -> list[Array]:
    return [array * factor for array, factor in zip(arrays, factors, strict=True)]


NO_MEAN_HINT = "Add up the N rows' parts. Do not divide by N: the mean is already in grad."


@register_exercise(
    notebook=6,
    strategy=build_strategy(_make_linear_case, (1, 3), (1, 3), (1, 3), (0, 9)),
    examples=[_make_linear_case(2, 3, 4, 0), _make_linear_case(3, 3, 3, 1)],
    notebook_cases=_list_fc_b_cases,
    mistakes={
        NO_MEAN_HINT: lambda grad, *rest: _scale_arrays(nn.linear_backward(grad, *rest), 1, 1, 1 / len(grad)),
        f"{NO_MEAN_HINT} This holds for both arrays.": (
            lambda grad, *rest: _scale_arrays(nn.linear_backward(grad, *rest), 1, 1 / len(grad), 1 / len(grad))
        ),
        "The weight's gradient is transposed. A gradient has the shape of its array.": (
            lambda *case: [grad.T if index == 1 else grad for index, grad in enumerate(nn.linear_backward(*case))]
        ),
        "All N rows use the same bias, so its gradient has a part from each row.": (
            lambda grad, *rest: (*nn.linear_backward(grad, *rest)[:2], grad)
        ),
    },
    forbidden_functions=[nn.linear_backward],
    output_names=("grad_x", "grad_weight", "grad_bias"),
)
def my_linear_backward(grad: Array, x: Array, weight: Array) -> tuple[Array, ...]:
    """(grad_x, grad_weight, grad_bias) for the layer `x @ weight + bias`. Each has the shape of its array.

    `grad` is the loss's (N, outputs) gradient for the layer's output. `x` is (N, inputs).
    """
    return nn.linear_backward(grad, x, weight)


def _make_expert_case(window_count: int, input_width: int, hidden_width: int, output_width: int, seed: int) -> Case:
    shapes: list[tuple[int, ...]] = [(window_count, output_width), (window_count, input_width)]
    shapes += [(input_width, hidden_width), (hidden_width,), (hidden_width, output_width)]
    grad, x, weight_a, bias_a, weight_b = make_small_arrays(seed, *shapes)
    return grad, x, weight_a, bias_a + 0.125, weight_b  # the ReLU's input is never 0, where it has no slope


def _compute_gradients(
    case: Case, relu_output: Array | None = None, fc_b_input: Array | None = None
) -> tuple[Array, ...]:
    """The five gradients. The other arguments replace fcA's activations, in one of the two steps that use them."""
    grad, x, weight_a, bias_a, weight_b = case
    hidden = nn.relu(nn.linear(x, weight_a, bias_a))
    weights = {"fcA/weight": weight_a, "fcB/weight": weight_b}
    grad_x, grads = expert_backward(grad, x, hidden if relu_output is None else relu_output, weights)
    grads["fcB/weight"] = nn.linear_backward(grad, hidden if fc_b_input is None else fc_b_input, weight_b)[1]
    return grad_x, *(grads[name] for name in EXPERT_WEIGHT_NAMES)


@register_exercise(
    notebook=6,
    strategy=build_strategy(_make_expert_case, (1, 3), (1, 3), (1, 3), (1, 3), (0, 9)),
    examples=[_make_expert_case(2, 3, 4, 5, 0), _make_expert_case(6, 6, 6, 6, 1)],
    notebook_cases=lambda: [_load_expert_case()],
    mistakes={
        "The ReLU's step is missing. No gradient passes where it gave 0.": (
            lambda *case: _compute_gradients(case, relu_output=np.ones_like(nn.linear(*case[1:4])))
        ),
        "The ReLU looks at the sign of its forward input, not at the sign of the gradient.": (
            lambda *case: _compute_gradients(case, relu_output=case[0] @ case[4].T)
        ),
        "fcB's input is the ReLU's output, not the ReLU's input.": (
            lambda *case: _compute_gradients(case, fc_b_input=nn.linear(*case[1:4]))
        ),
        "fcA's bias is missing from the forward pass.": (
            lambda grad, x, weight_a, bias_a, weight_b: _compute_gradients((grad, x, weight_a, 0 * bias_a, weight_b))
        ),
    },
    forbidden_functions=[expert_backward],
    output_names=("grad_x", "grad_weight_a", "grad_bias_a", "grad_weight_b", "grad_bias_b"),
)
def my_expert_backward(grad: Array, x: Array, weight_a: Array, bias_a: Array, weight_b: Array) -> tuple[Array, ...]:
    """(grad_x, grad_weight_a, grad_bias_a, grad_weight_b, grad_bias_b) for an expert: fcA, a ReLU and fcB.

    `grad` is the loss's (N, K + 1) gradient for the logits. `x` is the expert's (N, inputs) input. There is no dropout.
    """
    return _compute_gradients((grad, x, weight_a, bias_a, weight_b))
