"""Fast R-CNN (Girshick, 2015): proposals are pooled from one feature map, and one network predicts class and box."""

from functools import partial

from mfc_np import nn
from mfc_np.arrays import Array, to_host
from mfc_np.backbones.layers import Conv, forward
from mfc_np.baselines.common import selective_search
from mfc_np.baselines.common.base import Candidates
from mfc_np.baselines.common.proposal_scoring import ALL_PROPOSALS, MAX_BATCH_SIZE, score_proposals
from mfc_np.baselines.shared_map.model import Settings, SharedMap, to_cells
from mfc_np.data.images import ImageSource
from mfc_np.detector import Options
from mfc_np.features.levels import Level
from mfc_np.nn.fast import roi
from mfc_np.runtime.parallel import lock_device

POOLED_SIZE = 5
"""RoI pooling reduces each region to POOLED_SIZE x POOLED_SIZE cells."""


def build_region_layers(settings: Settings, class_count: int) -> tuple[Conv, ...]:
    """Return the layers from a pooled region to a logit for each class, a background logit, and four offsets.

    A fully connected layer is a convolution whose kernel is as large as its input.
    """
    return (
        Conv("region/fc6", settings.projection, settings.hidden, kernel=POOLED_SIZE),
        Conv("region/fc7", settings.hidden, settings.hidden // 2, kernel=1),
        Conv("region/out", settings.hidden // 2, class_count + 1 + 4, kernel=1, relu=False),
    )


class FastRCNN(SharedMap):
    """Selective search, RoI pooling on the shared map, and a small network for each region."""

    detector_type = "fast-rcnn"
    supported_options = ("proposals", "image_size")
    proposal_counts: tuple[int, ...] = (selective_search.QUICK_PROPOSAL_COUNT, ALL_PROPOSALS)
    """Training uses the first count. Inference uses the later ones for crowded images."""

    @classmethod
    def build_layers(cls, settings: Settings, class_count: int) -> tuple[Conv, ...]:
        return build_region_layers(settings, class_count)

    def get_min_decode_size(self, options: Options) -> int:
        return max(super().get_min_decode_size(options), selective_search.THOROUGH.image_size)

    def estimate_bytes_per_image(self, options: Options) -> int:
        """RoI pooling and the region network allocate about four copies of the pooled regions."""
        cell_count = MAX_BATCH_SIZE * POOLED_SIZE**2
        return super().estimate_bytes_per_image(options) + 4 * 4 * cell_count * self.settings.projection

    def propose(self, image: ImageSource, shared_map: Array, level: Level, count: int, cache: bool = False) -> Array:
        """Return at most `count` proposals, (N, 4) in image pixels."""
        return selective_search.get_proposals(image, count, cache)

    def classify(self, shared_map: Array, level: Level, boxes: Array) -> Candidates:
        """Return the scores and the offsets of (N, 4) `boxes` in image pixels."""
        class_count = len(self.classes)
        regions = to_cells(boxes, level, self.trunk.architecture)
        with lock_device(self.xp):
            bins = roi.compute_roi_bins(regions, shared_map[0], POOLED_SIZE)
            pooled = roi.roi_pool(shared_map[0], bins)
            outputs = forward(build_region_layers(self.settings, class_count), self.weights.on_device, pooled)
            outputs = to_host(outputs)[:, 0, 0]
        probabilities = nn.softmax(outputs[:, : class_count + 1])
        return Candidates(boxes, probabilities[:, :class_count], outputs[:, class_count + 1 :])

    def candidates(self, image: ImageSource, options: Options, cache: bool = False) -> Candidates:
        level = self.plan(image.size, options.image_size)
        shared_map = self.convolve(image, level, cache)
        propose = partial(self.propose, image, shared_map, level, cache=cache)
        classify = partial(self.classify, shared_map, level)
        counts = [options.proposals] if options.proposals else self.proposal_counts
        return score_proposals(propose, classify, counts, image.size, self.get_min_score(options))
