"""The types that the readers of all formats produce, and the comparison of class names."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
"""COCO's name for each class that VOC names differently."""

type Box = tuple[float, float, float, float]
type Reader = Callable[[Sequence[LabelEntry]], AnnotationSet]
type Note = tuple[str, object]
"""What was skipped or assumed, and the file that this applies to."""


@dataclass(frozen=True)
class Label:
    """One object: its class name as spelled in the file, and its (x0, y0, x1, y1) box."""

    name: str
    box: Box
    difficult: bool = False
    crowd: bool = False
    area: float | None = None
    """The area that a COCO file declares."""
    is_normalized: bool = False
    """Whether the box is in fractions of the upright image's width and height, not in pixels."""


@dataclass(frozen=True)
class Annotation:
    """One image's labels, from one file."""

    format: str
    location: str
    """The name of these labels in messages."""
    image_path: Path
    image_id: int | str
    labels: list[Label]
    declared_size: tuple[int, int] = (0, 0)
    """The image's width and height according to the label file. 0 means unknown."""
    is_upright: bool = False
    """Whether the tool is known to give boxes on the upright image, whichever size it declares."""


@dataclass
class AnnotationSet:
    """Annotations that were read together. `errors` stop the run, and `notes` are only reported."""

    annotations: list[Annotation] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    """The classes that the files declare, with or without objects."""
    category_ids: list[tuple[str, int | str]] | None = None
    """The name and id of each category, if this is a COCO file."""
    errors: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class LabelEntry:
    """An image and a file with its labels, which are not parsed yet. An image in two splits has two entries."""

    format: str
    reader: Reader
    """Parses entries. It is called once, with all the selected entries that share it."""
    label_path: Path | None
    """None for a background image of YOLO."""
    image_path: Path | None
    split: str | None = None
    error: str | None = None
    """Why the entry cannot be read, for example why `image_path` is None."""
    is_unlisted: bool = False
    """Whether the data set has a list of its training images, and no list of a split names this image."""
    is_fallback: bool = False
    """Whether the entry applies only if the image has no other entry."""


def normalize_class_name(value: object) -> str:
    """Return the name without control characters and extra white space."""
    words = re.sub(r"[\0-\x1f\x7f\ud800-\udfff\ufeff\ufffe\uffff]", " ", str(value)).split()
    if value is None or not words:
        raise ValueError("a class has no name")
    return " ".join(words)


def get_class_key(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case, spaces or Unicode normalization."""
    return "".join(unicodedata.normalize("NFC", name).casefold().split())


def get_synonym_key(name: str) -> str:
    """Return a class key that is also equal for VOC's and COCO's names of one class."""
    key = get_class_key(name)
    return SYNONYMS.get(key, key)


def match_classes(names: Sequence[str], known_names: Sequence[str]) -> list[int | None]:
    """Return, for each of `names`, the index of the same class in `known_names`, or None. No index occurs twice.

    A name matches its synonym only if neither has a match under its own name.
    """
    matches: list[int | None] = [None] * len(names)
    for get_key in (get_class_key, get_synonym_key):
        matched_indices = set(matches)
        unmatched = {get_key(name): index for index, name in enumerate(known_names) if index not in matched_indices}
        for position, name in enumerate(names):
            if matches[position] is None:
                matches[position] = unmatched.pop(get_key(name), None)
    return matches
