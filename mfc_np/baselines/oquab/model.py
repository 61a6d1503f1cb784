"""The paper's weakly supervised baseline (Oquab et al., 2015): one window shape, learned from image labels alone."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array, to_host
from mfc_np.backbones import Architecture
from mfc_np.baselines.common.base import reject_dense_backbone
from mfc_np.detections import MIN_CANDIDATE_SCORE, detections
from mfc_np.detector import Detector, Options
from mfc_np.errors import MfcError
from mfc_np.features.levels import Level
from mfc_np.features.projection import project
from mfc_np.multifc.experts import experts
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.neck import neck
from mfc_np.multifc.plain import HeadOutputs
from mfc_np.multifc.scores import grid_size, points
from mfc_np.multifc.settings import Settings
from mfc_np.multifc.windows import Shape, canvas_boxes, image_boxes
from mfc_np.nn.conv import patches
from mfc_np.nn.fast.nms import nms
from mfc_np.result import Result


def check_backbone(backbone: Architecture) -> None:
    """Raise `MfcError` for a backbone whose windows cannot learn locations from image labels."""
    reject_dense_backbone(backbone)
    if backbone.one_pass:
        raise MfcError(
            f"oquab needs windows with local receptive fields, and each cell of {backbone.name} depends on the whole "
            "image; use a convolutional backbone such as resnet18"
        )


class Oquab(MultiFC):
    """MultiFC's layers, applied only to the windows that fill a blob. Each class has an independent logit."""

    detector_type = "oquab"
    supported_options = ("levels",)

    @staticmethod
    def get_output_width(settings: Settings, class_count: int) -> int:
        """Return fcB's width: there is no background and no box regression."""
        return class_count

    @classmethod
    def get_weight_shapes(
        cls, backbone: Architecture, settings: Settings, class_count: int
    ) -> dict[str, tuple[int, ...]]:
        check_backbone(backbone)
        return super().get_weight_shapes(backbone, settings, class_count)

    def plain(self, **stages: Callable[..., Any]) -> Detector:
        raise MfcError("detector 'oquab' does not support plain(), which runs the stages of MultiFC")

    def explain(self, *args: Any, **options: Any) -> NoReturn:
        raise MfcError("detector 'oquab' does not support explain(), which traces the votes of MultiFC's windows")

    @property
    def window_shapes(self) -> Sequence[Shape]:
        blob = self.trunk.architecture.blob
        return [(blob, blob)]

    def compute_window_logits(self, feature_map: Array) -> Array:
        """Return the (N, windows, K) logits for one level's (N, rows, columns, C) maps, on the device."""
        weights, blob = self.weights.on_device, self.trunk.architecture.blob
        if self.settings.uses_projection:
            feature_map = project(feature_map, weights)
        blobs = patches(feature_map, (blob, blob))
        features = neck(blobs.reshape(-1, *blobs.shape[3:]), self.neck_weights.on_device)
        logits, _ = experts(features, [len(features)], weights)
        return logits.reshape(len(feature_map), -1, len(self.classes))

    def score_images(self, trunk_maps: Sequence[Array], levels: Sequence[Level]) -> list[HeadOutputs]:
        logits = self.xp.concatenate([self.compute_window_logits(feature_map) for feature_map in trunk_maps], axis=1)
        return [HeadOutputs(image_logits) for image_logits in to_host(logits)]

    def postprocess(self, head: HeadOutputs, levels: Sequence[Level], options: Options) -> Result:
        """Return one image's result. A class's logit is the mean, over the levels, of its maximum over the windows.

        Image labels give no object counts. So a class's only box is its highest-scoring window.
        """
        backbone, size = self.trunk.architecture, levels[0].original
        windows = self.windows(levels)
        level_logits = [head.outputs[windows.level == index] for index in range(len(levels))]
        class_scores = nn.sigmoid(np.mean([logits.max(axis=0) for logits in level_logits], axis=0))

        grid = grid_size(levels[-1], backbone)
        maps = [
            compute_logit_maps(logits, level, backbone, grid)
            for logits, level in zip(level_logits, levels, strict=True)
        ]
        score_maps = nn.sigmoid(np.mean(maps, axis=0))
        class_points, _ = points(score_maps, size)

        boxes = box_ops.clip(image_boxes(windows, levels, canvas_boxes(windows, backbone)), size)
        best_windows = boxes[head.outputs.argmax(axis=0)]
        class_detections = detections(best_windows, np.diag(class_scores), MIN_CANDIDATE_SCORE, vote=False, nms=nms)
        return Result(
            self.classes, size, class_scores, class_points, class_scores, *class_detections, score_maps=score_maps
        )


def compute_logit_maps(logits: Array, level: Level, backbone: Architecture, grid: tuple[int, int]) -> Array:
    """Interpolate a level's (windows, K) `logits` between the window centres, to (K, rows, columns) maps."""

    def compute_weights(axis: int) -> Array:
        """Return the (windows, grid pixels) interpolation weights along `axis`. Axis 0 is x."""
        window_count = level.map_size(backbone)[1 - axis] - backbone.blob + 1
        canvas_centers = backbone.stride * np.arange(window_count) + backbone.input_size / 2
        window_centers = (canvas_centers - level.corner[axis]) / level.resized[axis]
        pixel_centers = (np.arange(grid[axis]) + 0.5) / grid[axis]
        return np.array(
            [np.interp(pixel_centers, window_centers, one_hot) for one_hot in np.eye(window_count)], np.float32
        )

    x_weights, y_weights = compute_weights(0), compute_weights(1)
    class_logits = logits.T.reshape(-1, len(y_weights), len(x_weights))
    return y_weights.T @ class_logits @ x_weights
