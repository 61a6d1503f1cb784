"""The exercises of all the notebooks: each one's task, the cases that it is tried on, and its common mistakes."""

from mfc_np.course.exercise import EXERCISE_REGISTRY
from mfc_np.course.exercises import (  # noqa: F401
    baselines,
    box_geometry,
    focal_loss,
    heads,
    layers,
    learning,
    scores,
    speed,
    transformer,
    window_geometry,
)

EXERCISES = dict(sorted(EXERCISE_REGISTRY.items(), key=lambda item: item[1].notebook))
"""Every exercise by its name, in the order of the course."""
