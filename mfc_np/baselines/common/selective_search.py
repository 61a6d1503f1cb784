"""Selective search (Uijlings et al., 2013): object proposals from a hierarchy of regions. It runs on the host."""

import heapq
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
from PIL import Image

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.data.images import DecodedImage, ImageSource
from mfc_np.features import disk
from mfc_np.nn.fast.nms import nms
from mfc_np.runtime.fingerprint import compute_fingerprint
from mfc_np.runtime.parallel import parallel_map

COLOR_BINS = 25
ORIENTATION_BINS = 8
MAGNITUDE_BINS = 10
MAX_MAGNITUDE = 0.25
"""A gradient of this magnitude or more is in the last magnitude bin."""

MIN_SIZE_FRACTION = 0.03
"""A box is discarded if its width or height is under this fraction of the image's."""

type Strategy = tuple[bool, bool, bool, bool]
"""Whether each similarity is used: colour, texture, size and fill."""

STRATEGIES: tuple[Strategy, ...] = ((True, True, True, True), (False, True, True, True))


@dataclass(frozen=True)
class SearchConfig:
    """The image is resized to a longer side of `image_size`, and segmented once for each of `segmentations`."""

    image_size: int
    segmentations: tuple[tuple[str, int], ...]
    """The `color_space` and `scale` arguments of `segment`."""
    iou_threshold: float
    """A box is discarded if its IoU with a higher-ranked box is over this."""


QUICK = SearchConfig(256, (("HSV", 100), ("LAB", 30)), iou_threshold=0.7)
THOROUGH = SearchConfig(500, (("HSV", 50), ("LAB", 50), ("HSV", 100), ("LAB", 100)), iou_threshold=0.85)
QUICK_PROPOSAL_COUNT = 500
"""The approximate number of boxes that `QUICK` gives for a photograph."""

PEAK_BYTES = 600 * THOROUGH.image_size**2
"""An upper estimate of one search's memory."""


@dataclass(frozen=True)
class Regions:
    """Parallel arrays with one row for each region. Lengths and areas are fractions of the image's."""

    sizes: Array
    boxes: Array
    colors: Array
    """Histograms that sum to 1."""
    textures: Array


def compute_pixel_bins(image: Array) -> tuple[Array, Array]:
    """Return the (H, W, 3) colour bins and texture bins of an (H, W, 3) image in [0, 1].

    A texture bin is a gradient orientation and a gradient magnitude.
    """
    from scipy.ndimage import gaussian_filter

    color_bins = (image * COLOR_BINS).astype(np.int32).clip(0, COLOR_BINS - 1)

    dy = gaussian_filter(image, 1, order=(1, 0), radius=2, axes=(0, 1))
    dx = gaussian_filter(image, 1, order=(0, 1), radius=2, axes=(0, 1))
    angle = np.arctan2(dy, dx)
    orientation_bins = np.rint(angle * (ORIENTATION_BINS / 2 / np.pi)).astype(np.int32) % ORIENTATION_BINS
    magnitude = np.sqrt(dy**2 + dx**2)
    magnitude_bins = (np.sqrt(magnitude / MAX_MAGNITUDE) * MAGNITUDE_BINS).astype(np.int32).clip(0, MAGNITUDE_BINS - 1)
    return color_bins, orientation_bins * MAGNITUDE_BINS + magnitude_bins


def describe_regions(image: Array, segments: Array) -> Regions:
    """Return the regions of an (H, W, 3) `image` with (H, W) segment indices."""
    from scipy.ndimage import find_objects

    pixel_counts = np.bincount(segments.ravel())
    region_count = len(pixel_counts)

    def compute_histograms(bins: Array, bin_count: int) -> Array:
        """Return (region_count, 3 * bin_count) fractions: one histogram for each region and channel."""
        flat_indices = (3 * segments[..., None] + np.arange(3)) * bin_count + bins
        totals = np.bincount(flat_indices.ravel(), minlength=region_count * 3 * bin_count).reshape(region_count, -1)
        return (totals / (3 * pixel_counts[:, None])).astype(np.float32)

    boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in find_objects(segments + 1)])
    color_bins, texture_bins = compute_pixel_bins(image)
    return Regions(
        pixel_counts / segments.size,
        boxes / np.tile(segments.shape[::-1], 2),
        compute_histograms(color_bins, COLOR_BINS),
        compute_histograms(texture_bins, ORIENTATION_BINS * MAGNITUDE_BINS),
    )


def find_adjacent_pairs(segments: Array) -> Array:
    """Return the (P, 2) unique pairs of segments that share a border."""
    a = np.concatenate([segments[1:].ravel(), segments[:, 1:].ravel()])
    b = np.concatenate([segments[:-1].ravel(), segments[:, :-1].ravel()])
    is_border = a != b
    a, b = a[is_border], b[is_border]
    keys = np.minimum(a, b) * segments.size + np.maximum(a, b)  # `unique` is faster on integers than on rows
    return np.stack(np.divmod(np.unique(keys), segments.size), axis=1)


def compute_enclosing_boxes(a: Array, b: Array) -> Array:
    """Return the smallest box that contains each pair of boxes."""
    return np.concatenate([np.minimum(a[..., :2], b[..., :2]), np.maximum(a[..., 2:], b[..., 2:])], axis=-1)


