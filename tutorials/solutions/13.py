"""Worked solutions for notebook 13, Your own experiment."""

import numpy as np

from mfc_np.training.losses import compute_box_loss


def my_focal_loss(outputs, targets, offsets):
    logits = outputs[:, :-4]
    # This is log(softmax(logits)). It stays finite where a probability rounds to 0.
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    p = np.exp(log_p)
    # The weight is near 0 for a window that is already classified well, so the difficult windows dominate.
    weights = (1 - p) ** 2
    class_loss = -(targets * weights * log_p).sum()

    # First the gradient for log_p, by the product rule. The slope of p = exp(log_p) is p.
    weight_slopes = -2 * (1 - p) * p
    grad_log_p = -targets * (weights + weight_slopes * log_p)
    # Logit j adds to log_p[j], and it subtracts p[j] times as much from every log_p of its row.
    grad_logits = grad_log_p - p * grad_log_p.sum(axis=1, keepdims=True)

    box_loss, box_grad = compute_box_loss(outputs[:, -4:], targets, offsets)
    return class_loss + box_loss, np.concatenate([grad_logits, box_grad], axis=1)
