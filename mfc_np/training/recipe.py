"""What the recipes of all the detectors share: the optimizer's fields, and the conversion to the model's settings."""

import math
from dataclasses import fields
from typing import Any

import numpy as np

from mfc_np.errors import MfcError
from mfc_np.runtime import validation


def extract_settings[Settings](recipe: Any, settings_class: type[Settings], **overrides: object) -> Settings:
    """The settings that a model file stores: each field of `settings_class` that is not None in `recipe`."""
    names = [field.name for field in fields(settings_class)]  # type: ignore[arg-type]
    values = {name: getattr(recipe, name, None) for name in names} | overrides
    return settings_class(**{name: value for name, value in values.items() if value is not None})


def convert_numpy_fields(recipe: Any) -> None:
    """Replace each NumPy scalar in a frozen dataclass by the equal Python value, which JSON can store."""
    for field in fields(recipe):
        value = getattr(recipe, field.name)
        if isinstance(value, np.generic):
            object.__setattr__(recipe, field.name, value.item())


def validate_optimizer_fields(recipe: Any, optional: bool = False) -> None:
    """Validate the fields that `TrainingLoop` and `count_steps` read. With `optional`, the two rates may be None."""
    validation.validate_choice("optimizer", recipe.optimizer, ("adamw", "sgd"))
    validation.validate_float("rate", recipe.rate, 1e-9, 100, optional)
    validation.validate_float("weight_decay", recipe.weight_decay, 0, 100, optional)
    validation.validate_float("epochs", recipe.epochs, 0.001, 10**6, optional=True)
    validation.validate_float("default_epochs", recipe.default_epochs, 0.001, 10**6, optional=True)
    validation.validate_integer("steps", recipe.steps, 1, 10**8, optional=True)
    if recipe.epochs is not None and recipe.steps is not None:
        raise MfcError(f"epochs={recipe.epochs} and steps={recipe.steps} exclude each other; set one to None")


def validate_seed(seed: int) -> None:
    """Validate a training seed."""
    validation.validate_integer("seed", seed, 0, 2**64)


def count_steps(recipe: Any, steps_per_epoch: float, min_default_steps: int) -> int:
    """The recipe's `steps`, or its `epochs` in steps, or else its `default_epochs` and at least `min_default_steps`."""
    if recipe.steps is not None:
        return int(recipe.steps)
    if recipe.epochs is not None:
        return math.ceil(recipe.epochs * steps_per_epoch)
    return max(min_default_steps, round((recipe.default_epochs or 0) * steps_per_epoch))
