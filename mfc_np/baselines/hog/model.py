"""The HOG detector (Dalal and Triggs, 2005): a linear classifier on gradient histograms in sliding windows."""

from dataclasses import dataclass

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, download, upload
from mfc_np.backbones import Architecture
from mfc_np.backbones.layers import add_bias_shapes
from mfc_np.baselines.common.base import Baseline, Candidates, apply_calibration
from mfc_np.data.images import ImageSource, Size
from mfc_np.detector import Options
from mfc_np.features.levels import Level, render
from mfc_np.nn.conv import patches
from mfc_np.runtime import validation
from mfc_np.runtime.parallel import lock_device, parallel_map

CELL_SIZE = 8
"""A cell is a square of CELL_SIZE x CELL_SIZE pixels, whose gradients form one histogram."""

ORIENTATIONS = 9
BLOCK_CHANNELS = 4 * ORIENTATIONS
"""A block is 2 x 2 cells that are normalised together. Blocks have a stride of one cell, so they overlap."""

SHAPES = ((10, 4), (8, 6), (6, 8), (5, 11))
"""The windows' (rows, columns) in blocks. A window's box extends to the centres of its outermost cells."""

MIN_LEVEL_SIZE = 6 * CELL_SIZE
PADDING_COLOR = (124, 116, 104)
"""The mean colour of photographs."""


@dataclass(frozen=True)
class Settings:
    """The largest level's longer side is `side` pixels. The size halves every `per_octave` levels."""

    side: int = 480
    per_octave: int = 3

    def __post_init__(self) -> None:
        validation.validate_integer("side", self.side, MIN_LEVEL_SIZE, 4000)
        validation.validate_integer("per_octave", self.per_octave, 1, 20)


def hog_map(canvas: Array) -> Array:
    """Return the (rows, columns, BLOCK_CHANNELS) HOG blocks of an (H, W, 3) uint8 image, normalised by "L2-Hys".

    scikit-image normalises blocks in a slow Python loop.
    So it computes all the cells as a single block, and this function forms the blocks.
    """
    from skimage.feature import hog

    row_count, column_count = canvas.shape[0] // CELL_SIZE, canvas.shape[1] // CELL_SIZE
    image = canvas.astype(np.float32)
    cell_shape, block_shape = (CELL_SIZE, CELL_SIZE), (row_count, column_count)
    cells = hog(image, ORIENTATIONS, cell_shape, block_shape, "L2", feature_vector=False, channel_axis=2)[0]
    blocks = patches(cells, (2, 2)).reshape(row_count - 1, column_count - 1, BLOCK_CHANNELS)
    return _normalize_blocks(_normalize_blocks(blocks).clip(0, 0.2))


def _normalize_blocks(blocks: Array) -> Array:
    return blocks / (np.linalg.norm(blocks, axis=2, keepdims=True) + 1e-12)


def plan_levels(size: Size, settings: Settings) -> list[Level]:
    """Return the pyramid's levels, from the largest to the size of about one window. Each has a one-cell border."""
    level_count = 1 + int(settings.per_octave * np.log2(settings.side / MIN_LEVEL_SIZE))
    min_cell_counts = np.max(SHAPES, axis=0)[::-1] + 1  # every shape must fit
    levels = []
    for index in range(level_count):
        scale = settings.side / max(size) / 2 ** (index / settings.per_octave)
        resized = np.rint(np.multiply(size, scale)).clip(1).astype(int)
        cell_counts = np.maximum(np.ceil(resized / CELL_SIZE).astype(int) + 2, min_cell_counts)
        levels.append(Level(size, tuple(resized.tolist()), tuple((CELL_SIZE * cell_counts).tolist())))
    return levels


def compute_window_boxes(level: Level, shape: tuple[int, int]) -> Array:
    """Return the (N, 4) boxes, in image pixels, of all the windows of `shape` on `level`, in row-major order."""
    height, width = shape
    position_counts = level.canvas[1] // CELL_SIZE - height, level.canvas[0] // CELL_SIZE - width
    y, x = np.indices(position_counts).reshape(2, -1)
    cell_boxes = np.stack([x, y, x + width, y + height], axis=1) + 0.5
    return level.to_image(CELL_SIZE * cell_boxes)


def apply_template(feature_map: Array, template: Array, bias: Array) -> Array:
    """Return the (N, K) margins of a linear classifier on every window of a (rows, columns, C) map: a convolution.

    Each row of the (height, width, C, K) `template` is a separate filter, and their outputs are summed.
    This copies far less memory than im2col with the whole template.
    """
    height, width, channel_count, class_count = template.shape
    row_filters = template.transpose(1, 2, 0, 3).reshape(1, width, channel_count, height * class_count)
    row_outputs = nn.conv2d(feature_map[None], row_filters)[0]
    row_outputs = row_outputs.reshape(*row_outputs.shape[:2], height, class_count)
    row_count = len(feature_map) - height + 1
    margins = bias
    for y in range(height):
        margins = margins + row_outputs[y : y + row_count, :, y]
    return margins.reshape(-1, class_count)


class HOG(Baseline):
    """One template for each class and window shape. It has no backbone."""

    detector_type = "hog"
    settings_type = Settings
    settings: Settings

    @classmethod
    def get_weight_shapes(
        cls, backbone: Architecture | None, settings: Settings, class_count: int
    ) -> dict[str, tuple[int, ...]]:
        templates = {f"svm{index}": (*shape, BLOCK_CHANNELS, class_count) for index, shape in enumerate(SHAPES)}
        return add_bias_shapes(templates) | {"calibration": (2,)}

    def get_min_decode_size(self, options: Options) -> int:
        return self.settings.side

    def estimate_bytes_per_image(self, options: Options) -> int:
        window_count = len(SHAPES) * (self.settings.per_octave + 1) * (self.settings.side // CELL_SIZE) ** 2
        return super().estimate_bytes_per_image(options) + 16 * window_count * len(self.classes)

    def propose(self, size: Size) -> list[Array]:
        """Return, for each shape, the (N, 4) boxes of all its windows."""
        levels = plan_levels(size, self.settings)
        return [np.concatenate([compute_window_boxes(level, shape) for level in levels]) for shape in SHAPES]

    def convolve(self, image: ImageSource) -> list[Array]:
        """Return each level's `hog_map`, on the host."""
        pixels = image.read(self.settings.side).pixels
        pixels.load()
        levels = plan_levels(image.size, self.settings)
        return parallel_map(lambda level: hog_map(render(pixels, level, PADDING_COLOR)), levels)

    def classify(self, maps: list[Array]) -> list[Array]:
        """Return, for each shape, the (N, K) scores of all its windows, on the host."""
        weights = self.weights.on_device

        def score_shape(index: int) -> Array:
            template, bias = weights[f"svm{index}/weight"], weights[f"svm{index}/bias"]
            margins = self.xp.concatenate([apply_template(feature_map, template, bias) for feature_map in device_maps])
            return apply_calibration(margins, weights["calibration"])

        with lock_device(self.xp):
            device_maps = upload(maps, self.xp)
            return download(parallel_map(score_shape, range(len(SHAPES))))

    def candidates(self, image: ImageSource, options: Options, cache: bool = False) -> Candidates:
        """HOG features are fast to compute, so they are never cached."""
        boxes = self.propose(image.size)
        maps = self.convolve(image)
        scores = self.classify(maps)
        return Candidates(np.concatenate(boxes), np.concatenate(scores))
