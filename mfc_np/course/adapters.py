"""Adapters that turn the student's answers into stages for `model.plain(...)`.

An exercise handles one window, one class or one pair of boxes. Its adapter calls it for all of them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.course.exercises import EXERCISES
from mfc_np.course.running import Function
from mfc_np.data.images import Size
from mfc_np.errors import MfcError
from mfc_np.features.levels import Level
from mfc_np.multifc.experts import EXPERT_WEIGHT_NAMES
from mfc_np.multifc.scores import grid_boxes
from mfc_np.multifc.windows import Shape, Windows

type AdapterTable = Mapping[str, tuple[str, Function]]
"""For each exercise, the name of its stage and its adapter."""


def _to_float32(values: Any) -> Array:
    return np.asarray(values, np.float32)


def _list_window_cells(windows: Windows) -> list[list[int]]:
    """Each window's row, column, height and width."""
    return np.stack([windows.row, windows.column, windows.height, windows.width], axis=1).tolist()


def _call_directly(answer: Function, *arguments: Any) -> Array:
    return _to_float32(answer(*arguments))


def _adapt_max_pool(answer: Function, x: Array, size: int, stride: int, pad: int) -> Array:
    # A copy of an edge cell cannot change the maximum of a patch that contains that cell.
    return _to_float32(answer(np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], "edge"), size, stride))


def _adapt_sub_windows(answer: Function, map_sizes: Sequence[Shape], blob: int, shapes: Sequence[Shape]) -> Windows:
    windows = []
    for shape_index, (height, width) in enumerate(shapes):
        for level_index, (rows, columns) in enumerate(map_sizes):
            for row, column in answer(rows, columns, height, width):
                windows.append((level_index, shape_index, row, column, height, width))
    return Windows(*np.array(windows, np.int64).T)


def _adapt_canvas_boxes(answer: Function, windows: Windows, backbone: Architecture) -> Array:
    if not has_paper_geometry(backbone):
        raise MfcError("my_window_box assumes stride 32 and extra 35; pass this model to my_stages(model=...)")
    return _to_float32([answer(*cells) for cells in _list_window_cells(windows)])


def _adapt_image_boxes(answer: Function, windows: Windows, levels: Sequence[Level], canvas_boxes: Array) -> Array:
    pairs = zip(canvas_boxes, (levels[index] for index in windows.level), strict=True)
    return _to_float32([answer(box, level.corner, level.resized, level.original) for box, level in pairs])


def _adapt_blobs(answer: Function, maps: Sequence[Array], windows: Windows, blob: int) -> Array:
    if blob != ALEXNET.blob:
        raise MfcError(f"my_blob assumes a blob size of 6, got {blob}; pass this model to my_stages(model=...)")
    blobs = np.empty((len(windows), blob, blob, maps[0].shape[2]), np.float32)
    for index, cells in enumerate(_list_window_cells(windows)):
        blobs[index] = answer(maps[windows.level[index]], *cells)
    return blobs


def _adapt_expert(answer: Function, x: Array, weights: Mapping[str, Array]) -> tuple[Array, Array]:
    empty_hidden = np.empty((len(x), 0), np.float32)  # only training needs fcA's activations
    return _to_float32(answer(x, *(weights[name] for name in EXPERT_WEIGHT_NAMES))), empty_hidden


def _adapt_score_maps(answer: Function, boxes: Array, scores: Array, size: Size, grid: Size, aggregate: str) -> Array:
    columns, rows = grid
    integer_boxes = grid_boxes(boxes, size, grid)
    return _to_float32([answer(integer_boxes, class_scores, rows, columns, aggregate) for class_scores in scores.T])


def _adapt_iou(answer: Function, a: Array, b: Array) -> Array:
    return _to_float32([[answer(box_a, box_b) for box_b in b] for box_a in a]).reshape(len(a), len(b))


def _adapt_nms(answer: Function, boxes: Array, scores: Array, threshold: float, iou: Function) -> Array:
    return np.asarray(answer(boxes, scores, threshold, iou), np.int64)


def _adapt_patch_embedding(answer: Function, x: Array, weight: Array, bias: Array, *_: int, **__: int) -> Array:
    """A transformer's only convolution: its stride equals its kernel size, so the patches do not overlap."""
    patch_size, filter_count = weight.shape[0], weight.shape[3]
    tokens = _to_float32([answer(image, patch_size) for image in x]) @ weight.reshape(-1, filter_count) + bias
    return tokens.reshape(len(x), x.shape[1] // patch_size, x.shape[2] // patch_size, filter_count)


def _adapt_layer_norm(answer: Function, x: Array, gain: Array, bias: Array) -> Array:
    return _to_float32(answer(x.reshape(-1, x.shape[-1]), gain, bias)).reshape(x.shape)


def _adapt_attention(answer: Function, query: Array, key: Array, value: Array, heads: int) -> Array:
    head_arguments = zip(*(np.split(array, heads, axis=1) for array in (query, key, value)), strict=True)
    return np.concatenate([_to_float32(answer(*arguments)) for arguments in head_arguments], axis=1)


PAPER_ADAPTERS: AdapterTable = {
    "my_conv2d": ("conv2d", _call_directly),
    "my_max_pool": ("max_pool", _adapt_max_pool),
    "my_lrn": ("lrn", _call_directly),
    "my_window_places": ("sub_windows", _adapt_sub_windows),
    "my_window_box": ("canvas_boxes", _adapt_canvas_boxes),
    "my_image_box": ("image_boxes", _adapt_image_boxes),
    "my_iou": ("iou", _adapt_iou),
    "my_blob": ("blobs", _adapt_blobs),
    "my_expert": ("expert", _adapt_expert),
    "my_softmax": ("softmax", _call_directly),
    "my_score_map": ("score_maps", _adapt_score_maps),
    "my_nms": ("nms", _adapt_nms),
}
"""The exercises of notebooks 2 to 5."""

TRANSFORMER_ADAPTERS: AdapterTable = {
    "my_patches": ("conv2d", _adapt_patch_embedding),
    "my_layer_norm": ("layer_norm", _adapt_layer_norm),
    "my_attention": ("attention", _adapt_attention),
}
"""The exercises of notebook 8."""


def has_paper_geometry(backbone: Architecture) -> bool:
    return (backbone.stride, backbone.extra) == (ALEXNET.stride, ALEXNET.extra)


def select_adapters(backbone: Architecture) -> AdapterTable:
    """The adapters of the exercises that a model on `backbone` can run."""
    adapters = TRANSFORMER_ADAPTERS if "attention" in backbone.operation_names else PAPER_ADAPTERS
    is_usable = {
        "my_max_pool": "max_pool" in backbone.operation_names,
        "my_lrn": "lrn" in backbone.operation_names,
        "my_window_box": has_paper_geometry(backbone),
        "my_blob": backbone.blob == ALEXNET.blob,
        "my_patches": not backbone.dense,  # it would replace the convolutions of a stride-8 backbone too
    }
    return {name: row for name, row in adapters.items() if is_usable.get(name, True)}


def build_stage_arguments(answers: Mapping[str, Function], adapters: AdapterTable) -> dict[str, Function]:
    """The keyword arguments of `model.plain` for `answers`, whose keys are the names of exercises."""
    stages: dict[str, Function] = {
        stage: partial(adapter, answers[name]) for name, (stage, adapter) in adapters.items() if name in answers
    }
    if "nms" in stages:  # the student's NMS takes the IoU of two single boxes as an argument
        stages["nms"] = partial(stages["nms"], iou=answers.get("my_iou", EXERCISES["my_iou"].reference))
        stages.pop("iou", None)
    return stages
