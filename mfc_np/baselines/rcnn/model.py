"""R-CNN (Girshick et al., 2014): selective search proposes boxes, and the trunk runs separately on each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, download, to_host
from mfc_np.backbones import Architecture, Trunk
from mfc_np.backbones.layers import add_bias_shapes
from mfc_np.baselines.common import selective_search
from mfc_np.baselines.common.base import MAX_CHANNELS, Baseline, Candidates, apply_calibration, reject_dense_backbone
from mfc_np.baselines.common.crops import warp
from mfc_np.baselines.common.proposal_scoring import ALL_PROPOSALS, MAX_BATCH_SIZE, score_proposals
from mfc_np.data.images import ImageSource
from mfc_np.defaults import MAX_PROPOSALS
from mfc_np.detector import Options
from mfc_np.errors import MfcError
from mfc_np.features import disk
from mfc_np.features.fast.float16 import as_float32
from mfc_np.features.projection import project
from mfc_np.runtime import gpu_batches, validation
from mfc_np.runtime.fingerprint import compute_fingerprint
from mfc_np.runtime.parallel import lock_device, parallel_map

CONTEXT_FRACTION = 0.1
"""The margin around a box, as a fraction of the crop size."""

CROP_BATCH_SIZE = 25
"""The number of crops in one CPU thread's call of the trunk. A GPU's batch is a multiple of this."""


@dataclass(frozen=True)
class Settings:
    """The sizes of an R-CNN. They are stored in its file."""

    cells: int = 4
    """A crop has the minimum size that gives a map of `cells` x `cells`. That is 128 pixels for a ResNet."""
    projection: int = 128
    proposals: int = 300

    def __post_init__(self) -> None:
        validation.validate_integer("cells", self.cells, 1, 16)
        validation.validate_integer("projection", self.projection, 1, MAX_CHANNELS)
        validation.validate_integer("proposals", self.proposals, 1, MAX_PROPOSALS)

    def check_backbone(self, backbone: Architecture) -> None:
        """Raise `MfcError` if `backbone` does not support these settings."""
        reject_dense_backbone(backbone)
        if backbone.one_pass:
            raise MfcError(
                f"rcnn runs its backbone on hundreds of small crops, and {backbone.name} is for one pass over a whole "
                "image; use a convolutional backbone such as resnet18, or the detector fast-rcnn"
            )
        validation.validate_integer("projection", self.projection, 1, backbone.count_channels(passthrough=True))


def get_crop_size(backbone: Architecture, map_size: int) -> int:
    """Return the width and height, in pixels, of a crop whose map has `map_size` x `map_size` cells."""
    return backbone.stride * map_size + backbone.extra


def estimate_batch_bytes(trunk: Trunk, map_size: int) -> int:
    """Return an upper estimate of the trunk's memory for `CROP_BATCH_SIZE` crops."""
    return trunk.estimate_peak_bytes(CROP_BATCH_SIZE * get_crop_size(trunk.architecture, map_size) ** 2)


def compute_crop_maps(trunk: Trunk, image: ImageSource, boxes: Array, map_size: int) -> Array:
    """Return the trunk's (N, map_size, map_size, C) maps of the warped crops of (N, 4) `boxes`, on its device."""
    crop_size = get_crop_size(trunk.architecture, map_size)
    image = image.read(selective_search.THOROUGH.image_size)
    crops = warp(image, boxes, (crop_size, crop_size), CONTEXT_FRACTION * crop_size, trunk.architecture.mean_color)
    with lock_device(trunk.xp):
        batch_size = CROP_BATCH_SIZE * gpu_batches.choose_batch_size(trunk.xp, estimate_batch_bytes(trunk, map_size))
        batches = np.array_split(crops, math.ceil(len(crops) / batch_size))
        maps = parallel_map(lambda batch: trunk([batch], with_passthrough=True)[0], batches)
        return trunk.xp.concatenate(maps)


