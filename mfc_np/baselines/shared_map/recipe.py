"""The hyperparameters for training a detector with a shared map."""

from dataclasses import dataclass

from mfc_np.backbones import Architecture
from mfc_np.baselines.shared_map.model import Settings
from mfc_np.errors import MfcError
from mfc_np.runtime.validation import validate_choice
from mfc_np.training.recipe import convert_numpy_fields, extract_settings, validate_optimizer_fields


@dataclass(frozen=True)
class Recipe:
    """The first four fields are those of the model's `Settings`."""

    scale: float = Settings.scale
    projection: int = Settings.projection
    hidden: int = Settings.hidden
    image_size: int | None = None
    fine_tune: bool = False
    """Train the trunk's last block too. No features can then be cached."""
    epochs: float | None = None
    steps: int | None = None
    """The length of training, in place of `epochs`."""
    default_epochs: float = 2
    """The length without `epochs` and `steps`, raised to a minimum on small data."""
    optimizer: str = "adamw"
    rate: float = 1e-3
    """The peak learning rate."""
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        convert_numpy_fields(self)
        validate_choice("fine_tune", self.fine_tune, (True, False))
        validate_optimizer_fields(self)
        _ = self.settings  # validates the other fields

    @property
    def settings(self) -> Settings:
        """The fields that the model stores."""
        return extract_settings(self, Settings, fine_tuned=self.fine_tune)

    def check_backbone(self, backbone: Architecture) -> None:
        """Raise an error if the recipe cannot work on this backbone."""
        self.settings.check_backbone(backbone)
        if backbone.one_pass and self.scale != type(self).scale:
            raise MfcError(f"scale={self.scale!r} has no effect on {backbone.name}; use image_size")
