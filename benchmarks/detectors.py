"""Accuracy against time for every detector and for DETR, on the same images: our version of the paper's table 1."""

import argparse
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

import mfc_np
from benchmarks import accuracy_cache, detr_processing
from benchmarks.detector_chart import STAGES, Measurement, draw_chart
from benchmarks.timing import PAUSE_SECONDS, describe_machine
from experiments.common import format_markdown_table
from mfc_np import models
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.data.dataset import Dataset
from mfc_np.errors import MfcError
from mfc_np.metrics.report import compute_metrics
from mfc_np.result import Result
from mfc_np.runtime.progress import track_progress

METHOD_STAGES = {
    "propose": "proposals",
    "classify": "classification",
    "score_images": "classification",
    "locate": "regression",
    "postprocess": "regression",
}
"""The stage of each of a model's methods. The rest of a call, resizing and the trunk, counts as "convolutions"."""

METRICS = ("classification", "point", "box")
DINOV2_SIZES = (280, 336, 392)
DETR_SIZES = (256, 320, 400)


@dataclass(frozen=True)
class Entry:
    """A detector in the benchmark."""

    name: str
    family: str
    cache_key: str
    implementations: dict[str, Callable[[Image.Image], Result]]
    """Equivalent functions, by framework. The fastest one's time is reported."""
    stage_seconds: Counter[str] = field(default_factory=Counter)
    """The implementations add the time of each stage to this."""


