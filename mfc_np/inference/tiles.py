"""Large and long images: overlapping tiles, and one result from the results of all the tiles."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from PIL import Image

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.data.images import DecodedImage, Size
from mfc_np.defaults import TILE_SIZE_RANGE
from mfc_np.detections import iter_contained_pairs
from mfc_np.errors import MfcError
from mfc_np.nn.fast.nms import nms
from mfc_np.result import Result
from mfc_np.runtime.validation import validate_float, validate_integer

DEFAULT_TILE_SIZE = 800

MAX_OVERLAP = 1 / 3
"""The fraction of the tile size that adjacent tiles share, unless the objects are known to need less."""

SIZE_HEADROOM = 1.25
"""The overlap holds an object this many times as large as the largest training object."""

MAX_ASPECT_RATIO = 3
"""An image with a larger ratio of its sides is tiled by default."""

MIN_TILE_SIZE = 256
"""The minimum size of the tiles of a long image, however narrow it is."""

EDGE_MARGIN = 0.02
"""A box within this fraction of the tile size from the tile's edge may be truncated by that edge."""

MAX_TILES = 5000
"""The limit for a tile size that the user gives. It rejects a mistyped size before hours of work."""

MERGE_IOU_THRESHOLD = 0.45
SCORE_MAP_SIZE = 384

type Region = tuple[int, int, int, int]
"""A tile's (x0, y0, x1, y1) in whole pixels of the image."""


def summarize_object_sizes(boxes: Array) -> tuple[float, ...]:
    """The sizes of (N, 4) `boxes` for `plan_tiles`: the largest longer side in each quarter octave that has one."""
    sizes = np.unique(np.ceil(box_ops.box_sizes(boxes).max(axis=1)).clip(1))
    bins = np.floor(4 * np.log2(sizes))
    return tuple(sizes[np.diff(bins, append=np.inf) > 0].tolist())


def validate_tile_settings(tile_size: int | None, object_sizes: Sequence[float] | None) -> None:
    """Raise `MfcError` unless these are valid values for a model's attributes of the same names."""
    validate_integer("tile_size", tile_size, *TILE_SIZE_RANGE, optional=True)
    if not isinstance(object_sizes, list | tuple | None):
        raise MfcError(f"object_sizes must be a tuple of sizes in pixels or None, got {object_sizes!r}")
    for size in object_sizes or ():
        validate_float("each of object_sizes", size, 0, 1e9)


def choose_tile_size(size: Size, tiles: bool | int | None, trained_tile_size: int | None = None) -> int | None:
    """The size of the smallest tiles for an image of `size`, or None if the image is searched whole.

    `tiles` is a size in pixels, True for the default size, False for no tiles, or None for tiles only where they are
    needed: on a long image, or with a model that has a `trained_tile_size`.
    """
    if tiles is False:
        return None
    candidates = []
    if max(size) > MAX_ASPECT_RATIO * min(size):
        candidates.append(max(2 * min(size), MIN_TILE_SIZE))
    if trained_tile_size is not None:
        candidates.append(trained_tile_size)
    elif tiles is True:
        candidates.append(min(DEFAULT_TILE_SIZE, math.ceil(2 / 3 * max(size))))
    if tiles is not None and tiles is not True:
        candidates = [tiles]
    tile_size = int(min(candidates, default=max(size)))
    return tile_size if tile_size < max(size) else None


def plan_search(
    size: Size, tiles: bool | int | None, trained_tile_size: int | None, object_sizes: Sequence[float] | None
) -> list[Region]:
    """The tiles for the option `tiles` and a model's `tile_size` and `object_sizes`. Empty means the whole image."""
    if tiles is not None and not isinstance(tiles, bool) and tiles != trained_tile_size:
        object_sizes = None  # another tile size is for images of another resolution, whose objects have other sizes
        validate_tile_count(size, tiles)
    elif trained_tile_size is None:
        object_sizes = None
    elif object_sizes and tiles is not False:
        tiles = trained_tile_size  # as in training, also for a long image
    tile_size = choose_tile_size(size, tiles, trained_tile_size)
    return [] if tile_size is None else plan_tiles(size, tile_size, object_sizes)


