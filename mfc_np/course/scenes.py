"""Synthetic labelled images, to train on in a few seconds."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from mfc_np.course.photographs import PHOTO_NAMES, photo
from mfc_np.runtime.validation import validate_choice, validate_integer

SHAPES = ("disc", "tower", "triangle")
COLORS = ("#d81b1b", "#1446d2", "#0a8f2a", "#8a1fbf", "#f07800")
WIDTH, HEIGHT = 320, 240

type Box = tuple[int, int, int, int]


def write_scenes(
    directory: str | os.PathLike[str],
    count: int,
    seed: int = 0,
    *,
    fade: bool = True,
    heights: tuple[int, int] = (110, 190),
) -> Path:
    """Write `count` JPEG images and their VOC XML labels into `directory` as `scene-N`, and return its path.

    Each image is a crop of a photograph with one shape in a random colour. The shape's height in pixels is in the range
    `heights`. With `fade`, the photograph is blurred and pale.
    """
    validate_integer("heights[0]", heights[0], 2, HEIGHT - 1)
    validate_integer("heights[1]", heights[1], heights[0] + 1, HEIGHT)
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    backgrounds = [_fade_image(photo(name)) if fade else photo(name) for name in PHOTO_NAMES]
    for index in range(count):
        background = backgrounds[rng.integers(len(backgrounds))]
        left, top = rng.integers((background.width - WIDTH, background.height - HEIGHT)).tolist()
        scene = background.crop((left, top, left + WIDTH, top + HEIGHT))
        name = SHAPES[index % len(SHAPES)]
        x0, y0, x1, y1 = box = _sample_box(name, heights, rng)
        draw_shape(scene, name, box, COLORS[rng.integers(len(COLORS))])
        scene.save(directory / f"scene-{index}.jpg", quality=90)
        # VOC coordinates are 1-based and inclusive.
        bounds = f"<xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1 + 1}</xmax><ymax>{y1 + 1}</ymax>"
        annotation = f"<annotation><object><name>{name}</name><bndbox>{bounds}</bndbox></object></annotation>"
        (directory / f"scene-{index}.xml").write_text(annotation)
    return directory


def draw_shape(image: Image.Image, name: str, box: Box, color: str) -> None:
    """Draw the shape `name`, one of `SHAPES`, on `image`. `box` is its first and last pixel, (x0, y0, x1, y1)."""
    validate_choice("name", name, SHAPES)
    x0, y0, x1, y1 = box
    draw = ImageDraw.Draw(image)
    if name == "disc":
        draw.ellipse(box, color, "black", 3)
    elif name == "tower":
        draw.rectangle(box, color, "black", 3)
    else:
        draw.polygon([(x0, y1), (x1, y1), ((x0 + x1) // 2, y0)], color, "black", 3)


def _fade_image(image: Image.Image) -> Image.Image:
    blurred = image.filter(ImageFilter.GaussianBlur(3))
    return Image.blend(blurred, Image.new("RGB", image.size, "white"), 0.6)


def _sample_box(name: str, heights: tuple[int, int], rng: np.random.Generator) -> Box:
    """A random box inside a scene, with the aspect ratio of the shape `name`."""
    height = int(rng.integers(*heights))
    width = 2 * height // 3 if name == "tower" else height
    x0, y0 = rng.integers((WIDTH - width, HEIGHT - height)).tolist()
    return x0, y0, x0 + width, y0 + height