def load_model_entry(specification: str) -> Entry:
    """Load MODEL or MODEL@SIZE, where MODEL is a name or a file, and SIZE is its `image_size`."""
    model_name, separator, size = specification.rpartition("@")
    if not (separator and size.isdecimal()):
        model_name, size = specification, ""
    model = mfc_np.load(model_name)
    digest = hashlib.sha256(b"".join(model.weights[name].tobytes() for name in sorted(model.weights))).hexdigest()
    # Tiles run concurrently, so their stage times would overlap.
    detect = partial(model, conf=0, tiles=False, image_size=int(size) if size else None)
    name = Path(model_name).stem + (f"@{size}" if size else "")
    family = "MultiFC" if model.detector_type == "multifc" else "baseline"
    entry = Entry(name, family, f"{digest}@{size}", {"NumPy": detect})

    def call_timed(method: Callable[..., Any], stage: str, *args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        value = method(*args, **options)
        entry.stage_seconds[stage] += time.perf_counter() - start
        return value

    for method_name, stage in METHOD_STAGES.items():
        if hasattr(model, method_name):
            setattr(model, method_name, partial(call_timed, getattr(model, method_name), stage))
    return entry


def load_detr_entries(sizes: Sequence[int], classes: Sequence[str]) -> list[Entry]:
    """Return an entry for DETR at each of `sizes`, the length of the image's shorter side."""
    if not sizes:
        return []
    from benchmarks import detr

    network = detr.Network()
    coco_indices = detr_processing.map_classes(classes, network.classes)
    runners = detr.create_runners(network)

    def detect(run: detr.Runner, size: int, image: Image.Image) -> Result:
        logits, boxes = run(detr_processing.preprocess(image, size))
        return detr_processing.postprocess(logits, boxes, image.size, classes, coco_indices)

    return [
        Entry(
            f"detr@{size}",
            "DETR",
            f"{network.digest}@{size}",
            {framework: partial(detect, run, size) for framework, run in runners.items()},
        )
        for size in sizes
    ]


def measure_accuracy(entry: Entry, dataset: Dataset) -> dict[str, float]:
    """Return the mean APs of the first implementation of `entry`. Its results are cached."""
    detect = next(iter(entry.implementations.values()))
    results = accuracy_cache.get_results(entry.name, entry.cache_key, detect, dataset)
    return compute_metrics(dataset, results[0].classes, results).mean


def select_timing_images(dataset: Dataset, count: int) -> list[Image.Image]:
    """Decode up to `count` images of the most frequent size, so that ONNX Runtime can use a static graph."""
    ((size, _),) = Counter(sample.size for sample in dataset.samples).most_common(1)
    samples = [sample for sample in dataset.samples if sample.size == size][:count]
    return [sample.read().pixels.copy() for sample in samples]


def measure_times(entries: Sequence[Entry], images: Sequence[Image.Image]) -> list[dict[str, Counter[str]]]:
    """Return, for each entry and framework, the median seconds of each stage, and of a whole call as "total".

    The detectors alternate on each image, so that a change in the machine's load affects all of them equally.
    """
    for entry in entries:  # the warm-up call prepares the weights and exports the graphs
        expected, *others = (detect(images[0]) for detect in entry.implementations.values())
        if not all(accuracy_cache.results_match(actual, expected) for actual in others):
            raise MfcError(f"{entry.name}: the results of {' and '.join(entry.implementations)} differ")

    calls: list[dict[str, list[Counter[str]]]] = [{name: [] for name in entry.implementations} for entry in entries]
    for image in track_progress(images, "timing", len(images)):
        for entry, entry_calls in zip(entries, calls, strict=True):
            for framework, detect in entry.implementations.items():
                entry.stage_seconds.clear()
                time.sleep(PAUSE_SECONDS)
                start = time.perf_counter()
                detect(image)
                entry.stage_seconds["total"] = time.perf_counter() - start
                entry_calls[framework].append(entry.stage_seconds.copy())
    return [
        {
            framework: Counter({stage: median(call[stage] for call in timings) for stage in timings[0]})
            for framework, timings in entry_calls.items()
        }
        for entry_calls in calls
    ]


def create_measurement(entry: Entry, mean_ap: dict[str, float], times: dict[str, Counter[str]]) -> Measurement:
    """Combine an entry's APs with the times of its fastest framework."""
    seconds = min(times.values(), key=lambda seconds: seconds["total"])
    stage_seconds = {stage: seconds[stage] for stage in STAGES}
    stage_seconds["convolutions"] = seconds["total"] - sum(stage_seconds.values())
    return Measurement(
        entry.name, entry.family, mean_ap, seconds["total"], {} if entry.family == "DETR" else stage_seconds
    )


def interpolate_seconds(measurements: Sequence[Measurement], box_ap: float) -> float | None:
    """Return the least time in which `measurements` reach `box_ap`, or None if it is outside their range of APs.

    The logarithm of the time is interpolated linearly. That gives a lower time than interpolating the time itself.
    """
    frontier: list[Measurement] = []
    for measurement in sorted(measurements, key=lambda item: item.seconds):
        if not frontier or measurement.mean_ap["box"] > frontier[-1].mean_ap["box"]:
            frontier.append(measurement)
    aps = [item.mean_ap["box"] for item in frontier]
    if not aps or not aps[0] <= box_ap <= aps[-1]:
        return None
    return float(np.exp(np.interp(box_ap, aps, np.log([item.seconds for item in frontier]))))


def format_measurements(measurements: Sequence[Measurement]) -> str:
    """Return a Markdown table. Its last column is DETR's time at the row's box AP, divided by the row's time."""
    detr_measurements = [item for item in measurements if item.family == "DETR"]
    rows = []
    for item in measurements:
        times = [item.seconds, *map(item.stage_seconds.get, STAGES)]
        milliseconds = ["" if seconds is None else f"{1000 * seconds:,.0f}" for seconds in times]
        detr_seconds = None if item.family == "DETR" else interpolate_seconds(detr_measurements, item.mean_ap["box"])
        ratio = "" if detr_seconds is None else f"{detr_seconds / item.seconds:.2f}"
        name = f"`{item.name}` (MultiFC)" if item.family == "MultiFC" else f"`{item.name}`"
        rows.append([name, *(item.mean_ap[metric] for metric in METRICS), *milliseconds, ratio])
    header = ["model", *(f"{metric} AP" for metric in METRICS), "ms an image", *STAGES, "DETR's time over this"]
    return format_markdown_table(header, rows)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    default_models = [name for name in models.list_pretrained_models() if name != "dinov2"]
    default_models += [f"dinov2@{size}" for size in DINOV2_SIZES]
    parser = arguments.create_parser("benchmarks.detectors", __doc__)
    parse_count, parse_size = (arguments.create_number_parser(int, minimum, 10**6) for minimum in (1, 32))
    add = parser.add_argument
    add("--data", required=True)
    add("--images", type=parse_count, default=200, metavar="N", help="for accuracy (default: %(default)s)")
    add("--timing-images", type=parse_count, default=15, metavar="N", help="default: %(default)s")
    add(
        "--models", nargs="*", default=default_models, metavar="NAME|FILE[@SIZE]", help="default: all pretrained models"
    )
    add("--detr-sizes", nargs="*", type=parse_size, default=DETR_SIZES, metavar="N", help="default: %(default)s")
    output = parser.add_mutually_exclusive_group(required=True)
    output.add_argument("--out", type=Path, metavar="FIGURE.png")
    output.add_argument(
        "--accuracy-only", action="store_true", help="only fill the cache of results, and print the APs"
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    dataset = mfc_np.read_dataset(args.data, subset=args.images)
    entries = [*map(load_model_entry, args.models), *load_detr_entries(args.detr_sizes, dataset.classes)]
    mean_aps = [measure_accuracy(entry, dataset) for entry in entries]
    if args.accuracy_only:
        rows = [[entry.name, *map(mean_ap.get, METRICS)] for entry, mean_ap in zip(entries, mean_aps, strict=True)]
        print(format_markdown_table(["model", *(f"{metric} AP" for metric in METRICS)], rows))
        return 0

    images = select_timing_images(dataset, args.timing_images)
    times = measure_times(entries, images)
    measurements = list(map(create_measurement, entries, mean_aps, times))
    width, height = images[0].size
    title = f"AP on {len(dataset.samples)} images, time on {len(images)} of {width} x {height}; {describe_machine()}"
    print(title, format_measurements(measurements), sep="\n\n")
    for entry, entry_times in zip(entries, times, strict=True):
        if len(entry_times) > 1:
            print(f"{entry.name}:", ", ".join(f"{name} {1000 * s['total']:,.0f} ms" for name, s in entry_times.items()))
    draw_chart(measurements, title).savefig(args.out, dpi=100)
    return 0


if __name__ == "__main__":
    run_command(main)