def plan_tiles(size: Size, tile_size: int, object_sizes: Sequence[float] | None = None) -> list[Region]:
    """Tiles of `tile_size`, then tiles of twice that size, and so on up to the whole image.

    An object that is too large for the overlap of the small tiles lies whole inside a larger one. With `object_sizes`,
    tiles overlap only as much as those objects need, and a larger tile size that no object needs is omitted.
    """
    return [
        (x0, y0, x1, y1)
        for x_spans, y_spans in _iter_grids(size, tile_size, object_sizes)
        for (y0, y1), (x0, x1) in product(y_spans, x_spans)
    ]


def validate_tile_count(size: Size, tile_size: int, object_sizes: Sequence[float] | None = None) -> None:
    """Raise `MfcError` if `plan_tiles` would return more than `MAX_TILES` tiles for these arguments."""
    tile_count = sum(len(x_spans) * len(y_spans) for x_spans, y_spans in _iter_grids(size, tile_size, object_sizes))
    if tile_count > MAX_TILES:
        raise MfcError(
            f"{size[0]} x {size[1]} pixels make {tile_count:,} tiles at tile size {tile_size}, "
            f"and the limit is {MAX_TILES:,}; choose a larger tile size"
        )


def _iter_grids(size: Size, tile_size: int, object_sizes: Sequence[float] | None) -> Iterator[list[list[list[int]]]]:
    """For each tile size that `plan_tiles` uses, the tiles' spans along x and along y."""
    remaining_sizes = list(object_sizes or [math.inf])
    is_first_size = True
    while remaining_sizes and tile_size < max(size):
        max_overlap = MAX_OVERLAP * tile_size
        overlaps = {value: SIZE_HEADROOM * value + 2 * EDGE_MARGIN * tile_size for value in remaining_sizes}
        remaining_sizes = [value for value, overlap in overlaps.items() if overlap > max_overlap]
        sufficient_overlaps = [overlap for overlap in overlaps.values() if overlap <= max_overlap]
        if sufficient_overlaps or is_first_size or not object_sizes:
            overlap_fraction = max(sufficient_overlaps) / tile_size if sufficient_overlaps else MAX_OVERLAP
            yield [_compute_spans(length, tile_size, overlap_fraction) for length in size]
        tile_size *= 2
        is_first_size = False
    if remaining_sizes:
        yield [[[0, length]] for length in size]


def _compute_spans(length: int, tile_size: int, overlap_fraction: float) -> list[list[int]]:
    """The start and the stop of each tile along one axis. They are evenly spaced, and reach both ends."""
    if length <= tile_size:
        return [[0, length]]
    max_stride = max(1, math.floor(tile_size * (1 - overlap_fraction)))
    tile_count = 1 + math.ceil((length - tile_size) / max_stride)
    starts = np.linspace(0, length - tile_size, tile_count).round().astype(int)
    return np.stack([starts, starts + tile_size], axis=1).tolist()


def compute_tile_digest(image_digest: str, region: Region) -> str:
    """A checksum that identifies one tile of one image."""
    return hashlib.sha256(repr((image_digest, region)).encode()).hexdigest()


@dataclass(frozen=True)
class Tile:
    """An `ImageSource` for one `region` of `image`. Its pixels are cropped only when they are read."""

    image: DecodedImage
    region: Region

    @property
    def size(self) -> Size:
        x0, y0, x1, y1 = self.region
        return x1 - x0, y1 - y0

    @property
    def digest(self) -> str:
        return self.read().digest

    def read(self, min_decode_size: int | None = None) -> DecodedImage:
        """The tile's pixels."""
        if self.size == self.image.size:
            return self.image
        scale = np.tile(np.divide(self.image.pixels.size, self.image.size), 2)
        x0, y0, x1, y1 = np.rint(scale * self.region).astype(int).tolist()
        return DecodedImage(self.image.pixels.crop((x0, y0, max(x1, x0 + 1), max(y1, y0 + 1))), self.size)


def touches_inner_edge(boxes: Array, region: Region, size: Size) -> Array:
    """(N,) mask of the (N, 4) `boxes` that touch an edge of `region` that is not an edge of the image."""
    edges = np.array(region)
    is_inner_edge = edges != [0, 0, *size]
    touches_edge = abs(boxes - edges) < EDGE_MARGIN * box_ops.box_sizes(edges).max()
    return (touches_edge & is_inner_edge).any(axis=1)


