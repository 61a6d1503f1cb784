"""Labelled images from any mix of sources, validated against their pixels before any long work starts."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.data import label_validation
from mfc_np.data.annotations import Annotation, AnnotationSet, Note, get_class_key, get_synonym_key, match_classes
from mfc_np.data.files import compute_file_digest, create_image_key_function
from mfc_np.data.images import DecodedImage, Size, read_photo
from mfc_np.data.sources import DatasetSource, open_sources
from mfc_np.errors import MfcError
from mfc_np.runtime import validation
from mfc_np.runtime.progress import map_with_progress

MAX_CLASSES = 2000
MAX_REPORTED_ERRORS = 50
THUMBNAIL_SIZE = 32
NO_COCO_IDS = "COCO results need the ids of a COCO JSON file, and the data has none"
NON_OBJECT_NAMES = frozenset({"_background_", "__background__", "__ignore__"})
"""Names that LabelMe and its converters use for regions that are not objects."""

type Selection = Sequence[tuple[DatasetSource, Sequence[str]]]
"""Sources, each with the names of the splits to read."""


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and its N objects, as parallel arrays. `boxes` is (N, 4), in pixels of the upright image."""

    path: Path
    image_id: int | str
    digest: str
    """The SHA-256 of the image file."""
    size: Size
    boxes: Array
    labels: Array
    """Indices into the data set's classes."""
    difficult: Array
    """Neither trained on nor scored. Crowds count as difficult."""
    crowd: Array
    declared_areas: Array | None = None
    """The areas that a COCO file gives, which are those of the masks. NaN where it gives none."""
    thumbnail: Array | None = field(default=None, repr=False)
    """The image as (32, 32) grey uint8 values, for duplicate detection."""

    @property
    def areas(self) -> Array:
        """(N,) areas of the objects in square pixels: the declared area, or else the area of the box."""
        box_areas = box_ops.area(self.boxes)
        if self.declared_areas is None:
            return box_areas
        return np.where(np.isnan(self.declared_areas), box_areas, self.declared_areas)

    @property
    def has_trainable_objects(self) -> bool:
        """Whether any object is not difficult."""
        return not self.difficult.all()

    @property
    def seed(self) -> int:
        """A random seed that depends only on the image, so that its cache entries are reused."""
        return int(self.digest[:16], 16)

    def read(self, min_decode_size: int | None = None) -> DecodedImage:
        """Decode the image. `min_decode_size` is as in `read_photo`."""
        return read_photo(self.path, min_decode_size)


@dataclass(frozen=True)
class Dataset:
    """Samples and their classes, in alphabetical order. `notes` says what was skipped or assumed."""

    classes: tuple[str, ...]
    samples: Sequence[Sample]
    notes: Sequence[str] = ()
    category_ids: dict[str, int | str] = field(default_factory=dict)
    """COCO's id for each class key. Empty unless all the data has COCO ids and none of them conflict."""
    category_id_error: str = NO_COCO_IDS
    """Why `category_ids` is empty."""
    description: str = ""
    """The data's name and split, without absolute paths, such as `BCCD, split test`."""

    def subset(self, count: int | None) -> "Dataset":
        """Return the `count` images with the lowest checksums, or all. The choice is random but reproducible."""
        _validate_subset(count)
        if count is None:
            return self
        return replace(self, samples=sorted(self.samples, key=lambda sample: sample.digest)[:count])

    def get_coco_category_ids(self, names: Sequence[str]) -> dict[str, int | str]:
        """Return COCO's category id for each of `names` that the data has. Raise if its ids cannot be used."""
        if not self.category_ids:
            raise MfcError(self.category_id_error)
        keys = list(self.category_ids)
        matches = zip(names, match_classes(names, keys), strict=True)
        return {name: self.category_ids[keys[index]] for name, index in matches if index is not None}


def read_dataset(*paths: "str | os.PathLike[str]", split: str | None = None, subset: int | None = None) -> Dataset:
    """Read labelled images from directories (VOC, COCO, YOLO, LabelMe), VOC lists, COCO files and `data.yaml` files.

    If a path has several splits, `split` must choose one. `subset=N` gives the same images as `.subset(N)`, but
    decodes only those. One `MfcError` lists all the errors in the data.
    """
    selection = [(source, source.select_splits(split)) for source in open_sources(paths, split)]
    return read_selections([selection], subset)[0]


