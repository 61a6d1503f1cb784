"""Flipped and rotated copies of a labelled image. Cells, colonies and aerial photographs have no upright direction."""

import hashlib
from dataclasses import dataclass

import numpy as np
from PIL.Image import Transpose

from mfc_np import boxes as box_ops
from mfc_np.data.dataset import Sample
from mfc_np.data.images import DecodedImage

ORIENTATION_COUNT = 8
"""An orientation is a number below this. Its bits select a horizontal flip, a vertical flip and a transposition."""

FLIP_X, FLIP_Y, TRANSPOSE = 1, 2, 4
METHODS = {FLIP_X: Transpose.FLIP_LEFT_RIGHT, FLIP_Y: Transpose.FLIP_TOP_BOTTOM, TRANSPOSE: Transpose.TRANSPOSE}
SWAP_AXES = [1, 0, 3, 2]


@dataclass(frozen=True, eq=False, kw_only=True)
class OrientedSample(Sample):
    """The labelled image `parent` in another `orientation`."""

    parent: Sample
    orientation: int

    def read(self, min_decode_size: int | None = None) -> DecodedImage:
        """The reoriented pixels."""
        pixels = self.parent.read(min_decode_size).pixels
        for bit, method in METHODS.items():
            if self.orientation & bit:
                pixels = pixels.transpose(method)
        return DecodedImage(pixels, self.size)


def orient_sample(sample: Sample, orientation: int) -> Sample:
    """The sample with its pixels and its boxes in `orientation`. Orientation 0 is the sample itself."""
    if orientation == 0:
        return sample
    (width, height), boxes = sample.size, sample.boxes
    if orientation & FLIP_X:
        boxes = box_ops.flip_boxes(boxes, width)
    if orientation & FLIP_Y:
        boxes = box_ops.flip_boxes(boxes[:, SWAP_AXES], height)[:, SWAP_AXES]
    if orientation & TRANSPOSE:
        boxes, width, height = boxes[:, SWAP_AXES], height, width
    digest = hashlib.sha256(f"{sample.digest} {orientation}".encode()).hexdigest()
    objects = boxes, sample.labels, sample.difficult, sample.crowd
    return OrientedSample(
        sample.path, sample.image_id, digest, (width, height), *objects, parent=sample, orientation=orientation
    )


def sample_orientations(sample: Sample, count: int) -> list[Sample]:
    """The sample and `count - 1` other orientations. They depend only on the image, so all seeds share one cache."""
    others = 1 + np.random.default_rng(sample.seed).permutation(ORIENTATION_COUNT - 1)
    return [orient_sample(sample, orientation) for orientation in [0, *others[: count - 1].tolist()]]
