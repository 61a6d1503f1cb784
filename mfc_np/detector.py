"""The base class of every detector: its options, reading images, batching, tiles and thresholds."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from numbers import Integral
from types import ModuleType
from typing import Any, ClassVar, overload

import numpy as np

from mfc_np import defaults
from mfc_np.arrays import Array, get_backend
from mfc_np.backbones import Architecture, Trunk
from mfc_np.data.images import DecodedImage, ImageLike, ImageSource, Size, read_photo
from mfc_np.errors import MfcError
from mfc_np.inference import tiles as tiling
from mfc_np.nn.weights import Weights
from mfc_np.result import Result, find_class_indices, parse_class_names
from mfc_np.runtime import gpu_batches, parallel
from mfc_np.runtime.text import format_count
from mfc_np.runtime.validation import validate_choice, validate_float, validate_integer

DETECTOR_SPECIFIC_OPTIONS = ("levels", "aggregate", "proposals", "image_size")

TILES_PER_THREAD = 8
"""Tiles are processed in groups of this many for each thread. Only one group's score maps are in memory."""


@dataclass(frozen=True)
class Options:
    """The options of one call. None selects the model's default."""

    levels: int | None = None
    conf: float | None = None
    classes: Sequence[str] | None = None
    aggregate: str | None = None
    proposals: int | None = None
    tiles: bool | int | None = None
    image_size: int | None = None

    def __post_init__(self) -> None:
        validate_integer("levels", self.levels, 1, defaults.MAX_LEVELS, optional=True)
        validate_float("conf", self.conf, 0, 1, optional=True)
        validate_integer("proposals", self.proposals, 1, defaults.MAX_PROPOSALS, optional=True)
        validate_integer("image_size", self.image_size, *defaults.IMAGE_SIZE_RANGE, optional=True)
        if self.aggregate is not None:
            validate_choice("aggregate", self.aggregate, defaults.AGGREGATES)
        min_size, max_size = defaults.TILE_SIZE_RANGE
        is_tile_size = isinstance(self.tiles, Integral) and min_size <= int(self.tiles) <= max_size
        if not (is_tile_size or isinstance(self.tiles, bool | None)):
            raise MfcError(f"tiles must be a bool or an integer in [{min_size}, {max_size}], got {self.tiles!r}")
        if self.classes is not None:
            object.__setattr__(self, "classes", parse_class_names(self.classes))
            if not self.classes:
                raise MfcError("classes must name at least one class, got none")


