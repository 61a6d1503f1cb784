"""A trunk's feature maps for an image, computed now or kept on disk.

The trunk is most of the cost of training. It is frozen, so it needs to run only once for each level.
"""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import astuple, dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np

from mfc_np.arrays import Array, download
from mfc_np.backbones import Trunk
from mfc_np.data.images import ImageSource
from mfc_np.features import disk
from mfc_np.features.fast.float16 import as_float32
from mfc_np.features.fast.levels import render_canvases
from mfc_np.features.levels import Level
from mfc_np.features.views import View
from mfc_np.runtime import storage
from mfc_np.runtime.parallel import lock_device
from mfc_np.runtime.progress import map_with_progress

MIN_DECODE_SIZE = 900
"""Cached maps come from an image that was decoded for at least this size, whichever levels were asked for."""

type CacheJob = tuple[ImageSource, Sequence[Level]]


def render_levels(
    image_source: ImageSource,
    levels: Sequence[Level],
    padding_color: tuple[int, ...],
    min_decode_size: int = 0,
    use_pillow: bool = False,
) -> list[Array]:
    """`render_canvases`, after the image is decoded at the size that its largest level needs."""
    image = image_source.read(max(min_decode_size, *(max(level.resized) for level in levels))).pixels
    return render_canvases(image, levels, padding_color, use_pillow)


@dataclass(frozen=True)
class FeatureCache:
    """The maps of one trunk, with or without the passthrough, as one float16 file for each image and level."""

    trunk: Trunk
    passthrough: bool
    root: Path = field(default_factory=disk.get_features_directory)
    trunk_digest: str = field(init=False)
    """The trunk's digest when this object was created. Create another after you change the trunk."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "trunk_digest", self.trunk.digest)

    def get_path(self, image_source: ImageSource, level: Level) -> Path:
        """The file for one map."""
        inputs = (self.trunk_digest, self.passthrough, image_source.digest, astuple(level))
        return disk.get_cache_path(self.trunk.architecture.name, inputs, self.root)

    def find_missing_levels(self, job: CacheJob) -> CacheJob:
        """The image, with those of its levels whose maps are absent or damaged."""
        image_source, levels = job
        return image_source, [
            level for level in levels if not disk.has_valid_checksum(self.get_path(image_source, level))
        ]

    def cache_image(self, job: CacheJob) -> None:
        """Compute and store one image's maps."""
        image_source, levels = job
        canvases = render_levels(image_source, levels, self.trunk.architecture.mean_color, MIN_DECODE_SIZE)
        with lock_device(self.trunk.xp):
            maps = download(self.trunk([canvas[None] for canvas in canvases], self.passthrough))
        for level, feature_map in zip(levels, maps, strict=True):
            disk.write_array(self.get_path(image_source, level), feature_map[0].astype(np.float16))

    def cache_views(self, views: Sequence[View], executor: Executor | None = None) -> None:
        """Compute the maps that the views lack, after checking that they fit on the disk."""
        by_image = groupby(views, key=lambda view: view.sample)
        jobs: list[CacheJob] = [
            (sample, list(dict.fromkeys(view.level for view in image_views))) for sample, image_views in by_image
        ]
        jobs = [job for job in map_with_progress(self.find_missing_levels, jobs, "checking the cache") if job[1]]
        if not jobs:
            return
        backbone = self.trunk.architecture
        cell_count = sum(math.prod(level.map_size(backbone)) for _, levels in jobs for level in levels)
        storage.check_disk_space(
            self.root, 2 * cell_count * backbone.count_channels(self.passthrough), "the cached features"
        )
        max_pixel_count = max(math.prod(level.canvas) for _, levels in jobs for level in levels)
        bytes_per_job = backbone.estimate_peak_bytes(max_pixel_count, on_gpu=False)
        deque(map_with_progress(self.cache_image, jobs, "caching features", executor, bytes_per_job), maxlen=0)

    def read_map(self, image_source: ImageSource, level: Level) -> Array:
        """A stored (rows, columns, C) map, as float16 on the host."""
        return disk.read_array(self.get_path(image_source, level))

    def load_map(self, image_source: ImageSource, level: Level) -> Array:
        """A stored map as the trunk would give it: (1, rows, columns, C) float32, on the trunk's device."""
        with lock_device(self.trunk.xp):
            return as_float32(self.read_map(image_source, level)[None], self.trunk.xp)

    def get_maps(self, image_source: ImageSource, levels: Sequence[Level]) -> list[Array]:
        """`load_map` for each level, after computing any map that is missing."""
        job = self.find_missing_levels((image_source, levels))
        if job[1]:
            self.cache_image(job)
        return [self.load_map(image_source, level) for level in levels]
