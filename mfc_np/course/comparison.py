"""Comparing an answer's result with the expected one, and printing both."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from mfc_np.arrays import Array

RELATIVE_TOLERANCE = 2e-4
ABSOLUTE_TOLERANCE = 1e-5
"""It is multiplied by 1 plus the largest expected magnitude, because rounding errors grow with the terms of a sum."""

MAX_PRINTED_SIZE = 100
"""Of an array with more elements, only the shape is printed."""


def compare_elements(actual: Array, expected: Array) -> Array:
    """A boolean array of the same shape: whether each element is within the tolerance. NaN equals NaN."""
    magnitude = np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
    return np.isclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE * (1 + magnitude), equal_nan=True)


def results_match(actual: Any, expected: Any, output_names: Sequence[str]) -> bool:
    """Whether two results have equal shapes and values, whatever their types."""
    try:
        pairs = zip(actual, expected, strict=True) if output_names else [(actual, expected)]
        arrays = [(np.asarray(a, float), np.asarray(b, float)) for a, b in pairs]
    except (TypeError, ValueError):
        return False
    return all(a.size == b.size == 0 or (a.shape == b.shape and compare_elements(a, b).all()) for a, b in arrays)


def describe_difference(actual: Any, expected: Any, output_names: Sequence[str]) -> str | None:
    """How a returned value differs from the expected one, or None if it does not."""
    if not output_names:
        return _describe_array_difference("the result", actual, expected)
    if not isinstance(actual, tuple | list) or len(actual) != len(output_names):
        return f"It must return {len(output_names)} values: {', '.join(output_names)}."
    return next(filter(None, map(_describe_array_difference, output_names, actual, expected)), None)


def _describe_array_difference(name: str, value: Any, expected: Any) -> str | None:
    if value is ...:
        return f"It returned ... as {name}. Replace the ... with your code."
    try:
        actual = np.asarray(value)
    except (TypeError, ValueError):  # for example, lists of different lengths
        actual = np.array(None)
    if actual.dtype.kind not in "biuf":
        return f"It returned {textwrap.shorten(repr(value), 100)}, but {name} must be a number or an array of numbers."
    expected = np.asarray(expected)
    if actual.size == expected.size == 0:
        return None

    if actual.shape != expected.shape:
        message = f"The shape of {name} is {actual.shape}, but it should be {expected.shape}."
    elif not (is_equal := compare_elements(actual, expected)).all():
        message = f"The shape of {name} is right, but the values are not." if actual.ndim else "The value is wrong."
        if actual.size > MAX_PRINTED_SIZE:
            index = tuple(np.argwhere(~is_equal)[0].tolist())
            message += f" {np.count_nonzero(~is_equal):,} of {actual.size:,} differ. The first is at {list(index)}:"
            actual, expected = np.asarray(actual[index]), np.asarray(expected[index])
    elif expected.dtype.kind == "i" and actual.dtype.kind == "f":
        return f"The values of {name} are right, but they must be integers, not floats."
    else:
        return None
    return "\n".join([message, format_variable("yours", actual), format_variable("expected", expected)])


def format_variable(name: str, value: Any) -> str:
    """An indented `name = value`. An array has one line for each row, and its shape."""
    prefix = f"    {name} = "
    if callable(value):
        return f"{prefix}a correct function"
    if not isinstance(value, np.ndarray):
        return f"{prefix}{value!r}"
    if value.size > MAX_PRINTED_SIZE:
        return f"{prefix}an array of shape {value.shape}"
    if value.ndim == 0:
        return f"{prefix}{_format_number(value.item())}"
    numbers = [_format_number(number) for number in value.ravel().tolist()]
    width = max(map(len, numbers), default=0) if value.ndim > 1 else 0
    cells = np.array([number.rjust(width) for number in numbers], str).reshape(value.shape)
    row_axis_count = 1 if value.ndim <= 2 else 2  # a row of a map is (columns, channels)
    return f"{prefix}{_format_cells(cells, row_axis_count, len(prefix))}   (array of shape {value.shape})"


def _format_number(number: float) -> str:
    return f"{number + 0:.6g}"  # adding 0 turns -0.0 into 0.0


def _format_cells(cells: Array, row_axis_count: int, indent: int) -> str:
    """Nested lists of the strings in `cells`. The last `row_axis_count` axes share a line."""
    if cells.ndim == 1:
        return f"[{', '.join(cells)}]"
    separator = ", " if cells.ndim <= row_axis_count else ",\n" + " " * (indent + 1)
    return f"[{separator.join(_format_cells(part, row_axis_count, indent + 1) for part in cells)}]"