def similarities(regions: Regions, a: Array, b: Array) -> Array:
    """Return the (4, P) colour, texture, size and fill similarities of P pairs of region indices. Each is in [0, 1].

    Size makes small regions merge first, so that regions grow at the same rate in all parts of the image.
    Fill is high for two regions that cover most of their enclosing box.
    """
    merged_size = regions.sizes[a] + regions.sizes[b]
    color = np.minimum(regions.colors[a], regions.colors[b]).sum(axis=-1)
    texture = np.minimum(regions.textures[a], regions.textures[b]).sum(axis=-1)
    fill = 1 - (box_ops.area(compute_enclosing_boxes(regions.boxes[a], regions.boxes[b])) - merged_size)
    return np.array([color, texture, 1 - merged_size, fill])


def merge_regions(initial_regions: Regions, pairs: Array, strategy: Strategy) -> Array:
    """Merge the two most similar adjacent regions repeatedly, until one region remains.

    Return (2N - 1, 4) boxes: those of the N `initial_regions`, and then those of the merged regions in order.
    """
    count = len(initial_regions.sizes)
    similarity_weights = np.array(strategy, float)
    # The N - 1 appended rows are overwritten by the merged regions.
    regions = Regions(*(np.concatenate([column, column[1:]]) for column in vars(initial_regions).values()))
    neighbors: dict[int, set[int]] = {index: set() for index in range(count)}
    for a, b in pairs.tolist():
        neighbors[a].add(b)
        neighbors[b].add(a)
    scores = similarity_weights @ similarities(regions, *pairs.T)
    heap = sorted(zip((-scores).tolist(), *pairs.T.tolist(), strict=True))  # the most similar pair is first

    for merged in range(count, 2 * count - 1):
        _, a, b = heapq.heappop(heap)
        while a not in neighbors or b not in neighbors:  # one of the two regions is already merged
            _, a, b = heapq.heappop(heap)
        regions.sizes[merged] = regions.sizes[a] + regions.sizes[b]
        regions.boxes[merged] = compute_enclosing_boxes(regions.boxes[a], regions.boxes[b])
        fraction = float(regions.sizes[a] / regions.sizes[merged])
        for histograms in (regions.colors, regions.textures):
            histograms[merged] = fraction * histograms[a] + (1 - fraction) * histograms[b]

        neighbors[merged] = (neighbors.pop(a) | neighbors.pop(b)) - {a, b}
        neighbor_indices = list(neighbors[merged])
        scores = similarity_weights @ similarities(regions, np.array([merged]), np.array(neighbor_indices, int))
        for neighbor, score in zip(neighbor_indices, scores.tolist(), strict=True):
            neighbors[neighbor] -= {a, b}
            neighbors[neighbor].add(merged)
            heapq.heappush(heap, (-score, neighbor, merged))
    return regions.boxes


def segment(image: Image.Image, color_space: str, scale: int) -> tuple[Array, Array]:
    """Return the (H, W, 3) image in `color_space`, in [0, 1], and its (H, W) segment indices.

    The method is Felzenszwalb and Huttenlocher's. A larger `scale` gives larger segments.
    """
    from skimage.segmentation import felzenszwalb

    pixels = np.asarray(image.convert(color_space), np.float32) / 255
    if color_space == "LAB":  # Pillow's a and b channels are signed bytes
        pixels[..., 1:] = (pixels[..., 1:] + 128 / 255) % (256 / 255)
    return pixels, felzenszwalb(pixels, scale, sigma=0.6, min_size=max(image.size) // 8)


def build_hierarchies(image: DecodedImage, config: SearchConfig) -> list[Array]:
    """Return the boxes of each segmentation and strategy, in fractions of the image's width and height."""
    size = [max(2, round(length * config.image_size / max(image.size))) for length in image.size]
    resized_image = image.pixels.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)

    def merge_segmentation(segmentation: tuple[str, int]) -> list[Array]:
        pixels, segments = segment(resized_image, *segmentation)
        regions = describe_regions(pixels, segments)
        pairs = find_adjacent_pairs(segments)
        return [merge_regions(regions, pairs, strategy) for strategy in STRATEGIES]

    return [boxes for hierarchies in parallel_map(merge_segmentation, config.segmentations) for boxes in hierarchies]


def selective_search(image: DecodedImage, count: int) -> Array:
    """Return at most `count` proposals, (N, 4) in image pixels, sorted by rank.

    The last region of a hierarchy has rank 1, the one before it has rank 2, and so on.
    Each rank is multiplied by a random factor, so that the first proposals are not only the largest boxes.
    """
    config = QUICK if count <= QUICK_PROPOSAL_COUNT else THOROUGH
    hierarchies = build_hierarchies(image, config)
    rng = np.random.default_rng(0)
    ranks = np.concatenate([np.arange(len(boxes), 0, -1) * rng.uniform(0.5, 1, len(boxes)) for boxes in hierarchies])
    boxes = np.concatenate(hierarchies).astype(np.float32)

    size_mask = box_ops.box_sizes(boxes).min(axis=1) > MIN_SIZE_FRACTION
    boxes, ranks = boxes[size_mask], ranks[size_mask]
    keep_indices = nms(boxes, -ranks, config.iou_threshold, count)
    width, height = image.size
    return boxes[keep_indices] * np.array([width, height, width, height], np.float32)


def get_proposals(image: ImageSource, count: int, cache: bool = False) -> Array:
    """Return the result of `selective_search`. If `cache` is true, it goes through the disk cache."""
    if not cache:
        return selective_search(image.read(THOROUGH.image_size), count)
    cached_count = max(count, QUICK_PROPOSAL_COUNT)  # one file serves every count of the quick search
    key = image.digest, image.size, cached_count, compute_fingerprint(selective_search), version("scikit-image")
    return disk.get_or_compute("proposals", key, lambda: get_proposals(image, cached_count))[:count]
