"""Training on large and long images: each tile becomes a separate labelled image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.data.images import DecodedImage
from mfc_np.inference.tiles import Region, Tile, compute_tile_digest, plan_search, summarize_object_sizes

MIN_VISIBLE_FRACTION = 0.8
"""An object with less than this fraction of its area in a tile is marked as difficult there."""

MAX_EMPTY_TILES = 2
"""The number of tiles without an object that are kept of each image, as background examples."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TileSample(Sample):
    """One `region` of the labelled image `parent`."""

    parent: Sample
    region: Region

    def read(self, min_decode_size: int | None = None) -> DecodedImage:
        """The tile's pixels."""
        return Tile(_decode_image(self.parent), self.region).read()


@lru_cache(2)
def _decode_image(sample: Sample) -> DecodedImage:
    """The whole image. Its tiles are read consecutively, so it is decoded only once."""
    return sample.read()


def create_tile_sample(sample: Sample, region: Region) -> TileSample:
    """The labelled tile: the objects that intersect `region`, clipped to it."""
    x0, y0, x1, y1 = region
    size = x1 - x0, y1 - y0
    boxes = box_ops.clip(sample.boxes - np.array([x0, y0, x0, y0], np.float32), size)
    visible_fractions = box_ops.area(boxes) / box_ops.area(sample.boxes)
    is_visible = visible_fractions > 0
    difficult = sample.difficult | (visible_fractions < MIN_VISIBLE_FRACTION)
    objects = boxes[is_visible], sample.labels[is_visible], difficult[is_visible], sample.crowd[is_visible]
    digest = compute_tile_digest(sample.digest, region)
    return TileSample(sample.path, sample.image_id, digest, size, *objects, parent=sample, region=region)


def get_object_sizes(dataset: Dataset) -> tuple[float, ...]:
    """The sizes of the trainable objects, which decide the sizes and the overlap of the tiles."""
    return summarize_object_sizes(np.concatenate([sample.boxes[~sample.difficult] for sample in dataset.samples]))


def tile_dataset(dataset: Dataset, tiles: bool | int | None, object_sizes: Sequence[float] | None = None) -> Dataset:
    """The data set with each image replaced by the tiles that the trained model will search.

    `tiles` is the model's tile size, False for no tiles, or None for tiles on long images only.
    """
    samples: list[Sample] = []
    for sample in dataset.samples:
        regions = plan_search(sample.size, tiles, tiles or None, object_sizes)
        if not regions:
            samples.append(sample)
            continue
        tile_samples = [create_tile_sample(sample, region) for region in regions]
        empty_tiles = [tile for tile in tile_samples if not tile.has_trainable_objects]
        samples += [tile for tile in tile_samples if tile.has_trainable_objects]
        samples += sorted(empty_tiles, key=lambda tile: tile.digest)[:MAX_EMPTY_TILES]
    return replace(dataset, samples=samples)
