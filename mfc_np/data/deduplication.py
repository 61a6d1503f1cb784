"""Finding the duplicates of an image, so that a model is not evaluated on images that it was trained on.

A duplicate may be resized, recompressed, mirrored, rotated, cropped or changed in brightness. The search works on
32 x 32 thumbnails, in three steps:

1. One matrix product compares coarse versions of an image, under many transforms, with those of all other images.
2. The few most similar images are aligned with it by the Lucas-Kanade method.
3. The aligned images are compared in detail, and so are their boxes.

Coordinates run from -1 to 1 across an image. A transform is a (3, 3) affine matrix that maps a point (x, y, 1) of
a candidate to the same point of the query image.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress

import numpy as np
from scipy import ndimage

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.data.dataset import THUMBNAIL_SIZE, Sample

MARGIN = 4
"""Thumbnail pixels along each edge that steps 1 and 2 don't use, because crops and rotations change them."""
COARSE_SIZE = 8
MAX_CANDIDATES = 10
MIN_COARSE_CORRELATION = 0.6
ALIGNMENT_STEPS = 8

MAX_GREY_DIFFERENCE = 6.0
"""After a flip or quarter turn, two thumbnails match if no pixel differs by more, at equal brightness and contrast."""
MIN_MATCHING_DETAIL = 0.85
"""Under any transform, they match if they have the same detail in this fraction of their area."""
MIN_MATCHING_OBJECTS = 0.9
"""The fraction of the objects that must match under a crop or rotation. Under a flip or quarter turn, all must."""


def get_roboflow_source(sample: Sample) -> str | None:
    """Return the name of the photograph that Roboflow made an image from: `cat_jpg` for `cat_jpg.rf.<checksum>.jpg`."""
    match = re.match(r"(.+?)[._]rf[._][0-9A-Za-z]{16,}", sample.path.stem)
    return match[1] if match else None


class DuplicateFinder:
    """An index of samples. A query takes time in proportion to their number."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self._indices_by_digest: dict[str, list[int]] = defaultdict(list)
        self._indices_by_source: dict[str | None, list[int]] = defaultdict(list)
        self._descriptors = np.zeros((len(samples), COARSE_SIZE**2), np.float32)
        for index, sample in enumerate(samples):
            self._indices_by_digest[sample.digest].append(index)
            self._indices_by_source[get_roboflow_source(sample)].append(index)
            if sample.thumbnail is not None:
                self._descriptors[index] = _compute_descriptors(sample.thumbnail[MARGIN:-MARGIN, MARGIN:-MARGIN])

    def find_identical(self, sample: Sample) -> list[int]:
        """Return the indices of the samples whose files have the same bytes."""
        return self._indices_by_digest.get(sample.digest, [])

    def find_same_source(self, sample: Sample) -> list[int]:
        """Return the indices of the samples that Roboflow made from a photograph of the same name."""
        source = get_roboflow_source(sample)
        return self._indices_by_source.get(source, []) if source else []

    def find_similar(self, sample: Sample) -> list[int]:
        """Return the indices of up to `MAX_CANDIDATES` samples with the same content and the same boxes."""
        if sample.thumbnail is None or not self.samples:
            return []
        warped = _warp_image(sample.thumbnail.astype(np.float32), _get_initial_transforms(), MARGIN)
        correlations = _compute_descriptors(warped) @ self._descriptors.T
        max_correlations = correlations.max(axis=0)
        count = min(MAX_CANDIDATES, len(self.samples))
        indices = [
            index
            for index in np.argpartition(max_correlations, -count)[-count:].tolist()
            if max_correlations[index] >= MIN_COARSE_CORRELATION and self.samples[index] is not sample
        ]
        transforms = _get_initial_transforms()[correlations[:, indices].argmax(axis=0)]
        # Alignment needs the larger view as the query. If `sample` may be a crop of a candidate, they change roles.
        is_crop = abs(np.linalg.det(transforms)) > 1.2
        candidates = [self.samples[index] for index in np.compress(~is_crop, indices)]
        is_match = np.zeros(len(indices), bool)
        is_match[~is_crop] = _match_candidates(sample, candidates, transforms[~is_crop])
        for k in np.flatnonzero(is_crop):
            (is_match[k],) = _match_candidates(self.samples[indices[k]], [sample], np.linalg.inv(transforms[[k]]))
        return list(compress(indices, is_match))


def _match_candidates(sample: Sample, candidates: Sequence[Sample], transforms: Array) -> list[bool]:
    """Return whether each of K `candidates` is a duplicate of `sample`, under about one of (K, 3, 3) `transforms`."""
    if not candidates:
        return []
    image = _blur_images(np.asarray(sample.thumbnail))
    targets = _blur_images(np.array([candidate.thumbnail for candidate in candidates]))
    transforms = _refine_transforms(image, targets, transforms)
    warped = _warp_image(image, transforms)
    is_rigid = _is_flip_or_quarter_turn(transforms)
    is_similar = is_rigid & (_measure_max_difference(warped, targets) <= MAX_GREY_DIFFERENCE)
    is_similar |= _measure_matching_detail(warped, targets, transforms) >= MIN_MATCHING_DETAIL
    return [
        is_similar[k]
        and any(
            _have_same_objects(sample, candidate, transform, is_rigid[k])
            for transform in ([transforms[k].round(), transforms[k]] if is_rigid[k] else [transforms[k]])
        )
        for k, candidate in enumerate(candidates)
    ]


@cache
def _get_initial_transforms() -> Array:
    """Return (136, 3, 3) transforms: the eight flips and quarter turns, each also rotated, zoomed and shifted."""
    # Each is (degrees, zoom, x shift, y shift).
    variants: list[tuple[float, ...]] = [(0, 1, 0, 0), (10, 1, 0, 0), (-10, 1, 0, 0), (0, 1.18, 0, 0), (0, 0.85, 0, 0)]
    for zoom, shift in ((0.95, 0.1), (0.85, 0.15), (1.18, 0.18)):
        variants += [(0, zoom, x, y) for x in (-shift, shift) for y in (-shift, shift)]
    transforms = []
    for mirror in (1, -1):
        for quarter_turns in range(4):
            for degrees, zoom, x, y in variants:
                angle = np.radians(90 * quarter_turns + degrees)
                cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)
                transforms.append([[mirror * cos, -sin, x], [mirror * sin, cos, y], [0, 0, 1]])
    return np.array(transforms, np.float32)


@cache
def _get_pixel_centers(margin: int) -> Array:
    """Return (3, P) points (x, y, 1) at the centres of a thumbnail's pixels, row by row, without `margin`."""
    centers = (np.arange(margin, THUMBNAIL_SIZE - margin) + 0.5) * 2 / THUMBNAIL_SIZE - 1
    x, y = np.meshgrid(centers, centers)
    return np.array([x.ravel(), y.ravel(), np.ones(x.size)], np.float32)


