"""Time mfc_np, PyTorch and ONNX Runtime on the same seeded weights and windows, from pyramid to window scores."""

import argparse
import json
import sys
from collections import Counter
from functools import partial
from itertools import groupby
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.seeded import CASES, compute_relative_error, compute_window_scores, make_seeded_model, render_canvases
from benchmarks.timing import describe_machine, measure_median_seconds
from benchmarks.torch_peer import build_onnx_runners, build_torch_runners
from mfc_np.runtime.parallel import get_thread_count
from mfc_np.visualization.tables import format_table

TOLERANCE = 1e-3


def select_fastest(runners, canvases):
    """The fastest of one peer's runners."""
    if len(runners) == 1:
        return next(iter(runners.values()))
    seconds = measure_median_seconds({name: partial(runner, canvases) for name, runner in runners.items()}, 2)
    return runners[min(seconds, key=seconds.get)]


def build_peers(model, canvases, nested: list[bool], compiled: bool):
    """Each peer, built for canvases of these sizes."""
    peers = {}
    for with_nesting in nested:
        suffix = ", nested fc6" if with_nesting else ""
        peers[f"torch{suffix}"] = select_fastest(
            build_torch_runners(model, canvases, with_nesting, compiled=compiled), canvases
        )
        peers[f"onnxruntime{suffix}"] = select_fastest(
            build_onnx_runners(model, canvases, with_nesting, get_thread_count()), canvases
        )
    return peers


def compare_with_peers(model, images, round_count: int, nested: list[bool], compiled: bool = True) -> Counter:
    """The sum over the images of the median seconds, for us and for each peer, after asserting that they agree."""

    def get_sizes(canvases):
        return [canvas.shape for canvas in canvases]

    seconds = Counter()
    by_size = sorted((render_canvases(model, image) for image in images), key=get_sizes)
    for _, (*same_size_canvases,) in groupby(by_size, get_sizes):
        networks = {"mfc_np": partial(compute_window_scores, model)} | build_peers(
            model, same_size_canvases[0], nested, compiled
        )
        for canvases in same_size_canvases:
            runs = {name: partial(run, canvases) for name, run in networks.items()}
            expected = compute_window_scores(model, canvases)
            for name, run in runs.items():
                assert (error := compute_relative_error(run(), expected)) < TOLERANCE, (
                    f"{name} disagrees with mfc_np by {error:.1e}"
                )
            seconds.update(measure_median_seconds(runs, round_count))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="print only each peer's time over ours")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which needs a C++ compiler")
    args = parser.parse_args()
    torch.set_num_threads(get_thread_count())

    ratios, rows = {}, [[describe_machine(), "ms an image", "over ours"]]
    for case in args.cases:
        nested = [False] if args.json else [False, True]
        seconds = compare_with_peers(make_seeded_model(*CASES[case]), args.images, args.rounds, nested, not args.eager)
        ratios[case] = {peer: round(seconds[peer] / seconds["mfc_np"], 2) for peer in ("torch", "onnxruntime")}
        for name, total in seconds.items():
            rows.append(
                [f"{case}: {name}", f"{1000 * total / len(args.images):.0f}", f"{total / seconds['mfc_np']:.2f}"]
            )
    print(json.dumps(ratios) if args.json else format_table(rows))


if __name__ == "__main__":
    main()
