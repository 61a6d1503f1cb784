"""Detectors and results with known metrics, for the tests of evaluation."""

import threading

import numpy as np

from mfc_np.detector import Detector
from tests.support.scripted_detector import create_dataset, create_result

BOX, OTHER_BOX = [100, 100, 200, 200], [300, 300, 400, 400]


class LabelDetector(Detector):
    """Detects each sample's first object with a score of 0.3, and adds a false positive of its class with 0.1."""

    detector_type = "label"

    def __init__(self, classes):
        super().__init__(np, classes, {}, None)
        self.calling_threads = []

    def get_min_decode_size(self, options):
        return 100

    def predict(self, samples, options, cache=False):
        self.calling_threads += [threading.current_thread()] * len(samples)
        names = [self.classes[sample.labels[0]] for sample in samples]
        return [
            create_result(self.classes, [(name, 0.3, sample.boxes[0]), (name, 0.1, [190, 140, 200, 150])], sample.size)
            for name, sample in zip(names, samples, strict=True)
        ]


def create_grid_boxes(count, spacing=20):
    """Return (count, 4) disjoint 15-pixel boxes on a square grid."""
    origins = spacing * np.stack(np.divmod(np.arange(count), int(count**0.5) + 1), axis=1)
    return np.hstack([origins, origins + 15]).astype(np.float32)


def create_random_dataset(image_count=15, object_count=4, seed=0):
    """Return a data set of one class, "a", whose objects have random sizes and may overlap."""
    rng = np.random.default_rng(seed)
    origins = rng.uniform(0, 300, (image_count, object_count, 2))
    boxes = np.concatenate([origins, origins + rng.uniform(20, 200, origins.shape)], axis=-1)
    return create_dataset(["a"], [[("a", box) for box in image_boxes] for image_boxes in boxes])


def create_noisy_results(dataset, copy_count, decimals=7, seed=0):
    """Return results with shifted copies of each object. Scores are random, and so are a fifth of the classes."""
    rng, results = np.random.default_rng(seed), []
    for sample in dataset.samples:
        boxes, labels = np.repeat(sample.boxes, copy_count, axis=0), np.repeat(sample.labels, copy_count)
        boxes = boxes + rng.normal(0, 0.1, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        labels = np.where(rng.random(len(labels)) < 0.2, rng.integers(len(dataset.classes), size=len(labels)), labels)
        names = [dataset.classes[label] for label in labels]
        scores = rng.random(len(labels)).round(decimals)
        results.append(create_result(dataset.classes, zip(names, scores, boxes, strict=True)))
    return results