def read_selections(selections: Sequence[Selection], subset: int | None) -> list[Dataset]:
    """Return a data set for each selection. They all have the same classes."""
    _validate_subset(subset)
    groups = [[item for source, splits in selection for item in source.read_splits(splits)] for selection in selections]
    annotation_sets = [annotation_set for group in groups for annotation_set in group]
    for annotation_set in annotation_sets:
        _remove_non_objects(annotation_set)
    classes, class_indices = _collect_classes(annotation_sets)
    errors = [error for annotation_set in annotation_sets for error in annotation_set.errors]
    datasets = [_build_dataset(group, classes, class_indices, subset, errors) for group in groups]
    if errors := list(dict.fromkeys(errors)):
        lines = ["the data has errors:", *errors[:MAX_REPORTED_ERRORS]]
        if len(errors) > MAX_REPORTED_ERRORS:
            lines.append(f"and {len(errors) - MAX_REPORTED_ERRORS} more")
        raise MfcError("\n  ".join(lines))
    return [
        replace(dataset, description="; ".join(source.describe_splits(splits) for source, splits in selection))
        for dataset, selection in zip(datasets, selections, strict=True)
    ]


def _validate_subset(count: int | None) -> None:
    validation.validate_integer("subset", count, 1, sys.maxsize, optional=True)


def _build_dataset(
    annotation_sets: Sequence[AnnotationSet],
    classes: tuple[str, ...],
    class_indices: dict[str, int],
    subset: int | None,
    errors: list[str],
) -> Dataset:
    """Decode and validate the images of `annotation_sets`. Append any errors to `errors`."""
    get_image_key = create_image_key_function()
    annotations_by_image: dict[Hashable, list[Annotation]] = defaultdict(list)
    for annotation_set in annotation_sets:
        for annotation in annotation_set.annotations:
            annotations_by_image[get_image_key(annotation.image_path)].append(annotation)
    groups = list(annotations_by_image.values())
    selected_groups = groups
    if subset is not None:
        digests = map_with_progress(compute_file_digest, [group[0].image_path for group in groups], "choosing images")
        selected_groups = [groups[index] for index in np.argsort(list(digests), kind="stable")[:subset]]

    samples = []
    notes = [note for annotation_set in annotation_sets for note in annotation_set.notes]
    for result in map_with_progress(partial(_load_sample, class_indices), selected_groups, "checking images"):
        if isinstance(result, str):
            errors.append(result)
        else:
            samples.append(result[0])
            notes += result[1]
    sizes = {sample.path: sample.size for sample in samples}
    errors += filter(None, (label_validation.find_convention_error(item, sizes) for item in annotation_sets))

    dataset = Dataset(classes, samples, summarize_notes(notes))
    try:
        return replace(dataset, category_ids=_collect_category_ids(annotation_sets, groups, class_indices, classes))
    except MfcError as error:
        return replace(dataset, category_id_error=str(error))


def _remove_non_objects(annotation_set: AnnotationSet) -> None:
    annotation_set.classes = [name for name in annotation_set.classes if name not in NON_OBJECT_NAMES]
    for annotation in annotation_set.annotations:
        labels = [label for label in annotation.labels if label.name not in NON_OBJECT_NAMES]
        note = "regions named _background_ or __ignore__ skipped", annotation.location
        annotation_set.notes += [note] * (len(annotation.labels) - len(labels))
        annotation.labels[:] = labels