def _warp_image(image: Array, transforms: Array, margin: int = 0) -> Array:
    """Return a thumbnail under K transforms, as (K, S, S) images without `margin`."""
    x, y, _ = ((transforms @ _get_pixel_centers(margin) + 1) * THUMBNAIL_SIZE / 2 - 0.5).swapaxes(0, 1)
    size = THUMBNAIL_SIZE - 2 * margin
    return ndimage.map_coordinates(image, [y, x], order=1, mode="nearest").reshape(-1, size, size)


def _blur_images(images: Array) -> Array:
    return ndimage.gaussian_filter(images.astype(np.float32), 0.8, mode="nearest", axes=(-2, -1))


def _standardize_images(images: Array) -> Array:
    """Give each of the (..., S, S) images mean 0 and standard deviation 1. A constant image becomes 0."""
    centered = images - images.mean(axis=(-2, -1), keepdims=True)
    return centered / np.sqrt((centered**2).mean(axis=(-2, -1), keepdims=True) + 0.01)


def _compute_descriptors(images: Array) -> Array:
    """Return (..., 64) vectors for (..., S, S) images. The dot product of two is the correlation at 8 x 8 pixels."""
    block_size = images.shape[-1] // COARSE_SIZE
    blocks = images.reshape(*images.shape[:-2], COARSE_SIZE, block_size, COARSE_SIZE, block_size)
    coarse_images = _standardize_images(blocks.mean(axis=(-3, -1), dtype=np.float32))
    return coarse_images.reshape(*images.shape[:-2], -1) / COARSE_SIZE


def _refine_transforms(image: Array, candidates: Array, transforms: Array) -> Array:
    """Refine (K, 3, 3) `transforms`, so that `image` under each best matches the corresponding candidate."""
    targets = _standardize_images(candidates[:, MARGIN:-MARGIN, MARGIN:-MARGIN])
    y_gradients, x_gradients = np.gradient(targets, 2 / THUMBNAIL_SIZE, axis=(1, 2))
    gradients = np.stack([x_gradients, y_gradients], axis=1).reshape(len(candidates), 2, 1, -1)
    jacobian = (gradients * _get_pixel_centers(MARGIN)).reshape(len(candidates), 6, -1)
    pseudoinverse = np.linalg.solve(jacobian @ jacobian.swapaxes(1, 2) + np.eye(6), jacobian)
    for _ in range(ALIGNMENT_STEPS):
        residuals = _standardize_images(_warp_image(image, transforms, MARGIN)) - targets
        updates = np.zeros_like(transforms)
        updates[:, :2] = (pseudoinverse @ residuals.reshape(len(candidates), -1, 1)).reshape(-1, 2, 3)
        transforms = transforms @ (np.eye(3, dtype=np.float32) - updates.clip(-0.1, 0.1))
    return transforms


