"""The output formats of `localize`: text, JSON lines, a CSV of boxes and a CSV of counts."""

import csv
import json
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mfc_np.inference.batch import FileResult
from mfc_np.result import Result
from mfc_np.runtime.text import escape_control_characters

FORMULA_PREFIXES = ("=", "+", "-", "@")
"""A spreadsheet evaluates a cell that starts with one of these as a formula."""

type Printer = Callable[[FileResult], None]
type Row = list[str | float]


def create_printer(output_format: str, classes: Sequence[str], has_video: bool) -> Printer:
    """The function that prints a result as "text", "json", "csv" or "counts". A CSV's header is printed now."""
    if output_format == "csv":
        return _create_csv_printer(["class", "score", "x0", "y0", "x1", "y1"], _format_box_rows, has_video)
    if output_format == "counts":
        return _create_csv_printer(classes, _format_count_rows, has_video)
    return print_json if output_format == "json" else print_text


def print_text(file_result: FileResult) -> None:
    """Print a table of an image's boxes, or one line with a frame's counts."""
    path, result, frame = file_result.path, file_result.result, file_result.frame
    if frame is not None:
        counts = ", ".join(f"{count} {name}" for name, count in result.counts.most_common())
        summary = counts or result.format_text("--conf ")
        print(escape_control_characters(f"{path}, frame {frame.number}, {frame.time:.3f} s: {summary}"))
        return
    width, height = result.size
    drawing_note = f", drawn in {file_result.drawing_path}" if file_result.drawing_path else ""
    print(escape_control_characters(f"{path} ({width} x {height}){drawing_note}"))
    print(result.format_text("--conf "), end="\n\n")


def print_json(file_result: FileResult) -> None:
    """Print one line of JSON."""
    print(json.dumps({"image": file_result.path} | _get_frame_fields(file_result) | file_result.result.to_dict()))


def _get_frame_fields(file_result: FileResult) -> dict[str, float]:
    frame = file_result.frame
    return {} if frame is None else {"frame": frame.number, "time": round(frame.time, 6)}


def _create_csv_printer(
    columns: Sequence[str], format_rows: Callable[[Result], Iterable[Row]], has_video: bool
) -> Printer:
    """Print the header. The returned function prints `format_rows`, each after the image and the frame."""
    frame_columns = ["frame", "time"] if has_video else []
    csv.writer(sys.stdout, lineterminator="\n").writerow(["image", *frame_columns, *map(escape_csv_cell, columns)])
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")

    def print_rows(file_result: FileResult) -> None:
        frame_fields = _get_frame_fields(file_result)
        source = [escape_csv_cell(file_result.path), *(frame_fields.get(name, "") for name in frame_columns)]
        writer.writerows(source + row for row in format_rows(file_result.result))

    return print_rows


def _format_box_rows(result: Result) -> list[Row]:
    cells = {name: escape_csv_cell(name) for name in result.classes}
    return [[cells[box["class"]], box["score"], *box["box"]] for box in result.to_dict()["detections"]]


def _format_count_rows(result: Result) -> list[Row]:
    return [[*np.bincount(result.labels, minlength=len(result.classes)).tolist()]]


def escape_csv_cell(text: str) -> str:
    """`text` in a form that a spreadsheet shows as text. If it could be a formula, an apostrophe is prepended."""
    text = "".join(escape_control_characters(char) if unicodedata.category(char) == "Cc" else char for char in text)
    normalized = unicodedata.normalize("NFKC", text).lstrip()  # some spreadsheets also accept full-width signs
    return f"'{text}" if normalized.startswith(FORMULA_PREFIXES) else text
