"""A detector's output for one image."""

import io
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from mfc_np.arrays import Array
from mfc_np.data.annotations import match_classes
from mfc_np.data.images import Size
from mfc_np.detections import find_contained_boxes
from mfc_np.errors import MfcError
from mfc_np.runtime.text import escape_control_characters
from mfc_np.runtime.validation import validate_float
from mfc_np.visualization.draw import Overlay, draw_overlays, get_class_color, truncate_name
from mfc_np.visualization.tables import format_table


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """NumPy arrays for K classes and D detections, in pixels of the upright image of `size` (width, height)."""

    classes: tuple[str, ...]
    size: Size
    class_scores: Array
    """(K,) in [0, 1]: the confidence that the class is in the image."""
    points: Array
    """(K, 2): the most likely (x, y) of each class."""
    point_scores: Array
    """(K,): the value of the class's score map at that point."""
    boxes: Array
    """(D, 4) as (x0, y0, x1, y1), best first."""
    scores: Array
    """(D,) in [0, 1]."""
    labels: Array
    """(D,) indices into `classes`."""
    score_maps: Array | None = None
    """(K, rows, columns), each covering the whole image."""
    image: Image.Image | None = None
    best_rejected: tuple[str, float] | None = None
    """The class and score of the best box that `apply_thresholds` removed for its score."""

    @property
    def names(self) -> list[str]:
        """The class of each detection."""
        return [self.classes[label] for label in self.labels.tolist()]

    @property
    def counts(self) -> Counter[str]:
        """The number of detections for each class name. A class with none gives 0."""
        return Counter(self.names)

    def filter(
        self, keep: Array | None = None, *, classes: str | Iterable[str] | None = None, conf: float = 0
    ) -> "Result":
        """The result with only the detections that are in the (D,) mask `keep`, of `classes`, and at least `conf`."""
        validate_float("conf", conf, 0, 1)
        mask = self.scores >= self.scores.dtype.type(conf)
        if keep is not None:
            keep = np.asarray(keep)
            if keep.shape != mask.shape or (keep.size and keep.dtype != bool):
                raise MfcError(f"keep must be booleans of shape {mask.shape}, got {keep.dtype} of shape {keep.shape}")
            mask &= keep.astype(bool)
        if classes is not None:
            mask &= np.isin(self.labels, find_class_indices(classes, self.classes))
        return replace(
            self, boxes=self.boxes[mask], scores=self.scores[mask], labels=self.labels[mask], best_rejected=None
        )

    def select_classes(self, class_indices: Sequence[int]) -> "Result":
        """The result as if the model had only the classes with these sorted `class_indices`."""
        if len(class_indices) == len(self.classes):
            return self
        indices = list(class_indices)
        mask = np.isin(self.labels, indices)
        return replace(
            self,
            classes=tuple(self.classes[index] for index in indices),
            class_scores=self.class_scores[indices],
            points=self.points[indices],
            point_scores=self.point_scores[indices],
            score_maps=None if self.score_maps is None else self.score_maps[indices],
            boxes=self.boxes[mask],
            scores=self.scores[mask],
            labels=np.searchsorted(indices, self.labels[mask]),
        )

    def apply_thresholds(self, score_thresholds: Array) -> "Result":
        """The result with only the boxes that reach their class's entry in the (K,) `score_thresholds`.

        A box almost wholly inside a better one of its class is removed too, so that an object is counted once.
        A threshold of 0 keeps every box of its class.
        """
        mask = self.scores >= np.asarray(score_thresholds, self.scores.dtype)[self.labels]
        best_rejected = self.best_rejected
        if not mask.all():
            index = np.argmin(mask)
            if best_rejected is None or self.scores[index] > best_rejected[1]:
                best_rejected = self.classes[self.labels[index]], float(self.scores[index])
        for label in np.flatnonzero(np.bincount(self.labels[mask]) > 1):
            if score_thresholds[label] > 0:
                indices = np.flatnonzero(mask & (self.labels == label))
                mask[indices[find_contained_boxes(self.boxes[indices])]] = False
        return replace(
            self,
            boxes=self.boxes[mask],
            scores=self.scores[mask],
            labels=self.labels[mask],
            best_rejected=best_rejected,
        )

    def to_dict(self) -> dict[str, Any]:
        """Built-in numbers and strings, as `localize --json` prints them."""
        class_rows = zip(
            self.classes, self.class_scores.tolist(), self.points.tolist(), self.point_scores.tolist(), strict=True
        )
        return {
            "width": self.size[0],
            "height": self.size[1],
            "classes": {
                name: {"score": _round_score(score), "point": _round_pixels(point), "point_score": _round_score(peak)}
                for name, score, point, peak in class_rows
            },
            "detections": [
                {"class": name, "score": _round_score(score), "box": _round_pixels(box)}
                for name, score, box in zip(self.names, self.scores.tolist(), self.boxes.tolist(), strict=True)
            ],
        }

    def draw(self, maps: int = 3) -> Image.Image:
        """The image with its boxes and points, beside the score maps of up to `maps` of the detected classes."""
        if self.image is None:
            raise MfcError("this result has no image, so it cannot be drawn")

        def create_overlay(coordinates: Array, label: int, score: float) -> Overlay:
            return Overlay(coordinates, get_class_color(label), self.classes[label], score)

        def create_point(label: int) -> Overlay:
            return create_overlay(self.points[label], label, self.class_scores[label])

        detected_labels = list(dict.fromkeys(self.labels.tolist()))
        boxes = list(map(create_overlay, self.boxes, self.labels.tolist(), self.scores))
        panels = []
        if self.score_maps is not None:
            map_labels = detected_labels or [int(self.class_scores.argmax())]
            panels = [(self.score_maps[label], create_point(label)) for label in map_labels[:maps]]
        note = "" if detected_labels else self._describe_empty_result()
        return draw_overlays(self.image, self.size, boxes, list(map(create_point, detected_labels)), panels, note)

    def format_text(self, conf_prefix: str = "conf=") -> str:
        """A table of the detections. If there are none, one line that suggests a threshold after `conf_prefix`."""
        if len(self.boxes) == 0:
            return self._describe_empty_result(conf_prefix)
        rows = [["class", "score", "x0", "y0", "x1", "y1", "class's point"]]
        listed_labels = set()
        for label, score, box in zip(self.labels.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True):
            point = "" if label in listed_labels else "{:.0f}, {:.0f}".format(*self.points[label])
            rows.append([self.classes[label], f"{score:.2f}", *(f"{value:.0f}" for value in box), point])
            listed_labels.add(label)
        return format_table(rows)

    def __repr__(self) -> str:
        return self.format_text()

    def _describe_empty_result(self, conf_prefix: str = "") -> str:
        """The line that replaces an empty table. With `conf_prefix`, it says how to show the best rejected box."""
        if self.best_rejected is None:
            return "no detections"
        name, score = self.best_rejected
        decimals = 2 if score >= 0.01 else -math.floor(math.log10(max(score, 1e-9)))
        conf = math.floor(score * 10**decimals) / 10**decimals  # rounded down, so that this threshold keeps the box
        conf_text = f"{conf:.{decimals}f}"
        hint = f"; {conf_prefix}{conf_text} would show it" if conf_prefix else ""
        return f"no detections (the best box is {escape_control_characters(truncate_name(name))}, {conf_text}{hint})"

    def _repr_jpeg_(self) -> bytes | None:
        """The drawing that Jupyter shows for a result."""
        if self.image is None:
            return None
        buffer = io.BytesIO()
        self.draw().save(buffer, "JPEG", quality=90)
        return buffer.getvalue()


def parse_class_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """The value of a `classes` argument as a tuple. It may be one name, or any iterable of names, such as an array."""
    values: Any = names.tolist() if isinstance(names, np.ndarray) else names
    items = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    if not all(isinstance(item, str) for item in items):
        raise MfcError(f"classes must be a class name or a list of class names, got {names!r}")
    return tuple(map(str, items))


def find_class_indices(names: str | Iterable[str], classes: Sequence[str]) -> list[int]:
    """The sorted indices of `names` in `classes`. Letter case and spaces don't matter, and "couch" finds "sofa"."""
    indices = {name: match_classes([name], classes)[0] for name in parse_class_names(names)}
    if unknown_names := [repr(name) for name, index in indices.items() if index is None]:
        raise MfcError(f"unknown class {', '.join(unknown_names)}; the classes are {', '.join(classes)}")
    return sorted({index for index in indices.values() if index is not None})


def _round_score(score: float) -> float:
    """`score` with 7 significant digits. A fixed number of decimals would make all small scores equal."""
    return float(f"{score:.7g}")


def _round_pixels(coordinates: list[float]) -> list[float]:
    return [round(value, 2) for value in coordinates]
