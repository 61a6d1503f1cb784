"""Compare the GPU with the CPU: whole results of every type of detector, or short training runs."""

import argparse
import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import mfc_np
from benchmarks.seeded import (
    CASES,
    PHOTO,
    SMALL_CASES,
    TINY,
    TINY_VIT,
    compute_relative_error,
    make_seeded_detector,
    make_seeded_model,
    make_seeded_trunk,
)
from mfc_np import backbones, models
from mfc_np.arrays import Array, Arrays, get_device_module, to_host
from mfc_np.detector import Detector
from mfc_np.nn.optim import Optimizer
from tests.support.helpers import draw_scenes, make_small_settings

SCORE_TOLERANCE = 1e-3
MAP_TOLERANCE = 0.02
LOSS_TOLERANCE = 2e-3
GRADIENT_TOLERANCE = 1e-2
"""For each array, relative to its norm. Rounding can change whether a ReLU near 0 passes a gradient."""
MIN_MATCHED_FRACTION = 0.8
"""Seeded weights give many nearly equal scores, so rounding can change which box or point is the best."""
COMPARED_BOX_COUNT = 20
STEP_COUNT = 6


def run_cases(cases: Mapping[str, Callable[[], bool]]) -> int:
    """Run every case, even after one raises an exception. The result is an exit code: 1 if any case failed."""
    failed_names = []
    for name, run_case in cases.items():
        try:
            has_passed = run_case()
        except Exception:
            traceback.print_exc(file=sys.stdout)
            has_passed = False
        if not has_passed:
            failed_names.append(name)
    if failed_names:
        print(f"FAILED: {', '.join(failed_names)}")
    return int(bool(failed_names))


def compare_results(name: str, actual: mfc_np.Result, expected: mfc_np.Result) -> bool:
    """Print how far two results of one image differ, and return whether that is within the tolerances."""
    score_error = max(
        compute_relative_error(actual.class_scores, expected.class_scores),
        compute_relative_error(actual.point_scores, expected.point_scores),
    )
    map_error = 0 if expected.score_maps is None else compute_relative_error(actual.score_maps, expected.score_maps)
    point_matches = np.isclose(actual.points, expected.points, atol=0.02 * max(expected.size), equal_nan=True).all(1)
    best = slice(COMPARED_BOX_COUNT)
    box_matches = (
        (abs(expected.boxes[best, None] - actual.boxes).max(axis=2) < 0.5)
        & (abs(expected.scores[best, None] - actual.scores) < SCORE_TOLERANCE)
        & (expected.labels[best, None] == actual.labels)
    ).any(axis=1)
    has_passed = (
        score_error < SCORE_TOLERANCE
        and map_error < MAP_TOLERANCE
        and all(len(matches) and matches.mean() >= MIN_MATCHED_FRACTION for matches in (point_matches, box_matches))
    )
    print(
        f"{name}: score error {score_error:.1e}, score map error {map_error:.1e}, "
        f"{point_matches.sum()}/{len(point_matches)} points and {box_matches.sum()}/{len(box_matches)} boxes match"
        + ("" if has_passed else " DISAGREES")
    )
    return bool(has_passed)


def check_detector(name: str, build_model: Callable, xp) -> bool:
    """Compare the results of `build_model(xp)` and `build_model(np)`, on a batch of two images of one size."""
    image = Image.open(PHOTO).resize((400, 300))
    images = [image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)]
    pairs = zip(build_model(xp)(images, conf=0), build_model(np)(images, conf=0), strict=True)
    outcomes = [compare_results(f"{name}, image {index}", *pair) for index, pair in enumerate(pairs)]
    return all(outcomes)


