"""Training of the HOG templates: objects against random windows, and then against hard negatives too."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from types import ModuleType

import numpy as np

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array, Arrays
from mfc_np.baselines.common import svm
from mfc_np.baselines.common.crops import warp
from mfc_np.baselines.common.examples import limit_image_count, tile_training_images
from mfc_np.baselines.hog.model import BLOCK_CHANNELS, CELL_SIZE, HOG, PADDING_COLOR, SHAPES, Settings, hog_map
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.errors import MfcError
from mfc_np.nn.conv import patches
from mfc_np.nn.fast.nms import nms
from mfc_np.runtime import validation
from mfc_np.runtime.parallel import parallel_map, single_threaded_blas
from mfc_np.runtime.progress import map_with_progress
from mfc_np.training.loop import summarize_training
from mfc_np.training.recipe import convert_numpy_fields, extract_settings, validate_seed

POSITIVE_IOU = 0.7
MIN_OBJECT_SIZE = 4.8 * CELL_SIZE
"""An object matches no window if the square root of its area on the largest level is under this."""

NEGATIVE_NMS_IOU = 0.7
"""The maximum IoU between two negatives of one image and shape."""

DECISION_MARGIN = 4
"""A window whose margin is this many standard deviations above the mean is correct with a probability of about 0.5."""

type Examples = tuple[Array, Array]
"""(N, D) features and their (N, K) signs."""


@dataclass(frozen=True)
class Recipe(Settings):
    """The model's settings and its training hyperparameters."""

    images: int = 7000
    """The maximum number of images that supply positives."""
    negative_images: int = 300
    """The number of images that supply each round's negatives."""
    negatives: int = 24
    """The number of negatives for each image, shape and round."""
    rounds: int = 5
    """The first round samples random windows. Each later round adds hard negatives."""
    penalty: float = 40.0
    positive_weight: float = 5.0

    def __post_init__(self) -> None:
        convert_numpy_fields(self)
        super().__post_init__()
        for name in ("images", "negative_images", "negatives", "rounds"):
            validation.validate_integer(name, getattr(self, name), 1, 10**6)
        validation.validate_float("penalty", self.penalty, 0, 1e9)
        validation.validate_float("positive_weight", self.positive_weight, 0.001, 1000)

    @property
    def settings(self) -> Settings:
        """The fields that the model stores."""
        return extract_settings(self, Settings)


RECIPE = Recipe()


def extract_positives(sample: Sample, settings: Settings, class_count: int) -> list[Examples]:
    """Return, for each shape, the objects that it matches and their flipped copies. A crop has its object's area.

    The crops have an extra cell on each side: an image's border pixels have no gradient, and an SVM would learn that.
    """
    image = sample.read(settings.side)
    object_sizes = np.sqrt(box_ops.area(sample.boxes)) * settings.side / max(sample.size)
    object_boxes = sample.boxes[~sample.difficult & (object_sizes > MIN_OBJECT_SIZE)]
    examples = []
    for height, width in SHAPES:
        block_sizes = np.sqrt(box_ops.area(object_boxes) / (height * width))
        boxes = box_ops.cxcywh_to_xyxy(box_ops.centers(object_boxes), block_sizes[:, None] * [width, height])
        signs = svm.compute_target_signs(boxes, sample, class_count, POSITIVE_IOU)
        is_positive = (signs > 0).any(axis=1)

        crop_size = CELL_SIZE * (width + 3), CELL_SIZE * (height + 3)
        crops = warp(image, boxes[is_positive], crop_size, 1.5 * CELL_SIZE, PADDING_COLOR)
        flipped_crops = crops[:, :, ::-1]
        maps = [hog_map(crop)[1:-1, 1:-1] for crop in (*crops, *flipped_crops)]
        features = np.reshape(maps, (-1, height * width * BLOCK_CHANNELS))
        examples.append((features, np.tile(signs[is_positive], (2, 1))))
    return examples


def select_hard_negatives(boxes: Array, scores: Array, count: int, rng: np.random.Generator) -> Array:
    """Return the indices of at most `count` distinct windows with high (N, K) `scores`.

    Each class's top window comes first, then each class's second, and so on. Ties are broken at random.
    """
    permutation = rng.permutation(len(scores))
    scores = scores[permutation]
    top_indices = np.argpartition(-scores, min(len(scores) - 1, 2 * count), axis=0)[: 2 * count]
    order = np.argsort(-np.take_along_axis(scores, top_indices, axis=0), axis=0)
    top_indices = np.take_along_axis(top_indices, order, axis=0)
    class_order = rng.permutation(scores.shape[1])
    ranked_indices = permutation[top_indices[:, class_order].ravel()]
    keep_indices = nms(boxes[ranked_indices], -np.arange(len(ranked_indices)), NEGATIVE_NMS_IOU, count)
    return ranked_indices[keep_indices]