def merge_tile_results(tile_results: Iterable[tuple[Region, Result]], size: Size, score_thresholds: Array) -> Result:
    """The result for the whole image, from the result of each tile. Only one tile's score maps are held at a time.

    A box that its tile's edge truncates is dropped, because another tile holds that object whole. NMS removes the
    duplicates. A box around two or more higher-scoring boxes of its class is dropped too: a larger tile has detected
    that group as one object. A class's score, point and score map are the maxima over the tiles.
    """
    merged = None
    tile_detections = []
    for region, result in tile_results:
        tile_detections.append(_select_tile_detections(result, region, size, score_thresholds))
        merged = _merge_class_outputs(merged or _create_zero_result(result, size), region, result)
    assert merged is not None
    boxes, scores, labels = (np.concatenate(column) for column in zip(*tile_detections, strict=True))

    keep_indices = [np.empty(0, np.int64)]
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        indices = indices[nms(boxes[indices], scores[indices], MERGE_IOU_THRESHOLD)]
        keep_indices.append(indices[_count_contained_boxes(boxes[indices]) < 2])
    order = np.concatenate(keep_indices)
    order = order[np.argsort(-scores[order], kind="stable")]
    return replace(merged, boxes=boxes[order], scores=scores[order], labels=labels[order])


def _count_contained_boxes(boxes: Array) -> Array:
    """(N,): how many earlier boxes each of (N, 4) `boxes` contains. They are sorted by decreasing score."""
    counts = np.zeros(len(boxes), np.int64)
    for inner, outer in iter_contained_pairs(boxes):
        np.add.at(counts, outer[inner < outer], 1)
    return counts


def _select_tile_detections(
    result: Result, region: Region, size: Size, score_thresholds: Array
) -> tuple[Array, Array, Array]:
    """A tile's untruncated boxes in the image's pixels, with their scores and labels.

    A box under its threshold cannot suppress a reported one. So only each class's best such box is kept, for
    `Result.best_rejected`.
    """
    boxes = result.boxes + np.tile(region[:2], 2).astype(np.float32)
    mask = ~touches_inner_edge(boxes, region, size)
    is_below = result.scores < score_thresholds.astype(result.scores.dtype)[result.labels]
    rejected_indices = np.flatnonzero(mask & is_below)
    mask[rejected_indices] = False
    mask[rejected_indices[np.unique(result.labels[rejected_indices], return_index=True)[1]]] = True
    return boxes[mask], result.scores[mask], result.labels[mask]


def _create_zero_result(result: Result, size: Size) -> Result:
    """A result for an image of `size` with the classes of `result`, and with all class scores and maps zero."""
    zeros = np.zeros_like(result.class_scores)
    points = np.zeros_like(result.points) + np.array(size, np.float32) / 2
    maps = None
    if result.score_maps is not None:
        column_count, row_count = (max(1, round(SCORE_MAP_SIZE * length / max(size))) for length in size)
        maps = np.zeros((len(result.classes), row_count, column_count), np.float32)
    return replace(result, size=size, class_scores=zeros, points=points, point_scores=zeros, score_maps=maps)


def _merge_class_outputs(merged: Result, region: Region, tile_result: Result) -> Result:
    """`merged` with one more tile's class scores, points and score maps."""
    if merged.score_maps is not None and tile_result.score_maps is not None:
        map_region = np.tile(np.divide(merged.score_maps.shape[:0:-1], merged.size), 2) * region
        x0, y0 = np.floor(map_region[:2]).astype(int).tolist()
        x1, y1 = np.ceil(map_region[2:]).astype(int).tolist()
        for image_map, tile_map in zip(merged.score_maps, tile_result.score_maps, strict=True):
            view = image_map[y0:y1, x0:x1]
            resized = Image.fromarray(tile_map).resize(view.shape[::-1], Image.Resampling.BILINEAR)
            np.maximum(view, np.asarray(resized), out=view)
    is_better = tile_result.point_scores > merged.point_scores
    return replace(
        merged,
        class_scores=np.maximum(merged.class_scores, tile_result.class_scores),
        points=np.where(is_better[:, None], tile_result.points + np.array(region[:2], np.float32), merged.points),
        point_scores=np.maximum(merged.point_scores, tile_result.point_scores),
    )
