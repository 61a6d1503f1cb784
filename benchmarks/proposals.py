"""Our selective search against OpenCV's: recall and mean best IoU for each number of boxes, and time."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import mfc_np
from experiments.common import format_markdown_table
from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.baselines.common.selective_search import selective_search
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.data.images import DecodedImage
from mfc_np.defaults import MAX_PROPOSALS
from mfc_np.runtime.progress import track_progress


def run_opencv_search(image: DecodedImage) -> Array:
    """Return the (N, 4) boxes of OpenCV's fast mode. It needs opencv-contrib-python-headless."""
    import cv2

    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(np.ascontiguousarray(np.asarray(image.pixels)[:, :, ::-1]))
    search.switchToSelectiveSearchFast()
    xywh = search.process().astype(np.float32)
    return np.concatenate([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], axis=1)


SEARCHES: dict[str, tuple[Callable[[DecodedImage], Array], tuple[int, ...]]] = {
    "ours, quick": (partial(selective_search, count=500), (100, 300, 500)),
    "ours, thorough": (partial(selective_search, count=MAX_PROPOSALS), (1000, 2000, MAX_PROPOSALS)),
    "OpenCV, fast mode": (run_opencv_search, (100, 300, 500, 1000, 2000, MAX_PROPOSALS)),
}
"""Each search's function, and the numbers of boxes at which it is measured."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("benchmarks.proposals", __doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--images", type=arguments.create_number_parser(int, 1, 10**6), default=100, metavar="N")
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    args = parser.parse_args(argv)
    samples = mfc_np.read_dataset(args.data, subset=args.images).samples

    seconds, box_counts, best_ious = defaultdict(list), defaultdict(list), defaultdict(list)
    for sample in track_progress(samples, "searching", len(samples)):
        image = sample.read()
        object_boxes = sample.boxes[~sample.difficult]
        for name in args.searches:
            search, max_counts = SEARCHES[name]
            start = time.perf_counter()
            proposals = search(image)
            seconds[name].append(time.perf_counter() - start)
            for max_count in max_counts:
                box_counts[name, max_count].append(len(proposals[:max_count]))
                best_ious[name, max_count].append(box_ops.iou(object_boxes, proposals[:max_count]).max(axis=1))

    labels = np.concatenate([sample.labels[~sample.difficult] for sample in samples])
    rows = []
    for (name, max_count), image_ious in best_ious.items():
        class_ious = [np.concatenate(image_ious)[labels == label] for label in np.unique(labels)]
        recall = np.mean([(ious >= 0.5).mean() for ious in class_ious])
        mean_best_iou = np.mean([ious.mean() for ious in class_ious])
        cells = (f"{value:.2f}" for value in (recall, mean_best_iou, np.median(seconds[name])))
        rows.append([name, round(np.mean(box_counts[name, max_count])), *cells])
    print(format_markdown_table(["search", "boxes an image", "recall", "mean best IoU", "seconds"], rows))
    return 0


if __name__ == "__main__":
    run_command(main)
