"""A disk cache of a detector's results, so that a timing run does not repeat the much longer accuracy run."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from mfc_np.data.dataset import Dataset, Sample
from mfc_np.result import Result
from mfc_np.runtime import storage
from mfc_np.runtime.progress import track_progress

logger = logging.getLogger("mfc_np.benchmarks")

FIELDS = ("class_scores", "points", "point_scores", "boxes", "scores", "labels")
VERIFIED_IMAGE_COUNT = 2
VERIFIED_BOX_COUNT = 5
SCORE_TOLERANCE = 0.02
BOX_TOLERANCE = 2
"""In pixels."""


def get_result_path(key: str, sample: Sample) -> Path:
    """Return the file for the result of `sample` under the detector that `key` identifies."""
    directory_name = hashlib.sha256(key.encode()).hexdigest()[:32]
    return storage.get_cache_directory() / "benchmarks" / directory_name / f"{sample.digest}.npz"


def write_result(path: Path, result: Result) -> None:
    """Store the arrays of `result` that the metrics use."""
    with storage.atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, classes=result.classes, size=result.size, **{name: getattr(result, name) for name in FIELDS})


def read_result(path: Path) -> Result:
    """Read a file of `write_result`."""
    with np.load(path) as arrays:
        classes, size = tuple(arrays["classes"].tolist()), tuple(arrays["size"].tolist())
        return Result(classes, size, *(arrays[name] for name in FIELDS))


def results_match(actual: Result, expected: Result) -> bool:
    """Return whether the classes, the class scores and the top detections are equal within the tolerances."""
    top_scores = [result.scores[:VERIFIED_BOX_COUNT] for result in (actual, expected)]
    return (
        actual.classes == expected.classes
        and len(top_scores[0]) == len(top_scores[1])
        and np.allclose(*top_scores, atol=SCORE_TOLERANCE)
        and np.allclose(actual.class_scores, expected.class_scores, atol=SCORE_TOLERANCE)
        and np.allclose(actual.boxes[:1], expected.boxes[:1], atol=BOX_TOLERANCE)
    )


def get_results(name: str, key: str, detect: Callable[[Image.Image], Result], dataset: Dataset) -> list[Result]:
    """Return the result of `detect` for each sample, and compute only those that are not cached under `key`.

    `key` covers the weights, but not the code. So a few cached results are computed again.
    If one differs, all the results under `key` are discarded.
    """
    paths = {sample: get_result_path(key, sample) for sample in dataset.samples}
    cached_samples = [sample for sample, path in paths.items() if path.exists()]
    for sample in cached_samples[:VERIFIED_IMAGE_COUNT]:
        if not results_match(detect(sample.read().pixels), read_result(paths[sample])):
            logger.warning("%s no longer gives its cached results, so they are computed again", name)
            for path in paths[sample].parent.glob("*.npz"):
                path.unlink()
            break
    missing_samples = [sample for sample, path in paths.items() if not path.exists()]
    for sample in track_progress(missing_samples, name, len(missing_samples)):
        write_result(paths[sample], detect(sample.read().pixels))
    return [read_result(paths[sample]) for sample in dataset.samples]
