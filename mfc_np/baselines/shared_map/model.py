"""The shared map: one pass of the trunk, and its last two maps concatenated and projected to fewer channels."""

from dataclasses import dataclass

from mfc_np.arrays import Array, Arrays
from mfc_np.backbones import Architecture, Trunk, fast
from mfc_np.backbones.layers import Conv, add_bias_shapes, get_kernel_shapes
from mfc_np.baselines.common.base import MAX_CHANNELS, Baseline, reject_dense_backbone
from mfc_np.baselines.shared_map.fine_tuning import get_last_block
from mfc_np.data.images import ImageSource, Size
from mfc_np.defaults import IMAGE_SIZE_RANGE
from mfc_np.detector import Options
from mfc_np.errors import MfcError
from mfc_np.features.cache import FeatureCache, render_levels
from mfc_np.features.levels import Level, plan_level, plan_single_pass
from mfc_np.features.projection import project
from mfc_np.runtime import validation
from mfc_np.runtime.parallel import lock_device

IMAGE_SIZE = 448
"""The default `image_size`."""


@dataclass(frozen=True)
class Settings:
    """The sizes of a detector with a shared map. They are stored in its file."""

    scale: float = 3.2
    """On a convolutional backbone, the image's longer side is this many times the backbone's input size."""
    projection: int = 128
    """The channels of the shared map."""
    hidden: int = 512
    """The width of the heads' first hidden layer."""
    fine_tuned: bool = False
    """Whether the model stores fine-tuned weights for the trunk's last block."""
    image_size: int | None = None
    """On a one-pass backbone, the length of the image's longer side, in pixels."""

    def __post_init__(self) -> None:
        validation.validate_float("scale", self.scale, 0.5, 16)
        validation.validate_integer("projection", self.projection, 1, MAX_CHANNELS)
        validation.validate_integer("hidden", self.hidden, 2, MAX_CHANNELS)
        validation.validate_choice("fine_tuned", self.fine_tuned, (True, False))
        validation.validate_integer("image_size", self.image_size, *IMAGE_SIZE_RANGE, optional=True)

    def check_backbone(self, backbone: Architecture) -> None:
        """Raise `MfcError` if `backbone` does not support these settings."""
        reject_dense_backbone(backbone)
        validation.validate_integer("projection", self.projection, 1, backbone.fine_channels)
        backbone.validate_image_size(self.image_size)
        if self.image_size is not None and not backbone.one_pass:
            raise MfcError(
                f"image_size is for a one-pass backbone such as dinov2, and has no effect on {backbone.name}"
            )
        if self.fine_tuned:
            get_last_block(backbone)


def to_cells(boxes: Array, level: Level, backbone: Architecture) -> Array:
    """Convert (N, 4) `boxes` from image pixels to cells of the shared map."""
    return (level.to_canvas(boxes) - backbone.extra / 2) / backbone.fine_stride


def from_cells(boxes: Array, level: Level, backbone: Architecture) -> Array:
    """Convert (N, 4) `boxes` from cells of the shared map to image pixels."""
    return level.to_image(boxes * backbone.fine_stride + backbone.extra / 2)


class SharedMap(Baseline):
    """A subclass implements `build_layers` for its heads, and `candidates`."""

    settings_type = Settings
    trunk: Trunk
    settings: Settings

    @classmethod
    def build_layers(cls, settings: Settings, class_count: int) -> tuple[Conv, ...]:
        """Return the layers of all the heads."""
        raise NotImplementedError

    @classmethod
    def get_initial_biases(cls, class_count: int) -> Arrays:
        """Return the biases whose initial value is not zero."""
        return {}

    @classmethod
    def get_weight_shapes(
        cls, backbone: Architecture, settings: Settings, class_count: int
    ) -> dict[str, tuple[int, ...]]:
        settings.check_backbone(backbone)
        tuned_shapes = get_kernel_shapes(get_last_block(backbone)) if settings.fine_tuned else {}
        projection = {"projection": (backbone.fine_channels, settings.projection)}
        heads = get_kernel_shapes(cls.build_layers(settings, class_count))
        return add_bias_shapes(tuned_shapes | projection | heads)

    def plan(self, size: Size, image_size: int | None = None) -> Level:
        """Return the single level for an image of `size`. `image_size` overrides the setting of that name."""
        backbone = self.trunk.architecture
        if backbone.one_pass:
            return plan_single_pass(size, backbone, image_size or self.settings.image_size or IMAGE_SIZE)
        return plan_level(size, backbone, self.settings.scale)

    def get_min_decode_size(self, options: Options) -> int:
        return max(self.plan((1, 1), options.image_size).resized)

    def convolve(self, image: ImageSource, level: Level, cache: bool = False) -> Array:
        """Return the (1, rows, columns, projection) shared map, on the device. A fine-tuned one is never cached."""
        backbone = self.trunk.architecture
        if cache and not self.settings.fine_tuned:
            (maps,) = FeatureCache(self.trunk, passthrough=True).get_maps(image, [level])
        else:
            (canvas,) = render_levels(image, [level], backbone.mean_color)
            with lock_device(self.xp):
                (maps,) = self.trunk([canvas[None]], with_passthrough=True, tuned_weights=self._get_tuned_weights())
        with lock_device(self.xp):
            return project(backbone.to_fine_map(maps), self.weights.on_device)

    def _get_tuned_weights(self) -> Arrays | None:
        """Return the fine-tuned weights of the last block, prepared for the fast trunk, or None."""
        if not self.settings.fine_tuned:
            return None
        layers = get_last_block(self.trunk.architecture)
        return self.weights.get_derived(
            "last block", lambda: fast.prepare_weights(layers, dict(self.weights.on_device))
        )
