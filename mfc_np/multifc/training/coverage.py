"""Which objects have a positive window. It is computed before the features are cached."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mfc_np.backbones import Architecture
from mfc_np.errors import MfcError
from mfc_np.multifc.labels import LabelFunction
from mfc_np.multifc.recipes import Recipe
from mfc_np.multifc.training.examples import TrainingItem, label_windows
from mfc_np.runtime.progress import track_progress
from mfc_np.runtime.text import format_count


def describe_coverage(
    classes: Sequence[str],
    items: Sequence[TrainingItem],
    backbone: Architecture,
    recipe: Recipe,
    label_function: LabelFunction | None,
) -> str:
    """A message that counts the objects with a positive window and, by class, those without.

    There is one item for each image or tile. If no object has a positive window, it raises an error.
    """
    covered: Counter[str] = Counter()
    missed: Counter[str] = Counter()
    for item in track_progress(items, "labelling windows", len(items)):
        sample = item.sample
        if not sample.has_trainable_objects:
            continue
        labeled = label_windows(item, backbone, recipe, label_function)
        is_covered = np.isin(np.arange(len(sample.labels)), labeled.match[labeled.is_positive])
        covered.update(classes[label] for label in sample.labels[is_covered])
        missed.update(classes[label] for label in sample.labels[~is_covered & ~sample.difficult])

    objects = format_count(covered.total() + missed.total(), "object")
    cause = "label_function gives none" if label_function else "too small, thin or crowded"
    if not covered:
        raise MfcError(f"data set has {objects} but no positive window: {cause}")
    lines = [f"training on {covered.total():,} of {objects} in {format_count(len(items), 'image')}"]
    if missed:
        counts = ", ".join(f"{name} {count}" for name, count in missed.most_common())
        lines.append(f"objects without a positive window ({cause}): {missed.total()} ({counts})")
    if untrained_classes := [name for name in classes if name not in covered]:
        lines.append(f"classes without a positive window: {', '.join(untrained_classes)}")
    return "\n".join(lines)
