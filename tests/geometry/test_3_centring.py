"""Where does a window lie in its blob?"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mfc_np.arrays import to_host
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.fast.blobs import PADDING, compute_blob_indices
from mfc_np.multifc.windows import sub_windows
from tests.geometry.strategies import blobs_and_shapes, map_sizes
from tests.support.helpers import random_normal


@given(st.lists(map_sizes, min_size=1, max_size=3), blobs_and_shapes, st.data())
def test_a_blob_is_its_window_centred_in_zeros(xp, sizes, blob_and_shapes, data):
    """A margin of 2 is one cell at each end. A margin of 1 cannot be split, so it goes below or to the right."""
    maps = [random_normal(seed, *size, 2) for seed, size in enumerate(sizes)]
    blob, shapes = blob_and_shapes
    windows = sub_windows(sizes, blob, shapes)
    windows = windows[np.array(data.draw(st.lists(st.integers(0, len(windows) - 1), min_size=5, max_size=5)))]
    actual = to_host(blobs([xp.asarray(m) for m in maps], windows, blob))
    for index in range(len(windows)):
        window = windows[index]
        cells = maps[window.level][window.row :, window.column :][: window.height, : window.width]
        margins = [(margin // 2, margin // 2 + margin % 2) for margin in (blob - window.height, blob - window.width)]
        assert np.array_equal(actual[index], np.pad(cells, [*margins, (0, 0)]))


@given(blobs_and_shapes)
def test_the_cells_of_a_smaller_shape_are_a_subset_of_those_of_a_larger_one(blob_and_shapes):
    """The shapes nest. That is why fc6 can be added up from parts, without building any blob."""
    blob, shapes = blob_and_shapes
    windows = sub_windows([(blob, blob)], blob, shapes)
    is_filled = compute_blob_indices(windows, [(blob, blob)], blob) != PADDING
    is_smaller = (windows.height[:, None] <= windows.height) & (windows.width[:, None] <= windows.width)
    assert np.array_equal((is_filled[:, None] <= is_filled).all(axis=(2, 3)), is_smaller)
