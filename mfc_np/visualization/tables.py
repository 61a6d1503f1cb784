"""Aligned tables for a terminal."""

from collections.abc import Sequence
from statistics import median_low

from mfc_np.runtime.text import escape_control_characters

MAX_CELL_WIDTH = 32
"""A cell that is wider than this, and over twice its column's median width, does not widen the column."""


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """`rows` as lines of aligned columns. The first column is left-aligned, and the others are right-aligned."""
    columns = []
    for column_index, column in enumerate(zip(*rows, strict=True)):
        cells = [escape_control_characters(cell) for cell in column]
        widths = [_measure_width(cell) for cell in cells]
        max_width = max(MAX_CELL_WIDTH, 2 * median_low(widths))
        column_width = max(width for width in widths if width <= max_width)
        pads = [" " * (column_width - width) for width in widths]
        columns.append([pad + cell if column_index else cell + pad for cell, pad in zip(cells, pads, strict=True)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _measure_width(text: str) -> int:
    """The terminal columns that `text` occupies. A Chinese, Japanese or Korean character occupies two."""
    if text.isascii():  # the usual case does not wait for wcwidth's import
        return len(text)
    from wcwidth import wcswidth

    return wcswidth(text)