def load_crop_maps(trunk: Trunk, image: ImageSource, boxes: Array, map_size: int) -> Array:
    """Return the result of `compute_crop_maps`, on the host. It is cached on disk as float16."""

    def compute_float16_maps() -> Array:
        maps = compute_crop_maps(trunk, image, boxes, map_size)
        with lock_device(trunk.xp):
            return to_host(maps).astype(np.float16)

    key = trunk.digest, image.digest, image.size, map_size, compute_fingerprint((boxes, compute_crop_maps))
    return as_float32(disk.get_or_compute("crops", key, compute_float16_maps))


def compute_crop_features(maps: Array, weights: Mapping[str, Array]) -> Array:
    """Return (N, D) features for the `maps` of N crops: all their cells, projected to fewer channels."""
    return project(maps, weights).reshape(len(maps), -1)


class RCNN(Baseline):
    """Each crop's features go to one SVM for each class, and to one ridge regression for the box's offsets."""

    detector_type = "rcnn"
    settings_type = Settings
    supported_options = ("proposals",)
    trunk: Trunk
    settings: Settings

    @classmethod
    def get_weight_shapes(
        cls, backbone: Architecture, settings: Settings, class_count: int
    ) -> dict[str, tuple[int, ...]]:
        settings.check_backbone(backbone)
        feature_count = settings.cells**2 * settings.projection
        layers = {
            "projection": (backbone.count_channels(passthrough=True), settings.projection),
            "svm": (feature_count, class_count),
            "ridge": (feature_count, 4),
        }
        return add_bias_shapes(layers) | {"calibration": (2,)}

    def get_min_decode_size(self, options: Options) -> int:
        return selective_search.THOROUGH.image_size

    def estimate_bytes_per_image(self, options: Options) -> int:
        """Concatenation makes a second copy of the crops and of their maps."""
        backbone, map_size = self.trunk.architecture, self.settings.cells
        crop_bytes = 3 * get_crop_size(backbone, map_size) ** 2
        map_bytes = 4 * map_size**2 * backbone.count_channels(passthrough=True)
        region_bytes = 2 * MAX_BATCH_SIZE * (crop_bytes + map_bytes)
        return selective_search.PEAK_BYTES + estimate_batch_bytes(self.trunk, map_size) + region_bytes

    def propose(self, image: ImageSource, count: int, cache: bool = False) -> Array:
        """Return at most `count` proposals, (N, 4) in image pixels."""
        return selective_search.get_proposals(image, count, cache)

    def convolve(self, image: ImageSource, boxes: Array, cache: bool = False) -> Array:
        """Return the (N, cells, cells, C) maps of the crops of (N, 4) `boxes`, on the device."""
        if not cache:
            return compute_crop_maps(self.trunk, image, boxes, self.settings.cells)
        maps = load_crop_maps(self.trunk, image, boxes, self.settings.cells)
        with lock_device(self.xp):
            return self.xp.asarray(maps)

    def classify(self, maps: Array) -> list[Array]:
        """Return the (N, K) scores and the (N, 4) offsets, on the host."""
        weights = self.weights.on_device
        with lock_device(self.xp):
            features = compute_crop_features(maps, weights)
            margins = nn.linear(features, weights["svm/weight"], weights["svm/bias"])
            offsets = nn.linear(features, weights["ridge/weight"], weights["ridge/bias"])
            return download([apply_calibration(margins, weights["calibration"]), offsets])

    def candidates(self, image: ImageSource, options: Options, cache: bool = False) -> Candidates:
        def classify_boxes(boxes: Array) -> Candidates:
            scores, offsets = self.classify(self.convolve(image, boxes, cache))
            return Candidates(boxes, scores, offsets)

        propose = partial(self.propose, image, cache=cache)
        counts = [options.proposals] if options.proposals else [self.settings.proposals, ALL_PROPOSALS]
        return score_proposals(propose, classify_boxes, counts, image.size, self.get_min_score(options))