class Detector:
    """A trunk, class names, trained `weights` and a dataclass of `settings`.

    A subclass sets `detector_type` and `settings_type`, and implements `get_weight_shapes`, `get_min_decode_size` and
    `predict`.
    """

    detector_type: ClassVar[str]
    settings_type: ClassVar[type]
    is_thread_safe: ClassVar[bool] = True
    supported_options: tuple[str, ...] = ()
    """Those of `DETECTOR_SPECIFIC_OPTIONS` that have an effect on this detector."""

    @classmethod
    def get_weight_shapes(cls, backbone: Architecture, settings: Any, class_count: int) -> dict[str, tuple[int, ...]]:
        """The name and shape of each trained array."""
        raise NotImplementedError

    def predict(self, images: Sequence[ImageSource], options: Options, cache: bool = False) -> list[Result]:
        """For each image, a result with all the model's classes, before thresholding.

        It has every box that reaches its entry in `get_score_thresholds`. It may also have boxes that do not.
        """
        raise NotImplementedError

    def get_min_decode_size(self, options: Options) -> int:
        """The longer side, in pixels, of the largest resized image that `predict` uses."""
        raise NotImplementedError

    def __init__(
        self, trunk: Trunk | ModuleType, classes: Sequence[str], weights: Mapping[str, Array], settings: Any
    ) -> None:
        """A detector that has no backbone is given the array module, NumPy or CuPy, as `trunk`."""
        self.trunk: Trunk | None = trunk if isinstance(trunk, Trunk) else None
        self.classes = tuple(classes)
        self.settings = settings
        self._weights = Weights(weights, trunk.xp if isinstance(trunk, Trunk) else trunk)
        self.thresholds: dict[str, float] = {}
        """The minimum score of a reported box, by class name. A class without one gets `defaults.CONF`."""
        self.tile_size: int | None = None
        """If the model was trained on tiles, their size in pixels. Larger images are then tiled by default."""
        self.object_sizes: tuple[float, ...] | None = None
        """`tiles.summarize_object_sizes` of the training boxes. It selects the sizes and the overlap of the tiles."""
        self.training: dict[str, Any] = {}
        """How the weights were trained."""

    @property
    def xp(self) -> ModuleType:
        """The array module that the network runs on."""
        return self._weights.xp

    @property
    def weights(self) -> Weights:
        """The trained arrays. To change one, assign a new array: `model.weights[name] = array`."""
        return self._weights

    @weights.setter
    def weights(self, arrays: Mapping[str, Array]) -> None:
        self._weights = Weights(arrays, self.xp)

    def __repr__(self) -> str:
        backbone = f" on {self.trunk.architecture.name}" if self.trunk else ""
        classes = format_count(len(self.classes), "class", "classes")
        return f"<{type(self).__name__}{backbone}, {classes}, in {self.xp.__name__}>"

    @overload
    def __call__(self, image: list[ImageLike] | tuple[ImageLike, ...], *args: Any, **options: Any) -> list[Result]: ...
    @overload
    def __call__(self, image: ImageLike, *args: Any, **options: Any) -> Result: ...
    def __call__(
        self,
        image: Any,
        levels: int | None = None,
        conf: float | None = None,
        classes: Sequence[str] | None = None,
        aggregate: str | None = None,
        proposals: int | None = None,
        tiles: bool | int | None = None,
        image_size: int | None = None,
    ) -> Result | list[Result]:
        """The objects in an image file, a Pillow image or an (H, W, 3) RGB array. A list of images gives a list.

        `conf` is the minimum score of a reported box, and `classes` limits the result to some of the model's.
        """
        options = Options(levels, conf, classes, aggregate, proposals, tiles, image_size)
        self.validate_options(options)
        run_batch = partial(self._read_and_detect, options=options)
        if not isinstance(image, list | tuple):
            return run_batch([image])[0]
        if not self.is_thread_safe:
            return [run_batch([item])[0] for item in image]
        return list(gpu_batches.stream_batches(run_batch, image, self.xp, self.estimate_bytes_per_image(options)))

    def _read_and_detect(self, images: Sequence[ImageLike], options: Options) -> list[Result]:
        read = partial(self.read_image, options=options)
        decoded_images = parallel.parallel_map(read, images) if len(images) > 1 else [read(images[0])]
        results = self.detect(decoded_images, options)
        return [replace(result, image=image.pixels) for result, image in zip(results, decoded_images, strict=True)]

    def read_image(self, image: ImageLike, options: Options) -> DecodedImage:
        """Decode `image` at the resolution that `detect` needs: in full for tiles, and otherwise perhaps reduced."""
        decoded = read_photo(image, self.get_min_decode_size(options))
        is_path = isinstance(image, str | os.PathLike)
        try:
            is_tiled = bool(self.plan_tiles(decoded.size, options))
        except MfcError as error:
            raise MfcError(f"{image}: {error}" if is_path else str(error)) from None
        return read_photo(image) if is_tiled and is_path and decoded.pixels.size != decoded.size else decoded

    def detect(self, images: Sequence[ImageSource], options: Options, cache: bool = False) -> list[Result]:
        """For each image, `predict`, on tiles where needed, and then the thresholds. The results have no `image`.

        With `cache`, costly steps such as the trunk's maps go through the disk cache.
        """
        class_indices = self.get_class_indices(options)
        score_thresholds = self.get_score_thresholds(self.classes, options)[class_indices]
        plans = [self.plan_tiles(image.size, options) for image in images]
        untiled_images = [image for image, regions in zip(images, plans, strict=True) if not regions]
        untiled_results = iter(self.predict(untiled_images, options, cache))
        results = []
        for image, regions in zip(images, plans, strict=True):
            result = self._predict_tiles(image, regions, options, cache) if regions else next(untiled_results)
            results.append(result.select_classes(class_indices).apply_thresholds(score_thresholds))
        return results

    def plan_tiles(self, size: Size, options: Options) -> list[tiling.Region]:
        """The tiles that `detect` searches in an image of `size`. The list is empty if it searches the image whole."""
        return tiling.plan_search(size, options.tiles, self.tile_size, self.object_sizes)

    def _predict_tiles(
        self, image: ImageSource, regions: Sequence[tiling.Region], options: Options, cache: bool
    ) -> Result:
        decoded = image.read()
        decoded.pixels.load()
        batches = self.split_into_batches([tiling.Tile(decoded, region) for region in regions], options)
        run_batch = partial(self.predict, options=options, cache=cache)
        groups = batched(batches, self._choose_tile_group_size(options))
        batch_results = chain.from_iterable(parallel.parallel_map(run_batch, group) for group in groups)
        tile_results = zip(regions, chain.from_iterable(batch_results), strict=True)
        return tiling.merge_tile_results(tile_results, image.size, self.get_score_thresholds(self.classes, options))

    def _choose_tile_group_size(self, options: Options) -> int:
        """The batches of tiles for one `parallel_map`: few, if the memory cannot hold one for each thread."""
        if not self.is_thread_safe:
            return 1
        concurrency = parallel.get_max_concurrency(self.estimate_bytes_per_image(options))
        is_memory_bound = concurrency < parallel.get_thread_count()
        return get_backend(self.xp).count_shards(concurrency if is_memory_bound else TILES_PER_THREAD * concurrency)

    def estimate_bytes_per_image(self, options: Options) -> int:
        """An upper estimate of the memory that `predict` needs for one image."""
        pixel_count = self.get_min_decode_size(options) ** 2
        if self.trunk is None:
            return 200 * pixel_count
        return self.trunk.estimate_peak_bytes(pixel_count)

    def split_into_batches[Item](self, items: Sequence[Item], options: Options) -> list[Sequence[Item]]:
        """Images in the batches that `detect` should get: one image on the CPU, and as many as fit on a GPU."""
        return list(batched(items, gpu_batches.choose_batch_size(self.xp, self.estimate_bytes_per_image(options))))

    def validate_options(self, options: Options) -> None:
        """Raise `MfcError` for unknown classes, options that would have no effect, and invalid attributes."""
        self.get_class_indices(options)
        if options.image_size is not None and self.trunk and not self.trunk.architecture.one_pass:
            backbone = self.trunk.architecture.name
            raise MfcError(f"image_size needs a one-pass backbone such as dinov2; this model is on {backbone}")
        if self.trunk:
            self.trunk.architecture.validate_image_size(options.image_size)
        for name in DETECTOR_SPECIFIC_OPTIONS:
            if getattr(options, name) is not None and name not in self.supported_options:
                raise MfcError(f"detector {self.detector_type!r} does not support {name}")
        validate_thresholds(self.thresholds, self.classes)
        tiling.validate_tile_settings(self.tile_size, self.object_sizes)

    def get_score_thresholds(self, classes: Sequence[str], options: Options) -> Array:
        """The (K,) minimum scores of the reported boxes of `classes`."""
        if options.conf is not None:
            return np.full(len(classes), options.conf)
        return np.array([self.thresholds.get(name, defaults.CONF) for name in classes])

    def get_class_indices(self, options: Options) -> list[int]:
        """The sorted indices of `options.classes` among the model's classes."""
        if options.classes is None:
            return list(range(len(self.classes)))
        return find_class_indices(options.classes, self.classes)


def validate_thresholds(thresholds: Mapping[str, float], classes: Sequence[str]) -> None:
    """Raise `MfcError` unless each key of `thresholds` is one of `classes`, and each value is in [0, 1]."""
    for name, threshold in thresholds.items():
        if name not in classes:
            raise MfcError(f"a class in thresholds must be one of {', '.join(classes)}, got {name!r}")
        validate_float(f"the threshold of {name!r}", threshold, 0, 1)
