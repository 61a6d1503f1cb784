"""Defaults and limits that the commands' help needs too. It imports nothing, so that `--help` is instant."""

MODEL = "resnet18"
"""The pretrained model that `localize`, `evaluate` and `load` use."""

TRAINING_BACKBONE = "dinov2"
"""The backbone that `train` uses with MultiFC's default recipe."""

AGGREGATES = ("sum", "mean")

CONF = 0.5
"""The score threshold of a class that is not in the model's `thresholds`."""

MAX_LEVELS = 6
"""Each level has four times the pixels of the previous one; the sixth is over 6,000 pixels wide."""

MAX_PROPOSALS = 5000

IMAGE_SIZE_RANGE = 84, 2800
"""The minimum and maximum longer side, in pixels, of the input of a one-pass backbone."""

TILE_SIZE_RANGE = 32, 100_000
"""The minimum and maximum tile size, in pixels."""
