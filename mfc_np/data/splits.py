"""Which images the commands train on and evaluate on, and the messages that tell the user."""

import os
from collections.abc import Sequence
from dataclasses import replace

from mfc_np.data.dataset import Dataset, read_selections, summarize_notes
from mfc_np.data.layout import get_role
from mfc_np.data.sources import open_sources
from mfc_np.errors import MfcError
from mfc_np.runtime.progress import track_progress

MIN_VALIDATION_IMAGES = 10


def read_training_splits(
    paths: Sequence["str | os.PathLike[str]"],
    split: str | None = None,
    subset: int | None = None,
    validate: bool = True,
) -> tuple[Dataset, Dataset | None, list[str]]:
    """Return the training set, the validation set or None, and messages for the user.

    A path with splits gives its training split, or `split`. Any other path gives all its images. With `validate`,
    the validation splits are read too, with the same classes. `subset` limits each of the two data sets.
    """
    sources = open_sources(paths, split)
    has_splits = any(source.splits for source in sources)
    train_selection, validation_selection, messages = [], [], []
    for source in sources:
        split_name = split or source.find_role("train", "trainval")
        if source.splits and split_name is None:
            split_list = ", ".join(source.splits)
            raise MfcError(f"{source.path}: it has no training split, only {split_list}; choose one with --split")
        train_splits = source.select_splits(split_name)
        train_selection.append((source, train_splits))
        message = f"{source.path}: training on {_format_splits(train_splits)}"
        train_roles = set(map(get_role, train_splits))
        if validate and source.find_role("val") and train_roles.isdisjoint({"val", "trainval"}):
            validation_selection.append((source, source.select_splits("val")))
            message += f", and validating on {_format_splits(source.select_splits('val'))}"
        if source.find_role("test") and "test" not in train_roles:
            message += f"; not using {_format_splits(source.select_splits('test'))}"
        messages += [message] * has_splits

    if not validation_selection:
        (train_set,) = read_selections([train_selection], subset)
        return train_set, None, [*messages, *train_set.notes]
    train_set, validation_set = read_selections([train_selection, validation_selection], subset)
    messages += train_set.notes
    messages += [f"in the validation split, {note}" for note in validation_set.notes if note not in train_set.notes]
    validation_set = _remove_duplicates(validation_set, train_set, messages)
    if not any(sample.has_trainable_objects for sample in validation_set.samples):
        description = "validation images skipped because the split has no objects to evaluate"
        messages += summarize_notes([(description, sample.path) for sample in validation_set.samples])
        return train_set, None, messages
    return train_set, validation_set, messages


def read_evaluation_split(
    paths: Sequence["str | os.PathLike[str]"], split: str | None = None, subset: int | None = None
) -> tuple[Dataset, list[str]]:
    """Return the images to evaluate on, and messages for the user.

    A path with splits gives `split`, or its validation split, or else its test split. Any other path gives all its
    images.
    """
    sources = open_sources(paths, split)
    has_splits = any(source.splits for source in sources)
    selection, messages = [], []
    for source in sources:
        split_name = split or source.find_role("val", "test")
        splits = source.select_splits(split_name)
        selection.append((source, splits))
        reason = ", because it has no validation or test split" if splits and split_name is None else ""
        messages += [f"{source.path}: evaluating on {_format_splits(splits)}{reason}"] * has_splits
    (dataset,) = read_selections([selection], subset)
    return dataset, [*messages, *dataset.notes]


def _format_splits(splits: Sequence[str]) -> str:
    if not splits:
        return "all its images (it has no splits)"
    names = [
        f"{name} (validation)" if get_role(name) == "val" and name.lower() != "validation" else name for name in splits
    ]
    return f"the split{'s' * (len(names) > 1)} {', '.join(names)}"


def _remove_duplicates(validation_set: Dataset, train_set: Dataset, messages: list[str]) -> Dataset:
    """Return the validation images that are not duplicates of training images, and append notes to `messages`.

    Near-duplicates stay if few other images would remain, as happens with the frames of one video.
    """
    from mfc_np.data.deduplication import DuplicateFinder

    finder = DuplicateFinder(train_set.samples)
    identical, similar, same_source = [], [], []
    for sample in track_progress(validation_set.samples, "finding duplicates", len(validation_set.samples)):
        if finder.find_identical(sample):
            identical.append(sample)
        elif finder.find_similar(sample):
            similar.append(sample)
        elif finder.find_same_source(sample):
            same_source.append(sample)
    # Different photographs can have one name. Names count as evidence only where the content confirms some of them.
    if any(finder.find_same_source(sample) for sample in similar):
        similar, same_source = similar + same_source, []

    unique_count = len(validation_set.samples) - len(identical) - len(similar)
    keep_similar = unique_count < min(MIN_VALIDATION_IMAGES, len(similar))
    removed, retained = (identical, similar) if keep_similar else (identical + similar, [])
    groups = {
        "validation images skipped because they are duplicates of training images": removed,
        "validation images that are near-duplicates of training images, so the metrics will be too high": retained,
        "validation images that may be duplicates, because Roboflow gave a training image the same name": same_source,
    }
    messages += summarize_notes([(text, sample.path) for text, samples in groups.items() for sample in samples])
    removed_set = set(removed)
    return replace(validation_set, samples=[sample for sample in validation_set.samples if sample not in removed_set])
