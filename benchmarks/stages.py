"""Time each stage on one image, with the share of this machine's matmul rate that it reaches, and the peak memory.

The host's stages run on the CPU even with a GPU. The network's stages run on the model's device.
"""

import argparse
import json
import math
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import mfc_np
from benchmarks.seeded import CASES, make_seeded_model
from benchmarks.timing import describe_machine, measure_matmul_rate, measure_median_seconds
from mfc_np.backbones import ConvNet, fast
from mfc_np.backbones.dinov2 import Transformer
from mfc_np.backbones.fast import tiled
from mfc_np.backbones.layers import Conv, Pool, Residual
from mfc_np.detector import Options
from mfc_np.features.cache import render_levels
from mfc_np.multifc import refinement
from mfc_np.multifc.fast import heads
from mfc_np.multifc.fast import stages as fast_stages
from mfc_np.multifc.nested import split_kernel
from mfc_np.multifc.pyramid import feature_pyramid
from mfc_np.nn.padding import compute_output_size
from mfc_np.visualization.tables import format_table

ROUND_COUNT = 5
POSTPROCESSING, REFINER = "maps, points, boxes", "refiner"


class TimedStage(NamedTuple):
    name: str
    run: Callable[[], object]
    multiplications: int = 0
    on_host: bool = False


def count_conv_multiplications(layers, weights, size) -> tuple[int, tuple[int, ...]]:
    """The multiplications by weights that the fast layers make on a (height, width) input, and the output's size."""
    total = 0
    for layer in layers:
        if isinstance(layer, Residual):
            total += count_conv_multiplications(layer.shortcut, weights, size)[0]
            count, size = count_conv_multiplications(layer.branch, weights, size)
            total += count
        elif isinstance(layer, Conv | Pool):
            size = tuple(compute_output_size(length, layer.kernel, layer.stride, layer.pad) for length in size)
        if isinstance(layer, Conv) and (tile_size := tiled.choose_tile_size(layer)):
            tile_count = math.prod(math.ceil(length / tile_size) for length in size)
            total += tile_count * weights[f"{layer.name}/winograd"].size
        elif isinstance(layer, Conv):
            total += math.prod(size) * math.prod(layer.weight_shape)
    return total, size


def count_transformer_multiplications(backbone, size) -> int:
    patch_count = math.prod(map(backbone.count_cells, size))
    token_count, width = patch_count + 1, backbone.width
    per_block = 12 * token_count * width**2 + 2 * token_count**2 * width
    return patch_count * 3 * backbone.stride**2 * width + backbone.block_count * per_block


def iter_trunk_stages(trunk, canvases) -> Iterator[TimedStage]:
    """A `ConvNet` as two stages: the layers up to its first pooling, and the others. Any other trunk as one stage."""
    backbone, weights = trunk.architecture, trunk.prepared_weights
    maps = [trunk.preprocess(canvas) for canvas in canvases]
    if not isinstance(backbone, ConvNet) or backbone.one_pass:
        sizes = [x.shape[1:3] for x in maps] if isinstance(backbone, Transformer) else []
        count = sum(count_transformer_multiplications(backbone, size) for size in sizes)
        yield TimedStage("trunk", partial(backbone.fast_forward, weights, maps), count)
        return
    split_index = 1 + [type(layer) for layer in backbone.layers].index(Pool)
    for name, layers in (
        ("trunk, to its first pooling", backbone.layers[:split_index]),
        ("trunk, the rest", backbone.layers[split_index:]),
    ):
        count = sum(count_conv_multiplications(layers, weights, x.shape[1:3])[0] for x in maps)
        yield TimedStage(name, partial(fast.forward, layers, weights, maps), count)
        maps = fast.forward(layers, weights, maps)


def iter_head_stages(model, trunk_maps, levels) -> Iterator[TimedStage]:
    """The projections, the neck and the experts."""
    backbone, settings, weights = model.trunk.architecture, model.settings, model.weights.on_device

    def project():
        maps = [heads.project(x, weights) for x in trunk_maps] if settings.uses_projection else trunk_maps
        return feature_pyramid(maps[0], levels, backbone) if backbone.one_pass else maps

    def project_fine_maps():
        return [heads.project_fine_map(x, refinement.get_refiner_weights(weights)) for x in trunk_maps]

    projection_count = sum(x.size for x in trunk_maps) * settings.projection
    if settings.uses_projection:
        yield TimedStage("projection", project, projection_count)
    if settings.refine and not backbone.one_pass:
        yield TimedStage("refiner's projection", project_fine_maps, projection_count)

    maps, neck_weights = project(), model.neck_weights
    features, count = model.run_neck(maps), 0
    if settings.shapes is None:
        window_counts = heads.count_windows_by_shape(maps, model.window_shapes)
        count = int(np.dot(window_counts, [x.size for x in split_kernel(neck_weights["fc6/weight"], backbone.blob)]))
        count += len(features) * neck_weights["fc7/weight"].size if "fc7/weight" in neck_weights else 0
    yield TimedStage("neck", partial(model.run_neck, maps), count)
    count = len(features) * (weights["fcA/weight"][0].size + weights["fcB/weight"][0].size)
    yield TimedStage("experts", partial(model.run_experts, features, maps), count)


