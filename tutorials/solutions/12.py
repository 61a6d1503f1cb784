"""Worked solutions for notebook 12, Property-based testing."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st


def my_mirror(boxes, width):
    x0, y0, x1, y1 = boxes.T
    # An edge at x moves to width - x. That turns the right edge into the left one, so the two are swapped.
    return np.stack([width - x1, y0, width - x0, y1], axis=1)


def my_windows_over(cell, map_size, window_size):
    # A window covers the cell if it starts between cell - window_size + 1 and cell.
    # It must also lie inside the map, so it starts between 0 and map_size - window_size.
    min_start = max(cell - window_size + 1, 0)
    max_start = min(cell, map_size - window_size)
    return max_start - min_start + 1


@given(window_size=st.integers(1, 6), margin=st.integers(0, 20))
def test_counts_add_up_to_cells_of_all_windows(window_size, margin):
    # Drawing the margin, and not the map's size, guarantees that a window fits.
    map_size = window_size + margin
    # Count the pairs of a window and a cell under it in two ways: cell by cell, and window by window.
    count_by_cell = sum(my_windows_over(cell, map_size, window_size) for cell in range(map_size))
    count_by_window = (map_size - window_size + 1) * window_size
    assert count_by_cell == count_by_window
