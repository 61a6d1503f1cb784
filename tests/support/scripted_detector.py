"""Results and data sets that a test specifies box by box, and a detector whose output is known exactly."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from mfc_np import boxes as box_ops
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.detector import Detector
from mfc_np.result import Result

SIZE = 500, 500


def create_result(classes, detections, size=SIZE):
    """A result with these (name, score, box) `detections`. Each class's point is in the top left corner."""
    detections = sorted(detections, key=lambda detection: -detection[1])
    boxes = np.array([box for _, _, box in detections], np.float32).reshape(-1, 4)
    scores = np.array([score for _, score, _ in detections], np.float32)
    labels = np.array([list(classes).index(name) for name, _, _ in detections], np.int64)
    zeros = np.zeros((len(classes), 2), np.float32)
    return Result(tuple(classes), size, zeros[:, 0], zeros, zeros[:, 0], boxes, scores, labels)


def create_dataset(classes, images):
    """A data set with a list of (name, box) objects for each of `images`. Its image files don't exist."""
    samples = []
    for index, objects in enumerate(images):
        boxes = np.array([box for _, box in objects], np.float32).reshape(-1, 4)
        labels = np.array([classes.index(name) for name, _ in objects], np.int64)
        digest, all_false = hashlib.sha256(str(index).encode()).hexdigest(), np.zeros(len(objects), bool)
        samples.append(Sample(Path(f"/none/{index}.png"), index, digest, SIZE, boxes, labels, all_false, all_false))
    return Dataset(tuple(classes), samples)


def draw_white_boxes(size, boxes):
    """A black image of `size` with these `boxes` filled in white."""
    image = Image.new("RGB", size)
    for box in boxes:
        image.paste("white", box)
    return image


class WhiteBoxDetector(Detector):
    """Detects white regions exactly, but only those that are at least `min_fraction` of the image's longer side."""

    detector_type = "white-boxes"

    def __init__(self, min_fraction=0.0, score=1.0):
        super().__init__(np, ["box"], {}, None)
        self.min_fraction, self.score = min_fraction, score
        self.searched_sizes = []

    def get_min_decode_size(self, options):
        return 100

    def predict(self, images, options, cache=False):
        self.searched_sizes += [image.size for image in images]
        return [self.detect_regions(image.read()) for image in images]

    def detect_regions(self, image):
        is_white = np.asarray(image.pixels)[..., 0] > 127
        regions = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(ndimage.label(is_white)[0])]
        boxes = np.array(regions, np.float32).reshape(-1, 4) * image.size[0] / image.pixels.width
        boxes = boxes[box_ops.box_sizes(boxes).max(axis=1) >= self.min_fraction * max(image.size)]
        class_scores = np.array([len(boxes) > 0], np.float32)
        points = box_ops.centers(boxes[:1]) if len(boxes) else np.zeros((1, 2), np.float32)
        detections = boxes, np.full(len(boxes), self.score, np.float32), np.zeros(len(boxes), int)
        score_maps = is_white[None].astype(np.float32) * class_scores
        return Result(self.classes, image.size, class_scores, points, class_scores, *detections, score_maps)
