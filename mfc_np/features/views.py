"""Training images at chosen scales."""

from dataclasses import dataclass

from mfc_np.data.dataset import Sample
from mfc_np.features.levels import Level


@dataclass(frozen=True)
class View:
    """A training image at one scale."""

    sample: Sample
    level: Level
