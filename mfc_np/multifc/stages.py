"""The stages of `plain.localize` by name. Any of them can be replaced by another function."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mfc_np import boxes, nn
from mfc_np.backbones import Architecture
from mfc_np.detections import detections
from mfc_np.features.projection import project
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.context import context_logits, with_context
from mfc_np.multifc.experts import expert, experts
from mfc_np.multifc.neck import neck
from mfc_np.multifc.pyramid import feature_pyramid, plan_dense_pyramid, plan_pyramid, pyramid
from mfc_np.multifc.refinement import refine
from mfc_np.multifc.scores import class_scores, points, score_maps
from mfc_np.multifc.windows import canvas_boxes, image_boxes, sub_windows

type Stage = Callable[..., Any]

INNER_STAGES = {
    "project": ("linear",),
    "context_logits": ("linear",),
    "neck": ("linear", "relu"),
    "expert": ("linear", "relu"),
    "experts": ("expert",),
    "nms": ("iou",),
    "detections": ("nms", "iou"),
    "refine": ("neck", "experts", "nms", "iou"),
}
"""The stages that our form of a stage calls, and takes as keyword arguments. Inner stages come first."""


class Stages:
    """An attribute for each stage: our plain function, unless `replacements` has another under that name."""

    plan_pyramid = staticmethod(plan_pyramid)
    plan_dense_pyramid = staticmethod(plan_dense_pyramid)
    pyramid = staticmethod(pyramid)

    conv2d = staticmethod(nn.conv2d)
    relu = staticmethod(nn.relu)
    lrn = staticmethod(nn.lrn)
    max_pool = staticmethod(nn.max_pool)
    linear = staticmethod(nn.linear)
    attention = staticmethod(nn.attention)
    layer_norm = staticmethod(nn.layer_norm)
    gelu = staticmethod(nn.gelu)

    project = staticmethod(project)
    feature_pyramid = staticmethod(feature_pyramid)
    sub_windows = staticmethod(sub_windows)
    blobs = staticmethod(blobs)
    neck = staticmethod(neck)
    experts = staticmethod(experts)
    expert = staticmethod(expert)
    softmax = staticmethod(nn.softmax)

    canvas_boxes = staticmethod(canvas_boxes)
    decode = staticmethod(boxes.decode)
    image_boxes = staticmethod(image_boxes)
    detections = staticmethod(detections)
    nms = staticmethod(boxes.nms)
    iou = staticmethod(boxes.iou)
    refine = staticmethod(refine)

    context_logits = staticmethod(context_logits)
    with_context = staticmethod(with_context)
    score_maps = staticmethod(score_maps)
    points = staticmethod(points)
    class_scores = staticmethod(class_scores)

    def __init__(self, backbone: Architecture, replacements: Mapping[str, Stage] | None = None) -> None:
        self.passthrough = backbone.passthrough
        vars(self).update(replacements or {})
        self.accepts_class_thresholds = "detections" not in vars(self)
        """Whether `detections` takes a `conf` for each class, as ours does. A replacement gets one number."""
        for name, inner_names in INNER_STAGES.items():
            if name not in vars(self):
                inner_stages = {inner_name: getattr(self, inner_name) for inner_name in inner_names}
                setattr(self, name, partial(getattr(self, name), **inner_stages))


STAGES: dict[str, Stage] = {
    name: value.__func__ for name, value in vars(Stages).items() if isinstance(value, staticmethod)
} | {"passthrough": Architecture.passthrough}
"""Our function for each stage. `passthrough` is a method of the model's backbone."""
