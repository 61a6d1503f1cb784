"""The gradient of one window's score for each pixel: the backward pass of every stage from fcB to the image."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, module_of, to_host
from mfc_np.features.levels import Level
from mfc_np.features.projection import project
from mfc_np.features.resampling import resample, resample_backward
from mfc_np.multifc.experts import EXPERT_WEIGHT_NAMES, expert, expert_backward
from mfc_np.multifc.fast.blobs import compute_blob_indices, gather, gather_backward
from mfc_np.multifc.neck import get_neck_layers
from mfc_np.multifc.pyramid import build_level_grid
from mfc_np.multifc.windows import Windows

if TYPE_CHECKING:
    from mfc_np.multifc.model import MultiFC


def compute_saliency(grad_canvas: Array, level: Level) -> Array:
    """(height, width): the norm over RGB of the image's gradient, from the (H, W, 3) gradient for a level's canvas."""
    return np.linalg.norm([render_backward(grad_canvas[..., channel], level) for channel in range(3)], axis=0)


def compute_canvas_gradient(model: "MultiFC", canvas: Array, level: Level, window: Windows, label: int) -> Array:
    """The gradient, for the trunk's (H, W, 3) input `canvas`, of the score of one `window` on `level` for `label`."""
    trunk, settings, weights = model.trunk, model.settings, model.weights.on_device
    backbone, xp = trunk.architecture, trunk.xp

    x = trunk.preprocess(xp.asarray(canvas[None]))  # it only subtracts the mean, so it has no backward pass
    trunk_map, intermediate_map = backbone.forward(trunk.weights.on_device, x)
    if settings.uses_passthrough:
        trunk_map = backbone.passthrough(trunk_map, intermediate_map)
    feature_map = project(trunk_map, weights) if settings.uses_projection else trunk_map
    if backbone.one_pass:
        grid = build_level_grid(level, backbone, trunk_map.shape[1:3])
        feature_map = resample(feature_map[0], grid)
    cells = feature_map.reshape(-1, feature_map.shape[3])
    on_first_map = replace(window, level=np.zeros(1, np.int64))
    indices = xp.asarray(compute_blob_indices(on_first_map, [feature_map.shape[1:3]], backbone.blob))

    grad = compute_blob_gradient(model, gather(cells, indices), int(window.shape[0]), label)

    grad = gather_backward(grad, indices, len(cells)).reshape(feature_map.shape)
    if backbone.one_pass:
        grad = resample_backward(grad, grid)[None]
    if settings.uses_projection:
        grad = grad @ weights["projection/weight"].T
    grad, _ = backbone.backward(trunk.weights.on_device, x, grad, settings.uses_passthrough)
    return to_host(grad[0])


def compute_blob_gradient(model: "MultiFC", blob: Array, shape_index: int, label: int) -> Array:
    """The gradient, for a window's (1, blob, blob, C) `blob`, of its score for the class `label`."""
    neck_weights, class_count = model.neck_weights.on_device, len(model.classes)
    expert_index = shape_index % model.settings.expert_count
    expert_weights = {name: model.weights.on_device[name][expert_index] for name in EXPERT_WEIGHT_NAMES}

    layers, activations = get_neck_layers(neck_weights), [blob.reshape(1, -1)]
    for layer in layers:
        weight, bias = neck_weights[f"{layer}/weight"], neck_weights[f"{layer}/bias"]
        activations.append(nn.relu(nn.linear(activations[-1], weight, bias)))
    outputs, hidden = expert(activations[-1], expert_weights)

    # The derivative of softmax's p[label] for logit j is p[label] * ((j == label) - p[j]).
    # In float64, because 1 - p[label] is 0 in float32 for a confident window.
    probabilities = nn.softmax(to_host(outputs)[0, : class_count + 1].astype(np.float64))
    grad_outputs = np.zeros(outputs.shape, outputs.dtype)
    grad_outputs[0, : class_count + 1] = probabilities[label] * ((np.arange(class_count + 1) == label) - probabilities)

    grad, _ = expert_backward(module_of(blob).asarray(grad_outputs), activations[-1], hidden, expert_weights)
    for layer, activation in zip(layers[::-1], activations[:0:-1], strict=True):
        grad = nn.relu_backward(grad, activation) @ neck_weights[f"{layer}/weight"].T
    return grad.reshape(blob.shape)


def render_backward(grad_canvas: Array, level: Level) -> Array:
    """The (height, width) gradient for one channel of the image, from the gradient for that channel of its canvas."""
    (left, top), (width, height) = level.corner, level.resized
    x_weights, y_weights = map(build_bilinear_matrix, level.resized, level.original)
    return y_weights.T @ grad_canvas[top : top + height, left : left + width] @ x_weights


def build_bilinear_matrix(output_length: int, input_length: int) -> Array:
    """The (output_length, input_length) weights of Pillow's bilinear resize along one axis.

    The filter is a triangle. When it reduces an image, it widens with the reduction.
    """
    scale = input_length / output_length
    centers = scale * (np.arange(output_length) + 0.5)
    weights = (1 - abs(np.arange(input_length) + 0.5 - centers[:, None]) / max(scale, 1)).clip(0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
