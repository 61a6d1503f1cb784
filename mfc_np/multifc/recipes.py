"""Every hyperparameter of MultiFC's training, and the named recipes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from mfc_np import defaults
from mfc_np.backbones import Architecture
from mfc_np.errors import MfcError
from mfc_np.multifc.labels import LABEL_FUNCTIONS
from mfc_np.multifc.settings import Settings
from mfc_np.runtime.validation import validate_choice, validate_float, validate_integer
from mfc_np.training.recipe import convert_numpy_fields, extract_settings, validate_optimizer_fields

WEIGHT_DECAY = 0.1
FALLBACK_VALUES: dict[str, Any] = {
    "labels": "iou",
    "passthrough_weight": 0.4,
    "rate": 1.5e-3,
    "weight_decay": WEIGHT_DECAY,
}
"""For the fields that neither the user nor the configuration from the data has set."""

SCALES = (1, 1.3, 1.6, 2, 2.4, 2.8, 3.2, 3.6, 4)
"""The paper's training scales, which suit three levels."""


@dataclass(frozen=True)
class Recipe(Settings):
    """The model's settings, and how it is trained. The defaults are ours; `PAPER` is the paper's.

    Training chooses each field that is None from the data and the backbone (see `training.auto_config`).
    """

    levels: int | None = None  # type: ignore[assignment]
    projection: int | None = None  # type: ignore[assignment]
    fc6: int | None = None  # type: ignore[assignment]
    fc_a: int | None = None  # type: ignore[assignment]
    refine: bool | None = None  # type: ignore[assignment]
    tiles: bool | int | None = None
    """Train on tiles: True, False, or the tile size in pixels."""

    shared_until: float = 0.75
    """For this fraction of the steps, one expert trains on the windows of all the shapes. Then it is copied."""
    passthrough_weight: float | None = None
    """The scale of the passthrough's values relative to the final map's, after standardization. Usually 0.4."""
    labels: str | None = None
    """The rule that labels the windows: "iou", "paper" or "center". Usually "iou", and "center" in dense training."""
    orientations: int | None = None
    """In dense training, how many of its eight flips and rotations each image gets. With 1 it is only seen upright."""
    scales: int | None = None
    """How many of the paper's nine scales each image gets. The default is three."""
    largest_scale: float | None = None
    """The largest of the nine scales to use. The default depends on `levels`."""
    thrifty: bool = True
    """Subsample the scales: add mirrored copies at the small ones, and omit most large ones that no object needs."""
    background_rate: float = 0.1
    """With a frozen neck, the fraction of the background windows that is kept: the paper's r."""
    mine_at: float | None = None
    """After this fraction of the steps, mine hard negatives in the training images. It needs a trainable neck."""
    neck_epochs: float = 0
    """If not 0, first train fc6 and fc7 for this many epochs. Then freeze them, and train new experts on them."""

    optimizer: str = "adamw"
    rate: float | None = None
    """The peak learning rate. Usually 0.0015, and higher in dense training."""
    weight_decay: float | None = None
    """Usually 0.1, and higher in dense training."""
    dropout: float = 0.2
    epochs: float | None = None
    steps: int | None = None
    """The length of training, in place of `epochs`."""
    default_epochs: float | None = None
    """The length without `epochs` and `steps`, raised to a minimum on small data. If None, the object count decides."""

    def __post_init__(self) -> None:
        convert_numpy_fields(self)
        self._validate_fields(optional=True)
        validate_optimizer_fields(self, optional=True)
        validate_choice("labels", self.labels, (*LABEL_FUNCTIONS, None))
        validate_integer("orientations", self.orientations, 1, 8, optional=True)
        validate_choice("thrifty", self.thrifty, (True, False))
        validate_integer("scales", self.scales, 1, 9, optional=True)
        validate_float("largest_scale", self.largest_scale, 1, 4, optional=True)
        validate_float("neck_epochs", self.neck_epochs, 0, 10**6)
        validate_float("mine_at", self.mine_at, 0, 0.99, optional=True)
        validate_float("shared_until", self.shared_until, 0, 1)
        validate_float("background_rate", self.background_rate, 0, 1)
        validate_float("passthrough_weight", self.passthrough_weight, 0.001, 1000, optional=True)
        validate_float("dropout", self.dropout, 0, 0.95)
        if not isinstance(self.tiles, bool):
            validate_integer("tiles, if it is not a bool,", self.tiles, *defaults.TILE_SIZE_RANGE, optional=True)

        if self.transfer_fc:
            self.require_defaults(["projection", "fc6", "fc7", "neck_epochs"], "with transfer_fc=True")
        if not self.uses_passthrough:
            self.require_defaults(["passthrough_weight"], "without a passthrough")
        if self.frozen_neck:
            self.require_defaults(["mine_at"], "with a frozen neck")
        else:
            self.require_defaults(["background_rate"], "unless the neck is frozen, as in the paper's recipe")

    def check_backbone(self, backbone: Architecture) -> None:
        """Raise an error if the recipe cannot work on this backbone, for any data."""
        self.settings.validate_backbone(backbone)
        name, max_scale = backbone.name, self.largest_scale
        if backbone.one_pass:
            condition = f"on {name}, which runs once for all the scales; use a convolutional backbone (resnet18)"
            self.require_defaults(["scales", "largest_scale", "thrifty", "neck_epochs"], condition)
        if max_scale and (self.scales or 1) > (scale_count := sum(scale <= max_scale for scale in SCALES)):
            raise MfcError(f"scales must be at most {scale_count} with largest_scale={max_scale}, got {self.scales}")
        if backbone.dense:
            self.require_defaults(["mine_at"], f"on {name}, where each step scores every window of its crops")
        else:
            self.require_defaults(["orientations"], f"on {name}; use the backbone resnet18-stride8")

    def require_defaults(self, names: Iterable[str], condition: str) -> None:
        """Raise an error if any of these fields, which have no effect under `condition`, differs from its default."""
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise MfcError(f"{name}={getattr(self, name)!r} has no effect {condition}")

    def fill_defaults(self, **values: Any) -> Self:
        """A copy in which each field that is None has its value from `values`, or else from `FALLBACK_VALUES`."""
        values = FALLBACK_VALUES | values
        if not self.uses_passthrough:
            del values["passthrough_weight"]
        return replace(self, **{name: value for name, value in values.items() if getattr(self, name) is None})

    @property
    def frozen_neck(self) -> bool:
        """Whether the neck is frozen while the experts train."""
        return self.transfer_fc or self.neck_epochs > 0

    @property
    def settings(self) -> Settings:
        """The fields that the model stores. A field that is still None gets the default of `Settings`."""
        return extract_settings(self, Settings)


DEFAULT = Recipe()

PAPER = Recipe(
    transfer_fc=True,
    fc_a=2048,
    shared_until=0,
    regress=False,
    context=False,
    square=True,
    aggregate="mean",
    levels=3,
    tiles=False,
    labels="paper",
    scales=9,
    thrifty=False,
    # The paper does not state the remaining values.
    optimizer="sgd",
    rate=1e-2,
    weight_decay=5e-4,
    dropout=0.5,
    default_epochs=10,
)

PAPER_NARROW = replace(
    PAPER,
    transfer_fc=False,
    projection=0,
    passthrough=False,
    fc6=256,
    fc7=256,
    fc_a=128,
    neck_epochs=2,
    rate=3e-2,
    dropout=0.2,
    default_epochs=0.5,
)
"""The paper's recipe without a pretrained fc6 and fc7: narrower ones are trained first, and then frozen."""

RECIPES = {"default": DEFAULT, "paper": PAPER, "paper-narrow": PAPER_NARROW}