def iter_stages(model, path, options) -> Iterator[TimedStage]:
    """The stages of one call, in order. `POSTPROCESSING` includes `REFINER`, which is work for the device."""
    image = model.read_image(path, options)
    levels = model.plan_levels(image.size, options)
    trunk_levels = model.get_trunk_levels(levels, options.image_size)

    def decode():
        return model.read_image(path, options).pixels.load()

    def render():
        return [
            np.stack([canvas]) for canvas in render_levels(image, trunk_levels, model.trunk.architecture.mean_color)
        ]

    yield TimedStage("decoding", decode, on_host=True)
    yield TimedStage("pyramid", render, on_host=True)
    yield from iter_trunk_stages(model.trunk, render())
    trunk_maps = model.trunk(render(), model.settings.uses_passthrough)
    yield from iter_head_stages(model, trunk_maps, levels)
    (head,) = model.score_images(trunk_maps, levels)

    def postprocess():
        result = model.postprocess(head, levels, options)
        return result.apply_thresholds(model.get_score_thresholds(model.classes, options))

    if model.settings.refine:
        with (
            patch.object(fast_stages, "resample", wraps=fast_stages.resample) as resample,
            patch.object(fast_stages, "neck_on_blobs", wraps=fast_stages.neck_on_blobs) as neck,
        ):
            postprocess()
        calls = [partial(fast_stages.resample, *call.args) for call in resample.call_args_list]
        calls += [partial(fast_stages.neck_on_blobs, *call.args) for call in neck.call_args_list]
        box_count = sum(len(call.args[0]) for call in neck.call_args_list)
        count = box_count * model.weights[f"{refinement.WEIGHT_PREFIX}fc6/weight"].size
        yield TimedStage(REFINER, lambda: [call() for call in calls], count)
    yield TimedStage(POSTPROCESSING, postprocess, on_host=True)


def measure_stages(model, path, options) -> dict:
    """The milliseconds of the host, of the network and of a whole call, and each stage's milliseconds and GFLOP."""
    stages = list(iter_stages(model, path, options))
    runs = {stage.name: stage.run for stage in stages}
    runs["whole call"] = partial(model, path, **vars(options))
    milliseconds = {name: 1000 * measure_median_seconds({name: run}, ROUND_COUNT)[name] for name, run in runs.items()}
    milliseconds[POSTPROCESSING] -= milliseconds.get(REFINER, 0)
    return {
        "host_ms": sum(milliseconds[stage.name] for stage in stages if stage.on_host),
        "network_ms": sum(milliseconds[stage.name] for stage in stages if not stage.on_host),
        "whole_call_ms": milliseconds["whole call"],
        "stages": {
            stage.name: {"ms": milliseconds[stage.name], "gflop": 2e-9 * stage.multiplications, "host": stage.on_host}
            for stage in stages
        },
    }


def format_report(report: dict) -> str:
    network_gflop = sum(stage["gflop"] for stage in report["stages"].values())
    entries = [(name, stage["ms"], stage["gflop"]) for name, stage in report["stages"].items()]
    entries += [("host", report["host_ms"], 0), ("network", report["network_ms"], network_gflop)]
    entries += [("whole call", report["whole_call_ms"], network_gflop)]
    rows = [["stage", "ms", "GFLOP", "of matmul rate"]]
    for name, milliseconds, gflop in entries:
        work = [f"{gflop:.1f}", f"{1000 * gflop / milliseconds / report['matmul_gflops']:.0%}"] if gflop else ["", ""]
        rows.append([name, f"{milliseconds:.1f}", *work])
    return (
        f"{report['machine']}; matmul rate {report['matmul_gflops']:.0f} GFLOP/s\n{format_table(rows)}\n"
        f"peak memory in arrays: {report['peak_array_mb']:.0f} MB (benchmarks.commands measures the whole process)"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("--model", default="resnet18", help="a model, or 'paper' for the paper's network, seeded")
    parser.add_argument("--levels", type=int)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--conf", type=float)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with host_ms and network_ms")
    args = parser.parse_args(argv)
    options = Options(levels=args.levels, conf=args.conf, image_size=args.image_size, tiles=False)

    tracemalloc.start()
    model = make_seeded_model(*CASES["paper"]) if args.model == "paper" else mfc_np.load(args.model)
    model(args.image, **vars(options))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    report = measure_stages(model, args.image, options)
    report |= {"peak_array_mb": peak_bytes / 1e6, "matmul_gflops": measure_matmul_rate() / 1e9}
    report["machine"] = describe_machine()
    print(json.dumps(report) if args.json else format_report(report))


if __name__ == "__main__":
    main()
