"""The MultiFC detector. It gives the result of `plain.localize`, with the fast forms of the stages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mfc_np.arrays import Array, download
from mfc_np.backbones import Architecture, Trunk
from mfc_np.data.images import ImageLike, ImageSource, Size
from mfc_np.detector import Detector, Options
from mfc_np.features.cache import FeatureCache, render_levels
from mfc_np.features.levels import Level
from mfc_np.multifc import plain, refinement
from mfc_np.multifc.context import context_logits
from mfc_np.multifc.explain import explain
from mfc_np.multifc.explanation import Explanation
from mfc_np.multifc.fast import heads
from mfc_np.multifc.fast.stages import FAST_STAGES, get_windows
from mfc_np.multifc.plain import HeadOutputs
from mfc_np.multifc.plain_detector import PlainDetector
from mfc_np.multifc.pyramid import feature_pyramid, plan_dense_pyramid, plan_pyramid, trunk_levels
from mfc_np.multifc.settings import Settings
from mfc_np.multifc.stages import Stage, Stages
from mfc_np.multifc.windows import Shape, Windows
from mfc_np.nn.weights import Weights
from mfc_np.result import Result
from mfc_np.runtime import gpu_batches
from mfc_np.runtime.parallel import lock_device, parallel_map, single_threaded_blas

type WeightShapes = dict[str, tuple[int, ...]]


class MultiFC(Detector):
    """Call it with an image to get a `Result`. `weights` are the trained arrays; the trunk has the frozen ones."""

    detector_type = "multifc"
    settings_type = Settings
    supported_options: tuple[str, ...] = ("levels", "aggregate", "image_size")
    trunk: Trunk
    settings: Settings

    @staticmethod
    def get_output_width(settings: Settings, class_count: int) -> int:
        """fcB's width: the classes, the background and the box offsets."""
        return class_count + 1 + 4 * settings.regress

    @classmethod
    def get_weight_shapes(cls, backbone: Architecture, settings: Settings, class_count: int) -> WeightShapes:
        settings.validate_backbone(backbone)
        trunk_channels = backbone.count_channels(settings.uses_passthrough)
        blob_channels = settings.projection if settings.uses_projection else trunk_channels

        def get_head_shapes(blob: int, expert_count: int) -> WeightShapes:
            layers: WeightShapes = {}
            if not settings.transfer_fc:
                layers["fc6"] = blob * blob * blob_channels, settings.fc6
                if settings.fc7:
                    layers["fc7"] = settings.fc6, settings.fc7
            neck_width = backbone.fc_widths[1] if settings.transfer_fc else settings.fc7 or settings.fc6
            layers["fcA"] = expert_count, neck_width, settings.fc_a
            layers["fcB"] = expert_count, settings.fc_a, cls.get_output_width(settings, class_count)
            return layers

        layers: WeightShapes = {"projection": (trunk_channels, blob_channels)} if settings.uses_projection else {}
        layers |= get_head_shapes(backbone.blob, settings.expert_count)
        if settings.refine:
            refiner_layers = get_head_shapes(refinement.BLOB_SIZE, 1)
            if not backbone.one_pass:
                refiner_layers["projection"] = backbone.fine_channels, blob_channels
            layers |= {refinement.WEIGHT_PREFIX + name: shape for name, shape in refiner_layers.items()}
        if settings.context:
            layers["context"] = trunk_channels, class_count
        biases = {f"{name}/bias": (*shape[:-2], shape[-1]) for name, shape in layers.items()}
        return {f"{name}/weight": shape for name, shape in layers.items()} | biases

    def __init__(self, trunk: Trunk, classes: Sequence[str], weights: Mapping[str, Array], settings: Settings) -> None:
        super().__init__(trunk, classes, weights, settings)

    def plain(self, **stages: Stage) -> Detector:
        """This model as a detector that runs `multifc.plain.localize`, on one thread.

        Each keyword replaces a stage with your own function: `model.plain(conv2d=my_conv2d)`.
        """
        return PlainDetector(self, stages)

    def explain(self, image: ImageLike, index: int = 0, **options: Any) -> Explanation:
        """Why `self(image, **options)` has its box at `index`: its voters, score, blob and saliency."""
        return explain(self, image, index, Options(**options))

    @property
    def neck_weights(self) -> Weights:
        """The weights that hold fc6 and fc7: the trunk's or the model's."""
        return self.trunk.weights if self.settings.transfer_fc else self.weights

    @property
    def window_shapes(self) -> Sequence[Shape]:
        """The (height, width) of each window shape."""
        return self.settings.window_shapes(self.trunk.architecture)

    def plan_levels(self, size: Size, options: Options) -> list[Level]:
        """The pyramid's levels for an image of this size."""
        backbone, level_count = self.trunk.architecture, options.levels or self.settings.levels
        if backbone.dense:
            return plan_dense_pyramid(size, backbone, level_count, options.image_size or self.settings.image_size)
        return plan_pyramid(size, backbone, level_count, self.settings.square)

    def get_trunk_levels(self, levels: Sequence[Level], image_size: int | None = None) -> Sequence[Level]:
        """The levels that go through the trunk. `image_size` overrides the setting of that name."""
        return trunk_levels(levels, self.trunk.architecture, image_size or self.settings.image_size)

    def windows(self, levels: Sequence[Level]) -> Windows:
        """The windows that `score_images` scores, in its order."""
        backbone = self.trunk.architecture
        map_sizes = tuple(level.map_size(backbone) for level in levels)
        return get_windows(map_sizes, backbone.blob, tuple(self.window_shapes))

    def get_min_decode_size(self, options: Options) -> int:
        return max(self.get_trunk_levels(self.plan_levels((1, 1), options), options.image_size)[-1].resized)

    def estimate_bytes_per_image(self, options: Options) -> int:
        rows, columns = self.plan_levels((1, 1), options)[-1].map_size(self.trunk.architecture)
        window_count = 4 * rows * columns * max(9, len(self.window_shapes)) // 3  # the other levels add a third
        neck_width = self.weights.on_device["fcA/weight"].shape[1]
        return super().estimate_bytes_per_image(options) + 4 * window_count * (3 * neck_width + 8 * len(self.classes))

    def predict(self, images: Sequence[ImageSource], options: Options, cache: bool = False) -> list[Result]:
        pyramids = [self.plan_levels(image.size, options) for image in images]
        head_outputs = self.run_network(images, pyramids, options, cache)
        # Post-processing is many short NumPy calls. More threads would only contend for the GIL.
        return [self.postprocess(head, levels, options) for head, levels in zip(head_outputs, pyramids, strict=True)]

    def run_network(
        self, images: Sequence[ImageSource], pyramids: Sequence[Sequence[Level]], options: Options, cache: bool = False
    ) -> list[HeadOutputs]:
        """Each image's `HeadOutputs` on its levels. Images whose maps have the same geometry form one batch."""
        backbone, uses_passthrough = self.trunk.architecture, self.settings.uses_passthrough
        input_levels = [self.get_trunk_levels(levels, options.image_size) for levels in pyramids]
        if cache:
            get_maps = FeatureCache(self.trunk, uses_passthrough).get_maps
            with lock_device(self.xp):
                maps_by_image = map(get_maps, images, input_levels)
                return [self.score_images(*pair)[0] for pair in zip(maps_by_image, pyramids, strict=True)]

        def render_image(index: int) -> list[Array]:
            return render_levels(images[index], input_levels[index], backbone.mean_color, use_pillow=len(images) > 1)

        canvases = parallel_map(render_image, range(len(images)))
        groups = defaultdict(list)
        for index, levels in enumerate(pyramids):
            resampled_sizes = [level.resized for level in levels] if backbone.one_pass else []
            groups[(*(level.canvas for level in input_levels[index]), *resampled_sizes)].append(index)

        def score_batch(indices: list[int]) -> list[HeadOutputs]:
            stacks = [np.stack(level) for level in zip(*(canvases[index] for index in indices), strict=True)]
            return self.score_images(self.trunk(stacks, uses_passthrough), pyramids[indices[0]])

        head_outputs: dict[int, HeadOutputs] = {}
        for indices in groups.values():
            head_outputs.update(zip(indices, gpu_batches.map_in_batches(score_batch, indices, self.xp), strict=True))
        return [head_outputs[index] for index in range(len(images))]

    @single_threaded_blas()
    def score_images(self, trunk_maps: Sequence[Array], levels: Sequence[Level]) -> list[HeadOutputs]:
        """What the heads give for each of N images, from the trunk's (N, rows, columns, C) maps."""
        settings, weights, backbone = self.settings, self.weights.on_device, self.trunk.architecture
        projected = [heads.project(x, weights) for x in trunk_maps] if settings.uses_projection else trunk_maps
        maps = feature_pyramid(projected[0], levels, backbone) if backbone.one_pass else projected
        device_arrays = [self.run_experts(self.run_neck(maps), maps)]
        if settings.context:
            device_arrays.append(context_logits(trunk_maps, weights))
        refinement_maps: Sequence[Array] = ()
        if settings.refine and backbone.one_pass:
            refinement_maps = projected
        elif settings.refine:
            refinement_maps = [heads.project_fine_map(x, refinement.get_refiner_weights(weights)) for x in trunk_maps]
        outputs, *context = download(device_arrays)
        return [
            HeadOutputs(outputs[i], context[0][i] if context else None, [x[i] for x in refinement_maps])
            for i in range(len(outputs))
        ]

    def run_neck(self, maps: Sequence[Array]) -> Array:
        """The neck's (windows * N, width) output for each level's (N, rows, columns, C) map, after any projection."""
        return heads.neck(maps, self.neck_weights, self.trunk.architecture.blob, self.window_shapes)

    def run_experts(self, features: Array, maps: Sequence[Array]) -> Array:
        """fcB's (N, windows, outputs), from the `features` that `run_neck` gives for these maps."""
        batch_size = len(maps[0])
        counts = [batch_size * count for count in heads.count_windows_by_shape(maps, self.window_shapes)]
        outputs = heads.experts(features, counts, self.weights)
        return outputs.reshape(-1, batch_size, outputs.shape[1]).transpose(1, 0, 2)

    @single_threaded_blas()
    def postprocess(self, head: HeadOutputs, levels: Sequence[Level], options: Options) -> Result:
        """One image's boxes, class scores and points: `plain.postprocess` with the fast stages."""
        head = replace(head, outputs=np.asfortranarray(head.outputs))  # NumPy is slow along short contiguous rows
        stages = Stages(self.trunk.architecture, FAST_STAGES)
        return plain.postprocess(head, self.windows(levels), levels, self, options, stages)
