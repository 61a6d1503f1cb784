"""Time one image, a list of images and a training step on the GPU, beside our plain layers and PyTorch.

A `network` row is from the pyramid's bytes on the host to fcB's outputs on the host. A `whole` row is from a decoded
image to its `Result`.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np
from PIL import Image

from benchmarks.gpu_checks import SCORE_TOLERANCE, run_cases
from benchmarks.seeded import (
    CASES,
    PHOTO,
    SMALL_CASES,
    compute_relative_error,
    compute_window_scores,
    make_seeded_model,
    render_canvases,
)
from benchmarks.timing import measure_median_seconds
from mfc_np.arrays import get_device_module, upload
from mfc_np.backbones import Trunk
from mfc_np.detections import MIN_CANDIDATE_SCORE

FLOAT16_TOLERANCE = 0.05
CANDIDATE_FRACTION = 0.01
"""In the `whole` rows, about this fraction of the windows' class scores is high enough for NMS."""


class PlainTrunk(Trunk):
    """A trunk that runs the plain layers, to measure what the GPU forms gain."""

    def __call__(self, canvases, with_passthrough=False):
        architecture, weights = self.architecture, self.weights.on_device
        pairs = [architecture.forward(weights, self.preprocess(stack)) for stack in upload(canvases, self.xp)]
        return [architecture.passthrough(*pair) if with_passthrough else pair[0] for pair in pairs]


@dataclass(frozen=True)
class Benchmark:
    """The device and the sizes that all the cases share."""

    xp: object
    torch_device: str | None
    batch_size: int
    round_count: int

    def print_time(self, name: str, run: Callable[[], object], count: int = 1, unit: str = "image", note: str = ""):
        """Print the median time of `run`, which processes `count` images or steps."""
        seconds = measure_median_seconds({name: run}, self.round_count, pause_seconds=0)[name]
        print(f"{name:<64}{1000 * seconds / count:9.2f} ms/{unit}{note}")

    def time_network(self, name: str, model, runners: dict[str, Callable], batch_size: int) -> bool:
        """Time functions of the canvases, and return whether their outputs agree with the model's."""
        canvases = render_canvases(model, load_image(), batch_size)
        expected, has_passed = compute_window_scores(model, canvases), True
        for runner_name, run in runners.items():
            error = compute_relative_error(run(canvases), expected)
            agrees = error < (FLOAT16_TOLERANCE if "float16" in runner_name else SCORE_TOLERANCE)
            note = f"  error {error:.1e}{'' if agrees else ' DISAGREES'}"
            row_name = f"{name}, network, batch {batch_size}: {runner_name}"
            self.print_time(row_name, partial(run, canvases), batch_size, note=note)
            has_passed &= agrees
        return has_passed

    def time_model(self, name: str, model) -> bool:
        """Time the model with its GPU forms and with the plain layers."""
        plain_model = copy.copy(model)
        plain_model.trunk = copy.copy(model.trunk)
        plain_model.trunk.__class__ = PlainTrunk
        runners = {
            "mfc_np": partial(compute_window_scores, model),
            "mfc_np, plain trunk": partial(compute_window_scores, plain_model),
        }
        outcomes = [self.time_network(name, model, runners, batch_size) for batch_size in (1, self.batch_size)]
        image, model = load_image(), suppress_most_windows(model)
        self.print_time(f"{name}, whole, one image: mfc_np", partial(model, image))
        images = [image] * 2 * self.batch_size
        self.print_time(f"{name}, whole, list of {len(images)}: mfc_np", partial(model, images), len(images))
        self.print_time(f"{name}, whole, one image: mfc_np, model.plain()", partial(model.plain(), image))
        return all(outcomes)

    def time_torch(self, name: str, model) -> bool:
        """Time the same network in PyTorch. Like ours, its float32 does not use TF32."""
        import torch

        from benchmarks.torch_peer import build_torch_runners

        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        canvases, runners = render_canvases(model, load_image()), {}
        for dtype in ("float32", "float16"):
            layouts = build_torch_runners(model, canvases, False, self.torch_device, dtype=getattr(torch, dtype))
            runners |= {f"torch, {dtype}, {layout}": run for layout, run in layouts.items()}
        outcomes = [self.time_network(name, model, runners, batch_size) for batch_size in (1, self.batch_size)]
        return all(outcomes)

    def time_training_step(self) -> bool:
        """Time one step of the `resnet18` heads."""
        from benchmarks.training import build_steps

        for name, step in build_steps(self.xp, self.torch_device).items():
            self.print_time(f"training step: {name}", step, unit="step")
        return True


def suppress_most_windows(model):
    """A copy of a seeded model with a larger background bias, so that few windows reach NMS, as after training.

    Seeded weights give every class about the same score in every window. NMS would then take most of the time.
    """
    class_count = len(model.classes)
    (outputs,) = compute_window_scores(model, render_canvases(model, load_image()))
    log_odds = outputs[:, :class_count] - outputs[:, class_count, None]
    bias = model.weights["fcB/bias"].copy()
    bias[:, class_count] += np.quantile(log_odds, 1 - CANDIDATE_FRACTION) - np.log(MIN_CANDIDATE_SCORE)
    suppressed_model = copy.copy(model)
    suppressed_model.weights = dict(model.weights) | {"fcB/bias": bias}
    return suppressed_model


def load_image() -> Image.Image:
    """A photograph of VOC's usual size."""
    return Image.open(PHOTO).resize((500, 375))


def find_torch_device(small: bool) -> str | None:
    """PyTorch's device, or None if it cannot use the GPU. With `small`, the CPU is accepted."""
    if not find_spec("torch"):
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu" if small else None


def main(argv=None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use tiny networks and batches")
    args = parser.parse_args(argv)
    xp, torch_device = get_device_module("gpu"), find_torch_device(args.small)
    print(f"PyTorch runs on {torch_device}" if torch_device else "no PyTorch with CUDA, so its rows are left out")
    benchmark = Benchmark(xp, torch_device, *((2, 1) if args.small else (16, 7)))

    cases = {}
    for name, case in (SMALL_CASES if args.small else CASES).items():
        model = make_seeded_model(*case, xp)
        cases[name] = partial(benchmark.time_model, name, model)
        if torch_device:
            cases[f"{name} in PyTorch"] = partial(benchmark.time_torch, name, model)
    return run_cases(cases | {"training step": benchmark.time_training_step})


if __name__ == "__main__":
    sys.exit(main())