def build_result_cases(xp, small: bool) -> dict[str, Callable[[], bool]]:
    """A case for each MultiFC configuration and for each other type of detector."""
    architecture = TINY if small else backbones.architecture("resnet18")
    builders = {name: partial(make_seeded_model, *case) for name, case in (SMALL_CASES if small else CASES).items()}
    for name in models.DETECTOR_REGISTRY.keys() - {"multifc"}:
        settings = make_small_settings(name) if small and name != "oquab" else None
        builders[name] = partial(make_seeded_detector, name, architecture, settings=settings)
    return {name: partial(check_detector, name, builders[name], xp) for name in sorted(builders)}


def record_training(train: Callable[[], Detector], replayed_grads: Iterable[Arrays] = ()) -> tuple[Array, list[Arrays]]:
    """The loss and the gradients of each step of `train()`. The optimizer gets `replayed_grads` instead, if any."""
    recorded_grads, remaining_grads, step = [], iter(replayed_grads), Optimizer.step

    def record_step(optimizer, weights, grads, *args):
        recorded_grads.append({name: to_host(grad).copy() for name, grad in grads.items()})
        step(optimizer, weights, next(remaining_grads, grads), *args)

    with mock.patch.object(Optimizer, "step", record_step):
        return np.array(train().training["losses"]), recorded_grads


def check_training(name: str, detector_type: str, architecture: backbones.Architecture, xp, **changes) -> bool:
    """Compare the losses and gradients of `STEP_COUNT` steps on `xp` and on the CPU. `changes` are recipe fields.

    Two independent runs diverge even on two CPUs: rounding can flip a principal component of the initial projection,
    and Adam amplifies the rounding of a gradient near 0. So the CPU reads the features that `xp` has cached, and its
    optimizer is given the gradients from `xp`. Each step then starts from the same weights on both devices.
    """
    spec = models.DETECTOR_REGISTRY[detector_type]
    recipe = replace(spec.recipe, steps=STEP_COUNT, **changes)
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, MFC_HOME=directory):
        dataset = mfc_np.read_dataset(draw_scenes(Path(directory, "scenes"), 4))
        losses, grads = record_training(partial(spec.train, dataset, make_seeded_trunk(architecture, xp), recipe))
        expected_losses, expected_grads = record_training(
            partial(spec.train, dataset, make_seeded_trunk(architecture), recipe), grads
        )
    loss_error = compute_relative_error(losses, expected_losses)
    gradient_error = max(
        np.linalg.norm(actual[key] - expected[key]) / np.linalg.norm(expected[key]).clip(1e-12)
        for actual, expected in zip(grads, expected_grads, strict=True)
        for key in expected
    )
    has_passed = bool(loss_error < LOSS_TOLERANCE and gradient_error < GRADIENT_TOLERANCE)
    print(
        f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f} in {len(losses)} steps, loss error {loss_error:.1e}, "
        f"gradient error {gradient_error:.1e}{'' if has_passed else ' DISAGREES'}"
    )
    return has_passed


def build_training_cases(xp, small: bool) -> dict[str, Callable[[], bool]]:
    """A case for MultiFC on each type of backbone, and one that backpropagates into the trunk."""
    convnet, transformer = (TINY, TINY_VIT) if small else map(backbones.architecture, ("resnet18", "dinov2"))
    widths = {"projection": 8} if small else {}
    runs = {
        f"multifc on {convnet.name}": ("multifc", convnet, {"scales": 2}),
        f"multifc on {transformer.name}": ("multifc", transformer, {}),
        f"yolo on {convnet.name}, fine-tuned": ("yolo", convnet, {"fine_tune": True}),
    }
    return {
        name: partial(check_training, name, detector_type, architecture, xp, **changes, **widths)
        for name, (detector_type, architecture, changes) in runs.items()
    }


def main(argv=None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["results", "training"])
    parser.add_argument("--small", action="store_true", help="use tiny networks")
    args = parser.parse_args(argv)
    build_cases = build_result_cases if args.part == "results" else build_training_cases
    return run_cases(build_cases(get_device_module("gpu"), args.small))


if __name__ == "__main__":
    logging.getLogger("mfc_np").setLevel(logging.WARNING)
    sys.exit(main())
