"""Splitting off a holdout, to evaluate a model on images that it was not trained on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import tee

from mfc_np.data.dataset import Dataset, Sample

HOLDOUT_FRACTION = 0.15
MAX_HOLDOUT_IMAGES = 500
MIN_DATASET_IMAGES = 20
"""By default, a data set with fewer images has no holdout."""


def split_holdout(dataset: Dataset, target_count: int | None = None) -> tuple[Dataset, Dataset]:
    """Return the training set and a holdout of about `target_count` images: by default 15%, and at most 500.

    The choice depends on the images' content and not on the seed. An image and its duplicates stay in the same set.
    Every class keeps at least half of its images for training, or a third if there would be no holdout otherwise.
    The holdout has a trainable object, or else it is empty.
    """
    samples = sorted(dataset.samples, key=lambda sample: sample.digest)
    if target_count is None:
        is_large_enough = len(samples) >= MIN_DATASET_IMAGES
        target_count = min(int(HOLDOUT_FRACTION * len(samples)), MAX_HOLDOUT_IMAGES) if is_large_enough else 0
    holdout = _select_samples(samples, target_count)
    if holdout and not _count_images_by_class(holdout):
        # Images with objects are rare. Select their share first, and fill the holdout with the background images.
        positive_count = sum(sample.has_trainable_objects for sample in samples)
        samples.sort(key=lambda sample: not sample.has_trainable_objects)
        positives = _select_samples(samples, max(1, target_count * positive_count // len(samples)))
        holdout = holdout | positives if _count_images_by_class(positives) else set()
    return (
        replace(dataset, samples=[sample for sample in dataset.samples if sample not in holdout]),
        replace(
            dataset,
            samples=[sample for sample in dataset.samples if sample in holdout],
            description=f"{dataset.description}, holdout".removeprefix(", "),
        ),
    )


def _select_samples(samples: Sequence[Sample], target_count: int) -> set[Sample]:
    """Return about `target_count` of the first `samples`, with their duplicates."""
    if not target_count:
        return set()
    image_counts = _count_images_by_class(samples)
    half = Counter({label: image_count // 2 for label, image_count in image_counts.items()})
    two_thirds = Counter({label: 2 * image_count // 3 for label, image_count in image_counts.items()})
    groups, same_groups = tee(_iterate_duplicate_groups(samples, target_count))
    return _select_groups(groups, target_count, half) or _select_groups(same_groups, target_count, two_thirds)


def _select_groups(groups: Iterable[list[Sample]], target_count: int, quotas: Counter[int]) -> set[Sample]:
    """Return about `target_count` images in whole groups, with at most `quotas[label]` images of each class."""
    selected: set[Sample] = set()
    for group in groups:
        image_counts = _count_images_by_class(group)
        if (not selected or len(selected) + len(group) <= target_count) and image_counts <= quotas:
            selected.update(group)
            quotas = quotas - image_counts
        if len(selected) >= target_count:
            break
    return selected


def _count_images_by_class(samples: Iterable[Sample]) -> Counter[int]:
    """Count the images that have a trainable object of each class."""
    return Counter(label for sample in samples for label in set(sample.labels[~sample.difficult].tolist()))


def _iterate_duplicate_groups(samples: Sequence[Sample], target_count: int) -> Iterator[list[Sample]]:
    """Yield the connected components of the duplicate relation, in the order of `samples`.

    Groups of over twice `target_count` images are skipped. Each query compares one image with all the others, so the
    number of queries is limited in proportion to `target_count`.
    """
    from mfc_np.data.deduplication import DuplicateFinder

    finder = DuplicateFinder(samples)
    remaining_queries = 4 * target_count + 200
    visited: set[int] = set()
    for start_index in range(len(samples)):
        if start_index in visited:
            continue
        group, stack = {start_index}, [start_index]
        is_usable = True
        while stack and is_usable:
            if not remaining_queries:
                return
            remaining_queries -= 1
            sample = samples[stack.pop()]
            duplicates = {
                *finder.find_identical(sample),
                *finder.find_same_source(sample),
                *finder.find_similar(sample),
            }
            duplicates -= group
            group |= duplicates
            stack += duplicates
            is_usable = len(group) <= 2 * target_count and visited.isdisjoint(duplicates)
        visited |= group
        if is_usable:
            yield [samples[index] for index in sorted(group)]