def gather_window_features(maps: list[Array], shape: tuple[int, int], indices: Array) -> Array:
    """Return the (N, D) features of the windows of `shape` at `indices`, in the order of `HOG.propose`."""
    windows = [patches(feature_map[None], shape)[0] for feature_map in maps]
    offsets = np.cumsum([0, *(level_windows.shape[0] * level_windows.shape[1] for level_windows in windows)])
    features = []
    for index in indices:
        level_index = np.searchsorted(offsets, index, side="right") - 1
        row, column = divmod(index - offsets[level_index], windows[level_index].shape[1])
        features.append(windows[level_index][row, column].ravel())
    return np.array(features)


def mine_negatives(model: HOG, count: int, seed: int, sample: Sample) -> list[Examples]:
    """Return, for each shape, the windows with the highest scores for a class that they do not contain."""
    rng = np.random.default_rng([seed, sample.seed])
    maps = model.convolve(sample)
    examples = []
    for shape, boxes, scores in zip(SHAPES, model.propose(sample.size), model.classify(maps), strict=True):
        signs = svm.compute_target_signs(boxes, sample, len(model.classes), POSITIVE_IOU).clip(-1, 0)
        indices = select_hard_negatives(boxes, scores * (signs < 0), count, rng)
        examples.append((gather_window_features(maps, shape, indices), signs[indices]))
    return examples


def fit_template(
    positives: list[Examples], random_negatives: list[Examples], hard_negatives: list[Examples], recipe: Recipe
) -> tuple[Array, Array]:
    """Return one shape's (D, K) weight and (K,) bias. Each list of examples has an entry for each image.

    If no rigid template separates a class, the hinge loss shrinks its template to almost zero.
    Such a template still ranks the windows.
    So margins are measured in standard deviations of the random negatives' margins, which makes templates comparable.
    A shape that is rare for a class gets a lower bias.
    """
    examples = positives + random_negatives + hard_negatives
    features = np.concatenate([features for features, _ in examples], dtype=np.float32)
    signs = np.concatenate([signs for _, signs in examples], dtype=np.float32)
    weight, _ = svm.fit_svms(features, signs, recipe.penalty, recipe.positive_weight)

    random_margins = np.concatenate([features for features, _ in random_negatives]) @ weight
    std = random_margins.std(axis=0) + 1e-6
    positives_per_image = (signs > 0).sum(axis=0) / len(positives)
    bias = np.log(positives_per_image + 1e-12) / 3 - random_margins.mean(axis=0) / std - DECISION_MARGIN
    return weight / std, bias.astype(np.float32)


def fit_templates(positives: list[list[Examples]], rounds: list[list[list[Examples]]], recipe: Recipe) -> Arrays:
    """Return the weights of all shapes. The layout is `positives[image][shape]`, `rounds[round][image][shape]`."""
    groups = positives, rounds[0], [image for images in rounds[1:] for image in images]

    def fit_shape(index: int) -> tuple[Array, Array]:
        shape_positives, random_negatives, hard_negatives = ([image[index] for image in group] for group in groups)
        return fit_template(shape_positives, random_negatives, hard_negatives, recipe)

    weights = {}
    for index, (weight, bias) in enumerate(parallel_map(fit_shape, range(len(SHAPES)))):
        weights[f"svm{index}/weight"] = weight.reshape(*SHAPES[index], BLOCK_CHANNELS, -1)
        weights[f"svm{index}/bias"] = bias
    return weights


@single_threaded_blas()
def train(
    dataset: Dataset, xp: ModuleType = np, recipe: Recipe = RECIPE, seed: int = 0, executor: Executor | None = None
) -> HOG:
    """Train a model for the classes of `dataset`, on the array module `xp`."""
    if not isinstance(xp, ModuleType):
        raise MfcError(f"hog has no backbone: xp must be the module numpy or cupy, got a {type(xp).__name__}")
    validate_seed(seed)
    dataset = limit_image_count(dataset, recipe.images)
    train_set, calibration_set = svm.split_for_calibration(dataset)
    samples = tile_training_images(train_set).samples
    class_count = len(dataset.classes)

    # Zero templates give every window the same score, so the first round's negatives are random.
    shapes = HOG.get_weight_shapes(None, recipe.settings, class_count)
    zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    model = HOG(xp, dataset.classes, zeros | {"calibration": svm.INITIAL_CALIBRATION}, recipe.settings)

    crop_objects = partial(extract_positives, settings=recipe.settings, class_count=class_count)
    positives = list(map_with_progress(crop_objects, samples, "cropping objects", executor))
    sample_cycle = cycle(samples)
    rounds = []
    for round_index in range(recipe.rounds):
        images = list(islice(sample_cycle, min(recipe.negative_images, len(samples))))
        mine_image = partial(mine_negatives, model, recipe.negatives, seed)
        rounds.append(list(map_with_progress(mine_image, images, f"negatives, round {round_index + 1}", executor)))
        templates = fit_templates(positives, rounds, recipe)
        model = HOG(xp, dataset.classes, templates | {"calibration": svm.INITIAL_CALIBRATION}, recipe.settings)

    svm.calibrate_scores(model, calibration_set, executor)
    model.training = summarize_training(dataset, recipe, seed)
    return model