def _collect_classes(annotation_sets: Sequence[AnnotationSet]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the classes, each in its most frequent spelling, and the class index of every spelling.

    VOC's and COCO's names for a class are merged, unless one set uses both and so means two classes.
    """
    counts: Counter[str] = Counter()
    distinct_synonyms = set()
    for annotation_set in annotation_sets:
        names = Counter(label.name for annotation in annotation_set.annotations for label in annotation.labels)
        names.update(set(annotation_set.classes))
        keys = set(map(get_class_key, names))
        distinct_synonyms |= {get_synonym_key(key) for key in keys if key != get_synonym_key(key) in keys}
        counts.update(names)
    keys_by_name = {
        name: get_class_key(name) if get_synonym_key(name) in distinct_synonyms else get_synonym_key(name)
        for name in counts
    }
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings.setdefault(keys_by_name[name], name)
    if len(spellings) > MAX_CLASSES:
        raise MfcError(f"the data has {len(spellings)} classes, more than the limit of {MAX_CLASSES}")
    classes = tuple(sorted(spellings.values(), key=get_class_key))
    indices = {name: index for index, name in enumerate(classes)}
    return classes, {name: indices[spellings[keys_by_name[name]]] for name in counts}


def _collect_category_ids(
    annotation_sets: Sequence[AnnotationSet],
    groups: Sequence[Sequence[Annotation]],
    class_indices: dict[str, int],
    classes: Sequence[str],
) -> dict[str, int | str]:
    """Return COCO's id for each class key. Raise if a result file with these ids would be ambiguous."""
    annotations = list(map(_get_id_source, groups))
    if all(annotation.format != "COCO" for annotation in annotations):
        raise MfcError(NO_COCO_IDS)
    advice = "so COCO results cannot be written; evaluate one COCO file at a time"
    if any(annotation.format != "COCO" for annotation in annotations):
        raise MfcError(f"only some of the data has COCO ids, {advice}")
    annotations_by_id: dict[str, Annotation] = {}
    for annotation in annotations:
        other = annotations_by_id.setdefault(str(annotation.image_id), annotation)
        if other is not annotation:
            locations = f"{other.location} and {annotation.location}"
            raise MfcError(f"the image id {other.image_id} means both {locations}, {advice}")
    ids: dict[str, int | str] = {}
    names_by_id: dict[str, str] = {}
    for spelling, category_id in (pair for item in annotation_sets for pair in item.category_ids or ()):
        if spelling in NON_OBJECT_NAMES:
            continue
        name = classes[class_indices[spelling]]
        if str(other_id := ids.setdefault(get_class_key(name), category_id)) != str(category_id):
            raise MfcError(f"the class {name} has the category ids {other_id} and {category_id}, {advice}")
        if (other_name := names_by_id.setdefault(str(category_id), name)) != name:
            raise MfcError(f"the category id {category_id} means {other_name} and {name}, {advice}")
    return ids


def _get_id_source(annotations: Sequence[Annotation]) -> Annotation:
    """Return the annotation that gives an image its id: the first COCO one, or else the first."""
    return min(annotations, key=lambda annotation: annotation.format != "COCO")


def _load_sample(class_indices: dict[str, int], annotations: list[Annotation]) -> tuple[Sample, list[Note]] | str:
    """Return the sample of an image's `annotations` and notes, or an error message."""
    path = annotations[0].image_path
    try:
        image = read_photo(path, min_decode_size=24)  # decodes the whole file at a small size, to find damage now
        result = label_validation.validate_annotations(annotations, image)
    except MfcError as error:
        return str(error)
    areas = np.array([label.area for label in result.labels], np.float64)  # None becomes NaN
    thumbnail = image.pixels.convert("L").resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR, reducing_gap=4)
    sample = Sample(
        path,
        _get_id_source(annotations).image_id,
        compute_file_digest(path),
        image.size,
        result.boxes,
        np.array([class_indices[label.name] for label in result.labels], np.int64),
        np.array([label.difficult for label in result.labels], bool),
        np.array([label.crowd for label in result.labels], bool),
        None if np.isnan(areas).all() else areas,
        np.asarray(thumbnail),
    )
    return sample, result.notes


def summarize_notes(notes: Sequence[Note]) -> list[str]:
    """Return one line for each type of note, with its count and its first file."""
    locations_by_description = defaultdict(list)
    for description, location in notes:
        locations_by_description[description].append(location)
    return [f"{text}: {len(locations)} (first: {locations[0]})" for text, locations in locations_by_description.items()]
