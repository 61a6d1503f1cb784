"""A level is an image at one scale: how it is resized, where it lies on its canvas, and the canvas's pixels."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.data.images import Size

REDUCING_GAP = 3
"""Pillow first shrinks a large image by an integer factor, to no less than this many times the level's size."""


@dataclass(frozen=True)
class Level:
    """An image of `original` size, `resized` and centred on a `canvas`. Sizes are (width, height)."""

    original: Size
    resized: Size
    canvas: Size
    mirrored: bool = False

    @property
    def corner(self) -> tuple[int, int]:
        """The (x, y) at which the image starts on the canvas."""
        return (self.canvas[0] - self.resized[0]) // 2, (self.canvas[1] - self.resized[1]) // 2

    def map_size(self, backbone: Architecture) -> tuple[int, int]:
        """The (rows, columns) of the canvas's feature map."""
        return backbone.count_cells(self.canvas[1]), backbone.count_cells(self.canvas[0])

    def to_image(self, boxes: Array) -> Array:
        """(N, 4) boxes on the canvas, in pixels of the original image."""
        scale_factors = np.divide(self.original, self.resized)
        boxes = boxes - np.tile(self.corner, 2)
        boxes = (boxes * np.tile(scale_factors, 2)).astype(np.float32)
        return box_ops.flip_boxes(boxes, self.original[0]) if self.mirrored else boxes

    def to_canvas(self, boxes: Array) -> Array:
        """(N, 4) boxes on the original image, in pixels of the canvas."""
        if self.mirrored:
            boxes = box_ops.flip_boxes(boxes, self.original[0])
        scale_factors = np.divide(self.resized, self.original)
        return (boxes * np.tile(scale_factors, 2) + np.tile(self.corner, 2)).astype(np.float32)


def plan_level(size: Size, backbone: Architecture, scale: float, square: bool = False, mirrored: bool = False) -> Level:
    """The level on which the image's longer side is `scale` times the backbone's `input_size`.

    The paper pads it to a square. Otherwise it is padded only to whole cells, and to at least one blob.
    """
    longer_size = round(backbone.input_size * scale)
    width, height = (max(1, round(length * longer_size / max(size))) for length in size)
    canvas = (longer_size, longer_size) if square else compute_canvas_size((width, height), backbone)
    return Level(size, (width, height), canvas, mirrored)


def compute_canvas_size(resized: Size, backbone: Architecture) -> Size:
    """The smallest canvas that holds an image of this size, has whole cells, and has at least one blob."""

    def round_up(length: int) -> int:
        cell_count = math.ceil((length - backbone.extra) / backbone.stride)
        return backbone.stride * max(cell_count, backbone.blob) + backbone.extra

    return round_up(resized[0]), round_up(resized[1])


def plan_single_pass(size: Size, backbone: Architecture, image_size: int) -> Level:
    """A transformer's only level: the image with a longer side of about `image_size` pixels, and no padding.

    Each side is stretched to the nearest whole number of patches, so the feature map covers exactly the image.
    """
    columns, rows = (max(1, round(length * image_size / max(size) / backbone.stride)) for length in size)
    resized = columns * backbone.stride, rows * backbone.stride
    return Level(size, resized, resized)


def render(image: Image.Image, level: Level, padding_color: tuple[int, ...]) -> Array:
    """A level's canvas, as (H, W, 3) RGB bytes. `features.fast.levels` has a faster form with the same result."""
    resized = image.resize(level.resized, Image.Resampling.BILINEAR, reducing_gap=REDUCING_GAP)
    if level.mirrored:
        resized = resized.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    canvas = Image.new("RGB", level.canvas, padding_color)
    canvas.paste(resized, level.corner)
    return np.asarray(canvas)
