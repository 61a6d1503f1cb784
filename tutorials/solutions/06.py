"""Worked solutions for notebook 6, Backprop and training."""

import numpy as np


def my_loss_gradient(logits, labels):
    # The probabilities are the softmax of the logits, as in notebook 4.
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
    # A window's target is 1 for its true class, and 0 for the others.
    targets = np.zeros_like(probabilities)
    targets[np.arange(len(labels)), labels] = 1
    # One window's gradient is its probabilities minus its targets. In a mean, each window counts for 1 / N.
    return (probabilities - targets) / len(labels)


def my_linear_backward(grad, x, weight):
    # An input changes every output of its row, each through one weight: (N, outputs) @ (outputs, inputs).
    grad_x = grad @ weight.T
    # A weight joins one input to one output, in all N rows: (inputs, N) @ (N, outputs) adds up over the rows.
    grad_weight = x.T @ grad
    # The bias is like a weight whose input is always 1.
    grad_bias = grad.sum(axis=0)
    return grad_x, grad_weight, grad_bias


def my_expert_backward(grad, x, weight_a, bias_a, weight_b):
    # A layer's gradients need the layer's input, so we first repeat the forward pass as far as fcB's input.
    hidden = np.maximum(x @ weight_a + bias_a, 0)
    # Then we go through the layers in the opposite order: fcB, the ReLU, fcA.
    grad_hidden, grad_weight_b, grad_bias_b = my_linear_backward(grad, hidden, weight_b)
    # Where the ReLU gave 0, a small change of its input changes nothing. Elsewhere it passes the change on.
    grad_before_relu = grad_hidden * (hidden > 0)
    grad_x, grad_weight_a, grad_bias_a = my_linear_backward(grad_before_relu, x, weight_a)
    return grad_x, grad_weight_a, grad_bias_a, grad_weight_b, grad_bias_b
