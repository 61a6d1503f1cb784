"""The sizes of a MultiFC's layers and how they are used. They are stored in its file."""

from collections.abc import Sequence
from dataclasses import dataclass

from mfc_np.backbones import ARCHITECTURES, Architecture
from mfc_np.defaults import AGGREGATES, IMAGE_SIZE_RANGE, MAX_LEVELS
from mfc_np.detections import NMS_IOU_THRESHOLD
from mfc_np.errors import MfcError
from mfc_np.multifc.refinement import IOU_THRESHOLD_BEFORE
from mfc_np.multifc.windows import Shape, window_shapes
from mfc_np.runtime import validation

MAX_WIDTH = 16_384
MAX_WINDOW_SIZE = 32


@dataclass(frozen=True)
class Settings:
    """The defaults describe heads on an image pyramid, without a refiner."""

    transfer_fc: bool = False
    """Use the backbone's own frozen fc6 and fc7. There is then no passthrough, no projection and no learned fc6."""
    projection: int = 128
    """The channels after the projection, or 0 for no projection."""
    fc6: int = 512
    fc_a: int = 256
    experts: int | None = None
    """1 for a single expert that serves all the shapes. Otherwise there is an expert for each shape."""
    regress: bool = True
    """Predict four offsets that move each window's box onto its object."""
    context: bool = True
    """Weight the class scores and the score maps by a classifier of the whole image."""
    square: bool = False
    """Pad each level to a square, as the paper does."""
    aggregate: str = "sum"
    levels: int = 3
    shapes: Sequence[Shape] | None = None
    """The (height, width) of each window shape, in cells. None stands for the paper's nine."""
    fc7: int = 0
    """The width of a learned fc7, or 0 for none."""
    passthrough: bool = True
    """Give each cell the channels of an intermediate map of the trunk too."""
    image_size: int | None = None
    """For a one-pass backbone, the longer side of its input image, in pixels. None means 392."""
    refine: bool = False
    """Score and correct each detected box with a second head (see `refinement`)."""
    nms_iou_threshold: float | None = None
    """A value for `nms_overlap` in place of its default."""

    def __post_init__(self) -> None:
        self._validate_fields()

    def _validate_fields(self, optional: bool = False) -> None:
        """Raise an `MfcError` for an invalid value. With `optional`, the fields that training chooses may be None."""
        for name in ("transfer_fc", "regress", "context", "square", "passthrough"):
            validation.validate_choice(name, getattr(self, name), (True, False))
        validation.validate_choice("refine", self.refine, (True, False, None) if optional else (True, False))
        validation.validate_choice("aggregate", self.aggregate, AGGREGATES)
        validation.validate_integer("projection", self.projection, 0, MAX_WIDTH, optional)
        validation.validate_integer("fc6", self.fc6, 1, MAX_WIDTH, optional)
        validation.validate_integer("fc7", self.fc7, 0, MAX_WIDTH)
        validation.validate_integer("fc_a", self.fc_a, 1, MAX_WIDTH, optional)
        validation.validate_integer("levels", self.levels, 1, MAX_LEVELS, optional)
        validation.validate_integer("image_size", self.image_size, *IMAGE_SIZE_RANGE, optional=True)
        validation.validate_float("nms_iou_threshold", self.nms_iou_threshold, 0.01, 1, optional=True)
        if self.shapes is not None:
            object.__setattr__(self, "shapes", _parse_shapes(self.shapes))
        if self.experts is not None:
            validation.validate_choice("experts", self.experts, sorted({1, self.shape_count}))

    @property
    def shape_count(self) -> int:
        return 9 if self.shapes is None else len(self.shapes)

    @property
    def expert_count(self) -> int:
        return self.experts or self.shape_count

    @property
    def uses_passthrough(self) -> bool:
        return self.passthrough and not self.transfer_fc

    @property
    def uses_projection(self) -> bool:
        return self.projection != 0 and not self.transfer_fc

    @property
    def nms_overlap(self) -> float:
        """The IoU above which NMS keeps only the higher-scoring of two windows' boxes."""
        return self.nms_iou_threshold or (IOU_THRESHOLD_BEFORE if self.refine else NMS_IOU_THRESHOLD)

    def window_shapes(self, backbone: Architecture) -> Sequence[Shape]:
        """The (height, width) of each window shape."""
        return self.shapes or window_shapes(backbone.blob)

    def validate_backbone(self, backbone: Architecture) -> None:
        """Raise an `MfcError` for settings that `backbone` does not support."""
        name, blob = backbone.name, backbone.blob
        if self.transfer_fc and not backbone.fc_widths:
            alternatives = " or ".join(other.name for other in ARCHITECTURES.values() if other.fc_widths)
            raise MfcError(f"transfer_fc needs a backbone with fc6 and fc7, and {name} has none; use {alternatives}")
        if oversized_shapes := [shape for shape in self.window_shapes(backbone) if max(shape) > blob]:
            raise MfcError(
                f"shapes must fit in {name}'s blob of {blob} x {blob} cells, and {oversized_shapes[0]} does not"
            )
        if self.uses_projection:
            validation.validate_integer(
                "projection", self.projection, 1, backbone.count_channels(self.uses_passthrough)
            )
        if backbone.one_pass and not self.uses_projection:
            raise MfcError(f"projection must not be 0 on {name}: its map is projected before it is resampled")
        if not backbone.one_pass and self.image_size is not None:
            raise MfcError(f"image_size is for a one-pass backbone; on {name}, levels decides the size of the image")
        backbone.validate_image_size(self.image_size)
        if backbone.dense and (self.refine or self.square):
            raise MfcError(f"refine and square must be False on {name}, which has a window on every 8 pixels")
        if self.refine and not (self.regress and self.uses_projection):
            raise MfcError("refine=True needs regress=True, transfer_fc=False and projection > 0")
        if self.refine and not (backbone.one_pass or 2 * backbone.fine_stride == backbone.stride):
            raise MfcError(f"refine=True needs a one-pass backbone or a ConvNet, and {name} is neither")
        if self.refine and not (backbone.one_pass or self.uses_passthrough):
            raise MfcError(f"refine=True needs passthrough=True on {name}: it reads the map of stride 16")


def _parse_shapes(shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    """The shapes as a tuple of pairs of integers, after validation."""
    try:
        pairs = [(height, width) for height, width in shapes]
    except (TypeError, ValueError):
        pairs = []
    for pair in pairs:
        for cell_count in pair:
            validation.validate_integer("each height and width in shapes", cell_count, 1, MAX_WINDOW_SIZE)
    if not pairs or len(set(pairs)) < len(pairs):
        raise MfcError(f"shapes must be a list of different (height, width) pairs, got {shapes!r}")
    return tuple((int(height), int(width)) for height, width in pairs)
