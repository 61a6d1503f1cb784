"""Reading label files, and the parsers of values and shapes that the formats share."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mfc_np.data.annotations import AnnotationSet, Box, LabelEntry
from mfc_np.errors import MfcError, describe_error

MAX_FILE_BYTES = 2 << 30

type FileParser = Callable[[Path, Path, AnnotationSet], None]
"""Adds the annotation of one label file and its image to the set."""


def read_label_files(parse_file: FileParser, entries: Sequence[LabelEntry]) -> AnnotationSet:
    """Parse entries that have one label file for each image, and collect the errors of all of them."""
    annotation_set = AnnotationSet()
    for entry in entries:
        assert entry.label_path and entry.image_path
        try:
            parse_file(entry.label_path, entry.image_path, annotation_set)
        except MfcError as error:
            annotation_set.errors.append(str(error))
        except ValueError as error:
            annotation_set.errors.append(f"{entry.label_path}: {describe_error(error)}")
    return annotation_set


def read_bytes(path: Path, count: int | None = None) -> bytes:
    """Return the first `count` bytes of a file, or all of them if there are at most `MAX_FILE_BYTES`."""
    try:
        size = path.stat().st_size
        if count is None and size > MAX_FILE_BYTES:
            raise MfcError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GB")
        with path.open("rb") as file:
            return file.read(min(size, count or size))
    except OSError as error:
        raise MfcError(f"{path}: {describe_error(error)}") from error


def read_header(path: Path, count: int = 4096) -> bytes:
    """Return the first `count` bytes for format detection. ASCII text in UTF-16 is returned as in UTF-8."""
    return read_bytes(path, count).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")


def read_first_line(path: Path) -> str:
    """Return the first line that is not blank, for format detection."""
    return read_header(path).decode(errors="replace").strip().partition("\n")[0].strip()


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of a UTF-8 text file."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MfcError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    return [line.strip() for line in text.splitlines()]


def read_json(path: Path) -> Any:
    """Return the parsed content of a JSON file."""
    try:
        return json.loads(read_bytes(path))
    except UnicodeDecodeError as error:
        raise MfcError(f"{path}: malformed JSON: not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise MfcError(f"{path}: malformed JSON: {describe_error(error)}") from error


def parse_number(value: object, description: str) -> float:
    """Return a finite float from a number or its text. `description` names the value in the error."""
    if value in (None, ""):
        raise ValueError(f"{description} is missing")
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{description} is {value!r:.40}, not a number")
    return number


def parse_size(width: object, height: object) -> tuple[int, int]:
    """Return the declared image size. A missing or negative dimension becomes 0, which means unknown."""
    return (
        max(0, round(parse_number(width or 0, "the image's width"))),
        max(0, round(parse_number(height or 0, "the image's height"))),
    )


def parse_flag(value: object, description: str) -> bool:
    """Return a bool from a number or a word. A missing value is False."""
    word = str(value).strip().lower()
    if word in ("", "none", "false", "no", "unspecified"):
        return False
    return word in ("true", "yes") or parse_number(value, description) != 0


def get_bounding_box(coordinates: Sequence[float]) -> Box:
    """Return the bounding box of the points x, y, x, y, ... Two opposite corners may be in any order."""
    if not coordinates or len(coordinates) % 2:
        raise ValueError("a shape's coordinates are not pairs of x and y")
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def get_rotated_bounding_box(box: Box, degrees: float) -> Box:
    """Return the axis-aligned bounding box of `box` rotated about its centre."""
    if degrees % 180 == 0:
        return box
    x0, y0, x1, y1 = box
    cos = round(abs(math.cos(math.radians(degrees))), 12)
    sin = round(abs(math.sin(math.radians(degrees))), 12)
    width = (x1 - x0) * cos + (y1 - y0) * sin
    height = (x1 - x0) * sin + (y1 - y0) * cos
    return create_centered_box((x0 + x1) / 2, (y0 + y1) / 2, width, height)


def create_centered_box(x: float, y: float, width: float, height: float) -> Box:
    """Return the box with this centre and size."""
    return get_bounding_box([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