def _is_flip_or_quarter_turn(transforms: Array) -> Array:
    """Return (K,) whether each transform is within half a thumbnail pixel of a flip, quarter turn or the identity."""
    return abs(transforms - transforms.round()).max(axis=(1, 2)) <= 1 / THUMBNAIL_SIZE


def _measure_max_difference(images: Array, candidates: Array) -> Array:
    """Return (K,) the largest difference in grey levels in each pair, at equal brightness and contrast."""
    contrast = np.maximum(images.std(axis=(1, 2)), candidates.std(axis=(1, 2)))
    differences = abs(_standardize_images(images) - _standardize_images(candidates))
    return differences[:, 1:-1, 1:-1].max(axis=(1, 2)) * contrast


def _measure_matching_detail(images: Array, candidates: Array, transforms: Array) -> Array:
    """Return (K,) the fraction of each pair's shared central area in which both have the same fine detail."""

    def compute_local_mean(values: Array, window_size: int) -> Array:
        return ndimage.uniform_filter(values, window_size, mode="nearest", axes=(1, 2))

    first = images - compute_local_mean(images, 3)
    second = candidates - compute_local_mean(candidates, 3)
    variances = compute_local_mean(first**2, 5).clip(0) * compute_local_mean(second**2, 5).clip(0)
    correlation = compute_local_mean(first * second, 5) / (np.sqrt(variances) + 0.005)
    is_correlated = correlation[:, MARGIN:-MARGIN, MARGIN:-MARGIN].reshape(len(images), -1) > 0.7
    is_shared = abs(transforms[:, :2] @ _get_pixel_centers(MARGIN)).max(axis=1) < 0.9
    return (is_correlated & is_shared).sum(axis=1) / is_shared.sum(axis=1).clip(min=is_shared.shape[1] / 2)


def _have_same_objects(sample: Sample, candidate: Sample, transform: Array, is_rigid: bool) -> bool:
    """Return whether the objects in the shared area of two images have the same class and box in both.

    A fixed camera gives images that differ only in their objects, which may be too small for a thumbnail.
    """

    def transform_boxes(boxes: Array) -> Array:
        centers = box_ops.centers(boxes) @ transform[:2, :2].T + transform[:2, 2]
        return box_ops.cxcywh_to_xyxy(centers, box_ops.box_sizes(boxes) @ abs(transform[:2, :2]).T)

    shared_area = transform_boxes(np.array([[-1.0, -1, 1, 1]])).clip(-1, 1).reshape(2, 2)
    first = sample.boxes / np.tile(sample.size, 2) * 2 - 1
    second = transform_boxes(candidate.boxes / np.tile(candidate.size, 2) * 2 - 1)
    first_clipped, second_clipped = (boxes.clip(*np.tile(shared_area, 2)) for boxes in (first, second))

    # The tolerance is a fraction of the object's size, plus the error of the alignment and of rounding to pixels.
    tolerance = (
        0.12 * box_ops.box_sizes(first_clipped)
        + (0.006 if is_rigid else 0.015)
        + 2 / min(*sample.size, *candidate.size)
    )
    distances = abs(box_ops.centers(first_clipped)[:, None] - box_ops.centers(second_clipped))
    matches = (distances <= tolerance[:, None]).all(axis=2) & (sample.labels[:, None] == candidate.labels)
    if is_rigid:
        size_differences = abs(box_ops.box_sizes(first_clipped)[:, None] - box_ops.box_sizes(second_clipped))
        matches &= (size_differences <= tolerance[:, None]).all(axis=2)
    else:  # each rotation enlarges the box around an object
        matches &= box_ops.iou(first_clipped, second_clipped) > 0.25
    is_matched = np.concatenate([matches.any(axis=1), matches.any(axis=0)])
    areas = box_ops.area(np.concatenate([first, second]))
    is_visible = box_ops.area(np.concatenate([first_clipped, second_clipped])) > 0.5 * areas
    return bool(is_matched[is_visible].sum() >= (1 if is_rigid else MIN_MATCHING_OBJECTS) * is_visible.sum())
