"""Record parts of the notebooks' arrays for the astronaut. `check` tries each exercise on them, without a backbone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import mfc_np
from experiments.common import load_multifc
from mfc_np import boxes as box_ops
from mfc_np import nn
from mfc_np.arrays import Array, Arrays
from mfc_np.backbones.layers import Conv, forward
from mfc_np.baselines.shared_map.model import to_cells
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.course import photo
from mfc_np.course.exercises.baselines import ASTRONAUT_BOX
from mfc_np.course.exercises.cases import NOTEBOOK_ARRAYS_PATH
from mfc_np.data.images import read_photo
from mfc_np.multifc.blobs import blobs
from mfc_np.multifc.experts import experts
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.neck import neck
from mfc_np.multifc.pyramid import plan_pyramid, pyramid
from mfc_np.multifc.windows import canvas_boxes, image_boxes, sub_windows
from mfc_np.runtime import storage

ROW_COUNT = 48
"""The number of detections, windows and tokens that are kept."""

HIDDEN_WIDTH = 24
"""The number of fcA's units that are kept."""


def record_detections() -> Arrays:
    """Notebook 1: the best detections of `resnet18`."""
    result = mfc_np.load("resnet18")(photo("astronaut"), conf=0)
    return {f"detection_{name}": getattr(result, name)[:ROW_COUNT] for name in ("boxes", "scores", "labels")}


def record_paper_stages(model: MultiFC) -> Arrays:
    """Notebooks 2 to 6: conv1's output, a feature map, one expert, and some windows with their scores for "person"."""
    image, trunk, backbone = photo("astronaut"), model.trunk, model.trunk.architecture
    levels = plan_pyramid(image.size, backbone, 2, square=True)
    inputs = [trunk.preprocess(canvas[None]) for canvas in pyramid(image, levels, backbone)]
    conv1 = next(layer for layer in backbone.layers if isinstance(layer, Conv))
    conv1_output = forward([conv1], trunk.weights, inputs[0])
    conv1_output *= 2000 / conv1_output.max()  # as in notebook 2: LRN hardly changes ResNet's small values
    maps = [backbone.forward(trunk.weights, x)[0][0] for x in inputs]
    windows = sub_windows([feature_map.shape[:2] for feature_map in maps], backbone.blob)
    neck_outputs = neck(blobs(maps, windows, backbone.blob), model.weights)
    logits, _ = experts(neck_outputs, np.bincount(windows.shape).tolist(), model.weights)
    boxes = box_ops.clip(image_boxes(windows, levels, canvas_boxes(windows, backbone)), image.size)
    indices = np.linspace(0, len(windows) - 1, ROW_COUNT).astype(int)
    return {
        "conv1_output": conv1_output[:, 8:15, 20:28],
        "feature_map": maps[1][:8, :8],
        "neck_outputs": neck_outputs[:6],
        "fcA/weight": model.weights["fcA/weight"][0, :, :HIDDEN_WIDTH],
        "fcA/bias": model.weights["fcA/bias"][0, :HIDDEN_WIDTH],
        "fcB/weight": model.weights["fcB/weight"][0, :HIDDEN_WIDTH],
        "fcB/bias": model.weights["fcB/bias"][0],
        "logits": logits[indices],
        "window_boxes": boxes[indices],
        "window_scores": nn.softmax(logits)[indices, model.classes.index("person")],
    }


def record_transformer_block() -> Arrays:
    """Notebook 8: tokens that enter block 10 of DINOv2, and the query, key and value of its first head."""
    tokens, head_inputs = [], []

    def layer_norm(x: Array, gain: Array, bias: Array) -> Array:
        tokens.append(x)
        return nn.layer_norm(x, gain, bias)

    def attention(query: Array, key: Array, value: Array, heads: int) -> Array:
        head_inputs.append((tokens[-1], *(x[:, : x.shape[1] // heads] for x in (query, key, value))))
        return nn.attention(query, key, value, heads)

    load_multifc("dinov2").plain(layer_norm=layer_norm, attention=attention)(photo("astronaut"), levels=1)
    block_tokens, query, key, value = (x[:: len(x) // ROW_COUNT][:ROW_COUNT] for x in head_inputs[9])
    return {"tokens": block_tokens[:8], "query": query, "key": key, "value": value}


def record_shared_map_region() -> Arrays:
    """Notebook 11: eight channels of Fast R-CNN's shared map, under the astronaut's box."""
    model, image = mfc_np.load("fast-rcnn"), photo("astronaut")
    level = model.plan(image.size)
    x0, y0, x1, y1 = to_cells(ASTRONAUT_BOX[None], level, model.trunk.architecture)[0].astype(int)
    return {"shared_map_region": model.convolve(read_photo(image), level)[0, y0:y1, x0:x1, :8]}


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.notebook_arrays", __doc__)
    parser.add_argument("--model", default="resnet18-paper", help="the paper's network (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=NOTEBOOK_ARRAYS_PATH, metavar="FILE")
    args = parser.parse_args(argv)
    arrays = record_detections() | record_paper_stages(load_multifc(args.model))
    arrays |= record_transformer_block() | record_shared_map_region()
    with storage.atomic_write(args.out) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **arrays)
    return 0


if __name__ == "__main__":
    run_command(main)
