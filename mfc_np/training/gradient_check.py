"""A finite-difference check of a loss function's gradient."""

from dataclasses import dataclass

import numpy as np

from mfc_np.runtime import validation
from mfc_np.training.losses import LossFunction, call_loss_function

ROW_COUNT = 12
STEP = 1e-6
TOLERANCE = 1e-5


@dataclass(frozen=True)
class GradientCheck:
    """The element of the gradient with the largest error. The check is truthy if the gradient is correct."""

    max_relative_error: float
    """That error, divided by the largest magnitude in the gradient."""
    index: tuple[int, int]
    """The element's (row, column)."""
    analytic: float
    """The value that the loss function returned."""
    numerical: float
    """The value from central differences of the loss."""

    def __bool__(self) -> bool:
        return self.max_relative_error <= TOLERANCE

    def __repr__(self) -> str:
        if self:
            return f"The gradient is correct: its largest relative error is {self.max_relative_error:.1e}."
        row, column = self.index
        return (
            f"The gradient is wrong: grad[{row}, {column}] is {self.analytic:.6g}, "
            f"but finite differences of the loss give {self.numerical:.6g}."
        )


def check_loss_gradient(
    loss_function: LossFunction, class_count: int = 3, regress: bool = True, seed: int = 0
) -> GradientCheck:
    """Compare each element of the gradient of `loss_function` with central differences of its loss, in float64.

    The random batch has the three types of target that training has: an object, the background, and a mixture.
    """
    validation.validate_integer("class_count", class_count, 1, 1000)
    rng = np.random.default_rng(seed)
    outputs = 1.5 * rng.standard_normal((ROW_COUNT, class_count + 1 + 4 * regress))
    offsets = rng.standard_normal((ROW_COUNT, 4))
    objectness = np.concatenate([np.ones(ROW_COUNT // 3), np.zeros(ROW_COUNT // 3), rng.random(ROW_COUNT // 3)])
    one_hot = np.eye(class_count)[rng.integers(class_count, size=ROW_COUNT)]
    targets = np.column_stack([objectness[:, None] * one_hot, 1 - objectness])

    def evaluate_loss(index: tuple[int, ...], delta: float) -> float:
        shifted = outputs.copy()
        shifted[index] += delta
        return float(call_loss_function(loss_function, shifted, targets.copy(), offsets.copy())[0])

    _, analytic = call_loss_function(loss_function, outputs, targets.copy(), offsets.copy())
    differences = [evaluate_loss(index, STEP) - evaluate_loss(index, -STEP) for index in np.ndindex(outputs.shape)]
    numerical = np.reshape(differences, outputs.shape) / (2 * STEP)
    errors = abs(analytic - numerical) / max(abs(numerical).max(), 1e-12)
    row, column = map(int, np.unravel_index(errors.argmax(), errors.shape))  # `argmax` selects a NaN first
    index = row, column
    return GradientCheck(float(errors[index]), index, float(analytic[index]), float(numerical[index]))
