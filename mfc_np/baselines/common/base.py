"""The base class of the five generations. Each scores candidate boxes, and all share the post-processing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.data.images import ImageSource, Size
from mfc_np.detections import MIN_CANDIDATE_SCORE, TAIL_SCORE, detections
from mfc_np.detector import Detector, Options
from mfc_np.errors import MfcError
from mfc_np.nn.fast.nms import nms
from mfc_np.result import Result
from mfc_np.runtime.parallel import parallel_map

MAX_CHANNELS = 16_384
"""The maximum width of a layer in a baseline's settings."""


@dataclass(frozen=True)
class Candidates:
    """Host arrays: (N, 4) boxes in image pixels, their (N, K) scores in [0, 1], and optional (N, 4) offsets."""

    corners: Array
    scores: Array
    offsets: Array | None = None

    def decode_boxes(self, size: Size) -> Array:
        """Return the (N, 4) boxes after regression, clipped to an image of `size`."""
        boxes = self.corners if self.offsets is None else box_ops.decode(self.corners, self.offsets)
        return box_ops.clip(boxes, size)


def reject_dense_backbone(backbone: Architecture) -> None:
    """Raise `MfcError` for a stride-8 backbone, which no baseline supports."""
    if backbone.dense:
        raise MfcError(f"the backbone {backbone.name} supports only the detector 'multifc'; use resnet18")


def apply_calibration(margins: Array, calibration: Array) -> Array:
    """Convert SVM `margins` to scores in [0, 1]. `calibration` is the slope and the offset of a sigmoid."""
    return nn.sigmoid(calibration[0] * margins + calibration[1])


class Baseline(Detector):
    """A subclass implements `candidates`, with those of the stages `propose`, `convolve` and `classify` that it has."""

    def candidates(self, image: ImageSource, options: Options, cache: bool = False) -> Candidates:
        """Return the scored boxes of one image, before regression and NMS."""
        raise NotImplementedError

    def locate(self, candidates: Candidates, size: Size, conf: float = 0) -> Result:
        """Apply regression and NMS to the `candidates` of an image of `size`. `conf` is that of `detections`.

        A class's point is the centre of its highest-scoring box.
        A class without a box has the image's centre as its point, and a score of 0.
        """
        boxes = candidates.decode_boxes(size)
        scores = candidates.scores * (box_ops.area(boxes) > 0)[:, None]

        best_scores = scores.max(axis=0)
        has_box = best_scores >= MIN_CANDIDATE_SCORE
        class_scores = best_scores * has_box
        best_boxes = boxes[scores.argmax(axis=0)]
        image_center = np.array(size, np.float32) / 2
        points = np.where(has_box[:, None], box_ops.centers(best_boxes), image_center)
        class_detections = detections(boxes, scores, conf, vote=False, nms=nms)
        return Result(self.classes, size, class_scores, points, class_scores, *class_detections)

    def get_min_score(self, options: Options) -> float:
        """Return the score above which no box may be omitted: `TAIL_SCORE`, or a lower positive threshold."""
        thresholds = self.get_score_thresholds(self.classes, options)
        return float(min([TAIL_SCORE, *thresholds[thresholds > 0]]))

    def predict(self, images: Sequence[ImageSource], options: Options, cache: bool = False) -> list[Result]:
        # With conf=0, `detections` limits the number of boxes under TAIL_SCORE.
        conf = MIN_CANDIDATE_SCORE if self.get_min_score(options) < TAIL_SCORE else 0

        def predict_image(image: ImageSource) -> Result:
            if not cache:  # decode once for all the stages
                image = image.read(self.get_min_decode_size(options))
            return self.locate(self.candidates(image, options, cache), image.size, conf)

        return parallel_map(predict_image, images)
