"""The strategies from which Hypothesis draws the laws' inputs."""

import numpy as np
from hypothesis import strategies as st

from mfc_np.backbones import ARCHITECTURES
from mfc_np.multifc.windows import window_shapes

# A stride-8 backbone has another pyramid. Its laws are in tests/multifc/test_dense.py.
backbone_names = sorted(name for name in ARCHITECTURES if not ARCHITECTURES[name].dense)
backbones = st.sampled_from(backbone_names).map(ARCHITECTURES.get)
conv_nets = backbones.filter(lambda backbone: not backbone.one_pass)
blob_sizes = st.sampled_from([6, 7])
map_sizes = st.tuples(st.integers(7, 13), st.integers(7, 13))
image_sizes = st.tuples(st.integers(1, 5000), st.integers(1, 5000))
level_counts = st.integers(1, 3)


def shape_lists(blob):
    """The paper's nine window shapes, or any other (height, width) pairs that fit in a blob of this size."""
    shape = st.tuples(st.integers(1, blob), st.integers(1, blob))
    return st.just(window_shapes(blob)) | st.lists(shape, min_size=1, max_size=4, unique=True)


blobs_and_shapes = blob_sizes.flatmap(lambda blob: st.tuples(st.just(blob), shape_lists(blob)))


def box_lists(min_count=0, max_count=6):
    """(N, 4) boxes with integer coordinates, none empty."""
    xywh_box = st.tuples(st.integers(0, 300), st.integers(0, 300), st.integers(1, 250), st.integers(1, 250))
    xyxy_box = xywh_box.map(lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3]))
    lists = st.lists(xyxy_box, min_size=min_count, max_size=max_count)
    return lists.map(lambda rows: np.array(rows, np.float32).reshape(-1, 4))
